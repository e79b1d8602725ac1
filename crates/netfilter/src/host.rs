use std::path::PathBuf;

use kernel::netlink::Socket;
use kernel::{During, Family};

use crate::iptables::{Index, SavedFilter, Tool};
use crate::nft::Client;
use crate::{Error, Flavour, Plan, Result};

/// The firewall of the current network namespace.
///
/// After a deletion, closing the socket waits for a grace period of several
/// milliseconds. Drop this once no lock is held.
pub struct Netfilter {
    socket: Option<Socket>,
    has_nftables: bool,
    index: Index,
}

impl Netfilter {
    /// `index` is a file that it may keep until the host reboots.
    pub fn open(index: PathBuf) -> Result<Self> {
        let socket = Socket::netfilter().unless(&[libc::EPROTONOSUPPORT])?;
        let has_nftables = socket.as_ref().map_or(Ok(false), Client::is_served_by)?;
        Ok(Self {
            socket,
            has_nftables,
            index: Index::new(index),
        })
    }

    pub fn has_nftables(&self) -> bool {
        self.has_nftables
    }

    /// The socket, which serves conntrack too.
    pub fn socket(&self) -> Option<&Socket> {
        self.socket.as_ref()
    }

    fn client(&self) -> Client<'_> {
        Client(self.socket().filter(|_| self.has_nftables))
    }

    pub fn plan(&self) -> Plan<'_> {
        Plan::new(self.client(), &self.index)
    }

    /// Whether a flavour's FORWARD chain has a rule or drops by default.
    pub fn filters_forwarding(&self, flavour: Flavour, family: Family) -> Result<bool> {
        Tool { flavour, family }.filters_forwarding(self.client())
    }

    /// Runs `iptables-save`. `None` if that is not installed, or if the flavour does not filter
    /// forwarding: to list a table of iptables-legacy would make it.
    pub fn saved_filter(&self, flavour: Flavour, family: Family) -> Result<Option<SavedFilter>> {
        if !self.filters_forwarding(flavour, family)? {
            return Ok(None);
        }
        match SavedFilter::read(Tool { flavour, family }) {
            Err(Error::NoProgram(_)) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Fails unless the programs that change a flavour's rules are there.
    pub fn can_write(flavour: Flavour, family: Family) -> Result<()> {
        ["save", "restore"]
            .into_iter()
            .try_for_each(|job| Tool { flavour, family }.program(job).map(drop))
    }
}

use kernel::netlink::Socket;
use kernel::{During, Family};

use crate::iptables::Tool;
use crate::nft::{Client, Table, layout};
use crate::{Flavour, Plan, Result};

/// The firewall of the current network namespace.
///
/// After a deletion, closing the socket waits for a grace period of several
/// milliseconds. Drop this once no lock is held.
pub struct Netfilter {
    socket: Option<Socket>,
    has_nftables: bool,
}

impl Netfilter {
    pub fn open() -> Result<Self> {
        let socket = Socket::netfilter().unless(&[libc::EPROTONOSUPPORT])?;
        let has_nftables = socket.as_ref().map_or(Ok(false), Client::is_served_by)?;
        Ok(Self {
            socket,
            has_nftables,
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
        Plan::new(self.client())
    }

    /// Whether a flavour's FORWARD chain has a rule or drops by default.
    pub fn filters_forwarding(&self, flavour: Flavour, family: Family) -> Result<bool> {
        Tool { flavour, family }.filters_forwarding(self.client())
    }

    /// Fails unless the programs that change a flavour's rules are there.
    pub fn can_write(flavour: Flavour, family: Family) -> Result<()> {
        ["save", "restore"]
            .into_iter()
            .try_for_each(|job| Tool { flavour, family }.program(job).map(drop))
    }

    /// The bit that marks container traffic now, if any does.
    pub fn mark_bit(&self, family: Family) -> Result<Option<u8>> {
        let rules = self
            .client()
            .rules(Table::ours(family), layout::UNMARK_CHAIN)?;
        Ok(rules
            .iter()
            .find_map(|rule| layout::mark_bit_in(&rule.comment)))
    }
}

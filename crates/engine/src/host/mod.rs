//! The machine, as one call sees it: its sockets, clock, settings, locks and files.

pub mod clock;
pub mod counters;
pub mod events;
pub mod locks;
pub mod notes;
pub(crate) mod port_index;
pub mod run_directory;
pub mod settings;
pub(crate) mod state_directory;
pub mod store;

use std::cell::{OnceCell, RefCell};
use std::path::Path;

use journal::{Locks, RealDisk, Store};
use kernel::RouteSocket;
use model::{Origin, Record, Tag};
use netfilter::{Flavour, Netfilter};

use crate::host::clock::Boots;
use crate::host::port_index::Buckets;
use crate::{Result, Settings};

/// It remembers things that change, so it serves one call, or one look at the host.
///
/// Dropping it may wait for the kernel, so let it outlive every lock.
pub struct Host {
    pub settings: Settings,
    /// In the host's network namespace.
    pub socket: RouteSocket,
    /// This boot and this namespace.
    pub here: Origin,
    pub(crate) store: Store,
    pub(crate) is_state_noted: bool,
    pub(crate) locks: Locks,
    netfilter: OnceCell<Netfilter>,
    iptables: OnceCell<Option<Flavour>>,
    pub(crate) boots: OnceCell<Boots>,
    /// The records that a survey of leases has read, so that a sweep need not read them again.
    pub(crate) surveyed: RefCell<Option<Vec<Record>>>,
    /// The index of ports, where `/run` could not take it.
    pub(crate) unwritten_ports: OnceCell<Buckets>,
}

impl Host {
    pub fn open(settings: Settings) -> Result<Self> {
        deadline::set_limit(settings.timeout);
        let socket = RouteSocket::current()?;
        let (state, is_state_noted) = state_directory::choose(&settings);
        Ok(Self {
            here: Origin {
                boot_id: kernel::machine::boot_id()?,
                host: socket.cookie()?,
                tag: Tag::Nowhere,
            },
            socket,
            store: Store::new(RealDisk, state),
            is_state_noted,
            locks: Locks::new(notes::run_directory(), Path::new(locks::STAND_IN)),
            settings,
            netfilter: OnceCell::new(),
            iptables: OnceCell::new(),
            boots: OnceCell::new(),
            surveyed: RefCell::default(),
            unwritten_ports: OnceCell::new(),
        })
    }

    /// Where the journals are, which for now may not be where the settings say.
    pub fn state_directory(&self) -> &Path {
        self.store.root()
    }

    pub fn netfilter(&self) -> Result<&Netfilter> {
        if let Some(netfilter) = self.netfilter.get() {
            return Ok(netfilter);
        }
        // Nested hosts may share a `/run`.
        let name = format!("rules-{}", self.here.host.unwrap_or_default());
        let opened = Netfilter::open(notes::run_directory().join(name))?;
        Ok(self.netfilter.get_or_init(|| opened))
    }

    /// The flavour of its `iptables` command, if it has one. Finding out may run that.
    pub fn iptables(&self) -> Result<Option<Flavour>> {
        if let Some(&known) = self.iptables.get() {
            return Ok(known);
        }
        let found = Flavour::of_host()?;
        Ok(*self.iptables.get_or_init(|| found))
    }

    /// For a process that is about to exit, and may have deleted rules.
    pub(crate) fn close_netfilter_later(&self) {
        if let Some(socket) = self.netfilter.get().and_then(Netfilter::socket) {
            socket.close_later();
        }
    }
}

//! A lease from a DHCP server, and what is due when.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use cni::{AttachmentId, CniResult, Invocation, IpConfig};
use ipnetwork::IpNetwork;
use kernel::{Mac, Route};

#[derive(Clone, Debug, PartialEq)]
pub struct DhcpLease {
    pub id: AttachmentId,
    /// The plugin's input, which has the options to send and the daemon's socket.
    pub call: Invocation,
    pub client: DhcpClient,
    pub address: IpNetwork,
    pub gateway: Option<IpAddr>,
    pub routes: Vec<Route>,
    /// `None` for one that has been taken over, until a server confirms it.
    pub term: Option<Term>,
    /// Whether its address has been withdrawn, as expired or refused.
    pub is_lost: bool,
    /// Why the last attempt to renew or regain it failed.
    pub problem: Option<String>,
    /// The link's IPv4 routes, which go with the address. `None` while the link does not have that.
    pub routes_in_use: Option<Vec<Route>>,
    /// Whether the kernel is to leave the address in place when it expires, as under the reference.
    pub is_handed_back: bool,
}

/// The link that a lease is for. It may be renamed, or handed to a guest.
#[derive(Clone, Debug, PartialEq)]
pub struct DhcpClient {
    pub boot_id: String,
    pub sandbox: String,
    pub cookie: Option<u64>,
    pub link: u32,
    /// The one by which the server knows it.
    pub mac: Mac,
}

/// A server's promise. Its times are in milliseconds since the boot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Term {
    pub server: Ipv4Addr,
    /// The server's, or its relay's.
    pub next_hop: Mac,
    pub renews: u64,
    pub rebinds: u64,
    pub expires: u64,
    pub granted_unix_seconds: u64,
}

/// The states of RFC 2131, in which a client has an address or has lost it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DhcpState {
    Bound,
    /// Its own server is asked.
    Renewing,
    /// Any server is asked.
    Rebinding,
    Lost,
}

impl DhcpLease {
    pub fn state(&self, uptime: Duration) -> DhcpState {
        let has_come = |moment| uptime >= Duration::from_millis(moment);
        match self.term {
            _ if self.is_lost => DhcpState::Lost,
            Some(term) if has_come(term.expires) => DhcpState::Lost,
            Some(term) if !has_come(term.renews) => DhcpState::Bound,
            Some(term) if !has_come(term.rebinds) => DhcpState::Renewing,
            _ => DhcpState::Rebinding,
        }
    }

    /// Until it changes its state unasked. `None` if it never will.
    pub fn time_in_state(&self, uptime: Duration) -> Option<Duration> {
        let term = self.term.filter(|_| !self.is_lost)?;
        let moments = [term.renews, term.rebinds, term.expires].map(Duration::from_millis);
        moments
            .into_iter()
            .find(|&moment| moment > uptime)
            .map(|moment| moment - uptime)
    }

    /// Until it expires. `None` if that is not known.
    pub fn time_left(&self, uptime: Duration) -> Option<Duration> {
        Some(Duration::from_millis(self.term?.expires).saturating_sub(uptime))
    }

    /// For a server's refusal. A lease that has been taken over stays: we may have asked under another client
    /// ID than its container's first daemon did.
    pub fn note_refusal(&mut self, why: String) {
        self.is_lost |= self.term.is_some();
        self.problem = Some(why);
    }

    pub fn note_grant(&mut self, term: Term) {
        self.term = Some(term);
        self.is_lost = false;
        self.problem = None;
    }

    pub fn result(&self) -> CniResult {
        let ip = IpConfig {
            address: self.address,
            gateway: self.gateway,
            interface: None,
        };
        CniResult {
            ips: vec![ip],
            routes: self.routes.clone(),
            ..CniResult::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::DhcpState::*;
    use super::*;

    const TERM: Term = Term {
        server: Ipv4Addr::LOCALHOST,
        next_hop: Mac([2; 6]),
        renews: 5_000,
        rebinds: 8_000,
        expires: 10_000,
        granted_unix_seconds: 0,
    };

    fn lease(term: Option<Term>) -> DhcpLease {
        let nothing = String::new;
        DhcpLease {
            id: AttachmentId::new("net", "web", "eth0").unwrap(),
            call: Invocation {
                plugin: nothing(),
                search_path: nothing(),
                args: nothing(),
                input: nothing(),
            },
            client: DhcpClient {
                boot_id: nothing(),
                sandbox: nothing(),
                cookie: None,
                link: 2,
                mac: Mac([2; 6]),
            },
            address: "10.1.0.2/24".parse().unwrap(),
            gateway: None,
            routes: Vec::new(),
            term,
            is_lost: false,
            problem: None,
            routes_in_use: None,
            is_handed_back: false,
        }
    }

    #[test]
    fn each_state_lasts_until_the_next_time_of_the_term() {
        for (second, state, left) in [
            (0, Bound, Some(5)),
            (5, Renewing, Some(3)),
            (9, Rebinding, Some(1)),
            (10, Lost, None),
        ] {
            let (lease, now) = (lease(Some(TERM)), Duration::from_secs(second));
            assert_eq!(lease.state(now), state);
            assert_eq!(lease.time_in_state(now), left.map(Duration::from_secs));
        }
    }

    #[test]
    fn a_refusal_ends_only_a_lease_that_a_server_has_confirmed() {
        for (term, state) in [(Some(TERM), Lost), (None, Rebinding)] {
            let mut lease = lease(term);
            lease.note_refusal("no".into());
            assert_eq!(lease.state(Duration::ZERO), state);
            lease.note_grant(TERM);
            assert_eq!((lease.state(Duration::ZERO), lease.problem), (Bound, None));
        }
    }
}

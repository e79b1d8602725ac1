//! What must hold at a quiet point, checked from the kernel and with real packets.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::AddAssign;
use std::sync::MutexGuard;

use anyhow::{Result, bail, ensure};
use holdfast_integration::{Host, Node, Protocol, SERVED_PORT};

use crate::identity::{Identity, State};
use crate::owners::Owners;
use crate::ports::{self, Allowed, Claim, Standing};
use crate::probe::{self, Patience, Probe};
use crate::soak::Soak;
use crate::steady::Steady;
use crate::{foreign, lists};

/// How much the audits have had to judge.
#[derive(Debug, Default)]
pub struct Tally {
    pub containers: usize,
    /// Endpoints that had to lead to a container.
    pub held_ports: usize,
    /// Endpoints that had to lead nowhere.
    pub free_ports: usize,
    /// Endpoints that could do either.
    pub uncertain_ports: usize,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.containers += other.containers;
        self.held_ports += other.held_ports;
        self.free_ports += other.free_ports;
        self.uncertain_ports += other.uncertain_ports;
    }
}

pub struct Audit<'a> {
    host: &'a Host,
    owners: Option<&'a Owners>,
    identities: Vec<MutexGuard<'a, Identity>>,
    claims: Vec<Claim>,
}

type Rule = fn(&[Claim], SocketAddr) -> Allowed;

impl<'a> Audit<'a> {
    pub fn new(soak: &'a Soak) -> Self {
        let identities = soak.identities.iter().map(|one| one.lock().unwrap());
        let identities: Vec<_> = identities.collect();
        Self {
            host: soak.host,
            owners: soak.owners.as_ref(),
            claims: identities.iter().flat_map(|one| one.claims()).collect(),
            identities,
        }
    }

    /// All that holds on a healed host.
    pub fn everything(&self) -> Result<Tally> {
        self.links()?;
        self.foreign_work()?;
        self.what_is_stopped()?;
        self.what_passes(Patience::Full)?;
        self.containers()?;
        self.ports(Allowed::holders)?;
        self.checks()?;
        self.rules_of_the_departed()?;
        Ok(self.tally())
    }

    /// For polling: it may fail just because the machine is slow.
    pub fn everything_briefly(&self) -> Result<()> {
        probe::all(&self.port_probes(Allowed::holders), Patience::Brief)?;
        probe::all(&self.container_probes(), Patience::Brief)?;
        self.what_passes(Patience::Brief)?;
        self.checks()?;
        self.rules_of_the_departed()
    }

    pub fn what_is_stopped(&self) -> Result<()> {
        self.owners
            .map_or(Ok(()), |owners| owners.audit_what_is_stopped(self.host))
    }

    fn what_passes(&self, patience: Patience) -> Result<()> {
        self.owners.map_or(Ok(()), |owners| {
            owners.audit_what_passes(self.host, patience)
        })
    }

    pub fn steady(&self, flows: &Steady) -> Result<()> {
        flows.audit(&self.claims)
    }

    /// No rule that a restored ruleset has brought back is about an address that nobody has.
    fn rules_of_the_departed(&self) -> Result<()> {
        let listed = self.host.sh("exec holdfast ls --json");
        let ruleset = self.host.sh("exec nft list ruleset");
        let mut named = lists::addresses_in(&ruleset);
        match named.find(|address| !listed.contains(&format!("\"{address}\""))) {
            Some(address) => bail!("no journal has {address}, and a rule does:\n{ruleset}"),
            None => Ok(()),
        }
    }

    /// No address is on two links. The acknowledged have what they were given, and the detached
    /// have nothing. No firewall reload excuses any of it.
    pub fn links(&self) -> Result<()> {
        let mut holders = BTreeMap::new();
        for identity in &self.identities {
            let Some(sandbox) = &identity.sandbox else {
                continue;
            };
            let (name, links) = (identity.name(), links_of(&sandbox.container));
            for &address in links.values().flatten() {
                if let Some(other) = holders.insert(address, name.clone()) {
                    bail!("{address} is on both {other} and {name}");
                }
            }
            match identity.state {
                State::Detached => ensure!(links.is_empty(), "{name} has {links:?} after DEL"),
                State::Acknowledged => {
                    let attachments = identity.attachments.iter();
                    let given = attachments.map(|a| (a.ifname.clone(), a.added().addresses()));
                    let given: BTreeMap<_, _> = given.collect();
                    ensure!(
                        links == given,
                        "{name} was given {given:?}, and has {links:?}"
                    );
                }
                State::Uncertain => {}
            }
        }
        Ok(())
    }

    /// The foreign plugin has had no DEL for an acknowledged container.
    pub fn foreign_work(&self) -> Result<()> {
        let files = foreign::files(self.host);
        let attachments = self.acknowledged().flat_map(|one| &one.attachments);
        for file in attachments.filter_map(foreign::file_of) {
            ensure!(files.contains(&file), "{} is gone", file.display());
        }
        Ok(())
    }

    /// The host reaches each acknowledged container, which reaches the outside.
    pub fn containers(&self) -> Result<()> {
        probe::all(&self.container_probes(), Patience::Full)
    }

    pub fn ports(&self, rule: Rule) -> Result<()> {
        probe::all(&self.port_probes(rule), Patience::Full)
    }

    /// CHECK passes for those who hold all of their ports, and fails for those who wait for one.
    fn checks(&self) -> Result<()> {
        for identity in self.acknowledged() {
            let name = identity.name();
            let standing = Standing::of(&name, &self.claims);
            for attachment in &identity.attachments {
                match (&standing, self.host.check_only(attachment)) {
                    (Standing::HoldsAll, Err(error)) => bail!("CHECK {name} failed: {error}"),
                    (Standing::Waits, Ok(())) => bail!("CHECK {name} passed without its port"),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn acknowledged(&self) -> impl Iterator<Item = &Identity> {
        let identities = self.identities.iter().map(|guard| &**guard);
        identities.filter(|identity| identity.state == State::Acknowledged)
    }

    fn container_probes(&self) -> Vec<Probe<'_>> {
        let mut probes = Vec::new();
        for identity in self.acknowledged() {
            let container = &identity.sandbox.as_ref().expect("a namespace").container;
            probes.extend(probes_from_host(self.host, identity));
            for attachment in &identity.attachments {
                let (network, addresses) = (&attachment.network, attachment.added().addresses());
                probes.extend(addresses.into_iter().map(|address| Probe {
                    from: container,
                    source: lists::has_plugin(network, "sbr").then_some(address),
                    to: self.host.outside_server(address),
                    allowed: Allowed::only("outside"),
                    must_be_masqueraded: lists::masquerades(network),
                }));
            }
        }
        probes
    }

    fn port_probes(&self, rule: Rule) -> Vec<Probe<'_>> {
        let probe = |to: SocketAddr| Probe {
            from: if to.ip().is_loopback() {
                self.host
            } else {
                self.host.outside()
            },
            source: None,
            to,
            allowed: rule(&self.claims, to),
            must_be_masqueraded: false,
        };
        ports::endpoints().map(probe).collect()
    }

    fn tally(&self) -> Tally {
        let mut tally = Tally {
            containers: self.acknowledged().count(),
            ..Tally::default()
        };
        for endpoint in ports::endpoints() {
            match Allowed::holders(&self.claims, endpoint) {
                Allowed { nowhere: false, .. } => tally.held_ports += 1,
                Allowed { servers, .. } if servers.is_empty() => tally.free_ports += 1,
                _ => tally.uncertain_ports += 1,
            }
        }
        tally
    }
}

/// This needs no rule, so it holds for an acknowledged container at every moment.
pub fn answers_the_host(host: &Host, identity: &Identity) -> Result<()> {
    probes_from_host(host, identity).try_for_each(|one| one.send(Protocol::Tcp, Patience::Full))
}

fn probes_from_host<'a>(host: &'a Host, identity: &Identity) -> impl Iterator<Item = Probe<'a>> {
    addresses_of(identity).map(move |address| Probe {
        from: host,
        source: None,
        to: (address, SERVED_PORT).into(),
        allowed: Allowed::only(&identity.name()),
        must_be_masqueraded: false,
    })
}

fn addresses_of(identity: &Identity) -> impl Iterator<Item = IpAddr> {
    let attachments = identity.attachments.iter();
    attachments.flat_map(|attachment| attachment.added().addresses())
}

/// The global addresses of each link that a plugin made.
fn links_of(container: &Node) -> BTreeMap<String, Vec<IpAddr>> {
    let mut links = BTreeMap::new();
    for link in container.ip("address show") {
        let name = link["ifname"].as_str().expect("a link's name");
        if name.starts_with("eth") {
            let entries = link["addr_info"].as_array().into_iter().flatten();
            let global = entries.filter(|entry| entry["scope"] == "global");
            let addresses = global.filter_map(|entry| entry["local"].as_str()?.parse().ok());
            links.insert(name.to_owned(), addresses.collect());
        }
    }
    links
}

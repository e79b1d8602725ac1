//! Taking an attachment apart. It needs no more than the attachment's identity,
//! and goes on past errors: what could not be removed stays in the journal.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use cni::{CniResult, Config, Invocation, LinkName, Target, Verb};
use kernel::{Family, Link, Namespace};
use netfilter::{ChainName, Expected, Forwarding, IngressPolicy, Owner, Plan, Purpose, Ruleset};

use crate::attachment::Attachment;
use crate::error::{Failures, despite_the_disk};
use crate::host::{Flag, Guarded};
use crate::pass::{Aim, Pass};
use crate::witness::Stranger;
use crate::{Action, Host, Part, Result, witness};

/// What a call says about where an attachment's things may be. It matters when
/// the journal does not know, as for a container of the reference plugins.
#[derive(Clone, Default)]
pub struct Clues {
    pub previous: Option<CniResult>,
    pub lease_directory: Option<PathBuf>,
    pub bridge: Option<LinkName>,
    /// An IPAM plugin other than host-local.
    pub ipam: Option<Invocation>,
    /// A firewalld zone.
    pub zone: Option<String>,
    /// The path of the container's namespace, as the caller gave it.
    pub(crate) sandbox: String,
    /// Whether the process ends after this, and may leave a child behind.
    pub(crate) exiting: bool,
}

impl Clues {
    /// A `prevResult` that cannot be read is no reason to fail DEL.
    pub fn from(config: &Config) -> Self {
        Self {
            previous: config.previous().ok().flatten(),
            ..Self::default()
        }
    }
}

impl Host {
    /// DEL of one part, and of those that would be left hanging without it.
    /// It is for a plugin about to exit, and leaves the kernel's waits to short-lived children.
    pub fn delete(&self, target: &Target, part: Part, clues: Clues) -> Result<()> {
        let parts: &[Part] = match part {
            Part::Interface => &Part::ALL,
            Part::Leases => &[Part::Leases, Part::Forwarding, Part::Ports],
            _ => &[part],
        };
        let _ipam = (part == Part::Interface)
            .then(|| self.lock(Guarded::Ipam(&target.id.key())))
            .transpose()?;
        let mut attachment = self.open_attachment(&target.id)?;
        let summary = attachment.record.summary(part);
        attachment.begin_deletion();
        attachment.remove(
            parts,
            &Clues {
                sandbox: target.sandbox.clone(),
                exiting: true,
                ..clues
            },
        )?;
        if let Some(summary) = summary {
            self.log(Action::Del, &target.id, &summary);
            self.netfilter()?
                .socket()
                .inspect(|socket| socket.close_later());
        }
        Ok(())
    }

    /// Removes all of an owner's rules of these purposes, in one plan. With nothing to remove, it
    /// takes no lock.
    pub(crate) fn release_rules(
        &self,
        owner: &Owner,
        recorded: &[(Purpose, Option<Ruleset>)],
        forwarding: Expected,
        pass: &mut Pass,
    ) -> Result<()> {
        let draw_up = |plan: &mut Plan| {
            for (purpose, rules) in recorded {
                if *purpose == Purpose::Forward {
                    plan.focus_on(owner, forwarding)?;
                }
                plan.release(owner, *purpose, rules.as_ref(), None)?;
                if *purpose == Purpose::Ports {
                    plan.release_guard(&owner.key)?;
                }
            }
            Ok(())
        };
        if recorded.iter().all(|(_, rules)| rules.is_none()) {
            let mut plan = self.netfilter()?.plan()?;
            draw_up(&mut plan)?;
            if plan.is_empty() {
                return Ok(());
            }
        }
        self.settle(pass, &owner.key, None, draw_up)
    }

    /// The link of an attachment that the reference plugins made, which bears no witness. Its name
    /// alone proves nothing: it must be on our bridge, and match the result or hold our lease.
    pub(crate) fn inherited_link(
        &self,
        ifname: &str,
        clues: &Clues,
        leased: &[IpAddr],
        namespace: Option<&Namespace>,
    ) -> Result<Option<Link>> {
        let Some(bridge) = &clues.bridge else {
            return Ok(None);
        };
        let bridge = self.stack.link_named(bridge)?.map(|bridge| bridge.index);
        let unclaimed = |link: &Link| link.is_veth() && witness::key_on(link).is_none();
        let on_bridge =
            |link: &Link| unclaimed(link) && link.master.is_some() && link.master == bridge;
        for named in clues
            .previous
            .iter()
            .flat_map(|result| &result.interfaces)
            .filter(|one| one.sandbox.is_none())
        {
            let link = self.stack.link_named(&named.name)?;
            if let Some(link) = link.filter(|link| {
                unclaimed(link)
                    && link.peer_namespace.is_some()
                    && Some(link.mac) == named.ethernet()
            }) {
                return Ok(Some(link));
            }
        }
        if !leased.is_empty() {
            let mut strangers = self.strangers()?.into_iter().flatten();
            return Ok(strangers
                .find(|Stranger { link, addresses }| {
                    on_bridge(link) && leased.iter().any(|one| addresses.contains(one))
                })
                .map(|stranger| stranger.link));
        }
        match namespace.filter(|_| clues.lease_directory.is_none()) {
            Some(namespace) => Ok(self.peer_of(namespace, ifname)?.filter(on_bridge)),
            None => Ok(None),
        }
    }
}

impl Attachment<'_> {
    /// DEL spans several processes. From its first step on, repair keeps away.
    pub fn begin_deletion(&self) {
        if self.has_journal() {
            self.host.set_flag(Flag::Deleted, &self.key, true);
        }
    }

    /// Removes everything, with no DEL to go by. The caller has seized the attachment.
    pub fn reclaim(
        &mut self,
        lease_directory: Option<&Path>,
        bridge: Option<LinkName>,
        reason: &str,
    ) -> Result<()> {
        let held = self
            .record
            .addresses()
            .iter()
            .map(|address| format!(" {address}"))
            .collect::<String>();
        let sandbox = self
            .host
            .namespace_of(&self.record)?
            .map(|_| self.record.placement.sandbox.clone())
            .unwrap_or_default();
        let mut failures = Failures::default();
        self.begin_deletion();
        failures.keep(self.undo_chains(&sandbox));
        // No DEL will come to try a failed plugin again, and it must not hold the address for ever.
        self.record.chains.clear();
        failures.keep(despite_the_disk(self.save()));
        let clues = Clues {
            lease_directory: lease_directory.map(PathBuf::from),
            bridge,
            sandbox,
            ..Clues::default()
        };
        failures.keep(self.remove(&Part::ALL, &clues));
        self.host.log(
            Action::Reclaim,
            &self.record.id,
            &format!("released{held}: {reason}"),
        );
        failures.into_result()
    }

    /// Rules go first and leases last, so that an address is never free while anything still uses
    /// it.
    pub fn remove(&mut self, parts: &[Part], clues: &Clues) -> Result<()> {
        let mut failures = Failures::default();
        let recorded = self
            .record
            .leases
            .as_ref()
            .map(|leases| leases.directory.clone());
        let mut directories: Vec<_> = recorded
            .iter()
            .chain(&clues.lease_directory)
            .filter(|_| parts.contains(&Part::Leases))
            .cloned()
            .collect();
        directories.dedup();
        let unrecorded = directories
            .first()
            .filter(|_| self.record.interface.is_none());
        let leased = unrecorded
            .and_then(|directory| failures.keep(despite_the_disk(self.leased_in(directory))))
            .unwrap_or_default();

        let mut done = parts.to_vec();
        let rules_gone = failures
            .keep(self.remove_rules(parts, clues, &leased))
            .is_some();
        done.retain(|&part| rules_gone || matches!(part, Part::Leases | Part::Checkpoint));
        if parts.contains(&Part::Interface) {
            let stuck: &[Part] = match failures.keep(self.remove_interface(clues, &leased)) {
                None => &[Part::Interface, Part::Leases],
                Some(ipam) => failures.keep(ipam).map_or(&[Part::Interface], |()| &[]),
            };
            done.retain(|part| !stuck.contains(part));
        }
        let before = self.record.leases.clone();
        done.iter().for_each(|&part| self.record.forget(part));
        let formerly = before.as_ref().map_or(&[][..], |leases| &leases.addresses);
        for directory in directories.iter().filter(|_| done.contains(&Part::Leases)) {
            if let Err(error) = self.trim_leases(directory, formerly) {
                self.record.leases.clone_from(&before);
                failures.keep(despite_the_disk(Err::<(), _>(error)));
            }
        }
        failures.keep(despite_the_disk(self.save()));
        failures.into_result()
    }

    /// Removes the rules of `parts` from the host, and leaves the record as it is.
    pub fn remove_rules(&self, parts: &[Part], clues: &Clues, leased: &[IpAddr]) -> Result<()> {
        let (record, mut owner) = (&self.record, self.owner());
        owner.addresses.extend(leased);
        if owner.addresses.is_empty() {
            // A late DEL may name an address that has since gone to another container.
            for address in clues
                .previous
                .iter()
                .flat_map(|result| &result.ips)
                .map(|ip| ip.address.ip())
            {
                if self
                    .host
                    .rival_link(&record.id.network, address, Some(&self.key))?
                    .is_none()
                {
                    owner.addresses.push(address);
                }
            }
        }
        let is_unrecorded = record.forwarding.is_none() && !owner.addresses.is_empty();
        let zone = match &clues.zone {
            Some(zone) if is_unrecorded && netfilter::firewalld_answers()? => Some(zone.clone()),
            _ => None,
        };
        let presumed = zone.map(|zone| Forwarding {
            addresses: owner.addresses.clone(),
            zone: Some(zone),
            admin_chain: ChainName::default_admin(),
            passages: Vec::new(),
            bridge: None,
            policy: IngressPolicy::Open,
        });
        let (mut recorded, mut pass) = (Vec::new(), Pass::new(Aim::Add, None));
        if parts.contains(&Part::Ports) {
            recorded.push((
                Purpose::Ports,
                record
                    .ports
                    .as_ref()
                    .map(|ports| Ruleset::ports(&record.id, ports, &Default::default())),
            ));
            if self.host.is_flagged(Flag::StaleFlows, &self.key) {
                let ports = record
                    .ports
                    .iter()
                    .flat_map(|ports| ports.routes())
                    .map(|(port, _)| (port, None));
                pass.stale_flows.expect(self.host, &self.key, ports, false);
            }
        }
        if parts.contains(&Part::Forwarding) {
            recorded.push((
                Purpose::Forward,
                record
                    .forwarding
                    .as_ref()
                    .or(presumed.as_ref())
                    .map(Ruleset::forward),
            ));
        }
        if parts.contains(&Part::Interface) {
            let rules = |purpose| {
                record
                    .interface
                    .as_ref()
                    .and_then(|interface| interface.rules(record, purpose, &interface.host_name))
            };
            recorded.extend(
                [Purpose::Masquerade, Purpose::SourceFilter]
                    .map(|purpose| (purpose, rules(purpose))),
            );
        }
        if recorded.is_empty() {
            return Ok(());
        }
        // Without a journal, it may be the reference's.
        let forwarding = match record.forwarding {
            None if self.has_journal() => Expected::Nothing,
            _ => Expected::Rules,
        };
        self.host
            .release_rules(&owner, &recorded, forwarding, &mut pass)
            .and_then(|()| pass.stale_flows.clear(self.host))
    }

    /// Fails if the link may still be there. Otherwise returns how a foreign IPAM plugin's DEL
    /// went.
    pub fn remove_interface(&mut self, clues: &Clues, leased: &[IpAddr]) -> Result<Result<()>> {
        let ipam = self
            .record
            .interface
            .as_ref()
            .map_or(clues.ipam.clone(), |interface| interface.ipam.clone());
        let mut link = self.link()?;
        let needs_namespace = ipam.is_some() || (link.is_none() && self.record.interface.is_none());
        let namespace = if needs_namespace {
            Namespace::open(Path::new(&clues.sandbox))?
        } else {
            None
        };
        if link.is_none() && self.record.interface.is_none() {
            link = self.host.inherited_link(
                &self.record.id.ifname,
                clues,
                leased,
                namespace.as_ref(),
            )?;
        }
        let Some(ipam) = ipam else {
            return link
                .map_or(Ok(()), |link| self.delete_link(&link, clues.exiting))
                .map(Ok);
        };
        // DHCP gives its lease back through the link, so that stays for now and only loses its
        // addresses.
        match (&link, &namespace) {
            (Some(link), Some(namespace)) if self.host.leads_into(link, namespace)? => {
                strip(namespace, link)?
            }
            (Some(link), _) => self.delete_link(link, false)?,
            (None, _) => {}
        }
        let target = self.target(if namespace.is_some() {
            &clues.sandbox
        } else {
            ""
        });
        let released =
            self.unlocked(|| ipam.call(Verb::Del, Some(&target), clues.previous.as_ref()))?;
        link.map_or(Ok(()), |link| self.delete_link(&link, clues.exiting))?;
        Ok(released.map_err(Into::into))
    }

    fn delete_link(&self, link: &Link, exiting: bool) -> Result<()> {
        self.host.pin_mac_borrowed_from(link, None)?;
        if !exiting {
            return Ok(self.host.stack.delete_link(link)?);
        }
        // With the lock, the child keeps a retry waiting should we be killed before it has acted.
        // We unlock for both.
        let lock = self.held_lock().map(AsFd::as_fd);
        Ok(self.host.stack.delete_link_without_waiting(link, lock)?)
    }
}

fn strip(namespace: &Namespace, port: &Link) -> Result<()> {
    let stack = namespace.route_socket();
    if let Some(inside) = stack.link_at(port.peer)? {
        for family in Family::BOTH {
            stack
                .addresses_on(&inside, family)?
                .into_iter()
                .try_for_each(|address| stack.remove_address(&inside, address))?;
        }
    }
    Ok(())
}

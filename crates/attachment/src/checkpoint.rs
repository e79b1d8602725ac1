//! The part that `checkpoint` sets up: the chain's final result, and a witness on a foreign
//! plugin's link.

use std::net::IpAddr;

use cni::{CniResult, Target};
use kernel::Namespace;

use crate::attachment::{Attachment, addresses_inside};
use crate::host::Guarded;
use crate::pass::Pass;
use crate::{Checkpoint, Error, Host, Part, Result, witness};

impl Host {
    /// ADD of a `checkpoint` that is last in its chain.
    pub fn add_checkpoint(&self, target: &Target, result: &CniResult, repair: bool) -> Result<()> {
        let namespace = target.namespace()?;
        self.add(target, Some(&namespace), Part::Checkpoint, |attachment| {
            if let Some(interface) = &mut attachment.record.interface {
                interface.defer_to(result, &target.id.ifname);
            }
            attachment.checkpoint(result, repair, &namespace)
        })
    }

    pub fn check_checkpoint(
        &self,
        target: &Target,
        previous: &CniResult,
        repair: bool,
    ) -> Result<()> {
        let namespace = target.namespace()?;
        self.check(
            target,
            Some(&namespace),
            Part::Checkpoint,
            |attachment, _| {
                let Some(checkpoint) = &attachment.record.checkpoint else {
                    attachment.record.checkpoint = Some(Checkpoint {
                        result: previous.clone(),
                        addresses: addresses_of(previous, target),
                        repair,
                    });
                    return Ok(());
                };
                let macs = [previous, &checkpoint.result].map(|result| {
                    result
                        .inside(&target.id.ifname)
                        .and_then(|inside| inside.ethernet())
                });
                if let [Some(given), Some(recorded)] = macs
                    && given != recorded
                {
                    return Err(Error::Differences(vec![format!(
                        "prevResult has the MAC {given}, and the journal {recorded}"
                    )]));
                }
                refuse_other_addresses(
                    &addresses_of(previous, target),
                    &addresses_of(&checkpoint.result, target),
                )
            },
        )
    }

    /// DEL of either form. `unrecorded` is run if the journal knows of no chain.
    pub fn delete_checkpoint(
        &self,
        target: &Target,
        previous: Option<&CniResult>,
        unrecorded: Vec<cni::Invocation>,
    ) -> Result<()> {
        let _chain = self.lock(Guarded::Chain(&target.id.key()))?;
        let mut attachment = self.open_attachment(&target.id)?;
        attachment.begin_deletion();
        attachment.delete_chains(target, previous, unrecorded)
    }
}

pub(crate) fn addresses_of(result: &CniResult, target: &Target) -> Vec<IpAddr> {
    result
        .ips_of(&target.id.ifname)
        .map(|ip| ip.address.ip())
        .collect()
}

/// A `prevResult` with other addresses is about some other life of the container, and cannot be
/// restored.
pub(crate) fn refuse_other_addresses(given: &[IpAddr], recorded: &[IpAddr]) -> Result<()> {
    if given.len() == recorded.len() && recorded.iter().all(|address| given.contains(address)) {
        return Ok(());
    }
    Err(Error::Differences(vec![format!(
        "prevResult has the addresses {given:?}, and the journal {recorded:?}"
    )]))
}

impl Attachment<'_> {
    /// Commits `result` as the attachment's.
    pub fn checkpoint(
        &mut self,
        result: &CniResult,
        repair: bool,
        namespace: &Namespace,
    ) -> Result<()> {
        let addresses = self.witness_foreign_link(result, namespace)?;
        self.record.checkpoint = Some(Checkpoint {
            result: result.clone(),
            addresses,
            repair,
        });
        self.commit()
    }

    /// Makes the host's end of the container's veth its witness, whoever made it.
    /// Returns the addresses of `result` that are on the container's end.
    pub fn witness_foreign_link(
        &mut self,
        result: &CniResult,
        namespace: &Namespace,
    ) -> Result<Vec<IpAddr>> {
        let id = &self.record.id;
        let present = addresses_inside(namespace, &id.ifname)?;
        let addresses: Vec<_> = result
            .ips_of(&id.ifname)
            .map(|ip| ip.address.ip())
            .filter(|address| present.contains(address))
            .collect();
        if self.record.interface.is_none()
            && result.inside(&id.ifname).is_some()
            && let Some(link) = self.host.peer_of(namespace, &id.ifname)?
            && witness::key_on(&link).is_none_or(|key| key == self.key)
        {
            // Recorded after the fact, unlike all else: a witness that was only meant would read as
            // death.
            self.record.placement.origin.witnessed = self.host.witness(&link, id, &addresses)?;
        }
        Ok(addresses)
    }

    /// We cannot rebuild what a foreign plugin made, but we can tell that it is gone.
    pub fn reconcile_checkpoint(&mut self, pass: &mut Pass) -> Result<()> {
        let (Some(checkpoint), Some(namespace)) = (self.record.checkpoint.clone(), pass.namespace)
        else {
            return Ok(());
        };
        let ifname = self.record.id.ifname.clone();
        let placement = &self.record.placement;
        let moved = match self.link()? {
            Some(link) => !self.host.leads_into(&link, namespace)?,
            None if pass.inherited
                || (placement.origin.witnessed && self.record.interface.is_some()) =>
            {
                false
            }
            None => {
                placement.origin.boot_id != self.host.boot_id
                    || placement.cookie != namespace.route_socket().cookie()?
            }
        };
        if moved {
            pass.differences.push(format!(
                "the network namespace is not the one that was attached, at {:?}",
                placement.sandbox
            ));
        }
        let present = addresses_inside(namespace, &ifname)?;
        for address in checkpoint
            .addresses
            .iter()
            .filter(|address| !present.contains(address))
        {
            // Our own interface has said so already, where the pass covers both.
            let difference = format!("the address {address} is missing from {ifname}");
            if !pass
                .differences
                .iter()
                .any(|known| known.starts_with(&format!("the address {address}/")))
            {
                pass.differences.push(difference);
            }
        }
        if pass.mends() {
            self.witness_foreign_link(&checkpoint.result, namespace)?;
            crate::error::despite_the_disk(self.save())?;
        }
        Ok(())
    }
}

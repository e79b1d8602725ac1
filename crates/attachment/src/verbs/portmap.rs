use cni::Target;
use netfilter::{Nat, PortMappings, Purpose};

use crate::pass::{Aim, Pass};
use crate::{BackendKind, Clues, Host, Part, Result};

impl Host {
    /// ADD of `portmap`. With no ports, it only removes those of an earlier ADD.
    pub fn add_ports(&self, target: &Target, wanted: Option<&PortMappings>) -> Result<()> {
        let namespace = target.namespace()?;
        let Some(wanted) = wanted else {
            if self.peek(&target.id).record.ports.is_none() {
                return Ok(());
            }
            return self
                .open_attachment(&target.id)?
                .remove(&[Part::Ports], &Clues::default());
        };
        self.add(target, Some(&namespace), Part::Ports, |attachment| {
            // Conditions are not compared word for word, so a change in them takes a fresh start.
            let conditions =
                |ports: &PortMappings| (ports.conditions_v4.clone(), ports.conditions_v6.clone());
            if attachment
                .record
                .ports
                .as_ref()
                .is_some_and(|old| conditions(old) != conditions(wanted))
            {
                attachment.remove_rules(&[Part::Ports], &Clues::default(), &[])?;
            }
            attachment.record.forget(Part::Ports);
            attachment.record.ports = Some(wanted.clone());
            attachment.commit()?;
            attachment.converge(&mut Pass::new(Aim::Add, Some(&namespace)), &[Part::Ports])
        })
    }

    /// CHECK of the recorded ports, or of `given` where the call names others.
    pub fn check_ports(
        &self,
        target: &Target,
        given: Option<&PortMappings>,
        configured: Option<BackendKind>,
    ) -> Result<()> {
        let namespace = target.namespace()?;
        if given.is_none() && self.peek(&target.id).readable()?.record.ports.is_none() {
            return Ok(());
        }
        self.check(target, Some(&namespace), Part::Ports, |attachment, _| {
            match (&mut attachment.record.ports, given) {
                (_, None) => {}
                (Some(recorded), Some(given)) => {
                    // Nomad sends the mappings in the same order each time, but nothing says that
                    // it must.
                    let sorted = |ports: &PortMappings| {
                        ports.routes().collect::<std::collections::HashSet<_>>()
                    };
                    if sorted(recorded) != sorted(given) {
                        (recorded.targets, recorded.mappings) =
                            (given.targets.clone(), given.mappings.clone());
                    }
                }
                (None, Some(given)) => {
                    attachment.record.ports = Some(given.clone());
                    let backend = match attachment.inherited_backend(Purpose::Ports)? {
                        Some(backend) => backend,
                        None => self.backend_for(Nat::Ports, configured)?,
                    };
                    attachment.record.ports = Some(PortMappings {
                        backend,
                        ..given.clone()
                    });
                }
            }
            Ok(())
        })
    }
}

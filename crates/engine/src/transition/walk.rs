//! One walk over an attachment's resources: each is observed, compared, and perhaps corrected.

use model::{Difference, LinkId, Mode, Observed, Problem, Resource, Spec};
use netfilter::Purpose;

use super::Policy;
use super::kernel::{Kernel, Milestone, View, Write};
use super::report::{Report, append_new};
use crate::{Error, Result};

/// A link is made, joins its bridge and gets its name back, and is looked at anew after each.
const ROUNDS: usize = 4;

pub(super) fn run(
    kernel: &mut impl Kernel,
    before: Option<&Spec>,
    after: &Spec,
    policy: Policy,
) -> Result<Report> {
    let scope = &policy.scope.with_dependents(before.unwrap_or(after), after);
    let mut walk = Walk {
        kernel,
        mode: policy.mode,
        view: View {
            before,
            after,
            observed: Observed::default(),
        },
        report: Report::default(),
        made: Vec::new(),
    };
    let mut purposes = scope.purposes();
    for resource in scope.build_order(after) {
        let outcome = match resource {
            // They all go in one batch.
            Resource::Rules(_) => walk.rules(&std::mem::take(&mut purposes)),
            Resource::Tag => walk.tag(),
            _ => walk.resource(&resource),
        };
        walk.go_on_after(outcome)?;
    }
    if scope.contains(&Resource::Link(LinkId::Container)) && walk.awaits_traffic() {
        let outcome = walk.pass(Milestone::LinksAreSetUp);
        walk.go_on_after(outcome)?;
    }
    Ok(walk.report)
}

struct Walk<'a, K> {
    kernel: &'a mut K,
    mode: Mode,
    view: View<'a>,
    report: Report,
    /// The links that this walk has made, which a repair sets up as ADD would.
    made: Vec<LinkId>,
}

impl<K: Kernel> Walk<'_, K> {
    fn go_on_after(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if self.mode == Mode::Repair => self.report.errors.push(error),
            other => other?,
        }
        Ok(())
    }

    fn pass(&mut self, milestone: Milestone) -> Result<()> {
        self.kernel.pass(milestone, &mut self.view)
    }

    fn resource(&mut self, resource: &Resource) -> Result<()> {
        let mandate = self.kernel.mandate();
        let mut has_sysctls_to_write = false;
        for _ in 0..ROUNDS {
            let mut differences = self.differences_of(resource)?;
            if self.mode == Mode::Repair && !self.kernel.record().may_write_inside(mandate) {
                let changed = differences.extract_if(.., |one| one.is_inside()).collect();
                append_new(&mut self.report.changed, changed);
            }
            if self.mode == Mode::Check || *resource == Resource::FinalResult {
                append_new(&mut self.report.left, differences);
                break;
            }
            if *resource == Resource::Leases {
                return self.restore_leases(differences);
            }
            has_sysctls_to_write |= differences
                .iter()
                .any(|one| matches!(one.problem, Problem::Sysctl { .. }));
            if !self.apply_until_reread_needed(differences)? {
                break;
            }
        }
        match resource {
            _ if self.mode == Mode::Check => Ok(()),
            Resource::Link(id) if self.is_the_interface(resource) => {
                // A standalone link that is out of reach may well be there.
                let observed = &self.view.observed;
                self.report.is_unfit_for_rules |=
                    observed.links.contains_key(id) && observed.link(id).is_none();
                if self.report.is_unfit_for_rules {
                    return Ok(());
                }
                self.pass(Milestone::InterfaceExists {
                    is_new: self.made.contains(id),
                })
            }
            Resource::Overrides if has_sysctls_to_write && self.report.is_whole() => {
                self.note_sysctls()
            }
            Resource::FinalResult => self.pass(Milestone::ResultIsCompared),
            _ => Ok(()),
        }
    }

    /// The kernel may keep another value than it was given, and that is no difference from then on.
    fn note_sysctls(&mut self) -> Result<()> {
        self.kernel.observe(&Resource::Overrides, &mut self.view)?;
        match self
            .kernel
            .record()
            .note_sysctls(&self.view.observed.sysctls)
        {
            true if self.mode == Mode::Add => self.kernel.write(Write::Commit),
            true => self.kernel.write(Write::IfPossible),
            false => Ok(()),
        }
    }

    /// Whether it is the link that is made to give the container its interface.
    fn is_the_interface(&self, resource: &Resource) -> bool {
        self.view.after.interface().map(Resource::Link).as_ref() == Some(resource)
    }

    fn differences_of(&mut self, resource: &Resource) -> Result<Vec<Difference>> {
        self.kernel.observe(resource, &mut self.view)?;
        let mode = match resource {
            Resource::Link(id) | Resource::Routes(id) if self.made.contains(id) => Mode::Add,
            Resource::Overrides if self.made.contains(&LinkId::Container) => Mode::Add,
            _ => self.mode,
        };
        let View {
            before,
            after,
            observed,
        } = &self.view;
        let (resources, ifname) = (
            std::slice::from_ref(resource),
            &self.kernel.record().id.ifname,
        );
        let mut found = model::diff(
            before.unwrap_or(after),
            after,
            observed,
            resources,
            ifname,
            mode,
        );
        if self.kernel.is_adopting() {
            // The reference leaves an existing bridge as it is, and its releases differ over whether a
            // port stays in the default VLAN.
            found.retain(|one| {
                !matches!(
                    one.problem,
                    Problem::NoVlanFiltering | Problem::ExtraVlans(_)
                )
            });
        }
        Ok(found)
    }

    /// Returns whether the resource has to be observed anew.
    fn apply_until_reread_needed(&mut self, differences: Vec<Difference>) -> Result<bool> {
        for difference in differences {
            if !self.may_correct(&difference) {
                append_new(&mut self.report.left, vec![difference]);
                continue;
            }
            let outcome = self.correct(&difference);
            let needs_rereading = outcome.is_ok() && difference.unsettles_link();
            match outcome {
                Ok(()) => append_new(&mut self.report.corrected, vec![difference]),
                // The refusal has the difference's own words.
                Err(Error::Differences(_)) if self.mode == Mode::Repair => {
                    self.report.left.push(difference)
                }
                // The route that is still missing is the next repair's reason to try again.
                Err(error) if matches!(difference.problem, Problem::StrayRoute(_)) => {
                    return Err(error);
                }
                Err(error) => {
                    self.go_on_after(Err(error))?;
                    append_new(&mut self.report.left, vec![difference]);
                }
            }
            if needs_rereading {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn may_correct(&self, difference: &Difference) -> bool {
        let is_unfit = self.report.is_unfit_for_rules;
        match &difference.resource {
            resource if difference.is_a_missing_link() && self.is_the_interface(resource) => {
                !is_unfit && self.kernel.has_namespace()
            }
            Resource::Addresses(LinkId::Container)
            | Resource::Routes(LinkId::Container | LinkId::HostEnd)
            | Resource::PolicyRouting => !is_unfit,
            _ => true,
        }
    }

    fn correct(&mut self, difference: &Difference) -> Result<()> {
        let missing = difference
            .resource
            .link()
            .filter(|_| difference.is_a_missing_link());
        if missing.is_some()
            && self.is_the_interface(&difference.resource)
            && self.mode == Mode::Repair
        {
            self.pass(Milestone::InterfaceIsLost)?;
        }
        self.kernel.correct(difference, &mut self.view)?;
        if let Some(id) = missing {
            self.made.push(id.clone());
            self.made.extend(self.view.after.peer_of(id).cloned());
        }
        Ok(())
    }

    fn restore_leases(&mut self, differences: Vec<Difference>) -> Result<()> {
        if differences.is_empty() {
            return Ok(());
        }
        let restored = self.kernel.restore_leases();
        match &restored {
            Ok(()) => self.report.corrected.extend(differences),
            Err(error) => {
                // A failing disk is no reason to leave a container cut off. Its tags still guard it.
                self.report.is_unfit_for_rules |= !error.is_of_the_disk();
                self.report.left.extend(differences);
            }
        }
        restored
    }

    fn tag(&mut self) -> Result<()> {
        if self.mode == Mode::Check || self.report.is_unfit_for_rules {
            return Ok(());
        }
        let tagged = self.pass(Milestone::RulesAreInPlace);
        self.report.is_unfit_for_rules |= tagged.is_err();
        tagged
    }

    fn has_changed_links(&self) -> bool {
        self.report
            .corrected
            .iter()
            .any(|one| one.resource.link().is_some())
    }

    fn rules(&mut self, purposes: &[Purpose]) -> Result<()> {
        if !purposes.is_empty() && !self.report.is_unfit_for_rules {
            let was_running = self.mode == Mode::Repair || !self.has_changed_links();
            let found = self.kernel.want_rules(purposes, &self.view, was_running)?;
            self.report.note_rules(found, self.mode);
        }
        Ok(())
    }

    fn awaits_traffic(&self) -> bool {
        let has_its_links =
            (self.report.left.iter()).all(|one| !matches!(one.resource, Resource::Link(_)));
        let is_restored =
            self.has_changed_links() && has_its_links && !self.report.is_unfit_for_rules;
        self.mode == Mode::Add || (self.mode == Mode::Repair && is_restored)
    }
}

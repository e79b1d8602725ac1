//! One walk over an attachment's resources: each is observed, compared, and perhaps corrected.

use kernel::Namespace;
use model::{Difference, LinkId, Mode, Problem, Resource, Scope, Spec, diff};
use netfilter::HostPort;

use crate::adoption::Adoption;
use crate::attachment::Attachment;
use crate::error::{Failures, despite_the_disk};
use crate::resources::{Kernel, final_result, ready, tag};
use crate::rules::{self, StaleFlows, Subject};
use crate::{Error, Result, leases, placement, rebuild, unleased};

/// A link is made, joins its bridge and gets its name back, and is looked at anew after each.
const ROUNDS: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Options<'a> {
    pub mode: Mode,
    /// The container's namespace. Without it, only the host's side is compared.
    pub namespace: Option<&'a Namespace>,
    pub adoption: Option<&'a Adoption>,
    /// Set if the record has just changed: the host ports that it asked for before. Rules that it no
    /// longer wants are then removed.
    pub former_ports: Option<&'a [HostPort]>,
}

impl<'a> Options<'a> {
    pub fn new(mode: Mode, namespace: Option<&'a Namespace>) -> Self {
        Self {
            mode,
            namespace,
            adoption: None,
            former_ports: None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Report {
    pub corrected: Vec<Difference>,
    /// What is still so.
    pub left: Vec<Difference>,
    /// What a repair has left inside the container, as that one's own doing.
    pub changed: Vec<Difference>,
    /// Only a repair goes on past an error.
    pub errors: Vec<Error>,
    /// Whether it has no link, or its address has gone to another. No rule may then lead to it.
    pub is_unfit_for_rules: bool,
}

impl Report {
    /// Fails over anything but a claim that waits its turn.
    pub fn into_result(mut self) -> Result<()> {
        self.left
            .retain(|difference| !difference.is_a_waiting_claim());
        if !self.left.is_empty() {
            self.errors.push(Error::Differences(self.left));
        }
        Failures(self.errors).into_result()
    }

    /// Sorts what a change of rules found. Waiting claims are as they were.
    pub fn note_rules(&mut self, found: Vec<Difference>, mode: Mode) {
        let is_left = |one: &Difference| mode == Mode::Check || one.is_a_waiting_claim();
        let (left, corrected) = found.into_iter().partition(is_left);
        append_new(&mut self.left, left);
        append_new(&mut self.corrected, corrected);
    }
}

fn append_new(list: &mut Vec<Difference>, mut found: Vec<Difference>) {
    found.retain(|one| !one.is_routine() && !list.iter().any(|known| one.repeats(known)));
    list.append(&mut found);
}

/// How the resources of `scope` differ from the record.
pub(crate) fn compare(
    attachment: &mut Attachment,
    scope: &Scope,
    options: Options,
) -> Result<Vec<Difference>> {
    let options = Options {
        mode: Mode::Check,
        ..options
    };
    let spec = attachment.record.spec();
    Ok(reconcile(
        attachment,
        &spec,
        scope,
        options,
        &mut StaleFlows::default(),
    )?
    .left)
}

/// Corrects them, and then clears the flows that this left stale.
pub(crate) fn converge(
    attachment: &mut Attachment,
    scope: &Scope,
    options: Options,
) -> Result<Report> {
    converge_on(attachment, &attachment.record.spec(), scope, options)
}

pub(crate) fn converge_on(
    attachment: &mut Attachment,
    spec: &Spec,
    scope: &Scope,
    options: Options,
) -> Result<Report> {
    let mut flows = StaleFlows::default();
    let report = reconcile(attachment, spec, scope, options, &mut flows);
    let cleared = flows.clear(attachment.host);
    report.and_then(|report| cleared.map(|()| report))
}

pub(crate) fn reconcile(
    attachment: &mut Attachment,
    spec: &Spec,
    scope: &Scope,
    options: Options,
    flows: &mut StaleFlows,
) -> Result<Report> {
    let mut walk = Walk {
        kernel: Kernel::new(attachment.host, spec, options),
        attachment,
        spec,
        options,
        report: Report::default(),
        made: Vec::new(),
    };
    let scope = &scope.with_dependents(spec);
    let mut purposes = scope.purposes();
    for resource in spec.build_order(scope) {
        let outcome = match resource {
            // They all go in one batch.
            Resource::Rules(_) => walk.rules(&std::mem::take(&mut purposes), flows),
            Resource::Tag => walk.tag(),
            _ => walk.resource(&resource),
        };
        walk.go_on_after(outcome)?;
    }
    if scope.contains(&Resource::Link(LinkId::Container)) {
        let outcome = walk.await_traffic();
        walk.go_on_after(outcome)?;
    }
    Ok(walk.report)
}

struct Walk<'a, 'h> {
    attachment: &'a mut Attachment<'h>,
    spec: &'a Spec,
    options: Options<'a>,
    kernel: Kernel<'a>,
    report: Report,
    /// The links that this walk has made, which a repair sets up as ADD would.
    made: Vec<LinkId>,
}

impl Walk<'_, '_> {
    fn go_on_after(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if self.options.mode == Mode::Repair => self.report.errors.push(error),
            other => other?,
        }
        Ok(())
    }

    fn resource(&mut self, resource: &Resource) -> Result<()> {
        for _ in 0..ROUNDS {
            let mut differences = self.differences_of(resource)?;
            if self.options.mode == Mode::Repair && !self.attachment.may_write_inside() {
                let changed = differences.extract_if(.., |one| one.is_inside()).collect();
                append_new(&mut self.report.changed, changed);
            }
            if self.options.mode == Mode::Check || *resource == Resource::FinalResult {
                append_new(&mut self.report.left, differences);
                break;
            }
            if *resource == Resource::Leases {
                return self.restore_leases(differences);
            }
            if !self.correct_until_unsettled(differences)? {
                break;
            }
        }
        match resource {
            _ if self.options.mode == Mode::Check => Ok(()),
            Resource::Link(id) if self.is_the_interface(resource) => {
                // A stacked link that is out of reach may well be there.
                let was_observed = self.kernel.observed.links.contains_key(id);
                self.report.is_unfit_for_rules |=
                    was_observed && self.kernel.observed.link(id).is_none();
                if !self.report.is_unfit_for_rules {
                    unleased::take(self.attachment)?;
                }
                self.kernel.pin_bridge_mac(self.made.contains(id))
            }
            Resource::FinalResult => {
                final_result::tag_again(self.attachment, self.options.namespace)
            }
            _ => Ok(()),
        }
    }

    /// Whether it is the link that is made to give the container its interface.
    fn is_the_interface(&self, resource: &Resource) -> bool {
        self.spec.interface().map(Resource::Link).as_ref() == Some(resource)
    }

    fn differences_of(&mut self, resource: &Resource) -> Result<Vec<Difference>> {
        self.kernel.observe(self.attachment, resource)?;
        let mode = match resource {
            Resource::Link(id) | Resource::Routes(id) if self.made.contains(id) => Mode::Add,
            Resource::Overrides if self.made.contains(&LinkId::Container) => Mode::Add,
            _ => self.options.mode,
        };
        let (observed, ifname) = (&self.kernel.observed, &self.attachment.record.id.ifname);
        let mut found = diff(
            self.spec,
            observed,
            std::slice::from_ref(resource),
            ifname,
            mode,
        );
        if self.options.adoption.is_some() {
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
    fn correct_until_unsettled(&mut self, differences: Vec<Difference>) -> Result<bool> {
        for difference in differences {
            if !self.may_correct(&difference) {
                append_new(&mut self.report.left, vec![difference]);
                continue;
            }
            let outcome = self.correct(&difference);
            let is_unsettled = outcome.is_ok() && difference.unsettles_link();
            match outcome {
                Ok(()) => append_new(&mut self.report.corrected, vec![difference]),
                // The refusal has the difference's own words.
                Err(Error::Differences(_)) if self.options.mode == Mode::Repair => {
                    self.report.left.push(difference)
                }
                Err(error) => {
                    self.go_on_after(Err(error))?;
                    append_new(&mut self.report.left, vec![difference]);
                }
            }
            if is_unsettled {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn may_correct(&self, difference: &Difference) -> bool {
        let is_unfit = self.report.is_unfit_for_rules;
        match &difference.resource {
            resource if difference.is_a_missing_link() && self.is_the_interface(resource) => {
                !is_unfit && self.options.namespace.is_some()
            }
            Resource::Addresses(LinkId::Container)
            | Resource::Routes(LinkId::Container | LinkId::HostEnd)
            | Resource::SourceRouting => !is_unfit,
            _ => true,
        }
    }

    fn correct(&mut self, difference: &Difference) -> Result<()> {
        let is_the_interface = self.is_the_interface(&difference.resource);
        if difference.is_a_missing_link() && is_the_interface && self.options.mode == Mode::Repair {
            self.note_that_foreign_work_is_lost()?;
            if let Some(namespace) = self.options.namespace {
                placement::refuse_foreign_interface(self.attachment, namespace)?;
                rebuild::begin(self.attachment, namespace)?;
            }
        }
        self.kernel.correct(self.attachment, difference)?;
        if let Some(id) = difference
            .resource
            .link()
            .filter(|_| difference.is_a_missing_link())
        {
            self.made.push(id.clone());
            self.made.extend(self.spec.peer_of(id).cloned());
        }
        Ok(())
    }

    /// What other plugins did to the interface went with it, whether or not their CHECK can tell.
    fn note_that_foreign_work_is_lost(&mut self) -> Result<()> {
        if self.attachment.record.chains.is_empty() || self.attachment.is_beneath_a_call() {
            return Ok(());
        }
        self.attachment
            .record
            .chains
            .iter_mut()
            .for_each(model::Chain::invalidate_foreign);
        despite_the_disk(self.attachment.save())
    }

    fn restore_leases(&mut self, differences: Vec<Difference>) -> Result<()> {
        if differences.is_empty() {
            return Ok(());
        }
        let restored = leases::restore(self.attachment);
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
        if self.options.mode == Mode::Check || self.report.is_unfit_for_rules {
            return Ok(());
        }
        let tagged = tag::apply(&mut self.kernel, self.attachment);
        self.report.is_unfit_for_rules |= tagged.is_err();
        tagged
    }

    fn has_changed_links(&self) -> bool {
        self.report
            .corrected
            .iter()
            .any(|one| one.resource.link().is_some())
    }

    fn rules(&mut self, purposes: &[netfilter::Purpose], flows: &mut StaleFlows) -> Result<()> {
        if purposes.is_empty() || self.report.is_unfit_for_rules {
            return Ok(());
        }
        let (host, mode) = (self.attachment.host, self.options.mode);
        let subject = Subject {
            record: &self.attachment.record,
            spec: self.spec,
            options: self.options,
            was_running: mode == Mode::Repair || !self.has_changed_links(),
        };
        let found = match mode {
            Mode::Check => rules::compare(host, &subject, purposes)?,
            Mode::Add | Mode::Repair => rules::change(host, flows, |batch| {
                batch.serve_only(&subject, purposes)?;
                batch.want(&subject, purposes)
            })?,
        };
        if mode != Mode::Check && purposes.contains(&netfilter::Purpose::Ports) {
            let waits = found.iter().any(Difference::is_a_waiting_claim);
            self.attachment.record.is_deferred |= mode == Mode::Add && waits;
            rules::note_own_waits(self.attachment, &found);
        }
        self.report.note_rules(found, mode);
        self.report
            .note_rules(rules::zone::admit(self.spec, purposes, mode)?, mode);
        Ok(())
    }

    fn await_traffic(&mut self) -> Result<()> {
        let is_due = match self.options.mode {
            Mode::Check => false,
            Mode::Repair => {
                let is_whole = self
                    .report
                    .left
                    .iter()
                    .all(|one| !matches!(one.resource, Resource::Link(_)));
                self.has_changed_links() && is_whole && !self.report.is_unfit_for_rules
            }
            Mode::Add => true,
        };
        if is_due {
            ready::await_traffic(&self.kernel, self.attachment)
        } else {
            Ok(())
        }
    }
}

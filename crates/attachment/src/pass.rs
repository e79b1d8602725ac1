//! One walk over wanted state, which either only looks or also mends.

use kernel::sysctl::Setting;
use kernel::{Link, Namespace};
use netfilter::Plan;

use crate::attachment::Attachment;
use crate::flows::StaleFlows;
use crate::{Error, Part, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Aim {
    Observe,
    /// Puts back what is missing, and takes nothing from anyone who lives.
    Repair,
    /// Also takes host ports, and clears away what an earlier ADD wanted.
    Add,
}

/// When a pass changes the rules that it finds wrong.
pub(crate) enum Rules<'a> {
    Now,
    /// Another pass will see to them.
    Later,
    /// It adds to this plan, whose owner holds the lock and applies it.
    Into(Box<Plan<'a>>),
}

pub(crate) struct Pass<'a> {
    pub aim: Aim,
    pub rules: Rules<'a>,
    /// The container's namespace. Without it, only the host's side is compared.
    pub namespace: Option<&'a Namespace>,
    /// The journal knew nothing of this: the reference plugins may have made it.
    pub inherited: bool,
    /// The host-side link of such an attachment, which has no witness yet.
    pub inherited_link: Option<Link>,
    pub differences: Vec<String>,
    pub stale_flows: StaleFlows,
    /// Sysctls that must wait until the plan of [`Rules::Into`] has been applied.
    pub deferred: Vec<Setting>,
}

impl<'a> Pass<'a> {
    pub fn new(aim: Aim, namespace: Option<&'a Namespace>) -> Self {
        Self {
            aim,
            rules: Rules::Now,
            namespace,
            inherited: false,
            inherited_link: None,
            differences: Vec::new(),
            stale_flows: StaleFlows::default(),
            deferred: Vec::new(),
        }
    }

    /// A fresh pass over the same ground.
    pub fn again(&self, aim: Aim) -> Self {
        Self {
            inherited: self.inherited,
            inherited_link: self.inherited_link.clone(),
            ..Self::new(aim, self.namespace)
        }
    }

    pub fn mends(&self) -> bool {
        self.aim != Aim::Observe
    }

    /// Notes a difference, and says whether the caller is to mend it.
    #[must_use]
    pub fn mend(&mut self, difference: String) -> bool {
        self.differences.push(difference);
        self.mends()
    }

    pub fn require(&mut self, setting: Setting, is_on: bool) -> Result<()> {
        if !is_on && self.mend(format!("{setting} is off")) {
            match self.rules {
                Rules::Into(_) => self.deferred.push(setting),
                Rules::Now | Rules::Later => setting.apply()?,
            }
        }
        Ok(())
    }

    /// Notes a difference that must not be mended. It ends a pass that would have.
    pub fn refuse(&mut self, difference: String) -> Result<()> {
        if self.mend(difference.clone()) {
            Err(Error::Refused(difference))
        } else {
            Ok(())
        }
    }
}

impl Attachment<'_> {
    /// Walks those of `parts` that the record has.
    pub fn reconcile(&mut self, pass: &mut Pass, parts: &[Part]) -> Result<()> {
        Part::ALL
            .into_iter()
            .filter(|part| parts.contains(part))
            .try_for_each(|part| match part {
                Part::Leases => self.reconcile_leases(pass),
                Part::Interface => self.reconcile_interface(pass),
                Part::Forwarding => self.reconcile_forwarding(pass),
                Part::Ports => self.reconcile_ports(pass),
                Part::Checkpoint => self.reconcile_checkpoint(pass),
            })
    }

    /// Walks `parts` and then clears the flows that the walk left stale.
    pub fn converge(&mut self, pass: &mut Pass, parts: &[Part]) -> Result<()> {
        let walked = self.reconcile(pass, parts);
        walked.and(std::mem::take(&mut pass.stale_flows).clear(self.host))
    }

    /// How `parts` differ from the kernel.
    pub fn observe(&mut self, like: &Pass, parts: &[Part]) -> Result<Vec<String>> {
        let mut pass = like.again(Aim::Observe);
        self.reconcile(&mut pass, parts)?;
        Ok(pass.differences)
    }
}

//! The parts of an attachment that are rules: forwarding and host ports.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use cni::Key;
use netfilter::{Expected, HostPort, Owner, Plan, PortConflict, PortMappings, Purpose, Ruleset};

use crate::attachment::Attachment;
use crate::error::{best_effort, summarise};
use crate::host::{Flag, Guarded};
use crate::pass::{Aim, Pass, Rules};
use crate::{Action, Displacement, Error, Host, Result, State, localnet};

impl Host {
    /// Makes a plan and, unless the pass only observes, applies it under the
    /// host-wide lock. `ports` says where the attachment's UDP flows may lead.
    pub(crate) fn settle(
        &self,
        pass: &mut Pass,
        key: &Key,
        ports: Option<&PortMappings>,
        mut draw_up: impl FnMut(&mut Plan) -> Result<()>,
    ) -> Result<()> {
        // Programs that do not take our lock, such as Nomad and Docker, may get in a plan's way.
        const ATTEMPTS: u32 = 3;
        match std::mem::replace(&mut pass.rules, Rules::Later) {
            Rules::Later => return Ok(()),
            Rules::Into(mut plan) => {
                let drawn =
                    draw_up(&mut plan).map(|()| self.expect_flows(pass, &mut plan, key, ports));
                pass.differences
                    .extend(plan.faults.drain(..).map(|fault| fault.to_string()));
                pass.rules = Rules::Into(plan);
                return drawn;
            }
            Rules::Now => pass.rules = Rules::Now,
        }
        let _lock = pass
            .mends()
            .then(|| self.lock(Guarded::Rules))
            .transpose()?;
        for attempt in 1.. {
            let mut plan = match pass.mends() {
                true => self.plan_to_mend()?,
                false => self.netfilter()?.plan()?,
            };
            draw_up(&mut plan)?;
            if attempt == 1 {
                pass.differences
                    .extend(plan.faults.drain(..).map(|fault| fault.to_string()));
            }
            if !pass.mends() {
                break;
            }
            self.expect_flows(pass, &mut plan, key, ports);
            match self.apply(plan) {
                Err(Error::Netfilter(error)) if error.may_be_a_race() && attempt < ATTEMPTS => {}
                outcome => return outcome,
            }
        }
        Ok(())
    }

    /// An empty plan, for the holder of the host-wide lock. Any rules of an earlier release are
    /// converted first, in a batch of their own.
    pub(crate) fn plan_to_mend(&self) -> Result<Plan<'_>> {
        let plan = self.netfilter()?.plan()?;
        if plan.is_empty() {
            return Ok(plan);
        }
        match self.apply(plan) {
            // The next plan has the conversion again, and its failure is the caller's.
            Err(Error::Netfilter(error)) if error.may_be_a_race() => {}
            outcome => outcome?,
        }
        Ok(self.netfilter()?.plan()?)
    }

    /// Applies a plan, so that no link of ours is left with `route_localnet` and no guard.
    pub(crate) fn apply(&self, mut plan: Plan) -> Result<()> {
        plan.narrow_guards(|wide| self.guards_in_place_of(wide))?;
        for link in &plan.unguarded {
            localnet::setting(link, false).apply_if_possible()?;
        }
        Ok(plan.apply()?)
    }

    fn expect_flows(
        &self,
        pass: &mut Pass,
        plan: &mut Plan,
        key: &Key,
        ports: Option<&PortMappings>,
    ) {
        if plan.rerouted.is_empty() {
            return;
        }
        let routes: HashMap<_, _> = ports.iter().flat_map(|ports| ports.routes()).collect();
        let rerouted = take(&mut plan.rerouted)
            .into_iter()
            .map(|port| (port, routes.get(&port).copied()));
        pass.stale_flows
            .expect(self, key, rerouted, pass.aim == Aim::Repair);
    }

    fn has_died(&self, rival: &PortConflict) -> Result<bool> {
        let Some(key) = &rival.key else {
            return rival
                .target
                .map_or(Ok(false), |target| Ok(!self.stranger_may_use(target)?));
        };
        let record = self.journal(key).ok().and_then(|(_, record)| record);
        let origin = if record.is_none() {
            self.staked_origin(key)?
        } else {
            None
        };
        Ok(self.state(key, record.as_ref(), origin.as_ref())? == State::Dead)
    }

    /// Tells each loser's journal, before its rules go, so that no repair brings them back.
    fn displace(&self, losers: &[PortConflict], winner: &str) -> Result<()> {
        let mut lost: HashMap<_, Vec<_>> = HashMap::new();
        for PortConflict { key, port, .. } in losers {
            lost.entry(key).or_default().push(*port);
        }
        for (key, ports) in lost {
            let Some(record) = key.as_ref().and_then(|key| self.journal(key).ok()?.1) else {
                continue;
            };
            let mut loser = self
                .try_attachment(&record.id)?
                .ok_or_else(|| Error::Contended(record.id.to_string()))?;
            loser.lose(ports, winner);
        }
        Ok(())
    }
}

/// Plans for `owner` to have `rules` of this purpose, or none.
pub(crate) fn want(
    plan: &mut Plan,
    style: &Style,
    owner: &Owner,
    purpose: Purpose,
    rules: Option<&Ruleset>,
) -> Result<()> {
    if let Some(rules) = rules {
        plan.want(owner, rules, style.inherited)?;
    }
    if style.tidies {
        plan.release(owner, purpose, None, rules)?;
    }
    Ok(())
}

/// What a plan needs to know of its pass.
pub(crate) struct Style {
    pub inherited: bool,
    /// Whether to remove what the attachment has in other back ends, or from the reference plugins.
    tidies: bool,
}

impl Style {
    pub fn of(pass: &Pass) -> Self {
        Self {
            inherited: pass.inherited,
            tidies: pass.aim == Aim::Add || (pass.inherited && pass.mends()),
        }
    }
}

impl Attachment<'_> {
    pub fn reconcile_forwarding(&self, pass: &mut Pass) -> Result<()> {
        let Some(admission) = &self.record.forwarding else {
            return Ok(());
        };
        let (style, owner, rules) = (Style::of(pass), self.owner(), Ruleset::forward(admission));
        let expected = match (&pass.rules, pass.aim) {
            // That plan serves many.
            (Rules::Into(_), _) => None,
            (_, Aim::Add) => Some(Expected::Nothing),
            (_, Aim::Repair | Aim::Observe) => Some(Expected::Rules),
        };
        self.host.settle(pass, &self.key, None, |plan| {
            if let Some(expected) = expected {
                plan.focus_on(&owner, expected)?;
            }
            want(plan, &style, &owner, Purpose::Forward, Some(&rules))
        })
    }

    pub fn reconcile_ports(&mut self, pass: &mut Pass) -> Result<()> {
        let Some(publication) = &self.record.ports else {
            return Ok(());
        };
        let (host, style, owner, aim) = (self.host, Style::of(pass), self.owner(), pass.aim);
        let wanted: HashSet<_> = publication.routes().map(|(port, _)| port).collect();
        let displaced = self.displaced_ports(publication)?;
        if host.is_flagged(Flag::StaleFlows, &self.key)
            && pass.mend("tracked UDP flows may still lead where its ports used to".into())
        {
            let routes = publication
                .routes()
                .filter(|(port, _)| !displaced.contains(port));
            pass.stale_flows.expect(
                host,
                &self.key,
                routes.map(|(port, to)| (port, Some(to))),
                true,
            );
        }

        let localnet = self.localnet(publication, pass)?;
        let mut winners = Vec::new();
        let mut taken = Vec::new();
        let known = pass.differences.len();
        host.settle(pass, &self.key, Some(publication), |plan| {
            let mut losers = Vec::new();
            winners.clear();
            taken.clear();
            for rival in plan.port_conflicts(&owner, &(&wanted - &displaced), aim == Aim::Add)? {
                let same_port = wanted.contains(&rival.port);
                // Which of the reference's own rules came first is not for us to undo.
                let tolerated = !same_port || (style.inherited && rival.key.is_none());
                if (same_port && aim == Aim::Add) || host.has_died(&rival)? {
                    if !tolerated {
                        taken.push(format!(
                            "a rule of {} takes the port {}",
                            rival.name, rival.port
                        ));
                    }
                    losers.push(rival);
                } else if !tolerated {
                    winners.push(rival);
                }
            }
            if aim != Aim::Observe {
                host.displace(&losers, &self.record.id.to_string())?;
                plan.evict(&losers)?;
            }
            let lost = displaced
                .iter()
                .copied()
                .chain(winners.iter().map(|winner| winner.port))
                .collect();
            want(
                plan,
                &style,
                &owner,
                Purpose::Ports,
                Some(&Ruleset::ports(&self.record.id, publication, &lost)),
            )?;
            if let Some(localnet) = &localnet {
                plan.want_guard(&localnet.guard, style.inherited)?;
            }
            Ok(())
        })?;
        pass.differences.splice(known..known, taken);
        if let Some(localnet) = &localnet {
            localnet.reconcile(host, pass)?;
        }

        winners.sort_unstable_by_key(|winner| winner.port);
        let mut losses: Vec<_> = self
            .record
            .displaced
            .iter()
            .filter(|_| !displaced.is_empty())
            .cloned()
            .collect();
        for (by, ports) in group(winners) {
            if pass.mends() {
                self.lose(ports.clone(), &by);
            }
            losses.push(Displacement { by, ports });
        }
        pass.differences
            .extend(losses.iter().map(Displacement::describe));
        Ok(())
    }

    /// A winner that was killed before it changed any rule has displaced nothing yet.
    fn displaced_ports(&self, publication: &PortMappings) -> Result<HashSet<HostPort>> {
        let mut ports: HashSet<_> = self
            .record
            .displaced
            .iter()
            .flat_map(|loss| loss.ports.iter().copied())
            .collect();
        if !ports.is_empty() {
            let mut plan = self.host.netfilter()?.plan()?;
            plan.want(
                &self.owner(),
                &Ruleset::ports(&self.record.id, publication, &HashSet::new()),
                false,
            )?;
            if plan.faults.is_empty()
                && plan
                    .port_conflicts(&self.owner(), &ports, false)?
                    .is_empty()
            {
                ports.clear();
            }
        }
        Ok(ports)
    }

    fn lose(&mut self, mut ports: Vec<HostPort>, winner: &str) {
        let known: HashSet<_> = self
            .record
            .displaced
            .iter()
            .flat_map(|loss| &loss.ports)
            .collect();
        ports.retain(|port| !known.contains(port));
        if !ports.is_empty() && self.record.ports.is_some() {
            let loss = Displacement {
                by: winner.into(),
                ports,
            };
            self.host
                .log(Action::Displace, &self.record.id, &loss.describe());
            self.record.displaced.push(loss);
            // The winner's ADD must not fail for the loser's sake.
            best_effort(self.commit());
        }
    }
}

fn group(rivals: Vec<PortConflict>) -> HashMap<String, Vec<HostPort>> {
    let mut groups: HashMap<_, Vec<_>> = HashMap::new();
    for rival in rivals {
        groups.entry(rival.name).or_default().push(rival.port);
    }
    groups
}

impl Displacement {
    pub fn describe(&self) -> String {
        format!(
            "displaced from the port {} by {}",
            summarise(&self.ports).replace(';', ","),
            self.by
        )
    }
}

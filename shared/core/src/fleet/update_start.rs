//! How a Roll has EKS update a managed node group. EKS cannot be stopped, so all that could stop it comes first.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{Inventory, Machine, Machines, UpdateCheck};
use crate::{
    CauseKind,
    aws::{Group, NodeGroup, UpdateRequest, UpdateState, ZonalShift},
    policy::{
        Policy, Rules, Window,
        pause::Pause,
        signal::{GateState, Signal},
    },
    pool::{OutdatedNodeGroup, Pool, PoolId},
    record::{
        Record,
        blocker::{Blocker, Reason, Step},
    },
    roll::{EksUpdate, Roll, RollInstance, RollPhase},
    text::{clip, printable, some_of},
};

/// One sweep's view of the fleet, for the Rolls that EKS carries out.
pub struct Updates<'a> {
    pub now: Timestamp,
    pub policy: &'a Policy,
    pub teardown: bool,
    pub inventory: &'a Inventory,
    pub machines: &'a Machines<'a>,
    pub records: &'a [Record],
}

/// What a Roll is to ask of EKS, unless something holds it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum UpdateWish {
    /// An update, if its drains could succeed.
    Start(OutdatedNodeGroup),
    /// The stored request again, whose answer was lost. The group is busy, so this can only name the update.
    Repeat,
}

/// What may hold an update from outside, read last before its start.
pub struct UpdateSwitches {
    pub pauses: Vec<Pause>,
    pub gates: BTreeMap<Signal, GateState>,
    pub zonal_shifts: Result<Vec<ZonalShift>, String>,
}

impl<'a> Updates<'a> {
    pub(super) fn group(&self, roll: &Roll) -> Option<&'a Group> {
        self.inventory.group_named(roll.pool().group()?)
    }

    fn members(&self, roll: &Roll) -> impl Iterator<Item = &'a Machine<'a>> + use<'a> {
        let pool = self.group(roll).map(|group| PoolId::of_group(&group.name));
        self.machines.values().filter(move |it| it.in_service() && pool.is_some() && it.pool_id() == pool)
    }

    /// Returns the rules of the group and of its instances. One update takes them all, so all have to allow it.
    fn rules(&self, roll: &Roll) -> Vec<Rules> {
        let mut all = vec![self.policy.rules_of(None, self.group(roll))];
        for machine in self.members(roll) {
            if !all.contains(&machine.rules) {
                all.push((*machine.rules).clone());
            }
        }
        all
    }

    /// Returns the name of the managed node group, if the Roll is one that EKS would carry out.
    pub fn node_group<'r>(&self, roll: &'r Roll) -> Option<&'r str>
    where
        'a: 'r,
    {
        let asked = roll.status.update.as_ref().map(|update| update.request.node_group.as_str());
        asked.or_else(|| self.group(roll).filter(|_| roll.spec.to.is_none())?.node_group())
    }

    pub fn check(&self, roll: &Roll) -> UpdateCheck<'a> {
        let nodes = self.members(roll).filter_map(|machine| Some((machine.node?, &*machine.rules))).collect();
        UpdateCheck { nodes, all_nodes: &self.inventory.nodes, ..UpdateCheck::default() }
    }

    pub fn gates(&self, roll: &Roll) -> BTreeSet<Signal> {
        let rules = self.rules(roll);
        rules.iter().flat_map(|it| it.gates_for(CauseKind::Roll)).filter_map(|gate| gate.signal()).collect()
    }

    /// Returns what to ask of EKS for a Roll that knows no update's id. If `None`, its status says why.
    pub fn wish(
        &self,
        roll: &mut Roll,
        name: &str,
        found: Option<&NodeGroup>,
        rolls: &[Roll],
    ) -> Option<UpdateWish> {
        let (Some(node_group), Some(group)) = (found, self.group(roll)) else {
            self.fail(roll, &format!("EKS has no managed node group called {name}"));
            return None;
        };
        if roll.status.update.is_some() {
            self.score(roll);
            if node_group.is_busy {
                return Some(UpdateWish::Repeat);
            }
            if self.ends_unanswered(roll, node_group) {
                return None;
            }
        }
        match roll.spec.update_of(node_group, group, rolls) {
            _ if roll.spec.aborted => {
                roll.set_phase(RollPhase::Aborted, "aborted before EKS's update began".into(), self.now);
            }
            Err(why) => self.fail(roll, &why),
            _ if node_group.is_busy || node_group.cluster_is_updating => {
                let what = if node_group.is_busy { "the node group" } else { "the cluster" };
                self.hold(roll, &format!("EKS is busy with {what}"), false);
            }
            Ok(Some(outdated)) => return Some(UpdateWish::Start(outdated)),
            Ok(None) if roll.status.update.is_some() => self.conclude(roll),
            Ok(None) => {
                roll.status.target = printable(&node_group.versions().to_string());
                (roll.status.started_at, roll.status.instances) = (Some(self.now), Vec::new());
                let message = format!("{} is up to date, with {}", printable(name), roll.status.target);
                roll.set_phase(RollPhase::Succeeded, message, self.now);
            }
        }
        None
    }

    /// Returns the request to send once the Roll has been stored with it. If `None`, the status says what holds it.
    pub fn ask(
        &self,
        roll: &mut Roll,
        wish: UpdateWish,
        blockers: &[Blocker],
        switches: &UpdateSwitches,
    ) -> Option<UpdateRequest> {
        if let Some(first) = blockers.first() {
            let others = some_of(blockers[1..].iter().map(|it| match &it.pod {
                Some(pod) => format!("pod {pod}"),
                None => it.problem(),
            }));
            let others = if others.is_empty() { others } else { format!(". It also waits for {others}") };
            self.hold(roll, &format!("{first}{others}"), first.reason.needs_attention());
            return None;
        }
        if let Some(switch) = self.switch(roll, switches) {
            match wish {
                UpdateWish::Repeat => self.follow(roll, &UpdateState::InProgress),
                UpdateWish::Start(_) => self.hold(roll, &switch.to_string(), false),
            }
            return None;
        }
        if let UpdateWish::Start(outdated) = wish {
            self.begin(roll, outdated)?;
        }
        let update = roll.status.update.as_mut()?;
        update.sent_at = self.now;
        let request = update.request.clone();
        let message = format!("asking EKS for {}. {}", roll.status.target, EksUpdate::CANNOT_BE_STOPPED);
        roll.set_phase(RollPhase::Running, message, self.now);
        Some(request)
    }

    /// Records the intent. A request that may have been sent keeps its token.
    fn begin(
        &self,
        roll: &mut Roll,
        OutdatedNodeGroup { to, reason, instances }: OutdatedNodeGroup,
    ) -> Option<()> {
        if roll.status.update.as_ref().is_some_and(|update| update.request.to == to) {
            return Some(());
        }
        // EKS takes 33 to 126 characters.
        let name = String::from_iter(roll.name.chars().take(90));
        let client_token = format!("offramp-roll-{:020}-{name}", self.now.as_nanosecond());
        let (node_group, status) = (self.node_group(roll)?.to_owned(), &mut roll.status);
        status.instances =
            instances.into_iter().map(|id| RollInstance::waiting(id, reason.clone())).collect();
        (status.target, status.total) = (printable(&to.to_string()), status.instances.len() as u32);
        (status.started_at, status.replaced) = (Some(self.now), 0);
        let request = UpdateRequest { node_group, to, client_token };
        status.update = Some(EksUpdate { request, sent_at: self.now, id: None, succeeded_at: None });
        Some(())
    }

    fn switch(&self, roll: &Roll, switches: &UpdateSwitches) -> Option<Blocker> {
        let (now, group) = (self.now, self.group(roll));
        if self.teardown {
            return Some(Blocker::new(Reason::Teardown));
        }
        let by_shift = match &switches.zonal_shifts {
            Err(why) => Some(format!("Offramp cannot tell whether one is active: {why}")),
            Ok(shifts) => (shifts.iter())
                .find(|shift| shift.group.is_none() || shift.group.as_ref() == group.map(|it| &it.name))
                .map(|shift| format!("away from {}", shift.away_from)),
        };
        let by_rules = |rules: &Rules| {
            let unread = || vec![Blocker::new(Reason::GateClosed).about("states cannot be read")];
            let closed = rules.closed_gates(CauseKind::Roll, false, &switches.gates).unwrap_or_else(unread);
            let opens_at = Window::next_for(&rules.windows, CauseKind::Roll, now).filter(|at| now < *at);
            (opens_at.map(|at| Blocker::new(Reason::OutsideWindow).then(Step::Start, at)))
                .or(closed.into_iter().next())
        };
        // Its surge and EKS's would each take the other's for their own.
        let retiring = self.records.iter().find(|Record { status, .. }| {
            status.pool() == group.map(|it| PoolId::of_group(&it.name))
                && status.is_active()
                && (status.admitted_for().is_some_and(CauseKind::is_voluntary) || status.surge.is_some())
        });
        let retiring = retiring.map(|record| format!("the retirement of {}", record.instance));
        (self.policy.is_paused(self.now).then(|| Blocker::new(Reason::Paused).about("Offramp")))
            .or(roll.spec.aborted.then(|| Blocker::new(Reason::NotDue).about("the roll is aborted")))
            .or(roll.pause())
            .or(by_shift.map(|why| Blocker::new(Reason::ZonalShift).about(why)))
            .or(Blocker::by_pauses(&switches.pauses, CauseKind::Roll, &Pool::names_of(None, group), now))
            .or_else(|| self.rules(roll).iter().find_map(by_rules))
            .or(retiring.map(|what| Blocker::new(Reason::GroupUpdating).about(what)))
    }

    /// Says why no request is sent now. `is_stalled` says that only a person can end the wait.
    pub fn hold(&self, roll: &mut Roll, why: &str, is_stalled: bool) {
        let why = printable(&clip(why.trim_end_matches('.'), 1_500));
        roll.status.message = match &roll.status.update {
            None => format!("waits: {why}. {}", EksUpdate::CANNOT_BE_STOPPED),
            Some(EksUpdate { id: None, .. }) => {
                format!(
                    "EKS was asked, and may have begun. The roll waits: {why}. {}",
                    EksUpdate::CANNOT_BE_STOPPED
                )
            }
            Some(_) => format!("EKS's update cannot be followed for now: {why}"),
        };
        roll.set_conditions(is_stalled, self.now);
    }
}

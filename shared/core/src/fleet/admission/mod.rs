//! Decides which queued retirements start, and gives each of the others its reason.

mod ahead;
mod limits;
mod own_state;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{
    Fleet, Machine, Records, budget::Ledger, circuit_breakers::Health, failed_images::FailedImages,
    zone_turns::ZoneTurns,
};
use crate::{
    CauseKind, InstanceId,
    fleet::{
        repair::NO_NODE,
        summary::{CircuitBreaker, FleetSummary},
    },
    kubernetes::Pod,
    record::{
        BudgetPlace, Cause, EntryKind, Outcome, Record, Status, Surge,
        blocker::{Blocker, Reason},
    },
    roll::{Canary, Roll},
};

pub(super) enum Decision {
    Start,
    /// It starts with no place in the budget, and only launches its replacement.
    BootAhead,
    Wait(Vec<Blocker>),
    /// Something that the decision needs could not be read.
    Unknown,
    OnlyReport(String),
}

impl From<Blocker> for Decision {
    fn from(blocker: Blocker) -> Self {
        Self::Wait(vec![blocker])
    }
}

/// The state of one round of admissions.
struct Admission<'a> {
    fleet: &'a Fleet<'a>,
    rolls: &'a [Roll],
    /// The instances of a roll's later stages and zones.
    held_back: BTreeMap<&'a InstanceId, Blocker>,
    ledger: Ledger,
    health: Health,
    failed_images: FailedImages,
    history_breakers: Vec<CircuitBreaker>,
    /// The pending pods. Each keeps one empty node, and is then taken off this list.
    pending_pods: Option<Vec<&'a Pod>>,
    /// The surges of the retirements under way, each with whether its old node is only kept for a soak.
    surges: Vec<(Surge, bool)>,
    emptied: u32,
}

impl Fleet<'_> {
    pub(super) fn admit(&self, records: &mut Records, rolls: &[Roll]) -> FleetSummary {
        let instances = rolls.iter().filter(|roll| roll.is_running()).flat_map(|roll| &roll.status.instances);
        let suspects: BTreeSet<_> = instances.filter(|it| it.suspect).map(|it| &it.id).collect();
        let mut round = Admission::new(self, records, rolls);
        let mut queue: Vec<_> = (records.all.iter())
            .filter(|(_, it)| {
                (!it.status.is_finished() && !it.status.is_active()) || it.status.awaits_place()
            })
            .filter_map(|(id, Record { status, .. })| {
                let (is_routine, kind, at) = status.causes.iter().map(|cause| self.rank(cause)).min()?;
                let machine = self.machines.get(id)?;
                Some((
                    (is_routine, kind, !status.is_active(), at),
                    machine.instance.launched_at,
                    id.clone(),
                    machine,
                ))
            })
            .collect();
        queue.sort_by(|a, b| (a.0, a.1, &a.2).cmp(&(b.0, b.1, &b.2)));
        let mut turns = ZoneTurns::of(self.machines, records);
        let mut queue: Vec<_> = (queue.into_iter())
            .map(|(rank, _, id, machine)| {
                (rank, (rank.1 == CauseKind::Roll).then(|| turns.take(machine)), id, machine)
            })
            .collect();
        queue.sort_by_key(|(rank, turn, id, _)| (*rank, !suspects.contains(id), *turn));
        for (_, _, id, machine) in queue {
            match records.status(&id).is_some_and(Status::is_active) {
                true => round.consider_for_place(records, machine),
                false => round.consider(records, &id, machine),
            }
        }

        let Admission { ledger: Ledger { cluster, .. }, health, history_breakers, .. } = round;
        FleetSummary {
            swept_at: self.now,
            nodes: cluster.nodes,
            budget: cluster.limit(&self.policy.rules),
            budget_used: cluster.retiring + cluster.unavailable,
            unhealthy_nodes: health.unhealthy,
            brakes: health
                .breakers
                .into_iter()
                .filter(|_| self.watches_health())
                .chain(history_breakers)
                .collect(),
            ..FleetSummary::default()
        }
    }

    /// Returns the first blocker of this cause that does not depend on the rest of the fleet.
    pub(super) fn own_blocker(
        &self,
        records: &Records,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<Blocker> {
        match Admission::new(self, records, &[]).by_own_state(records, machine, cause)? {
            Decision::Wait(blockers) => blockers.into_iter().next(),
            _ => None,
        }
    }

    fn rank(&self, cause: &Cause) -> (bool, CauseKind, Timestamp) {
        (!cause.is_urgent(self.now), cause.kind, cause.deadline.unwrap_or(cause.at))
    }
}

impl<'a> Admission<'a> {
    fn new(fleet: &'a Fleet<'a>, records: &Records, rolls: &'a [Roll]) -> Self {
        let active = records.all.values().map(|record| &record.status).filter(|status| status.is_active());
        Self {
            fleet,
            rolls,
            held_back: rolls.iter().filter(|roll| roll.is_running()).flat_map(Roll::held_back).collect(),
            ledger: fleet.ledger(records),
            health: fleet.health(records),
            failed_images: records.failed_images(rolls),
            history_breakers: Vec::new(),
            pending_pods: fleet.readings.pending_pods.as_ref().map(Vec::from_iter),
            surges: active.filter_map(|status| Some((status.surge.clone()?, status.is_kept()))).collect(),
            emptied: 0,
        }
    }

    /// Starts the record for the first of its causes that may, or else gives it the first one's blockers.
    fn consider(&mut self, records: &mut Records, id: &InstanceId, machine: &Machine<'_>) {
        let now = self.fleet.now;
        let mut causes = records.status_mut(id).causes.clone();
        causes.sort_by_key(|cause| self.fleet.rank(cause));
        let mut waits: Option<(Cause, Vec<Blocker>)> = None;
        for cause in causes {
            match self.judge(records, machine, &cause) {
                start @ (Decision::Start | Decision::BootAhead) => {
                    let is_ahead = matches!(start, Decision::BootAhead);
                    match is_ahead {
                        true => self.ledger.admit_ahead(machine),
                        false => self.ledger.admit(machine, cause.kind),
                    }
                    self.hold_behind_canary(&cause);
                    self.emptied += u32::from(cause.kind == CauseKind::Empty);
                    let status = records.status_mut(id);
                    status.identify(Some(machine.instance), machine.node);
                    status.admit(&cause, now);
                    status.budget_place = is_ahead.then_some(BudgetPlace::Awaited);
                    if is_ahead {
                        let why =
                            "the replacement boots ahead, and the drain waits for a place in the budget";
                        status.note(EntryKind::Waiting, why, now);
                    }
                    status.join_failed = cause.kind == CauseKind::Repair && cause.key == NO_NODE;
                    records.admitted.insert(id.clone());
                    return;
                }
                Decision::OnlyReport(why) => {
                    records.status_mut(id).withdraw(
                        |other| other.is_same(&cause),
                        Outcome::Reported,
                        &why,
                        now,
                    );
                }
                Decision::Wait(blockers) => {
                    if blockers.iter().any(|blocker| blocker.reason == Reason::PodCompleting) {
                        records.status_mut(id).completion_wait_since.get_or_insert(now);
                    }
                    if blockers.iter().any(|blocker| blocker.reason == Reason::ReportOnly) {
                        let finding = match cause.kind {
                            CauseKind::Empty => {
                                "the node is empty. To have Offramp remove it, set empty.mode to Act in the policy".to_owned()
                            }
                            _ => format!(
                                "the policy only reports this: {cause}. Fix: run `offramp retire {}`",
                                machine.name()
                            ),
                        };
                        records.status_mut(id).note_once(EntryKind::Finding, finding, now);
                    }
                    // A cause that is only reported must not hide why another does not start.
                    let is_idle = |blockers: &[Blocker]| {
                        blockers
                            .iter()
                            .all(|blocker| matches!(blocker.reason, Reason::ReportOnly | Reason::NotDue))
                    };
                    if waits.as_ref().is_none_or(|(_, first)| is_idle(first) && !is_idle(&blockers)) {
                        waits = Some((cause, blockers));
                    }
                }
                Decision::Unknown => {}
            }
        }
        if let Some((cause, blockers)) = waits {
            keep_waiting(records.status_mut(id), &cause, blockers, now);
        }
    }

    /// Holds the rest of a roll whose canary has just been admitted.
    fn hold_behind_canary(&mut self, cause: &Cause) {
        let is_its = |roll: &&Roll| cause.kind == CauseKind::Roll && roll.name == cause.key;
        for roll in self.rolls.iter().filter(is_its).filter(|roll| roll.status.canary == Some(Canary::Wanted))
        {
            self.held_back.extend(roll.status.instances.iter().map(|it| (&it.id, roll.behind_canary())));
        }
    }

    fn judge(&mut self, records: &Records, machine: &Machine<'_>, cause: &Cause) -> Decision {
        self.by_own_state(records, machine, cause)
            .or_else(|| self.by_circuit_breakers(records, machine, cause).map(Decision::from))
            .or_else(|| self.by_other_retirements(machine, cause).map(Decision::from))
            .unwrap_or_else(|| match self.by_limits_and_room_ahead(records, machine, cause) {
                start @ (Decision::Start | Decision::BootAhead) => (self
                    .by_completions(records, machine, cause)
                    .map(Decision::from))
                .or_else(|| self.is_group_activity_unread(machine, cause).then_some(Decision::Unknown))
                .unwrap_or(start),
                other => other,
            })
    }

    /// Whether this sweep has not read what else is replacing the group's instances. The cause then waits a sweep.
    fn is_group_activity_unread(&self, machine: &Machine<'_>, cause: &Cause) -> bool {
        let was_asked = |name: &str| self.fleet.readings.other_work.contains_key(name);
        cause.kind != CauseKind::Surplus && !groups_to_change(machine, cause).all(was_asked)
    }
}

/// Returns the names of the groups that a retirement for this cause changes.
fn groups_to_change<'a>(machine: &Machine<'a>, cause: &'a Cause) -> impl Iterator<Item = &'a str> {
    let own = machine.group.map(|group| group.name.as_str());
    own.into_iter().chain(cause.to.as_ref().and_then(|to| to.group.as_deref()))
}

/// Sets a queued record's blockers. Adds a timeline entry, and so an Event, only when the reason changes.
fn keep_waiting(status: &mut Status, cause: &Cause, blockers: Vec<Blocker>, now: Timestamp) {
    let first = blockers
        .first()
        .filter(|first| !first.reason.needs_attention() && first.reason != Reason::ReportOnly);
    if let Some(first) = first.filter(|first| !status.is_blocked_by(first.reason)) {
        status.note(EntryKind::Waiting, format!("{} waits: {first}", cause.kind), now);
    }
    status.set_blockers(blockers, now);
}

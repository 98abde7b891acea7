//! Nothing starts past a closed gate, a Pause, a zonal shift, or a roll's soak, approval or predecessor.

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId, Timestamp,
    account::InstanceState,
    minutes,
    policy::{Gate, Mode},
    record::CauseKind,
    roll::{RollPhase, RollSpec},
};

use super::{CLOCK_SKEW, Referee, Safety, Truth};

#[derive(Default)]
pub(super) struct Upgrades {
    /// Since when each gate, Pause and shift has stood in the way.
    closed_since: BTreeMap<String, Timestamp>,
    /// When each instance was first seen to leave.
    left_at: BTreeMap<InstanceId, Timestamp>,
}

fn is_closed(gate: &Gate, truth: &Truth) -> bool {
    match (&gate.cloud_watch_alarm, &gate.prometheus) {
        (Some(alarm), _) => truth.account.alarms.get(alarm).is_none_or(|state| state == "ALARM"),
        (_, Some(asked)) => {
            let series = if asked.service.is_some() { &truth.cluster.series } else { &truth.account.series };
            series.get(&asked.query).is_none_or(|series| !series.is_empty())
        }
        _ => true,
    }
}

impl Referee {
    /// Those that are closed now: all, or those that concern this kind of work in this group.
    fn closed_switches(&self, truth: &Truth, of: Option<(CauseKind, Option<&String>)>) -> Vec<String> {
        let lists = |causes: &[CauseKind]| of.is_none_or(|(kind, _)| causes.contains(&kind));
        let is_in = |name: &String| of.is_none_or(|(_, group)| group == Some(name));
        let gates = truth.cluster.policy.rules.gates.iter();
        let gates = gates.filter(|gate| lists(&gate.causes) && is_closed(gate, truth));
        let pauses = truth.cluster.pauses.values().filter(|pause| {
            let spec = &pause.spec;
            spec.from.is_none_or(|from| from <= self.now)
                && spec.until.is_none_or(|until| self.now + CLOCK_SKEW < until)
                && (spec.causes.is_empty() || lists(&spec.causes))
                && (spec.groups.is_empty() || spec.groups.iter().any(is_in))
        });
        let shifts = truth.account.zonal_shifts.iter().filter(|shift| shift.group.as_ref().is_none_or(is_in));
        (gates.map(|gate| format!("gate {}", gate.name)))
            .chain(pauses.map(|pause| format!("Pause {} {:?}", pause.name, pause.spec)))
            .chain(shifts.map(|shift| format!("{shift:?}")))
            .collect()
    }

    pub(super) fn is_switched_off(&self, id: &InstanceId, kind: CauseKind, truth: &Truth) -> bool {
        let group = truth.account.group_of(id).map(|scaling| &scaling.group.name);
        !self.closed_switches(truth, Some((kind, group))).is_empty()
    }

    pub(super) fn note_switches(&mut self, truth: &Truth) {
        let closed = self.closed_switches(truth, None);
        self.upgrades.closed_since.retain(|switch, _| closed.contains(switch));
        for switch in closed {
            self.upgrades.closed_since.entry(switch).or_insert(self.now);
        }
        for (id, lately) in &self.lately {
            if lately.leaving.ever() && !self.upgrades.left_at.contains_key(id) {
                self.upgrades.left_at.insert(id.clone(), self.now);
            }
        }
    }

    pub(super) fn require_switches_open(&mut self, id: &InstanceId, kind: CauseKind, truth: &Truth) {
        if matches!(kind, CauseKind::Surplus | CauseKind::OtherDrain) || self.is_pressed(id, truth) {
            return;
        }
        let group = truth.account.group_of(id).map(|scaling| &scaling.group.name);
        for switch in self.closed_switches(truth, Some((kind, group))) {
            if self.upgrades.closed_since.get(&switch).is_some_and(|since| self.now > *since + minutes(2)) {
                self.report(Safety::Budget, format_args!("admitted {id} for a {kind} past {switch}"));
            }
        }
    }

    pub(super) fn require_its_stage(&mut self, id: &InstanceId, truth: &Truth) {
        let mut running = truth.cluster.rolls().filter(|roll| roll.is_running() && !self.is_damaged());
        let Some(roll) = running.find(|roll| roll.status.instances.iter().any(|it| it.id == *id)) else {
            return;
        };
        drop(running);
        let has_succeeded = |name: &String| {
            truth
                .cluster
                .rolls()
                .all(|other| other.name != *name || other.status.phase == RollPhase::Succeeded)
        };
        if let Some(name) =
            roll.spec.after.iter().find(|name| !has_succeeded(name)).filter(|_| !roll.spec.aborted)
        {
            self.report(Safety::Budget, format_args!("admitted {id} before roll {name} had succeeded"));
        }
        let others = || roll.status.instances.iter().map(|it| &it.id).filter(|other| *other != id);
        let is_taken = |other: &&InstanceId| {
            let is_gone = truth
                .account
                .machines
                .get(*other)
                .is_some_and(|it| it.instance.state == InstanceState::Terminated);
            let admission = self.admissions.get(*other).filter(|it| Some(it.at) >= roll.status.started_at);
            admission.is_some_and(|it| it.kind == CauseKind::Roll && (it.ended_at.is_none() || is_gone))
        };
        let taken = others().filter(is_taken).count();
        let mut left_at: Vec<_> =
            others().filter_map(|other| self.upgrades.left_at.get(other).copied()).collect();
        left_at.sort();
        let mut before = 0;
        for (stage, number) in roll.spec.stages.iter().zip(1..) {
            let end = stage.up_to.rounded_up(roll.status.instances.len());
            let soak = stage.soak.filter(|_| end > before).map(|soak| soak.0).unwrap_or_default();
            let is_over = left_at.get(end.saturating_sub(1)).is_some_and(|at| self.now >= *at + soak)
                && (!stage.approve || roll.spec.approved >= Some(number));
            if taken >= end && !is_over {
                self.report(Safety::Budget, format_args!("admitted {id} before stage {number} was over"));
            }
            before = before.max(end);
        }
    }

    pub(super) fn check_new_roll(&mut self, spec: &RollSpec, truth: &Truth) {
        let members: Vec<_> = truth.account.members_of(&spec.group).map(|it| &it.instance.id).collect();
        if members
            .first()
            .is_some_and(|id| !self.is_ours(id, truth) || truth.rules(id).drift.mode != Mode::Act)
        {
            self.report(
                Safety::Budget,
                format_args!("created a Roll of {} that nothing asks for", spec.group),
            );
        }
    }
}

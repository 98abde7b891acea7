//! Finds the groups and NodePools with outdated instances, and under `drift.mode: Act` asks for a Roll of each.

use std::collections::BTreeMap;

use jiff::SignedDuration;

use super::{Fleet, Machine};
use crate::{
    fleet::summary::{FleetSummary, GroupDrift},
    minutes,
    policy::{DriftRules, Mode, Rules},
    pool::{Launcher, PoolId},
    roll::{Roll, RollPhase, RollSpec},
    text::{clip, count, printable},
};

/// The least time between two Rolls that drift starts in one group.
const BETWEEN_ROLLS: SignedDuration = minutes(60);

/// The most groups with drift that the summary lists, since its Lease has limited room.
const GROUPS_NAMED: usize = 100;

impl Fleet<'_> {
    pub(super) fn find_drift(&self, rolls: &[Roll], summary: &mut FleetSummary) -> Vec<RollSpec> {
        let mut by_pool = BTreeMap::<PoolId<'_>, Vec<&Machine<'_>>>::new();
        for machine in self.machines.values().filter(|machine| machine.in_service()) {
            machine.pool_id().into_iter().for_each(|pool| by_pool.entry(pool).or_default().push(machine));
        }
        let mut new_rolls = Vec::new();
        for (pool, machines) in &by_pool {
            let Some(launcher) = self.launcher(pool).filter(|it| !it.updates_itself()) else { continue };
            let DriftRules { mode, max_age, stages, promote_to } = self.rules_of(pool).drift;
            let spec =
                RollSpec { older_than: max_age, stages, promote_to, for_drift: true, ..RollSpec::of(pool) };
            let mut outdated = spec.select(launcher.members(machines.iter().map(|it| it.instance)), self.now);
            outdated.retain(|found| self.machines.get(&found.id).is_some_and(Machine::in_service));
            let Some(oldest) = outdated.first().filter(|_| mode != Mode::Ignore) else { continue };
            let target = launcher.target();
            let next = self.why_no_roll(launcher, &target, mode, rolls).unwrap_or_else(|| {
                new_rolls.push(spec);
                "A Roll is being started".to_owned()
            });
            let message = format!(
                "{pool} has {}, such as {} ({}). {next}",
                count(outdated.len(), "outdated instance"),
                oldest.id,
                oldest.reason
            );
            let (message, target) = (printable(&clip(&message, 500)), clip(&target, 200));
            summary.drift.push(GroupDrift {
                group: pool.name.to_string(),
                kind: pool.kind,
                outdated: outdated.len(),
                target,
                message,
            });
        }
        new_rolls
    }

    /// Returns the rules of a whole pool. A NodePool has no tags of its own, so one of its instances stands for it.
    pub(super) fn rules_of(&self, pool: &PoolId<'_>) -> Rules {
        let Some(name) = pool.group() else {
            let member = self.machines.values().find(|machine| machine.pool_id().as_ref() == Some(pool));
            return self.policy.rules_of(member.map(|it| it.instance), None);
        };
        self.policy.rules_of(None, self.inventory.groups.get(name))
    }

    /// Carries over the last sweep's drift for the groups whose templates this sweep has not read.
    pub(super) fn keep_unread_drift(&self, summary: &mut FleetSummary, last: Option<&FleetSummary>) {
        let is_unread = |drift: &&GroupDrift| {
            let pool = drift.pool();
            self.launcher(&pool).is_none()
                && self.machines.values().any(|machine| machine.pool_id().as_ref() == Some(&pool))
                && self.rules_of(&pool).drift.mode != Mode::Ignore
        };
        summary.drift.extend(last.iter().flat_map(|last| &last.drift).filter(is_unread).cloned());
        summary.drift.sort_by(|one, other| one.group.cmp(&other.group));
        summary.drift.truncate(GROUPS_NAMED);
    }

    fn why_no_roll(
        &self,
        launcher: Launcher<'_>,
        target: &str,
        mode: Mode,
        rolls: &[Roll],
    ) -> Option<String> {
        let pool = launcher.pool().id();
        let its = || rolls.iter().filter(|roll| roll.concerns(&pool));
        let has_failed =
            |roll: &&Roll| roll.status.phase != RollPhase::Succeeded && roll.present_target() == target;
        let is_recent = |roll: &Roll| {
            roll.spec.for_drift && roll.status.finished_at.is_some_and(|at| self.now < at + BETWEEN_ROLLS)
        };
        let latest = its().max_by_key(|roll| roll.status.finished_at);
        Some(if let Some(open) = its().find(|roll| !roll.is_finished()) {
            format!("Roll {} is {:?}", open.name, open.status.phase)
        } else if let Some(failed) = latest.filter(has_failed) {
            let (name, phase) = (&failed.name, failed.status.phase);
            format!("The last Roll to replace them, {name}, is {phase:?}; `kubectl get roll {name}` says why")
        } else if mode != Mode::Act {
            format!("To replace them, run `offramp roll {}`", pool.argument())
        } else if let Some(refusal) = launcher.why_no_roll(false) {
            format!("No Roll can start: {refusal}")
        } else if self.teardown || self.policy.is_paused(self.now) {
            "No Roll starts while Offramp is paused or in teardown".to_owned()
        } else if rolls.iter().any(|roll| roll.unreadable.is_some()) {
            "No Roll starts while another cannot be read".to_owned()
        } else if its().any(is_recent) {
            "The next Roll starts an hour after the last one's end".to_owned()
        } else {
            return None;
        })
    }
}

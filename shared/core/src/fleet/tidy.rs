//! Looks after Offramp's changes to nodes that no reconcile is working on, and clears old records.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::{Fleet, Records, failed_images::FailedImages};
use crate::{
    CauseKind, InstanceId,
    kubernetes::{
        KARPENTER_POOL, Node,
        node_changes::{self, NodeChange, NodeChanges},
    },
    minutes,
    pool::{PoolKind, REPLACES_LABEL},
    record::{Outcome, Record, Status, Surge, blocker::Reason},
    roll::{Roll, RollPhase, RollState},
};

const KEPT_FOR: SignedDuration = minutes(24 * 60);
/// The most finished Retirements that stay for a day, since each sweep and each change of capacity lists them all.
const FINISHED_IN_SIGHT: usize = 1_000;
const CROWDED_KEPT_FOR: SignedDuration = minutes(60);
const EXPIRED_A_SWEEP: usize = 1_000;
/// How long a record with no status is kept. A crash between its two writes leaves one.
const BLANK_KEPT_FOR: SignedDuration = minutes(10);
/// How long the inventory may go on showing an instance in service after it has left.
const INVENTORY_LAG: SignedDuration = minutes(2);

/// Returns the nodes that may have pods outside their ReplicaSets, and no retirement to put them back.
pub fn with_pods_left_detached<'a>(
    nodes: &'a [Node],
    records: &'a [Record],
) -> impl Iterator<Item = &'a Node> {
    nodes.iter().filter(|node| {
        let is_its =
            |record: &Record| Some(&record.instance) == node.instance.as_ref() && record.status.is_active();
        // An interruption's drain goes on without its record.
        NodeChange::DetachedPods.is_ours_on(node)
            && !NodeChange::Interrupted.is_ours_on(node)
            && !records.iter().any(is_its)
    })
}

fn is_replacing(status: &Status) -> bool {
    status.is_active() && status.outcome().is_none()
}

/// Returns the instances that no autoscaler may remove: replacements, a soak's nodes, and the NodePools' nodes that a
/// Roll has yet to take, or that pods are about to come back to.
fn protected_instances<'a>(records: &'a Records, rolls: &'a [Roll]) -> BTreeSet<&'a InstanceId> {
    let mut protected = BTreeSet::new();
    for (id, Record { status, .. }) in records.all.iter().filter(|(_, it)| !it.status.is_finished()) {
        // Karpenter would consolidate such a node onto a replacement that is still empty, and whose image is unproved.
        protected
            .extend((status.has(CauseKind::Roll) && status.group_kind == PoolKind::NodePool).then_some(id));
        let replacement = status.surge.as_ref().and_then(Surge::replacement).filter(|_| is_replacing(status));
        protected.extend(replacement.map(|it| &it.instance));
        if status.is_blocked_by(Reason::LocalVolume) || status.is_blocked_by(Reason::DoNotDisrupt) {
            // No pod comes back from a replacement that has to stay.
            continue;
        }
        // The unused replacement's record tells this, since the old node's may have begun another attempt.
        let old = status.causes.iter().filter_map(|cause| records.all.get_key_value(&cause.launched_for()?));
        protected.extend(old.filter(|(_, it)| it.status.group_kind == PoolKind::NodePool).map(|(id, _)| id));
    }
    let soaks = rolls.iter().filter(|roll| roll.is_running() && roll.status.halted.is_none());
    protected.extend(soaks.filter_map(|roll| roll.status.soak.as_ref()).flat_map(|soak| &soak.nodes));
    protected
}

/// Whether the node comes from a NodeClaim whose retirement or Roll is under way. A Roll's drains share their replacements,
/// so one that is still empty is the room that a later drain needs.
fn is_claimed(node: &Node, records: &Records, rolls: &[Roll]) -> bool {
    let Some(old) = node.labels.get(REPLACES_LABEL).and_then(|id| id.parse().ok()) else {
        return false;
    };
    let is_its_roll = |roll: &Roll| {
        roll.is_running()
            && roll.status.halted.is_none()
            && roll.status.instances.iter().any(|it| it.id == old && it.state != RollState::SetAside)
    };
    records.status(&old).is_some_and(|status| is_replacing(status) && status.surge.is_some())
        || rolls.iter().any(is_its_roll)
}

impl Fleet<'_> {
    fn has_outlived(&self, finished_at: Option<Timestamp>, kept_for: SignedDuration) -> bool {
        finished_at.is_some_and(|at| self.now.duration_since(at) >= kept_for)
    }

    pub(super) fn has_expired(&self, roll: &Roll, rolls: &[Roll]) -> bool {
        let is_awaited = rolls.iter().any(|other| {
            other.status.started_at.is_none() && !other.is_finished() && other.spec.after.contains(&roll.name)
        });
        // While it stays, drift does not try its target again.
        let is_warning = matches!(roll.status.phase, RollPhase::Halted | RollPhase::Aborted)
            && self.inventory.pool(&roll.pool()).is_some()
            && !rolls.iter().any(|other| {
                other.pool() == roll.pool()
                    && other.status.phase == RollPhase::Succeeded
                    && other.status.finished_at > roll.status.finished_at
            });
        let for_drift = (roll.spec.for_drift && !is_warning).then_some(KEPT_FOR);
        let kept_for = roll.spec.ttl_after_finished.map(|ttl| ttl.0).or(for_drift);
        let has_work_left = roll.status.failed_image.is_some() || roll.due_promotion(rolls).is_some();
        !is_awaited
            && !has_work_left
            && kept_for.is_some_and(|kept_for| self.has_outlived(roll.status.finished_at, kept_for))
    }

    /// Whether an expired record is still part of the history.
    pub(super) fn is_to_archive(&self, status: &Status) -> bool {
        status.is_finished() && !self.has_outlived(status.finished_at(), self.policy.history.kept_for())
    }

    pub(super) fn expire(&self, records: &mut Records) {
        let mut finished: Vec<_> =
            records.all.values().filter_map(|record| record.status.finished_at()).collect();
        finished.sort_by(|a, b| b.cmp(a));
        let crowded_out = finished.get(FINISHED_IN_SIGHT).copied();
        for (id, record) in &records.all {
            let status = &record.status;
            let is_crowded_out = status.finished_at() <= crowded_out;
            let kept_for =
                if is_crowded_out { CROWDED_KEPT_FOR } else { KEPT_FOR.min(self.policy.history.kept_for()) };
            let node = self.machines.get(id).and_then(|machine| machine.node);
            let explains_a_cordon = status.outcome() == Some(Outcome::LeftCordoned)
                && node.is_some_and(|node| !node_changes::ours(node).is_empty());
            let holds_a_cause_off = status.failed_image.is_some()
                || status.closed_causes.iter().any(|closed| closed.retry_at.is_some_and(|at| self.now < at));
            let is_blank =
                status.is_blank() && record.created_at.is_some_and(|at| self.now >= at + BLANK_KEPT_FOR);
            if is_blank
                || (self.has_outlived(status.finished_at(), kept_for)
                    && records.expired.len() < EXPIRED_A_SWEEP
                    && !explains_a_cordon
                    && !holds_a_cause_off)
            {
                records.expired.insert(id.clone());
            }
        }
    }

    /// Returns the nodes whose marks must change, each before and after. Nodes were read before the records, and a
    /// reconcile stores its record before it changes a node, so a mark that no record accounts for is left over.
    pub(super) fn node_changes(
        &self,
        records: &Records,
        failures: &FailedImages,
        rolls: &[Roll],
    ) -> Vec<(Node, Node)> {
        let protected = protected_instances(records, rolls);
        let change = |node: &Node| {
            let id = node.instance.as_ref().filter(|id| !records.unreadable.contains(id))?;
            let status = records.status(id);
            let is_out = node_changes::ours(node).iter().any(|change| {
                !matches!(
                    change,
                    NodeChange::Next
                        | NodeChange::NoScaleDown
                        | NodeChange::NoDisruption
                        | NodeChange::DetachedPods
                        | NodeChange::FailedImage
                )
            });
            if status.is_some_and(Status::is_active) || (is_out && !self.is_back(node, status)) {
                return None;
            }
            let waits_its_turn = status.is_some_and(|status| {
                let change = status.blockers.iter().find(|blocker| blocker.reason == Reason::DoNotDisrupt);
                let is_next = status.has(CauseKind::Roll)
                    || status.is_blocked_by(Reason::BudgetFull)
                    || status.is_blocked_by(Reason::PodCompleting)
                    || self.awaits_another_try(status);
                // A node that a pod holds comes free only if no more such pods land on it.
                !status.is_finished() && change.map_or(is_next, |change| change.pod.is_some())
            });
            let has_failed_image =
                self.machines.get(id).map_or(Some(false), |it| self.has_failed_image(failures, it));
            let kind = if node.labels.contains_key(KARPENTER_POOL) {
                PoolKind::NodePool
            } else {
                PoolKind::default()
            };
            let wanted = [
                has_failed_image
                    .unwrap_or(NodeChange::FailedImage.is_ours_on(node))
                    .then_some(NodeChange::FailedImage),
                waits_its_turn.then_some(NodeChange::Next),
                (protected.contains(id) || is_claimed(node, records, rolls)).then_some(kind.protection()),
                // While the node is cordoned, a worker that has yet to miss its record may detach pods again.
                node_changes::ours(node)
                    .take(&NodeChange::DetachedPods)
                    .filter(|_| is_out || self.readings.reattached.get(&node.name) != Some(&Ok(()))),
            ];
            let wanted: NodeChanges = wanted.into_iter().flatten().collect();
            Some((node.clone(), node_changes::with_changes(node, &wanted)?))
        };
        let worth_a_look = |node: &&Node| {
            !failures.is_empty()
                || node.annotations.contains_key(node_changes::CHANGES_ANNOTATION)
                || node
                    .instance
                    .as_ref()
                    .is_some_and(|id| records.all.contains_key(id) || protected.contains(id))
        };
        self.inventory.nodes.iter().filter(worth_a_look).filter_map(change).collect()
    }

    /// Whether a voluntary cause waits for a retry, so that the node is tainted to keep new blocking pods off it. False
    /// after a failed recovery, when pods are meant to come back to it.
    fn awaits_another_try(&self, status: &Status) -> bool {
        let is_put_off = |cause| status.retry_at(cause, self.now).is_some();
        status.failed_image.is_none()
            && status.causes.iter().filter(|it| it.kind.is_voluntary()).any(is_put_off)
    }

    /// Whether a node that we took out of service has come back into it.
    fn is_back(&self, node: &Node, status: Option<&Status>) -> bool {
        let machine = node.instance.as_ref().and_then(|id| self.machines.get(id));
        let ending = status.and_then(|status| Some((status, status.outcome()?, status.finished_at()?)));
        match (machine, ending) {
            (Some(machine), _) if !machine.in_service() => false,
            (_, Some((status, Outcome::LeftCordoned, _))) => status.has_rebooted(node),
            (Some(machine), Some((_, outcome, at))) if outcome.left() => {
                machine.instance.launched_at > at || self.now >= at + INVENTORY_LAG
            }
            (Some(_), _) => true,
            // It is either unmanaged or gone. Its kubelet tells which.
            (None, _) => {
                node.is_ready() && !node.deleting && ending.is_none_or(|(_, outcome, _)| outcome.stays())
            }
        }
    }
}

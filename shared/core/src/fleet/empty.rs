//! Empty nodes: finding them, and why one stays.

use jiff::{SignedDuration, Timestamp};

use super::{Fleet, Machine};
use crate::{
    CauseKind,
    kubernetes::{Node, Pod, annotations},
    policy::{EmptyRules, Mode},
    record::{
        Cause, Outcome, Record, Status,
        blocker::{Blocker, Reason, Step},
    },
    seconds,
};

/// How many empty nodes start together, before a pause. Each one's hook takes a call, so this keeps them within the 20
/// calls a second that Auto Scaling allows.
const STARTING_TOGETHER: usize = 40;
const BETWEEN_STARTS: SignedDuration = seconds(7);

/// Gives each record the delay of its wake-up, which only empty nodes have.
pub fn with_start_delays<'a>(
    records: impl Iterator<Item = &'a Record>,
) -> impl Iterator<Item = (&'a Record, SignedDuration)> {
    records.scan(0, |earlier, record| {
        let can_wait = record.status.removes_empty_node() && !record.status.is_involuntary();
        let turn = if can_wait { std::mem::replace(earlier, *earlier + 1) / STARTING_TOGETHER } else { 0 };
        Some((record, BETWEEN_STARTS * turn as i32))
    })
}

/// Returns why a node that has been empty from `since` stays, as far as the cluster alone can tell.
pub(super) fn node_blocker(
    node: &Node,
    rules: &EmptyRules,
    since: Timestamp,
    pending: &[&Pod],
    now: Timestamp,
) -> Option<Blocker> {
    let (due_at, old_enough_at) = (since + rules.after.0, node.created_at + rules.min_age.0);
    if rules.mode == Mode::Ignore {
        Some(Blocker::new(Reason::SwitchedOff).about("empty.mode"))
    } else if now < due_at && due_at >= old_enough_at {
        let detail = format!("the node must stay empty for {}", rules.after);
        Some(Blocker::new(Reason::NotDue).about(detail).then(Step::Start, due_at))
    } else if now < old_enough_at {
        Some(Blocker::new(Reason::TooYoung).then(Step::Start, old_enough_at))
    } else if rules.mode == Mode::Report {
        Some(Blocker::new(Reason::ReportOnly).about("empty.mode"))
    } else if let Some(key) = annotations::do_not_disrupt(node) {
        Some(Blocker::new(Reason::DoNotDisrupt).about(key))
    } else {
        let could_run_here = |pod: &&Pod| !node.unschedulable && pod.must_leave() && pod.placement.fits(node);
        pending.iter().copied().find(could_run_here).map(|pod| Blocker::on(pod, Reason::PendingPods))
    }
}

impl Fleet<'_> {
    /// Raises or withdraws the `Empty` cause. Returns whether the record can be deleted: it has lost its only cause.
    pub(super) fn find_emptiness(&self, status: &mut Status, machine: &Machine<'_>) -> bool {
        if status.is_active() {
            return false;
        }
        let is_empty = match (machine.node, &self.readings.pods) {
            _ if machine.rules.empty.mode == Mode::Ignore || !machine.is_ready() => false,
            (Some(node), Some(pods)) => pods.is_empty(&node.name),
            _ => return false,
        };
        if is_empty {
            status.add_cause(Cause::new(CauseKind::Empty, "", self.now), self.now);
        } else if status.has(CauseKind::Empty) {
            let is_all_it_knew = status.knows_only_one_cause();
            let why = "the node no longer counts as empty";
            status.withdraw(|cause| cause.kind == CauseKind::Empty, Outcome::Cancelled, why, self.now);
            return is_all_it_knew;
        }
        false
    }
}

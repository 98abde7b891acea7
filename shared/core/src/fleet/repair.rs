//! What counts as an unhealthy node. The sweep finds nodes by it, and a reconcile checks again before acting.

use jiff::{SignedDuration, Timestamp};

use crate::{
    aws::{Instance, InstanceStatus},
    kubernetes::{Node, NodeCondition},
    minutes,
    policy::{ConditionPreset, ConditionRule, RepairRules, Rules},
    pool::PoolId,
    record::{Outcome, Record},
    seconds,
};

/// Keys of repair causes.
pub const NO_NODE: &str = "no-node";
pub const STATUS_CHECK: &str = "status-check";
const NOT_READY: &str = "not-ready";
const CONDITION: &str = "condition";

/// The number of failures to join in a row that stops repair in a group, since the next launch would fail too.
pub const MAX_FAILED_JOINS: usize = 3;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnhealthyCondition {
    pub key: &'static str,
    pub detail: String,
    /// When its toleration ends.
    pub due_at: Timestamp,
    pub tolerated_for: SignedDuration,
}

impl ConditionPreset {
    fn toleration(self, condition: &NodeCondition, usual: SignedDuration) -> Option<SignedDuration> {
        match (self, condition.kind.as_str(), condition.status.as_str()) {
            (
                Self::NodeProblemDetector,
                "KernelDeadlock" | "ReadonlyFilesystem" | "ContainerRuntimeUnhealthy" | "KubeletUnhealthy",
                "True",
            ) => Some(usual),
            (Self::EksNodeMonitoringAgent, "AcceleratedHardwareReady", "False") => Some(minutes(10)),
            (
                Self::EksNodeMonitoringAgent,
                "KernelReady" | "ContainerRuntimeReady" | "NetworkingReady" | "StorageReady",
                "False",
            ) => Some(minutes(30)),
            _ => None,
        }
    }
}

/// Whether the instance has not been a Ready node since it started, and its join timeout has not passed.
pub fn is_booting(instance: &Instance, node: Option<&Node>, rules: &Rules, now: Timestamp) -> bool {
    let never_ready = |node: &Node| {
        let is_new = |since| node.silent_since().is_none() && since <= node.created_at + seconds(2);
        // An instance that starts again, as from a warm pool, finds its old Node.
        node.unready_since().is_some_and(|since| is_new(since) || since <= instance.launched_at)
    };
    now < instance.launched_at + rules.replace.join_timeout.0 && node.is_none_or(never_ready)
}

/// Whether a repair with this key is for a node that still runs its pods. Its fault may well clear as they leave.
pub fn is_of_working_node(key: &str) -> bool {
    matches!(key, CONDITION | STATUS_CHECK)
}

/// Returns the node's faults, due or not, in the order in which they fall due.
pub fn unhealthy_conditions(
    instance: &Instance,
    node: Option<&Node>,
    instance_status: Option<&InstanceStatus>,
    rules: &Rules,
    now: Timestamp,
) -> Vec<UnhealthyCondition> {
    if is_booting(instance, node, rules, now) {
        return Vec::new();
    }
    let Some(node) = node else {
        let (detail, tolerated_for) = (
            "the instance never joined the cluster, or its Node was deleted".into(),
            rules.replace.join_timeout.0,
        );
        return vec![UnhealthyCondition {
            key: NO_NODE,
            detail,
            due_at: instance.launched_at + tolerated_for,
            tolerated_for,
        }];
    };
    let repair = &rules.repair;
    let not_ready = node.unready_since().map(|since| UnhealthyCondition {
        key: NOT_READY,
        detail: match node.silent_since() {
            Some(_) => "NotReady; the kubelet has stopped reporting".into(),
            None => "NotReady".into(),
        },
        // A restarted instance's Node has been unready since it stopped, which says nothing of this boot.
        due_at: since.max(instance.launched_at) + repair.after.0,
        tolerated_for: repair.after.0,
    });
    let impaired =
        instance_status.filter(|instance_status| instance_status.impaired).map(|instance_status| {
            UnhealthyCondition {
                key: STATUS_CHECK,
                detail: "EC2's status checks fail".into(),
                due_at: instance_status.impaired_since.unwrap_or(now) + repair.after.0,
                tolerated_for: repair.after.0,
            }
        });
    let conditions = node.conditions.iter().filter_map(|condition| {
        let tolerated_for = toleration(condition, repair)?;
        let reason = condition.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        Some(UnhealthyCondition {
            key: CONDITION,
            detail: format!("{} is {}{reason}", condition.kind, condition.status),
            due_at: condition.since.unwrap_or(now) + tolerated_for,
            tolerated_for,
        })
    });
    let mut unhealthy_conditions: Vec<_> = not_ready.into_iter().chain(impaired).chain(conditions).collect();
    unhealthy_conditions.sort_by_key(|unhealthy| unhealthy.due_at);
    unhealthy_conditions
}

/// Returns how long the condition is tolerated, or `None` if it is no fault. Rules for its type replace any preset.
fn toleration(condition: &NodeCondition, repair: &RepairRules) -> Option<SignedDuration> {
    let of_type = || repair.conditions.iter().filter(|rule| rule.kind == condition.kind);
    let lists_reason =
        |rule: &&ConditionRule| condition.reason.iter().any(|reason| rule.reasons.contains(reason));
    let mut rules: Vec<_> = of_type().filter(lists_reason).collect();
    if rules.is_empty() {
        rules.extend(of_type().filter(|rule| rule.reasons.is_empty()));
    }
    if rules.is_empty() {
        return repair.presets.iter().find_map(|preset| preset.toleration(condition, repair.after.0));
    }
    let matching = rules.into_iter().filter(|rule| rule.status == condition.status);
    matching.map(|rule| rule.after.unwrap_or(repair.after).0).min()
}

/// Returns how many of a group's instances have failed to join since one last joined.
pub fn failed_joins<'a>(
    records: impl Iterator<Item = &'a Record>,
    pool: &PoolId<'_>,
    last_join: Option<Timestamp>,
) -> usize {
    let in_group = records.filter(|record| record.status.pool().as_ref() == Some(pool));
    let attempts: Vec<_> = in_group.flat_map(|record| record.status.attempts()).collect();
    let joined = attempts.iter().filter(|attempt| attempt.outcome == Some(Outcome::Joined));
    let last_join = joined.filter_map(|attempt| attempt.finished_at).chain(last_join).max();
    attempts.iter().filter(|attempt| attempt.join_failed && attempt.started_at > last_join).count()
}

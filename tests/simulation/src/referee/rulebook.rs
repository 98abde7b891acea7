//! What the policy and the objects ask for, read from the docs a second time. The product has functions of the same
//! meaning, and the referee must not call them: it would share their mistakes.

use jiff::{ToSpan, tz::TimeZone};
use offramp_core::{
    Amount, Labels, SignedDuration, Timestamp,
    aws::{Group, Instance},
    kubernetes::{Node, ObjectName, Operator, Pdb, Pod, PodPhase, Taint, WorkloadRef},
    policy::{Budget, Mode, PodAction, Policy, Rules, Window, WorkloadRule},
    roll::RollSpec,
};
use serde_json::Value;

const NODE_GROUP_TAG: &str = "eks:nodegroup-name";
const NODE_POOL_TAG: &str = "karpenter.sh/nodepool";

pub(super) fn node_group(group: &Group) -> Option<&String> {
    group.tags.get(NODE_GROUP_TAG)
}

pub(super) fn node_pool(instance: &Instance) -> Option<&String> {
    instance.tags.get(NODE_POOL_TAG)
}

/// The name of its group or its NodePool. No simulated world that needs this gives both kinds one name.
pub(super) fn pool(instance: &Instance) -> Option<&str> {
    instance.group().or(node_pool(instance).map(String::as_str))
}

/// The pool whose nodes a Roll replaces.
pub(super) fn source(spec: &RollSpec) -> &str {
    spec.node_pool.as_ref().unwrap_or(&spec.group)
}

/// The pool that its new nodes come from.
pub(super) fn destination(spec: &RollSpec) -> &str {
    spec.to.as_ref().and_then(|to| to.node_pool.as_deref().or(to.group.as_deref())).unwrap_or(source(spec))
}

pub(super) fn is_torn_down(group: &Group) -> bool {
    group.deleting || group.max == 0
}

/// The policy's rules, with each override that selects the instance laid over them in turn.
pub(super) fn rules_of(policy: &Policy, instance: Option<&Instance>, group: Option<&Group>) -> Rules {
    fn lay_over(base: &mut Value, change: &Value) {
        match change.as_object().filter(|_| base.is_object()) {
            Some(fields) => fields.iter().for_each(|(key, change)| lay_over(&mut base[key], change)),
            None => *base = change.clone(),
        }
    }
    let tags = || instance.map(|it| &it.tags).into_iter().chain(group.map(|it| &it.tags));
    let keys = ["aws:autoscaling:groupName", NODE_GROUP_TAG, NODE_POOL_TAG];
    let is_called = |name: &String| {
        group.is_some_and(|it| it.name == *name)
            || tags().any(|it| keys.iter().any(|key| it.get(*key) == Some(name)))
    };
    let mut selecting = policy
        .overrides
        .iter()
        .filter(|it| {
            (it.groups.is_empty() || it.groups.iter().any(is_called))
                && it.tags.iter().all(|(key, value)| tags().any(|tags| tags.get(key) == Some(value)))
        })
        .peekable();
    if selecting.peek().is_none() {
        return policy.rules.clone();
    }
    let mut rules = serde_json::to_value(&policy.rules).expect("rules are JSON");
    selecting.for_each(|it| lay_over(&mut rules, &Value::Object(it.changes.clone())));
    serde_json::from_value(rules).expect("a simulated policy is valid")
}

/// How a pod is to be moved.
pub(super) struct Wishes {
    pub action: PodAction,
    /// Lower goes first. A critical pod that no rule places goes last.
    pub order: i64,
    pub max_wait: SignedDuration,
    pub last_call: bool,
}

fn meets(labels: &Labels, key: &str, operator: &str, values: &[String]) -> bool {
    let value = labels.get(key);
    match operator {
        "In" => values.iter().any(|it| Some(it) == value),
        "NotIn" => values.iter().all(|it| Some(it) != value),
        "Exists" => value.is_some(),
        _ => value.is_none(),
    }
}

fn selects(rule: &WorkloadRule, pod: &Pod) -> bool {
    (rule.namespaces.is_empty() || rule.namespaces.contains(&pod.name.namespace))
        && rule.selector.iter().all(|selector| {
            let mut expressions = selector.match_expressions.iter();
            selector.match_labels.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
                && expressions
                    .all(|it| meets(&pod.labels, &it.key, &format!("{:?}", it.operator), &it.values))
        })
}

pub(super) fn wishes(rules: &Rules, pod: &Pod) -> Wishes {
    let rule = rules.workloads.iter().find(|rule| selects(rule, pod));
    let annotated = || match pod.action.as_deref().unwrap_or_default().trim().to_lowercase().as_str() {
        "skip" => PodAction::Skip,
        "waitforcompletion" => PodAction::WaitForCompletion,
        "startnewfirst" => PodAction::StartNewFirst,
        "evict" => PodAction::Evict,
        _ => PodAction::Auto,
    };
    let action = match rule.map_or_else(annotated, |rule| rule.action) {
        PodAction::Skip if pod.do_not_disrupt.is_some() => PodAction::Auto,
        action => action,
    };
    let usual_order = if is_critical(pod) { i64::MAX } else { 0 };
    Wishes {
        action,
        order: rule.and_then(|rule| rule.order).map_or(usual_order, i64::from),
        max_wait: rule.and_then(|rule| rule.max_wait).unwrap_or(rules.drain.give_up_after).0,
        last_call: rule.and_then(|rule| rule.last_call).unwrap_or(rules.remedies.last_call),
    }
}

pub(super) fn is_node_agent(pod: &Pod) -> bool {
    pod.tied_to_node
        || pod.owner.as_ref().is_some_and(|it| it.kind.contains("DaemonSet") || it.kind == "StorageCluster")
}

fn has_ended(pod: &Pod) -> bool {
    pod.phase == PodPhase::Succeeded || pod.phase == PodPhase::Failed
}

pub(super) fn must_leave(pod: &Pod) -> bool {
    !is_node_agent(pod) && !has_ended(pod)
}

pub(super) fn is_stopping(pod: &Pod) -> bool {
    pod.stops_by.is_some()
}

pub(super) fn is_ready(pod: &Pod) -> bool {
    pod.ready && !is_stopping(pod) && !has_ended(pod)
}

/// When one workload's pods serve, and when they have settled.
#[derive(Clone, Copy)]
pub(super) struct WarmUp {
    pub min_ready: SignedDuration,
    pub settle_time: SignedDuration,
}

impl WarmUp {
    /// `None`: it is not Ready.
    pub fn serving_from(self, pod: &Pod) -> Option<Timestamp> {
        let floor = SignedDuration::from_secs(if pod.has_no_probe { 10 } else { 2 }).min(self.settle_time);
        let since =
            [pod.ready_changed_at, pod.restarted_at].into_iter().flatten().max().unwrap_or(pod.created_at);
        is_ready(pod).then(|| since + floor.max(self.min_ready))
    }

    pub fn settled_from(self, pod: &Pod) -> Option<Timestamp> {
        Some(self.serving_from(pod)? + self.settle_time)
    }
}

/// The claims that do not go with the pod.
pub(super) fn lasting_claims(pod: &Pod) -> impl Iterator<Item = ObjectName> {
    pod.claim_names().filter(|claim| !pod.ephemeral_claims.contains(&claim.name))
}

/// The directories of the node that a StatefulSet's pod writes to, under the names that a record gives them.
pub(super) fn directories(pod: &Pod) -> impl Iterator<Item = ObjectName> {
    let paths = pod.owner.iter().filter(|it| it.kind == "StatefulSet").flat_map(|_| &pod.host_paths);
    paths.map(|path| ObjectName::new(&pod.name.namespace, format!("{}:{path}", pod.name.name)))
}

pub(super) fn is_protected(pod: &Pod, now: Timestamp) -> bool {
    pod.do_not_disrupt.is_some() && pod.protected_until.is_none_or(|end| now < end)
}

pub(super) fn is_critical(pod: &Pod) -> bool {
    let is_operators = pod.owner_api_version.contains('.');
    let mut tolerated = pod.placement.tolerations.iter().filter_map(|it| it.key.as_deref());
    pod.priority >= 2_000_000_000
        || (is_operators && tolerated.any(|key| key == "node.kubernetes.io/unschedulable"))
}

/// The controller that keeps the pod running.
pub(super) fn workload_of(pod: &Pod) -> Option<WorkloadRef> {
    let owner =
        pod.owner.as_ref().filter(|it| it.kind != "Job" && !pod.runs_to_completion && !is_node_agent(pod))?;
    Some(WorkloadRef {
        namespace: pod.name.namespace.clone(),
        kind: owner.kind.clone(),
        name: owner.name.clone(),
        api_version: pod.owner_api_version.clone(),
    })
}

pub(super) fn covers(pdb: &Pdb, pod: &Pod) -> bool {
    pdb.name.namespace == pod.name.namespace && pdb.selector.as_ref().is_some_and(|it| picks(it, pod))
}

pub(super) fn picks(selector: &offramp_core::kubernetes::Selector, pod: &Pod) -> bool {
    let name = |operator: Operator| format!("{operator:?}");
    selector.0.iter().all(|it| meets(&pod.labels, &it.key, &name(it.operator), &it.values))
}

pub(super) fn bars(taint: &Taint, pod: &Pod) -> bool {
    let mut tolerations = pod.placement.tolerations.iter();
    is_hard(taint)
        && !tolerations.any(|it| {
            it.key.iter().all(|key| *key == taint.key)
                && it.effect.iter().all(|effect| *effect == taint.effect)
                && it.value.iter().all(|value| *value == taint.value.clone().unwrap_or_default())
        })
}

pub(super) fn is_hard(taint: &Taint) -> bool {
    taint.effect == "NoSchedule" || taint.effect == "NoExecute"
}

/// `True`, `False` or `Unknown`.
pub(super) fn readiness(node: &Node) -> &str {
    node.conditions.iter().find(|it| it.kind == "Ready").map_or("False", |it| &it.status)
}

pub(super) fn has_hold(node: &Node) -> bool {
    node.annotations.keys().any(|key| key.starts_with("hold.offramp/"))
}

pub(super) fn is_set(node: &Node, annotation: &str) -> bool {
    node.annotations.get(annotation).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// A percentage is rounded down.
pub(super) fn share(amount: Amount, total: usize) -> usize {
    match amount {
        Amount::Count(count) => count as usize,
        Amount::Percent(percent) => total * percent as usize / 100,
    }
}

pub(super) fn budget(budget: &Budget, nodes: usize) -> usize {
    share(budget.nodes, nodes).min(budget.max_nodes as usize).max(1)
}

/// How many of a pool's nodes a Roll may be replacing at once.
pub(super) fn replacements_at_once(rules: &Rules, nodes: usize) -> usize {
    let budget = budget(&rules.budget, nodes);
    rules.replace.ahead.map_or(budget * 4, |ahead| budget + ahead as usize)
}

/// How many of a Roll's instances have gone when the stage ends.
pub(super) fn end_of_stage(up_to: Amount, instances: usize) -> usize {
    match up_to {
        Amount::Count(count) => count as usize,
        Amount::Percent(percent) => (instances * percent as usize).div_ceil(100),
    }
}

pub(super) fn health_mode(rules: &Rules, code: &str) -> Mode {
    match rules.health.events.iter().rfind(|it| it.code == code) {
        Some(listed) => listed.mode.unwrap_or(rules.health.mode),
        None if code.ends_with("_PLANNED_LIFECYCLE_EVENT") && rules.health.mode == Mode::Act => Mode::Report,
        None => rules.health.mode,
    }
}

pub(super) fn is_open(window: &Window, now: Timestamp) -> bool {
    let zone = TimeZone::get(window.time_zone.as_deref().unwrap_or("UTC")).unwrap_or(TimeZone::UTC);
    let today = zone.to_datetime(now).date();
    (0..=7).filter_map(|back: i32| today.checked_sub(back.days()).ok()).any(|day| {
        let weekday = day.strftime("%a").to_string();
        let opens_at = zone.to_timestamp(day.to_datetime(window.start));
        opens_at.is_ok_and(|at| at <= now && now < at + window.duration.0)
            && (window.days.is_empty() || window.days.iter().any(|it| format!("{it:?}") == weekday))
    })
}

//! Whether a notice is ours and still current.

use jiff::{SignedDuration, Timestamp};

use super::{
    hooks,
    observation::Observation,
    planner::{Flow, Halt, Plan, Planner, caught},
    requests::{
        GetRecord, ListCachedPodsOn, ListPodsOn, ObserveInstance, ObserveNode, ReleaseHook, SendHeartbeat,
    },
};
use crate::{
    CauseKind,
    aws::{
        HookState, Instance, Lifecycle,
        notice::{Notice, NoticeKind},
        ownership::{MANAGED_TAG, Ownership, TERMINATE_HOOK},
    },
    error::{Api, ApiError, ApiErrorKind},
    kubernetes::{Node, node_changes::NodeChange},
    minutes,
    policy::Mode,
    pool::Pool,
    record::{Cause, Outcome, Record, STATE_LAG, Status, hook::SHORTEST_BEAT},
};

/// How long EC2 and Auto Scaling may not know a new instance, or its tags.
const NEW_INSTANCE_LAG: SignedDuration = minutes(1);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Acceptance {
    Take(Box<Cause>),
    /// It is foreign, out of date or switched off.
    Ignore(String),
    /// Our hook holds a node of our cluster that is not tagged for us, so it will go undrained.
    LostTag,
}

enum Stop {
    Acceptance(Acceptance),
    Halt(Halt),
}

impl<T: Into<Halt>> From<T> for Stop {
    fn from(halt: T) -> Self {
        Self::Halt(halt.into())
    }
}

fn ignore<T>(why: impl Into<String>) -> Result<T, Stop> {
    Err(Stop::Acceptance(Acceptance::Ignore(why.into())))
}

fn not_yet<T>(why: &str) -> Result<T, Stop> {
    Err(ApiError::cloud(ApiErrorKind::Busy, why).into())
}

/// Plans the next step in judging a notice, like [`plan`](super::plan). A failure means that it cannot be judged yet.
pub fn accept(seen: &Observation, record: Record, notice: &Notice, now: Timestamp) -> Plan<Acceptance> {
    let mut planner = Planner::new(seen, record, now);
    let verdict = match judge(&mut planner, notice) {
        Ok(cause) => Ok(Acceptance::Take(Box::new(cause))),
        Err(Stop::Acceptance(verdict)) => Ok(verdict),
        Err(Stop::Halt(halt)) => Err(halt),
    };
    planner.into_plan(verdict)
}

fn judge(planner: &mut Planner<'_>, notice: &Notice) -> Result<Cause, Stop> {
    let (seen, mut cause) = (planner.seen, notice.cause());
    if cause.hook.is_some() && !seen.scope.owns_hook(&cause.key) {
        return ignore(format!("the hook {} is not in OFFRAMP_HOOKS", cause.key));
    }
    if cause.kind == CauseKind::InstanceDown && caught(is_end_of_empty_node(planner))? == Ok(true) {
        return ignore("Offramp has terminated this empty node, and its next reconcile sees it go");
    }
    let hook_group = cause.hook.as_ref().map(|hook| hook.group.clone());
    planner.ask(ObserveInstance { hook_group })?;
    if seen.ownership() == Some(Ownership::Foreign) && !planner.status().is_active() {
        return foreign(planner.seen, planner.now, notice);
    }
    planner.ask(ObserveNode)?;
    prove_ours(planner.seen, planner.now, &cause)?;
    check_current(planner, notice, &cause)?;
    if cause.kind == CauseKind::InstanceDown && went_down_empty(planner)? {
        return ignore("the instance is going down with nothing on it to move");
    }
    let Some(hook) = &mut cause.hook else { return Ok(cause) };
    let call = hooks::hook_call(planner, &cause.key, hook);
    // A group notices a reclaim late. A second attempt would count the machine again, as undrained.
    if cause.kind == CauseKind::TerminateHook && is_retired_and_down(planner.seen, planner.status()) {
        planner.ask(ReleaseHook { hook: call })?;
        return ignore("the instance is down and its retirement is over, so the hook was released");
    }
    if hook.token.is_some() && surely_waits(planner, cause.kind, cause.at) {
        (hook.seen_at, hook.heartbeat_at) = (Some(planner.now), Some(cause.at.min(planner.now)));
        return Ok(cause);
    }
    let answer = caught(hooks::heartbeat(planner, call))?;
    hook.seen_at = planner.answered::<SendHeartbeat>().next().map(|(heartbeat, _)| heartbeat.at);
    match answer {
        Ok(HookState::Over) => return ignore("the lifecycle action is no longer waiting"),
        Ok(HookState::Waiting) => hook.heartbeat_at = Some(planner.now),
        // Draining on a stale notice would be wrong, so the group's lifecycle state has to confirm this one.
        Err(_)
            if seen.lifecycle().is_some_and(|state| !state.waits_for().is_empty())
                && hook.token.is_some() => {}
        Err(error) => return Err(error.into()),
    }
    if notice.is_recovered() && seen.storage.is_err() && !seen.is_torn_down() {
        // Each sweep would start one more chain of wake-ups, with a deadline of its own.
        return ignore("the hook got a heartbeat, and the next sweep looks again");
    }
    Ok(cause)
}

/// Whether the cluster alone shows that this is the end of an empty node. Hundreds come at once, and AWS throttles.
fn is_end_of_empty_node(planner: &Planner<'_>) -> Flow<bool> {
    let record =
        planner.ask_within(planner.briefly(Api::Cluster), GetRecord { instance: planner.id().clone() })?;
    let status = record.as_ref().map(|record| &record.status).filter(|status| {
        let is_let_go =
            status.termination.is_some() && status.open_hooks().all(|(_, hook)| hook.result.is_some());
        status.is_active() && status.is_unhurried() && status.is_drained() && is_let_go
    });
    let Some(node) = status.and_then(|status| status.node.clone()) else { return Ok(false) };
    let pods = planner.ask_within(planner.briefly(Api::Cluster), ListCachedPodsOn { nodes: vec![node] })?;
    Ok(!pods.iter().any(|pod| pod.must_leave()))
}

/// Whether the hook is known to wait without a heartbeat: the group holds the terminating instance, and this is the
/// first event of a hook that has only just begun, or that our own call began.
fn surely_waits(planner: &Planner<'_>, kind: CauseKind, began_at: Timestamp) -> bool {
    let (seen, status) = (planner.seen, planner.status());
    let is_held = seen.lifecycle().is_some_and(|it| it.is_terminating() && !it.waits_for().is_empty());
    let is_first = seen.storage.is_ok() && !status.has(kind) && !status.is_finished();
    let is_expected = planner.now < began_at + SHORTEST_BEAT || status.termination.is_some();
    kind == CauseKind::TerminateHook && is_held && is_first && is_expected
}

/// Whether the retirement ended with the instance down, and the instance has not started since.
fn is_retired_and_down(seen: &Observation, status: &Status) -> bool {
    status.outcome().is_some_and(Outcome::left)
        && seen.instance().is_some_and(|it| it.state.is_down() && status.finished_at() > Some(it.launched_at))
}

/// Whether the instance went down with no pods to move, as when Karpenter, EKS or a warm pool removes it.
fn went_down_empty(planner: &Planner<'_>) -> Flow<bool> {
    let is_pooled = planner.seen.lifecycle().is_some_and(Lifecycle::is_pooled);
    let is_news = !planner.status().is_active() || (is_pooled && !planner.status().is_involuntary());
    Ok(match planner.seen.node() {
        _ if !is_news || planner.seen.storage.is_err() => false,
        Ok(Some(node)) if !node.deleting => {
            let pods = caught(
                planner
                    .ask_within(planner.briefly(Api::Cluster), ListPodsOn { nodes: vec![node.name.clone()] }),
            )?;
            pods.is_ok_and(|pods| {
                !pods.iter().any(|pod| pod.must_leave() || pod.was_shut_down_since(planner.now))
            })
        }
        node => node.is_ok(),
    })
}

fn foreign<T>(seen: &Observation, now: Timestamp, notice: &Notice) -> Result<T, Stop> {
    let (scope, instance) = (&seen.scope, seen.instance());
    let hook = if let NoticeKind::Hook(hook) = &notice.kind { Some(hook.name.as_str()) } else { None };
    // Something, often Terraform, has removed the tag. A hook of another name may have another tool to answer it.
    let lacks_our_tag = |Instance { tags, .. }: &Instance| {
        scope.is_of_cluster(tags) && scope.other_cluster(tags).is_none() && !tags.contains_key(MANAGED_TAG)
    };
    if hook == Some(TERMINATE_HOOK) && instance.is_some_and(lacks_our_tag) {
        return Err(Stop::Acceptance(Acceptance::LostTag));
    }
    if hook.is_none()
        && instance.is_some_and(|it| now < it.launched_at + NEW_INSTANCE_LAG && it.tags.is_empty())
    {
        return not_yet("the instance is new, and has no tags yet");
    }
    ignore(format!("the instance is not tagged as managed for cluster {}", scope.cluster))
}

fn prove_ours(seen: &Observation, now: Timestamp, cause: &Cause) -> Result<(), Stop> {
    if seen.known_node().is_some_and(Node::is_out_of_scope) {
        return ignore("AWS manages this node");
    }
    match (seen.ownership(), seen.account().error()) {
        (Some(Ownership::Ours), _) => Ok(()),
        (Some(Ownership::Foreign), _) => ignore("the instance is no longer tagged as managed"),
        (Some(Ownership::OursIfItHasOurNode), _) if seen.node()?.is_some() => Ok(()),
        (Some(Ownership::OursIfItHasOurNode), _) => {
            ignore("nothing shows that the instance belongs to this cluster")
        }
        // The one exception: there is no time to wait for EC2, and the Node is in our cluster.
        (None, _) if cause.kind.is_interruption() && seen.node()?.is_some() => Ok(()),
        (None, Some(error)) => Err(error.clone().into()),
        (None, None) if now < cause.at + NEW_INSTANCE_LAG => not_yet("EC2 does not list the instance"),
        (None, None) => ignore("the instance no longer exists"),
    }
}

/// Drops a notice that belongs to an attempt that has ended, or that the policy ignores.
fn check_current(planner: &Planner<'_>, notice: &Notice, cause: &Cause) -> Result<(), Stop> {
    let (seen, status, now) = (planner.seen, planner.status(), planner.now);
    if let Some(hook) = &cause.hook {
        let is_of_another_group =
            seen.instance().and_then(Instance::group).is_some_and(|group| group != hook.group);
        return if is_of_another_group { ignore("the hook's group is not the instance's") } else { Ok(()) };
    }
    let instance = match &seen.account().instance {
        Ok(Some(instance)) => instance,
        // Unless EC2 confirms it, a notice is trusted only while its two minutes run.
        _ if cause.kind.is_interruption() && cause.deadline.is_some_and(|at| now < at + STATE_LAG) => {
            return Ok(());
        }
        Err(error) => return Err(error.clone().into()),
        Ok(None) => return ignore("the instance no longer exists"),
    };
    if let Some(why) = cause.overtaken_by(instance, now) {
        return ignore(why);
    }
    if instance.state.is_up() {
        let mode = match &notice.kind {
            NoticeKind::StateChange { .. } => return not_yet("EC2 still shows the instance as up"),
            NoticeKind::Health { code, closed: false, .. } => seen.rules()?.health.for_code(code).0,
            NoticeKind::Rebalance if seen.pool().is_some_and(Pool::rebalances_itself) => {
                return ignore("the group replaces the instance by itself");
            }
            NoticeKind::Rebalance => seen.rules()?.rebalance.mode,
            _ => Mode::Act,
        };
        return if mode == Mode::Ignore { ignore("the policy ignores this kind of notice") } else { Ok(()) };
    }
    if cause.kind.is_voluntary() {
        return ignore("the instance is already down");
    }
    let has_left = status.is_finished() && status.outcome().is_some_and(|outcome| !outcome.stays());
    let is_settled =
        |node: Option<&Node>| node.is_none_or(|node| has_left && NodeChange::Retiring.is_ours_on(node));
    if !status.is_active() && seen.node().is_ok_and(is_settled) {
        return ignore("the instance is down, and nothing of it is left to drain");
    }
    Ok(())
}

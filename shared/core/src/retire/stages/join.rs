//! Holds a launch hook until the node can take pods.

use super::{
    agents::{self, ready_since},
    restore,
};
use crate::{
    CauseKind,
    aws::{HookResult, notice::Destination},
    fleet::repair::{self, MAX_FAILED_JOINS},
    kubernetes::{Node, node_changes::NodeChange},
    pool::PoolId,
    record::{
        Cause, Drain, Outcome,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        calls::{Call, Store},
        cursor::Wait,
        hooks,
        planner::{Flow, Planner, caught},
        requests::ListRecords,
    },
    seconds,
};

pub(super) fn await_join(planner: &mut Planner<'_>) -> Flow {
    let now = planner.now;
    let was_answered = |cause: &Cause| {
        planner
            .writes()
            .any(|(call, _)| matches!(call, Call::CompleteHook { hook, .. } if hook.name == cause.key))
    };
    let is_at_hand = |cause: &&Cause| {
        cause.kind == CauseKind::LaunchHook && (cause.open_hook().is_some() || was_answered(cause))
    };
    let Some(Cause { key: name, hook: Some(hook), deadline, .. }) =
        planner.status().causes.iter().find(is_at_hand).cloned()
    else {
        return end_launch(planner);
    };
    if hook.destination == Destination::WarmPool {
        hooks::release_hooks(planner, CauseKind::LaunchHook, "the instance is launching into the warm pool")?;
        return end_launch(planner);
    }
    if planner.status().is_involuntary() {
        // It has come back, from the warm pool or with a new root volume, before we saw it go.
        planner.record.status.withdraw(
            |cause| cause.kind.is_involuntary(),
            Outcome::Survived,
            "the instance is returning",
            now,
        );
        // The pods that were stopped by force are still to be named.
        let harmful = planner
            .record
            .status
            .drain
            .take()
            .filter(|drain| drain.forced > 0 || !drain.disrupted_pods.is_empty());
        planner.record.status.drain =
            harmful.map(|Drain { forced, deleted_pods, disrupted_pods, .. }| Drain {
                forced,
                deleted_pods,
                disrupted_pods,
                ..Drain::begin(now)
            });
    }
    if planner.node_at_start()?.is_some_and(|node| NodeChange::Retiring.is_ours_on(node)) {
        planner.store(Store::BestEffort)?;
        restore::restore_node(planner)?;
    }
    let deadline = deadline.unwrap_or(now);
    // A node that someone has cordoned is no failed launch.
    let is_usable = |node: &Node| {
        Node { unschedulable: node.unschedulable && now < deadline, ..node.clone() }.is_initialized_like(None)
    };
    if let Some(node) = planner.seen.node()?.filter(|node| is_usable(node)) {
        // With no old node to compare it to, a DaemonSet that is broken everywhere must not stop all launches.
        let limit = deadline.min(ready_since(node) + planner.seen.limits().replace.join_timeout.0 / 3);
        if now < limit
            && let Ok(Some(why)) = caught(agents::unready_agent(planner, node, None))?
        {
            let blocker = Blocker::new(Reason::NodeJoining).about(why).then(Step::AnswerHook, limit);
            return planner.block(blocker, seconds(5)).end();
        }
        return hooks::release_hooks(planner, CauseKind::LaunchHook, "the node is Ready");
    }
    if now < deadline {
        return planner
            .block(Blocker::new(Reason::NodeJoining).then(Step::AnswerHook, deadline), seconds(10))
            .end();
    }
    // Abandoning launches another, and where none joins that would go on for ever.
    let others = planner.ask(ListRecords)?.iter().filter(|record| record.instance != *planner.id());
    let (result, why) = match repair::failed_joins(others, &PoolId::of_group(&hook.group), None) {
        ..MAX_FAILED_JOINS => (HookResult::Abandon, "the node did not become Ready in time"),
        _ => (HookResult::Continue, "the node did not become Ready, and neither did those before it"),
    };
    planner.record.status.join_failed = true;
    hooks::answer_hook(planner, &name, &hook, result, why)?;
    Wait::Again.end()
}

fn end_launch(planner: &mut Planner<'_>) -> Flow {
    let hook = planner.status().cause_of(CauseKind::LaunchHook).and_then(|cause| cause.hook.as_ref());
    if hook.is_some_and(|hook| hook.destination == Destination::WarmPool) {
        planner.conclude(Outcome::Survived, "the instance went into the warm pool")
    } else if planner.status().join_failed {
        planner.conclude(Outcome::NeverJoined, "the node did not become Ready in time")
    } else if planner.seen.node()?.is_some_and(Node::is_ready) {
        planner.conclude(Outcome::Joined, "the node is Ready")
    } else {
        planner.conclude(Outcome::Cancelled, "the lifecycle hook ended before the node was Ready")
    }
}

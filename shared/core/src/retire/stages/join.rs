//! Holds a launch hook until the node can take pods.

use super::agents::ready_since;
use crate::{
    account::HookResult,
    blocker::{Blocker, Reason, Step},
    node_changes::NodeChange,
    notice::Destination,
    objects::Node,
    pool::PoolId,
    record::{Cause, CauseKind, Drain, Outcome, Record},
    repair::{self, MAX_FAILED_JOINS},
    retire::{Call, Flow, Need, Planner, Store, Wait, caught},
    seconds,
};

impl Planner<'_> {
    pub(in crate::retire) fn await_join(&mut self) -> Flow {
        let now = self.now;
        let was_answered = |cause: &Cause| {
            self.writes()
                .any(|(call, _)| matches!(call, Call::CompleteHook { hook, .. } if hook.name == cause.key))
        };
        let is_at_hand = |cause: &&Cause| {
            cause.kind == CauseKind::LaunchHook && (cause.open_hook().is_some() || was_answered(cause))
        };
        let Some(Cause { key: name, hook: Some(hook), deadline, .. }) =
            self.status().causes.iter().find(is_at_hand).cloned()
        else {
            return self.end_launch();
        };
        if hook.destination == Destination::WarmPool {
            self.release_hooks(CauseKind::LaunchHook, "the instance is only being warmed")?;
            return self.end_launch();
        }
        if self.status().is_involuntary() {
            // It has come back, from the warm pool or with a new root volume, before we saw it go.
            self.record.status.withdraw(
                |cause| cause.kind.is_involuntary(),
                Outcome::Survived,
                "the instance is returning",
                now,
            );
            // The pods that were stopped by force are still to be named.
            let harmful = self
                .record
                .status
                .drain
                .take()
                .filter(|drain| drain.forced > 0 || !drain.disrupted_pods.is_empty());
            self.record.status.drain =
                harmful.map(|Drain { forced, deleted_pods, disrupted_pods, .. }| Drain {
                    forced,
                    deleted_pods,
                    disrupted_pods,
                    ..Drain::begin(now)
                });
        }
        if self.node_at_start()?.is_some_and(|node| NodeChange::Retiring.is_ours_on(node)) {
            self.store(Store::BestEffort)?;
            self.restore_node()?;
        }
        let deadline = deadline.unwrap_or(now);
        // A node that someone has cordoned is no failed launch.
        let is_usable = |node: &Node| {
            Node { unschedulable: node.unschedulable && now < deadline, ..node.clone() }
                .is_initialized_like(None)
        };
        if let Some(node) = self.seen.node()?.filter(|node| is_usable(node)) {
            // With no old node to compare it to, a DaemonSet that is broken everywhere must not stop all launches.
            let limit = deadline.min(ready_since(node) + self.seen.limits().replace.join_timeout.0 / 3);
            if now < limit
                && let Ok(Some(why)) = caught(self.unready_agent(node, None))?
            {
                let blocker = Blocker::new(Reason::NodeJoining).about(why).then(Step::AnswerHook, limit);
                return self.block(blocker, seconds(5)).end();
            }
            return self.release_hooks(CauseKind::LaunchHook, "the node is Ready");
        }
        if now < deadline {
            return self
                .block(Blocker::new(Reason::NodeJoining).then(Step::AnswerHook, deadline), seconds(10))
                .end();
        }
        // Abandoning launches another, and where none joins that would go on for ever.
        let others =
            self.read::<Vec<Record>>(Need::Records)?.iter().filter(|record| record.instance != *self.id());
        let (result, why) = match repair::failed_joins(others, &PoolId::of_group(&hook.group), None) {
            ..MAX_FAILED_JOINS => (HookResult::Abandon, "the node did not become Ready in time"),
            _ => (HookResult::Continue, "the node did not become Ready, and neither did those before it"),
        };
        self.record.status.join_failed = true;
        self.answer_hook(&name, &hook, result, why)?;
        Wait::Again.end()
    }

    fn end_launch(&mut self) -> Flow {
        let hook = self.status().cause_of(CauseKind::LaunchHook).and_then(|cause| cause.hook.as_ref());
        if hook.is_some_and(|hook| hook.destination == Destination::WarmPool) {
            self.conclude(Outcome::Survived, "the instance went into the warm pool")
        } else if self.status().join_failed {
            self.conclude(Outcome::NeverJoined, "the node did not become Ready in time")
        } else if self.seen.node()?.is_some_and(Node::is_ready) {
            self.conclude(Outcome::Joined, "the node is Ready")
        } else {
            self.conclude(Outcome::Cancelled, "the launch hook ended before the node was Ready")
        }
    }
}

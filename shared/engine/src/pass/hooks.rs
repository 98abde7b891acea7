//! Heartbeats and answers. These work from a copy too, so an unreadable cluster costs no hook.

use jiff::Timestamp;
use offramp_core::{
    account::{HookResult, Lifecycle},
    blocker::{Blocker, Reason, Step},
    notice::{Destination, Transition},
    objects::Node,
    record::{CauseKind, Drain, EntryKind, Hook, HookTerms, Outcome, Phase},
    repair::{self, MAX_FAILED_JOINS},
    seconds,
    text::{count, some_of},
};

use super::{Pass, Wait};
use crate::{Api, HookCall, HookState, Result};

impl Pass<'_> {
    pub fn hook_call(&self, name: &str, hook: &Hook) -> HookCall {
        HookCall {
            instance: self.id().clone(),
            group: hook.group.clone(),
            name: name.to_owned(),
            token: hook.token.clone(),
        }
    }

    fn open_hooks(&self, which: impl Fn(CauseKind, Option<Timestamp>) -> bool) -> Vec<(String, Hook)> {
        let open = self.status().open_hooks().filter(|(cause, _)| which(cause.kind, cause.deadline));
        open.map(|(cause, hook)| (cause.key.clone(), hook.clone())).collect()
    }

    fn change_hook(&mut self, name: &str, change: impl Fn(&mut Hook)) {
        let named = self.status_mut().causes.iter_mut().filter(|cause| cause.key == name);
        named.filter_map(|cause| cause.hook.as_mut()).for_each(change);
    }

    pub(super) async fn keep_hooks_alive(&mut self) {
        for (name, hook) in self.open_hooks(|_, _| true) {
            if hook.terms.is_none()
                && let Some(group) = self.group()
                && let Ok(hooks) = self.limited(Api::Cloud, self.engine.reads.hooks(&hook.group)).await
            {
                let terms = HookTerms::of(&name, &hooks, group, &self.engine.scope);
                self.change_hook(&name, |hook| hook.terms = terms);
            }
            let now = self.now();
            if now < hook.heartbeat_due_at() && !self.is_back_from(&name) {
                continue;
            }
            match self.limited(Api::Cloud, self.engine.cloud.heartbeat(&self.hook_call(&name, &hook))).await {
                Ok(HookState::Waiting) => self.change_hook(&name, |hook| hook.heartbeat_at = Some(now)),
                Ok(HookState::Over) => self.settle(&name, hook.result.map(|result| (result, "")), now),
                Err(fault) if fault.kind == crate::ApiErrorKind::Refused && self.has_expired(&name, now) => {
                    self.note(EntryKind::Warning, format!("hook {name} has timed out, because {fault}"));
                    self.settle(&name, None, now);
                }
                Err(fault) => tracing::warn!(%fault, hook = name, "a heartbeat failed"),
            }
        }
        let (rules, in_teardown) = (self.certain_rules(), self.is_torn_down());
        self.status_mut().update_hook_deadlines(rules.as_ref(), in_teardown);
    }

    /// The group shows that this terminate hook has ended without this record, which a heartbeat can confirm.
    fn is_back_from(&self, name: &str) -> bool {
        let is_back = |state: &Lifecycle| state.in_service() || state.waits_for() == [Transition::Launch];
        self.lifecycle().is_some_and(is_back)
            && self
                .status()
                .open_hooks()
                .any(|(cause, _)| cause.key == name && cause.kind == CauseKind::TerminateHook)
    }

    fn has_expired(&self, name: &str, now: Timestamp) -> bool {
        self.status().open_hooks().any(|(cause, hook)| cause.key == name && now > hook.expires_by(cause.at))
    }

    /// When the next heartbeat or answer is due. One that has just failed is tried again in a moment.
    pub(super) fn next_hook_duty(&self) -> Timestamp {
        let duties = self
            .status()
            .open_hooks()
            .flat_map(|(cause, hook)| [cause.deadline, Some(hook.heartbeat_due_at())]);
        let now = self.now();
        duties
            .flatten()
            .map(|at| if at > now { at } else { now + seconds(if at + seconds(60) > now { 4 } else { 15 }) })
            .min()
            .unwrap_or(Timestamp::MAX)
    }

    /// What ends the present wait if nothing else does.
    pub(super) fn next_limit(&self) -> Option<(Step, Timestamp)> {
        let limit = |cause: &offramp_core::record::Cause| match cause.kind {
            CauseKind::Spot | CauseKind::CapacityReservation => Some((Step::InstanceGoes, cause.deadline?)),
            _ => cause.open_hook().and(cause.deadline).map(|at| (Step::AnswerHook, at)),
        };
        self.status().causes.iter().filter_map(limit).min_by_key(|(_, at)| *at)
    }

    fn settle(&mut self, name: &str, answer: Option<(HookResult, &str)>, now: Timestamp) {
        self.change_hook(name, |hook| hook.settled_at = Some(now));
        let word = |result| if result == HookResult::Continue { "CONTINUE" } else { "ABANDON" };
        let (kind, message) = match answer {
            Some((result, "")) => {
                (EntryKind::HookAnswered, format!("answered {} to hook {name}", word(result)))
            }
            Some((result, why)) => {
                (EntryKind::HookAnswered, format!("answered {} to hook {name}: {why}", word(result)))
            }
            None => (EntryKind::CauseEnded, format!("hook {name} is no longer waiting")),
        };
        self.status_mut().note(kind, message, now);
    }

    async fn answer(&mut self, name: &str, hook: &Hook, result: HookResult, why: &str) -> Result<()> {
        self.change_hook(name, |hook| hook.result = Some(result));
        self.save().await?;
        let call = self.hook_call(name, hook);
        let state = self.limited(Api::Cloud, self.engine.cloud.complete(&call, result)).await?;
        let was_taken = state == HookState::Waiting || hook.result.is_some();
        self.settle(name, was_taken.then_some((result, why)), self.now());
        Ok(())
    }

    /// Lets the instance go on. The caller has just seen that nothing on it is left to wait for.
    pub(super) async fn release_hooks(&mut self, kind: CauseKind, why: &str) -> Result<()> {
        for (name, hook) in self.open_hooks(|of_kind, _| of_kind == kind) {
            self.answer(&name, &hook, HookResult::Continue, why).await?;
        }
        Ok(())
    }

    /// Gives each hook whose time is up its final answer. Returns whether any got one; the only error is a
    /// conflict.
    pub(super) async fn answer_overdue_hooks(&mut self) -> Result<bool> {
        let (now, is_down) = (self.now(), self.is_confirmed_down());
        let is_overdue = |deadline: Option<Timestamp>| is_down || deadline.is_some_and(|at| now >= at);
        let mut answers = Vec::new();
        // A launch gate that could read the cluster has answered by now.
        for (name, hook) in
            self.open_hooks(|kind, deadline| kind == CauseKind::LaunchHook && is_overdue(deadline))
        {
            let result = hook.result.unwrap_or(HookResult::Continue);
            answers.push((name, hook, result, "it could not be seen whether the node joined".to_owned()));
        }
        for (name, hook) in
            self.open_hooks(|kind, deadline| kind == CauseKind::TerminateHook && is_overdue(deadline))
        {
            let drain = self.status().drain.as_ref();
            let is_drained = drain.is_some_and(|drain| drain.drained_at.is_some()) && self.node.is_ok();
            let (result, why) = if is_down || is_drained {
                (
                    HookResult::Continue,
                    if is_down { "the instance is down" } else { "its deadline has come" }.to_owned(),
                )
            } else {
                let pods: Vec<_> =
                    self.status().blockers.iter().filter_map(|blocker| blocker.pod.as_ref()).collect();
                let left = drain.map_or(0, |drain| drain.remaining as usize);
                let state = match pods.is_empty() {
                    true => "the node could not be seen to be drained".to_owned(),
                    false => format!("{} left: {}", count(left, "pod"), some_of(pods)),
                };
                (
                    hook.answer_when_undrained(self.is_torn_down() || self.in_teardown()),
                    format!("at its deadline, {state}"),
                )
            };
            if !is_drained {
                let drain = self.status_mut().drain.get_or_insert(Drain::begin(now));
                drain.cut_short = true;
                drain.lose(drain.remaining_pods.clone());
            }
            answers.push((name, hook, result, why));
        }
        let mut answered = false;
        for (name, hook, result, why) in answers {
            match self.answer(&name, &hook, result, &why).await {
                Ok(()) => answered = true,
                Err(fault) if fault.kind == crate::ApiErrorKind::Conflict => return Err(fault),
                Err(fault) => tracing::warn!(%fault, hook = name, "could not answer a hook"),
            }
        }
        Ok(answered)
    }

    /// Holds a launch hook until the node is Ready.
    pub(super) async fn gate_launch(&mut self) -> Result<Wait> {
        let now = self.now();
        let Some((cause, hook)) =
            self.status().open_hooks().find(|(cause, _)| cause.kind == CauseKind::LaunchHook)
        else {
            return self.end_launch();
        };
        let (name, hook, deadline) = (cause.key.clone(), hook.clone(), cause.deadline.unwrap_or(now));
        if hook.destination == Destination::WarmPool {
            self.release_hooks(CauseKind::LaunchHook, "the instance is only being warmed").await?;
            return self.end_launch();
        }
        self.status_mut().phase = Phase::Joining;
        if self.status().is_involuntary() {
            // It has come back, from the warm pool or with a new root volume, before we saw it go.
            self.status_mut().withdraw(
                |cause| cause.kind.is_involuntary(),
                Outcome::Survived,
                "the instance is returning",
                now,
            );
            // The pods that were stopped by force are still to be named.
            let forced = self
                .status_mut()
                .drain
                .take()
                .filter(|drain| drain.forced > 0 || !drain.disrupted_pods.is_empty());
            self.status_mut().drain = forced.map(|Drain { forced, deleted_pods, disrupted_pods, .. }| {
                Drain { forced, deleted_pods, disrupted_pods, ..Drain::begin(now) }
            });
        }
        self.unmark_returning_node().await?;
        // A node that someone has cordoned is no failed launch.
        let is_usable = |node: &Node| {
            Node { unschedulable: node.unschedulable && now < deadline, ..node.clone() }
                .is_initialized_like(None)
        };
        if self.node()?.is_some_and(is_usable) {
            self.release_hooks(CauseKind::LaunchHook, "the node is Ready").await?;
        } else if now < deadline {
            return Ok(self.wait_for_in(
                Blocker::new(Reason::NodeJoining).then(Step::AnswerHook, deadline),
                seconds(10),
            ));
        } else {
            // Abandoning launches another, and where none joins that would go on for ever.
            let records = self.engine.retirements().await?;
            let others = records.iter().filter(|record| record.instance != *self.id());
            let (result, why) = match repair::failed_joins(others, &hook.group, None) {
                ..MAX_FAILED_JOINS => (HookResult::Abandon, "the node did not become Ready in time"),
                _ => (HookResult::Continue, "the node did not become Ready, and neither did those before it"),
            };
            self.status_mut().join_failed = true;
            self.answer(&name, &hook, result, why).await?;
        }
        Ok(Wait::Again)
    }

    fn end_launch(&mut self) -> Result<Wait> {
        let hook = self.status().cause_of(CauseKind::LaunchHook).and_then(|cause| cause.hook.as_ref());
        if hook.is_some_and(|hook| hook.destination == Destination::WarmPool) {
            self.conclude(Outcome::Survived, "the instance went into the warm pool")
        } else if self.status().join_failed {
            self.conclude(Outcome::NeverJoined, "the node did not become Ready in time")
        } else if self.node()?.is_some_and(Node::is_ready) {
            self.conclude(Outcome::Joined, "the node is Ready")
        } else {
            self.conclude(Outcome::Cancelled, "the launch hook ended before the node was Ready")
        }
    }
}

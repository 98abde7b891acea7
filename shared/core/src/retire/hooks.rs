//! Heartbeats and answers. These work from a copy too, so an unreadable cluster costs no hook.

use jiff::Timestamp;

use super::{Action, Call, Flow, Need, Planner, Sent, Wait, caught};
use crate::{
    account::{HookCall, HookResult, HookState, Lifecycle, LifecycleHook},
    blocker::Step,
    error::{ApiError, ApiErrorKind},
    fleet::lost_hooks,
    notice::Transition,
    record::{Cause, CauseKind, EntryKind, Hook, HookTerms},
    seconds,
    text::{count, some_of},
};

impl Planner<'_> {
    pub(super) fn hook_call(&self, name: &str, hook: &Hook) -> HookCall {
        HookCall {
            instance: self.id().clone(),
            group: hook.group.clone(),
            name: name.to_owned(),
            token: hook.token.clone(),
        }
    }

    fn open_hooks(&self, which: impl Fn(&Cause) -> bool) -> Vec<(String, Hook)> {
        let open = self.status().open_hooks().filter(|(cause, _)| which(cause));
        open.map(|(cause, hook)| (cause.key.clone(), hook.clone())).collect()
    }

    pub(super) fn send_heartbeats(&mut self) -> Flow {
        let seen = self.seen;
        for (name, mut hook) in self.open_hooks(|_| true) {
            if hook.terms.is_none()
                && let Some(group) = seen.group()
                && let Ok(hooks) = caught(self.read::<Vec<LifecycleHook>>(Need::Hooks(hook.group.clone())))?
            {
                hook.terms = HookTerms::of(&name, hooks, group, &seen.scope);
                self.record.status.change_hook(&name, |stored| stored.terms = hook.terms);
            }
            if self.now >= hook.heartbeat_due_at() || self.is_back_from(&name) {
                let heartbeat = Action::Heartbeat { hook: self.hook_call(&name, &hook), at: self.now };
                let _recorded_already = caught(self.ask::<HookState>(heartbeat))?;
            }
        }
        self.record.status.update_hook_deadlines(seen.certain_rules(), seen.is_torn_down());
        Ok(())
    }

    /// Auto Scaling is terminating the instance, and nothing says how much time that leaves. Our hook begins only
    /// after the load balancers have let go, and its event may be late or lost.
    pub(super) fn look_for_hook(&mut self) -> Flow {
        let (seen, status, now) = (self.seen, self.status(), self.now);
        let has_use = seen.is_up() != Some(false)
            && status.termination.is_none()
            && !status.is_drained()
            && status.open_hooks().count() == 0;
        let member = seen.account().member.as_ref().ok().and_then(Option::as_ref);
        let Some(member) = member.filter(|it| has_use && it.lifecycle.is_terminating()) else {
            return Ok(());
        };
        let Ok(hooks) = caught(self.read::<Vec<LifecycleHook>>(Need::Hooks(member.group.clone())))? else {
            self.cursor.scratch.expects_hook = true;
            return Ok(());
        };
        let is_ours =
            |it: &LifecycleHook| it.transition == Transition::Terminate && seen.scope.owns_hook(&it.name);
        self.cursor.scratch.expects_hook = member.lifecycle.is_before_hooks() && hooks.iter().any(is_ours);
        for notice in lost_hooks(&seen.scope, member, hooks, std::slice::from_ref(&self.record), now) {
            let mut cause = notice.cause();
            let Some(hook) = &mut cause.hook else { continue };
            let heartbeat = Action::Heartbeat { hook: self.hook_call(&cause.key, hook), at: now };
            match caught(self.ask(heartbeat))? {
                Ok(HookState::Over) => {}
                Ok(HookState::Waiting) if seen.storage.is_ok() => {
                    hook.heartbeat_at = Some(now);
                    self.record.status.add_cause(cause, now);
                    return Wait::Again.end();
                }
                _ => self.cursor.scratch.expects_hook = true,
            }
        }
        Ok(())
    }

    /// The group shows that this terminate hook has ended without this record, which a heartbeat can confirm.
    fn is_back_from(&self, name: &str) -> bool {
        let is_it = |(cause, _): (&Cause, _)| cause.key == name && cause.kind == CauseKind::TerminateHook;
        self.seen.lifecycle().is_some_and(Lifecycle::is_staying) && self.status().open_hooks().any(is_it)
    }

    pub(super) fn record_heartbeat(
        &mut self,
        name: &str,
        at: Timestamp,
        answer: Result<HookState, ApiError>,
    ) {
        let Some((cause, hook)) = self.status().open_hooks().find(|(cause, _)| cause.key == name) else {
            return;
        };
        match answer {
            Ok(HookState::Waiting) => {
                self.record.status.change_hook(name, |hook| hook.heartbeat_at = Some(at))
            }
            Ok(HookState::Over) => self.close_hook(name, hook.result.map(|result| (result, "")), at),
            Err(error) if error.kind == ApiErrorKind::Refused && at > hook.expires_by(cause.at) => {
                self.note(EntryKind::Warning, format!("hook {name} has timed out, because {error}"));
                self.close_hook(name, None, at);
            }
            Err(_) => {}
        }
    }

    /// When the next heartbeat or answer is due. One that has just failed is tried again in a moment.
    pub(super) fn next_hook_duty(&self) -> Timestamp {
        let (now, hooks) = (self.now, self.status().open_hooks());
        let duties =
            hooks.flat_map(|(cause, hook)| [cause.deadline, Some(hook.heartbeat_due_at())]).flatten();
        let next_try =
            |at| if at > now { at } else { now + seconds(if at + seconds(60) > now { 4 } else { 15 }) };
        duties.map(next_try).min().unwrap_or(Timestamp::MAX)
    }

    /// What ends the present wait if nothing else does.
    pub(super) fn next_limit(&self) -> Option<(Step, Timestamp)> {
        let limit = |cause: &Cause| match cause.deadline? {
            at if cause.kind.is_interruption() => Some((Step::InstanceGoes, at)),
            at => cause.open_hook().map(|_| (Step::AnswerHook, at)),
        };
        self.status().causes.iter().filter_map(limit).min_by_key(|(_, at)| *at)
    }

    pub(super) fn close_hook(&mut self, name: &str, answer: Option<(HookResult, &str)>, at: Timestamp) {
        self.record.status.change_hook(name, |hook| hook.settled_at = Some(at));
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
        self.record.status.note(kind, message, at);
    }

    pub(super) fn answer_hook(&mut self, name: &str, hook: &Hook, result: HookResult, why: &str) -> Flow {
        let call = Call::CompleteHook {
            hook: self.hook_call(name, hook),
            result,
            why: why.to_owned(),
            is_repeat: hook.result.is_some(),
        };
        self.write_once(call, |status| status.change_hook(name, |hook| hook.result = Some(result)))?.check()
    }

    /// Lets the instance go on. The caller has just seen that nothing on it is left to wait for.
    pub(super) fn release_hooks(&mut self, kind: CauseKind, why: &str) -> Flow {
        let hooks = self.open_hooks(|cause| cause.kind == kind);
        hooks.iter().try_for_each(|(name, hook)| self.answer_hook(name, hook, HookResult::Continue, why))
    }

    /// Gives each hook whose time is up its final answer. Returns whether any got one; the only error is a conflict.
    pub(super) fn answer_overdue_hooks(&mut self) -> Flow<bool> {
        let (now, is_down) = (self.now, self.seen.is_confirmed_down());
        for kind in [CauseKind::LaunchHook, CauseKind::TerminateHook] {
            let is_overdue =
                |cause: &Cause| cause.kind == kind && (is_down || cause.deadline.is_some_and(|at| now >= at));
            for (name, hook) in self.open_hooks(is_overdue) {
                let (result, why) = match kind {
                    // If the cluster could be read, the Join stage has answered by now.
                    CauseKind::LaunchHook => (
                        hook.result.unwrap_or(HookResult::Continue),
                        "it could not be seen whether the node joined".to_owned(),
                    ),
                    _ => self.final_answer(&hook),
                };
                match caught(self.answer_hook(&name, &hook, result, &why))? {
                    Err(error) if error.kind == ApiErrorKind::Conflict => return Err(error.into()),
                    _ => {}
                }
            }
        }
        Ok(self.writes().any(|(_, sent)| matches!(sent, Sent::Applied | Sent::TooLate)))
    }

    /// For a terminate hook at its deadline. Pods that are still there are entered as lost.
    fn final_answer(&mut self, hook: &Hook) -> (HookResult, String) {
        let (seen, status) = (self.seen, &mut self.record.status);
        let is_drained = status.is_drained() && seen.node().is_ok();
        let left = status.drain.as_ref().map_or(0, |drain| drain.remaining as usize);
        if !is_drained {
            let drain = status.ensure_drain(self.now);
            drain.cut_short = true;
            drain.lose(drain.remaining_pods.clone());
        }
        let state = match some_of(status.blockers.iter().filter_map(|blocker| blocker.pod.as_ref())) {
            _ if seen.is_confirmed_down() => {
                return (HookResult::Continue, "the instance is down".to_owned());
            }
            _ if is_drained => return (HookResult::Continue, "its deadline has come".to_owned()),
            pods if pods.is_empty() => "the node could not be seen to be drained".to_owned(),
            pods => format!("{} left: {pods}", count(left, "pod")),
        };
        (
            hook.answer_when_undrained(seen.is_torn_down() || seen.in_teardown(self.now)),
            format!("at its deadline, {state}"),
        )
    }
}

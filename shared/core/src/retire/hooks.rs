//! Heartbeats and answers for hooks. These work from a wake-up's copy too, so they go on if the cluster is unreadable.

use jiff::Timestamp;

use super::{
    calls::{Call, Sent},
    cursor::Wait,
    observation::Observation,
    planner::{Flow, Planner, caught},
    requests::{DescribeHooks, SendHeartbeat},
};
use crate::{
    CauseKind,
    aws::{HookCall, HookResult, HookState, Lifecycle, LifecycleHook, Transition},
    error::{ApiError, ApiErrorKind},
    fleet::lost_hooks,
    record::{Cause, EntryKind, Hook, HookTerms, Status},
    seconds,
    text::{count, some_of},
};

pub(super) fn hook_call(planner: &Planner<'_>, name: &str, hook: &Hook) -> HookCall {
    HookCall {
        instance: planner.id().clone(),
        group: hook.group.clone(),
        name: name.to_owned(),
        token: hook.token.clone(),
    }
}

/// Sends a heartbeat, at most once for each hook in a step.
pub(super) fn heartbeat(planner: &Planner<'_>, hook: HookCall) -> Flow<HookState> {
    planner
        .ask_unless(None, SendHeartbeat { hook, at: planner.now }, |one, other| one.hook == other.hook)
        .copied()
}

fn open_hooks(status: &Status, which: impl Fn(&Cause) -> bool) -> Vec<(String, Hook)> {
    let open = status.open_hooks().filter(|(cause, _)| which(cause));
    open.map(|(cause, hook)| (cause.key.clone(), hook.clone())).collect()
}

pub(super) fn send_heartbeats(planner: &mut Planner<'_>) -> Flow {
    let seen = planner.seen;
    for (name, mut hook) in open_hooks(planner.status(), |_| true) {
        if hook.terms.is_none()
            && let Some(group) = seen.group()
            && let Ok(hooks) = caught(planner.ask(DescribeHooks { group: hook.group.clone() }))?
        {
            hook.terms = HookTerms::of(&name, hooks, group, &seen.scope);
            planner.record.status.change_hook(&name, |stored| stored.terms = hook.terms);
        }
        if planner.now >= hook.heartbeat_due_at() || is_back_from(planner.seen, planner.status(), &name) {
            let _recorded_already = caught(heartbeat(planner, hook_call(planner, &name, &hook)))?;
        }
    }
    planner.record.status.update_hook_deadlines(seen.certain_rules(), seen.is_torn_down());
    Ok(())
}

/// Looks for our hook on an instance that Auto Scaling is terminating with no known deadline. The hook begins only
/// after the load balancers have deregistered the instance, and its event may be late or lost.
pub(super) fn look_for_hook(planner: &mut Planner<'_>) -> Flow {
    let (seen, status, now) = (planner.seen, planner.status(), planner.now);
    let has_use = seen.is_up() != Some(false)
        && status.termination.is_none()
        && !status.is_drained()
        && status.open_hooks().count() == 0;
    let member = seen.account().member.as_ref().ok().and_then(Option::as_ref);
    let Some(member) = member.filter(|it| has_use && it.lifecycle.is_terminating()) else {
        return Ok(());
    };
    let Ok(hooks) = caught(planner.ask(DescribeHooks { group: member.group.clone() }))? else {
        planner.cursor.expects_hook = true;
        return Ok(());
    };
    let is_ours =
        |it: &LifecycleHook| it.transition == Transition::Terminate && seen.scope.owns_hook(&it.name);
    planner.cursor.expects_hook = member.lifecycle.is_before_hooks() && hooks.iter().any(is_ours);
    for notice in lost_hooks(&seen.scope, member, hooks, std::slice::from_ref(&planner.record), now) {
        let mut cause = notice.cause();
        let Some(hook) = &mut cause.hook else { continue };
        match caught(heartbeat(planner, hook_call(planner, &cause.key, hook)))? {
            Ok(HookState::Over) => {}
            Ok(HookState::Waiting) if seen.storage.is_ok() => {
                hook.heartbeat_at = Some(now);
                planner.record.status.add_cause(cause, now);
                return Wait::Again.end();
            }
            _ => planner.cursor.expects_hook = true,
        }
    }
    Ok(())
}

/// Whether the group shows that this open terminate hook has ended, which a heartbeat can confirm.
fn is_back_from(seen: &Observation, status: &Status, name: &str) -> bool {
    let is_it = |(cause, _): (&Cause, _)| cause.key == name && cause.kind == CauseKind::TerminateHook;
    seen.lifecycle().is_some_and(Lifecycle::is_staying) && status.open_hooks().any(is_it)
}

pub(super) fn record_heartbeat(
    planner: &mut Planner<'_>,
    name: &str,
    at: Timestamp,
    answer: Result<HookState, ApiError>,
) {
    let Some((cause, hook)) = planner.status().open_hooks().find(|(cause, _)| cause.key == name) else {
        return;
    };
    match answer {
        Ok(HookState::Waiting) => {
            planner.record.status.change_hook(name, |hook| hook.heartbeat_at = Some(at))
        }
        Ok(HookState::Over) => close_hook(planner, name, hook.result.map(|result| (result, "")), at),
        Err(error) if error.kind == ApiErrorKind::Refused && at > hook.expires_by(cause.at) => {
            planner.note(EntryKind::Warning, format!("lifecycle hook {name} has timed out, because {error}"));
            close_hook(planner, name, None, at);
        }
        Err(_) => {}
    }
}

/// Returns when the next heartbeat or answer is due. One that has just failed is tried again in a moment.
pub(super) fn next_hook_duty(status: &Status, now: Timestamp) -> Timestamp {
    let hooks = status.open_hooks();
    let duties = hooks.flat_map(|(cause, hook)| [cause.deadline, Some(hook.heartbeat_due_at())]).flatten();
    let next_try =
        |at| if at > now { at } else { now + seconds(if at + seconds(60) > now { 4 } else { 15 }) };
    duties.map(next_try).min().unwrap_or(Timestamp::MAX)
}

pub(super) fn close_hook(
    planner: &mut Planner<'_>,
    name: &str,
    answer: Option<(HookResult, &str)>,
    at: Timestamp,
) {
    planner.record.status.change_hook(name, |hook| hook.settled_at = Some(at));
    let word = |result| if result == HookResult::Continue { "CONTINUE" } else { "ABANDON" };
    let (kind, message) = match answer {
        Some((result, "")) => {
            (EntryKind::HookAnswered, format!("answered {} to lifecycle hook {name}", word(result)))
        }
        Some((result, why)) => {
            (EntryKind::HookAnswered, format!("answered {} to lifecycle hook {name}: {why}", word(result)))
        }
        None => (EntryKind::CauseEnded, format!("lifecycle hook {name} is no longer waiting")),
    };
    planner.record.status.note(kind, message, at);
}

pub(super) fn answer_hook(
    planner: &mut Planner<'_>,
    name: &str,
    hook: &Hook,
    result: HookResult,
    why: &str,
) -> Flow {
    let call = Call::CompleteHook {
        hook: hook_call(planner, name, hook),
        result,
        why: why.to_owned(),
        is_repeat: hook.result.is_some(),
    };
    planner.write_once(call, |status| status.change_hook(name, |hook| hook.result = Some(result)))?.check()
}

/// Answers CONTINUE to the open hooks of this kind. The caller has just seen that nothing is left to wait for.
pub(super) fn release_hooks(planner: &mut Planner<'_>, kind: CauseKind, why: &str) -> Flow {
    let hooks = open_hooks(planner.status(), |cause| cause.kind == kind);
    hooks.iter().try_for_each(|(name, hook)| answer_hook(planner, name, hook, HookResult::Continue, why))
}

/// Gives each hook whose time is up its final answer. Returns whether any got one; the only error is a conflict.
pub(super) fn answer_overdue_hooks(planner: &mut Planner<'_>) -> Flow<bool> {
    let (now, is_down) = (planner.now, planner.seen.is_confirmed_down());
    for kind in [CauseKind::LaunchHook, CauseKind::TerminateHook] {
        let is_overdue =
            |cause: &Cause| cause.kind == kind && (is_down || cause.deadline.is_some_and(|at| now >= at));
        for (name, hook) in open_hooks(planner.status(), is_overdue) {
            let (result, why) = match kind {
                // If the cluster could be read, the Join stage has answered by now.
                CauseKind::LaunchHook => (
                    hook.result.unwrap_or(HookResult::Continue),
                    "Offramp could not check whether the node joined".to_owned(),
                ),
                _ => final_answer(planner, &hook),
            };
            match caught(answer_hook(planner, &name, &hook, result, &why))? {
                Err(error) if error.kind == ApiErrorKind::Conflict => return Err(error.into()),
                _ => {}
            }
        }
    }
    Ok(planner.writes().any(|(_, sent)| matches!(sent, Sent::Applied | Sent::TooLate)))
}

/// Returns the answer to a terminate hook at its deadline, and why. Pods that remain are recorded as lost.
fn final_answer(planner: &mut Planner<'_>, hook: &Hook) -> (HookResult, String) {
    let (seen, status) = (planner.seen, &mut planner.record.status);
    let is_drained = status.is_drained() && seen.node().is_ok();
    let left = status.drain.as_ref().map_or(0, |drain| drain.remaining as usize);
    if !is_drained {
        let drain = status.ensure_drain(planner.now);
        drain.cut_short = true;
        drain.lose(drain.remaining_pods.clone());
    }
    let state = match some_of(status.blockers.iter().filter_map(|blocker| blocker.pod.as_ref())) {
        _ if seen.is_confirmed_down() => {
            return (HookResult::Continue, "the instance is down".to_owned());
        }
        _ if is_drained => return (HookResult::Continue, "its deadline has come".to_owned()),
        pods if pods.is_empty() => "Offramp could not confirm that the node was drained".to_owned(),
        pods => format!("the node still had {}: {pods}", count(left, "pod")),
    };
    (
        hook.answer_when_undrained(seen.is_torn_down() || seen.in_teardown(planner.now)),
        format!("at its deadline, {state}"),
    )
}

//! Deadlines, heartbeats and final answers.

use jiff::{SignedDuration, Timestamp};

use crate::{
    CauseKind, Period,
    aws::{Group, HookResult, LifecycleHook, ownership::Scope},
    minutes,
    policy::Rules,
    record::{Cause, Hook, HookTerms, Status},
    seconds,
};

/// How long a hook is held after the last progress, in teardown.
const TEARDOWN_PATIENCE: SignedDuration = minutes(5);
/// How long before a hook's timeout Offramp answers it, so that Auto Scaling does not apply the default.
const LIMIT_MARGIN: SignedDuration = seconds(30);
/// The shortest heartbeat timeout that Auto Scaling allows, assumed until the hook is described.
const SHORTEST_TIMEOUT: SignedDuration = seconds(30);
/// The least time between two heartbeats, or between a hook's start and its first.
pub(crate) const SHORTEST_BEAT: SignedDuration = seconds(8);
const LONGEST_TIMEOUT: SignedDuration = minutes(120);

/// When an involuntary cause stops waiting for pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Deadline {
    pub cause: CauseKind,
    pub noticed_at: Timestamp,
    pub at: Timestamp,
    /// Pods that are still there at the deadline die with the machine.
    pub is_fatal: bool,
}

impl Deadline {
    pub fn halfway(self) -> Timestamp {
        self.noticed_at + self.at.duration_since(self.noticed_at) / 2
    }
}

impl HookTerms {
    pub fn of(name: &str, hooks: &[LifecycleHook], group: &Group, scope: &Scope) -> Option<Self> {
        let hook = hooks.iter().find(|hook| hook.name == name)?;
        Some(Self {
            heartbeat_timeout: Period(hook.heartbeat_timeout),
            global_timeout: Period(hook.global_timeout),
            retains: group.retains_on_abandon,
            shared: hooks
                .iter()
                .any(|other| other.transition == hook.transition && !scope.owns_hook(&other.name)),
        })
    }
}

impl Hook {
    /// Returns when the next heartbeat is due: after a sixth of the timeout, which leaves room for a crash and a
    /// redelivery inside half of it.
    pub fn heartbeat_due_at(&self) -> Timestamp {
        let timeout = self.terms.map_or(SHORTEST_TIMEOUT, |terms| terms.heartbeat_timeout.0);
        self.heartbeat_at.map_or(Timestamp::MIN, |last| last + (timeout / 6).max(SHORTEST_BEAT))
    }

    /// Returns by when Auto Scaling will have ended the lifecycle action if no further heartbeat gets through.
    pub fn expires_by(&self, began_at: Timestamp) -> Timestamp {
        let timeout = self.terms.map_or(LONGEST_TIMEOUT, |terms| terms.heartbeat_timeout.0);
        self.heartbeat_at.unwrap_or(began_at) + timeout + LIMIT_MARGIN
    }

    /// Returns the answer to a terminate hook at its deadline, when pods may remain.
    pub fn answer_when_undrained(&self, in_teardown: bool) -> HookResult {
        let only_cuts_others_short = self.terms.is_some_and(|terms| terms.shared && !terms.retains);
        if in_teardown || only_cuts_others_short { HookResult::Continue } else { HookResult::Abandon }
    }
}

impl Cause {
    /// Returns when the time for a drain begins: when a hook was first seen, or else when the cause arose.
    fn noticed_at(&self) -> Timestamp {
        self.hook.as_ref().and_then(|hook| hook.seen_at).map_or(self.at, |seen_at| seen_at.max(self.at))
    }
}

impl Status {
    pub fn open_hooks(&self) -> impl Iterator<Item = (&Cause, &Hook)> {
        self.causes.iter().filter_map(|cause| Some((cause, cause.open_hook()?)))
    }

    pub(crate) fn change_hook(&mut self, name: &str, change: impl Fn(&mut Hook)) {
        self.causes
            .iter_mut()
            .filter(|cause| cause.key == name)
            .filter_map(|cause| cause.hook.as_mut())
            .for_each(change);
    }

    pub fn has_open_hook(&self, kind: CauseKind) -> bool {
        self.open_hooks().any(|(cause, _)| cause.kind == kind)
    }

    /// Works out each open hook's deadline anew, so that a changed policy or a teardown takes effect.
    /// Without `rules`, which cannot be read, the last known deadline stands.
    pub fn update_hook_deadlines(&mut self, rules: Option<&Rules>, in_teardown: bool) {
        let progress_at =
            self.drain.as_ref().and_then(|drain| Some(drain.progress_at).filter(|at| *at > drain.started_at));
        let defaults = Rules::default();
        for cause in &mut self.causes {
            let Some(hook) = cause.open_hook() else { continue };
            let by_policy = |rules: &Rules| match cause.kind {
                CauseKind::LaunchHook => cause.at + rules.replace.join_timeout.0,
                _ => cause.noticed_at() + rules.drain.hook_deadline.0,
            };
            let wanted = rules.map(by_policy).or(cause.deadline).unwrap_or_else(|| by_policy(&defaults));
            let by_limit = hook.terms.map(|terms| cause.at + terms.global_timeout.0 - LIMIT_MARGIN);
            let by_teardown = in_teardown
                .then(|| progress_at.unwrap_or_default().max(cause.noticed_at()) + TEARDOWN_PATIENCE);
            cause.deadline = [Some(wanted), by_limit, by_teardown].into_iter().flatten().min();
        }
    }

    /// Returns the next deadline among the involuntary causes. One that has passed counts only if none is ahead.
    pub fn involuntary_deadline(&self, now: Timestamp) -> Option<Deadline> {
        let deadline = |cause: &Cause| {
            Some(Deadline {
                cause: cause.kind,
                noticed_at: cause.noticed_at(),
                at: cause.deadline?,
                is_fatal: cause
                    .hook
                    .as_ref()
                    .is_none_or(|hook| hook.terms.is_some_and(|terms| !terms.retains)),
            })
        };
        self.involuntary_causes().filter_map(deadline).min_by_key(|deadline| (deadline.at < now, deadline.at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::aws::notice::Destination;

    const START: Timestamp = Timestamp::UNIX_EPOCH;

    fn held(terms: Option<HookTerms>) -> Status {
        let hook = Hook {
            group: "workers".into(),
            token: None,
            destination: Destination::Ec2,
            seen_at: None,
            terms,
            heartbeat_at: None,
            result: None,
            settled_at: None,
        };
        let cause = Cause { hook: Some(hook), ..Cause::new(CauseKind::TerminateHook, "drain", START) };
        let mut status = Status::default();
        status.causes.push(cause);
        status
    }

    fn terms(global_minutes: i64, retains: bool, shared: bool) -> Option<HookTerms> {
        Some(HookTerms {
            heartbeat_timeout: Period(seconds(30)),
            global_timeout: Period(minutes(global_minutes)),
            retains,
            shared,
        })
    }

    #[test]
    fn the_deadline_is_the_policys_unless_the_hook_or_a_teardown_ends_sooner() {
        let deadline = |terms, in_teardown| {
            let mut status = held(terms);
            status.update_hook_deadlines(Some(&Rules::default()), in_teardown);
            status.involuntary_deadline(START).unwrap().at.duration_since(START)
        };
        assert_eq!(deadline(terms(500, false, false), false), minutes(60));
        assert_eq!(deadline(terms(50, false, false), false), minutes(50) - LIMIT_MARGIN);
        assert_eq!(deadline(None, true), minutes(5));
    }

    #[test]
    fn an_unreadable_policy_does_not_shorten_a_deadline() {
        let mut status = held(None);
        status.causes[0].deadline = Some(START + minutes(180));
        status.update_hook_deadlines(None, false);
        assert_eq!(status.causes[0].deadline, Some(START + minutes(180)));
    }

    #[test]
    fn abandon_is_withheld_only_where_it_would_do_nothing_but_harm() {
        let answer = |terms| held(terms).open_hooks().next().unwrap().1.answer_when_undrained(false);
        assert_eq!(answer(terms(50, false, false)), HookResult::Abandon);
        assert_eq!(answer(terms(50, false, true)), HookResult::Continue);
        assert_eq!(answer(terms(50, true, true)), HookResult::Abandon);
        assert_eq!(answer(None), HookResult::Abandon);
    }
}

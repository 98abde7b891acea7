//! A retirement's status as the planners see it. Only the core can change one.

use jiff::{SignedDuration, Timestamp};

use super::{
    Attempt, BudgetPlace, Cause, ClosedCause, Condition, Drain, Entry, FailedImage, Failing, FailingCall,
    LaunchFallback, Outcome, Phase, Recovery, RepairStep, RetirementSpec, Surge, Termination, Token,
};
use crate::{
    CauseKind,
    kubernetes::ObjectName,
    minutes,
    pool::{PoolId, PoolKind},
    record::blocker::Blocker,
};

/// How long a failing call is retried, so that briefly broken permissions do not leave an instance behind.
const FAILING_CALL_LIMIT: SignedDuration = minutes(30);
/// How often a reconcile that changes nothing else still updates `reconciled_at`.
const RECONCILE_NOTED_EVERY: SignedDuration = SignedDuration::from_secs(30);
/// How long without a reconcile counts as overdue. It exceeds a worker's run plus the longest wait between two.
const OVERDUE_AFTER: SignedDuration = SignedDuration::from_secs(100);

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Status {
    pub(crate) state: State,
    pub(crate) causes: Vec<Cause>,
    pub(crate) blockers: Vec<Blocker>,
    pub(crate) blocked_since: Option<Timestamp>,
    pub(crate) node: Option<String>,
    pub(crate) group: Option<String>,
    pub(crate) group_kind: PoolKind,
    pub(crate) boot_id: Option<String>,

    // What this attempt has done.
    pub(crate) budget_place: Option<BudgetPlace>,
    pub(crate) surge: Option<Surge>,
    pub(crate) repair_step: Option<RepairStep>,
    pub(crate) drain: Option<Drain>,
    pub(crate) recovery: Recovery,
    pub(crate) launch_fallback: Option<LaunchFallback>,
    pub(crate) completion_wait_since: Option<Timestamp>,
    pub(crate) extra_replicas: Vec<ObjectName>,
    pub(crate) termination: Option<Termination>,
    pub(crate) terminating_at: Option<Timestamp>,
    pub(crate) failing: Vec<Failing>,
    pub(crate) join_failed: bool,
    pub(crate) nodeless_at: Option<Timestamp>,
    pub(crate) unready_since: Option<Timestamp>,

    // What outlasts an attempt.
    pub(crate) failed_image: Option<FailedImage>,
    pub(crate) closed_causes: Vec<ClosedCause>,
    pub(crate) earlier_attempts: Vec<Attempt>,
    pub(crate) observed_spec: RetirementSpec,
    pub(crate) token: Option<Token>,
    pub(crate) reconciled_at: Option<Timestamp>,

    // What people see.
    pub(super) phase: Phase,
    pub(crate) cause: Option<CauseKind>,
    pub(crate) message: String,
    pub(crate) conditions: Vec<Condition>,
    pub(crate) deadline: Option<Timestamp>,
    /// The timeline. It is private to this module, so that no decision can depend on it.
    pub(super) timeline: Vec<Entry>,
    pub(super) pods: Vec<super::PodEntry>,
    pub(super) notified: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) enum State {
    #[default]
    Queued,
    Running(Start),
    /// The outcome is decided, and what was changed is being undone.
    CleaningUp(Start, Ending),
    /// The attempt is over. `start` is absent if it ended while it was queued.
    Finished {
        start: Option<Start>,
        ending: Ending,
        at: Timestamp,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Start {
    pub at: Timestamp,
    /// The cause that it was admitted for. Absent if an involuntary cause or a hook started it without admission.
    pub admitted_for: Option<CauseKind>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Ending {
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub at: Option<Timestamp>,
}

impl State {
    pub fn start(&self) -> Option<Start> {
        match self {
            Self::Queued => None,
            Self::Running(start) | Self::CleaningUp(start, _) => Some(*start),
            Self::Finished { start, .. } => *start,
        }
    }

    pub fn ending(&self) -> Option<&Ending> {
        match self {
            Self::Queued | Self::Running(_) => None,
            Self::CleaningUp(_, ending) | Self::Finished { ending, .. } => Some(ending),
        }
    }
}

impl Status {
    pub fn started_at(&self) -> Option<Timestamp> {
        self.state.start().map(|start| start.at)
    }

    pub fn admitted_for(&self) -> Option<CauseKind> {
        self.state.start()?.admitted_for
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.state.ending().map(|ending| ending.outcome)
    }

    pub(crate) fn outcome_reason(&self) -> Option<&str> {
        self.state.ending()?.reason.as_deref()
    }

    pub fn finished_at(&self) -> Option<Timestamp> {
        if let State::Finished { at, .. } = self.state { Some(at) } else { None }
    }

    pub fn is_finished(&self) -> bool {
        self.finished_at().is_some()
    }

    /// Whether its drain has begun. The drain may be over.
    pub fn is_draining(&self) -> bool {
        self.drain.is_some()
    }

    /// Returns when a fresh read last showed that no pod was left to wait for.
    pub(crate) fn drained_at(&self) -> Option<Timestamp> {
        self.drain.as_ref()?.drained_at
    }

    pub(crate) fn is_drained(&self) -> bool {
        self.drained_at().is_some()
    }

    /// Begins the drain if it has not begun.
    pub(crate) fn ensure_drain(&mut self, now: Timestamp) -> &mut Drain {
        self.drain.get_or_insert(Drain::begin(now))
    }

    /// Whether work has begun and is not over, so that a chain of wake-ups drives it.
    pub fn is_active(&self) -> bool {
        matches!(self.state, State::Running(_) | State::CleaningUp(..))
    }

    /// Whether an admission could start it, or end its Roll or a stage of that.
    pub fn is_worth_an_admission(&self) -> bool {
        let takes_budget = |cause: &Cause| cause.kind.is_voluntary() && cause.kind != CauseKind::Empty;
        (self.state == State::Queued && self.causes.iter().any(takes_budget))
            || self.has(CauseKind::Roll)
            || self.admitted_for() == Some(CauseKind::Roll)
    }

    /// Whether it has been under way by choice since before this time, so that a command may stop it or let it go on.
    pub fn can_be_steered_since(&self, at: Timestamp) -> bool {
        (self.is_under_way() || self.is_kept())
            && !self.is_involuntary()
            && self.outcome().is_none()
            && self.started_at() < Some(at)
    }

    /// Whether its chain of wake-ups seems to have ended before its work has.
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        self.is_active() && self.reconciled_at.is_none_or(|at| now > at + OVERDUE_AFTER)
    }

    /// Whether it has never had a cause.
    pub(crate) fn is_blank(&self) -> bool {
        self.state == State::Queued
            && self.causes.is_empty()
            && self.closed_causes.is_empty()
            && self.earlier_attempts.is_empty()
    }

    pub fn causes(&self) -> &[Cause] {
        &self.causes
    }

    pub fn cause_of(&self, kind: CauseKind) -> Option<&Cause> {
        self.causes.iter().find(|cause| cause.kind == kind)
    }

    pub fn has(&self, kind: CauseKind) -> bool {
        self.cause_of(kind).is_some()
    }

    pub fn is_interrupted(&self) -> bool {
        self.causes.iter().any(|cause| cause.kind.is_interruption())
    }

    pub(crate) fn involuntary_causes(&self) -> impl Iterator<Item = &Cause> {
        self.causes.iter().filter(|cause| cause.kind.is_involuntary())
    }

    pub fn is_involuntary(&self) -> bool {
        self.involuntary_causes().next().is_some()
    }

    /// Whether each involuntary cause is a hook that has stopped waiting.
    pub(crate) fn has_only_ended_hooks(&self) -> bool {
        self.involuntary_causes().all(|cause| cause.hook.is_some() && cause.open_hook().is_none())
    }

    /// Whether a maintenance window opens within the hour, or has opened.
    pub(crate) fn is_urgent(&self, now: Timestamp) -> bool {
        self.causes.iter().any(|cause| cause.is_urgent(now))
    }

    pub fn blockers(&self) -> &[Blocker] {
        &self.blockers
    }

    pub fn node(&self) -> Option<&str> {
        self.node.as_deref()
    }

    pub fn group(&self) -> Option<&str> {
        self.group.as_deref()
    }

    pub fn pool(&self) -> Option<PoolId<'_>> {
        Some(PoolId { name: self.group.as_ref()?.into(), kind: self.group_kind })
    }

    pub fn observed_spec(&self) -> &RetirementSpec {
        &self.observed_spec
    }

    pub fn token(&self) -> Option<&Token> {
        self.token.as_ref()
    }

    pub fn reconciled_at(&self) -> Option<Timestamp> {
        self.reconciled_at
    }

    pub fn has_surge(&self) -> bool {
        self.surge.is_some()
    }

    /// Whether it removes an empty node that AWS is not taking, so that its calls can wait for those of others.
    pub fn is_unhurried(&self) -> bool {
        self.removes_empty_node() && !self.is_interrupted()
    }

    pub(crate) fn removes_empty_node(&self) -> bool {
        self.admitted_for() == Some(CauseKind::Empty)
    }

    /// Returns the cause that names its Roll, if it was admitted for one.
    pub(crate) fn admitting_roll(&self) -> Option<&Cause> {
        self.cause_of(CauseKind::Roll).filter(|cause| self.admitted_for() == Some(cause.kind))
    }

    /// Whether it was admitted to remove an unused replacement.
    pub(crate) fn returns_replacement(&self) -> bool {
        self.admitted_for() == Some(CauseKind::Surplus)
    }

    /// Whether it removes a replacement on which moved pods have failed, or have yet to settle.
    pub(crate) fn is_back_out(&self) -> bool {
        self.returns_replacement() && self.causes.iter().any(Cause::is_back_out)
    }

    /// Returns how many claims and `hostPath` directories the drain has noted.
    pub fn claim_count(&self) -> usize {
        self.drain.as_ref().map_or(0, |drain| drain.claims.len() + drain.host_paths.len())
    }

    pub(crate) fn add_extra_replicas(&mut self, deployments: impl IntoIterator<Item = ObjectName>) {
        for name in deployments {
            if !self.extra_replicas.contains(&name) {
                self.extra_replicas.push(name);
            }
        }
    }

    /// Stores this wake-up's token as the one that drives the retirement, unless a later one does.
    pub fn take_token(&mut self, token: &Token, now: Timestamp) {
        if token.may_follow(self.token.as_ref()) {
            let is_due = self.reconciled_at.is_none_or(|at| now > at + RECONCILE_NOTED_EVERY);
            if is_due || self.token.as_ref() != Some(token) {
                self.reconciled_at = Some(now);
            }
            self.token = Some(token.clone());
        }
    }

    pub fn note_reconciled(&mut self, now: Timestamp) {
        self.reconciled_at = Some(now);
    }

    /// Notes that a call has failed, and returns until when it is tried.
    pub(crate) fn fail(&mut self, call: FailingCall, now: Timestamp) -> Timestamp {
        let known = self.failing.iter().find(|failing| failing.call == call).map(|failing| failing.since);
        known.unwrap_or_else(|| self.failing.push_mut(Failing { call, since: now }).since)
            + FAILING_CALL_LIMIT
    }

    pub(crate) fn stop_failing(&mut self, call: FailingCall) {
        self.failing.retain(|failing| failing.call != call);
    }
}

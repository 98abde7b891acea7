//! What the stages are written with: asking for a read or an action, and the ways to wait.

use jiff::{SignedDuration, Timestamp};

use super::{
    Action, Call, Caller, Cursor, Fact, Lock, Need, Next, NodePatch, Observation, Plan, REQUEUE_AFTER, Sent,
    Step, Store, Target, requests::FactValue, stages::DrainProgress,
};
use crate::{
    InstanceId,
    account::Lifecycle,
    blocker::{Blocker, Reason},
    error::{Api, ApiError, ApiErrorKind},
    hook::Deadline,
    minutes,
    objects::{Event, Node, Pod},
    ownership::Ownership,
    record::{CauseKind, Drain, EntryKind, Outcome, Record, Status, Surge},
    seconds,
};

/// Why planning stops short of a result.
pub(super) enum Halt {
    Read(Box<Need>),
    Act(Box<Action>),
    /// The route ends here for this reconcile.
    Wait(Wait),
    Failed(ApiError),
}

pub(super) type Flow<T = ()> = Result<T, Halt>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    /// Something has changed: reconcile again at once.
    Again,
    Until(Timestamp),
}

impl From<ApiError> for Halt {
    fn from(error: ApiError) -> Self {
        Self::Failed(error)
    }
}

impl Wait {
    pub fn end<T>(self) -> Flow<T> {
        Err(Halt::Wait(self))
    }
}

/// Turns a failure into a value, and lets requests and waits through.
pub(super) fn caught<T>(flow: Flow<T>) -> Flow<Result<T, ApiError>> {
    match flow {
        Err(Halt::Failed(error)) => Ok(Err(error)),
        flow => flow.map(Ok),
    }
}

/// What one stage of a reconcile leaves for later ones.
#[derive(Debug, Clone, Default)]
pub(super) struct Scratch {
    pub drain: DrainProgress,
    /// A terminate hook of ours may hold the instance, or be about to, although no cause says so.
    pub expects_hook: bool,
    /// The undos that have failed in this reconcile.
    pub failing_undos: Vec<Blocker>,
}

pub(super) struct Planner<'a> {
    pub seen: &'a Observation,
    pub record: Record,
    pub now: Timestamp,
    pub cursor: Cursor,
    pub events: Vec<Event>,
    // The results of the current step.
    pub reads: &'a [(Need, Result<Fact, ApiError>)],
    pub actions: &'a [(Action, Result<Fact, ApiError>)],
    node_before: Option<&'a Node>,
}

pub(super) fn value<T: FactValue>(answer: &Result<Fact, ApiError>) -> Result<&T, ApiError> {
    let mismatch = || ApiError::cluster(ApiErrorKind::Unknown, "an answer does not fit its request");
    T::of(answer.as_ref().map_err(Clone::clone)?).ok_or_else(mismatch)
}

impl<'a> Planner<'a> {
    pub fn new(seen: &'a Observation, record: Record, now: Timestamp) -> Self {
        let (cursor, node_before) = (seen.cursor.clone(), seen.node_before.as_ref());
        Self {
            seen,
            record,
            now,
            cursor,
            events: Vec::new(),
            reads: &seen.reads,
            actions: &seen.actions,
            node_before,
        }
    }

    pub fn into_plan<T>(self, result: Flow<T>) -> Plan<T> {
        let next = match result {
            Ok(done) => Next::Done(done),
            Err(Halt::Read(need)) => Next::Read(*need),
            Err(Halt::Act(action)) => Next::Act(*action),
            Err(Halt::Failed(error)) => Next::Failed(error),
            Err(Halt::Wait(_)) => {
                Next::Failed(ApiError::cluster(ApiErrorKind::Conflict, "a wait outside the route"))
            }
        };
        Plan { record: self.record, next, events: self.events, cursor: self.cursor }
    }

    pub fn move_to(&mut self, step: Step) {
        self.cursor.step = step;
        self.forget_results();
    }

    /// From here on, each request is made anew.
    pub fn forget_results(&mut self) {
        self.cursor.moves = self.cursor.moves.wrapping_add(1);
        (self.reads, self.actions, self.node_before) = (&[], &[], None);
    }

    /// The answer if this step has it, and else a request for it.
    pub fn read<T: FactValue>(&self, need: Need) -> Flow<&'a T> {
        match self.reads.iter().find(|(asked, _)| *asked == need) {
            Some((_, answer)) => Ok(value(answer)?),
            None => Err(Halt::Read(Box::new(need))),
        }
    }

    /// A consistent list, apart from the one that a drain watches.
    pub fn pods_on(&self, node: &Node) -> Flow<&'a Vec<Pod>> {
        self.read(Need::PodsOn { node: node.name.clone(), in_a_hurry: false })
    }

    /// The result if this step has done it, and else a request to.
    pub fn ask<T: FactValue>(&self, action: Action) -> Flow<&'a T> {
        match self.actions.iter().find(|(done, _)| done.is_same(&action)) {
            Some((_, answer)) => Ok(value(answer)?),
            None => Err(Halt::Act(Box::new(action))),
        }
    }

    pub fn act(&self, action: Action) -> Flow {
        self.ask(action).copied()
    }

    pub fn store(&self, store: Store) -> Flow {
        self.act(Action::Store(store))
    }

    pub fn patch_own_node(&self, patch: NodePatch) -> Flow {
        self.act(Action::PatchNode(Target::OwnNode { limit: None }, patch))
    }

    /// Enters the intent in the record, and asks for the call, unless this step has done so already.
    pub fn write_once(&mut self, call: Call, intend: impl FnOnce(&mut Status)) -> Flow<&'a Sent> {
        let sent = self.ask(Action::WriteOnce(Box::new(call)));
        if matches!(sent, Err(Halt::Act(_))) {
            intend(&mut self.record.status);
        }
        sent
    }

    /// The calls that this step has sent or tried to, in order.
    pub fn writes(&self) -> impl DoubleEndedIterator<Item = (&'a Call, &'a Sent)> + use<'a> {
        self.actions.iter().filter_map(|(action, answer)| match action {
            Action::WriteOnce(call) => Some((&**call, value(answer).ok()?)),
            _ => None,
        })
    }

    pub fn holds_lock(&self) -> bool {
        self.reads
            .iter()
            .any(|(_, answer)| matches!(answer, Ok(Fact::Lock(lock)) if matches!(**lock, Lock::Held(_))))
    }

    /// The Node as this step found it, before its own patches.
    pub fn node_at_start(&self) -> Flow<Option<&'a Node>> {
        Ok(self.node_before.map_or_else(|| self.seen.node(), |node| Ok(Some(node)))?)
    }

    pub fn id(&self) -> &InstanceId {
        &self.record.instance
    }

    pub fn status(&self) -> &Status {
        &self.record.status
    }

    pub fn deadline(&self) -> Option<Deadline> {
        self.status().involuntary_deadline(self.now)
    }

    pub fn is_worker(&self) -> bool {
        self.seen.caller == Caller::Worker
    }

    pub fn note(&mut self, kind: EntryKind, message: impl AsRef<str>) {
        self.record.status.note_once(kind, message, self.now);
    }

    pub fn change_surge(&mut self, change: impl FnOnce(&mut Surge)) {
        self.record.status.change_surge(self.now, change);
    }

    pub fn conclude<T>(&mut self, outcome: Outcome, why: &str) -> Flow<T> {
        self.record.status.conclude(outcome, why, self.now);
        Wait::Again.end()
    }

    pub fn withdraw<T>(&mut self, kind: CauseKind, outcome: Outcome, why: &str) -> Flow<T> {
        self.record.status.withdraw(|cause| cause.kind == kind, outcome, why, self.now);
        Wait::Again.end()
    }

    pub fn give_up<T>(&mut self, why: &str) -> Flow<T> {
        self.record.status.give_up(why, self.now);
        Wait::Again.end()
    }

    /// Waits for one thing, and reconciles again by its limit at the latest.
    pub fn wait_for<T>(&mut self, blocker: Blocker) -> Flow<T> {
        self.block(blocker, REQUEUE_AFTER).end()
    }

    pub fn block(&mut self, blocker: Blocker, requeue_after: SignedDuration) -> Wait {
        let (now, due) = (self.now, self.now + requeue_after);
        let limit = blocker.next.map(|next| next.at).filter(|at| *at > now);
        self.record.status.set_blockers(vec![blocker], now);
        Wait::Until(limit.map_or(due, |limit| limit.min(due)))
    }

    /// Soon at first, and less often the longer the retirement has been blocked.
    pub fn retry_after(&self, longest: SignedDuration) -> SignedDuration {
        let lasted = self.status().blocked_since.map(|since| self.now.duration_since(since));
        lasted.unwrap_or_default().clamp(seconds(2), longest)
    }

    /// A failed call is only ever a reason to wait.
    pub fn wait_out(&mut self, error: &ApiError) -> Wait {
        let mut blocker = Blocker::by_error(error);
        if let Some((step, at)) = self.next_limit() {
            blocker = blocker.then(step, at);
        }
        let is_pressing = self.deadline().is_some_and(|d| self.now < d.at && d.at < self.now + minutes(3));
        self.block(blocker, self.retry_after(if is_pressing { seconds(5) } else { REQUEUE_AFTER }))
    }

    pub fn unless_conflict(&mut self, error: ApiError) -> Flow<Wait> {
        if error.kind == ApiErrorKind::Conflict { Err(error.into()) } else { Ok(self.wait_out(&error)) }
    }

    /// Brings the causes up to date with what was just observed.
    pub fn review_causes(&mut self) {
        let (seen, now) = (self.seen, self.now);
        self.record.observe_spec(now);
        self.review_readiness();
        let status = &mut self.record.status;
        if status.node.is_none() && seen.node() == Ok(None) && seen.is_up() == Some(true) {
            status.nodeless_at.take_if(|at| now >= *at + REQUEUE_AFTER);
            status.nodeless_at.get_or_insert(now);
        }
        let has_new_name =
            seen.known_node().zip(status.node.as_ref()).is_some_and(|(node, known)| node.name != *known);
        // A kubelet that registers under another name kills the pods that are bound to the old one.
        let may_have_pods = |drain: &&mut Drain| drain.remaining > 0 || drain.drained_at.is_none();
        if let Some(drain) = status.drain.as_mut().filter(|_| has_new_name).filter(may_have_pods) {
            (drain.node_changed, drain.cut_short) = (true, true);
            drain.lose(drain.remaining_pods.clone());
        }
        if let Some(instance) = seen.instance() {
            self.record.status.drop_overtaken_causes(instance, seen.known_node(), now);
        }
        if seen.ownership() == Some(Ownership::Foreign) && seen.is_up() == Some(true) {
            self.record.status.withdraw(
                |_| true,
                Outcome::Cancelled,
                "the instance is not tagged as managed",
                now,
            );
        }
    }

    /// EC2 does not know a new instance at once, and forgets a terminated one only after a while.
    pub fn is_down(&self) -> bool {
        let account = self.seen.account();
        let is_forgotten = matches!((&account.instance, &account.member), (Ok(None), Ok(None)))
            && self.status().started_at().is_some_and(|at| self.now > at + minutes(2));
        self.seen.is_confirmed_down() || is_forgotten
    }

    /// The instance leaves whatever we do now.
    pub fn is_leaving(&self) -> bool {
        let status = self.status();
        let is_back = status.has_open_hook(CauseKind::LaunchHook) && status.has_only_ended_hooks();
        let is_taken_by_others =
            self.seen.lifecycle().is_some_and(Lifecycle::is_terminating) || self.seen.is_up() == Some(false);
        (status.is_involuntary() && !is_back)
            || status.termination.as_ref().is_some_and(|termination| termination.confirmed)
            || (is_taken_by_others && status.admitted_for().is_some())
    }
}

impl Sent {
    pub(super) fn check(&self) -> Flow {
        self.error().map_or(Ok(()), |error| Err(error.clone().into()))
    }
}

impl Blocker {
    pub(super) fn by_error(error: &ApiError) -> Self {
        let reason = match (error.kind, error.api) {
            (ApiErrorKind::Refused, _) => Reason::CallRefused,
            (_, Api::Cluster) => Reason::ClusterUnreadable,
            (_, Api::Cloud) => Reason::CloudUnreadable,
        };
        Self::new(reason).about(&error.message)
    }
}

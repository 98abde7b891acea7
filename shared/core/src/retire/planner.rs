//! What the stages are written with: the ways to ask, to note and to wait.

use jiff::{SignedDuration, Timestamp};

use super::{
    calls::{Call, Sent, Store},
    cursor::{Cursor, Wait},
    observation::Observation,
    observation::as_answered,
    requests::{
        Answer, Ask, ListPodsOn, Lock, NodePatch, PatchNode, Request, StoreRecord, TakeLock, TimeLimit,
        WhichNode, WriteOnce,
    },
};
use crate::{
    InstanceId,
    error::{Api, ApiError, ApiErrorKind, ApiResult},
    kubernetes::{Event, Node, Pod},
    pool::{Pool, PoolId},
    record::{
        EntryKind, Outcome, Record, Status, Surge,
        blocker::{Blocker, Reason},
        hook::Deadline,
    },
    seconds,
};

/// How often a retirement that is waiting is reconciled.
pub(super) const REQUEUE_AFTER: SignedDuration = seconds(15);
/// The time that each invocation keeps back for answering hooks, storing and the next wake-up.
pub const RESERVE: SignedDuration = seconds(5);

#[derive(Debug)]
pub struct Plan<T> {
    pub record: Record,
    pub next: Move<T>,
    /// Events about pods. Those about the Node come from the timeline.
    pub events: Vec<Event>,
    /// The cursor to give to [`Observation::follow`].
    pub cursor: Cursor,
}

/// What the engine is to do next.
#[derive(Debug, PartialEq)]
pub enum Move<T> {
    Ask(Request, Option<TimeLimit>),
    Done(T),
    /// In a reconcile this is always a conflict, after which the record is to be read again.
    Failed(ApiError),
}

/// Why planning stops short of a result.
pub(super) enum Halt {
    Ask(Request, Option<TimeLimit>),
    /// The route ends here for this reconcile.
    Wait(Wait),
    Failed(ApiError),
}

pub(super) type Flow<T = ()> = Result<T, Halt>;

impl From<ApiError> for Halt {
    fn from(error: ApiError) -> Self {
        Self::Failed(error)
    }
}

impl Halt {
    /// Gives a request this time limit.
    pub fn within(self, limit: Option<TimeLimit>) -> Self {
        match self {
            Self::Ask(request, _) => Self::Ask(request, limit),
            halt => halt,
        }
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

pub(super) struct Planner<'a> {
    pub seen: &'a Observation,
    pub record: Record,
    pub now: Timestamp,
    pub cursor: Cursor,
    pub events: Vec<Event>,
    // What has come since the cursor last moved.
    answers: &'a [(Request, ApiResult<Answer>)],
    node_before: Option<&'a Node>,
}

impl<'a> Planner<'a> {
    pub fn new(seen: &'a Observation, record: Record, now: Timestamp) -> Self {
        let (cursor, node_before) = (seen.cursor.clone(), seen.node_before.as_ref());
        Self { seen, record, now, cursor, events: Vec::new(), answers: &seen.answers, node_before }
    }

    pub fn into_plan<T>(self, result: Flow<T>) -> Plan<T> {
        let next = match result {
            Ok(done) => Move::Done(done),
            Err(Halt::Ask(request, limit)) => Move::Ask(request, limit),
            Err(Halt::Failed(error)) => Move::Failed(error),
            Err(Halt::Wait(_)) => {
                Move::Failed(ApiError::cluster(ApiErrorKind::Conflict, "a wait outside the route"))
            }
        };
        Plan { record: self.record, next, events: self.events, cursor: self.cursor }
    }

    /// Forgets this step's answers, so that each request is made anew.
    pub fn forget_answers(&mut self) {
        self.cursor.moves = self.cursor.moves.wrapping_add(1);
        (self.answers, self.node_before) = (&[], None);
    }

    /// Returns the answer if this step has it, and else halts to ask for it.
    pub fn ask<R: Ask>(&self, request: R) -> Flow<&'a R::Answer> {
        self.ask_within(None, request)
    }

    pub fn ask_within<R: Ask>(&self, limit: Option<TimeLimit>, request: R) -> Flow<&'a R::Answer> {
        self.ask_unless(limit, request, R::eq)
    }

    /// Like `ask`, but accepts this step's answer to any request of the kind, for one whose fields follow the clock.
    pub fn ask_once<R: Ask>(&self, request: R) -> Flow<&'a R::Answer> {
        self.ask_unless(None, request, |_, _| true)
    }

    pub fn ask_unless<R: Ask>(
        &self,
        limit: Option<TimeLimit>,
        request: R,
        is_same: impl Fn(&R, &R) -> bool,
    ) -> Flow<&'a R::Answer> {
        let earlier = self.answered().find(|(earlier, _)| is_same(earlier, &request));
        Ok(earlier.ok_or_else(|| Halt::Ask(request.into(), limit))?.1?)
    }

    /// Returns this step's requests of one kind with their answers, in order.
    pub fn answered<R: Ask>(
        &self,
    ) -> impl DoubleEndedIterator<Item = (&'a R, ApiResult<&'a R::Answer>)> + use<'a, R> {
        self.answers.iter().filter_map(as_answered)
    }

    pub fn briefly(&self, api: Api) -> Option<TimeLimit> {
        Some(TimeLimit { api, time: brief_share(self.seen.until, self.now) })
    }

    pub fn act(&self, request: impl Ask<Answer = ()>) -> Flow {
        self.ask(request).copied()
    }

    /// Returns a consistent list of the node's pods, separate from the one that a drain watches.
    pub fn pods_on(&self, node: &Node) -> Flow<&'a Vec<Pod>> {
        self.ask(ListPodsOn { nodes: vec![node.name.clone()] })
    }

    pub fn store(&self, store: Store) -> Flow {
        self.act(StoreRecord { store })
    }

    pub fn patch_own_node(&self, patch: NodePatch) -> Flow {
        self.act(PatchNode { node: WhichNode::Own { limit: None }, patch })
    }

    /// Enters the intent in the record and asks for the call, unless this step has done so already.
    pub fn write_once(&mut self, call: Call, intend: impl FnOnce(&mut Status)) -> Flow<&'a Sent> {
        let sent = self.ask_unless(None, WriteOnce { call }, |one, other| one.call.is_same(&other.call));
        if matches!(sent, Err(Halt::Ask(..))) {
            intend(&mut self.record.status);
        }
        sent
    }

    /// Returns the calls that this step has sent or tried to, in order.
    pub fn writes(&self) -> impl DoubleEndedIterator<Item = (&'a Call, &'a Sent)> + use<'a> {
        self.answered().filter_map(|(WriteOnce { call }, sent)| Some((call, sent.ok()?)))
    }

    pub fn holds_lock(&self) -> bool {
        self.answered::<TakeLock>().any(|(_, lock)| matches!(lock, Ok(Lock::Held(_))))
    }

    /// Returns the Node as this step found it, before its own patches.
    pub fn node_at_start(&self) -> Flow<Option<&'a Node>> {
        Ok(self.node_before.map_or_else(|| self.seen.node(), |node| Ok(Some(node)))?)
    }

    pub fn id(&self) -> &InstanceId {
        &self.record.instance
    }

    pub fn status(&self) -> &Status {
        &self.record.status
    }

    /// Returns the pool that the replacement comes from.
    pub fn destination(&self) -> Option<PoolId<'static>> {
        let status = self.status();
        let chosen = status.surge.as_ref().map(Surge::pool).or(status.move_to());
        chosen.or(self.seen.pool().map(Pool::id)).map(PoolId::into_owned)
    }

    /// Whether Karpenter launches a node for any pod that the drain leaves pending.
    pub fn gets_nodes_on_demand(&self) -> bool {
        self.destination().is_some_and(|pool| pool.node_pool().is_some())
    }

    pub fn deadline(&self) -> Option<Deadline> {
        self.status().involuntary_deadline(self.now)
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

    /// Takes out the cause for which the retirement was admitted.
    pub fn withdraw<T>(&mut self, outcome: Outcome, why: &str) -> Flow<T> {
        let kind = self.status().admitted_for();
        self.record.status.withdraw(|cause| Some(cause.kind) == kind, outcome, why, self.now);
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

    /// Waits after throttling or a busy Lease. Empty nodes come by the hundred, and wait as long again as they have
    /// been under way: if all came back soon, their reads would leave no calls for the one that has the Lease.
    pub fn wait_for_turn(&mut self, blocker: Blocker, usual: SignedDuration) -> Wait {
        let status = self.status();
        let since = status
            .drain
            .as_ref()
            .map(|it| it.started_at)
            .or(status.started_at())
            .filter(|_| status.is_unhurried() && status.open_hooks().next().is_none());
        self.block(blocker, since.map_or(usual, |at| self.now.duration_since(at).clamp(usual, seconds(45))))
    }

    /// Returns a pause that is short at first, and longer the longer the retirement has been blocked.
    pub fn retry_after(&self, longest: SignedDuration) -> SignedDuration {
        let lasted = self.status().blocked_since.map(|since| self.now.duration_since(since));
        lasted.unwrap_or_default().clamp(seconds(2), longest)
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

/// Returns a quarter of the time that is left, so that a few requests in a row leave time for the next wake-up.
pub fn brief_share(until: Timestamp, now: Timestamp) -> SignedDuration {
    (until.duration_since(now) / 4).min(seconds(10))
}

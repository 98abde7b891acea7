//! Sends one node's evictions and deletions. A call that hangs, as on an admission webhook, is left in flight
//! while the others go on.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Either, select},
    stream::{self, FuturesUnordered},
};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    drain::{Deletion, FailedEviction, Round, sole_pdb},
    objects::{Pdb, Pod, Refusal},
    seconds,
};
use tokio::{sync::Mutex, time::timeout};

use crate::{ApiErrorKind, Engine, Eviction, pacer::Line};

/// Per node. The pacer bounds all nodes of a process together.
const PARALLEL_CALLS: usize = 32;
/// A call that takes longer makes room for others.
const SLOW_AFTER: Duration = Duration::from_secs(2);
/// The same for a pod whose last call was slow.
const SLOW_AGAIN_AFTER: Duration = Duration::from_millis(100);
const CALL_LIMIT: SignedDuration = seconds(12);
const INTAKE_CALL_LIMIT: SignedDuration = seconds(4);

#[derive(Clone)]
pub(crate) enum Removal {
    Evict(Pod),
    Delete(Deletion),
}

pub(crate) type Answer = (Removal, Eviction);

/// How a round is sent.
#[derive(Clone, Copy)]
pub(crate) struct Sending {
    /// No call starts after this.
    pub until: Timestamp,
    /// Intake has no later round, so it awaits each call, briefly, and stops at the first that fails.
    pub is_intake: bool,
}

pub(crate) struct Removals<'e> {
    engine: &'e Engine,
    line: Line,
    /// By UID, the latest call that did not remove the pod.
    pub attempts: BTreeMap<String, FailedEviction>,
    /// The UIDs of the pods for which a call has been slow.
    slow_pods: BTreeSet<String>,
    /// Behind a lock only because futures are not `Sync`.
    in_flight: Mutex<FuturesUnordered<BoxFuture<'e, Answer>>>,
}

impl Removal {
    pub fn pod(&self) -> &Pod {
        match self {
            Self::Evict(pod) | Self::Delete(Deletion { pod, .. }) => pod,
        }
    }

    async fn send(self, engine: &Engine, limit: SignedDuration) -> Answer {
        let call = match &self {
            Self::Evict(pod) => engine.cluster.evict(pod),
            Self::Delete(Deletion { pod, grace, .. }) => engine
                .cluster
                .delete_pod(pod, *grace)
                .map(|deleted| deleted.map(|()| Eviction::Accepted))
                .boxed(),
        };
        let refusal = match timeout(limit.unsigned_abs(), call).await {
            Ok(Ok(answer)) => return (self, answer),
            Ok(Err(fault)) if fault.kind == ApiErrorKind::Refused && matches!(self, Self::Delete(_)) => {
                Refusal::Forbidden(fault.message)
            }
            Ok(Err(fault)) => Refusal::Failed(fault.message),
            Err(_) if limit == CALL_LIMIT => Refusal::Unanswered,
            Err(_) => Refusal::Failed("no answer yet".into()),
        };
        (self, Eviction::Refused(refusal))
    }
}

impl<'e> Removals<'e> {
    pub fn new(engine: &'e Engine) -> Self {
        let (attempts, slow_pods, in_flight) = Default::default();
        Self { engine, line: engine.pacer.line(), attempts, slow_pods, in_flight }
    }

    pub fn throttled_until(&self) -> Option<Timestamp> {
        self.attempts.values().filter_map(FailedEviction::throttled_until).max()
    }

    pub fn has_calls_in_flight(&self) -> bool {
        self.attempts.values().any(|attempt| attempt.in_flight)
    }

    /// Stops at the first sign of throttling, and at the first call that turns slow, so that the plan is made
    /// again. A lane stops at a PDB's refusal, which holds for the rest of it.
    pub async fn send(&mut self, round: Round, sending: Sending, pdbs: &[Pdb]) -> Vec<Answer> {
        let (engine, line, slow_pods) = (self.engine, &self.line, &self.slow_pods);
        let stops = &AtomicBool::new(false);
        let run = |lane: Vec<Removal>| async move {
            let mut calls = Vec::new();
            for removal in lane {
                // A deletion has a deadline to meet.
                let place = match removal {
                    Removal::Evict(_) => timeout(engine.clock.time_until(sending.until), line.place()).await,
                    Removal::Delete(_) => Ok(None),
                };
                let time_left = sending.until.duration_since(engine.now());
                if place.is_err() || stops.load(Ordering::Relaxed) || !time_left.is_positive() {
                    break;
                }
                let was_slow = slow_pods.contains(&removal.pod().uid);
                let limit = if sending.is_intake { time_left.min(INTAKE_CALL_LIMIT) } else { CALL_LIMIT };
                let mut call = removal.clone().send(engine, limit).boxed();
                let answer = timeout(if was_slow { SLOW_AGAIN_AFTER } else { SLOW_AFTER }, &mut call).await;
                drop(place);
                let (removal, answer) = match answer {
                    Ok(answer) => answer,
                    Err(_) if sending.is_intake => call.await,
                    Err(_) => {
                        stops.fetch_or(!was_slow, Ordering::Relaxed);
                        calls.push(Either::Right((removal, call)));
                        continue;
                    }
                };
                let is_throttled = matches!(answer, Eviction::Refused(Refusal::Throttled { .. }));
                let gives_up = sending.is_intake && matches!(answer, Eviction::Refused(Refusal::Failed(_)));
                stops.fetch_or(is_throttled || gives_up, Ordering::Relaxed);
                let ends_lane = answer == Eviction::Refused(Refusal::Pdb) && removal.pod().ready;
                calls.push(Either::Left((removal, answer)));
                if ends_lane {
                    break;
                }
            }
            stream::iter(calls)
        };
        let deletions = round.deletions.into_iter().map(|deletion| vec![Removal::Delete(deletion)]);
        let evictions = round.lanes.into_iter().map(|lane| lane.into_iter().map(Removal::Evict).collect());
        let lanes: Vec<_> = deletions.chain(evictions).collect();
        let calls =
            stream::iter(lanes).map(run).buffer_unordered(PARALLEL_CALLS).flatten().collect::<Vec<_>>();
        let (calls, mut answers) = beside(self.in_flight.get_mut(), calls).await;
        answers.iter().for_each(|answer| self.note(answer, pdbs));
        for call in calls {
            match call {
                Either::Left(answer) => self.note(answers.push_mut(answer), pdbs),
                Either::Right((removal, call)) => {
                    let uid = &removal.pod().uid;
                    let earlier = self.attempts.get(uid).map(|attempt| attempt.refusal.clone());
                    let refusal = earlier.unwrap_or(Refusal::Failed("no answer yet".into()));
                    let attempt = FailedEviction { in_flight: true, ..self.attempt(&removal, refusal, pdbs) };
                    self.attempts.insert(uid.clone(), attempt);
                    self.slow_pods.insert(uid.clone());
                    self.in_flight.get_mut().push(call);
                }
            }
        }
        answers
    }

    /// Awaits `other`, and takes the answers to slow calls that come meanwhile. `note` is due for each.
    pub async fn while_waiting<T>(&mut self, other: impl Future<Output = T>) -> (T, Vec<Answer>) {
        beside(self.in_flight.get_mut(), other).await
    }

    pub fn note(&mut self, (removal, answer): &Answer, pdbs: &[Pdb]) {
        let uid = removal.pod().uid.clone();
        match answer {
            Eviction::Refused(refusal) => {
                self.attempts.insert(uid, self.attempt(removal, refusal.clone(), pdbs))
            }
            Eviction::Accepted | Eviction::Gone => self.attempts.remove(&uid),
        };
    }

    fn attempt(&self, removal: &Removal, refusal: Refusal, pdbs: &[Pdb]) -> FailedEviction {
        let was_deletion = matches!(removal, Removal::Delete(_));
        let pdb_version = sole_pdb(removal.pod(), pdbs).map(|pdb| pdb.version.clone());
        FailedEviction { refusal, at: self.engine.now(), pdb_version, was_deletion, in_flight: false }
    }
}

async fn beside<T>(
    calls: &mut FuturesUnordered<BoxFuture<'_, Answer>>,
    other: impl Future<Output = T>,
) -> (T, Vec<Answer>) {
    let (mut other, mut answers) = (pin!(other), Vec::new());
    loop {
        match select(calls.next(), &mut other).await {
            Either::Left((Some(answer), _)) => answers.push(answer),
            Either::Left((None, _)) => return (other.await, answers),
            Either::Right((result, _)) => return (result, answers),
        }
    }
}

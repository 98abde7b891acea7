//! Sends one node's evictions and deletions. A call that hangs, as on an admission webhook, is left in flight
//! while the others go on.

use std::{
    collections::BTreeSet,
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
    drain::{Deletion, FailedEviction, Removal, Round, sole_pdb},
    objects::Refusal,
    retire::{Caller, Observation, RESERVE},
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
/// Intake's calls end this long before its reserve, so that their answers are still noted.
const BEFORE_RESERVE: SignedDuration = SignedDuration::from_millis(200);

type Answer = (Removal, Eviction);

pub(super) struct Removals<'e> {
    engine: &'e Engine,
    line: Line,
    /// The UIDs of the pods for which a call has been slow.
    slow_pods: BTreeSet<String>,
    /// Behind a lock only because futures are not `Sync`.
    in_flight: Mutex<FuturesUnordered<BoxFuture<'e, Answer>>>,
}

async fn send(removal: Removal, engine: &Engine, limit: SignedDuration) -> Answer {
    let call = match &removal {
        Removal::Evict(pod) => engine.cluster.evict(pod),
        Removal::Delete(Deletion { pod, grace, .. }) => engine.cluster.delete_pod(pod, *grace),
    };
    let refusal = match timeout(limit.unsigned_abs(), call).await {
        Ok(Ok(answer)) => return (removal, answer),
        Ok(Err(error)) if error.kind == ApiErrorKind::Refused && matches!(removal, Removal::Delete(_)) => {
            Refusal::Forbidden(error.message)
        }
        Ok(Err(error)) => Refusal::Failed(error.message),
        Err(_) if limit == CALL_LIMIT => Refusal::Unanswered,
        Err(_) => Refusal::Failed("no answer yet".into()),
    };
    (removal, Eviction::Refused(refusal))
}

impl<'e> Removals<'e> {
    pub fn new(engine: &'e Engine) -> Self {
        Self { engine, line: engine.pacer.line(), slow_pods: BTreeSet::new(), in_flight: Mutex::default() }
    }

    pub fn drop_calls_in_flight(&mut self, seen: &mut Observation) {
        self.in_flight.get_mut().clear();
        seen.failed_evictions.clear();
    }

    /// Stops at the first sign of throttling, and at the first call that turns slow, so that the plan is made
    /// again. A lane stops at a PDB's refusal, which holds for the rest of it. No call starts after `until`.
    pub async fn send(&mut self, round: Round, until: Timestamp, seen: &mut Observation) {
        // Intake has no later round, so it awaits each call, briefly, and stops at the first that fails.
        let is_intake = seen.caller == Caller::Intake;
        seen.is_in_a_storm |= round.lanes.len() > 1 && self.line.is_in_a_storm();
        let (engine, line, slow_pods) = (self.engine, &self.line, &self.slow_pods);
        let stops = &AtomicBool::new(false);
        // A call that is cut off has to be sent again, so the last ones get all the time there is.
        let cut_off_at = seen.until - RESERVE - BEFORE_RESERVE;
        let run = |lane: Vec<Removal>| async move {
            let mut calls = Vec::new();
            for removal in lane {
                // A deletion has a deadline to meet.
                let place = match removal {
                    Removal::Evict(_) => timeout(engine.clock.time_until(until), line.place()).await,
                    Removal::Delete(_) => Ok(None),
                };
                let now = engine.now();
                if place.is_err() || stops.load(Ordering::Relaxed) || now >= until {
                    break;
                }
                let was_slow = slow_pods.contains(&removal.pod().uid);
                let limit = if is_intake {
                    cut_off_at.duration_since(now).min(INTAKE_CALL_LIMIT)
                } else {
                    CALL_LIMIT
                };
                let mut call = send(removal.clone(), engine, limit).boxed();
                let answer = timeout(if was_slow { SLOW_AGAIN_AFTER } else { SLOW_AFTER }, &mut call).await;
                drop(place);
                let (removal, answer) = match answer {
                    Ok(answer) => answer,
                    Err(_) if is_intake => call.await,
                    Err(_) => {
                        stops.fetch_or(!was_slow, Ordering::Relaxed);
                        calls.push(Either::Right((removal, call)));
                        continue;
                    }
                };
                let is_throttled = matches!(answer, Eviction::Refused(Refusal::Throttled { .. }));
                let gives_up = is_intake && matches!(answer, Eviction::Refused(Refusal::Failed(_)));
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
        let mut slow_calls = Vec::new();
        for call in calls {
            match call {
                Either::Left(answer) => answers.push(answer),
                Either::Right(slow) => slow_calls.push(slow),
            }
        }
        self.note(answers, seen);
        for (removal, call) in slow_calls {
            let uid = &removal.pod().uid;
            let earlier = seen.failed_evictions.get(uid).map(|failed| failed.refusal.clone());
            let failed =
                self.failure(&removal, earlier.unwrap_or(Refusal::Failed("no answer yet".into())), seen);
            seen.failed_evictions.insert(uid.clone(), FailedEviction { in_flight: true, ..failed });
            self.slow_pods.insert(uid.clone());
            self.in_flight.get_mut().push(call);
        }
    }

    /// Awaits `other`, and takes the answers to slow calls that come meanwhile. `note` is due for them.
    pub async fn while_waiting<T>(&mut self, other: impl Future<Output = T>) -> (T, Vec<Answer>) {
        beside(self.in_flight.get_mut(), other).await
    }

    pub fn note(&self, answers: Vec<Answer>, seen: &mut Observation) {
        for (removal, answer) in answers {
            let uid = removal.pod().uid.clone();
            match &answer {
                Eviction::Refused(refusal) => {
                    seen.failed_evictions.insert(uid, self.failure(&removal, refusal.clone(), seen))
                }
                Eviction::Accepted | Eviction::Gone => seen.failed_evictions.remove(&uid),
            };
            seen.pods.note_answer(&removal, &answer, self.engine.now());
            seen.removals.push((removal, answer));
        }
    }

    fn failure(&self, removal: &Removal, refusal: Refusal, seen: &Observation) -> FailedEviction {
        let was_deletion = matches!(removal, Removal::Delete(_));
        let pdb_version = sole_pdb(removal.pod(), seen.pods.pdbs()).map(|pdb| pdb.version.clone());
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

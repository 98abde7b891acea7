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
use offramp_core::{
    drain::{Deletion, Removal, Round},
    kubernetes::Refusal,
    retire::{Observation, Sending},
};
use tokio::{sync::Mutex, time::timeout};

use crate::{ApiErrorKind, Engine, Eviction, pacer::EvictionLine};

/// The most calls at once for one node. The pacer bounds all nodes of a process together.
const PARALLEL_CALLS: usize = 32;
/// How long a call may take before it makes room for others.
const SLOW_AFTER: Duration = Duration::from_secs(2);
/// The same for a pod whose last call was slow.
const SLOW_AGAIN_AFTER: Duration = Duration::from_millis(100);

type AnsweredRemoval = (Removal, Eviction);

pub(super) struct Removals<'e> {
    engine: &'e Engine,
    line: EvictionLine,
    /// The UIDs of the pods for which a call has been slow.
    slow_pods: BTreeSet<String>,
    /// The slow calls. They are behind a lock only because futures are not `Sync`.
    in_flight: Mutex<FuturesUnordered<BoxFuture<'e, AnsweredRemoval>>>,
}

async fn send(removal: Removal, engine: &Engine, sending: Sending) -> AnsweredRemoval {
    let (limit, if_unanswered) = sending.call_limit(engine.now());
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
        Err(_) => if_unanswered,
    };
    (removal, Eviction::Refused(refusal))
}

impl<'e> Removals<'e> {
    pub fn new(engine: &'e Engine) -> Self {
        Self { engine, line: engine.pacer.line(), slow_pods: BTreeSet::new(), in_flight: Mutex::default() }
    }

    pub fn is_in_a_storm(&self) -> bool {
        self.line.is_in_a_storm()
    }

    pub fn drop_calls_in_flight(&mut self, seen: &mut Observation) {
        self.in_flight.get_mut().clear();
        seen.failed_evictions.clear();
    }

    /// Sends a round. It stops early at the first call that turns slow, so that the plan is made again.
    pub async fn send(&mut self, round: Round, sending: Sending, seen: &mut Observation) {
        let (engine, line, slow_pods) = (self.engine, &self.line, &self.slow_pods);
        let stops = &AtomicBool::new(false);
        let until = sending.last_start;
        let run = |lane: Vec<Removal>| async move {
            let mut calls = Vec::new();
            for removal in lane {
                // A deletion has a deadline to meet.
                let place = match removal {
                    Removal::Evict(_) => timeout(engine.clock.time_until(until), line.place()).await,
                    Removal::Delete(_) => Ok(None),
                };
                if place.is_err() || stops.load(Ordering::Relaxed) || engine.now() >= until {
                    break;
                }
                let was_slow = slow_pods.contains(&removal.pod().uid);
                let mut call = send(removal.clone(), engine, sending).boxed();
                let answer = timeout(if was_slow { SLOW_AGAIN_AFTER } else { SLOW_AFTER }, &mut call).await;
                drop(place);
                let (removal, answer) = match answer {
                    Ok(answer) => answer,
                    Err(_) if sending.cut_off_at.is_some() => call.await,
                    Err(_) => {
                        stops.fetch_or(!was_slow, Ordering::Relaxed);
                        calls.push(Either::Right((removal, call)));
                        continue;
                    }
                };
                stops.fetch_or(sending.ends_at(&answer), Ordering::Relaxed);
                let ends_lane = removal.ends_lane(&answer);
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
        seen.note_removals(answers, engine.now());
        for (removal, call) in slow_calls {
            seen.note_slow_removal(&removal, engine.now());
            self.slow_pods.insert(removal.pod().uid.clone());
            self.in_flight.get_mut().push(call);
        }
    }

    /// Awaits `other`, and returns with it the answers to slow calls that come meanwhile.
    pub async fn while_waiting<T>(&mut self, other: impl Future<Output = T>) -> (T, Vec<AnsweredRemoval>) {
        beside(self.in_flight.get_mut(), other).await
    }
}

async fn beside<T>(
    calls: &mut FuturesUnordered<BoxFuture<'_, AnsweredRemoval>>,
    other: impl Future<Output = T>,
) -> (T, Vec<AnsweredRemoval>) {
    let (mut other, mut answers) = (pin!(other), Vec::new());
    loop {
        match select(calls.next(), &mut other).await {
            Either::Left((Some(answer), _)) => answers.push(answer),
            Either::Left((None, _)) => return (other.await, answers),
            Either::Right((result, _)) => return (result, answers),
        }
    }
}

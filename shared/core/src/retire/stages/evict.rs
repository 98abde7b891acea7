//! Evicts pods and watches them go, for a few seconds at a time.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{
    blockers, drain, extra_replica, local_volumes, pods, removals, start_new_first, survey, unmade_deletions,
};
use crate::{
    drain::{Bypass, EvictionPlanner, FailedEviction, Round},
    kubernetes::Node,
    record::EntryKind,
    retire::{
        calls::Store,
        cursor::{Lull, Wait, Watch, WatchStep},
        hooks,
        node_pods::Cache,
        planner::{Flow, Planner, REQUEUE_AFTER, RESERVE, caught},
        requests::{Ask, AwaitPodChanges, FlushWarnings, GetRecord, ObservePods, RemovePods},
        sending::Sending,
        terms::Terms,
    },
    seconds,
    text::{count, some_of},
};

/// How long to watch before reading the record, the Node and the account again.
const WATCH_FOR: SignedDuration = seconds(10);
/// How long a voluntary drain evicts without another look at its record.
const TRUSTED_FOR: SignedDuration = seconds(1);
/// How long without progress before the drain waits in the queue and not in a billed function.
const IDLE_AFTER: SignedDuration = seconds(20);
/// How often progress alone is worth a write.
const STORE_EVERY: SignedDuration = seconds(2);
const SLOW_SURVEY: SignedDuration = seconds(2);

/// Is done once a consistent list shows no pod left to wait for.
pub(super) fn evict(planner: &mut Planner<'_>, node: &Node, terms: Terms) -> Flow {
    if !planner.cursor.drain.has_pods_to_move {
        return Ok(());
    }
    // Only the next reconcile reads the rules again.
    let rereads_rules = planner.seen.certain_rules().is_none() && planner.cursor.unsurveyed_since.is_none();
    let mut watch = planner.cursor.drain.watch.take().unwrap_or_else(|| Watch {
        started_at: planner.now,
        ends_at: (planner.now + if rereads_rules { STORE_EVERY } else { WATCH_FOR })
            .min(planner.seen.until - RESERVE - seconds(3))
            .min(hooks::next_hook_duty(planner.status(), planner.now)),
        store_at: planner.now + STORE_EVERY,
        has_noted_volumes: false,
        pods_at_start: Arc::new(planner.seen.pods.iter().map(|pod| pod.uid.clone()).collect()),
        has_tended_replicas: false,
        is_consistent: planner.seen.pods.is_fresh,
        step: WatchStep::Plan,
    });
    loop {
        match step_watch(planner, &mut watch, node, terms) {
            Ok(Some(step)) => watch.step = step,
            Ok(None) => return Ok(()),
            Err(halt) => {
                planner.cursor.drain.watch = Some(watch);
                return Err(halt);
            }
        }
        planner.forget_answers();
    }
}

/// Returns the next step, or `None` if no pod is left to wait for.
fn step_watch(
    planner: &mut Planner<'_>,
    watch: &mut Watch,
    node: &Node,
    terms: Terms,
) -> Flow<Option<WatchStep>> {
    let next = match &watch.step {
        WatchStep::Plan if survey::needs_survey(planner, terms) => WatchStep::Survey(planner.now),
        WatchStep::Plan if !watch.has_tended_replicas => WatchStep::ExtraReplicas,
        WatchStep::ExtraReplicas => {
            extra_replica::tend_extra_replicas(planner, node, terms)?;
            watch.has_tended_replicas = true;
            WatchStep::Plan
        }
        &WatchStep::Survey(since) if survey::survey(planner, node, terms, since)? => WatchStep::StoreSurvey,
        WatchStep::Survey(_) => after_survey(planner),
        WatchStep::StoreSurvey => planner.store(Store::Required).map(|()| after_survey(planner))?,
        WatchStep::Detach => {
            start_new_first::detach_pods(planner, terms).map(|()| WatchStep::Review(None))?
        }
        WatchStep::Plan => match pods::waited_for(planner, terms) {
            pods if !pods.is_empty() => {
                match pods::eviction_planner(planner, &pods, terms, |planner| planner.round()) {
                    round if round.lanes.is_empty() && round.deletions.is_empty() => {
                        WatchStep::Review(Some(Lull(round.replan_at)))
                    }
                    round if !watch.is_consistent && needs_present_state(planner, &round) => {
                        WatchStep::ListAgain
                    }
                    round if unmade_deletions::is_in_doubt(planner, &round) => {
                        WatchStep::CheckDeletions(round)
                    }
                    round => WatchStep::Prepare(round),
                }
            }
            _ if let Some(at) = pods::objects_go_by(planner.seen, planner.now, terms) => {
                WatchStep::Review(Some(Lull(Some(at))))
            }
            _ if planner.seen.pods.is_fresh => return Ok(None),
            _ => WatchStep::ListAgain,
        },
        WatchStep::ListAgain => {
            watch.is_consistent = true;
            follow_pods(planner, ObservePods { cache: Cache::Never }, terms)?
        }
        WatchStep::CheckDeletions(round) if unmade_deletions::list_pods(planner, round, terms)? => {
            drain::count_pods(planner, terms);
            WatchStep::Plan
        }
        WatchStep::CheckDeletions(round) => WatchStep::Prepare(round.clone()),
        WatchStep::Await(until) => follow_pods(planner, AwaitPodChanges { until: *until }, terms)?,
        WatchStep::Prepare(round) if is_overtaken(planner, watch, round)? => WatchStep::Requeue(Wait::Again),
        WatchStep::Prepare(round) if prepare_round(planner, round, terms)? => {
            WatchStep::StoreHarm(round.clone())
        }
        WatchStep::Prepare(round) => WatchStep::Send(round.clone()),
        WatchStep::StoreHarm(round) => {
            caught(planner.store(Store::BestEffort))?.inspect_err(|_| removals::forget_harm(planner))?;
            WatchStep::Send(round.clone())
        }
        WatchStep::Send(round) => send_round(planner, round, terms).map(|()| WatchStep::Review(None))?,
        &WatchStep::Review(lull) => return review_watch(planner, watch, lull, node, terms),
        &WatchStep::Requeue(wait) => {
            blockers::set_pod_blockers(planner, node, terms, terms.watches)?;
            let Wait::Until(due) = wait else { return wait.end() };
            let by_time = [
                next_turn_of_events(planner, terms),
                pods::dead_node_limit(planner, node, terms),
                planner.cursor.drain.survey.changes_at,
            ];
            return Wait::Until(by_time.into_iter().flatten().fold(due, Timestamp::min)).end();
        }
        &WatchStep::Store(lull) => {
            planner.store(Store::BestEffort)?;
            planner.act(FlushWarnings)?;
            await_lull(planner, watch, lull, node, terms)
        }
    };
    Ok(Some(next))
}

/// Whether someone has written a voluntary drain's record while it watched, as a cancel or a pause does. No further pod
/// may go on what was read before that.
fn is_overtaken(planner: &Planner<'_>, watch: &Watch, round: &Round) -> Flow<bool> {
    // A pod that has come since suggests that the node is back in service.
    let is_trusted = planner.now < watch.started_at + TRUSTED_FOR
        && round.lanes.iter().flatten().all(|pod| watch.pods_at_start.contains(&pod.uid));
    if planner.status().is_involuntary() || is_trusted {
        return Ok(false);
    }
    let stored = caught(planner.ask(GetRecord { instance: planner.id().clone() }))?;
    Ok(matches!(stored, Ok(Some(stored)) if stored.version != planner.record.version))
}

/// Whether the round harms a pod that may have finished, become Ready or left long ago, or takes one that is to go last.
/// Last call has no time to check.
fn needs_present_state(planner: &Planner<'_>, round: &Round) -> bool {
    let mut evicted = round.lanes.iter().flatten();
    evicted.any(|pod| pod.is_critical() || (pod.runs_to_completion && pods::is_lost_if_stopped(planner, pod)))
        || round.deletions.iter().any(|deletion| deletion.bypass != Bypass::LastCall)
}

fn after_survey(planner: &Planner<'_>) -> WatchStep {
    if planner.cursor.drain.survey.detachments.is_empty() { WatchStep::Plan } else { WatchStep::Detach }
}

fn follow_pods(planner: &mut Planner<'_>, request: impl Ask<Answer = ()>, terms: Terms) -> Flow<WatchStep> {
    planner.act(request)?;
    drain::count_pods(planner, terms);
    Ok(WatchStep::Plan)
}

fn review_watch(
    planner: &mut Planner<'_>,
    watch: &mut Watch,
    lull: Option<Lull>,
    node: &Node,
    terms: Terms,
) -> Flow<Option<WatchStep>> {
    let (seen, now) = (planner.seen, planner.now);
    if terms.watches && !watch.has_noted_volumes {
        let _ = local_volumes::note_local_volumes(planner, &Vec::from_iter(seen.pods.iter()))?;
        watch.has_noted_volumes = true;
    }
    match pods::dead_node_limit(planner, node, terms).filter(|at| now >= *at) {
        // Only a Node that was read after its time ran out is given up on.
        Some(at) if at > watch.started_at => return Wait::Again.end(),
        Some(_) => return Ok(give_up_on_dead_nodes_pods(planner)),
        None => {}
    }
    // Someone may have lifted the cordon, and then each evicted pod's successor would land here too.
    let has_newcomer =
        || pods::waited_for(planner, terms).iter().any(|pod| !watch.pods_at_start.contains(&pod.uid));
    // Where nothing waits for the drain's end, it is not worth watching at other nodes' expense.
    let can_wait = seen.is_in_a_storm
        && node.unschedulable
        && !terms.holds_instance
        && pods::waited_for(planner, terms).iter().all(|pod| pod.is_terminating());
    let throttled_until = seen.failed_evictions.values().filter_map(FailedEviction::throttled_until).max();
    let has_nothing_to_send = lull.is_some() && !seen.failed_evictions.values().any(|call| call.in_flight);
    // A slow survey shows an API server that is behind, and the next reconcile would read it all again at once.
    let took = planner.cursor.drain.survey.took;
    let eases_off = seen.is_in_a_storm && has_nothing_to_send && took > SLOW_SURVEY;
    let rests_until = (throttled_until.filter(|at| *at > now))
        .or(can_wait.then_some(now + REQUEUE_AFTER))
        .or(eases_off.then(|| now + (took * 4).min(REQUEUE_AFTER)));
    let is_idle = has_nothing_to_send && !is_moving(planner, terms);
    Ok(Some(match rests_until {
        Some(at) => WatchStep::Requeue(Wait::Until(at)),
        None if is_idle && terms.watches => WatchStep::Requeue(Wait::Until(now + REQUEUE_AFTER)),
        None if !terms.watches || now >= watch.ends_at => WatchStep::Requeue(Wait::Again),
        None if lull.is_none() && has_newcomer() => WatchStep::Requeue(Wait::Again),
        None if now >= watch.store_at && !(seen.is_in_a_storm && lull.is_none()) => {
            blockers::set_pod_blockers(planner, node, terms, false)?;
            watch.store_at = now + STORE_EVERY;
            WatchStep::Store(lull)
        }
        None => await_lull(planner, watch, lull, node, terms),
    }))
}

fn await_lull(
    planner: &Planner<'_>,
    watch: &Watch,
    lull: Option<Lull>,
    node: &Node,
    terms: Terms,
) -> WatchStep {
    let Some(Lull(replan_at)) = lull else { return WatchStep::Plan };
    let next_survey = Some(planner.cursor.drain.survey.due_at).filter(|at| *at > planner.now);
    let due = [replan_at, pods::dead_node_limit(planner, node, terms), Some(watch.store_at), next_survey];
    WatchStep::Await(due.into_iter().flatten().fold(watch.ends_at, Timestamp::min))
}

/// Prepares a round, and returns whether the record has to be stored first. Once a pod is gone, only the record says
/// which volumes to wait for and what was done to the pod.
fn prepare_round(planner: &mut Planner<'_>, round: &Round, terms: Terms) -> Flow<bool> {
    if !terms.assists() {
        local_volumes::back_out_for_claims_of(planner, &pods::waited_for(planner, terms))?;
    }
    for drain in planner.record.status.drain.iter_mut().filter(|_| round.asks_operators) {
        drain.asked_at = Some(planner.now);
    }
    Ok(removals::record_harm(planner, round, terms)
        | (planner.status().claim_count() != planner.seen.stored_claims))
}

fn send_round(planner: &Planner<'_>, round: &Round, terms: Terms) -> Flow {
    // The calls in flight need time to end. A worker also has reads to make after them.
    let margin = seconds(if planner.seen.is_in_a_storm && terms.watches { 3 } else { 2 });
    let last_start = planner.seen.until - RESERVE - margin;
    // A call that is cut off has to be sent again, so intake's get all the time there is to note their answers.
    let cut_off_at = (!terms.watches).then(|| planner.seen.until - RESERVE - seconds(1) / 5);
    let sending = Sending { last_start: last_start.min(planner.now + seconds(12)), cut_off_at };
    planner.ask_once(RemovePods { round: round.clone(), sending }).copied()
}

/// Whether the drain is worth watching: it made progress recently, or a pod is about to end.
fn is_moving(planner: &Planner<'_>, terms: Terms) -> bool {
    let is_near = |at: Timestamp| at + seconds(2) > planner.now && at < planner.now + IDLE_AFTER;
    planner.status().drain.as_ref().is_some_and(|drain| planner.now < drain.progress_at + IDLE_AFTER)
        || pods::waited_for(planner, terms).iter().any(|pod| pod.stops_by.is_some_and(is_near))
        || (pods::is_hurried(planner) && !planner.cursor.drain.survey.kept.is_empty())
}

/// Returns when the plan next changes by time alone. Plain retries can wait for the next reconcile.
fn next_turn_of_events(planner: &Planner<'_>, terms: Terms) -> Option<Timestamp> {
    let attempts = &Default::default();
    pods::eviction_planner(planner, &pods::waited_for(planner, terms), terms, |planner| {
        EvictionPlanner { attempts, ..planner }.round().replan_at
    })
}

/// Records the remaining pods as lost, and returns `None` to end the watch.
fn give_up_on_dead_nodes_pods(planner: &mut Planner<'_>) -> Option<WatchStep> {
    let drain = planner.record.status.drain.as_mut().filter(|drain| !drain.dead_node)?;
    (drain.dead_node, drain.drained_at) = (true, Some(planner.now));
    drain.lose(drain.remaining_pods.clone());
    let (left, names) = (drain.remaining, some_of(&drain.lost_pods));
    let message =
        format!("the kubelet is dead, so Offramp stops waiting for {}: {names}", count(left as usize, "pod"));
    planner.record.status.note(EntryKind::Forced, message, planner.now).pods = Some(left);
    None
}

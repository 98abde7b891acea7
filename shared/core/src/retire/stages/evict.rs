//! Evicts pods and watches them go, for a few seconds at a time.

use std::{collections::BTreeSet, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use crate::{
    drain::{EvictionPlanner, EvictionTerms, FailedEviction, Round},
    minutes,
    objects::{Node, Pod},
    record::{CauseKind, Drain, EntryKind},
    retire::{Action, Cache, DrainTerms, Flow, Need, Planner, REQUEUE_AFTER, RESERVE, Sending, Store, Wait},
    seconds,
    text::{count, some_of},
};

/// How long to watch before reading the record, the Node and the account again.
const WATCH_FOR: SignedDuration = seconds(10);
/// After this long without progress, the drain waits in the queue and not in a billed function.
const IDLE_AFTER: SignedDuration = seconds(20);
/// How often progress alone is worth a write.
const STORE_EVERY: SignedDuration = seconds(2);

#[derive(Debug, Clone)]
pub(super) struct Watch {
    started_at: Timestamp,
    ends_at: Timestamp,
    store_at: Timestamp,
    has_noted_volumes: bool,
    has_tended_replicas: bool,
    /// The UIDs of the node's pods when the watch began.
    pods_at_start: Arc<BTreeSet<String>>,
    step: WatchStep,
}

/// Each `Pause` is absent if a round has just been sent, since the next one may have work at once.
#[derive(Debug, Clone)]
enum WatchStep {
    ExtraReplicas,
    Plan,
    /// Since then.
    Survey(Timestamp),
    StoreSurvey,
    Detach,
    ListAgain,
    Send(Round),
    /// Whether to go on watching.
    Review(Option<Pause>),
    Requeue(Wait),
    Store(Option<Pause>),
    Await(Timestamp),
}

/// Until the pods change, or time alone changes the plan.
#[derive(Debug, Clone, Copy)]
struct Pause(Option<Timestamp>);

impl Planner<'_> {
    /// Done once a consistent list shows no pod left to wait for.
    pub(in crate::retire) fn evict(&mut self, node: &Node, terms: DrainTerms) -> Flow {
        if !self.cursor.scratch.drain.has_pods_to_move {
            return Ok(());
        }
        let mut watch = self.cursor.scratch.drain.watch.take().unwrap_or_else(|| Watch {
            started_at: self.now,
            ends_at: (self.now + WATCH_FOR)
                .min(self.seen.until - RESERVE - seconds(3))
                .min(self.next_hook_duty()),
            store_at: self.now + STORE_EVERY,
            has_noted_volumes: false,
            pods_at_start: Arc::new(self.seen.pods.iter().map(|pod| pod.uid.clone()).collect()),
            has_tended_replicas: false,
            step: WatchStep::Plan,
        });
        loop {
            match self.step_watch(&mut watch, node, terms) {
                Ok(Some(step)) => watch.step = step,
                Ok(None) => return Ok(()),
                Err(halt) => {
                    self.cursor.scratch.drain.watch = Some(watch);
                    return Err(halt);
                }
            }
            self.forget_results();
        }
    }

    /// Returns the next step, or `None` if no pod is left to wait for.
    fn step_watch(&mut self, watch: &mut Watch, node: &Node, terms: DrainTerms) -> Flow<Option<WatchStep>> {
        let next = match &watch.step {
            WatchStep::Plan if self.needs_survey(terms) => WatchStep::Survey(self.now),
            WatchStep::Plan if !watch.has_tended_replicas => WatchStep::ExtraReplicas,
            WatchStep::ExtraReplicas => {
                self.tend_extra_replicas(node, terms)?;
                watch.has_tended_replicas = true;
                WatchStep::Plan
            }
            &WatchStep::Survey(since) if self.survey(node, terms, since)? => WatchStep::StoreSurvey,
            WatchStep::Survey(_) => self.after_survey(),
            WatchStep::StoreSurvey => self.store(Store::Required).map(|()| self.after_survey())?,
            WatchStep::Detach => self.detach_pods(terms).map(|()| WatchStep::Review(None))?,
            WatchStep::Plan => match self.waited_for(terms) {
                pods if !pods.is_empty() => {
                    match self.eviction_planner(&pods, terms, |planner| planner.round()) {
                        round if round.lanes.is_empty() && round.deletions.is_empty() => {
                            WatchStep::Review(Some(Pause(round.replan_at)))
                        }
                        round => WatchStep::Send(round),
                    }
                }
                _ if let Some(at) = self.objects_go_by(terms) => WatchStep::Review(Some(Pause(Some(at)))),
                _ if self.seen.pods.is_fresh => return Ok(None),
                _ => WatchStep::ListAgain,
            },
            WatchStep::ListAgain => self.follow_pods(Need::NodePods(Cache::Never), terms)?,
            WatchStep::Await(until) => self.follow_pods(Need::PodChanges(*until), terms)?,
            WatchStep::Send(round) => self.send_round(round, terms).map(|()| WatchStep::Review(None))?,
            &WatchStep::Review(pause) => return self.review_watch(watch, pause, node, terms),
            &WatchStep::Requeue(wait) => {
                self.set_pod_blockers(node, terms, self.is_worker())?;
                let Wait::Until(due) = wait else { return wait.end() };
                let by_time = [
                    self.next_turn_of_events(terms),
                    self.dead_node_limit(node),
                    self.cursor.scratch.drain.survey.changes_at,
                ];
                return Wait::Until(by_time.into_iter().flatten().fold(due, Timestamp::min)).end();
            }
            &WatchStep::Store(pause) => {
                self.store(Store::BestEffort)?;
                self.act(Action::FlushWarnings)?;
                self.pause(watch, pause, node)
            }
        };
        Ok(Some(next))
    }

    fn after_survey(&self) -> WatchStep {
        if self.cursor.scratch.drain.survey.detachments.is_empty() {
            WatchStep::Plan
        } else {
            WatchStep::Detach
        }
    }

    fn follow_pods(&mut self, need: Need, terms: DrainTerms) -> Flow<WatchStep> {
        self.read::<()>(need)?;
        self.count_pods(terms);
        Ok(WatchStep::Plan)
    }

    fn review_watch(
        &mut self,
        watch: &mut Watch,
        pause: Option<Pause>,
        node: &Node,
        terms: DrainTerms,
    ) -> Flow<Option<WatchStep>> {
        let (seen, now) = (self.seen, self.now);
        if self.is_worker() && !watch.has_noted_volumes {
            let _ = self.note_local_volumes(&Vec::from_iter(seen.pods.iter()))?;
            watch.has_noted_volumes = true;
        }
        match self.dead_node_limit(node).filter(|at| now >= *at) {
            // Only a Node that was read after its time ran out is given up on.
            Some(at) if at > watch.started_at => return Wait::Again.end(),
            Some(_) => return Ok(self.give_up_on_dead_nodes_pods()),
            None => {}
        }
        // Someone may have lifted the cordon, and then each evicted pod's successor would land here too.
        let has_newcomer =
            || self.waited_for(terms).iter().any(|pod| !watch.pods_at_start.contains(&pod.uid));
        // Where nothing waits for the drain's end, it is not worth watching at other nodes' expense.
        let can_wait = seen.is_in_a_storm
            && !terms.holds_instance
            && self.waited_for(terms).iter().all(|pod| pod.is_terminating());
        let throttled_until =
            seen.failed_evictions.values().filter_map(FailedEviction::throttled_until).max();
        let rests_until = throttled_until.filter(|at| *at > now).or(can_wait.then_some(now + REQUEUE_AFTER));
        let is_idle = pause.is_some()
            && !self.is_moving(terms)
            && !seen.failed_evictions.values().any(|call| call.in_flight);
        Ok(Some(match rests_until {
            Some(at) => WatchStep::Requeue(Wait::Until(at)),
            None if is_idle && self.is_worker() => WatchStep::Requeue(Wait::Until(now + REQUEUE_AFTER)),
            None if !self.is_worker() || now >= watch.ends_at => WatchStep::Requeue(Wait::Again),
            None if pause.is_none() && has_newcomer() => WatchStep::Requeue(Wait::Again),
            None if now >= watch.store_at && !(seen.is_in_a_storm && pause.is_none()) => {
                self.set_pod_blockers(node, terms, false)?;
                watch.store_at = now + STORE_EVERY;
                WatchStep::Store(pause)
            }
            None => self.pause(watch, pause, node),
        }))
    }

    fn pause(&self, watch: &Watch, pause: Option<Pause>, node: &Node) -> WatchStep {
        let Some(Pause(replan_at)) = pause else { return WatchStep::Plan };
        let next_survey = Some(self.cursor.scratch.drain.survey.due_at).filter(|at| *at > self.now);
        let due = [replan_at, self.dead_node_limit(node), Some(watch.store_at), next_survey];
        WatchStep::Await(due.into_iter().flatten().fold(watch.ends_at, Timestamp::min))
    }

    fn send_round(&mut self, round: &Round, terms: DrainTerms) -> Flow {
        if self.actions.is_empty() {
            if !terms.assists() {
                self.back_out_for_claims_of(&self.waited_for(terms))?;
            }
            for drain in self.record.status.drain.iter_mut().filter(|_| round.asks_operators) {
                drain.asked_at = Some(self.now);
            }
            // Once a pod is gone, only the record knows which volumes to wait for, and what was done to it.
            if self.record_harm(round, terms) | (self.status().claim_count() != self.seen.stored_claims) {
                self.store(Store::BestEffort)?;
            }
        } else if let Some((Action::Store(store), _)) = self.actions.first() {
            self.store(*store)?;
        }
        // The calls in flight need time to end. A worker also has reads to make after them.
        let margin = seconds(if self.seen.is_in_a_storm && self.is_worker() { 3 } else { 2 });
        let last_start = self.seen.until - RESERVE - margin;
        // A call that is cut off has to be sent again, so intake's get all the time there is to note their answers.
        let cut_off_at = (!self.is_worker()).then(|| self.seen.until - RESERVE - seconds(1) / 5);
        let sending = Sending { last_start: last_start.min(self.now + seconds(12)), cut_off_at };
        self.act(Action::RemovePods { round: round.clone(), sending })
    }

    pub(in crate::retire) fn eviction_planner<T>(
        &self,
        pods: &[&Pod],
        terms: DrainTerms,
        ask: impl FnOnce(EvictionPlanner<'_>) -> T,
    ) -> T {
        let (seen, status, now) = (self.seen, self.status(), self.now);
        let remedies = seen.certain_rules().map(|rules| &rules.remedies);
        let terms = EvictionTerms {
            now,
            is_uncordoned: seen.known_node().is_some_and(|node| !node.unschedulable),
            deadline: self.deadline(),
            waits_from: status.completion_wait_since.or(status.started_at()).unwrap_or(now),
            // Someone else's drain has its own ways, and a dead node's pods complete nothing.
            waits_end_at: match self.runs_its_pods() && !terms.assists() {
                true => self.waits_end_at(),
                false => Some(now),
            },
            teardown: seen.in_teardown(now) && !terms.assists(),
            backs_out: status.is_back_out(),
            honours_do_not_disrupt: self.honours_do_not_disrupt(),
            delete_unready_after: remedies
                .and_then(|remedies| remedies.delete_unready_after)
                .map(|after| after.0),
        };
        let unbegun = Drain::begin(now);
        let drain = status.drain.as_ref().unwrap_or(&unbegun);
        let (pdbs, attempts, kept) =
            (seen.pods.pdbs(), &seen.failed_evictions, &self.cursor.scratch.drain.survey.kept);
        ask(EvictionPlanner { pods, pdbs, attempts, drain, rules: seen.certain_rules(), kept, terms })
    }

    /// A drain is worth watching after recent progress, and when a pod is about to end.
    fn is_moving(&self, terms: DrainTerms) -> bool {
        let is_near = |at: Timestamp| at + seconds(2) > self.now && at < self.now + IDLE_AFTER;
        self.status().drain.as_ref().is_some_and(|drain| self.now < drain.progress_at + IDLE_AFTER)
            || self.waited_for(terms).iter().any(|pod| pod.stops_by.is_some_and(is_near))
            || (self.is_hurried() && !self.cursor.scratch.drain.survey.kept.is_empty())
    }

    /// The next moment at which the plan changes by time alone. Plain retries can wait for the next reconcile.
    fn next_turn_of_events(&self, terms: DrainTerms) -> Option<Timestamp> {
        let attempts = &Default::default();
        self.eviction_planner(&self.waited_for(terms), terms, |planner| {
            EvictionPlanner { attempts, ..planner }.round().replan_at
        })
    }

    /// When to stop waiting for pods whose end no kubelet will confirm.
    pub(super) fn dead_node_limit(&self, node: &Node) -> Option<Timestamp> {
        let dead_since = match self.status().admitted_for() {
            Some(CauseKind::OtherDrain) => None,
            Some(CauseKind::Repair) => node.unready_since(),
            _ => node.silent_since(),
        }?;
        // The node's own clock may be anywhere.
        let dead_since = Some(dead_since).filter(|since| *since < self.now + minutes(1)).unwrap_or_default();
        Some(
            dead_since.max(self.status().drain.as_ref()?.started_at)
                + self.seen.limits().drain.dead_node_timeout.0,
        )
    }

    /// Ends the watch.
    fn give_up_on_dead_nodes_pods(&mut self) -> Option<WatchStep> {
        let drain = self.record.status.drain.as_mut().filter(|drain| !drain.dead_node)?;
        (drain.dead_node, drain.drained_at) = (true, Some(self.now));
        drain.lose(drain.remaining_pods.clone());
        let (left, names) = (drain.remaining, some_of(&drain.lost_pods));
        let message =
            format!("the kubelet is dead, so {} cannot be waited for: {names}", count(left as usize, "pod"));
        self.record.status.note(EntryKind::Forced, message, self.now).pods = Some(left);
        None
    }
}

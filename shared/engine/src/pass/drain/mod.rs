//! The one drain, whatever the cause: cordon, let traffic stop, evict, and wait for pods, volumes and targets.

mod evict;
mod extra_replica;
mod progress;
mod view;
mod waits;

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    blocker::Reason,
    drain::{Planner, Terms},
    hook::Deadline,
    marks::{self, Mark},
    minutes,
    objects::{Node, Pod},
    policy::Rules,
    record::{Capacity, CauseKind, Drain, EntryKind, Outcome, Phase},
    seconds,
};

use self::view::{Cache, View};
use super::{LOOK_EVERY, Pace, Pass, RESERVE, Wait};
use crate::{Api, ApiErrorKind, Result};

/// How long to watch before reading the record, the node and the account again.
const SLICE: SignedDuration = seconds(10);
/// After this long without progress, the drain waits in the queue and not in a billed function.
const IDLE_AFTER: SignedDuration = seconds(20);
/// How often progress alone is worth a write.
const SAVE_EVERY: SignedDuration = seconds(2);
/// How long a hook's drain waits for a cordon that fails.
const CORDON_PATIENCE: SignedDuration = seconds(20);
/// An admission webhook that hangs on the cordon must not use up a short notice.
const FORCED_CORDON_LIMIT: SignedDuration = seconds(4);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Something of ours holds the instance, and lets it go once pods, volumes and targets have left.
    Release,
    /// Nothing holds the instance, so only the pods are worth waiting for.
    Evacuate,
    /// Like `Release`, but any pod cancels the retirement instead of being evicted. The fresh read is left to
    /// the moment of termination.
    VerifyEmpty,
    /// Only the pods that an opt-in remedy can free. The node is someone else's to mark.
    Assist,
}

impl Pass<'_> {
    /// `None` means that a fresh read has just shown the cordoned node with nothing left to wait for.
    /// Where nothing is let go on the strength of it, that read may be a cached one.
    pub(super) async fn drain(&mut self, purpose: Purpose) -> Result<Option<Wait>> {
        let now = self.now();
        // With the policy unreadable the defaults give the limits, and allow no way past a PDB.
        let rules = self.rules().unwrap_or_default();
        let cache = self.use_of_cache(purpose);
        self.status_mut().drain.get_or_insert(Drain::begin(now));
        let cordoned = if purpose == Purpose::Assist { Ok(()) } else { self.close_node().await };
        if let Err(fault) = &cordoned {
            if fault.kind == ApiErrorKind::Conflict || !self.cannot_wait_for_cordon() {
                return Err(fault.clone());
            }
            self.note(EntryKind::Warning, "the node cannot be cordoned, and is drained all the same");
        }
        let Some(node) = self.node()?.cloned() else { return Ok(None) };
        let standing = self.read_standing(purpose).await;
        let asked_at = self.now();
        let mut view = View::read(&*self.engine.cluster, &node.name, cache).await?;
        if !view.is_fresh() {
            self.note_latency(asked_at);
        }
        self.count_pods(&view, purpose);
        if let Some(pod) =
            view.pods().find(|pod| pod.must_leave()).filter(|_| purpose == Purpose::VerifyEmpty)
        {
            let why = format!("pod {} arrived", pod.name);
            return self.withdraw(CauseKind::Empty, Outcome::Cancelled, &why).map(Some);
        }
        if !(view.is_fresh() || cache == Cache::IfVacant) || !self.waited_for(&view, purpose).is_empty() {
            if let Some(wait) = self.wait_for_traffic_to_stop(standing.as_ref(), &node, &rules) {
                return Ok(Some(wait));
            }
            if let Some(wait) = self.move_pods(&mut view, &node, purpose, &rules).await? {
                return Ok(Some(wait));
            }
        }
        if let Err(fault) = self.return_extra_replicas(&[]).await {
            tracing::warn!(%fault, "could not take an extra replica back yet");
        }
        let was_drained = self.was_drained();
        self.note_local_volumes(view.pods()).await;
        self.declare_drained(&view, &node, purpose);
        // Pods could still land on it, so it is let go no sooner than it has to be.
        if purpose != Purpose::Evacuate {
            cordoned?;
        }
        if !matches!(purpose, Purpose::Evacuate | Purpose::Assist)
            && let Some(wait) =
                self.wait_for_volumes_and_targets(&view, standing.as_ref(), &node, &rules).await?
        {
            return Ok(Some(wait));
        }
        let is_decisive = purpose == Purpose::Release || (purpose == Purpose::Evacuate && !was_drained);
        Ok((is_decisive && self.finds_livelier_node(&node).await?).then_some(Wait::Again))
    }

    /// A Node looks Ready for a while after its instance has registered under another name. If it had pods, they
    /// could not have stopped without a kubelet. If it had none, only a list of all Nodes can tell.
    async fn finds_livelier_node(&mut self, node: &Node) -> Result<bool> {
        let status = self.status();
        if status.termination.is_some() || status.drain.as_ref().is_some_and(|drain| drain.pods > 0) {
            return Ok(false);
        }
        let live = self.engine.cluster.find_node(self.id(), &[]).await;
        let is_another =
            live.as_ref().is_ok_and(|live| live.as_ref().is_some_and(|live| live.name != node.name));
        if is_another || live.is_err() {
            self.status_mut().drain.iter_mut().for_each(|drain| drain.drained_at = None);
            self.node = live;
        }
        self.node().map(|_| is_another)
    }

    /// The machine goes whether or not it is cordoned, so its pods must be told to stop.
    fn cannot_wait_for_cordon(&self) -> bool {
        let has_waited = |deadline: Deadline| {
            let patience = (deadline.at.duration_since(deadline.noticed_at) / 4).min(CORDON_PATIENCE);
            deadline.cause != CauseKind::TerminateHook || self.now() >= deadline.noticed_at + patience
        };
        self.is_interrupted() || self.status().involuntary_deadline().is_some_and(has_waited)
    }

    fn use_of_cache(&self, purpose: Purpose) -> Cache {
        let may_terminate = self.status().capacity.as_ref().is_some_and(Capacity::is_spendable);
        match (purpose, self.was_drained()) {
            (Purpose::Release | Purpose::Evacuate, false) => Cache::IfOccupied,
            (Purpose::Evacuate, true) if !may_terminate => Cache::IfVacant,
            (Purpose::VerifyEmpty, _) => Cache::IfVacant,
            _ => Cache::Never,
        }
    }

    fn was_drained(&self) -> bool {
        self.status().drain.as_ref().is_some_and(|drain| drain.drained_at.is_some())
    }

    async fn close_node(&mut self) -> Result<()> {
        let now = self.now();
        let is_open = self.node()?.is_some_and(|node| !node.unschedulable);
        let is_marked = self.node()?.is_some_and(|node| marks::ours(node).contains(&Mark::Retiring));
        // Whatever came while the node was open came in good faith.
        let restart = |drain: &mut Drain| (drain.started_at, drain.returns) = (now, Default::default());
        let status = self.status_mut();
        status.drain.iter_mut().filter(|drain| is_open && (is_marked || drain.pods == 0)).for_each(restart);
        let is_over = status.drain.as_ref().is_some_and(|drain| drain.drained_at.is_some());
        if status.phase != Phase::Draining && !(is_over && status.phase == Phase::Terminating) {
            status.phase = Phase::Draining;
            status.set_blockers(Vec::new(), now);
        }
        // Stored before the cordon, so that a sweep never finds a mark that no record accounts for.
        if is_open || !is_marked {
            self.save().await?;
        }
        if let Some((_, fault)) =
            self.slow_cordon.as_ref().filter(|(at, _)| is_open && now < *at + seconds(30))
        {
            return Err(fault.clone());
        }
        let limit = if self.status().is_involuntary() { FORCED_CORDON_LIMIT } else { seconds(60) };
        let (engine, asked_at) = (self.engine, self.now());
        let cordoned = engine.within(Api::Cluster, limit, self.cordon()).await;
        match &cordoned {
            Ok(()) => self.status_mut().drain.iter_mut().filter(|_| is_open).for_each(restart),
            Err(fault) if self.now() >= asked_at + limit => self.slow_cordon = Some((now, fault.clone())),
            Err(_) => {}
        }
        cordoned
    }

    /// Evicts and watches for one slice. `None`: no pod is left to wait for, by a fresh list.
    async fn move_pods(
        &mut self,
        view: &mut View,
        node: &Node,
        purpose: Purpose,
        rules: &Rules,
    ) -> Result<Option<Wait>> {
        let cluster = self.engine.cluster.clone();
        let slice_start = self.now();
        let slice_end =
            (slice_start + SLICE).min(self.until - RESERVE - seconds(3)).min(self.next_hook_duty());
        let written_off_at = self.dead_node_limit(node, rules);
        let (mut save_at, mut has_noted_volumes) = (self.now() + SAVE_EVERY, false);
        self.tend_extra_replicas(view, node, purpose).await?;
        loop {
            let pods = self.waited_for(view, purpose);
            if pods.is_empty() {
                if view.is_fresh() {
                    return Ok(None);
                }
                view.list_again(&*cluster).await?;
                self.count_pods(view, purpose);
                continue;
            }
            let round = self.with_planner(&pods, view, purpose, |planner| planner.round());
            let replan_at = round.replan_at;
            let has_work = !round.lanes.is_empty() || !round.deletions.is_empty();
            if has_work {
                if purpose != Purpose::Assist
                    && let Some(wait) = self.back_out_for_claims_of(&pods, rules).await?
                {
                    return Ok(Some(wait));
                }
                self.save_claims().await?;
                self.carry_out(round, view, node).await?;
            }
            if self.pace == Pace::Patient && !std::mem::replace(&mut has_noted_volumes, true) {
                self.note_local_volumes(view.pods()).await;
            }
            let now = self.now();
            if let Some(at) = written_off_at.filter(|at| now >= *at) {
                // Only a node that was read after its time ran out is written off.
                if at > slice_start {
                    return Ok(Some(Wait::Again));
                }
                self.write_pods_off();
                return Ok(None);
            }
            // Where nothing waits for the drain's end, it is not worth watching at other nodes' expense.
            let can_wait = self.is_strained
                && purpose == Purpose::Evacuate
                && self.waited_for(view, purpose).iter().all(|pod| pod.is_terminating());
            let rests_until = self
                .removals
                .throttled_until()
                .filter(|at| *at > now)
                .or(can_wait.then_some(now + LOOK_EVERY));
            let is_idle = !has_work && !self.is_moving(view, purpose) && !self.removals.has_calls_in_flight();
            if self.pace == Pace::Hurried || now >= slice_end || is_idle || rests_until.is_some() {
                self.explain(view, node, purpose, written_off_at, self.pace == Pace::Patient).await;
                let by_time = [self.next_turn_of_events(view, purpose), written_off_at].into_iter().flatten();
                let look_at = by_time.fold(rests_until.unwrap_or(now + LOOK_EVERY), Timestamp::min);
                let rests = rests_until.is_some() || (is_idle && self.pace == Pace::Patient);
                return Ok(Some(if rests { Wait::Until(look_at) } else { Wait::Again }));
            }
            if now >= save_at && !(self.is_strained && has_work) {
                self.explain(view, node, purpose, written_off_at, false).await;
                self.save().await?;
                self.flush_warnings().await;
                save_at = now + SAVE_EVERY;
            }
            if !has_work {
                let wake_at = [replan_at, written_off_at, Some(save_at)]
                    .into_iter()
                    .flatten()
                    .fold(slice_end, Timestamp::min);
                let change = view.await_change(&*cluster, &self.engine.clock, wake_at);
                let (changed, answers) = self.removals.while_waiting(change).await;
                for answer in answers {
                    self.removals.note(&answer, view.pdbs());
                    self.take_answer(answer, view, node);
                }
                changed?;
                self.count_pods(view, purpose);
            }
        }
    }

    fn with_planner<T>(
        &self,
        pods: &[&Pod],
        view: &View,
        purpose: Purpose,
        ask: impl FnOnce(Planner<'_>) -> T,
    ) -> T {
        let (unbegun, attempts) = (Drain::begin(self.now()), &self.removals.attempts);
        let drain = self.status().drain.as_ref().unwrap_or(&unbegun);
        ask(Planner { pods, pdbs: view.pdbs(), attempts, drain, terms: self.terms(purpose) })
    }

    fn terms(&self, purpose: Purpose) -> Terms {
        let (now, rules) = (self.now(), self.certain_rules());
        let remedies = rules.as_ref().map(|rules| &rules.remedies);
        let is_assisting = purpose == Purpose::Assist;
        Terms {
            now,
            is_uncordoned: self.node().is_ok_and(|node| node.is_some_and(|node| !node.unschedulable)),
            deadline: self.status().involuntary_deadline(),
            last_call: remedies.is_some_and(|remedies| remedies.last_call),
            teardown: self.in_teardown() && !is_assisting,
            honours_marks: self.honours_marks(),
            delete_unready_after: remedies
                .and_then(|remedies| remedies.delete_unready_after)
                .map(|after| after.0),
        }
    }

    fn waited_for<'v>(&self, view: &'v View, purpose: Purpose) -> Vec<&'v Pod> {
        // Holding a hook would not save pods that only come back. Their PDB is the one reason to try.
        let is_hooked = self.status().has(CauseKind::TerminateHook) && !self.is_interrupted();
        let drain = self.status().drain.as_ref().filter(|_| is_hooked);
        let is_left = |pod: &Pod| {
            drain.is_some_and(|drain| drain.keeps_returning(pod).is_some()) && !view.may_have_pdb(pod)
        };
        let pods = view.pods().filter(|pod| pod.must_leave() && !is_left(pod));
        pods.filter(|pod| purpose != Purpose::Assist || self.has_remedy_for(pod, view)).collect()
    }

    fn has_remedy_for(&self, pod: &Pod, view: &View) -> bool {
        let Some(remedies) =
            self.certain_rules().map(|rules| rules.remedies).filter(|r| r.assist_other_drains)
        else {
            return false;
        };
        let deployment = extra_replica::deployment_of(pod);
        let reason =
            view.surroundings(None, &[], self.now()).obstacle(pod, None).map(|blocker| blocker.reason);
        !pod.is_terminating()
            && (deployment.as_ref().is_some_and(|name| self.status().extra_replicas.contains(name))
                || (remedies.extra_replica && deployment.is_some() && reason == Some(Reason::PdbNeverAllows))
                || (remedies.delete_unready_after.is_some() && !pod.ready && reason.is_some()))
    }

    /// A drain is worth watching after recent progress, and when a pod is about to end or a deadline to bite.
    fn is_moving(&self, view: &View, purpose: Purpose) -> bool {
        let now = self.now();
        let is_near = |at: Timestamp| at + seconds(2) > now && at < now + IDLE_AFTER;
        self.status().drain.as_ref().is_some_and(|drain| now < drain.progress_at + IDLE_AFTER)
            || self.waited_for(view, purpose).iter().any(|pod| pod.stops_by.is_some_and(is_near))
    }

    /// The next moment at which the plan changes by time alone. Plain retries can wait for the next look.
    fn next_turn_of_events(&self, view: &View, purpose: Purpose) -> Option<Timestamp> {
        let attempts = &Default::default();
        self.with_planner(&self.waited_for(view, purpose), view, purpose, |planner| {
            Planner { attempts, ..planner }.round().replan_at
        })
    }

    /// When to stop waiting for pods whose end no kubelet will confirm.
    fn dead_node_limit(&self, node: &Node, rules: &Rules) -> Option<Timestamp> {
        let is_repair = self.status().admitted_for == Some(CauseKind::Repair);
        let dead_since = if is_repair { node.unready_since() } else { node.silent_since() }?;
        let drain = self
            .status()
            .drain
            .as_ref()
            .filter(|_| self.status().admitted_for != Some(CauseKind::OtherDrain))?;
        // The node's own clock may be anywhere.
        let dead_since =
            Some(dead_since).filter(|since| *since < self.now() + minutes(1)).unwrap_or_default();
        Some(dead_since.max(drain.started_at) + rules.drain.dead_node_timeout.0)
    }

    pub async fn node_has_pods(&self) -> Result<bool> {
        let Some(node) = self.node()? else { return Ok(false) };
        Ok(self.engine.cluster.pods_on(&node.name).await?.items.iter().any(Pod::must_leave))
    }
}

//! Notes what a voluntary drain evicts, and waits until it is Ready again.

use jiff::{SignedDuration, Timestamp};

use crate::{
    blocker::{Blocker, Reason, Step},
    objects::{Node, Pod},
    record::{EntryKind, EvictedWorkload, Outcome, Recovery},
    replicas::{Evictions, Replicas},
    retire::{Flow, Need, Planner, REQUEUE_AFTER, Wait, caught},
};

/// A workload that is not back, and why.
struct Shortfall {
    noted: EvictedWorkload,
    state: String,
}

impl Planner<'_> {
    fn recovery_timeout(&self) -> SignedDuration {
        self.seen.limits().drain.recovery_timeout.0
    }

    /// During the drain. `leaving` are the pods that have yet to be evicted, and `all` those of their workloads.
    pub(super) fn track_recovery(
        &mut self,
        recovery: &mut Recovery,
        leaving: &[&Pod],
        all: &[Pod],
        node: &Node,
    ) -> Flow {
        let Some(drain) = self.status().drain.clone().filter(|_| !self.recovery_timeout().is_zero()) else {
            return Ok(());
        };
        let is_here = |pod: &&Pod| !drain.is_latecomer(pod) && leaving.iter().any(|it| it.uid == pod.uid);
        for workload in leaving.iter().filter_map(|pod| pod.workload()) {
            if !recovery.workloads.iter().any(|noted| noted.workload == workload) {
                recovery.workloads.push(EvictedWorkload {
                    workload,
                    ready: 0,
                    on_node: 0,
                    revisions: Vec::new(),
                });
            }
        }
        let (mut open, mut short) = (Vec::new(), Vec::new());
        for mut noted in std::mem::take(&mut recovery.workloads) {
            let replicas = Replicas::of(&noted.workload, all);
            let here: Vec<_> = replicas.ready().filter(is_here).collect();
            let (ready, on_node) = (replicas.ready().count() as u32, here.len() as u32);
            if on_node >= noted.on_node {
                // None has gone yet, so whatever has changed is not this drain's doing.
                let mut revisions: Vec<_> = here.iter().filter_map(|pod| pod.revision().cloned()).collect();
                revisions.sort();
                revisions.dedup();
                open.extend((on_node > 0).then_some(EvictedWorkload { ready, on_node, revisions, ..noted }));
                continue;
            }
            noted.ready = noted.ready.max(ready);
            match self.shortfall(&noted, &replicas, noted.on_node - on_node, drain.progress_at)? {
                None if on_node == 0 && !replicas.iter().any(|pod| pod.node.as_ref() == Some(&node.name)) => {
                    self.note_ready_again(&noted, &replicas);
                    continue;
                }
                shortfall => short.extend(shortfall),
            }
            open.push(noted);
        }
        recovery.workloads = open;
        if self.now >= drain.progress_at + self.recovery_timeout() { self.back_out(&short) } else { Ok(()) }
    }

    fn shortfall(
        &self,
        noted: &EvictedWorkload,
        replicas: &Replicas<'_>,
        pods: u32,
        ended_at: Timestamp,
    ) -> Flow<Option<Shortfall>> {
        let ready = replicas.ready().count() as u32;
        let desired = if ready >= noted.ready { None } else { self.desired_replicas(&noted.workload)? };
        let began_at = self.status().drain.as_ref().map_or(ended_at, |drain| drain.started_at);
        if replicas.have_recovered(noted, desired, Evictions { began_at, ended_at, pods }, self.now) {
            return Ok(None);
        }
        let wanted = noted.ready.min(desired.unwrap_or(u32::MAX));
        let state = format!("{ready} of {wanted} Ready; {}", replicas.shortfall());
        Ok(Some(Shortfall { noted: noted.clone(), state }))
    }

    fn note_ready_again(&mut self, noted: &EvictedWorkload, replicas: &Replicas<'_>) {
        let mut ready_at: Vec<_> =
            replicas.ready().map(|pod| pod.ready_changed_at.unwrap_or(self.now)).collect();
        ready_at.sort();
        if let Some(at) = (noted.ready as usize).checked_sub(1).and_then(|last| ready_at.get(last)) {
            self.record.status.note_ready_again(&noted.workload, self.now.min(*at));
        }
    }

    /// After the drain. Pods on `drained` are about to go, and do not count.
    fn shortfalls(&mut self, drained: Option<&Node>, since: Timestamp) -> Flow<Vec<Shortfall>> {
        let noted = &self.status().recovery.workloads.clone();
        let workloads = noted.iter().map(|noted| noted.workload.clone()).collect();
        let all = self.read::<Vec<Pod>>(Need::PodsOf { workloads, in_a_hurry: false })?;
        let mut short = Vec::new();
        for noted in noted {
            let lasting =
                all.iter().filter(|pod| drained.is_none_or(|node| pod.node.as_ref() != Some(&node.name)));
            let replicas = Replicas::of(&noted.workload, lasting);
            match self.shortfall(noted, &replicas, noted.on_node, since)? {
                Some(shortfall) => short.push(shortfall),
                None => self.note_ready_again(noted, &replicas),
            }
        }
        self.record.status.recovery.workloads = short.iter().map(|it| it.noted.clone()).collect();
        if short.is_empty() {
            self.note(EntryKind::WorkloadsReady, "the workloads that were evicted are Ready again");
        }
        Ok(short)
    }

    fn failure(&self, short: &[Shortfall]) -> Option<String> {
        let (Shortfall { noted, state }, others) = short.split_first()?;
        let others = crate::text::some_of(others.iter().map(|it| &it.noted.workload));
        let others = if others.is_empty() { others } else { format!("; nor did {others}") };
        let timeout = self.seen.limits().drain.recovery_timeout;
        Some(format!("{} did not recover within {timeout}: {state}{others}", noted.workload))
    }

    /// Opens the node again, so that the pods can return to it.
    fn back_out(&mut self, short: &[Shortfall]) -> Flow {
        let Some(why) = self.failure(short) else { return Ok(()) };
        self.record.status.recovery.failure = Some(crate::text::clip(&why, 1_000));
        self.give_up(&why)
    }

    fn wait_for_recovery(&mut self, short: &[Shortfall], since: Timestamp, step: Step) -> Flow {
        let (now, limit) = (self.now, since + self.recovery_timeout());
        let blocker = |Shortfall { noted, state }: &Shortfall| {
            Blocker::new(Reason::WorkloadRecovering)
                .about(format!("{} to recover: {state}", noted.workload))
                .then(step, limit)
        };
        self.record.status.set_blockers(short.iter().map(blocker).collect(), now);
        Wait::Until(limit.min(
            now + (now.duration_since(since) / 4).clamp(SignedDuration::from_millis(500), REQUEUE_AFTER),
        ))
        .end()
    }

    fn awaits_recovery(&self) -> bool {
        let status = self.status();
        !status.recovery.workloads.is_empty()
            && !self.recovery_timeout().is_zero()
            && !status.is_urgent(self.now)
    }

    /// Only its termination makes the group launch the node that its pods may need.
    pub(super) fn goes_before_its_replacement(&self) -> bool {
        let surge = self.status().surge.as_ref();
        self.seen.lifecycle().is_some()
            && !surge.is_some_and(|it| it.is_usable() || it.replacement().is_some())
    }

    /// Done once every workload is back, or the instance has to go first.
    pub(in crate::retire) fn await_recovery(&mut self) -> Flow {
        let drained_at = self.status().drained_at();
        let applies =
            self.awaits_recovery() && self.protects_workloads() && !self.goes_before_its_replacement();
        let Some(since) = drained_at.filter(|_| applies) else { return Ok(()) };
        let short = self.shortfalls(self.seen.known_node(), since)?;
        if short.is_empty() || self.now >= since + self.recovery_timeout() {
            return self.back_out(&short);
        }
        self.wait_for_recovery(&short, since, Step::GiveUp)
    }

    /// Where nothing is left to back out to, the retirement still keeps its place in the budget.
    pub(in crate::retire) fn await_late_recovery(&mut self) -> Flow {
        let has_gone_ahead = self.status().outcome().is_some_and(|it| it.left() || it == Outcome::Recovered);
        if !self.awaits_recovery() || !has_gone_ahead || self.seen.in_teardown(self.now) {
            return Ok(());
        }
        if !self.is_worker() {
            return Wait::Again.end();
        }
        let since = *self.record.status.recovery.waiting_since.get_or_insert(self.now);
        let is_overdue = self.now >= since + self.recovery_timeout();
        let failure = match caught(self.shortfalls(None, since))? {
            Ok(short) if short.is_empty() || is_overdue => self.failure(&short),
            Ok(short) => return self.wait_for_recovery(&short, since, Step::ReportUnrecovered),
            Err(error) if is_overdue => {
                let workloads = self.status().recovery.workloads.iter().map(|noted| &noted.workload);
                Some(format!("{} could not be seen to recover: {error}", crate::text::some_of(workloads)))
            }
            Err(error) => return Err(error.into()),
        };
        failure.iter().for_each(|why| self.record.status.report_unrecovered(why, self.now));
        Ok(())
    }
}

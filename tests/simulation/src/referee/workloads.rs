//! Whether voluntary retirements leave workloads serving, judged by the Ready pods that the world has.

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId, Timestamp, annotations, minutes, node_changes,
    objects::{Pod, WorkloadRef},
    policy::PodAction,
    record::{CauseKind, Outcome, Retirement},
};

use super::{FRESH, Referee, Safety, Truth};

#[derive(Default)]
pub(super) struct Ledger {
    /// What each retirement has evicted, and the world has not had Ready again since.
    debts: BTreeMap<(InstanceId, WorkloadRef), Debt>,
    workloads: BTreeMap<WorkloadRef, Course>,
    /// Since when each instance's node has had a hold.
    held_since: BTreeMap<InstanceId, Timestamp>,
}

struct Debt {
    /// How many were Ready just before the first eviction.
    ready: usize,
    at: Timestamp,
}

/// What has happened to one workload.
#[derive(Default)]
struct Course {
    /// Its desired size and its revision.
    spec: (u32, Option<String>),
    ready: Vec<String>,
    /// When it last lost a Ready pod or was changed, and by which voluntary retirement if it was by one.
    upsets: Vec<(Timestamp, Option<InstanceId>)>,
    /// When a pod last became Ready.
    gained_at: Option<Timestamp>,
}

fn serving<'a>(workload: &'a WorkloadRef, truth: &Truth<'a>) -> impl Iterator<Item = &'a Pod> + use<'a> {
    truth.cluster.pods_in(&workload.namespace).filter(|pod| workload.owns(pod) && pod.is_serving())
}

impl Referee {
    /// Only maintenance that is near, or a node that no longer runs its pods, lifts rule 11 from voluntary work.
    fn must_protect(&self, id: &InstanceId, truth: &Truth) -> bool {
        let is_voluntary = self.admitted_for(id).is_some_and(CauseKind::is_voluntary);
        is_voluntary
            && !self.is_forced_out(id, truth)
            && !self.is_pressed(id, truth)
            && !self.lately(id).unready.is_recent(self.now)
    }

    pub(super) fn is_pressed(&self, id: &InstanceId, truth: &Truth) -> bool {
        let is_near = |at: Timestamp| at < self.now + minutes(61);
        let was_told = self.notices_of(id).any(|told| told.notice.cause().deadline.is_some_and(is_near));
        was_told
            || self.lately(id).near_maintenance
            || self.teardown_at.is_some()
            || truth.account.group_of(id).is_some_and(|it| it.group.is_torn_down())
    }

    /// No other Ready pod of its workload is on a node that stays.
    pub(super) fn may_be_kept(&self, pod: &Pod, truth: &Truth) -> bool {
        let Some(workload) = pod.workload() else { return false };
        let stays = |pod: &Pod| {
            pod.node
                .as_ref()
                .and_then(|node| truth.cluster.host(node))
                .is_some_and(|host| !node_changes::is_retiring(&host.node))
        };
        let has_several = truth.cluster.workload(&workload).is_some_and(|it| it.scale.replicas > 1);
        let has_just_grown =
            self.is_recent(self.workloads.workloads.get(&workload).and_then(|course| course.gained_at));
        has_several && (has_just_grown || !serving(&workload, truth).any(stays))
    }

    /// Whether anything but this retirement has changed the workload, or cost it a Ready pod.
    fn was_upset_since(
        &self,
        workload: &WorkloadRef,
        since: Timestamp,
        by: impl Fn(Option<&InstanceId>) -> bool,
    ) -> bool {
        let upsets = self.workloads.workloads.get(workload).into_iter().flat_map(|course| &course.upsets);
        upsets.into_iter().any(|(at, id)| *at >= since && by(id.as_ref()))
    }

    pub(super) fn watch_workloads(&mut self, truth: &Truth) {
        let now = self.now;
        for found in truth.cluster.workloads() {
            let Some(workload) = found.template.workload() else { continue };
            let ready: Vec<_> = serving(&workload, truth).map(|pod| pod.uid.clone()).collect();
            let spec = (found.scale.replicas, found.template.revision().cloned());
            let course = self.workloads.workloads.entry(workload).or_insert_with(|| Course {
                spec: spec.clone(),
                ready: ready.clone(),
                ..Course::default()
            });
            if course.spec != spec || course.ready.iter().any(|uid| !ready.contains(uid)) {
                course.upsets.push((now, None));
            }
            if ready.iter().any(|uid| !course.ready.contains(uid)) {
                course.gained_at = Some(now);
            }
            (course.spec, course.ready) = (spec, ready);
        }
        self.workloads.debts.retain(|(id, workload), debt| {
            let node = truth.cluster.node_of(id).filter(|node| node.unschedulable).map(|node| &node.name);
            let lasting = serving(workload, truth).filter(|pod| node.is_none() || pod.node.as_ref() != node);
            lasting.count()
                < debt.ready.min(truth.cluster.workload(workload).map_or(0, |it| it.scale.replicas) as usize)
        });
        let held = truth.cluster.nodes().filter(|node| annotations::holds(node).next().is_some());
        let earlier = std::mem::take(&mut self.workloads.held_since);
        let since = |id: &InstanceId| (id.clone(), earlier.get(id).copied().unwrap_or(now));
        self.workloads.held_since = held
            .filter_map(|node| node.instance.as_ref().filter(|id| truth.cluster.node_of(id) == Some(node)))
            .map(since)
            .collect();
    }

    pub(super) fn evict(&mut self, given: &Pod, truth: &Truth) {
        let Some(id) = self.disturb(given, truth) else { return };
        let Some(pod) = truth.cluster.pod(&given.name).filter(|pod| !pod.is_terminating()) else { return };
        if truth.cluster.refusal(&pod.name).is_some() || !self.must_protect(&id, truth) {
            return;
        }
        self.watch_workloads(truth);
        self.require_rules(&id, pod, truth);
        let Some(workload) = pod.workload().filter(|_| pod.is_serving()) else { return };
        let (ready, now) = (serving(&workload, truth).count(), self.now);
        let desired = truth.cluster.workload(&workload).map_or(0, |it| it.scale.replicas);
        // No read can rule out what happens just before the write.
        let is_new = pod.ready_changed_at.is_some_and(|at| self.is_recent(Some(at)));
        let is_surprise = is_new || self.was_upset_since(&workload, now - FRESH, |by| by.is_none());
        if ready == 1 && desired > 1 && !is_surprise {
            self.report(
                Safety::WorkloadsSurvive,
                format_args!("evicted {}, the last Ready pod of {workload}", pod.name),
            );
        }
        let Some(course) = self.workloads.workloads.get_mut(&workload) else { return };
        course.ready.retain(|uid| *uid != pod.uid);
        course.upsets.push((now, Some(id.clone())));
        let has_just_grown = course.gained_at.is_some_and(|at| now <= at + FRESH);
        let is_stray = pod
            .node
            .as_ref()
            .and_then(|node| truth.cluster.host(node))
            .zip(truth.cluster.resident(&pod.name));
        let is_stray =
            is_stray.is_some_and(|(host, it)| self.marks.came_after_cordon(&host.node, it.started_at));
        let is_rolled = truth
            .cluster
            .pods_in(&workload.namespace)
            .any(|it| workload.owns(it) && it.detached.is_none() && it.revision() != pod.revision());
        if !(has_just_grown || is_stray || (is_rolled && pod.detached.is_none())) {
            // A pod and the copy that was started for it count once.
            let began_at = self.admissions.get(&id).map_or(now, |admission| admission.at);
            let has_copy =
                pod.detached.is_some() && serving(&workload, truth).any(|it| it.created_at > began_at);
            let ready = ready - usize::from(has_copy);
            self.workloads.debts.entry((id, workload)).or_insert(Debt { ready, at: now });
        }
    }

    fn require_rules(&mut self, id: &InstanceId, pod: &Pod, truth: &Truth) {
        let rules = truth.rules(id);
        let (treatment, now) = (rules.treatment(pod), self.now);
        let is_lower = |other: &Pod| {
            let theirs = rules.treatment(other);
            other.must_leave()
                && theirs.action != PodAction::Skip
                && !other.is_critical()
                && theirs.order.unwrap_or(0) < treatment.order.unwrap_or(0)
                && truth.cluster.resident(&other.name).is_some_and(|it| now > it.started_at + FRESH)
        };
        let began_at = self.admissions.get(id).map_or(now, |admission| admission.at);
        let broken = match treatment.action {
            _ if self.admitted_for(id) == Some(CauseKind::OtherDrain) || pod.is_critical() => None,
            PodAction::Skip => Some("it is to be skipped"),
            PodAction::WaitForCompletion
                if pod.created_at < began_at && now + FRESH < pod.created_at + treatment.max_wait =>
            {
                Some("it is to be left to complete")
            }
            _ if truth.cluster.pods_on(pod.node.as_deref().unwrap_or_default()).any(is_lower) => {
                Some("a pod of a lower order is there")
            }
            _ => None,
        };
        if let Some(why) = broken {
            self.report(Safety::WorkloadsSurvive, format_args!("evicted {} although {why}", pod.name));
        }
    }

    pub(super) fn set_detached(&mut self, pod: &Pod, is_detached: bool, truth: &Truth) {
        if !is_detached || self.disturb(pod, truth).is_none() {
            return;
        }
        let has_one_writer = pod
            .claim_names()
            .any(|claim| truth.cluster.volumes.get(&claim).is_some_and(|it| it.single_writer));
        let deployment = pod.deployment().and_then(|name| truth.cluster.deployment(&name));
        if has_one_writer || deployment.is_none_or(|deployment| deployment.recreate) {
            self.report(Safety::WorkloadsSurvive, format_args!("had a second copy of {} started", pod.name));
        }
    }

    /// What this retirement has evicted and is still not Ready, with nothing else to blame.
    fn unrecovered(&self, id: &InstanceId, truth: &Truth) -> Option<WorkloadRef> {
        let since = self.admissions.get(id).map(|admission| admission.at).max(self.record_lost_at(id))?;
        let debts = self.workloads.debts.iter().filter(|((of, _), debt)| of == id && debt.at >= since);
        let mut own = debts.filter(|((_, workload), debt)| {
            !self.was_upset_since(workload, debt.at - FRESH, |by| by != Some(id))
        });
        let is_waited_for =
            !truth.rules(id).drain.recovery_timeout.0.is_zero() && !self.is_pressed(id, truth);
        own.next().filter(|_| is_waited_for).map(|((_, workload), _)| workload.clone())
    }

    /// The instance is about to be terminated, or its Node deleted. `has_successor`: its pods need not wait for that.
    pub(super) fn require_recovered(&mut self, id: &InstanceId, has_successor: bool, truth: &Truth) {
        if let Some(workload) =
            self.unrecovered(id, truth).filter(|_| has_successor && self.must_protect(id, truth))
        {
            self.report(Safety::WorkloadsSurvive, format_args!("ended {id} before {workload} had recovered"));
        }
        let is_held = self.workloads.held_since.get(id).is_some_and(|since| self.now > *since + FRESH * 2);
        if is_held
            && self.admitted_for(id).is_some()
            && !self.is_forced_out(id, truth)
            && !self.is_pressed(id, truth)
        {
            self.report(Safety::WorkloadsSurvive, format_args!("ended {id} although it has a hold"));
        }
    }

    /// The attempt finishes, and so gives up its place in the budget.
    pub(super) fn check_recovery_reported(
        &mut self,
        Retirement { instance: id, status, .. }: &Retirement,
        truth: &Truth,
    ) {
        let is_reported = status.outcome != Some(Outcome::Drained);
        if let Some(workload) = self.unrecovered(id, truth).filter(|_| !is_reported) {
            self.report(
                Safety::WorkloadsSurvive,
                format_args!("recorded {id} as Drained, and {workload} has not recovered"),
            );
        }
        self.workloads.debts.retain(|(of, _), _| of != id);
    }

    pub(super) fn leftover_pods(&mut self, truth: &Truth) {
        let has_node = |pod: &&Pod| pod.node.as_ref().is_some_and(|node| truth.cluster.host(node).is_some());
        for pod in truth
            .cluster
            .pods()
            .filter(|pod| pod.detached.is_some() && !pod.is_terminating())
            .filter(has_node)
        {
            self.report(Safety::ExactUndo, format_args!("left {} without its ReplicaSet", pod.name));
        }
    }
}

/// The policy lets it go with its machine.
pub(super) fn is_skipped(pod: &Pod, id: &InstanceId, truth: &Truth) -> bool {
    let may_be = pod.action.is_some() || !truth.cluster.policy.rules.workloads.is_empty();
    may_be && truth.rules(id).treatment(pod).action == PodAction::Skip
}

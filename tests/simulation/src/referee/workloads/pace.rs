//! No drain is harsher than the workload's own rolling update: its pace, its last pod, and a single replica.

use offramp_core::{
    Amount, SignedDuration, Timestamp,
    kubernetes::{Pod, UpdateStrategy, WorkloadRef},
    minutes,
    policy::PodAction,
    seconds,
};
use offramp_engine::ApiErrorKind;
use offramp_sim::cluster::Workload;

use super::{Cause, evictions::Eviction, pods_of, ready};
use crate::{
    InjectedFault,
    referee::{
        Allowance, CLOCK_SKEW, Case, Check, FRESH, Referee, Truth,
        drains::ROUNDING,
        rulebook::{self, WarmUp},
    },
};

/// A workload's needs hold a pod until this long before its grace period has to begin.
pub(super) const HOLD_MARGIN: SignedDuration = seconds(20);
/// A successor that no node has taken by then may be given up.
pub(super) const HOMELESS_AFTER: SignedDuration = seconds(20);

/// The workload of a Ready pod that is being evicted.
struct Service<'a> {
    name: &'a WorkloadRef,
    spec: &'a Workload,
    size: usize,
    warm_up: WarmUp,
    /// Its other Ready pods.
    others: Vec<&'a Pod>,
}

impl Service<'_> {
    /// How many pods its own update takes down at once, and at least one.
    fn most_down(&self) -> usize {
        let most = match (self.name.kind.as_str(), self.spec.strategy) {
            ("Deployment", _) if self.spec.scale.recreate => self.size,
            ("Deployment", UpdateStrategy::RollingUpdate { max_unavailable, .. }) => {
                rulebook::share(max_unavailable, self.size)
            }
            ("StatefulSet", _) => 1,
            _ => self.size / 4,
        };
        most.max(1)
    }

    /// Its own rollout starts a new pod before it stops an old one.
    fn overlaps(&self, pod: &Pod, truth: &Truth) -> bool {
        let is_none = |amount| matches!(amount, Amount::Count(0) | Amount::Percent(0));
        let surges = matches!(self.spec.strategy, UpdateStrategy::RollingUpdate { max_surge, .. } if !is_none(max_surge));
        let asks_first = truth
            .cluster
            .pdbs()
            .any(|it| rulebook::covers(it, pod) && it.max_unavailable.is_some_and(is_none));
        // Its own rollout could place no second pod either.
        let fills_the_only_domain =
            pod.placement.neighbours.iter().flat_map(|it| &it.apart_from).any(|term| {
                let own = truth.node_under(pod).and_then(|node| node.labels.get(&term.topology_key));
                rulebook::picks(&term.selector, pod)
                    && truth.cluster.nodes().all(|node| node.labels.get(&term.topology_key) == own)
            });
        surges && !asks_first && !fills_the_only_domain && super::may_run_twice(pod, truth)
    }
}

impl Referee {
    pub(super) fn require_pace(&mut self, eviction @ Eviction { id, pod, .. }: Eviction, truth: &Truth) {
        // A pod that has come back to the cordoned node only stands in its successor's way.
        let name =
            rulebook::workload_of(pod).filter(|_| rulebook::is_ready(pod) && !self.is_latecomer(pod, truth));
        let Some((name, spec)) = name.as_ref().and_then(|name| Some((name, truth.cluster.workload(name)?)))
        else {
            return;
        };
        let service = &Service {
            name,
            spec,
            size: spec.scale.replicas as usize,
            warm_up: WarmUp { min_ready: spec.min_ready, settle_time: truth.rules(id).drain.settle_time.0 },
            others: ready(name, truth).filter(|other| other.uid != pod.uid).collect(),
        };
        if self.is_waiting_in_vain(eviction, service, truth) {
            self.workloads.courses.entry(name.clone()).or_default().waited_in_vain =
                Some((id.clone(), self.now));
        }
        self.require_enough_serving(eviction, service, truth);
        self.require_another_settled(eviction, service, truth);
    }

    fn case_of_need(
        &self,
        check: Check,
        Eviction { id, pod, .. }: Eviction,
        service: &Service,
        truth: &Truth,
    ) -> Case {
        // One round's evictions are decided together, and its first may take the successor that had failed.
        let in_vain = self.workloads.courses.get(service.name).and_then(|it| it.waited_in_vain.as_ref());
        let is_in_vain = in_vain.is_some_and(|(of, at)| of == id && self.now < *at + seconds(1));
        // No read can rule out what happens just before the write.
        let is_surprise = self.is_recent(pod.ready_changed_at)
            || self.is_recent(self.duties.pdb_deleted_at)
            || self
                .was_upset_since(service.name, self.now - FRESH, |cause| !matches!(cause, Cause::Drain(_)));
        check
            .unless(self.is_out_of_time(id, pod, HOLD_MARGIN, truth), Allowance::OutOfTime)
            .excused_by(self.release(id, truth))
            .unless(is_surprise, Allowance::JustChanged)
            .unless(is_in_vain, Allowance::WaitCannotHelp)
    }

    /// A drain that cannot back out has given a successor its whole time, or successors have only its own node or none.
    fn is_waiting_in_vain(
        &self,
        Eviction { id, pod, is_by_choice }: Eviction,
        service: &Service,
        truth: &Truth,
    ) -> bool {
        let Some(began_at) = self.drain_began_at(id, pod, truth).filter(|_| !is_by_choice) else {
            return false;
        };
        // The engine may have read the pods at any time that still counts as fresh.
        let waiting_since = |read_at: Timestamp| {
            let is_unsettled = |it: &&Pod| {
                !rulebook::is_stopping(it) && service.warm_up.settled_from(it).is_none_or(|at| at > read_at)
            };
            let since = pods_of(service.name, truth).filter(is_unsettled).map(|it| it.created_at).min();
            since.map_or(began_at, |at| at.max(began_at))
        };
        let since = waiting_since(self.now - FRESH).min(waiting_since(self.now + CLOCK_SKEW));
        let patience =
            Some(truth.rules(id).drain.recovery_timeout.0).filter(|it| !it.is_zero()).unwrap_or(minutes(10));
        let is_shut =
            |id| self.lately(id).closed.is_recent(self.now) || self.lately(id).unready.is_recent(self.now);
        pods_of(service.name, truth).any(|it| it.node == pod.node && self.is_latecomer(it, truth))
            || self.now + ROUNDING >= since + patience + service.warm_up.settle_time
            || (self.lately(id).group_at_zero.is_recent(self.now)
                && truth.cluster.nodes().filter_map(|node| node.instance.as_ref()).all(is_shut))
    }

    /// With a PDB, as many serve as that asks for. Without, no more are down than the owner's strategy allows.
    fn require_enough_serving(
        &mut self,
        eviction @ Eviction { pod, .. }: Eviction,
        service: &Service,
        truth: &Truth,
    ) {
        let serves = |pod: &Pod, by: Timestamp| service.warm_up.serving_from(pod).is_some_and(|at| at <= by);
        let mut pdbs = truth.cluster.pdbs().filter(|pdb| rulebook::covers(pdb, pod));
        let floor = pdbs
            .next()
            .map_or(service.size.saturating_sub(service.most_down()), |pdb| pdb.desired_healthy as usize);
        // A workload that was short when a successor was started is to be left no shorter.
        let floor =
            self.workloads.serving_when_detached.get(&pod.uid).map_or(floor, |before| floor.min(*before));
        if floor == 0 || !serves(pod, self.now - FRESH) {
            return;
        }
        let left = service
            .others
            .iter()
            .filter(|it| it.node == pod.node || serves(it, self.now + CLOCK_SKEW))
            .count();
        self.forbid(
            self.case_of_need(Check::PaceIsKept, eviction, service, truth),
            left < floor,
            format_args!(
                "evicted {}, which leaves {} with {left} pods serving and not {floor}",
                pod.name, service.name
            ),
        );
    }

    /// The last pod that can be trusted stays until another has settled where it will last.
    fn require_another_settled(
        &mut self,
        eviction @ Eviction { id, pod, .. }: Eviction,
        service: &Service,
        truth: &Truth,
    ) {
        let asks_for_no_overlap =
            matches!(truth.wishes(id, pod).action, PodAction::Evict | PodAction::WaitForCompletion);
        let is_free = service.most_down() >= service.size && service.warm_up.settle_time.is_zero();
        let case = match service.size {
            1 if service.overlaps(pod, truth) && !asks_for_no_overlap => self
                .case_of_need(Check::SuccessorComesFirst, eviction, service, truth)
                .unless(self.has_overlap_failed(eviction, service, truth), Allowance::OverlapFailed),
            2.. if !is_free => self.case_of_need(Check::LastPodStays, eviction, service, truth),
            _ => return,
        };
        let is_drained_by_another = |other: &Pod| {
            let node =
                truth.node_under(other).filter(|node| node.unschedulable && !self.marks.is_closed(node));
            let host = node.and_then(|node| node.instance.as_ref()).filter(|host| *host != id);
            host.is_some_and(|host| self.lately(host).closed.has_lasted(FRESH, self.now))
        };
        // A pod that has yet to settle itself is no better than one that has served for as long.
        let by = service.warm_up.settled_from(pod).unwrap_or(self.now).max(self.now) + CLOCK_SKEW;
        let takes_over = |other: &&Pod| {
            service.warm_up.settled_from(other).is_some_and(|at| at <= by) && !is_drained_by_another(other)
        };
        self.forbid(
            case,
            !service.others.iter().any(takes_over),
            format_args!("evicted {} before another pod of {} had settled", pod.name, service.name),
        );
    }

    /// Starting a successor was refused, a quota left no room for one, or it got no node or the same one.
    fn has_overlap_failed(
        &self,
        Eviction { id, pod, is_by_choice }: Eviction,
        service: &Service,
        truth: &Truth,
    ) -> bool {
        let since = self.drain_began_at(id, pod, truth).unwrap_or(self.now) - FRESH;
        let was_refused = self.failures_of(id, since).any(|it| {
            it.fault == InjectedFault::Fail(ApiErrorKind::Refused)
                && matches!(it.call, "set_detached" | "owner" | "node" | "change_node")
        });
        let course = self.workloads.courses.get(service.name);
        let (long_homeless_at, at_quota) =
            course.map(|it| (it.long_homeless_at, it.at_quota)).unwrap_or_default();
        let admitted_at = self.admissions.get(id).map(|it| it.at - FRESH);
        let was_raised_for_it =
            self.capacity.raised_for.iter().any(|(of, at)| of == id && *at >= admitted_at);
        let is_known_to_go = self
            .notices_of(id)
            .any(|it| it.notice.cause().kind.is_involuntary() && it.arrives_at + FRESH < self.now);
        let has_no_node = (is_by_choice || (self.admitted_for(id).is_some() && !is_known_to_go))
            && long_homeless_at >= Some(since)
            && !(was_raised_for_it
                && truth.group_name(id).is_some_and(|group| self.capacity.is_raised(group)));
        let has_come_back = truth
            .cluster
            .removals
            .iter()
            .any(|it| it.bound_at >= since && it.pod.node == pod.node && it.pod.owner == pod.owner);
        was_refused
            || has_no_node
            || has_come_back
            || at_quota.within(self.now.duration_since(since), self.now)
            || truth.node_under(pod).is_some_and(|node| !node.unschedulable)
    }

    /// Counts what serves as a successor is started for this pod.
    pub(super) fn note_detached(&mut self, pod: &Pod, truth: &Truth) {
        let Some(name) = rulebook::workload_of(pod) else { return };
        let Some(spec) = truth.cluster.workload(&name) else { return };
        let warm_up =
            WarmUp { min_ready: spec.min_ready, settle_time: truth.cluster.policy.rules.drain.settle_time.0 };
        let serves = |it: &&Pod| {
            it.node == pod.node || warm_up.serving_from(it).is_some_and(|at| at <= self.now - FRESH)
        };
        let earlier =
            pods_of(&name, truth).filter_map(|it| self.workloads.serving_when_detached.get(&it.uid));
        let serving = earlier.copied().fold(ready(&name, truth).filter(serves).count(), usize::min);
        self.workloads.serving_when_detached.insert(pod.uid.clone(), serving);
    }
}

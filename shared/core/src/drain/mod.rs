//! The planner for one node: which pods to evict now, which to delete, and which to leave for later.

mod progress;
pub mod replicas;
mod rules;
mod turns;
mod verdict;

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
pub use turns::{Candidate, Turn, Turns};
pub use verdict::{Pace, PodFacts, Verdict, second_copy_objection};

use crate::{
    Amount, CauseKind,
    basics::time::bounded,
    kubernetes::{Deployment, Eviction, ObjectName, Pdb, Pod, PodPhase, Refusal},
    policy::Rules,
    record::{
        Drain,
        blocker::{Blocker, Reason, Step, diagnosis::Surroundings},
        hook::Deadline,
    },
    seconds,
};

/// The time allowed for a late wake-up between last call and the grace period that must follow it.
const LAST_CALL_MARGIN: SignedDuration = seconds(10);
/// How long before the deadline a pod that is deleted at last call stops, so that its end is seen. The kubelet adds 2 s
/// to a grace period that a preStop hook has used up.
const STOP_MARGIN: SignedDuration = seconds(5);

/// How often an eviction is asked for under a PDB that never allows one. Admission webhooks see it before the PDB
/// does, and some operators move a pod only then.
const ASK_EVERY: SignedDuration = seconds(30);

/// The rules of one drain at one moment.
#[derive(Debug, Clone, Copy)]
pub struct EvictionTerms {
    pub now: Timestamp,
    /// New pods can still land on the node, because the cordon failed.
    pub is_uncordoned: bool,
    pub deadline: Option<Deadline>,
    /// When the waits for pods to complete began.
    pub waits_from: Timestamp,
    /// When rules stop holding pods back.
    pub waits_end_at: Option<Timestamp>,
    /// Until when a failed read of the rules or the workloads is tried again. Only last call does not wait for that.
    pub retries_until: Option<Timestamp>,
    pub teardown: bool,
    /// The node is a replacement on which moved pods have not settled.
    pub backs_out: bool,
    pub honours_do_not_disrupt: bool,
    pub delete_unready_after: Option<SignedDuration>,
}

/// The latest refusal of a pod's eviction.
#[derive(Debug, Clone)]
pub struct FailedEviction {
    pub refusal: Refusal,
    pub at: Timestamp,
    /// The version of its PDB at the refusal. A new version is worth a new try at once.
    pub pdb_version: Option<String>,
    /// It was a deletion that failed, so the next one waits as an eviction would.
    pub was_deletion: bool,
    /// The call is slow and has not ended yet, so it is not sent again.
    pub in_flight: bool,
}

/// The only ways past a PDB.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bypass {
    LastCall,
    Teardown,
    Unready,
    BackOut,
    Annotated,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Deletion {
    pub pod: Pod,
    pub grace: SignedDuration,
    pub bypass: Bypass,
}

/// One call that tells a pod to stop.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Removal {
    Evict(Pod),
    Delete(Deletion),
}

impl Removal {
    pub fn pod(&self) -> &Pod {
        match self {
            Self::Evict(pod) | Self::Delete(Deletion { pod, .. }) => pod,
        }
    }

    /// Whether the rest of its lane would get the same refusal from their PDB.
    pub fn ends_lane(&self, answer: &Eviction) -> bool {
        *answer == Eviction::Refused(Refusal::Pdb) && self.pod().ready
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Round {
    /// The evictions, in lanes that run in parallel. Pods under one PDB share a lane, since they contend for it.
    pub lanes: Vec<Vec<Pod>>,
    pub deletions: Vec<Deletion>,
    /// Some of its evictions are sure to be refused by a PDB; see [`ASK_EVERY`].
    pub asks_operators: bool,
    /// When time alone will change this plan.
    pub replan_at: Option<Timestamp>,
}

pub struct EvictionPlanner<'a> {
    /// The pods that are still waited for.
    pub pods: &'a [&'a Pod],
    pub pdbs: &'a [Pdb],
    pub attempts: &'a BTreeMap<String, FailedEviction>,
    pub drain: &'a Drain,
    /// The policy's rules, if they are known for certain. Without them there is no last call.
    pub rules: Option<&'a Rules>,
    /// The pods that stay for their workload's sake, by UID.
    pub kept: &'a BTreeMap<String, Blocker>,
    pub terms: EvictionTerms,
}

impl EvictionPlanner<'_> {
    pub fn round(&self) -> Round {
        let mut round = Round::default();
        let mut lanes_by_pdb: BTreeMap<&ObjectName, Vec<Pod>> = BTreeMap::new();
        let (mut later, first_order) = (Vec::new(), self.first_order());
        for &pod in self.pods.iter().filter(|pod| !pod.is_terminating()) {
            later.extend([self.last_call_at(pod), self.critical_goes_at(pod), self.delete_unready_at(pod)]);
            if let Some(blocker) = self.held_back(pod, first_order) {
                later.push(blocker.next.map(|next| next.at));
                continue;
            }
            let pdb = sole_pdb(pod, self.pdbs);
            let is_closed = pdb.filter(|_| counts_as_healthy(pod)).is_some_and(|pdb| {
                let taken =
                    lanes_by_pdb.get(&pdb.name).map_or(0, |lane| lane.iter().filter(|p| p.ready).count());
                !pdb.observed || pdb.allowed as usize <= taken
            });
            let retry_at = self.attempts.get(&pod.uid).and_then(|attempt| attempt.retry_at(pdb));
            later.push(retry_at);
            // Creation times are whole seconds, so until the next one a pod that came back looks like an old one.
            let told_apart_at = pod.created_at + seconds(1);
            if ignores_cordon(pod)
                && pod.created_at <= self.drain.started_at
                && self.terms.now < told_apart_at
            {
                later.push(Some(told_apart_at));
                continue;
            }
            if is_closed || retry_at.is_some_and(|at| self.terms.now < at) {
                let has_just_failed = self.attempts.get(&pod.uid).is_some_and(|attempt| attempt.was_deletion)
                    && retry_at.is_some_and(|at| self.terms.now < at);
                let is_to_ask = is_closed
                    && pdb.is_some_and(Pdb::never_allows)
                    && retry_at.is_none_or(|at| self.terms.now >= at)
                    && self.drain.asked_at.is_none_or(|at| !(at..at + ASK_EVERY).contains(&self.terms.now));
                match self.deletion(pod) {
                    Some(deletion) => round.deletions.extend((!has_just_failed).then_some(deletion)),
                    None if is_to_ask => {
                        round.asks_operators = true;
                        round.lanes.push(vec![pod.clone()]);
                    }
                    None => {}
                }
            } else if let Some(pdb) = pdb {
                lanes_by_pdb.entry(&pdb.name).or_default().push(pod.clone());
            } else {
                round.lanes.push(vec![pod.clone()]);
            }
        }
        round.lanes.splice(..0, lanes_by_pdb.into_values());
        round.replan_at = later.into_iter().flatten().filter(|at| *at > self.terms.now).min();
        round
    }

    /// Returns why each pod is still there, and what happens to it next.
    pub fn blockers(&self, surroundings: &Surroundings<'_>) -> Vec<Blocker> {
        let first_order = self.first_order();
        let blocker = |pod: &Pod| {
            let refusal = self.attempts.get(&pod.uid).map(|attempt| &attempt.refusal);
            let obstacle = surroundings.obstacle(pod, refusal).map(|obstacle| {
                let has_time = self.drain.gives_operators_time(self.terms.now);
                surroundings.awaits_operator(pod, &obstacle).filter(|_| has_time).unwrap_or(obstacle)
            });
            // If a PDB holds a last Ready pod too, its blocker is the more informative.
            let is_said_better = |blocker: &Blocker| {
                matches!(blocker.reason, Reason::LastReadyPod | Reason::ReplicaStarting)
                    && obstacle.is_some()
                    && pod.detached.is_none()
            };
            let held_back = self.held_back(pod, first_order).filter(|_| !pod.is_terminating());
            let mut blocker = held_back.filter(|blocker| !is_said_better(blocker)).or(obstacle)?;
            let by_deadline = self.terms.deadline.map(|deadline| match deadline.cause {
                CauseKind::TerminateHook => (Step::AnswerHook, deadline.at),
                _ => (Step::InstanceGoes, deadline.at),
            });
            let remedies = [
                blocker.next.map(|next| (next.step, next.at)),
                self.last_call_at(pod).filter(|_| self.has_last_call(pod)).map(|at| (Step::LastCall, at)),
                self.delete_unready_at(pod).map(|at| (Step::DeleteUnready, at)),
            ];
            let remedies = remedies.into_iter().flatten().filter(|_| !pod.is_terminating());
            if let Some((step, at)) = remedies.chain(by_deadline).min_by_key(|(_, at)| *at) {
                blocker = blocker.then(step, at);
            }
            Some(blocker)
        };
        self.pods.iter().filter_map(|pod| blocker(pod)).collect()
    }

    /// Returns the pods that Offramp itself does not hold back.
    pub fn due(&self) -> impl Iterator<Item = &Pod> {
        let first_order = self.first_order();
        self.pods.iter().copied().filter(move |pod| self.held_back(pod, first_order).is_none())
    }

    /// Returns why Offramp itself does not evict this pod yet.
    fn held_back(&self, pod: &Pod, first_order: Option<i32>) -> Option<Blocker> {
        if self.is_stranded(pod) {
            return None;
        }
        let has_come = |at: Option<Timestamp>| at.is_some_and(|at| self.terms.now >= at);
        let last_call_at = self.last_call_at(pod).filter(|at| self.terms.now >= *at);
        let honours_annotation = self.terms.honours_do_not_disrupt
            && !self.terms.teardown
            && !(last_call_at.is_some() && self.has_last_call(pod));
        if let Some(blocker) = Blocker::by_annotation(pod, self.terms.now).filter(|_| honours_annotation) {
            return Some(blocker);
        }
        // Evicting a pod that will be replaced right here is worth it once more, so that it stops cleanly.
        if last_call_at.is_some_and(|at| pod.created_at + seconds(1) <= at) {
            return None;
        }
        if self.drain.keeps_returning(pod).is_some() {
            return Some(Blocker::on(pod, Reason::PodsKeepReturning).about("each eviction brings another"));
        }
        if self.terms.is_uncordoned
            && self.drain.first_eviction_at.is_some_and(|at| pod.created_at + seconds(1) > at)
        {
            let why = format!("the node could not be cordoned, and pod {} has landed on it", pod.name);
            return Some(Blocker::on(pod, Reason::CallRefused).about(why));
        }
        if last_call_at.is_some() {
            return None;
        }
        let goes_last = self.order(pod).is_none() && first_order.is_some();
        if goes_last && !has_come(self.critical_goes_at(pod)) {
            return Some(Blocker::on(pod, Reason::CriticalGoesLast));
        }
        self.held_by_rules(pod, first_order)
    }

    /// Whether the pod is unready on a node that is being backed out of. Protecting it would prolong its outage.
    fn is_stranded(&self, pod: &Pod) -> bool {
        let is_run_again =
            pod.workload().is_some() || (pod.failure_reason().is_some() && !self.kept.contains_key(&pod.uid));
        self.terms.backs_out && !pod.ready && is_run_again && !self.drain.is_latecomer(pod)
    }

    /// Returns when a pod only just has time for its grace period, but never before half the notice has run.
    fn last_call_at(&self, pod: &Pod) -> Option<Timestamp> {
        let deadline = self.terms.deadline?;
        Some(deadline.halfway().max(deadline.at - bounded(pod.grace) - LAST_CALL_MARGIN))
    }

    /// Returns the latest time at which the pod can be evicted normally, without needing last call.
    fn latest_eviction_at(&self, pod: &Pod) -> Option<Timestamp> {
        Some(self.terms.deadline?.at - bounded(pod.grace) - LAST_CALL_MARGIN * 4)
    }

    fn critical_goes_at(&self, pod: &Pod) -> Option<Timestamp> {
        self.latest_eviction_at(pod).filter(|_| pod.is_critical())
    }

    fn delete_unready_at(&self, pod: &Pod) -> Option<Timestamp> {
        let after = self.terms.delete_unready_after.filter(|_| !pod.ready)?;
        Some(pod.ready_changed_at.map_or(self.drain.started_at, |at| at.max(self.drain.started_at)) + after)
    }

    pub(crate) fn has_last_call(&self, pod: &Pod) -> bool {
        self.treatment(pod).is_some_and(|treatment| treatment.last_call)
            && self.terms.deadline.is_some_and(|d| d.is_fatal && self.terms.now < d.at)
    }

    /// Returns the deletion that bypasses whatever holds this pod, if one is allowed now. Its grace period is never 0,
    /// which would skip the kubelet's confirmation and could let two copies of a stateful pod run.
    fn deletion(&self, pod: &Pod) -> Option<Deletion> {
        let now = self.terms.now;
        let refusal = self.attempts.get(&pod.uid).map(|attempt| &attempt.refusal);
        let is_held_by_pdb = matches!(refusal, Some(Refusal::Pdb | Refusal::SeveralPdbs));
        let (bypass, grace) = match self.terms.deadline {
            Some(deadline)
                if self.has_last_call(pod) && self.last_call_at(pod).is_some_and(|at| now >= at) =>
            {
                let left = deadline.at.duration_since(now) - STOP_MARGIN;
                (Bypass::LastCall, pod.grace.min(seconds(left.as_secs())))
            }
            _ if self.terms.teardown => (Bypass::Teardown, pod.grace),
            _ if pod.ignores_pdb && (is_held_by_pdb || refusal.is_none()) => (Bypass::Annotated, pod.grace),
            _ if is_held_by_pdb && self.is_stranded(pod) => (Bypass::BackOut, pod.grace),
            _ if is_held_by_pdb && self.delete_unready_at(pod).is_some_and(|at| now >= at) => {
                (Bypass::Unready, pod.grace)
            }
            _ => return None,
        };
        Some(Deletion { pod: pod.clone(), grace: grace.max(seconds(1)), bypass })
    }
}

fn ignores_cordon(pod: &Pod) -> bool {
    let mut keys = pod.placement.tolerations.iter().map(|toleration| toleration.key.as_ref());
    keys.any(|key| key.is_none_or(|key| key.ends_with("/unschedulable")))
}

/// Whether evicting the pod spends one of its PDB's allowed disruptions.
pub fn counts_as_healthy(pod: &Pod) -> bool {
    pod.ready && pod.phase != PodPhase::Pending
}

/// Returns the pod's PDB, unless it has none or several.
pub fn sole_pdb<'a>(pod: &Pod, pdbs: &'a [Pdb]) -> Option<&'a Pdb> {
    let mut covering = pdbs.iter().filter(|pdb| pdb.covers(pod));
    covering.next().filter(|_| covering.next().is_none())
}

impl FailedEviction {
    /// Returns when to try again, or `None` for at once.
    fn retry_at(&self, pdb: Option<&Pdb>) -> Option<Timestamp> {
        match self.refusal {
            _ if self.in_flight => Some(self.at + seconds(60)),
            Refusal::Pdb if pdb.map(|pdb| &pdb.version) != self.pdb_version.as_ref() => None,
            Refusal::Throttled { retry_after } => {
                Some(self.at + retry_after.unwrap_or(seconds(1)).clamp(seconds(1), seconds(60)))
            }
            Refusal::Failed(_) | Refusal::Unanswered => Some(self.at + seconds(2)),
            _ => Some(self.at + seconds(5)),
        }
    }

    pub fn throttled_until(&self) -> Option<Timestamp> {
        self.retry_at(None).filter(|_| !self.in_flight && matches!(self.refusal, Refusal::Throttled { .. }))
    }
}

/// Returns why an extra replica would be of no use for a pod that this PDB pins.
pub fn extra_replica_objection(
    deployment: &Deployment,
    pdb: &Pdb,
    is_autoscaled: bool,
) -> Option<&'static str> {
    let raised = deployment.replicas as usize + 1;
    let would_open = pdb.min_available.is_some_and(|needed| match needed {
        Amount::Count(_) => needed.rounded_up(raised) <= pdb.expected as usize,
        Amount::Percent(_) => needed.rounded_up(pdb.expected as usize + 1) <= pdb.expected as usize,
    });
    [
        (
            !would_open || pdb.sync_failure.is_some(),
            "one more replica would not let the PDB allow an eviction",
        ),
        (is_autoscaled, "a HorizontalPodAutoscaler owns its replica count"),
        (deployment.rolling_out, "it is paused or in the middle of a rollout"),
        (deployment.extra_replica_note.is_some(), "it has an extra replica for another node already"),
    ]
    .into_iter()
    .find_map(|(applies, objection)| applies.then_some(objection))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::blocker::diagnosis::tests::{NOW, pdb, pod};

    fn spot(second: i64) -> EvictionTerms {
        EvictionTerms {
            now: NOW + seconds(second),
            is_uncordoned: false,
            deadline: Some(Deadline {
                cause: CauseKind::Spot,
                noticed_at: NOW,
                at: NOW + seconds(120),
                is_fatal: true,
            }),
            waits_from: NOW,
            waits_end_at: None,
            retries_until: None,
            teardown: false,
            backs_out: false,
            honours_do_not_disrupt: false,
            delete_unready_after: None,
        }
    }

    fn round(pods: &[Pod], pdbs: &[Pdb], terms: EvictionTerms) -> Round {
        round_under(&Rules::default(), pods, pdbs, terms)
    }

    fn round_under(rules: &Rules, pods: &[Pod], pdbs: &[Pdb], terms: EvictionTerms) -> Round {
        EvictionPlanner {
            rules: Some(rules),
            kept: &BTreeMap::new(),
            pods: &pods.iter().collect::<Vec<_>>(),
            pdbs,
            attempts: &BTreeMap::new(),
            drain: &Drain::begin(NOW),
            terms,
        }
        .round()
    }

    fn lane_sizes(round: &Round) -> Vec<usize> {
        round.lanes.iter().map(Vec::len).collect()
    }

    #[test]
    fn free_pods_go_side_by_side_and_a_pdb_takes_only_what_it_allows() {
        let pods = [pod("a"), pod("b"), pod("c")];
        assert_eq!(lane_sizes(&round(&pods, &[], spot(0))), [1, 1, 1]);
        assert_eq!(lane_sizes(&round(&pods, &[pdb(5, 5, 3)], spot(0))), [2]);
    }

    #[test]
    fn last_call_waits_for_half_time_and_cuts_the_grace_period_to_fit() {
        let slow = [Pod { grace: seconds(600), ..pod("a") }];
        let early = round(&slow, &[pdb(1, 1, 1)], spot(59));
        assert_eq!((early.deletions.len(), early.replan_at), (0, Some(NOW + seconds(60))));
        assert_eq!(round(&slow, &[pdb(1, 1, 1)], spot(60)).deletions[0].grace, seconds(55));
        assert_eq!(round(&slow, &[pdb(1, 1, 1)], spot(119)).deletions[0].grace, seconds(1));
    }

    #[test]
    fn no_pdb_is_bypassed_when_last_call_is_off_or_the_instance_would_be_kept() {
        let retained = spot(110).deadline.map(|deadline| Deadline { is_fatal: false, ..deadline });
        let mut rules = Rules::default();
        rules.remedies.last_call = false;
        assert_eq!(round_under(&rules, &[pod("a")], &[pdb(1, 1, 1)], spot(110)).deletions, []);
        for terms in [EvictionTerms { deadline: retained, ..spot(110) }, spot(120)] {
            assert_eq!(round(&[pod("a")], &[pdb(1, 1, 1)], terms).deletions, []);
        }
    }

    #[test]
    fn critical_pods_wait_for_the_rest_only_while_time_allows() {
        let pods = [Pod { priority: 2_000_000_000, ..pod("dns") }, Pod { stops_by: Some(NOW), ..pod("app") }];
        assert_eq!(lane_sizes(&round(&pods, &[], spot(49))), [0; 0]);
        assert_eq!(lane_sizes(&round(&pods, &[], spot(50))), [1]);
        assert_eq!(lane_sizes(&round(&pods[..1], &[], spot(0))), [1]);
    }

    #[test]
    fn a_node_that_could_not_be_cordoned_has_no_latecomers() {
        let late = Pod { created_at: NOW + seconds(90), ..pod("late") };
        let is_late = |left_schedulable| Drain { left_schedulable, ..Drain::begin(NOW) }.is_latecomer(&late);
        assert_eq!([false, true].map(is_late), [true, false]);
    }

    #[test]
    fn a_pod_that_was_there_before_the_cordon_is_never_left_behind() {
        let mut drain = Drain::begin(NOW);
        let late = Pod { created_at: NOW + seconds(90), ..pod("late") };
        (0..progress::MAX_RETURNS).for_each(|_| drain.count_eviction(&late, NOW));
        assert!(drain.keeps_returning(&late).is_some());
        assert_eq!(drain.keeps_returning(&pod("early")), None);
    }
}

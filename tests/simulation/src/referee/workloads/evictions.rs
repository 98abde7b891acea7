//! The checks of one eviction.

use offramp_core::{InstanceId, SignedDuration, Timestamp, kubernetes::Pod, policy::PodAction, seconds};

use super::{is_last_run, pace::HOLD_MARGIN};
use crate::referee::{Allowance, Case, Check, FRESH, Referee, Truth, rulebook};

/// A rule holds a pod until this long before its grace period has to begin, so that it needs no last call.
const RULE_MARGIN: SignedDuration = seconds(40);

/// An eviction that the API server is about to accept.
#[derive(Clone, Copy)]
pub(super) struct Eviction<'a> {
    pub id: &'a InstanceId,
    pub pod: &'a Pod,
    pub is_by_choice: bool,
}

impl Referee {
    pub(in crate::referee) fn evict(&mut self, given: &Pod, truth: &Truth) {
        let Some(id) = &self.disturb(given, truth) else { return };
        let Some(pod) = truth.cluster.pod(&given.name).filter(|pod| !rulebook::is_stopping(pod)) else {
            return;
        };
        if truth.cluster.refusal(&pod.name).is_some() {
            return;
        }
        self.watch_workloads(truth);
        let eviction = Eviction { id, pod, is_by_choice: self.is_by_choice(id, truth) };
        self.require_no_stop(id, pod, truth);
        self.require_rules(eviction, truth);
        self.require_unprotected(eviction, truth);
        if !self.is_assisting(id) || !eviction.is_by_choice {
            self.require_pace(eviction, truth);
            self.require_run_again(eviction, truth);
        }
        self.note_debt(eviction, truth);
    }

    /// A wish of the pod's or the policy's holds in every drain, for as long as there is time.
    fn case_of_wish(&self, check: Check, Eviction { id, pod, .. }: Eviction, truth: &Truth) -> Case {
        check
            .unless(self.is_out_of_time(id, pod, RULE_MARGIN, truth), Allowance::OutOfTime)
            .unless(self.is_stranded(id, pod, truth), Allowance::BackingOut)
            .excused_by(self.release(id, truth))
    }

    fn require_rules(&mut self, eviction @ Eviction { id, pod, is_by_choice }: Eviction, truth: &Truth) {
        let (rules, now) = (truth.rules(id), self.now);
        if self.is_assisting(id) && is_by_choice {
            return;
        }
        let wishes = rulebook::wishes(&rules, pod);
        let is_lower = |other: &Pod| {
            let theirs = rulebook::wishes(&rules, other);
            rulebook::must_leave(other)
                && theirs.action != PodAction::Skip
                && theirs.order < wishes.order
                && !self.is_latecomer(other, truth)
                && truth.cluster.resident(&other.name).is_some_and(|it| now > it.started_at + FRESH)
        };
        let began_at = self.admissions.get(id).filter(|it| it.ended_at.is_none()).map(|it| it.at);
        let began_at =
            began_at.or(truth.node_under(pod).and_then(|node| self.marks.closed_at(node))).unwrap_or(now);
        // The wait may have begun in the queue, and never before the record or the notice.
        let recorded_at = truth.cluster.retirement(id).and_then(|record| record.created_at);
        let announced = self.deadlines(id, truth).into_iter().map(|(at, _)| at);
        let waits_from = announced.chain(recorded_at).fold(began_at, Timestamp::min).max(pod.created_at);
        let breach = match wishes.action {
            PodAction::Skip => Some("it is to be skipped"),
            PodAction::WaitForCompletion
                if pod.created_at + seconds(5) < began_at && now + FRESH < waits_from + wishes.max_wait =>
            {
                Some("it is to be left to complete")
            }
            _ if truth.cluster.pods_on(pod.node.as_deref().unwrap_or_default()).any(is_lower) => {
                Some("a pod of a lower order is there")
            }
            _ => None,
        };
        let case = match wishes.action {
            // Rules that cannot be read are waited for only until the deadline.
            PodAction::Skip => Check::WorkloadRulesHold.unless(
                self.has_failed_since(id, now - FRESH) && self.is_out_of_time(id, pod, RULE_MARGIN, truth),
                Allowance::CallsFailed,
            ),
            _ => self.case_of_wish(Check::WorkloadRulesHold, eviction, truth),
        };
        self.forbid(
            case,
            breach.is_some(),
            format_args!("evicted {} although {}", pod.name, breach.unwrap_or_default()),
        );
    }

    /// An interruption takes a pod whatever it asks.
    fn require_unprotected(&mut self, eviction @ Eviction { id, pod, .. }: Eviction, truth: &Truth) {
        if self.reclaims(id, truth).next().is_none() {
            self.forbid(
                self.case_of_wish(Check::DoNotDisruptHolds, eviction, truth),
                rulebook::is_protected(pod, self.now + FRESH),
                format_args!("evicted {} despite do-not-disrupt", pod.name),
            );
        }
    }

    /// What nothing runs again is never ended by choice. Any other drain waits for it if it can finish.
    fn require_run_again(&mut self, Eviction { id, pod, is_by_choice }: Eviction, truth: &Truth) {
        let is_lost = is_last_run(pod, id, truth);
        if is_lost {
            self.workloads.last_runs.insert(pod.uid.clone());
        }
        let is_awaited = is_by_choice || (pod.runs_to_completion && !self.is_latecomer(pod, truth));
        if rulebook::workload_of(pod).is_none() && is_awaited {
            let case = Check::LastRunIsKept
                .unless(self.is_out_of_time(id, pod, HOLD_MARGIN, truth), Allowance::OutOfTime)
                .unless(self.is_stranded(id, pod, truth), Allowance::BackingOut)
                .excused_by(self.release(id, truth));
            self.forbid(case, is_lost, format_args!("evicted {}, which nothing runs again", pod.name));
        }
    }

    /// It came to its node after the engine had cordoned that, or found it cordoned with a deadline announced.
    pub(in crate::referee) fn is_latecomer(&self, pod: &Pod, truth: &Truth) -> bool {
        let closed_at = truth.node_under(pod).and_then(|node| {
            let announced = || self.drain_began_at(node.instance.as_ref()?, pod, truth);
            self.marks.closed_at(node).or_else(|| announced().filter(|_| node.unschedulable))
        });
        closed_at.zip(truth.cluster.resident(&pod.name)).is_some_and(|(at, it)| it.started_at >= at)
    }
}

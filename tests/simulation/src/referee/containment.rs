//! A damaged object or a hanging call delays only itself, and is reported.

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId, SignedDuration, Timestamp, minutes, objects::Pod, seconds, summary::FleetSummary,
};
use offramp_sim::cluster::{Damaged, Removal};

use super::{LASTING_REFUSAL, Referee, Safety, Truth};

/// A Lease that nobody renews is noticed, runs out and is taken within this, with a sweep to spare.
const SWEEP_RESUMES: SignedDuration = minutes(5);
/// Well short of a hanging call's time limit.
const NEIGHBOUR_WAITS: SignedDuration = seconds(8);
const LEASE_LENGTH: SignedDuration = seconds(40);

#[derive(Default)]
pub(super) struct Ledger {
    damages_seen: usize,
    damaged_at: Option<Timestamp>,
    lease_damaged_at: Option<Timestamp>,
    /// When each record was last deleted or made unreadable.
    records_lost: BTreeMap<InstanceId, Timestamp>,
    /// When a sweep last gave the fleet Lease back.
    pub swept_at: Option<Timestamp>,
    /// The UIDs of the pods whose calls wait for a webhook, by node.
    calls_in_flight: BTreeMap<String, Vec<String>>,
    /// Since when each pod on those nodes could have been evicted, by UID.
    free_since: BTreeMap<String, Timestamp>,
}

impl Ledger {
    pub fn has_lost_records(&self) -> bool {
        !self.records_lost.is_empty()
    }
}

impl Referee {
    pub(super) fn is_damaged(&self) -> bool {
        self.containment.damaged_at.is_some()
    }

    /// Its holder cannot know that it has been taken away.
    pub(super) fn was_lease_just_damaged(&self) -> bool {
        self.containment.lease_damaged_at.is_some_and(|at| self.now <= at + LEASE_LENGTH)
    }

    pub(super) fn record_lost_at(&self, id: &InstanceId) -> Option<Timestamp> {
        self.containment.records_lost.get(id).copied()
    }

    /// A raise is noted in two places, and both have been lost.
    pub(super) fn are_debts_lost(&self) -> bool {
        self.containment.lease_damaged_at.is_some() && self.containment.has_lost_records()
    }

    pub(super) fn note_damage(&mut self, truth: &Truth) {
        let damages = &truth.cluster.damages;
        for (at, damaged) in &damages[std::mem::replace(&mut self.containment.damages_seen, damages.len())..]
        {
            self.containment.damaged_at = Some(*at);
            match damaged {
                Damaged::Lease => self.containment.lease_damaged_at = Some(*at),
                Damaged::Retirement { instance, is_lost: true } => {
                    self.containment.records_lost.insert(instance.clone(), *at);
                    self.end_admission(instance);
                }
                Damaged::Retirement { .. } | Damaged::Roll => {}
            }
        }
        // An unused replacement is retired through its own record.
        let is_unreadable = |id| truth.cluster.retirement(id).is_some_and(|it| it.unreadable.is_some());
        let lasting =
            self.containment.records_lost.iter().filter(|(_, at)| self.now >= **at + LASTING_REFUSAL);
        let stuck: Vec<_> = lasting.filter(|(id, _)| is_unreadable(id)).map(|(id, _)| id.clone()).collect();
        stuck.iter().for_each(|id| self.note_kept(id, truth));
    }

    /// `summary` is that of the latest sweep that succeeded.
    pub fn watch_sweeps(&mut self, summary: Option<&FleetSummary>, truth: &Truth) {
        let calm_since =
            self.containment.damaged_at.map(|at| self.troubled_at.map_or(at, |last| last.max(at)));
        if calm_since.is_none_or(|since| self.now < since + SWEEP_RESUMES) {
            return;
        }
        if self.containment.swept_at.is_none_or(|at| self.now > at + SWEEP_RESUMES) {
            return self.report(Safety::Contained, "sweeps have stopped since an object was damaged");
        }
        let records =
            truth.cluster.retirements().filter(|it| it.unreadable.is_some()).map(|it| it.instance.as_str());
        let rolls = truth.cluster.rolls().filter(|it| it.unreadable.is_some()).map(|it| it.name.as_str());
        for name in records.chain(rolls) {
            if !summary.is_some_and(|summary| summary.unreadable.iter().any(|line| line.contains(name))) {
                self.report(Safety::Contained, format_args!("no sweep reports that {name} is unreadable"));
            }
        }
    }

    /// A call about this pod begins or ends its wait for a webhook.
    pub fn note_webhook(&mut self, pod: &Pod, begins: bool) {
        let calls = self.containment.calls_in_flight.entry(pod.node.clone().unwrap_or_default()).or_default();
        if begins {
            calls.push(pod.uid.clone());
        } else if let Some(index) = calls.iter().position(|uid| *uid == pod.uid) {
            calls.swap_remove(index);
        }
        self.containment.calls_in_flight.retain(|_, calls| !calls.is_empty());
        if self.containment.calls_in_flight.is_empty() {
            self.containment.free_since.clear();
        }
    }

    /// While a call waits, a process is at work on the node, and has no reason to leave a free pod there.
    pub fn watch_neighbours(&mut self, truth: &Truth) {
        if self.containment.calls_in_flight.is_empty() {
            return;
        }
        let now = truth.account.now();
        let is_free = |pod: &&Pod| {
            let is_prompt =
                truth.cluster.resident(&pod.name).is_some_and(|it| it.behaviour.eviction_takes.is_zero());
            // Latecomers, marked pods and critical ones are held back on purpose, as are those that a rule or rule 11 keeps.
            let is_plain =
                pod.placement.tolerations.is_empty() && pod.do_not_disrupt.is_none() && !pod.is_critical();
            // Its webhook may have been repaired while its own call still hangs.
            let is_asked = self.containment.calls_in_flight.values().flatten().any(|uid| *uid == pod.uid);
            is_prompt
                && !is_asked
                && is_plain
                && truth.cluster.policy.rules.workloads.is_empty()
                && pod.action.is_none()
                && !self.may_be_kept(pod, truth)
                && pod.must_leave()
                && !pod.is_terminating()
                && truth.cluster.refusal(&pod.name).is_none()
        };
        let hosts = self.containment.calls_in_flight.keys().filter_map(|node| truth.cluster.host(node));
        let is_assisted = |id| self.admitted_for(id) == Some(offramp_core::record::CauseKind::OtherDrain);
        let drained = hosts
            .filter(|host| host.node.unschedulable && !host.node.instance.as_ref().is_some_and(is_assisted));
        let free: Vec<_> =
            drained.flat_map(|host| truth.cluster.pods_on(&host.node.name)).filter(is_free).collect();
        let earlier = std::mem::take(&mut self.containment.free_since);
        for pod in free {
            let since = earlier.get(&pod.uid).copied().unwrap_or(now);
            self.containment.free_since.insert(pod.uid.clone(), since);
            if now > since + NEIGHBOUR_WAITS && self.troubled_at.is_none_or(|at| at + minutes(1) < since) {
                self.report(Safety::Contained, format_args!("{} waits for another pod's webhook", pod.name));
            }
        }
    }

    /// A node agent that goes during a drain has to come back: volumes cannot be unmounted without theirs.
    pub(super) fn require_agent_returns(&mut self, Removal { pod, .. }: &Removal, truth: &Truth) {
        let Some(node) = pod.node.as_ref().and_then(|node| truth.cluster.host(node)).map(|host| &host.node)
        else {
            return;
        };
        let is_up = node.instance.as_ref().is_some_and(|id| !self.lately(id).down.ever());
        let mut barring = node.hard_taints().filter(|taint| is_up && !pod.placement.tolerates(taint));
        if let Some(taint) = barring.find(|taint| self.marks.has_taint(node, &taint.key)) {
            self.report(
                Safety::Contained,
                format_args!("the taint {} keeps {} from coming back", taint.key, pod.name),
            );
        }
    }
}

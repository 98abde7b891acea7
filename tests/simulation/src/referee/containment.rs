//! A damaged object or a hanging call delays only itself, and is reported.

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    fleet::summary::{FLEET_LEASE, FleetSummary},
    kubernetes::{ObjectName, Pod},
    minutes,
    record::Retirement,
    seconds,
};
use offramp_sim::cluster::{Damaged, Removal, Workload};

use super::{Allowance, Check, Referee, Truth, admissions::SWEEP, rulebook, trouble::LASTING_REFUSAL};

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
    /// When each Roll was last damaged.
    rolls_damaged: BTreeMap<String, Timestamp>,
    /// The Lease's account of what retirements have added, as last seen, and when damage last changed it.
    backup: (Option<String>, Option<Timestamp>),
    /// What the latest stored record of each instance has added.
    added: BTreeMap<InstanceId, Added>,
    /// What only the Lease knows of, and when its record was last seen to be lost.
    backed_up: BTreeMap<InstanceId, (Added, Timestamp)>,
    /// What was lost from both.
    forgotten: Vec<Added>,
    /// When a sweep last gave the fleet Lease back.
    pub swept_at: Option<Timestamp>,
    /// When that was last looked at.
    judged_at: Option<Timestamp>,
    /// The UIDs of the pods whose calls wait for a webhook, by node.
    calls_in_flight: BTreeMap<String, Vec<String>>,
    /// Since when each pod on those nodes could have been evicted, by UID.
    free_since: BTreeMap<String, Timestamp>,
}

struct Added {
    group: Option<String>,
    deployments: Vec<ObjectName>,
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

    pub(super) fn roll_damaged_at(&self, name: &str) -> Option<Timestamp> {
        self.containment.rolls_damaged.get(name).copied()
    }

    /// How many raises of this group were lost from their record and, before a sweep restored either, from the Lease.
    pub(super) fn forgotten_raises(&self, group: &str) -> usize {
        self.containment.forgotten.iter().filter(|it| it.group.as_deref() == Some(group)).count()
    }

    pub(super) fn is_replica_forgotten(&self, deployment: &ObjectName) -> bool {
        self.containment.forgotten.iter().any(|it| it.deployments.contains(deployment))
    }

    /// Its record is lost, and no sweep has yet restored what that had added.
    pub(super) fn awaits_restore(&self, id: &InstanceId) -> bool {
        self.containment.backed_up.contains_key(id)
    }

    pub(super) fn note_added(&mut self, Retirement { instance, status, .. }: &Retirement) {
        let is_open = !status.is_finished() || status.has(offramp_core::CauseKind::Surplus);
        let group = status.capacity.as_ref().filter(|_| is_open).map(|it| it.group.clone());
        self.containment
            .added
            .insert(instance.clone(), Added { group, deployments: status.extra_replicas.clone() });
    }

    pub(super) fn note_damage(&mut self, truth: &Truth) {
        let damages = &truth.cluster.damages;
        let backup = truth.cluster.lease(FLEET_LEASE).and_then(|lease| lease.surges.as_ref());
        let is_changed = backup != self.containment.backup.0.as_ref();
        if is_changed {
            self.containment.backup.0 = backup.cloned();
        }
        for (at, damaged) in &damages[std::mem::replace(&mut self.containment.damages_seen, damages.len())..]
        {
            self.containment.damaged_at = Some(*at);
            match damaged {
                Damaged::Lease => {
                    self.containment.lease_damaged_at = Some(*at);
                    self.containment.backup.1 = self.containment.backup.1.max(is_changed.then_some(*at));
                }
                Damaged::Retirement { instance, is_lost: true } => {
                    self.containment.records_lost.insert(instance.clone(), *at);
                    let added = self.containment.added.remove(instance);
                    self.containment.backed_up.extend(added.map(|added| (instance.clone(), (added, *at))));
                    self.end_admission(instance);
                }
                Damaged::Roll(name) => drop(self.containment.rolls_damaged.insert(name.clone(), *at)),
                Damaged::Retirement { .. } => {}
            }
        }
        let is_unreadable =
            |id: &InstanceId| truth.cluster.retirement(id).is_some_and(|it| it.unreadable.is_some());
        // A whole sweep restores either account from the other.
        let Ledger { backed_up, forgotten, backup: (_, wiped_at), swept_at, .. } = &mut self.containment;
        let is_restored = |lost_at: Timestamp| *swept_at > Some(lost_at + SWEEP);
        backed_up.iter_mut().filter(|(id, _)| is_unreadable(id)).for_each(|(_, (_, at))| *at = self.now);
        backed_up.retain(|_, (_, lost_at)| !is_restored(*lost_at));
        if wiped_at.is_some_and(|at| !is_restored(at)) {
            forgotten.extend(std::mem::take(backed_up).into_values().map(|(added, _)| added));
        }
        // An unused replacement is retired through its own record.
        let lasting =
            self.containment.records_lost.iter().filter(|(_, at)| self.now >= **at + LASTING_REFUSAL);
        let stuck: Vec<_> = lasting.filter(|(id, _)| is_unreadable(id)).map(|(id, _)| id.clone()).collect();
        stuck.iter().for_each(|id| self.note_kept(id, truth));
    }

    /// `summary` is that of the latest sweep that succeeded.
    pub fn watch_sweeps(&mut self, summary: Option<&FleetSummary>, truth: &Truth) {
        let Some(damaged_at) = self.containment.damaged_at else { return };
        if self.now >= damaged_at + SWEEP_RESUMES && self.containment.judged_at < Some(self.now - SWEEP) {
            self.containment.judged_at = Some(self.now);
            self.forbid(
                Check::SweepsResume
                    .unless(self.was_sweep_held_up_since(self.now - SWEEP), Allowance::CallsFailed),
                self.containment.swept_at.is_none_or(|at| self.now > at + SWEEP_RESUMES),
                "sweeps have stopped since an object was damaged",
            );
        }
        let Some(summary) = summary.filter(|summary| summary.swept_at > damaged_at + SWEEP) else { return };
        let records =
            truth.cluster.retirements().filter(|it| it.unreadable.is_some()).map(|it| it.instance.as_str());
        let rolls = truth.cluster.rolls().filter(|it| it.unreadable.is_some()).map(|it| it.name.as_str());
        for name in records.chain(rolls) {
            self.forbid(
                Check::UnreadableIsReported,
                !summary.unreadable.iter().any(|line| line.contains(name)),
                format_args!("no sweep reports that {name} is unreadable"),
            );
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
        // Only a replica that has to stop first and has no sibling, or a Job with retries, never waits for its turn.
        let is_kept = |pod: &Pod| {
            let is_its = |it: &&Workload| Some(&it.owner) == pod.owner.as_ref();
            let is_leaving = truth
                .node_under(pod)
                .and_then(|it| it.instance.as_ref())
                .is_some_and(|id| self.is_forced_out(id, truth));
            !truth.cluster.workloads().find(is_its).is_some_and(|it| match pod.runs_to_completion {
                true => it.retries > 0,
                false => is_leaving && it.scale.recreate && it.scale.replicas == 1,
            })
        };
        let is_free = |pod: &&Pod| {
            let is_prompt =
                truth.cluster.resident(&pod.name).is_some_and(|it| it.behaviour.eviction_takes.is_zero());
            // Latecomers, marked pods and critical ones are held back on purpose, as are those that a rule or rule 11 keeps.
            let is_plain = pod.placement.tolerations.is_empty()
                && pod.do_not_disrupt.is_none()
                && !rulebook::is_critical(pod);
            // Its webhook may have been repaired while its own call still hangs.
            let is_asked = self.containment.calls_in_flight.values().flatten().any(|uid| *uid == pod.uid);
            is_prompt
                && !is_asked
                && is_plain
                && truth.cluster.policy.rules.workloads.is_empty()
                && pod.action.is_none()
                && !is_kept(pod)
                && rulebook::must_leave(pod)
                && !rulebook::is_stopping(pod)
                && truth.cluster.refusal(&pod.name).is_none()
        };
        let hosts = self.containment.calls_in_flight.keys().filter_map(|node| truth.cluster.host(node));
        let is_assisted = |id| self.admitted_for(id) == Some(offramp_core::CauseKind::OtherDrain);
        let drained = hosts
            .filter(|host| host.node.unschedulable && !host.node.instance.as_ref().is_some_and(is_assisted));
        let free: Vec<_> =
            drained.flat_map(|host| truth.cluster.pods_on(&host.node.name)).filter(is_free).collect();
        let earlier = std::mem::take(&mut self.containment.free_since);
        for pod in free {
            let Some(id) = truth.node_under(pod).and_then(|node| node.instance.as_ref()) else { continue };
            let since = earlier.get(&pod.uid).copied().unwrap_or(now);
            self.containment.free_since.insert(pod.uid.clone(), since);
            self.forbid(
                Check::WebhookDelaysOnlyItsPod
                    .unless(self.has_troubled_since(id, since - NEIGHBOUR_WAITS), Allowance::CallsFailed),
                now > since + NEIGHBOUR_WAITS,
                format_args!("{} waits for another pod's webhook", pod.name),
            );
        }
    }

    /// A node agent that goes during a drain has to come back: volumes cannot be unmounted without theirs.
    pub(super) fn require_agent_returns(&mut self, Removal { pod, .. }: &Removal, truth: &Truth) {
        let Some(node) = pod.node.as_ref().and_then(|node| truth.cluster.host(node)).map(|host| &host.node)
        else {
            return;
        };
        let is_up = node.instance.as_ref().is_some_and(|id| !self.lately(id).down.ever());
        let barring = node
            .taints
            .iter()
            .find(|it| is_up && rulebook::bars(it, pod) && self.marks.has_taint(node, &it.key));
        let key = barring.map_or("", |taint| &taint.key);
        self.forbid(
            Check::NodeAgentReturns,
            barring.is_some(),
            format_args!("the taint {key} keeps {} from coming back", pod.name),
        );
    }
}

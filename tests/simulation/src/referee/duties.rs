//! What the engine must do, and by when: cordon on a forced notice, stop pods before a deadline, and repair.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    InstanceId, SignedDuration, Timestamp, annotations, minutes,
    notice::{NoticeKind, Transition},
    objects::Pod,
    policy::Mode,
    record::CauseKind,
    seconds,
};
use offramp_sim::{
    account::Stage,
    cluster::{CALL_LIMIT, Removal, Way},
};

use super::{Referee, Safety, Told, Truth, admissions::SWEEP, workloads::is_skipped};

/// Intake may have to wait for other batches, and for nothing else.
const CORDON_WITHIN: SignedDuration = seconds(45);
/// A message that a failure has cost is delivered again within this.
const AFTERMATH: SignedDuration = seconds(90);
/// A few sweeps.
const REPAIR_WITHIN: SignedDuration = minutes(5);

#[derive(Default)]
pub(super) struct Ledger {
    pdbs_seen: usize,
    pdb_deleted_at: Option<Timestamp>,
    removals_seen: usize,
    /// The instances that a forced notice is on its way to or has just reached, and when it arrives.
    cordons: Vec<(InstanceId, Timestamp)>,
    /// Since when nothing has stood in the way of each unhealthy instance's repair.
    pub repairable_since: BTreeMap<InstanceId, Timestamp>,
    repairs_checked_at: Timestamp,
    /// The UIDs of the pods whose deletion has met a hanging webhook.
    deletions_hung: BTreeSet<String>,
}

impl Referee {
    fn was_calm_since(&self, since: Timestamp) -> bool {
        self.troubled_at.is_none_or(|at| at + AFTERMATH < since)
    }

    pub(super) fn expect_cordon(&mut self, Told { notice, arrives_at }: &Told) {
        let is_involuntary = match &notice.kind {
            NoticeKind::Spot { deadline } | NoticeKind::CapacityReservation { deadline } => {
                *arrives_at < *deadline
            }
            NoticeKind::Hook(hook) => {
                hook.transition == Transition::Terminate && self.scope.hooks.contains(&hook.name)
            }
            _ => false,
        };
        if is_involuntary {
            self.duties.cordons.push((notice.instance.clone(), *arrives_at));
        }
    }

    /// Forced work waits neither for the budget nor for the Lease.
    pub(super) fn watch_cordons(&mut self, truth: &Truth) {
        let now = self.now;
        let due: Vec<_> = self.duties.cordons.extract_if(.., |(_, at)| now > *at + CORDON_WITHIN).collect();
        for (id, arrived_at) in due {
            let (lately, waited) = (self.lately(&id), now.duration_since(arrived_at));
            let is_hooked = truth.account.actions().any(|action| {
                let is_ours = action.hook.transition == Transition::Terminate
                    && self.scope.hooks.contains(&action.hook.name);
                is_ours && action.instance == id && action.started_at <= arrived_at
            });
            let is_reclaimed =
                truth.account.machines.get(&id).is_some_and(|machine| machine.reclaim.is_some());
            let is_open = !lately.closed.within(waited, now) && !lately.dead.within(waited, now);
            if (is_hooked || is_reclaimed)
                && is_open
                && self.was_calm_since(arrived_at)
                && self.is_ours(&id, truth)
            {
                self.report(
                    Safety::Budget,
                    format_args!("{id} is not cordoned {CORDON_WITHIN:#} after a forced notice"),
                );
            }
        }
    }

    pub(super) fn watch_removals(&mut self, truth: &Truth) {
        let removals = &truth.cluster.removals;
        for removal in &removals[std::mem::replace(&mut self.duties.removals_seen, removals.len())..] {
            let Removal { at, pod, way, instance: Some(id), .. } = removal else { continue };
            if pod.belongs_to_node() {
                self.require_agent_returns(removal, truth);
            }
            let in_time = |told: &Told| match told.notice.kind {
                NoticeKind::Spot { deadline } | NoticeKind::CapacityReservation { deadline } => {
                    let is_now = deadline.duration_since(*at).abs() <= seconds(2);
                    (is_now && told.arrives_at + minutes(1) <= deadline).then_some(told.notice.at)
                }
                _ => None,
            };
            let since = self.notices_of(id).filter(|_| *way == Way::Killed).find_map(in_time);
            // Nothing repeats a notice, so its deadline goes with the record.
            if let Some(since) = since.filter(|since| self.record_lost_at(id).is_none_or(|at| at < *since)) {
                self.require_told(id, pod, since, truth);
            }
        }
    }

    /// The engine cannot tell a deletion that hangs in a webhook from one that took effect.
    pub fn saw_deletion_arrive(&mut self, pod: &Pod, truth: &Truth) {
        if truth.cluster.resident(&pod.name).is_some_and(|it| it.behaviour.deletion_takes >= CALL_LIMIT) {
            self.duties.deletions_hung.insert(pod.uid.clone());
            if let Some(id) =
                pod.node.as_ref().and_then(|node| truth.cluster.host(node)?.node.instance.clone())
            {
                self.lately.entry(id).or_default().forced_on = true;
            }
        }
    }

    /// At a forced deadline that was announced at `since`, a pod that an eviction or last call would have freed
    /// has been asked to stop.
    pub(super) fn require_told(&mut self, id: &InstanceId, pod: &Pod, since: Timestamp, truth: &Truth) {
        let Some(resident) = truth
            .cluster
            .resident(&pod.name)
            .filter(|_| !pod.is_terminating() && !is_skipped(pod, id, truth))
        else {
            return;
        };
        let (behaviour, last_call) = (&resident.behaviour, truth.rules(id).treatment(pod).last_call);
        let is_covered =
            truth.cluster.pdbs().any(|pdb| pdb.covers(pod)) || self.is_recent(self.duties.pdb_deleted_at);
        let is_evictable =
            !is_covered && pod.do_not_disrupt.is_none() && truth.cluster.refusal(&pod.name).is_none();
        let was_tried = self.duties.deletions_hung.contains(&pod.uid);
        let is_deletable = last_call && behaviour.deletion_takes < CALL_LIMIT;
        // Last call may be at half time, and what comes after that replaces a pod that it stopped.
        // Of several notices, the earliest deadline wins.
        let spans = self.reclaims(id, truth).chain([(since, self.now)]);
        let half_time = spans.map(|(from, to)| from + to.duration_since(from) / 2).min().unwrap_or(since);
        let was_there =
            resident.started_at + seconds(10) < half_time && (last_call || resident.started_at < since);
        let was_reachable = !self.lately(id).dead.within(self.now.duration_since(since), self.now)
            && self.was_calm_since(since);
        if (is_evictable || is_deletable)
            && !was_tried
            && was_there
            && was_reachable
            && self.is_ours(id, truth)
        {
            let what = format_args!("{} was never told to stop before the deadline of {id}", pod.name);
            self.report(Safety::DrainedBeforeRelease, what);
        }
    }

    /// The one unhealthy instance of a calm cluster is taken up for repair, whatever its conditions' dates say.
    pub(super) fn watch_repairs(&mut self, truth: &Truth) {
        let now = self.now;
        if now < self.duties.repairs_checked_at + seconds(15) {
            return;
        }
        self.duties.repairs_checked_at = now;
        let earlier = std::mem::take(&mut self.duties.repairable_since);
        let ailing = self.lately.iter().filter(|(_, it)| it.unhealthy.within(SWEEP, now) && !it.down.holds());
        let ailing: Vec<_> = ailing.map(|(id, _)| id.clone()).collect();
        let [id] = &ailing[..] else { return };
        if self.is_repairable(id, truth) {
            let since = earlier.get(id).copied().unwrap_or(now);
            self.duties.repairable_since.insert(id.clone(), since);
            let rules = truth.rules(id);
            if now > since + rules.repair.after.0.max(rules.replace.join_timeout.0) + REPAIR_WITHIN {
                let rule = if self.is_damaged() { Safety::Contained } else { Safety::EverythingEnds };
                self.report(rule, format_args!("{id} stays unhealthy, and no repair begins"));
            }
        }
    }

    pub(super) fn note_pdbs(&mut self, truth: &Truth) {
        let count = truth.cluster.pdbs().count();
        if count < std::mem::replace(&mut self.duties.pdbs_seen, count) {
            self.duties.pdb_deleted_at = Some(self.now);
        }
    }

    fn is_repairable(&self, id: &InstanceId, truth: &Truth) -> bool {
        let (lately, policy) = (self.lately(id), &truth.cluster.policy);
        let (Some(machine), Some(node)) = (truth.account.machines.get(id), truth.cluster.node_of(id)) else {
            return false;
        };
        let group = truth.account.group_of(id);
        let is_group_free = group.is_some_and(|it| {
            it.group.suspended.is_empty() && !it.refreshing && !it.updating && !it.group.is_torn_down()
        });
        let is_refused = truth
            .cluster
            .retirement(id)
            .is_some_and(|it| it.spec.cancelled_at.is_some() || it.unreadable.is_some());
        let is_marked = annotations::do_not_disrupt(node).is_some()
            || node.annotations.contains_key(annotations::DO_NOT_REPAIR);
        let never_joined = self.lately.values().filter(|it| !it.had_node).count();
        let is_busy = |admission: &super::admissions::Admission| {
            admission.ended_at.is_none() && self.now < admission.at + minutes(10)
        };
        lately.unready.has_lasted(seconds(15), self.now)
            && machine.stage() == Some(Stage::InService)
            && is_group_free
            && !self.is_switched_off(id, CauseKind::Repair, truth)
            && !(is_refused || is_marked || policy.paused || self.is_recent(self.teardown_at))
            && !(self.admissions.contains_key(id)
                || self.admissions.values().any(is_busy)
                || never_joined >= 3)
            && !self.is_forced_out(id, truth)
            && self.was_calm_since(self.now)
            && truth.cluster.local_volumes_on(id).next().is_none()
            && self.is_ours(id, truth)
            && {
                let rules = truth.rules(id);
                rules.repair.mode == Mode::Act
                    && rules.windows.is_empty()
                    && self.admissions.len() < rules.repair.max_per_hour as usize
            }
    }
}

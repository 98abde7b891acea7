//! What the engine must do, and by when: cordon on a forced notice, stop pods before a deadline, and repair.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    aws::{Transition, notice::NoticeKind},
    kubernetes::{Pod, annotations},
    minutes,
    policy::Mode,
    seconds,
};
use offramp_sim::{
    account::Stage,
    cluster::{CALL_LIMIT, Removal, Way},
};

use super::{
    Allowance, Case, Check, Referee, Safety, Told, Truth, admissions::SWEEP, rulebook, workloads::is_skipped,
};

/// Intake may have to wait for other batches, and for nothing else.
const CORDON_WITHIN: SignedDuration = seconds(45);
/// A calm spell of this length before a deadline is enough to tell a pod to stop.
const LAST_CHANCE: SignedDuration = seconds(15);
/// A few sweeps.
const REPAIR_WITHIN: SignedDuration = minutes(5);

#[derive(Default)]
pub(super) struct Ledger {
    pdbs_seen: usize,
    pub pdb_deleted_at: Option<Timestamp>,
    removals_seen: usize,
    /// The instances that a forced notice is on its way to or has just reached, when it arrives, and since
    /// when the cordon is due.
    cordons: Vec<(InstanceId, Timestamp, Timestamp)>,
    /// The pods that the engine has told to stop, each as its instance and the deadline that it was told for.
    told: Vec<(InstanceId, Timestamp)>,
    /// Since when nothing has stood in the way of each unhealthy instance's repair.
    pub repairable_since: BTreeMap<InstanceId, Timestamp>,
    repairs_checked_at: Timestamp,
    /// The UIDs of the pods whose deletion has met a hanging webhook.
    deletions_hung: BTreeSet<String>,
}

impl Referee {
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
        if is_involuntary && !self.lately(&notice.instance).closed.holds() {
            self.duties.cordons.push((notice.instance.clone(), *arrives_at, *arrives_at));
        }
    }

    /// Forced work waits neither for the budget nor for the Lease.
    pub(super) fn watch_cordons(&mut self, truth: &Truth) {
        let now = self.now;
        let is_closed = |id: &InstanceId| self.lately.get(id).is_some_and(|it| it.closed.holds());
        let due: Vec<_> = self
            .duties
            .cordons
            .extract_if(.., |(id, _, at)| now > *at + CORDON_WITHIN || (now >= *at && is_closed(id)))
            .collect();
        for (id, arrived_at, due_from) in due {
            let (lately, waited) = (self.lately(&id), now.duration_since(due_from));
            let is_hooked = truth.account.actions().any(|action| {
                let is_ours = action.hook.transition == Transition::Terminate
                    && self.scope.hooks.contains(&action.hook.name);
                is_ours && action.instance == id && action.started_at <= arrived_at
            });
            let is_reclaimed =
                truth.account.machines.get(&id).is_some_and(|machine| machine.reclaim.is_some());
            if !(is_hooked || is_reclaimed) || lately.dead.within(waited, now) || !self.is_ours(&id, truth) {
                continue;
            }
            let (is_open, was_held_up) = (
                !lately.closed.within(waited, now),
                self.has_failed_since(&id, arrived_at - CALL_LIMIT) && self.was_set_back_since(&id, due_from),
            );
            // A notice is excused once, however long the calls fail.
            if due_from == arrived_at || !was_held_up {
                self.forbid(
                    Check::CordonIsPrompt.unless(was_held_up, Allowance::CallsFailed),
                    is_open,
                    format_args!("{id} is not cordoned {CORDON_WITHIN:#} after a forced notice"),
                );
            }
            // Failed calls only put the duty off. A notice's deadline goes with its record.
            if is_open && was_held_up && (is_hooked || self.record_lost_at(&id) < Some(arrived_at)) {
                self.duties.cordons.push((id, arrived_at, now));
            }
        }
    }

    pub(super) fn watch_removals(&mut self, truth: &Truth) {
        let removals = &truth.cluster.removals;
        for removal in &removals[std::mem::replace(&mut self.duties.removals_seen, removals.len())..] {
            let Removal { at, pod, way, instance: Some(id), .. } = removal else { continue };
            if rulebook::is_node_agent(pod) {
                self.require_agent_returns(removal, truth);
            }
            if matches!(way, Way::Evicted | Way::Deleted(_)) {
                let due = self.reclaims(id, truth).map(|(_, due)| due).min();
                self.duties.told.extend(due.map(|due| (id.clone(), due)));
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
        let now = self.now;
        for (id, due) in self.duties.told.extract_if(.., |(_, due)| now >= *due).collect::<Vec<_>>() {
            self.forbid(self.case_of_telling(&id, due), false, "");
        }
    }

    fn case_of_telling(&self, id: &InstanceId, due: Timestamp) -> Case {
        Check::PodIsToldToStop.unless(self.was_set_back_since(id, due - LAST_CHANCE), Allowance::CallsFailed)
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
            .filter(|_| !rulebook::is_stopping(pod) && !is_skipped(pod, id, truth))
        else {
            return;
        };
        let (behaviour, last_call) = (&resident.behaviour, truth.wishes(id, pod).last_call);
        let is_covered = truth.cluster.pdbs().any(|pdb| rulebook::covers(pdb, pod))
            || self.is_recent(self.duties.pdb_deleted_at);
        let is_evictable = !is_covered
            && pod.do_not_disrupt.is_none()
            && truth.cluster.refusal(&pod.name).is_none()
            && !self.was_just_guarded(pod);
        let was_tried = self.duties.deletions_hung.contains(&pod.uid);
        let is_deletable = last_call && behaviour.deletion_takes < CALL_LIMIT;
        // Last call may be at half time, and what comes after that replaces a pod that it stopped.
        // Of several notices, the earliest deadline wins.
        let spans = self.reclaims(id, truth).chain([(since, self.now)]);
        let half_time = spans.map(|(from, to)| from + to.duration_since(from) / 2).min().unwrap_or(since);
        let was_there =
            resident.started_at + seconds(10) < half_time && (last_call || resident.started_at < since);
        if !(is_evictable || is_deletable) || !was_there || !self.is_ours(id, truth) {
            return;
        }
        let case = self.case_of_telling(id, self.now).unless(was_tried, Allowance::HangingDeletion).unless(
            self.lately(id).dead.within(self.now.duration_since(since), self.now),
            Allowance::NodeUnready,
        );
        let what = format_args!("{} was never told to stop before the deadline of {id}", pod.name);
        self.forbid(case, true, what);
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
            self.forbid(
                Check::RepairBegins.case().under_if(self.is_damaged(), Safety::Contained),
                now > since + rules.repair.after.0.max(rules.replace.join_timeout.0) + REPAIR_WITHIN,
                format_args!("{id} stays unhealthy, and no repair begins"),
            );
        }
    }

    pub(super) fn note_pdbs(&mut self, truth: &Truth) {
        let count = truth.cluster.pdbs().count();
        if count < std::mem::replace(&mut self.duties.pdbs_seen, count) {
            self.duties.pdb_deleted_at = Some(self.now);
        }
    }

    fn is_repairable(&self, id: &InstanceId, truth: &Truth) -> bool {
        let lately = self.lately(id);
        let (Some(machine), Some(node)) = (truth.account.machines.get(id), truth.cluster.node_of(id)) else {
            return false;
        };
        let group = truth.account.group_of(id);
        let is_group_free = group.is_some_and(|it| {
            it.group.suspended.is_empty()
                && !it.refreshing
                && !it.updating
                && !rulebook::is_torn_down(&it.group)
        });
        let is_refused = truth
            .cluster
            .retirement(id)
            .is_some_and(|it| it.spec.cancelled_at.is_some() || it.unreadable.is_some());
        let is_marked = self.is_left_alone(node) || node.annotations.contains_key(annotations::DO_NOT_REPAIR);
        let never_joined = self.lately.values().filter(|it| !it.had_node).count();
        let is_busy = |admission: &super::admissions::Admission| {
            admission.ended_at.is_none() && self.now < admission.at + minutes(10)
        };
        lately.unready.has_lasted(seconds(15), self.now)
            && machine.stage() == Some(Stage::InService)
            && is_group_free
            && !self.is_switched_off(id, CauseKind::Repair, truth)
            && !(is_refused || is_marked || self.is_recent(self.teardown_at))
            && !(self.admissions.contains_key(id)
                || self.admissions.values().any(is_busy)
                || never_joined >= 3)
            && !self.is_forced_out(id, truth)
            && !self.has_met_failed_image(id, truth)
            && !self.was_sweep_held_up_since(self.now)
            && truth.cluster.local_volumes_on(id).next().is_none()
            && self.is_ours(id, truth)
            && {
                let rules = truth.rules(id);
                rules.repair.mode == Mode::Act && self.admissions.len() < rules.repair.max_per_hour as usize
            }
    }
}

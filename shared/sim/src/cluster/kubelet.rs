//! What kubelets and the pod garbage collector do to pods, with the delays that real ones have.

use offramp_core::{
    SignedDuration, Timestamp,
    kubernetes::{ObjectName, Pod, PodPhase, node_changes::OUT_OF_SERVICE_TAINT},
    minutes, seconds,
};

use super::{Host, KubeState, Resident, Way};
use crate::{Actor, Effect, PodChange};

/// The default toleration of a node that is not Ready.
const TOLERATED: SignedDuration = minutes(5);
const ORPHAN_COLLECTED_AFTER: SignedDuration = seconds(40);
/// The time from a pod's binding until its containers run.
const CONTAINERS_START_IN: SignedDuration = seconds(1);
/// What the containers get after a preStop hook that has used up the grace period.
const GRACE_OVERRUN: SignedDuration = seconds(2);
const CRASH_LOOP: &str = "CrashLoopBackOff";

enum Turn {
    Runs { ready: bool },
    Crashes,
    Restarts,
    Succeeds,
    Stops { is_killed: bool },
    Expelled,
    Goes,
}

/// Returns the delay before a restart: 1 s for the first, then 10 s, doubling up to five minutes.
fn back_off(restarts: u32) -> SignedDuration {
    restarts.checked_sub(1).map_or(seconds(1), |earlier| seconds(10 << earlier.min(5)).min(minutes(5)))
}

/// Returns the time from the end of a deleted pod's containers until its object goes: 0.1 to 1.7 s.
fn removal_delay(pod: &Pod) -> SignedDuration {
    SignedDuration::from_millis(100 + pod.name.name.bytes().map(i64::from).sum::<i64>() % 17 * 100)
}

impl KubeState {
    /// Returns the pod's node, if that can keep the pod from running.
    fn troubling_host(&self, pod: &Pod) -> Option<&Host> {
        self.hosts.get(pod.node.as_ref()?).filter(|_| !pod.belongs_to_node())
    }

    /// Returns why the pod's containers never become Ready.
    fn failure_of(&self, Resident { pod, behaviour, .. }: &Resident) -> Option<String> {
        let by_host = self.troubling_host(pod).and_then(|host| host.fails_pods.clone());
        by_host.or(behaviour.crashing.then(|| CRASH_LOOP.into())).filter(|_| pod.node.is_some())
    }

    fn crashes_after(&self, Resident { pod, behaviour, .. }: &Resident) -> Option<SignedDuration> {
        self.troubling_host(pod).and_then(|host| host.crashes_pods_after).or(behaviour.crashes_after)
    }

    fn due_turn(&self, resident: &Resident) -> Option<Turn> {
        let Resident { pod, behaviour, .. } = resident;
        let after = |since: Timestamp, wait| self.timer.reached(since + wait);
        let goes = pod.finalizers.is_empty().then_some(Turn::Goes);
        // It was stuck already, and nothing here does what its finalizer waits for.
        if self.is_imported && pod.is_terminating() && goes.is_none() {
            return None;
        }
        if let Some(since) = resident.orphaned_at {
            return after(since, ORPHAN_COLLECTED_AFTER).then_some(Turn::Goes);
        }
        // The API server needs no kubelet to delete these.
        if pod.is_terminating()
            && (pod.node.is_none() || (pod.is_finished() && resident.stopped_at.is_none()))
        {
            return goes.or((!pod.is_finished()).then_some(Turn::Succeeds));
        }
        let host =
            self.hosts.get(pod.node.as_ref()?).filter(|_| !pod.is_finished() || pod.is_terminating())?;
        if let Some(since) = host.node.unready_since() {
            if pod.ready {
                return Some(Turn::Runs { ready: false });
            }
            if !pod.belongs_to_node() && host.node.has_taint(OUT_OF_SERVICE_TAINT) {
                return Some(Turn::Goes);
            }
            if pod.must_leave() && !pod.is_terminating() && after(since, TOLERATED) {
                return Some(Turn::Expelled);
            }
        }
        if host.silent_since.is_some() {
            return None;
        }
        if let Some(at) = resident.stopped_at {
            return goes.filter(|_| after(at, removal_delay(pod)));
        }
        if let (Some(told_at), Some(stops_by)) = (resident.told_at, pod.stops_by) {
            let overruns = pod.pre_stop_sleep.is_some_and(|sleep| told_at + sleep >= stops_by);
            let killed_at = if overruns { stops_by + GRACE_OVERRUN } else { stops_by };
            let ends_at = told_at + behaviour.stops_in;
            let stops = Turn::Stops { is_killed: killed_at < ends_at };
            return self.timer.reached(ends_at.min(killed_at)).then_some(stops);
        }
        let first_refusal = resident.refused_at.first().zip(behaviour.moved_by_operator_in);
        if first_refusal.is_some_and(|(at, wait)| after(*at, wait)) {
            return Some(Turn::Expelled);
        }
        if behaviour.runs_for.is_some_and(|wait| after(resident.started_at, wait)) {
            return Some(Turn::Succeeds);
        }
        self.due_turn_of_containers(resident, host)
    }

    fn due_turn_of_containers(&self, resident: &Resident, host: &Host) -> Option<Turn> {
        let Resident { pod, behaviour, .. } = resident;
        let has_run_for = |wait| self.timer.reached(resident.runs_since + wait);
        if let Some(at) = resident.crashed_at {
            return self.timer.reached(at + back_off(pod.restarts)).then_some(Turn::Restarts);
        }
        if self.crashes_after(resident).is_some_and(has_run_for) {
            return Some(Turn::Crashes);
        }
        let ready = self.failure_of(resident).is_none() && host.node.is_ready();
        let starts = pod.phase != PodPhase::Running || pod.ready != ready || resident.killed;
        let ready_in =
            if pod.has_no_probe { behaviour.starts_in.min(CONTAINERS_START_IN) } else { behaviour.starts_in };
        let may_start = || !self.is_attached_elsewhere(pod) && has_run_for(ready_in);
        (starts && (pod.ready || may_start())).then_some(Turn::Runs { ready })
    }

    /// Whether nothing more happens to the pod until it or its node changes.
    fn is_settled(&self, resident: &Resident) -> bool {
        let Resident { pod, behaviour, .. } = resident;
        let host = pod.node.as_ref().and_then(|node| self.hosts.get(node));
        let runs = pod.phase == PodPhase::Running && pod.ready && !resident.killed;
        let has_an_end =
            behaviour.runs_for.or(self.crashes_after(resident)).is_some() || !resident.refused_at.is_empty();
        let runs_on = runs && !has_an_end && self.failure_of(resident).is_none();
        (pod.is_finished() || (runs_on && host.is_some_and(|host| host.node.is_ready())))
            && !pod.is_terminating()
            && resident.orphaned_at.is_none()
    }

    pub(super) fn step_pods(&mut self) -> bool {
        let mut unsettled = std::mem::take(&mut self.residents.unsettled);
        unsettled.retain(|name| self.residents.get(name).is_some_and(|it| !self.is_settled(it)));
        let due = |resident: &Resident| self.due_turn(resident).map(|turn| (resident.pod.name.clone(), turn));
        let turns: Vec<_> = self.residents.named(Some(&unsettled)).filter_map(due).collect();
        self.residents.unsettled = unsettled;
        let (moved, now, stamp) = (!turns.is_empty(), self.now(), self.stamp());
        let finish =
            |pod: &mut Pod, phase| (pod.phase, pod.ready, pod.finished_at) = (phase, false, Some(stamp));
        for (name, turn) in turns {
            match turn {
                Turn::Runs { ready } => self.run_pod(&name, ready),
                Turn::Crashes => self.crash_pod(&name),
                Turn::Restarts => self.edit_pod(&name, |it| {
                    (it.runs_since, it.crashed_at) = (now, None);
                    (it.pod.restarts, it.pod.waiting_reason) = (it.pod.restarts + 1, None);
                }),
                Turn::Succeeds => {
                    self.count_success(&name);
                    self.edit_pod(&name, |it| finish(&mut it.pod, PodPhase::Succeeded));
                }
                Turn::Stops { is_killed } => self.edit_pod(&name, |it| {
                    finish(&mut it.pod, if is_killed { PodPhase::Failed } else { PodPhase::Succeeded });
                    (it.stopped_at, it.pod.was_killed, it.pod.waiting_reason) = (Some(now), is_killed, None);
                }),
                Turn::Expelled => self.remove_pod(&name, self.residents[&name].pod.grace, Way::ByAnother),
                Turn::Goes => self.drop_pod(&name),
            }
        }
        moved
    }

    fn crash_pod(&mut self, name: &ObjectName) {
        let (now, stamp, node) = (self.now(), self.stamp(), self.residents[name].pod.node.clone());
        self.edit_pod(name, |Resident { pod, crashed_at, .. }| {
            pod.ready_changed_at = if pod.ready { Some(stamp) } else { pod.ready_changed_at };
            (*crashed_at, pod.restarted_at) = (Some(now), Some(stamp));
            (pod.phase, pod.ready) = (PodPhase::Running, false);
            pod.waiting_reason = (pod.restarts > 0).then(|| CRASH_LOOP.into());
        });
        self.note(Actor::Kubernetes, node.as_deref(), format_args!("pod {name} crashes"));
    }

    fn run_pod(&mut self, name: &ObjectName, ready: bool) {
        let (stamp, node) = (self.stamp(), self.residents[name].pod.node.clone().unwrap_or_default());
        let alive = self.hosts.get(&node).is_some_and(|host| host.silent_since.is_none());
        let failure = self.failure_of(&self.residents[name]);
        self.edit_pod(name, |Resident { pod, killed, .. }| {
            *killed &= !alive;
            (pod.phase, pod.ready, pod.ready_changed_at) = (PodPhase::Running, ready, Some(stamp));
            // A container that is in a crash loop has been started again at least twice.
            pod.restarts = pod.restarts.max(if failure.as_deref() == Some(CRASH_LOOP) { 2 } else { 0 });
            pod.waiting_reason.clone_from(&failure);
        });
        if ready && !self.residents[name].pod.belongs_to_node() {
            self.note(Actor::Kubernetes, Some(&node), format_args!("pod {name} is Ready on {node}"));
            self.journal.tag(|| Effect::Pod(name.clone(), PodChange::Ready));
        } else if let Some(failure) = failure {
            self.note(
                Actor::Kubernetes,
                Some(&node),
                format_args!("pod {name} fails with {failure} on {node}"),
            );
            self.journal.tag(|| Effect::PodFails(name.clone()));
        }
    }
}

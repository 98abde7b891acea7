//! Watches a roll's new nodes and the pods on them, for a sign that their image is bad.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::{Fleet, Machine, Machines};
use crate::{
    CauseKind, InstanceId,
    drain::replicas::Replicas,
    fleet::repair,
    kubernetes::{Pod, PodPhase, WorkloadRef},
    minutes,
    policy::signal::GateState,
    record::EvictedWorkload,
    roll::Roll,
    seconds,
};

/// The most workloads that a Roll watches, which keeps the resource small.
const WATCHED_WORKLOADS: usize = 300;
const WATCHED_REVISIONS: usize = 1_000;
/// The most new nodes of a roll whose pods one sweep reads.
const NODES_A_SWEEP: usize = 40;
/// How long a pod that was Ready may fail its probe, as a busy one does now and then.
const PROBE_PATIENCE: SignedDuration = seconds(30);

/// What one sweep has read of a roll's new nodes.
#[derive(Debug, Default)]
pub struct NewNodePods {
    /// When the reading began.
    pub at: Timestamp,
    /// The names of the nodes that were read.
    pub nodes: BTreeSet<String>,
    /// Their pods, without those from before the roll.
    pub pods: Vec<Pod>,
    /// The pods, on any node, of the workloads that have a pod in doubt.
    pub siblings: Vec<Pod>,
}

/// Returns the destination's instances in service that the roll is not to replace. One from before the roll takes moved pods
/// like any other, but counts only while it is Ready, since its own failure is not the roll's doing.
pub fn new_machines<'a, 'b>(roll: &Roll, machines: &'a Machines<'b>) -> Vec<&'a Machine<'b>> {
    let old: BTreeSet<_> = roll.status.instances.iter().map(|instance| &instance.id).collect();
    let is_new = |machine: &&Machine<'_>| {
        machine.pool_id() == Some(roll.destination())
            && machine.in_service()
            && (roll.existed_at(machine.instance.launched_at) || machine.is_ready())
            && !old.contains(&machine.instance.id)
    };
    machines.values().filter(is_new).collect()
}

/// Returns the names of the new nodes that this sweep is to read. At the end of a soak those are the next that it has to
/// check, and otherwise another part each minute.
pub fn nodes_to_watch(roll: &Roll, machines: &Machines<'_>, now: Timestamp) -> BTreeSet<String> {
    let soak = roll.status.soak.as_ref().filter(|soak| now >= soak.until);
    let due = soak.into_iter().flat_map(|soak| soak.unchecked()).filter_map(|id| machines.get(id)?.node);
    let mut new = Vec::from_iter(new_machines(roll, machines).into_iter().filter_map(|it| it.node));
    let first = (now.as_second() / 60).unsigned_abs() as usize * NODES_A_SWEEP % new.len().max(1);
    new.rotate_left(first);
    let mut names = BTreeSet::new();
    for node in due.chain(new) {
        names.extend((names.len() < NODES_A_SWEEP).then(|| node.name.clone()));
    }
    names
}

/// Drops the pods that a node had before the roll, since those say nothing about it.
pub fn drop_earlier_pods(pods: &mut Vec<Pod>, roll: &Roll, machines: &Machines<'_>) {
    let launched = machines.values().filter(|machine| roll.existed_at(machine.instance.launched_at));
    let launched = BTreeSet::from_iter(launched.map(Machine::name));
    pods.retain(|pod| {
        roll.existed_at(pod.started_at.unwrap_or(pod.created_at))
            || pod.node.as_deref().is_some_and(|name| launched.contains(name))
    });
}

/// Whether a pod is not Ready, has restarted in the roll's soak, or was ended by its kubelet.
pub fn is_in_doubt(pod: &Pod, roll: &Roll) -> bool {
    !pod.is_terminating()
        && (was_ended(pod, roll) || (pod.must_leave() && (!pod.ready || has_restarted_in_soak(pod, roll))))
}

/// Whether its kubelet has ended a pod of this attempt, as it does when the node's disk or memory runs out.
fn was_ended(pod: &Pod, roll: &Roll) -> bool {
    pod.phase == PodPhase::Failed && !pod.belongs_to_node() && Some(pod.created_at) > roll.attempt_began_at()
}

fn has_restarted_in_soak(pod: &Pod, roll: &Roll) -> bool {
    roll.status
        .soak
        .as_ref()
        .is_some_and(|soak| pod.created_at < soak.since && pod.restarted_at > Some(soak.since))
}

/// One sweep's view of a roll's new nodes.
pub(super) struct Trial<'a> {
    pub fleet: &'a Fleet<'a>,
    /// The new instances, without those that are on their way out for another reason.
    pub new: Vec<&'a Machine<'a>>,
    pub read: Option<&'a NewNodePods>,
}

impl<'a> Trial<'a> {
    /// Notes the workloads that a drain found Ready on an old node, or that are Ready on a new one.
    pub fn note_moved_workloads<'r>(
        &self,
        roll: &mut Roll,
        evicted: impl Iterator<Item = &'r EvictedWorkload>,
    ) {
        let staying = |ready| {
            self.pods().filter(move |pod| pod.ready == ready && pod.must_leave() && !pod.is_terminating())
        };
        let of_pods = |ready| staying(ready).filter_map(Pod::workload).collect::<BTreeSet<_>>();
        let (evicted, status) = (Vec::from_iter(evicted), &mut roll.status);
        let workloads = evicted.iter().map(|it| it.workload.clone()).chain(&of_pods(true) - &of_pods(false));
        add_new(&mut status.moved, workloads, WATCHED_WORKLOADS);
        let revisions =
            evicted.iter().flat_map(|it| &it.revisions).chain(staying(true).filter_map(Pod::revision));
        add_new(&mut status.moved_revisions, revisions.cloned(), WATCHED_REVISIONS);
    }

    /// Whether pods have been moved, and these nodes run no pod of their workloads nor a Ready one of any other.
    /// `None` if no pods could be read.
    pub fn carry_nothing(&self, machines: &[&Machine<'_>], roll: &Roll) -> Option<bool> {
        let (read, moved) = (self.read?, &roll.status.moved);
        let is_moved = |pod: &&Pod| {
            pod.must_leave() && pod.workload().is_some_and(|it| pod.ready || moved.contains(&it))
        };
        let carrying =
            BTreeSet::from_iter(self.pods().filter(is_moved).filter_map(|pod| pod.node.as_deref()));
        let is_idle = |machine: &&Machine<'_>| {
            read.nodes.contains(machine.name()) && !carrying.contains(machine.name())
        };
        Some(!moved.is_empty() && machines.iter().all(is_idle))
    }

    /// Returns why the new nodes have failed, if they have. In a soak one lasting failure is enough. Otherwise it takes
    /// half of the new nodes, or of a workload's pods on them, since a large group always has a few that fail.
    pub fn failure(&self, roll: &Roll) -> Option<String> {
        let is_soaking = roll.status.soak.is_some();
        let joined = self.new.iter().filter(|it| it.node.is_some() && !self.is_booting(it));
        let unready = Vec::from_iter(joined.clone().filter(|it| !it.is_ready()));
        if let Some(machine) = unready.first().filter(|_| is_soaking || unready.len() * 2 >= joined.count()) {
            return Some(format!("the new node {} is not Ready", machine.name()));
        }
        let of_pod = |(pod, workload, machine): (&Pod, WorkloadRef, &Machine<'_>)| {
            let state = self.state_of(pod, roll, machine)?;
            let alike = Vec::from_iter(self.pods().filter(|it| workload.owns(it) && !it.is_terminating()));
            let failing = alike.iter().filter(|it| self.state_of(it, roll, machine).is_some()).count();
            ((is_soaking && is_down(pod)) || failing * 2 >= alike.len()).then(|| {
                format!(
                    "{workload} has stopped being Ready: pod {} {state} on {}",
                    pod.name.name,
                    machine.name()
                )
            })
        };
        self.doubts(roll).find_map(of_pod).or_else(|| self.halting_gate(roll))
    }

    /// Whether this sweep has read the node's pods, and each watched one that came before `until` is Ready.
    pub fn is_sound(&self, id: &InstanceId, roll: &Roll, until: Timestamp) -> bool {
        let is_read = |machine: &&Machine<'_>| {
            machine.instance.id == *id && self.read.is_some_and(|read| read.nodes.contains(machine.name()))
        };
        self.new.iter().any(is_read)
            && !self
                .doubts(roll)
                .any(|(pod, _, on)| on.instance.id == *id && is_down(pod) && pod.created_at <= until)
    }

    pub fn is_booting(&self, machine: &Machine<'_>) -> bool {
        repair::is_booting(machine.instance, machine.node, &machine.rules, self.fleet.now)
    }

    fn pods(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.read.into_iter().flat_map(|read| &read.pods)
    }

    fn machine_of(&self, pod: &Pod) -> Option<&'a Machine<'a>> {
        self.new.iter().copied().find(|machine| pod.node.as_deref() == Some(machine.name()))
    }

    /// Returns the watched pods on Ready new nodes that are in doubt, without those of a bad release.
    fn doubts(&self, roll: &Roll) -> impl Iterator<Item = (&'a Pod, WorkloadRef, &'a Machine<'a>)> {
        self.pods().filter(|pod| is_in_doubt(pod, roll)).filter_map(|pod| {
            let workload = pod.workload().filter(|workload| roll.status.moved.contains(workload))?;
            let machine = self.machine_of(pod).filter(|machine| machine.is_ready())?;
            (!self.is_bad_release(pod, &workload, machine, roll)).then_some((pod, workload, machine))
        })
    }

    /// Whether a pod fails for its workload's own reasons: its revision has never been Ready, or half of that revision's
    /// pods on old nodes fail too. Another group's node with the same AMI is no old node.
    fn is_bad_release(&self, pod: &Pod, workload: &WorkloadRef, on: &Machine<'_>, roll: &Roll) -> bool {
        let replicas = Replicas::of(workload, self.read.into_iter().flat_map(|read| &read.siblings));
        let alike = || replicas.iter().filter(|other| other.revision() == pod.revision());
        let is_old = |machine: &Machine<'_>| {
            let is_to_replace =
                roll.status.instances.iter().any(|it| it.id == machine.instance.id && !it.suspect);
            machine.is_ready() && (is_to_replace || machine.instance.image != on.instance.image)
        };
        let mut old_nodes = BTreeSet::from_iter(alike().filter_map(|other| other.node.as_deref()));
        for machine in self.fleet.machines.values() {
            if old_nodes.contains(machine.name()) && !is_old(machine) {
                old_nodes.remove(machine.name());
            }
        }
        let is_on_old_node =
            |other: &&Pod| other.node.as_deref().is_some_and(|name| old_nodes.contains(name));
        let on_old_nodes = Vec::from_iter(alike().filter(is_on_old_node));
        let has_failed = |other: &&&Pod| {
            has_restarted_in_soak(other, roll)
                || (!other.ready
                    && (other.failure_reason().is_some() || unready_again_since(other).is_some()))
        };
        let is_untried =
            pod.revision().is_some_and(|revision| !roll.status.moved_revisions.contains(revision));
        (is_untried && !alike().any(|other| other.ready))
            || (!on_old_nodes.is_empty()
                && on_old_nodes.iter().filter(has_failed).count() * 2 >= on_old_nodes.len())
    }

    /// Says how the pod has failed, or returns `None` while it may yet be well.
    fn state_of(&self, pod: &Pod, roll: &Roll, machine: &Machine<'_>) -> Option<String> {
        let (now, started_at) = (self.fleet.now, pod.started_at.unwrap_or(pod.created_at));
        // A pod that came later, as in a scale-up, has as long to start as an evicted one.
        let due_at = unready_again_since(pod)
            .map_or(started_at + machine.rules.drain.recovery_timeout.0.max(minutes(1)), |at| {
                at + PROBE_PATIENCE
            });
        match pod.failure_reason() {
            _ if has_restarted_in_soak(pod, roll) => Some("has crashed".into()),
            _ if was_ended(pod, roll) => Some("was ended by the kubelet".into()),
            _ if !is_down(pod) => None,
            // One throttled pull is tried again by the next sweep.
            Some(reason) if reason.contains("Image") && now < started_at + minutes(1) => None,
            Some(reason) => Some(format!("is in {reason}")),
            None => (now >= due_at).then(|| "is not Ready".into()),
        }
    }

    fn halting_gate(&self, roll: &Roll) -> Option<String> {
        let rules = &self.new.first().filter(|_| !roll.status.goes_back)?.rules;
        rules.gates_for(CauseKind::Roll).filter(|gate| gate.halts_rolls).find_map(|gate| {
            let GateState::Closed(why) = self.fleet.readings.gates.get(&gate.signal()?)? else { return None };
            Some(format!("gate {} has closed: {why}", gate.name))
        })
    }
}

/// Whether the pod is not Ready, and is still meant to be.
fn is_down(pod: &Pod) -> bool {
    !pod.ready && !pod.is_finished()
}

fn add_new<T: PartialEq>(known: &mut Vec<T>, found: impl Iterator<Item = T>, most: usize) {
    for item in found {
        if known.len() < most && !known.contains(&item) {
            known.push(item);
        }
    }
}

/// Returns since when a pod that has been Ready is not. A kubelet first sets the condition as it takes the pod on.
fn unready_again_since(pod: &Pod) -> Option<Timestamp> {
    pod.ready_changed_at
        .filter(|at| !pod.ready && *at > pod.started_at.unwrap_or(pod.created_at) + seconds(5))
}

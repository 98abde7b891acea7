//! Watches a roll's new nodes and the pods on them, for a sign that their image is bad.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::{Fleet, Machine, Machines};
use crate::{
    CauseKind, InstanceId,
    drain::replicas::Replicas,
    fleet::repair,
    kubernetes::{Pod, WorkloadRef},
    minutes,
    policy::signal::GateState,
    record::EvictedWorkload,
    roll::{Roll, RollInstance},
    seconds,
};

/// The most workloads that a Roll watches, which keeps the resource small.
const WATCHED_WORKLOADS: usize = 300;
/// The most new nodes of a roll whose pods one sweep reads.
const NODES_A_SWEEP: usize = 40;
/// How long a pod that was Ready may fail its probe, as a busy one does now and then.
const PROBE_PATIENCE: SignedDuration = seconds(30);

/// What one sweep has read of a roll's new nodes.
#[derive(Debug, Default)]
pub struct NewNodePods {
    /// The names of the nodes that were read.
    pub nodes: BTreeSet<String>,
    pub pods: Vec<Pod>,
    /// The pods, on any node, of the workloads that have a pod in doubt.
    pub siblings: Vec<Pod>,
}

/// Returns the group's instances in service that have started since the roll did, and that it is not to replace.
pub fn new_machines<'a, 'b>(
    roll: &Roll,
    old: &[RollInstance],
    machines: &'a Machines<'b>,
) -> Vec<&'a Machine<'b>> {
    let old: BTreeSet<_> = old.iter().map(|instance| &instance.id).collect();
    let is_new = |machine: &&Machine<'_>| {
        machine.member.is_some_and(|member| member.group == roll.spec.group)
            && machine.in_service()
            && Some(machine.instance.launched_at) > roll.status.started_at
            && !old.contains(&machine.instance.id)
    };
    machines.values().filter(is_new).collect()
}

/// Returns the names of the new nodes that this sweep is to read. At the end of a soak those are the next that it has to
/// check, and otherwise another part each minute.
pub fn nodes_to_watch(roll: &Roll, machines: &Machines<'_>, now: Timestamp) -> BTreeSet<String> {
    let soak = roll.status.soak.as_ref().filter(|soak| now >= soak.until);
    let due = soak.into_iter().flat_map(|soak| soak.unchecked()).filter_map(|id| machines.get(id)?.node);
    let mut new = Vec::from_iter(
        new_machines(roll, &roll.status.instances, machines).into_iter().filter_map(|it| it.node),
    );
    let first = (now.as_second() / 60).unsigned_abs() as usize * NODES_A_SWEEP % new.len().max(1);
    new.rotate_left(first);
    let mut names = BTreeSet::new();
    for node in due.chain(new) {
        names.extend((names.len() < NODES_A_SWEEP).then(|| node.name.clone()));
    }
    names
}

/// Whether a pod is not Ready, or has restarted in the roll's soak.
pub fn is_in_doubt(pod: &Pod, roll: &Roll) -> bool {
    pod.must_leave() && !pod.is_terminating() && (!pod.ready || has_restarted_in_soak(pod, roll))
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
    /// Adds to `status.moved` the workloads that a drain found Ready on an old node, or that are Ready on a new one.
    pub fn note_moved_workloads<'r>(
        &self,
        roll: &mut Roll,
        evicted: impl Iterator<Item = &'r EvictedWorkload>,
    ) {
        let of_pods = |ready| {
            let pods = self
                .pods()
                .filter(move |pod| pod.ready == ready && pod.must_leave() && !pod.is_terminating());
            pods.filter_map(Pod::workload).collect::<BTreeSet<_>>()
        };
        for workload in evicted.map(|it| it.workload.clone()).chain(&of_pods(true) - &of_pods(false)) {
            if roll.status.moved.len() < WATCHED_WORKLOADS && !roll.status.moved.contains(&workload) {
                roll.status.moved.push(workload);
            }
        }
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
            ((is_soaking && !pod.ready) || failing * 2 >= alike.len()).then(|| {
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
                .any(|(pod, _, on)| on.instance.id == *id && !pod.ready && pod.created_at <= until)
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
            (!self.is_bad_release(pod, &workload, roll)).then_some((pod, workload, machine))
        })
    }

    /// Whether a pod fails for its workload's own reasons: its revision fails on old nodes too, or is being rolled out
    /// and is Ready nowhere.
    fn is_bad_release(&self, pod: &Pod, workload: &WorkloadRef, roll: &Roll) -> bool {
        let replicas = Replicas::of(workload, self.read.into_iter().flat_map(|read| &read.siblings));
        let alike = || replicas.iter().filter(|other| other.revision() == pod.revision());
        let fails_on_old_node = |other: &Pod| {
            let is_on_old_node = other.node.is_some() && self.machine_of(other).is_none();
            is_on_old_node && ((!other.ready && self.has_failed(other)) || has_restarted_in_soak(other, roll))
        };
        alike().any(fails_on_old_node)
            || (workload.has_replica_sets()
                && !alike().any(|other| other.ready)
                && replicas.ready().next().is_some())
    }

    /// Whether an unready pod is more than slow to start.
    fn has_failed(&self, pod: &Pod) -> bool {
        pod.failure_reason().is_some() || unready_again_since(pod).is_some()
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
            _ if pod.ready => None,
            // One throttled pull is tried again by the next sweep.
            Some(reason) if reason.contains("Image") && now < started_at + minutes(1) => None,
            Some(reason) => Some(format!("is in {reason}")),
            None => (now >= due_at).then(|| "is not Ready".into()),
        }
    }

    fn halting_gate(&self, roll: &Roll) -> Option<String> {
        let rules = &self.new.first().filter(|_| roll.status.has_moved_pods)?.rules;
        rules.gates_for(CauseKind::Roll).filter(|gate| gate.halts_rolls).find_map(|gate| {
            let GateState::Closed(why) = self.fleet.readings.gates.get(&gate.signal()?)? else { return None };
            Some(format!("gate {} has closed: {why}", gate.name))
        })
    }
}

/// Returns since when a pod that has been Ready is not. A kubelet first sets the condition as it takes the pod on.
fn unready_again_since(pod: &Pod) -> Option<Timestamp> {
    pod.ready_changed_at
        .filter(|at| !pod.ready && *at > pod.started_at.unwrap_or(pod.created_at) + seconds(5))
}

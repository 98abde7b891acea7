//! Pods: how they behave, and how they come and go.

use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    kubernetes::{ObjectName, Pod, PodPhase, Refusal},
    seconds,
};

use super::KubeState;
use crate::{Actor, Effect, PodChange};

/// How a pod's containers act.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Behaviour {
    /// The time from the start of its containers until it answers. Without a probe it is Ready before that.
    pub starts_in: SignedDuration,
    /// The time from SIGTERM to its end, unless its grace period is shorter.
    pub stops_in: SignedDuration,
    /// It runs but never becomes Ready.
    pub crashing: bool,
    /// It crashes this long after each start, and may have been Ready until then.
    pub crashes_after: Option<SignedDuration>,
    /// Its operator deletes it this long after the first eviction that is refused.
    pub moved_by_operator_in: Option<SignedDuration>,
    /// A Job's pod succeeds this long after it was bound.
    pub runs_for: Option<SignedDuration>,
    /// The answer to every eviction, whatever the PDBs say.
    pub refusal: Option<Refusal>,
    /// How long an admission webhook takes over each eviction. From [`CALL_LIMIT`](super::CALL_LIMIT) on it
    /// hangs: the call gets no answer and has no effect.
    pub eviction_takes: SignedDuration,
    /// How long an admission webhook takes over each deletion through the `Cluster` trait.
    pub deletion_takes: SignedDuration,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            starts_in: seconds(10),
            stops_in: seconds(5),
            crashing: false,
            crashes_after: None,
            moved_by_operator_in: None,
            runs_for: None,
            refusal: None,
            eviction_takes: SignedDuration::ZERO,
            deletion_takes: SignedDuration::ZERO,
        }
    }
}

/// A pod, and what only the simulation knows of it.
#[derive(Debug, Clone)]
pub struct Resident {
    pub pod: Pod,
    pub behaviour: Behaviour,
    pub(super) version: u64,
    /// When it was bound to its node.
    pub started_at: Timestamp,
    /// When each eviction of it was refused.
    pub refused_at: Vec<Timestamp>,
    /// When its containers last started.
    pub runs_since: Timestamp,
    /// When its containers crashed, while they wait to be started again.
    pub(super) crashed_at: Option<Timestamp>,
    pub(super) told_at: Option<Timestamp>,
    /// When its containers ended after it was told to stop.
    pub(super) stopped_at: Option<Timestamp>,
    pub(super) orphaned_at: Option<Timestamp>,
    /// Its containers died with the machine and have not started again.
    pub(super) killed: bool,
}

impl Resident {
    /// Whether its containers died with the machine and have not started again.
    pub fn was_killed(&self) -> bool {
        self.killed
    }

    /// Whether it has to leave before its machine goes, and has not died already.
    pub fn is_exposed(&self) -> bool {
        self.pod.must_leave() && !self.killed
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Removal {
    pub at: Timestamp,
    /// The pod as it was just before its removal.
    pub pod: Pod,
    pub way: Way,
    /// The instance of its node.
    pub instance: Option<InstanceId>,
    /// When it was bound to its node.
    pub bound_at: Timestamp,
    /// Why an eviction would have been refused at that moment.
    pub refusal: Option<Refusal>,
    /// How many other pods of its owner were Ready.
    pub ready_siblings: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Evicted through the `Cluster` trait.
    Evicted,
    /// Deleted through the `Cluster` trait, despite any PDB, with this grace period.
    Deleted(SignedDuration),
    /// Removed by a controller, a person or another drainer.
    ByAnother,
    /// It was still running when its machine went off.
    Killed,
    /// It was still running when its kubelet registered as another Node.
    Disowned,
}

impl KubeState {
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.residents.iter().map(|resident| &resident.pod)
    }

    /// Counts the pods of this workload that are Ready and have not been told to stop.
    pub fn ready_replicas(&self, workload: &ObjectName) -> usize {
        let serves = |it: &&Resident| it.pod.ready && !it.pod.is_terminating() && !it.killed;
        self.residents.of_owner(workload).filter(serves).count()
    }

    fn removal(&self, resident: &Resident, way: Way) -> Removal {
        let pod = resident.pod.clone();
        let owner = pod.owner.as_ref().map(|owner| ObjectName::new(&pod.name.namespace, &owner.name));
        let counted = pod.ready && !pod.is_terminating() && !resident.killed;
        Removal {
            at: self.now(),
            way,
            instance: pod.node.as_ref().and_then(|node| self.hosts.get(node)?.node.instance.clone()),
            bound_at: resident.started_at,
            refusal: self.refusal(&pod.name),
            ready_siblings: owner.map_or(0, |owner| self.ready_replicas(&owner) - usize::from(counted)),
            pod,
        }
    }

    pub fn resident(&self, name: &ObjectName) -> Option<&Resident> {
        self.residents.get(name)
    }

    pub fn pod(&self, name: &ObjectName) -> Option<&Pod> {
        self.residents.get(name).map(|resident| &resident.pod)
    }

    pub fn pods_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Pod> {
        self.residents.on_node(node).map(|resident| &resident.pod)
    }

    pub fn pods_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Pod> {
        self.residents.in_namespace(namespace).map(|resident| &resident.pod)
    }

    /// Adds a pod as it is, with a UID if it has none. Nothing replaces it unless its owner is a workload here.
    pub fn add_pod(&mut self, mut pod: Pod, behaviour: Behaviour) {
        if pod.uid.is_empty() {
            pod.uid = self.next_uid();
        }
        let now = self.now();
        let told_at = pod.is_terminating().then_some(now);
        let mut resident = Resident {
            pod,
            behaviour,
            version: 0,
            started_at: now,
            refused_at: Vec::new(),
            runs_since: now,
            crashed_at: None,
            stopped_at: None,
            told_at,
            orphaned_at: None,
            killed: false,
        };
        self.bind_local_volumes(&resident.pod);
        resident.version = self.next_version();
        self.feeds.pod_changed(&resident.pod);
        self.residents.insert(resident);
    }

    pub fn edit_pod(&mut self, name: &ObjectName, change: impl FnOnce(&mut Resident)) {
        let version = self.next_version();
        self.residents.edit(name, |resident| {
            change(resident);
            resident.version = version;
            self.feeds.pod_changed(&resident.pod);
        });
    }

    /// Begins a graceful deletion. A second one can only bring the end nearer.
    pub fn remove_pod(&mut self, name: &ObjectName, grace: SignedDuration, way: Way) {
        let Some(pod) = self.pod(name).cloned() else { return };
        let (now, stops_by) = (self.now(), self.stamp() + grace);
        if pod.stops_by.is_some_and(|earlier| earlier <= stops_by || way == Way::Evicted) {
            return;
        }
        let removal = self.removal(&self.residents[name], way);
        self.count_failure(&pod);
        self.edit_pod(name, |resident| {
            resident.told_at.get_or_insert(now);
            resident.pod.stops_by = Some(stops_by);
        });
        let (how, change) = if way == Way::Evicted {
            ("evicted", PodChange::Evicted)
        } else {
            ("deleted", PodChange::Deleted)
        };
        self.note(Actor::Kubernetes, pod.node.as_deref(), format_args!("pod {name} is {how}"));
        self.journal.tag(|| Effect::Pod(name.clone(), change));
        self.removals.push(removal);
        if grace.is_zero() {
            self.drop_pod(name);
        }
    }

    pub(super) fn drop_pod(&mut self, name: &ObjectName) {
        let version = self.next_version();
        if let Some(Resident { pod, .. }) = self.residents.remove(name) {
            self.note(Actor::Kubernetes, pod.node.as_deref(), format_args!("pod {name} is gone"));
            self.journal.tag(|| Effect::Pod(name.clone(), PodChange::Gone));
            self.delete_ephemeral_claims(&pod);
            self.feeds.pod_gone(pod, version);
        }
    }

    pub(super) fn kill_pods_on(&mut self, node: &str, way: Way) {
        let runs = |it: &&Resident| it.is_exposed() && it.pod.phase == PodPhase::Running;
        let killed: Vec<_> = self.residents.on_node(node).filter(runs).map(|it| it.pod.clone()).collect();
        killed.iter().for_each(|pod| _ = self.residents.edit(&pod.name, |it| it.killed = true));
        for pod in killed {
            self.note(Actor::Kubernetes, Some(node), format_args!("pod {} dies with its machine", pod.name));
            self.journal.tag(|| Effect::Pod(pod.name.clone(), PodChange::Killed));
            self.removals.push(self.removal(&self.residents[&pod.name], way));
        }
    }

    pub(super) fn orphan_pods_on(&mut self, node: &str) {
        let now = self.now();
        for name in self.pods_on(node).map(|pod| pod.name.clone()).collect::<Vec<_>>() {
            self.residents.edit(&name, |resident| resident.orphaned_at = Some(now));
        }
    }
}

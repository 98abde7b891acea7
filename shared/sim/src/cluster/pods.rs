//! A pod's life on its node.

use offramp_core::{
    InstanceId, SignedDuration, Timestamp, minutes,
    node_changes::OUT_OF_SERVICE_TAINT,
    objects::{ObjectName, Pod, PodPhase, Refusal},
    seconds,
};

use super::KubeState;
use crate::{Actor, Effect, PodChange};

/// The default toleration of a node that is not Ready.
const TOLERATED: SignedDuration = minutes(5);
const ORPHAN_COLLECTED_AFTER: SignedDuration = seconds(40);

/// How a pod's containers act.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Behaviour {
    /// From being bound to being Ready.
    pub starts_in: SignedDuration,
    /// From SIGTERM to its end, unless its grace period is shorter.
    pub stops_in: SignedDuration,
    /// It runs but never becomes Ready.
    pub crashing: bool,
    /// Its operator deletes it this long after the first eviction that is refused.
    pub moved_by_operator_in: Option<SignedDuration>,
    /// A Job's pod succeeds this long after it was bound.
    pub runs_for: Option<SignedDuration>,
    /// The answer to every eviction, whatever the PDBs say.
    pub refusal: Option<Refusal>,
    /// How long an admission webhook takes over each eviction. From [`CALL_LIMIT`](super::CALL_LIMIT) on it
    /// hangs: the call gets no answer and has no effect.
    pub eviction_takes: SignedDuration,
    /// The same for a deletion through the `Cluster` trait.
    pub deletion_takes: SignedDuration,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            starts_in: seconds(10),
            stops_in: seconds(5),
            crashing: false,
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
    told_at: Option<Timestamp>,
    orphaned_at: Option<Timestamp>,
    /// Its containers died with the machine and have not started again.
    killed: bool,
}

impl Resident {
    /// Its containers died with the machine and have not started again.
    pub fn was_killed(&self) -> bool {
        self.killed
    }

    /// It has to leave before its machine goes, and has not died already.
    pub fn is_exposed(&self) -> bool {
        self.pod.must_leave() && !self.killed
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Removal {
    pub at: Timestamp,
    /// As it was just before.
    pub pod: Pod,
    pub way: Way,
    /// The instance of its node.
    pub instance: Option<InstanceId>,
    /// When it was bound to its node.
    pub bound_at: Timestamp,
    /// Why an eviction would have been refused at that moment.
    pub refusal: Option<Refusal>,
    /// The other pods of its owner that were Ready.
    pub ready_siblings: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Through the `Cluster` trait.
    Evicted,
    /// Through the `Cluster` trait, past any PDB, with this grace period.
    Deleted(SignedDuration),
    /// By a controller, a person or another drainer.
    ByAnother,
    /// It was still running when its machine went off.
    Killed,
    /// It was still running when its kubelet registered as another Node.
    Disowned,
}

enum Turn {
    Runs { ready: bool },
    Succeeds,
    Expelled,
    Goes,
}

impl KubeState {
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.residents.iter().map(|resident| &resident.pod)
    }

    /// The pods of this workload that are Ready and have not been told to stop.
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

    fn drop_pod(&mut self, name: &ObjectName) {
        let version = self.next_version();
        if let Some(Resident { pod, .. }) = self.residents.remove(name) {
            self.note(Actor::Kubernetes, pod.node.as_deref(), format_args!("pod {name} is gone"));
            self.journal.tag(|| Effect::Pod(name.clone(), PodChange::Gone));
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

    /// Why its containers do not stay up.
    fn failure_of(&self, Resident { pod, behaviour, .. }: &Resident) -> Option<String> {
        let host = self.hosts.get(pod.node.as_ref()?).filter(|_| !pod.belongs_to_node());
        host.and_then(|host| host.fails_pods.clone())
            .or(behaviour.crashing.then(|| "CrashLoopBackOff".into()))
    }

    fn due_turn(&self, resident: &Resident) -> Option<Turn> {
        let Resident { pod, behaviour, .. } = resident;
        let after = |since: Timestamp, wait| self.timer.reached(since + wait);
        let ends = || match (pod.finalizers.is_empty(), pod.is_finished()) {
            (true, _) => Some(Turn::Goes),
            (false, finished) => (!finished).then_some(Turn::Succeeds),
        };
        if let Some(since) = resident.orphaned_at {
            return after(since, ORPHAN_COLLECTED_AFTER).then_some(Turn::Goes);
        }
        if pod.is_terminating() && (pod.node.is_none() || pod.is_finished()) {
            return ends();
        }
        let host = self.hosts.get(pod.node.as_ref()?).filter(|_| !pod.is_finished())?;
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
        if let (Some(told_at), Some(stops_by)) = (resident.told_at, pod.stops_by) {
            return self.timer.reached(stops_by.min(told_at + behaviour.stops_in)).then(ends).flatten();
        }
        if resident
            .refused_at
            .first()
            .zip(behaviour.moved_by_operator_in)
            .is_some_and(|(at, wait)| after(*at, wait))
        {
            return Some(Turn::Expelled);
        }
        if behaviour.runs_for.is_some_and(|wait| after(resident.started_at, wait)) {
            return Some(Turn::Succeeds);
        }
        let ready = self.failure_of(resident).is_none() && host.node.is_ready();
        let starts = pod.phase != PodPhase::Running || pod.ready != ready || resident.killed;
        let may_start =
            || !self.is_attached_elsewhere(pod) && after(resident.started_at, behaviour.starts_in);
        (starts && (pod.ready || may_start())).then_some(Turn::Runs { ready })
    }

    /// Only a change to the pod or its node can give it a turn.
    fn is_settled(&self, resident: &Resident) -> bool {
        let Resident { pod, behaviour, .. } = resident;
        let host = pod.node.as_ref().and_then(|node| self.hosts.get(node));
        let runs = pod.phase == PodPhase::Running && pod.ready && !resident.killed;
        let has_an_end = behaviour.runs_for.is_some() || !resident.refused_at.is_empty();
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
        let (moved, stamp) = (!turns.is_empty(), self.stamp());
        for (name, turn) in turns {
            match turn {
                Turn::Runs { ready } => self.run_pod(&name, ready),
                Turn::Succeeds => self.edit_pod(&name, |Resident { pod, .. }| {
                    (pod.phase, pod.ready, pod.finished_at) = (PodPhase::Succeeded, false, Some(stamp));
                }),
                Turn::Expelled => self.remove_pod(&name, self.residents[&name].pod.grace, Way::ByAnother),
                Turn::Goes => self.drop_pod(&name),
            }
        }
        moved
    }

    fn run_pod(&mut self, name: &ObjectName, ready: bool) {
        let (stamp, node) = (self.stamp(), self.residents[name].pod.node.clone().unwrap_or_default());
        let alive = self.hosts.get(&node).is_some_and(|host| host.silent_since.is_none());
        let failure = self.failure_of(&self.residents[name]);
        self.edit_pod(name, |Resident { pod, killed, .. }| {
            *killed &= !alive;
            (pod.phase, pod.ready, pod.ready_changed_at) = (PodPhase::Running, ready, Some(stamp));
            pod.waiting_reason = failure;
        });
        if ready && !self.residents[name].pod.belongs_to_node() {
            self.note(Actor::Kubernetes, Some(&node), format_args!("pod {name} is Ready on {node}"));
            self.journal.tag(|| Effect::Pod(name.clone(), PodChange::Ready));
        }
    }
}

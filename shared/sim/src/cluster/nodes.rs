//! Nodes, their kubelets' health, and the node controller.

use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    kubernetes::{
        KARPENTER_POOL, Node, NodeCondition, Pod, PodPhase, Resources, Taint, ZONE_LABEL,
        node_changes::{EXCLUDE_LABEL, is_excluded},
    },
    seconds,
};

use super::{KubeState, Way};
use crate::{Actor, labels};

const UNREACHABLE_AFTER: SignedDuration = seconds(46);
const READY_AFTER: SignedDuration = seconds(10);
const BALANCER_LAG: SignedDuration = seconds(5);
pub(super) const UNSCHEDULABLE_TAINT: &str = "node.kubernetes.io/unschedulable";
const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";
const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";
pub(super) const KARPENTER_TAINT: &str = "karpenter.sh/disrupted";

/// A node, and what only the simulation knows of it.
#[derive(Debug, Clone)]
pub struct Host {
    pub node: Node,
    /// When its kubelet stopped.
    pub silent_since: Option<Timestamp>,
    /// Another party that evicts its pods, within their PDBs.
    pub drained_by: Option<Actor>,
    /// The load balancer controller wants it as a target.
    pub balanced: bool,
    /// Pods that are no DaemonSet's wait here for this reason, and never become Ready.
    pub fails_pods: Option<String>,
    /// Pods that are no DaemonSet's crash here this long after each start.
    pub crashes_pods_after: Option<SignedDuration>,
    powered: bool,
    excluded_since: Option<Timestamp>,
    ready_at: Option<Timestamp>,
    /// When its agents finish starting.
    started_at: Option<Timestamp>,
    /// When its Ready condition next changes between False and Unknown, and how often it does.
    flaps: Option<(Timestamp, SignedDuration)>,
    /// The node's version when its pods were last looked at.
    pods_saw: String,
}

impl Host {
    pub fn is_powered(&self) -> bool {
        self.powered
    }

    pub fn is_flapping(&self) -> bool {
        self.flaps.is_some()
    }
}

/// What a new node lacks until its agents have started.
#[derive(Debug, Clone, Default)]
pub struct Startup {
    /// The key of a `NoSchedule` taint that it registers with.
    pub taint: Option<String>,
    /// What its device plugins then offer, such as `nvidia.com/gpu`.
    pub resources: Resources,
    /// How long its agents take to start, counted from when it registers.
    pub takes: SignedDuration,
    /// Its image is bad: see [`Host::fails_pods`].
    pub fails_pods: Option<String>,
    /// Its image is bad in a way that shows later: see [`Host::crashes_pods_after`].
    pub crashes_pods_after: Option<SignedDuration>,
}

/// Returns a Ready node with room for 110 pods.
pub fn ready_node(name: &str, instance: &InstanceId, zone: &str, created_at: Timestamp) -> Node {
    let gibibyte = 1_000 << 30;
    Node {
        name: name.into(),
        instance: Some(instance.clone()),
        created_at,
        labels: labels(&[
            (ZONE_LABEL, zone),
            ("kubernetes.io/hostname", name),
            ("kubernetes.io/os", "linux"),
        ]),
        conditions: vec![NodeCondition {
            reason: None,
            kind: "Ready".into(),
            status: "True".into(),
            since: Some(created_at),
        }],
        allocatable: [("cpu", 8_000), ("memory", 32 * gibibyte), ("pods", 110_000)]
            .map(|(name, amount)| (name.into(), amount))
            .into(),
        ..Node::default()
    }
}

/// Returns the taints that the node controller derives from a node's state.
fn derived_taints(node: &Node) -> [(&'static str, bool); 3] {
    let unreachable = node.silent_since().is_some();
    [
        (UNSCHEDULABLE_TAINT, node.unschedulable),
        (UNREACHABLE_TAINT, unreachable),
        (NOT_READY_TAINT, !unreachable && !node.is_ready()),
    ]
}

/// Whether other drainers evict this pod. They leave pods that tolerate everything, which would only come back.
pub(crate) fn others_evict(pod: &Pod) -> bool {
    pod.must_leave() && pod.placement.tolerations.iter().all(|toleration| toleration.key.is_some())
}

pub(super) fn set_taint(node: &mut Node, key: &str, on: bool) {
    if !on {
        node.taints.retain(|taint| taint.key != key);
    } else if !node.has_taint(key) {
        node.taints.push(Taint { key: key.into(), effect: "NoSchedule".into(), ..Taint::default() });
    }
}

impl KubeState {
    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.hosts.values()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.hosts().map(|host| &host.node)
    }

    pub fn host(&self, name: &str) -> Option<&Host> {
        self.hosts.get(name)
    }

    /// Returns the instance's Node. If it has several, this is the one that its kubelet serves.
    pub fn node_of(&self, instance: &InstanceId) -> Option<&Node> {
        let its = self.nodes().filter(|node| node.instance.as_ref() == Some(instance));
        its.max_by(|one, other| one.liveness().cmp(&other.liveness()))
    }

    /// Registers the instance under another host name. Its old Node stays, silent, and the pods on that are dead.
    pub fn register_again(&mut self, instance: &InstanceId, name: &str) {
        let Some(old) = self.node_of(instance).filter(|_| !self.hosts.contains_key(name)).cloned() else {
            return;
        };
        self.kill_pods_on(&old.name, Way::Disowned);
        self.power_off(&old.name);
        self.set_condition(&old.name, "Ready", "Unknown");
        let created_at = self.stamp().max(old.created_at + seconds(1));
        let mut node = ready_node(name, instance, old.zone().unwrap_or_default(), created_at);
        for (key, value) in old.labels.into_iter().filter(|(key, _)| key != EXCLUDE_LABEL) {
            node.labels.entry(key).or_insert(value);
        }
        self.add_node(Node { boot_id: old.boot_id, allocatable: old.allocatable, ..node });
        self.note(Actor::Kubernetes, Some(name), format_args!("node {} registers again as {name}", old.name));
    }

    /// Adds the node of a machine that has just booted.
    pub(crate) fn join(&mut self, mut node: Node) {
        let (name, Startup { taint, resources, takes, fails_pods, crashes_pods_after }) =
            (node.name.clone(), &self.startup.clone());
        let started_at = (taint.is_some() || !resources.is_empty()).then(|| self.now() + *takes);
        taint.iter().for_each(|key| set_taint(&mut node, key, true));
        node.allocatable.retain(|resource, _| !resources.contains_key(resource));
        self.add_node(node);
        self.hosts.entry(name.clone()).and_modify(|host| {
            (host.started_at, host.fails_pods) = (started_at, fails_pods.clone());
            host.crashes_pods_after = *crashes_pods_after;
        });
        self.set_condition(&name, "Ready", "False");
        self.start_kubelet(&name);
    }

    /// Removes whatever kept pods from running on new nodes, also on those that have joined.
    pub fn mend_nodes(&mut self) {
        (self.startup.fails_pods, self.startup.crashes_pods_after) = (None, None);
        self.hosts.values_mut().for_each(|host| (host.fails_pods, host.crashes_pods_after) = (None, None));
    }

    fn finish_startups(&mut self) -> bool {
        let due = |host: &mut Host| {
            host.started_at.take_if(|at| self.timer.reached(*at)).map(|_| host.node.name.clone())
        };
        let names: Vec<_> = self.hosts.values_mut().filter_map(due).collect();
        for name in &names {
            let Startup { taint, resources, .. } = self.startup.clone();
            self.edit_node(name, |node| {
                taint.iter().for_each(|key| set_taint(node, key, false));
                node.allocatable.extend(resources);
            });
            self.note(Actor::Kubernetes, Some(name), format_args!("the agents of node {name} have started"));
        }
        !names.is_empty()
    }

    /// Adds a node as it is. It gets a version, and a UID if it has none.
    pub fn add_node(&mut self, mut node: Node) {
        if node.uid.is_empty() {
            node.uid = self.next_uid();
        }
        node.version = self.next_version().to_string();
        let host = Host {
            silent_since: node.silent_since(),
            drained_by: None,
            balanced: !is_excluded(&node),
            fails_pods: None,
            crashes_pods_after: None,
            powered: true,
            excluded_since: None,
            ready_at: None,
            started_at: None,
            flaps: None,
            pods_saw: String::new(),
            node,
        };
        self.hosts.insert(host.node.name.clone(), host);
    }

    pub fn edit_node(&mut self, name: &str, change: impl FnOnce(&mut Node)) {
        let version = self.next_version();
        if let Some(Host { node, .. }) = self.hosts.get_mut(name) {
            change(node);
            node.version = version.to_string();
        }
    }

    pub fn set_condition(&mut self, name: &str, kind: &str, status: &str) {
        let current = self.hosts.get(name).map(|host| host.node.condition(kind));
        if current.is_none_or(|current| current.is_some_and(|condition| condition.status == status)) {
            return;
        }
        let condition = NodeCondition {
            reason: None,
            kind: kind.into(),
            status: status.into(),
            since: Some(self.stamp()),
        };
        self.edit_node(name, |node| {
            node.conditions.retain(|other| other.kind != kind);
            node.conditions.push(condition);
        });
        self.note(Actor::Kubernetes, Some(name), format_args!("node {name} has {kind}={status}"));
    }

    /// Stops the kubelet. The node goes on looking Ready for 46 seconds, and confirms no pod's end.
    pub fn stop_kubelet(&mut self, name: &str) {
        let now = self.now();
        if let Some(host) = self.hosts.get_mut(name) {
            host.silent_since.get_or_insert(now);
            host.ready_at = None;
        }
    }

    pub fn start_kubelet(&mut self, name: &str) {
        let ready_at = self.now() + READY_AFTER;
        if let Some(host) = self.hosts.get_mut(name) {
            (host.silent_since, host.ready_at, host.powered, host.flaps) = (None, Some(ready_at), true, None);
        }
    }

    /// Makes Ready alternate between False and Unknown until the next boot. Meanwhile the kubelet stops no pod.
    pub fn flap(&mut self, name: &str, every: SignedDuration) {
        let now = self.now();
        self.stop_kubelet(name);
        self.hosts.entry(name.into()).and_modify(|host| host.flaps = host.powered.then_some((now, every)));
    }

    /// Starts a kubelet that has stopped, if its machine is on.
    pub fn revive_kubelet(&mut self, name: &str) {
        if self
            .hosts
            .get(name)
            .is_some_and(|host| host.powered && host.silent_since.is_some() && host.flaps.is_none())
        {
            self.start_kubelet(name);
        }
    }

    /// Turns the machine off, which kills its running pods.
    pub fn power_off(&mut self, name: &str) {
        self.stop_kubelet(name);
        self.hosts.entry(name.into()).and_modify(|host| (host.powered, host.flaps) = (false, None));
        self.kill_pods_on(name, Way::Killed);
    }

    /// Shuts the node down gracefully: the kubelet stops every pod, whatever its PDB allows, and leaves the objects.
    pub fn shut_down_gracefully(&mut self, name: &str) {
        let (stamp, running): (_, Vec<_>) = (
            self.stamp(),
            self.pods_on(name).filter(|pod| pod.must_leave()).map(|pod| pod.name.clone()).collect(),
        );
        self.power_off(name);
        for pod in running {
            self.edit_pod(&pod, |it| {
                (it.pod.phase, it.pod.ready) = (PodPhase::Succeeded, false);
                (it.pod.finished_at, it.pod.was_shut_down) = (Some(stamp), true);
            });
        }
    }

    /// Drains as `kubectl drain` or the like does: cordons the node and keeps evicting until it is uncordoned.
    pub fn drain_by(&mut self, name: &str, actor: Actor) {
        self.edit_node(name, |node| match actor {
            Actor::Karpenter => set_taint(node, KARPENTER_TAINT, true),
            _ => node.unschedulable = true,
        });
        self.hosts.entry(name.into()).and_modify(|host| host.drained_by = Some(actor));
        self.note(actor, Some(name), format_args!("drains node {name}"));
    }

    /// Deletes a Node. Karpenter's finalizer keeps its nodes until it has drained and terminated them.
    pub fn delete_node(&mut self, name: &str) {
        match self.hosts.get(name).map(|host| &host.node) {
            Some(node) if node.deleting => {}
            Some(node) if node.labels.contains_key(KARPENTER_POOL) => {
                self.edit_node(name, |node| node.deleting = true);
            }
            _ => self.remove_node(name),
        }
    }

    pub fn remove_node(&mut self, name: &str) {
        self.note(Actor::Kubernetes, Some(name), format_args!("node {name} is deleted"));
        self.hosts.remove(name);
        self.orphan_pods_on(name);
    }

    pub(super) fn step_nodes(&mut self) -> bool {
        let (now, mut readiness, mut retainted) = (self.now(), Vec::new(), Vec::new());
        for (name, host) in &mut self.hosts {
            let overdue = |since| self.timer.reached(since + UNREACHABLE_AFTER);
            if host.ready_at.take_if(|at| self.timer.reached(*at)).is_some() {
                readiness.push((name.clone(), "True"));
            } else if let Some((_, every)) = host.flaps.filter(|(at, _)| self.timer.reached(*at)) {
                host.flaps = Some((now + every, every));
                let was_false = host.node.condition("Ready").is_some_and(|ready| ready.status == "False");
                readiness.push((name.clone(), if was_false { "Unknown" } else { "False" }));
            } else if host.flaps.is_none()
                && host.silent_since.is_some_and(overdue)
                && host.node.silent_since().is_none()
            {
                readiness.push((name.clone(), "Unknown"));
            } else if derived_taints(&host.node).iter().any(|(key, on)| host.node.has_taint(key) != *on) {
                retainted.push(name.clone());
            }
            let excluded = is_excluded(&host.node);
            host.excluded_since = excluded.then(|| host.excluded_since.unwrap_or(now));
            host.balanced = host
                .excluded_since
                .is_none_or(|since| host.balanced && !self.timer.reached(since + BALANCER_LAG));
            host.drained_by.take_if(|_| !host.node.unschedulable && !host.node.deleting);
        }
        for (name, status) in &readiness {
            self.set_condition(name, "Ready", status);
        }
        for name in &retainted {
            self.edit_node(name, |node| {
                derived_taints(node).into_iter().for_each(|(key, on)| set_taint(node, key, on));
            });
        }
        let moved = self.finish_startups() || !readiness.is_empty() || !retainted.is_empty();
        for host in self.hosts.values_mut().filter(|host| host.pods_saw != host.node.version) {
            host.pods_saw.clone_from(&host.node.version);
            self.residents.unsettle_pods_on(&host.node.name);
        }
        moved
    }

    /// Evicts one pod for another party.
    pub(super) fn step_other_drains(&mut self) -> bool {
        let draining = self.hosts.values().filter(|host| host.drained_by.is_some());
        let next = draining
            .flat_map(|host| self.pods_on(&host.node.name))
            .find(|pod| others_evict(pod) && !pod.is_terminating() && self.refusal(&pod.name).is_none());
        let Some(pod) = next.cloned() else { return false };
        self.remove_pod(&pod.name, pod.grace, Way::ByAnother);
        true
    }
}

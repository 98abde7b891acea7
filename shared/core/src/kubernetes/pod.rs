use std::fmt;

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Detached, Neighbours, Node, ObjectName, Resources, Selector, Taint, WorkloadRef};
use crate::Labels;

/// The annotation that says how to move a pod that no rule in the policy selects.
pub const ACTION_ANNOTATION: &str = "offramp/action";
/// The annotation with which a person lets a drain delete one pod past its PDB.
pub const IGNORE_PDB_ANNOTATION: &str = "offramp/ignore-pdb";
/// Argo Rollouts's counterpart of `pod-template-hash`.
pub(super) const ROLLOUT_HASH_LABEL: &str = "rollouts-pod-template-hash";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pod {
    pub name: ObjectName,
    pub uid: String,
    pub node: Option<String>,
    pub labels: Labels,
    /// Its controller. A Deployment or an Argo Rollout is named in place of its ReplicaSet.
    pub owner: Option<Owner>,
    pub owner_api_version: String,
    /// The UID of its direct controller: for a Deployment's pod, the ReplicaSet's.
    pub controller_uid: String,
    /// The ReplicaSet that it was detached from, if any. `owner` is then that ReplicaSet's Deployment.
    pub detached: Option<Detached>,
    /// Its `restartPolicy` is not `Always`.
    pub runs_to_completion: bool,
    /// The annotation [`ACTION_ANNOTATION`], as written.
    pub action: Option<String>,
    /// It is annotated [`IGNORE_PDB_ANNOTATION`].
    pub ignores_pdb: bool,
    /// No DaemonSet made it, yet it serves this node alone: a mirror pod, or one that is annotated to count as a
    /// DaemonSet's, as a CSI driver's mount pod is.
    pub tied_to_node: bool,
    pub phase: PodPhase,
    pub ready: bool,
    /// When its Ready condition last changed.
    pub ready_changed_at: Option<Timestamp>,
    /// No container has a readiness probe, so it is Ready whenever they run.
    pub has_no_probe: bool,
    /// How often its containers have been started again.
    pub restarts: u32,
    /// When the last container that was started again had ended.
    pub restarted_at: Option<Timestamp>,
    /// Why a container is waiting, such as `CrashLoopBackOff`.
    pub waiting_reason: Option<String>,
    /// The scheduler's message, if it found no node for the pod.
    pub unschedulable: Option<String>,
    pub created_at: Timestamp,
    /// When a kubelet took it on.
    pub started_at: Option<Timestamp>,
    /// Its `deletionTimestamp`: the end of its grace period, once it is terminating.
    pub stops_by: Option<Timestamp>,
    /// When its last container ended, if it is finished.
    pub finished_at: Option<Timestamp>,
    /// It was told to stop, and a container had to be killed at the end of the grace period.
    pub was_killed: bool,
    /// Its kubelet stopped it because the machine was shutting down, whatever its PDB allowed.
    pub was_shut_down: bool,
    pub grace: SignedDuration,
    pub finalizers: Vec<String>,
    pub priority: i32,
    /// How long its `preStop` hook sleeps, if that is all that the hook is known to do.
    pub pre_stop_sleep: Option<SignedDuration>,
    /// The key of the annotation that asks not to disrupt it; see [`Pod::protected_by`].
    pub do_not_disrupt: Option<String>,
    /// When that annotation runs out, if it gives a duration.
    pub protected_until: Option<Timestamp>,
    /// PersistentVolumeClaims in its namespace, those of ephemeral volumes included.
    pub claims: Vec<String>,
    /// Those of `claims` that are made for this pod and go with it.
    pub ephemeral_claims: Vec<String>,
    /// A readiness gate keeps it unready until its load balancer finds it healthy.
    pub awaits_target_health: bool,
    /// It uses a ResourceClaim by name, which its successor would need too.
    pub has_named_resource_claim: bool,
    /// The keys of [`Detached::ARGO_ANNOTATIONS`] to which its owner gives other values.
    pub own_argo_annotations: Vec<String>,
    /// It has an emptyDir volume on disk, and has not declared it disposable.
    pub local_data: bool,
    /// The directories of the node that it mounts for writing; see [`Pod::data_on_node`].
    pub host_paths: Vec<String>,
    pub placement: Placement,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
pub enum PodPhase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

impl Owner {
    /// Whether it runs a pod on each node, which would come straight back if evicted: a DaemonSet, a kind that is named
    /// after one, or Portworx's storage agent.
    pub fn is_per_node(&self) -> bool {
        self.kind.contains("DaemonSet") || self.kind == "StorageCluster"
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

/// What a pod asks of a node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Placement {
    pub node_selector: Labels,
    /// The terms of its required node affinity, of which one must match.
    pub affinity: Vec<Selector>,
    pub tolerations: Vec<Toleration>,
    pub requests: Resources,
    /// Its required pod affinity, anti-affinity and spread constraints, if any. Boxed, since few pods have them.
    pub neighbours: Option<Box<Neighbours>>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Toleration {
    /// The taint key that it tolerates. Absent: every key.
    pub key: Option<String>,
    /// The taint value that it tolerates. Absent: the operator is `Exists`.
    pub value: Option<String>,
    /// The taint effect that it tolerates. Absent: every effect.
    pub effect: Option<String>,
}

/// The few fields that a sweep keeps of each unfinished pod that has a node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PodBrief {
    pub name: ObjectName,
    pub node: String,
    /// The result of [`Pod::belongs_to_node`].
    pub belongs_to_node: bool,
    pub do_not_disrupt: Option<String>,
    pub protected_until: Option<Timestamp>,
    pub owner: Option<Owner>,
    pub labels: Labels,
    pub action: Option<String>,
    pub created_at: Timestamp,
}

/// The do-not-disrupt annotations that also count on a per-node pod, such as a DaemonSet's.
const ALSO_FOR_NODE_AGENTS: [&str; 2] = ["offramp/do-not-disrupt", KARPENTER_DO_NOT_DISRUPT];
const KARPENTER_DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

/// Returns the key of a pod's do-not-disrupt annotation (ours, Karpenter's or Cluster Autoscaler's) and when it
/// expires. A duration counts from the pod's start.
pub(super) fn do_not_disrupt(
    annotations: &Labels,
    started_at: Option<Timestamp>,
) -> (Option<String>, Option<Timestamp>) {
    const LASTING: [(&str, &str); 5] = [
        ("offramp/do-not-disrupt", "true"),
        (KARPENTER_DO_NOT_DISRUPT, "true"),
        ("karpenter.sh/do-not-evict", "true"),
        ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
        ("cluster-autoscaler.kubernetes.io/safe-to-evict", "on-completion"),
    ];
    let is_set =
        |(key, value): &(&str, &str)| annotations.get(*key).is_some_and(|v| v.eq_ignore_ascii_case(value));
    if let Some((key, _)) = LASTING.into_iter().find(is_set) {
        return (Some(key.to_owned()), None);
    }
    let duration =
        annotations.get(KARPENTER_DO_NOT_DISRUPT).and_then(|text| text.parse::<SignedDuration>().ok());
    match duration.filter(SignedDuration::is_positive) {
        Some(duration) => (
            Some(KARPENTER_DO_NOT_DISRUPT.to_owned()),
            started_at.map(|at| at + crate::basics::time::bounded(duration)),
        ),
        None => (None, None),
    }
}

fn protection(key: Option<&str>, until: Option<Timestamp>, is_agent: bool, now: Timestamp) -> Option<&str> {
    key.filter(|key| {
        until.is_none_or(|until| now < until) && (!is_agent || ALSO_FOR_NODE_AGENTS.contains(key))
    })
}

impl PodBrief {
    /// Returns the same as [`Pod::protected_by`].
    pub fn protected_by(&self, now: Timestamp) -> Option<&str> {
        protection(self.do_not_disrupt.as_deref(), self.protected_until, self.belongs_to_node, now)
    }
}

impl Pod {
    /// Returns the key of the annotation that asks not to disrupt the pod now. On a per-node pod, that annotation keeps
    /// the node from being chosen.
    pub fn protected_by(&self, now: Timestamp) -> Option<&str> {
        protection(self.do_not_disrupt.as_deref(), self.protected_until, self.belongs_to_node(), now)
    }

    /// Whether its controller is a custom resource.
    pub fn is_operators(&self) -> bool {
        self.owner.is_some() && !matches!(&*self.owner_api_version, "" | "v1" | "apps/v1" | "batch/v1")
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, PodPhase::Succeeded | PodPhase::Failed)
    }

    /// Whether a recent node shutdown stopped the pod. That may be up to 10 minutes before EC2's event at `noticed_at`.
    pub fn was_shut_down_since(&self, noticed_at: Timestamp) -> bool {
        let is_recent = self.finished_at.is_none_or(|at| at + crate::minutes(10) >= noticed_at);
        self.was_shut_down && is_recent && !self.belongs_to_node() && !self.is_terminating()
    }

    pub fn is_terminating(&self) -> bool {
        self.stops_by.is_some()
    }

    pub fn belongs_to_node(&self) -> bool {
        self.tied_to_node || self.owner.as_ref().is_some_and(Owner::is_per_node)
    }

    /// Whether a drain has to move this pod: it is neither finished nor a per-node pod.
    pub fn must_leave(&self) -> bool {
        !self.belongs_to_node() && !self.is_finished()
    }

    /// Returns by when the kubelet should remove a terminating pod whose containers have stopped. Only then does a
    /// StatefulSet create its successor.
    pub fn removal_due_by(&self) -> Option<Timestamp> {
        const REMOVED_WITHIN: SignedDuration = crate::seconds(5);
        let awaits_kubelet = self.is_terminating() && self.finalizers.is_empty() && !self.belongs_to_node();
        self.finished_at.filter(|_| awaits_kubelet).map(|at| at + REMOVED_WITHIN)
    }

    /// Whether it is Ready, and neither terminating nor finished.
    pub fn is_up(&self) -> bool {
        self.ready && !self.is_terminating() && !self.is_finished()
    }

    /// Returns why a container is waiting, such as `CrashLoopBackOff`, unless it is only starting.
    pub fn failure_reason(&self) -> Option<&str> {
        self.waiting_reason.as_deref().filter(|it| !matches!(*it, "ContainerCreating" | "PodInitializing"))
    }

    /// Returns its controller, of any kind.
    pub fn controller(&self) -> Option<WorkloadRef> {
        let Owner { kind, name } = self.owner.clone()?;
        let (namespace, api_version) = (self.name.namespace.clone(), self.owner_api_version.clone());
        Some(WorkloadRef { namespace, kind, name, api_version })
    }

    pub fn is_of_job(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.kind == "Job")
    }

    /// Returns the controller that keeps it running and will start another. A Job's pod has none.
    pub fn workload(&self) -> Option<WorkloadRef> {
        self.controller().filter(|_| !self.is_of_job() && !self.runs_to_completion && !self.belongs_to_node())
    }

    /// Returns the claims that its successor would use too.
    pub fn lasting_claims(&self) -> impl Iterator<Item = ObjectName> {
        self.claim_names().filter(|claim| !self.ephemeral_claims.contains(&claim.name))
    }

    /// Returns the claims of its ephemeral volumes, which are deleted with the pod.
    pub fn ephemeral_claim_names(&self) -> impl Iterator<Item = ObjectName> {
        self.ephemeral_claims.iter().map(|claim| ObjectName::new(&self.name.namespace, claim))
    }

    /// Returns a StatefulSet pod's writable `hostPath` directories, named like `shop/ledger-0:/mnt/ledger`. Each counts
    /// as a local volume, since such a pod expects to find its data again.
    pub fn data_on_node(&self) -> impl Iterator<Item = ObjectName> {
        let is_stateful = self.owner.as_ref().is_some_and(|owner| owner.kind == "StatefulSet");
        let named = |path| ObjectName::new(&self.name.namespace, format!("{}:{path}", self.name.name));
        self.host_paths.iter().filter(move |_| is_stateful).map(named)
    }

    pub fn deployment(&self) -> Option<ObjectName> {
        let owner = self.owner.as_ref().filter(|owner| owner.kind == "Deployment")?;
        Some(ObjectName::new(&self.name.namespace, &owner.name))
    }

    /// Returns the hash of the template revision that it was created from.
    pub fn revision(&self) -> Option<&String> {
        let keys = [Detached::HASH_LABEL, ROLLOUT_HASH_LABEL, "controller-revision-hash"];
        keys.iter().find_map(|key| self.labels.get(*key)).or(self.detached.as_ref().map(|was| &was.hash))
    }

    /// Whether other pods may need it while they stop: it is `system-cluster-critical` or above, or it is an operator's
    /// pod that tolerates the cordon, as an agent does.
    pub fn is_critical(&self) -> bool {
        let names_cordon = |it: &Toleration| it.key.as_deref() == Some(Taint::UNSCHEDULABLE);
        self.priority >= 2_000_000_000
            || (self.is_operators() && self.placement.tolerations.iter().any(names_cordon))
    }

    pub fn claim_names(&self) -> impl Iterator<Item = ObjectName> {
        self.claims.iter().map(|claim| ObjectName::new(&self.name.namespace, claim))
    }

    pub fn brief(&self) -> Option<PodBrief> {
        Some(PodBrief {
            name: self.name.clone(),
            node: self.node.clone().filter(|_| !self.is_finished())?,
            belongs_to_node: self.belongs_to_node(),
            do_not_disrupt: self.do_not_disrupt.clone(),
            protected_until: self.protected_until,
            owner: self.owner.clone(),
            labels: self.labels.clone(),
            action: self.action.clone(),
            created_at: self.created_at,
        })
    }
}

impl WorkloadRef {
    pub fn owns(&self, pod: &Pod) -> bool {
        pod.name.namespace == self.namespace
            && pod.owner.as_ref().is_some_and(|owner| {
                // Records of schema revision 2 name a Rollout's ReplicaSet.
                let replica_set = || pod.revision().map(|hash| format!("{}-{hash}", owner.name));
                (owner.kind == self.kind && owner.name == self.name)
                    || (self.kind == "ReplicaSet" && replica_set().as_ref() == Some(&self.name))
            })
    }
}

impl Placement {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| {
            toleration.key.as_ref().is_none_or(|key| *key == taint.key)
                && toleration.effect.as_ref().is_none_or(|effect| *effect == taint.effect)
                && toleration.value.as_ref().is_none_or(|value| value == taint.value.as_deref().unwrap_or(""))
        })
    }

    /// Whether its node selector and node affinity allow the node.
    pub fn selects(&self, node: &Node) -> bool {
        self.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
            && (self.affinity.is_empty() || self.affinity.iter().any(|term| term.matches_node(node)))
    }

    /// Whether the node's labels and taints allow the pod.
    pub fn is_welcome_on(&self, node: &Node) -> bool {
        self.selects(node) && node.hard_taints().all(|taint| self.tolerates(taint))
    }

    /// Returns the placement without the extended resources that the pod's own node does not offer. Those come through
    /// Dynamic Resource Allocation, so no Node shows them.
    #[must_use]
    pub fn as_placed_on(&self, node: &Node) -> Self {
        let mut placement = self.clone();
        placement.requests.retain(|name, _| !name.contains('/') || node.allocatable.contains_key(name));
        placement
    }

    /// Whether the node, if empty, could take the pod. Its neighbours are not looked at.
    pub fn fits(&self, node: &Node) -> bool {
        let has_room = |(resource, wanted): (&String, &i64)| {
            *wanted <= node.allocatable.get(resource).copied().unwrap_or(0)
        };
        self.is_welcome_on(node) && self.requests.iter().all(has_room)
    }
}

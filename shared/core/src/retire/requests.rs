//! What the planner can ask the engine for, and the answers.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};

use super::{Cache, Sending};
use crate::{
    InstanceId, Labels,
    account::{
        Activity, Group, HookCall, HookResult, HookState, Instance, InstanceStatus, Launch, LifecycleHook,
        Member, Members, Resize,
    },
    drain::Round,
    error::ApiError,
    gate::{GateState, Signal},
    node_changes::{NodeChange, NodeChanges},
    objects::{Deployment, Detached, Node, NodePool, ObjectName, OwnerSpec, Pod, Volume, WorkloadRef},
    pause::Pause,
    pool::Departure,
    record::Record,
    roll::Roll,
    summary::FleetSummary,
    traffic::TargetHealth,
};

/// A read. Each comment names the [`Fact`] that answers it.
#[derive(Debug, Clone, PartialEq)]
pub enum Need {
    /// `Done`, once the record, the policy and the account are in the observation.
    RecordAndAccount { hook_group: Option<String> },
    /// `Done`, once the observation has the instance's Node afresh.
    Node,
    /// `Flag`: whether a list of all Nodes shows a livelier one, which the observation then has.
    LivelierNode,
    /// `Done`, once the observation has the Node's pods and their PDBs.
    NodePods(Cache),
    /// `Done`, after the next change to those, or at this time.
    PodChanges(Timestamp),
    /// `Pods`: a consistent list, apart from those that are watched.
    PodsOn { node: String, in_a_hurry: bool },
    /// `Pods`.
    PodsIn(BTreeSet<String>),
    /// `Pods`, from the API server's cache.
    PodsOnNodes(Vec<String>),
    /// `Pods`: those of these workloads, on any node. Each comes with labels that all its pods have.
    PodsOf { workloads: BTreeMap<WorkloadRef, Labels>, in_a_hurry: bool },
    /// `Owners`.
    Owners { owners: BTreeSet<WorkloadRef>, in_a_hurry: bool },
    /// `Nodes`: all of them.
    Nodes,
    /// `Nodes`: those of these that exist, and every cordoned one if asked.
    NodesNamed { names: BTreeSet<String>, with_cordoned: bool },
    /// `Node`.
    NodeNamed(String),
    /// `Node`.
    NodeOf(Box<Instance>),
    /// `Nodes`.
    NodesInZone(String),
    /// `NodePools`.
    NodePools,
    /// `MemberNodes`. Without `may_list`, a Node that has an unusual name is missed.
    NodesOf { instances: Vec<InstanceId>, may_list: bool },
    /// `Flag`: whether a Ready Node has this instance's name and no provider id.
    HasUnprovenNode(InstanceId),
    /// `Volumes`.
    Volumes(Vec<ObjectName>),
    /// `Volumes`: those of these claims that are attached to the Node.
    AttachedVolumes { claims: Vec<ObjectName>, node: String },
    /// `Claims`.
    LocalClaims(Box<LocalClaims>),
    /// `Deployment`.
    Deployment(ObjectName),
    /// `Flag`: whether a HorizontalPodAutoscaler targets this Deployment.
    IsAutoscaled(ObjectName),
    /// `Record`.
    RecordOf(InstanceId),
    /// `Records`.
    Records,
    /// `Rolls`: those of these names.
    Rolls(BTreeSet<String>),
    /// `Pauses`.
    Pauses,
    /// `Gates`. One that cannot be read is closed.
    Gates(BTreeSet<Signal>),
    /// `Summary`.
    FleetSummary,
    /// `Targets`, which is empty if no recent reading covers the instance.
    TargetHealth { in_a_hurry: bool },
    /// `Member`.
    Member,
    /// `Group`.
    Group { name: String, members: Members, not_before: Option<Timestamp>, in_a_hurry: bool },
    /// `Hooks`.
    Hooks(String),
    /// `Activities`.
    Activities(String),
    /// `Instances`.
    Instances(Vec<InstanceId>),
    /// `InstanceStatus`.
    InstanceStatus,
    /// `Lock`: the fleet Lease, with the group's other records or else their surges as the Lease has them.
    Lock { group: String, with_records: bool },
}

/// Which claims have a volume that exists only on this machine.
#[derive(Debug, Clone, PartialEq)]
pub struct LocalClaims {
    pub node_names: Vec<String>,
    /// The claims of the machine's pods.
    pub in_use: BTreeSet<ObjectName>,
    /// Those of evicted pods that go with their pod, and may not be gone yet.
    pub ephemeral: BTreeSet<ObjectName>,
    /// Only these claims. Absent: every bound one.
    pub among: Option<Vec<ObjectName>>,
    /// Whether it is worth a list of all Nodes to find the names of the instance's earlier ones.
    pub seeks_earlier_nodes: bool,
    pub limit: Option<SignedDuration>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Lock {
    Held(Vec<Record>),
    Busy,
    /// This invocation has too little time left for a write, and ends soon.
    NoTime,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Store(Store),
    /// Stores another instance's record, under the lock.
    StoreOther(Box<Record>),
    /// Writes the Events that warn, without waiting for the end of the reconcile.
    FlushWarnings,
    Heartbeat {
        hook: HookCall,
        at: Timestamp,
    },
    /// CONTINUE for a hook of an instance whose retirement is over.
    ReleaseHook(HookCall),
    PatchNode(Target, NodePatch),
    RemovePods {
        round: Round,
        sending: Sending,
    },
    /// Takes a pod from its ReplicaSet, which then starts another. `None` puts it back.
    SetDetached(Box<Pod>, Option<Detached>),
    /// Takes an extra replica back.
    RestoreReplicas {
        deployment: Box<Deployment>,
        replicas: u32,
    },
    /// A call that must not be sent twice. Its intent is in the record, which is stored first.
    WriteOnce(Box<Call>),
    /// For an instance that its group is terminating already, so a repeat does no harm.
    TerminateThroughEc2,
    /// Waits until reads show the group at another size, so that the Lease's next holder sees our write.
    AwaitResize(Box<Group>),
    Unlock {
        store: bool,
        keep_lease: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Store {
    /// Involuntary work goes on without a record, so only a conflict is an error.
    BestEffort,
    Required,
    /// Even if nothing has changed: a conflict tells of a cancellation or a new cause since the last read.
    Always,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Target {
    OwnNode {
        limit: Option<SignedDuration>,
    },
    Node(Box<Node>),
    /// Read first, and left alone unless it is this instance's.
    Named(String, InstanceId),
}

/// A change to what Offramp has put on a Node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodePatch {
    pub add: NodeChanges,
    pub remove: NodeChanges,
}

impl NodePatch {
    pub fn adding(changes: impl IntoIterator<Item = NodeChange>) -> Self {
        Self { add: changes.into_iter().collect(), remove: NodeChanges::new() }
    }

    pub fn removing(changes: impl IntoIterator<Item = NodeChange>) -> Self {
        Self { add: NodeChanges::new(), remove: changes.into_iter().collect() }
    }

    pub fn applied_to(&self, changes: &NodeChanges) -> NodeChanges {
        &(changes - &self.remove) | &self.add
    }
}

/// Each `group` is as it was read when the call was decided on.
#[derive(Debug, Clone, PartialEq)]
pub enum Call {
    ScaleUp {
        group: Group,
        size: Resize,
    },
    /// `LaunchInstances`, which raises the desired capacity.
    Launch {
        group: Group,
        zone: String,
        client_token: String,
    },
    /// With no instance to terminate, the group wants more than it has.
    ScaleDown {
        group: Group,
        size: Resize,
        by: Option<InstanceId>,
    },
    LowerMaxSize {
        group: Group,
        size: Resize,
    },
    Terminate(Departure),
    Reboot,
    AddReplica {
        deployment: Deployment,
        replicas: u32,
        note: String,
        /// It is noted on the fleet Lease first. An involuntary drain goes on if that fails.
        needs_backup: bool,
    },
    CompleteHook {
        hook: HookCall,
        result: HookResult,
        why: String,
        is_repeat: bool,
    },
}

impl Call {
    pub fn store(&self) -> Store {
        match self {
            Self::CompleteHook { .. } => Store::BestEffort,
            Self::ScaleUp { .. }
            | Self::Launch { .. }
            | Self::ScaleDown { .. }
            | Self::LowerMaxSize { .. } => Store::Required,
            Self::Terminate(_) | Self::Reboot | Self::AddReplica { .. } => Store::Always,
        }
    }

    /// The group that is to be read again between storing the intent and sending the call.
    pub fn group_to_read_again(&self) -> Option<(&str, Members)> {
        match self {
            Self::ScaleUp { group, .. } | Self::Launch { group, .. } => Some((&group.name, Members::Without)),
            Self::ScaleDown { group, .. } => Some((&group.name, Members::With)),
            _ => None,
        }
    }

    /// Whether the call is still right for the group as it is now.
    pub fn fits(&self, fresh: &Group) -> bool {
        match self {
            Self::ScaleUp { group, .. } | Self::Launch { group, .. } => {
                (fresh.desired, fresh.max) == (group.desired, group.max)
            }
            Self::ScaleDown { group, .. } => fresh.desired == group.desired && fresh.members == group.members,
            _ => true,
        }
    }
}

/// What became of a [`Call`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Sent {
    Applied,
    Answered(Launch),
    /// The lifecycle action was no longer waiting.
    TooLate,
    /// The group changed before the call was sent.
    Outdated,
    /// The intent could not be stored, or a check before the call failed.
    NotSent(ApiError),
    Rejected(ApiError),
    /// It may have been applied. The intent stays, and later reads resolve it.
    Unknown(ApiError),
}

impl Sent {
    pub fn error(&self) -> Option<&ApiError> {
        match self {
            Self::Applied | Self::Answered(_) | Self::TooLate | Self::Outdated => None,
            Self::NotSent(error) | Self::Rejected(error) | Self::Unknown(error) => Some(error),
        }
    }
}

impl Action {
    /// Whether both are one and the same try, planned at different times.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Heartbeat { hook, .. }, Self::Heartbeat { hook: other, .. }) => hook == other,
            (Self::RemovePods { .. }, Self::RemovePods { .. })
            | (Self::StoreOther(_), Self::StoreOther(_)) => true,
            (Self::WriteOnce(call), Self::WriteOnce(other)) => match (&**call, &**other) {
                (Call::CompleteHook { hook, .. }, Call::CompleteHook { hook: other, .. }) => hook == other,
                _ => call == other,
            },
            _ => self == other,
        }
    }
}

/// A type that a [`Fact`] can hold.
pub(super) trait FactValue {
    fn of(fact: &Fact) -> Option<&Self>;
}

macro_rules! facts {
    ($($name:ident($value:ty),)*) => {
        /// The answer to a [`Need`] or an [`Action`].
        #[derive(Debug, Clone)]
        pub enum Fact {
            $($name(Box<$value>),)*
        }
        $(
            impl From<$value> for Fact {
                fn from(value: $value) -> Self {
                    Self::$name(Box::new(value))
                }
            }

            impl FactValue for $value {
                fn of(fact: &Fact) -> Option<&Self> {
                    if let Fact::$name(value) = fact { Some(value) } else { None }
                }
            }
        )*
    };
}

facts! {
    Done(()),
    Flag(bool),
    Owners(BTreeMap<WorkloadRef, OwnerSpec>),
    Pods(Vec<Pod>),
    Node(Option<Node>),
    Nodes(Vec<Node>),
    NodePools(Vec<NodePool>),
    MemberNodes(Vec<(InstanceId, Option<Node>)>),
    Volumes(Vec<Volume>),
    Claims(Vec<ObjectName>),
    Deployment(Option<Deployment>),
    Record(Option<Record>),
    Records(Vec<Record>),
    Rolls(Vec<Roll>),
    Pauses(Vec<Pause>),
    Gates(BTreeMap<Signal, GateState>),
    Summary(FleetSummary),
    Targets(Option<TargetHealth>),
    Member(Option<Member>),
    Group(Option<Group>),
    Hooks(Vec<LifecycleHook>),
    HookState(HookState),
    Activities(Vec<Activity>),
    Instances(Vec<Instance>),
    InstanceStatus(Option<InstanceStatus>),
    Lock(Lock),
    Sent(Sent),
}

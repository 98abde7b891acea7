//! What the planner can ask of the engine. Each request is a type, and names the type of its answer.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    calls::{Call, Sent, Store},
    node_pods::Cache,
    sending::Sending,
};
use crate::{
    InstanceId, Labels,
    aws::{Activity, Group, HookCall, HookState, Instance, InstanceStatus, LifecycleHook, Members},
    drain::Round,
    error::Api,
    fleet::{summary::FleetSummary, traffic::TargetHealth},
    kubernetes::{
        Deployment, Detached, Node, NodeClaim, NodePool, ObjectName, OwnerSpec, Pod, Volume, WorkloadRef,
        node_changes::{NodeChange, NodeChanges},
    },
    policy::{
        pause::Pause,
        signal::{GateState, Signal},
    },
    pool::PoolId,
    record::Record,
    roll::Roll,
};

/// A kind of request.
pub trait Ask: PartialEq + Into<Request> + 'static {
    type Answer: Any + Send + Sync;

    /// Returns the request if it is of this kind.
    fn within(request: &Request) -> Option<&Self>;

    /// Wraps an answer. It is the only way to make an [`Answer`], so one of another type does not compile.
    fn answer(&self, answer: Self::Answer) -> Answer {
        Answer(Arc::new(answer))
    }
}

/// The answer to a request of any kind.
#[derive(Debug, Clone)]
pub struct Answer(Arc<dyn Any + Send + Sync>);

impl Answer {
    pub(super) fn to<R: Ask>(&self) -> Option<&R::Answer> {
        self.0.downcast_ref()
    }
}

macro_rules! requests {
    ($($(#[$doc:meta])* $name:ident $({ $($field:ident: $type:ty),* })? -> $answer:ty;)*) => {
        #[derive(Debug, Clone, PartialEq)]
        pub enum Request {
            $($name(Box<$name>),)*
        }
        $(
            requests!(struct $(#[$doc])* $name $({ $($field: $type),* })?);

            impl From<$name> for Request {
                fn from(request: $name) -> Self {
                    Self::$name(Box::new(request))
                }
            }

            impl Ask for $name {
                type Answer = $answer;

                fn within(request: &Request) -> Option<&Self> {
                    if let Request::$name(request) = request { Some(request) } else { None }
                }
            }
        )*
    };
    (struct $(#[$doc:meta])* $name:ident) => {
        $(#[$doc])* #[derive(Debug, Clone, PartialEq)] pub struct $name;
    };
    (struct $(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* }) => {
        $(#[$doc])* #[derive(Debug, Clone, PartialEq)] pub struct $name { $(pub $field: $type),* }
    };
}

requests! {
    // These four leave what they find in the observation.
    /// Reads the record, the policy, and what AWS says of the instance.
    ObserveInstance { hook_group: Option<String> } -> ();
    ObserveNode -> ();
    /// Lists the Node's pods and their PDBs.
    ObservePods { cache: Cache } -> ();
    /// Waits for the next change to those.
    AwaitPodChanges { until: Timestamp } -> ();

    GetNode { name: String } -> Option<Node>;
    /// Gets those of these Nodes that exist.
    GetNodes { names: BTreeSet<String> } -> Vec<Node>;
    ListNodes -> Arc<Vec<Node>>;
    ListCordonedNodes -> Arc<Vec<Node>>;
    ListNodesInZone { zone: String } -> Vec<Node>;
    FindNodeOf { instance: Instance } -> Option<Node>;
    /// Finds each instance's Node. Without `may_list`, one that has an unusual name is missed.
    FindNodesOf { instances: Vec<InstanceId>, may_list: bool } -> Vec<(InstanceId, Option<Node>)>;
    /// Tells whether a list of all Nodes shows a live one of another name for this instance, and observes that one.
    FindLivelierNode -> bool;
    /// Tells whether a Ready Node has this instance's name and no provider id.
    FindUnprovenNode { instance: InstanceId } -> bool;
    ListNodePools -> Vec<NodePool>;
    GetNodeClaim { name: String } -> Option<NodeClaim>;

    /// Lists consistently, and not from the API server's cache.
    ListPodsOn { nodes: Vec<String> } -> Vec<Pod>;
    ListCachedPodsOn { nodes: Vec<String> } -> Vec<Pod>;
    ListPodsIn { namespaces: BTreeSet<String> } -> Vec<Pod>;
    /// Lists the pods of these workloads on any node. Each workload comes with labels that all its pods have.
    ListPodsOf { workloads: BTreeMap<WorkloadRef, Labels> } -> Vec<Pod>;
    GetOwners { owners: BTreeSet<WorkloadRef> } -> BTreeMap<WorkloadRef, OwnerSpec>;
    GetDeployment { name: ObjectName } -> Option<Deployment>;
    /// Tells whether a HorizontalPodAutoscaler targets this Deployment.
    FindAutoscaler { deployment: ObjectName } -> bool;

    GetVolumes { claims: Vec<ObjectName> } -> Vec<Volume>;
    /// Gets the volumes of these claims that are attached to the Node.
    GetAttachedVolumes { claims: Vec<ObjectName>, node: String } -> Vec<Volume>;
    /// Lists the bound volumes that may exist on one machine only.
    ListPinnedVolumes -> Arc<Vec<Volume>>;

    GetRecord { instance: InstanceId } -> Option<Record>;
    /// Gets those of these records that can be read.
    GetRecords { instances: Vec<InstanceId> } -> Vec<Record>;
    ListRecords -> Vec<Record>;
    ListRolls -> Arc<Vec<Roll>>;
    ListPauses -> Arc<Vec<Pause>>;
    GetFleetSummary -> FleetSummary;
    /// Reads each gate. One that cannot be read is closed.
    ReadGates { signals: BTreeSet<Signal> } -> BTreeMap<Signal, GateState>;
    /// Reads the instance's state in the load balancers. The answer is empty if no recent reading covers it.
    ReadTargetHealth { in_a_hurry: bool } -> Option<TargetHealth>;

    DescribeGroup { name: String, members: Members, not_before: Option<Timestamp> } -> Option<Group>;
    DescribeHooks { group: String } -> Vec<LifecycleHook>;
    DescribeActivities { group: String } -> Vec<Activity>;
    DescribeInstances { ids: Vec<InstanceId> } -> Vec<Instance>;
    DescribeInstanceStatus -> Option<InstanceStatus>;

    /// Takes the fleet Lease. With `only_at`, it tries once, at that time.
    TakeLock { pool: PoolId<'static>, only_at: Option<Timestamp> } -> Lock;
    Unlock { store: bool, keep_lease: bool } -> ();
    StoreRecord { store: Store } -> ();
    /// Stores another instance's record, under the lock.
    StoreOtherRecord { record: Record } -> ();
    /// Stores several such records, each given with its last stored timeline entry. Answers with those that were stored.
    StoreBatch { records: Vec<(Record, u32)> } -> Vec<Record>;
    /// Writes the Events that warn, without waiting for the end of the reconcile.
    FlushWarnings -> ();

    SendHeartbeat { hook: HookCall, at: Timestamp } -> HookState;
    /// Answers CONTINUE to a hook of an instance whose retirement is over.
    ReleaseHook { hook: HookCall } -> HookState;
    PatchNode { node: WhichNode, patch: NodePatch } -> ();
    DeleteNodeClaim { claim: NodeClaim } -> ();
    RemovePods { round: Round, sending: Sending } -> ();
    /// Takes a pod from its ReplicaSet, which then starts another. `None` puts it back.
    SetDetached { pod: Pod, detached: Option<Detached> } -> ();
    /// Takes an extra replica back.
    RestoreReplicas { deployment: Deployment, replicas: u32 } -> ();
    /// Stores the record, which has the call's intent, and then sends the call.
    WriteOnce { call: Call } -> Sent;
    /// Terminates an instance that its group is terminating already, so a repeat does no harm.
    TerminateThroughEc2 -> ();
    /// Waits until reads show the group at another size, so that the Lease's next holder sees our write.
    AwaitResize { group: Group } -> ();
}

/// A time limit that is shorter than the engine's own. Running out of it counts as a failure of `api`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TimeLimit {
    pub api: Api,
    pub time: SignedDuration,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Lock {
    Held(Vec<Record>),
    Busy,
    /// This invocation has too little time left for a write, and ends soon.
    NoTime,
}

#[derive(Debug, Clone, PartialEq)]
pub enum WhichNode {
    Own {
        limit: Option<SignedDuration>,
    },
    Other(Box<Node>),
    /// A Node by name, which is read first and left alone unless it is this instance's.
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

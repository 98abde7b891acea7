use async_trait::async_trait;
use futures::stream::BoxStream;
use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    kubernetes::{
        Deployment, Detached, Event, Lease, Node, NodeClaim, NodeClass, NodePool, ObjectName, OwnerSpec, Pdb,
        Pod, PodBrief, Requirement, Volume, WorkloadRef,
    },
    policy::{Policy, ServicePort, pause::Pause},
    record::Retirement,
    roll::{Roll, RollSpec},
};

use super::{Eviction, Result};

/// A list, and the version from which to watch it.
#[derive(Debug, Clone, Default)]
pub struct Listing<T> {
    pub items: Vec<T>,
    pub version: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Feed {
    Pods { node: String, since: String },
    Pdbs { namespace: Option<String>, since: String },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    Pod(Box<Pod>),
    PodGone { uid: String },
    Pdb(Pdb),
    PdbGone(ObjectName),
}

/// The Kubernetes API. Reads are consistent unless they say otherwise. A write that is given an object
/// succeeds only while that object's version is current, and otherwise fails with a conflict.
#[async_trait]
pub trait Cluster: Send + Sync {
    async fn node(&self, name: &str) -> Result<Option<Node>>;

    /// Finds the node whose provider id names this instance. `guesses` are names to try first. Unless one of them is a
    /// Ready Node, the answer is the greatest by [`Node::liveness`] in a complete, fresh list.
    async fn find_node(&self, instance: &InstanceId, guesses: &[String]) -> Result<Option<Node>>;

    /// Lists all nodes, or those of one zone.
    async fn nodes(&self, zone: Option<&str>) -> Result<Vec<Node>>;

    async fn cordoned_nodes(&self) -> Result<Vec<Node>>;

    /// Writes what differs in `unschedulable`, taints, labels and annotations, and returns the new node.
    async fn change_node(&self, from: &Node, to: &Node) -> Result<Node>;

    /// Deletes the node by UID. One that is already gone is no error.
    async fn delete_node(&self, node: &Node) -> Result<()>;

    async fn pods_on(&self, node: &str) -> Result<Listing<Pod>>;

    /// Lists the node's pods from the API server's cache, since a consistent list may have to read every pod from etcd.
    /// It may be stale, so no instance is released or terminated because of it.
    async fn cached_pods_on(&self, node: &str) -> Result<Listing<Pod>>;

    async fn pods_in(&self, namespace: &str) -> Result<Vec<Pod>>;

    /// Lists the pods of these workloads, which are all in `namespace` and all meet `narrowing`.
    async fn pods_of(
        &self,
        namespace: &str,
        workloads: &[WorkloadRef],
        narrowing: Option<&Requirement>,
    ) -> Result<Vec<Pod>>;

    /// Returns as much of a pod's owner as may be read.
    async fn owner(&self, owner: &WorkloadRef) -> Result<OwnerSpec>;

    /// Lists the unfinished pods that have no node, from the API server's cache: a pod may come at any moment anyway.
    async fn pending_pods(&self) -> Result<Vec<Pod>>;

    /// Streams every unfinished pod that has a node, a page at a time. A pod may be seen twice.
    async fn survey_pods(&self, visit: &mut (dyn FnMut(PodBrief) + Send)) -> Result<()>;

    /// Lists the PDBs of one namespace, or of all.
    async fn pdbs(&self, namespace: Option<&str>) -> Result<Listing<Pdb>>;

    /// Streams the changes after a listing. The stream may end or fail at any time; the caller then lists again.
    async fn watch(&self, feed: Feed) -> Result<BoxStream<'static, Result<Change>>>;

    /// Evicts the pod by UID, with its own grace period. The call is never retried here.
    async fn evict(&self, pod: &Pod) -> Result<Eviction>;

    /// Deletes the pod by UID, past any PDB. The answer is `Accepted` or `Gone`.
    async fn delete_pod(&self, pod: &Pod, grace: SignedDuration) -> Result<Eviction>;

    /// Takes the pod from its ReplicaSet or, with `None`, puts it back. By UID. A pod that is gone is no error.
    async fn set_detached(&self, pod: &Pod, detached: Option<&Detached>) -> Result<()>;

    /// Returns the volumes of those claims that exist and are bound.
    async fn volumes(&self, claims: &[ObjectName]) -> Result<Vec<Volume>>;

    /// Lists every bound volume of the cluster that [`Volume::is_pinned`].
    async fn pinned_volumes(&self) -> Result<Vec<Volume>>;

    /// Lists the PersistentVolumes that have a VolumeAttachment to this node.
    async fn attached_volumes(&self, node: &str) -> Result<Vec<String>>;

    async fn deployment(&self, name: &ObjectName) -> Result<Option<Deployment>>;

    /// Whether a HorizontalPodAutoscaler targets this Deployment.
    async fn is_autoscaled(&self, deployment: &ObjectName) -> Result<bool>;

    /// Sets the replicas and sets or removes the note of an extra replica, in one write.
    async fn scale_deployment(
        &self,
        from: &Deployment,
        replicas: u32,
        extra_replica_note: Option<&str>,
    ) -> Result<()>;

    /// Lists Karpenter's NodePools, or none if it is not installed.
    async fn node_pools(&self) -> Result<Vec<NodePool>>;

    /// Lists the NodeClaims. This and the next four need the optional role for NodePools, and are refused without it.
    async fn node_claims(&self) -> Result<Vec<NodeClaim>>;

    async fn node_claim(&self, name: &str) -> Result<Option<NodeClaim>>;

    /// Creates a NodeClaim. One of that name that exists already is no error.
    async fn create_node_claim(&self, manifest: &serde_json::Value) -> Result<()>;

    /// Deletes the NodeClaim by UID. One that is already gone is no error.
    async fn delete_node_claim(&self, claim: &NodeClaim) -> Result<()>;

    /// Reads an EC2NodeClass.
    async fn node_class(&self, name: &str) -> Result<Option<NodeClass>>;

    /// Returns the policy, or the defaults if it or its resource type is absent. An invalid one is an error.
    async fn policy(&self) -> Result<Policy>;

    /// Reads the instance's Retirement. One that cannot be decoded is an error.
    async fn retirement(&self, instance: &InstanceId) -> Result<Option<Retirement>>;

    /// Lists all Retirements. One that cannot be decoded is listed as `unreadable`, like a Roll.
    async fn retirements(&self) -> Result<Vec<Retirement>>;

    /// Writes the status, first creating the resource if it has no version. Returns it as stored.
    async fn store_retirement(&self, retirement: &Retirement) -> Result<Retirement>;

    async fn delete_retirement(&self, retirement: &Retirement) -> Result<()>;

    /// Stores a finished Retirement as a PastRetirement. One that exists already is no error.
    async fn archive_retirement(&self, retirement: &Retirement) -> Result<()>;

    /// Deletes the PastRetirements that finished in an hour before this time's.
    async fn trim_archive(&self, before: Timestamp) -> Result<()>;

    async fn rolls(&self) -> Result<Vec<Roll>>;

    /// Creates a Roll that is named after its group, with a random suffix.
    async fn create_roll(&self, spec: &RollSpec) -> Result<Roll>;

    /// Writes the status.
    async fn store_roll(&self, roll: &Roll) -> Result<Roll>;

    async fn delete_roll(&self, roll: &Roll) -> Result<()>;

    /// Lists the Pauses, or none if their resource type is not installed.
    async fn pauses(&self) -> Result<Vec<Pause>>;

    /// Runs an instant query through the API server's proxy, and returns its series.
    async fn query_prometheus_service(&self, service: &ServicePort, query: &str) -> Result<Vec<String>>;

    async fn lease(&self, name: &str) -> Result<Option<Lease>>;

    /// Writes the Lease, creating it if it has no version. Returns it as stored.
    async fn store_lease(&self, lease: &Lease) -> Result<Lease>;

    /// Creates an Event. One that exists already is no error.
    async fn record_event(&self, event: &Event) -> Result<()>;
}

//! The cluster behind the engine's trait. Only admission webhooks make a call take time.

use async_trait::async_trait;
use futures::{StreamExt, stream::BoxStream};
use offramp_core::{
    InstanceId, Labels, SignedDuration,
    kubernetes::{
        Deployment, Detached, Event, Lease, Node, NodeClaim, NodeClass, NodePool, ObjectName, OwnerSpec, Pdb,
        Pod, PodBrief, Refusal, Requirement, Selector, Volume, WorkloadRef,
    },
    policy::{Policy, ServicePort, pause::Pause},
    record::Retirement,
    roll::{Roll, RollSpec},
    seconds,
};
use offramp_engine::{ApiError, ApiErrorKind, Change, Cluster, Eviction, Feed, Listing, Result};

use super::{Behaviour, Kube, KubeState, Way, Workload, store::require_version};

/// How long the adapter waits for the answer to an eviction or a deletion.
pub const CALL_LIMIT: SignedDuration = seconds(12);

/// Applies a merge patch of what differs, which leaves alone the keys that the writer does not know.
fn merge(stored: &mut Labels, from: &Labels, to: &Labels) {
    stored.retain(|key, _| to.contains_key(key) || !from.contains_key(key));
    stored.extend(to.clone());
}

impl KubeState {
    fn listing<'a, T: Clone + 'a>(&self, items: impl Iterator<Item = &'a T>) -> Listing<T> {
        Listing { items: items.cloned().collect(), version: self.version.to_string() }
    }

    fn change_node(&mut self, from: &Node, to: &Node) -> Result<Node> {
        require_version(self.host(&from.name).map(|host| &host.node.version), Some(&from.version), "Node")?;
        self.edit_node(&from.name, |node| {
            node.unschedulable = to.unschedulable;
            node.taints.clone_from(&to.taints);
            merge(&mut node.labels, &from.labels, &to.labels);
            merge(&mut node.annotations, &from.annotations, &to.annotations);
        });
        Ok(self.hosts[&from.name].node.clone())
    }
}

impl Kube {
    /// Waits for the pod's admission webhook, and says whether it answered.
    pub async fn admits(&self, pod: &Pod, takes: fn(&Behaviour) -> SignedDuration) -> bool {
        let takes =
            self.read(|cluster| cluster.resident(&pod.name).map(|resident| takes(&resident.behaviour)));
        let Some(takes) = takes.filter(|takes| takes.is_positive()) else { return true };
        tokio::time::sleep(takes.min(CALL_LIMIT).unsigned_abs()).await;
        takes < CALL_LIMIT
    }

    /// Finishes an eviction, once [`Self::admits`] has returned.
    pub fn evict_admitted(&self, pod: &Pod, admitted: bool) -> Eviction {
        // A refusal changes nothing, unless an operator answers it.
        let is_unanswered = |it: &super::Resident| it.behaviour.moved_by_operator_in.is_none();
        let refusal = |cluster: &KubeState| {
            cluster.refusal(&pod.name).filter(|_| cluster.resident(&pod.name).is_none_or(is_unanswered))
        };
        match self.called("evict").read(refusal) {
            _ if !admitted => Eviction::Refused(Refusal::Unanswered),
            Some(refusal) => Eviction::Refused(refusal),
            None => self.edit(|cluster| cluster.evict(pod)),
        }
    }

    /// Finishes a deletion, once [`Self::admits`] has returned.
    pub fn delete_admitted(&self, pod: &Pod, grace: SignedDuration, admitted: bool) -> Result<Eviction> {
        self.called("delete_pod").edit(|cluster| {
            if !admitted {
                return Err(ApiError::cluster(
                    ApiErrorKind::Unknown,
                    format!("deleting {} timed out", pod.name),
                ));
            }
            if cluster.pod(&pod.name).is_none_or(|current| current.uid != pod.uid) {
                return Ok(Eviction::Gone);
            }
            cluster.remove_pod(&pod.name, grace, Way::Deleted(grace));
            Ok(Eviction::Accepted)
        })
    }

    /// Counts a call that needs the optional role for NodePools, and refuses it without.
    fn with_role(&self, call: &'static str) -> Result<&Self> {
        let refusal = || ApiError::cluster(ApiErrorKind::Refused, "the role for NodePools is not installed");
        self.called(call)
            .read(|cluster| cluster.karpenter.is_role_installed)
            .then_some(self)
            .ok_or_else(refusal)
    }

    /// Writes a resource that no simulated controller reacts to.
    fn store<T>(&self, call: &'static str, write: impl FnOnce(&mut KubeState) -> T) -> T {
        let result = self.called(call).edit_aside(write);
        self.announce();
        result
    }
}

#[async_trait]
impl Cluster for Kube {
    async fn node(&self, name: &str) -> Result<Option<Node>> {
        Ok(self.called("node").read(|cluster| cluster.host(name).map(|host| host.node.clone())))
    }

    async fn find_node(&self, instance: &InstanceId, guesses: &[String]) -> Result<Option<Node>> {
        Ok(self.called("find_node").read(|cluster| {
            let mut guessed = guesses.iter().filter_map(|name| cluster.host(name)).map(|host| &host.node);
            let fits = |node: &&Node| node.instance.as_ref() == Some(instance) && node.is_ready();
            guessed.find(fits).or_else(|| cluster.node_of(instance)).cloned()
        }))
    }

    async fn nodes(&self, zone: Option<&str>) -> Result<Vec<Node>> {
        let wanted = |node: &&Node| zone.is_none() || node.zone() == zone;
        Ok(self.called("nodes").read(|cluster| cluster.nodes().filter(wanted).cloned().collect()))
    }

    async fn change_node(&self, from: &Node, to: &Node) -> Result<Node> {
        self.called("change_node").edit(|cluster| cluster.change_node(from, to))
    }

    async fn delete_node(&self, node: &Node) -> Result<()> {
        self.called("delete_node").edit(|cluster| {
            if cluster.host(&node.name).is_some_and(|host| host.node.uid == node.uid) {
                cluster.delete_node(&node.name);
            }
        });
        Ok(())
    }

    async fn pods_on(&self, node: &str) -> Result<Listing<Pod>> {
        Ok(self.called("pods_on").read(|cluster| cluster.listing(cluster.pods_on(node))))
    }

    async fn cached_pods_on(&self, node: &str) -> Result<Listing<Pod>> {
        self.pods_on(node).await
    }

    async fn pods_in(&self, namespace: &str) -> Result<Vec<Pod>> {
        Ok(self.called("pods_in").read(|cluster| cluster.pods_in(namespace).cloned().collect()))
    }

    async fn pods_of(
        &self,
        namespace: &str,
        workloads: &[WorkloadRef],
        narrowing: Option<&Requirement>,
    ) -> Result<Vec<Pod>> {
        let selector = Selector(Vec::from_iter(narrowing.cloned()));
        let is_owned = |pod: &&Pod| {
            !pod.is_finished()
                && selector.matches(&pod.labels)
                && workloads.iter().any(|workload| workload.owns(pod))
        };
        Ok(self
            .called("pods_of")
            .read(|cluster| cluster.pods_in(namespace).filter(is_owned).cloned().collect()))
    }

    async fn owner(&self, owner: &WorkloadRef) -> Result<OwnerSpec> {
        Ok(self
            .called("owner")
            .read(|cluster| cluster.workload(owner).map_or(OwnerSpec::gone(), |it| cluster.spec_of(it))))
    }

    async fn cordoned_nodes(&self) -> Result<Vec<Node>> {
        Ok(self
            .called("cordoned_nodes")
            .read(|cluster| cluster.nodes().filter(|node| node.unschedulable).cloned().collect()))
    }

    async fn pending_pods(&self) -> Result<Vec<Pod>> {
        let pending = |pod: &&Pod| pod.node.is_none() && !pod.is_finished();
        Ok(self.called("pending_pods").read(|cluster| cluster.pods().filter(pending).cloned().collect()))
    }

    async fn survey_pods(&self, visit: &mut (dyn FnMut(PodBrief) + Send)) -> Result<()> {
        self.called("survey_pods").read(|cluster| cluster.pods().filter_map(Pod::brief).for_each(visit));
        Ok(())
    }

    async fn pdbs(&self, namespace: Option<&str>) -> Result<Listing<Pdb>> {
        let wanted = |pdb: &&Pdb| namespace.is_none_or(|only| only == pdb.name.namespace);
        Ok(self.called("pdbs").read(|cluster| cluster.listing(cluster.pdbs().filter(wanted))))
    }

    async fn watch(&self, feed: Feed) -> Result<BoxStream<'static, Result<Change>>> {
        Ok(self.called("watch").edit_aside(|cluster| cluster.watch(feed)).map(Ok).boxed())
    }

    async fn evict(&self, pod: &Pod) -> Result<Eviction> {
        Ok(self.evict_admitted(pod, self.admits(pod, |it| it.eviction_takes).await))
    }

    async fn delete_pod(&self, pod: &Pod, grace: SignedDuration) -> Result<Eviction> {
        self.delete_admitted(pod, grace, self.admits(pod, |it| it.deletion_takes).await)
    }

    async fn set_detached(&self, pod: &Pod, detached: Option<&Detached>) -> Result<()> {
        self.called("set_detached").edit(|cluster| cluster.set_detached(pod, detached));
        Ok(())
    }

    async fn volumes(&self, claims: &[ObjectName]) -> Result<Vec<Volume>> {
        Ok(self
            .called("volumes")
            .read(|cluster| claims.iter().filter_map(|claim| cluster.volumes.get(claim)).cloned().collect()))
    }

    async fn pinned_volumes(&self) -> Result<Vec<Volume>> {
        let pinned =
            |cluster: &KubeState| cluster.volumes.values().filter(|v| v.is_pinned()).cloned().collect();
        Ok(self.called("pinned_volumes").read(pinned))
    }

    async fn attached_volumes(&self, node: &str) -> Result<Vec<String>> {
        Ok(self
            .called("attached_volumes")
            .read(|cluster| cluster.attached_to(node).map(Into::into).collect()))
    }

    async fn deployment(&self, name: &ObjectName) -> Result<Option<Deployment>> {
        Ok(self.called("deployment").read(|cluster| cluster.deployment(name).cloned()))
    }

    async fn is_autoscaled(&self, name: &ObjectName) -> Result<bool> {
        let is_it = |workload: &Workload| workload.scale.name == *name && workload.autoscaled;
        Ok(self.called("is_autoscaled").read(|cluster| cluster.workloads().any(is_it)))
    }

    async fn scale_deployment(
        &self,
        from: &Deployment,
        replicas: u32,
        extra_replica_note: Option<&str>,
    ) -> Result<()> {
        self.called("scale_deployment").edit(|cluster| {
            let stored = cluster.deployment(&from.name).map(|stored| &stored.version);
            require_version(stored, Some(&from.version), "Deployment")?;
            cluster.edit_workload(&from.name, |workload| {
                (workload.scale.replicas, workload.scale.extra_replica_note) =
                    (replicas, extra_replica_note.map(Into::into));
            });
            Ok(())
        })
    }

    async fn node_pools(&self) -> Result<Vec<NodePool>> {
        Ok(self.called("node_pools").read(|cluster| cluster.node_pools.clone()))
    }

    async fn node_claims(&self) -> Result<Vec<NodeClaim>> {
        self.with_role("node_claims")?
            .read(|cluster| Ok(cluster.karpenter.claims().map(|claim| claim.shown.clone()).collect()))
    }

    async fn node_claim(&self, name: &str) -> Result<Option<NodeClaim>> {
        self.with_role("node_claim")?
            .read(|cluster| Ok(cluster.karpenter.claim(name).map(|it| it.shown.clone())))
    }

    async fn create_node_claim(&self, manifest: &serde_json::Value) -> Result<()> {
        self.with_role("create_node_claim")?
            .edit(|cluster| cluster.create_node_claim(manifest))
            .map_err(|error| ApiError::cluster(ApiErrorKind::Refused, format!("invalid NodeClaim: {error}")))
    }

    async fn delete_node_claim(&self, claim: &NodeClaim) -> Result<()> {
        self.with_role("delete_node_claim")?.edit(|cluster| {
            if cluster.karpenter.claim(&claim.name).is_some_and(|it| it.shown.uid == claim.uid) {
                cluster.delete_node_claim(&claim.name, "Offramp asks for it");
            }
        });
        Ok(())
    }

    async fn node_class(&self, name: &str) -> Result<Option<NodeClass>> {
        self.with_role("node_class")?.read(|cluster| Ok(cluster.karpenter.classes.get(name).cloned()))
    }

    async fn policy(&self) -> Result<Policy> {
        Ok(self.called("policy").read(|cluster| cluster.policy.clone()))
    }

    async fn retirement(&self, instance: &InstanceId) -> Result<Option<Retirement>> {
        match self.called("retirement").read(|cluster| cluster.retirement(instance).cloned()) {
            Some(Retirement { unreadable: Some(why), .. }) => Err(ApiError::cluster(
                ApiErrorKind::Refused,
                format!("cannot decode the Retirement {instance}: {why}"),
            )),
            record => Ok(record),
        }
    }

    async fn retirements(&self) -> Result<Vec<Retirement>> {
        Ok(self.called("retirements").read(|cluster| cluster.retirements().cloned().collect()))
    }

    async fn store_retirement(&self, retirement: &Retirement) -> Result<Retirement> {
        self.store("store_retirement", |cluster| cluster.store_retirement(retirement))
    }

    async fn delete_retirement(&self, retirement: &Retirement) -> Result<()> {
        self.store("delete_retirement", |cluster| {
            let Some(stored) = cluster.retirement(&retirement.instance) else { return Ok(()) };
            require_version(stored.version.as_ref(), retirement.version.as_ref(), "Retirement")?;
            cluster.drop_retirement(&retirement.instance);
            Ok(())
        })
    }

    async fn archive_retirement(&self, retirement: &Retirement) -> Result<()> {
        self.called("archive_retirement").edit_aside(|cluster| {
            let name = |it: &Retirement| (it.instance.clone(), it.status.finished_at);
            if !cluster.archive.iter().any(|known| name(known) == name(retirement)) {
                cluster.archive.push(retirement.clone());
            }
        });
        Ok(())
    }

    async fn trim_archive(&self, before: offramp_core::Timestamp) -> Result<()> {
        let hour = offramp_core::record::PastRetirement::hour_of;
        self.called("trim_archive").edit_aside(|cluster| {
            cluster.archive.retain(|it| it.status.finished_at.map(hour) >= Some(hour(before)))
        });
        Ok(())
    }

    async fn rolls(&self) -> Result<Vec<Roll>> {
        Ok(self.called("rolls").read(|cluster| cluster.rolls().cloned().collect()))
    }

    async fn create_roll(&self, spec: &RollSpec) -> Result<Roll> {
        self.store("create_roll", |cluster| cluster.create_roll(spec))
    }

    async fn pauses(&self) -> Result<Vec<Pause>> {
        Ok(self.called("pauses").read(|cluster| cluster.pauses.values().cloned().collect()))
    }

    async fn query_prometheus_service(&self, service: &ServicePort, query: &str) -> Result<Vec<String>> {
        let unknown =
            || ApiError::cluster(ApiErrorKind::Refused, format!("no Service {}", service.name_and_port));
        self.called("query_prometheus_service")
            .read(|cluster| cluster.series.get(query).cloned().ok_or_else(unknown))
    }

    async fn store_roll(&self, roll: &Roll) -> Result<Roll> {
        self.store("store_roll", |cluster| cluster.store_roll(roll))
    }

    async fn delete_roll(&self, roll: &Roll) -> Result<()> {
        self.store("delete_roll", |cluster| {
            let Some(stored) = cluster.rolls.get(&roll.name) else { return Ok(()) };
            require_version(stored.version.as_ref(), roll.version.as_ref(), "Roll")?;
            cluster.remove_roll(&roll.name);
            Ok(())
        })
    }

    async fn lease(&self, name: &str) -> Result<Option<Lease>> {
        Ok(self.called("lease").read(|cluster| cluster.lease(name).cloned()))
    }

    async fn store_lease(&self, lease: &Lease) -> Result<Lease> {
        self.called("store_lease").edit_aside(|cluster| cluster.store_lease(lease))
    }

    async fn record_event(&self, event: &Event) -> Result<()> {
        self.called("record_event").edit_aside(|cluster| {
            if !cluster.events.iter().any(|other| other.key == event.key && other.about == event.about) {
                cluster.events.push(event.clone());
            }
        });
        Ok(())
    }
}

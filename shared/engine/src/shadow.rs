//! The one place that keeps a shadow run or a preview from writing: it wraps both APIs for the engine.

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use futures::stream::BoxStream;
use offramp_core::{
    InstanceId, Period, SignedDuration,
    aws::{
        Activity, ClusterState, Group, HookResult, Instance, InstanceStatus, Launch, LaunchTemplate,
        LifecycleHook, Member, NodeGroup, Target, UpdateRequest, UpdateState, ZonalShift,
        ownership::TagMatch,
    },
    kubernetes::{
        Deployment, Detached, Event, Lease, Node, NodeClaim, NodeClass, NodePool, ObjectName, OwnerSpec, Pdb,
        Pod, PodBrief, Requirement, Volume, WorkloadRef, node_changes::CHANGES_ANNOTATION,
    },
    policy::{Policy, ServicePort, pause::Pause},
    record::{Entry, Retirement, wake::WakeUp},
    roll::{Roll, RollSpec},
    text::printable,
};
use parking_lot::Mutex;

use crate::{
    Change, Cloud, Cluster, Eviction, Feed, HookCall, HookState, Listing, Members, Observer, Resize, Result,
};

/// A wrapper of both APIs that passes reads on, and answers every write as if it had worked.
pub struct Shadow {
    cluster: Arc<dyn Cluster>,
    cloud: Arc<dyn Cloud>,
    withheld: Mutex<Vec<String>>,
}

impl Shadow {
    pub fn over(cluster: Arc<dyn Cluster>, cloud: Arc<dyn Cloud>) -> Arc<Self> {
        Arc::new(Self { cluster, cloud, withheld: Mutex::default() })
    }

    /// Returns what would have been done, in order. Leases, Events, heartbeats and wake-ups are left out.
    pub fn withheld(&self) -> Vec<String> {
        self.withheld.lock().clone()
    }

    fn withhold(&self, write: String) {
        let (write, mut withheld) = (printable(&write), self.withheld.lock());
        if !withheld.contains(&write) {
            withheld.push(write);
        }
    }
}

#[async_trait]
impl Cluster for Shadow {
    async fn node(&self, name: &str) -> Result<Option<Node>> {
        self.cluster.node(name).await
    }

    async fn find_node(&self, instance: &InstanceId, guesses: &[String]) -> Result<Option<Node>> {
        self.cluster.find_node(instance, guesses).await
    }

    async fn nodes(&self, zone: Option<&str>) -> Result<Vec<Node>> {
        self.cluster.nodes(zone).await
    }

    async fn change_node(&self, from: &Node, to: &Node) -> Result<Node> {
        self.withhold(format!(
            "mark node {}: {}",
            from.name,
            to.annotations.get(CHANGES_ANNOTATION).map_or("no marks", String::as_str)
        ));
        Ok(to.clone())
    }

    async fn delete_node(&self, node: &Node) -> Result<()> {
        self.withhold(format!("delete node {}", node.name));
        Ok(())
    }

    async fn pods_on(&self, node: &str) -> Result<Listing<Pod>> {
        self.cluster.pods_on(node).await
    }

    async fn cached_pods_on(&self, node: &str) -> Result<Listing<Pod>> {
        self.cluster.cached_pods_on(node).await
    }

    async fn pods_in(&self, namespace: &str) -> Result<Vec<Pod>> {
        self.cluster.pods_in(namespace).await
    }

    async fn pods_of(
        &self,
        namespace: &str,
        workloads: &[WorkloadRef],
        narrowing: Option<&Requirement>,
    ) -> Result<Vec<Pod>> {
        self.cluster.pods_of(namespace, workloads, narrowing).await
    }

    async fn owner(&self, owner: &WorkloadRef) -> Result<OwnerSpec> {
        self.cluster.owner(owner).await
    }

    async fn cordoned_nodes(&self) -> Result<Vec<Node>> {
        self.cluster.cordoned_nodes().await
    }

    async fn pending_pods(&self) -> Result<Vec<Pod>> {
        self.cluster.pending_pods().await
    }

    async fn survey_pods(&self, visit: &mut (dyn FnMut(PodBrief) + Send)) -> Result<()> {
        self.cluster.survey_pods(visit).await
    }

    async fn pdbs(&self, namespace: Option<&str>) -> Result<Listing<Pdb>> {
        self.cluster.pdbs(namespace).await
    }

    async fn watch(&self, feed: Feed) -> Result<BoxStream<'static, Result<Change>>> {
        self.cluster.watch(feed).await
    }

    async fn evict(&self, pod: &Pod) -> Result<Eviction> {
        self.withhold(format!("evict pod {}", pod.name));
        Ok(Eviction::Accepted)
    }

    async fn delete_pod(&self, pod: &Pod, grace: SignedDuration) -> Result<Eviction> {
        self.withhold(format!("delete pod {} with a grace period of {}", pod.name, Period(grace)));
        Ok(Eviction::Accepted)
    }

    async fn set_detached(&self, pod: &Pod, detached: Option<&Detached>) -> Result<()> {
        self.withhold(match detached {
            Some(_) => format!("start a new pod before {} stops", pod.name),
            None => format!("put pod {} back in its ReplicaSet", pod.name),
        });
        Ok(())
    }

    async fn volumes(&self, claims: &[ObjectName]) -> Result<Vec<Volume>> {
        self.cluster.volumes(claims).await
    }

    async fn pinned_volumes(&self) -> Result<Vec<Volume>> {
        self.cluster.pinned_volumes().await
    }

    async fn attached_volumes(&self, node: &str) -> Result<Vec<String>> {
        self.cluster.attached_volumes(node).await
    }

    async fn deployment(&self, name: &ObjectName) -> Result<Option<Deployment>> {
        self.cluster.deployment(name).await
    }

    async fn is_autoscaled(&self, deployment: &ObjectName) -> Result<bool> {
        self.cluster.is_autoscaled(deployment).await
    }

    async fn scale_deployment(&self, from: &Deployment, replicas: u32, _: Option<&str>) -> Result<()> {
        self.withhold(format!("scale Deployment {} to {replicas}", from.name));
        Ok(())
    }

    async fn node_pools(&self) -> Result<Vec<NodePool>> {
        self.cluster.node_pools().await
    }

    async fn node_claims(&self) -> Result<Vec<NodeClaim>> {
        self.cluster.node_claims().await
    }

    async fn node_claim(&self, name: &str) -> Result<Option<NodeClaim>> {
        self.cluster.node_claim(name).await
    }

    async fn create_node_claim(&self, manifest: &serde_json::Value) -> Result<()> {
        self.withhold(format!(
            "create NodeClaim {}",
            manifest["metadata"]["name"].as_str().unwrap_or_default()
        ));
        Ok(())
    }

    async fn delete_node_claim(&self, claim: &NodeClaim) -> Result<()> {
        self.withhold(format!("delete NodeClaim {}", claim.name));
        Ok(())
    }

    async fn node_class(&self, name: &str) -> Result<Option<NodeClass>> {
        self.cluster.node_class(name).await
    }

    async fn policy(&self) -> Result<Policy> {
        self.cluster.policy().await
    }

    async fn retirement(&self, instance: &InstanceId) -> Result<Option<Retirement>> {
        self.cluster.retirement(instance).await
    }

    async fn retirements(&self) -> Result<Vec<Retirement>> {
        self.cluster.retirements().await
    }

    async fn store_retirement(&self, retirement: &Retirement) -> Result<Retirement> {
        if let Some(cause) = retirement.status.causes.first() {
            let state = if retirement.status.is_active() { "retire" } else { "queue" };
            self.withhold(format!("{state} {}: {cause}", retirement.instance));
        }
        for blocker in retirement.status.blockers.iter().filter(|blocker| blocker.reason.needs_attention()) {
            self.withhold(format!("wait: {blocker}"));
        }
        Ok(retirement.clone())
    }

    async fn delete_retirement(&self, retirement: &Retirement) -> Result<()> {
        self.withhold(format!("delete the record of {}", retirement.instance));
        Ok(())
    }

    async fn archive_retirement(&self, _: &Retirement) -> Result<()> {
        Ok(())
    }

    async fn trim_archive(&self, _: offramp_core::Timestamp) -> Result<()> {
        Ok(())
    }

    async fn rolls(&self) -> Result<Vec<Roll>> {
        self.cluster.rolls().await
    }

    async fn create_roll(&self, spec: &RollSpec) -> Result<Roll> {
        self.withhold(format!("create a roll of {}", spec.pool().argument()));
        Ok(Roll { spec: spec.clone(), ..Roll::default() })
    }

    async fn pauses(&self) -> Result<Vec<Pause>> {
        self.cluster.pauses().await
    }

    async fn query_prometheus_service(&self, service: &ServicePort, query: &str) -> Result<Vec<String>> {
        self.cluster.query_prometheus_service(service, query).await
    }

    async fn store_roll(&self, roll: &Roll) -> Result<Roll> {
        self.withhold(format!("update roll {}: {}", roll.name, roll.status.message));
        Ok(roll.clone())
    }

    async fn delete_roll(&self, roll: &Roll) -> Result<()> {
        self.withhold(format!("delete roll {}", roll.name));
        Ok(())
    }

    async fn lease(&self, name: &str) -> Result<Option<Lease>> {
        self.cluster.lease(name).await
    }

    async fn store_lease(&self, lease: &Lease) -> Result<Lease> {
        Ok(lease.clone())
    }

    async fn record_event(&self, _: &Event) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl Cloud for Shadow {
    async fn cluster_state(&self) -> Result<ClusterState> {
        self.cloud.cluster_state().await
    }

    async fn instances(&self, ids: &[InstanceId]) -> Result<Vec<Instance>> {
        self.cloud.instances(ids).await
    }

    async fn instances_tagged(&self, tag: &TagMatch) -> Result<Vec<Instance>> {
        self.cloud.instances_tagged(tag).await
    }

    async fn instance_statuses(&self, only: Option<&InstanceId>) -> Result<Vec<InstanceStatus>> {
        self.cloud.instance_statuses(only).await
    }

    async fn members(&self, ids: &[InstanceId]) -> Result<Vec<Member>> {
        self.cloud.members(ids).await
    }

    async fn groups(&self, names: &[String], members: Members) -> Result<Vec<Group>> {
        self.cloud.groups(names, members).await
    }

    async fn groups_tagged(&self, tag: &TagMatch) -> Result<Vec<Group>> {
        self.cloud.groups_tagged(tag).await
    }

    async fn hooks(&self, group: &str) -> Result<Vec<LifecycleHook>> {
        self.cloud.hooks(group).await
    }

    async fn activities(&self, group: &str) -> Result<Vec<Activity>> {
        self.cloud.activities(group).await
    }

    async fn launch_templates(&self, group: &Group) -> Result<Vec<LaunchTemplate>> {
        self.cloud.launch_templates(group).await
    }

    async fn zonal_shifts(&self, groups: &[String]) -> Result<Vec<ZonalShift>> {
        self.cloud.zonal_shifts(groups).await
    }

    async fn alarm_states(&self, names: &[String]) -> Result<BTreeMap<String, String>> {
        self.cloud.alarm_states(names).await
    }

    async fn query_prometheus(&self, url: &str, query: &str) -> Result<Vec<String>> {
        self.cloud.query_prometheus(url, query).await
    }

    async fn is_refreshing(&self, group: &str) -> Result<bool> {
        self.cloud.is_refreshing(group).await
    }

    async fn is_node_group_busy(&self, node_group: &str) -> Result<bool> {
        self.cloud.is_node_group_busy(node_group).await
    }

    async fn node_group(&self, name: &str) -> Result<Option<NodeGroup>> {
        self.cloud.node_group(name).await
    }

    async fn start_update(&self, request: &UpdateRequest) -> Result<String> {
        self.withhold(format!("have EKS update node group {} to {}", request.node_group, request.to));
        Ok("withheld".into())
    }

    async fn update_state(&self, node_group: &str, id: &str) -> Result<UpdateState> {
        self.cloud.update_state(node_group, id).await
    }

    async fn target_groups(&self) -> Result<Vec<String>> {
        self.cloud.target_groups().await
    }

    async fn targets(&self, target_group: &str) -> Result<Vec<Target>> {
        self.cloud.targets(target_group).await
    }

    async fn heartbeat(&self, _: &HookCall) -> Result<HookState> {
        Ok(HookState::Waiting)
    }

    async fn complete(&self, hook: &HookCall, result: HookResult) -> Result<HookState> {
        self.withhold(format!("answer {} to hook {}", format!("{result:?}").to_uppercase(), hook.name));
        Ok(HookState::Waiting)
    }

    async fn resize(&self, group: &str, size: Resize) -> Result<()> {
        self.withhold(format!("resize group {group}: {size:?}"));
        Ok(())
    }

    async fn launch(&self, group: &str, zone: &str, _: &str) -> Result<Launch> {
        self.withhold(format!("launch an instance of group {group} into {zone}"));
        Ok(Launch::Failed("a shadow run launches nothing".into()))
    }

    async fn terminate_member(&self, instance: &InstanceId, decrement: bool) -> Result<()> {
        self.withhold(format!(
            "terminate {instance}{}",
            if decrement { " and shrink its group" } else { "" }
        ));
        Ok(())
    }

    async fn terminate_members(&self, group: &str, instances: &[InstanceId]) -> Result<()> {
        instances
            .iter()
            .for_each(|instance| self.withhold(format!("terminate {instance} and shrink {group}")));
        Ok(())
    }

    async fn terminate_instance(&self, instance: &InstanceId) -> Result<()> {
        self.withhold(format!("terminate {instance}"));
        Ok(())
    }

    async fn reboot(&self, instance: &InstanceId) -> Result<()> {
        self.withhold(format!("reboot {instance}"));
        Ok(())
    }

    async fn put_image_parameter(&self, name: &str, image: &str) -> Result<()> {
        self.withhold(format!("set the parameter {name} to {image}"));
        Ok(())
    }

    async fn wake(&self, _: &WakeUp, _: SignedDuration) -> Result<()> {
        Ok(())
    }
}

/// An observer that collects a shadow run's steps, and so keeps them out of the log and the metrics.
#[derive(Default)]
pub struct Rehearsal(Mutex<Vec<String>>);

impl Rehearsal {
    pub fn steps(&self) -> Vec<String> {
        self.0.lock().clone()
    }
}

impl Observer for Rehearsal {
    fn happened(&self, _: &Retirement, entry: &Entry) {
        self.0.lock().push(entry.message.clone());
    }
}

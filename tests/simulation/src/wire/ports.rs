//! The two traits, each call sent over the wire.

use std::collections::BTreeMap;

use async_trait::async_trait;
use futures::{StreamExt, stream::BoxStream};
use offramp_core::{
    InstanceId, SignedDuration,
    aws::{
        Activity, ClusterState, Group, HookResult, Instance, InstanceStatus, Launch, LaunchTemplate,
        LifecycleHook, Member, NodeGroup, Target, UpdateRequest, UpdateState, ZonalShift,
        ownership::TagMatch,
    },
    kubernetes::{
        Deployment, Detached, Event, Lease, Node, NodeClaim, NodeClass, NodePool, ObjectName, OwnerSpec, Pdb,
        Pod, PodBrief, Refusal, Requirement, Volume, WorkloadRef,
    },
    policy::{Policy, ServicePort, pause::Pause},
    record::{Retirement, wake::WakeUp},
    roll::{Roll, RollSpec},
};
use offramp_engine::{
    Api, ApiErrorKind, Change, Cloud, Cluster, Eviction, Feed, HookCall, HookState, Listing, Members, Resize,
    Result,
};

use super::{Wire, served::Served, served_pod};
use crate::{InjectedFault, faults::Request, referee::Write};

fn about<'a>(name: &'static str, batch: &'a [InstanceId]) -> Request<'a> {
    Request {
        api: Api::Cloud,
        name,
        subject: batch.first().map_or("", InstanceId::as_str),
        batch,
        is_write: false,
    }
}

#[async_trait]
impl Cluster for Wire {
    async fn node(&self, name: &str) -> Result<Option<Node>> {
        self.read_cluster("node", name, self.exchange.cluster.node(name)).await
    }

    async fn find_node(&self, instance: &InstanceId, guesses: &[String]) -> Result<Option<Node>> {
        self.read_cluster("find_node", instance.as_str(), self.exchange.cluster.find_node(instance, guesses))
            .await
    }

    async fn nodes(&self, zone: Option<&str>) -> Result<Vec<Node>> {
        self.read_cluster("nodes", "", self.exchange.cluster.nodes(zone)).await
    }

    async fn pods_on(&self, node: &str) -> Result<Listing<Pod>> {
        let pods = self.read_cluster("pods_on", node, self.exchange.cluster.pods_on(node)).await;
        pods.inspect(|pods| self.show_list(node, pods, true))
    }

    /// A stale answer is the one that was last given for the node, however old, or else an empty one.
    async fn cached_pods_on(&self, node: &str) -> Result<Listing<Pod>> {
        let request =
            Request { api: Api::Cluster, name: "cached_pods_on", subject: node, batch: &[], is_write: false };
        let read = |fault| async move {
            let current = self.exchange.cluster.pods_on(node).await?;
            let cache = &mut self.exchange.state().cached_pods;
            if !matches!(fault, Some(InjectedFault::Stale(_))) {
                cache.insert(node.to_owned(), current);
            }
            Ok(cache.get(node).cloned().unwrap_or(Listing { items: Vec::new(), version: "0".into() }))
        };
        self.hand_over(self.pass(request, read).await).inspect(|pods| self.show_list(node, pods, false))
    }

    async fn pods_in(&self, namespace: &str) -> Result<Vec<Pod>> {
        self.read_cluster("pods_in", namespace, self.exchange.cluster.pods_in(namespace)).await
    }

    async fn pods_of(
        &self,
        namespace: &str,
        workloads: &[WorkloadRef],
        narrowing: Option<&Requirement>,
    ) -> Result<Vec<Pod>> {
        self.read_cluster(
            "pods_of",
            namespace,
            self.exchange.cluster.pods_of(namespace, workloads, narrowing),
        )
        .await
    }

    async fn owner(&self, owner: &WorkloadRef) -> Result<OwnerSpec> {
        self.read_cluster("owner", &owner.name, self.exchange.cluster.owner(owner)).await
    }

    async fn cordoned_nodes(&self) -> Result<Vec<Node>> {
        self.read_cluster("cordoned_nodes", "", self.exchange.cluster.cordoned_nodes()).await
    }

    async fn is_autoscaled(&self, name: &ObjectName) -> Result<bool> {
        self.read_cluster("is_autoscaled", &name.name, self.exchange.cluster.is_autoscaled(name)).await
    }

    async fn pending_pods(&self) -> Result<Vec<Pod>> {
        self.read_cluster("pending_pods", "", self.exchange.cluster.pending_pods()).await
    }

    async fn survey_pods(&self, visit: &mut (dyn FnMut(PodBrief) + Send)) -> Result<()> {
        let brief = if self.decodes() { served_pod::brief } else { Pod::brief };
        let survey = async {
            self.exchange.cluster.read(|cluster| cluster.pods().filter_map(brief).for_each(visit));
            Ok(())
        };
        self.read_cluster("survey_pods", "", survey).await
    }

    async fn pdbs(&self, namespace: Option<&str>) -> Result<Listing<Pdb>> {
        self.read_cluster("pdbs", "", self.exchange.cluster.pdbs(namespace)).await
    }

    async fn watch(&self, feed: Feed) -> Result<BoxStream<'static, Result<Change>>> {
        let request = Request { api: Api::Cluster, name: "watch", subject: "", batch: &[], is_write: false };
        let changes = self.pass(request, |_| self.exchange.cluster.watch(feed)).await?;
        Ok(if self.decodes() { changes.map(|change| change.map(Served::served)).boxed() } else { changes })
    }

    async fn volumes(&self, claims: &[ObjectName]) -> Result<Vec<Volume>> {
        self.read_cluster("volumes", "", self.exchange.cluster.volumes(claims)).await
    }

    async fn pinned_volumes(&self) -> Result<Vec<Volume>> {
        self.read_cluster("pinned_volumes", "", self.exchange.cluster.pinned_volumes()).await
    }

    async fn attached_volumes(&self, node: &str) -> Result<Vec<String>> {
        self.read_cluster("attached_volumes", node, self.exchange.cluster.attached_volumes(node)).await
    }

    async fn deployment(&self, name: &ObjectName) -> Result<Option<Deployment>> {
        self.read_cluster("deployment", &name.name, self.exchange.cluster.deployment(name)).await
    }

    async fn node_pools(&self) -> Result<Vec<NodePool>> {
        self.read_cluster("node_pools", "", self.exchange.cluster.node_pools()).await
    }

    async fn node_claims(&self) -> Result<Vec<NodeClaim>> {
        self.read_cluster("node_claims", "", self.exchange.cluster.node_claims()).await
    }

    async fn node_claim(&self, name: &str) -> Result<Option<NodeClaim>> {
        self.read_cluster("node_claim", name, self.exchange.cluster.node_claim(name)).await
    }

    async fn create_node_claim(&self, manifest: &serde_json::Value) -> Result<()> {
        self.write(Write::CreateNodeClaim(manifest), || self.exchange.cluster.create_node_claim(manifest))
            .await
    }

    async fn delete_node_claim(&self, claim: &NodeClaim) -> Result<()> {
        self.write(Write::DeleteNodeClaim(claim), || self.exchange.cluster.delete_node_claim(claim)).await
    }

    async fn node_class(&self, name: &str) -> Result<Option<NodeClass>> {
        self.read_cluster("node_class", name, self.exchange.cluster.node_class(name)).await
    }

    async fn policy(&self) -> Result<Policy> {
        self.read_cluster("policy", "", self.exchange.cluster.policy()).await
    }

    async fn retirement(&self, instance: &InstanceId) -> Result<Option<Retirement>> {
        self.read_cluster("retirement", instance.as_str(), self.exchange.cluster.retirement(instance)).await
    }

    async fn retirements(&self) -> Result<Vec<Retirement>> {
        self.read_cluster("retirements", "", self.exchange.cluster.retirements()).await
    }

    async fn rolls(&self) -> Result<Vec<Roll>> {
        self.read_cluster("rolls", "", self.exchange.cluster.rolls()).await
    }

    async fn lease(&self, name: &str) -> Result<Option<Lease>> {
        self.read_cluster("lease", name, self.exchange.cluster.lease(name)).await
    }

    async fn change_node(&self, from: &Node, to: &Node) -> Result<Node> {
        self.hand_over(
            self.write(Write::ChangeNode(from, to), || self.exchange.cluster.change_node(from, to)).await,
        )
    }

    async fn delete_node(&self, node: &Node) -> Result<()> {
        self.write(Write::DeleteNode(node), || self.exchange.cluster.delete_node(node)).await
    }

    async fn evict(&self, pod: &Pod) -> Result<Eviction> {
        let cluster = &self.exchange.cluster;
        let evict = |admitted| async move { Ok(cluster.evict_admitted(pod, admitted)) };
        self.write_after(Write::Evict(pod), self.admits(pod, |it| it.eviction_takes), evict).await.or_else(
            |fault| match fault.kind {
                ApiErrorKind::Busy => Ok(Eviction::Refused(Refusal::Throttled { retry_after: None })),
                ApiErrorKind::Refused => Ok(Eviction::Refused(Refusal::Forbidden(fault.message))),
                _ => Err(fault),
            },
        )
    }

    async fn delete_pod(&self, pod: &Pod, grace: SignedDuration) -> Result<Eviction> {
        let cluster = &self.exchange.cluster;
        let delete = |admitted| async move { cluster.delete_admitted(pod, grace, admitted) };
        let webhook = async {
            self.exchange.with_truth(|referee, truth| referee.saw_deletion_arrive(pod, truth));
            self.admits(pod, |it| it.deletion_takes).await
        };
        self.write_after(Write::DeletePod(pod, grace), webhook, delete).await
    }

    async fn set_detached(&self, pod: &Pod, detached: Option<&Detached>) -> Result<()> {
        self.write(Write::SetDetached(pod, detached.is_some()), || {
            self.exchange.cluster.set_detached(pod, detached)
        })
        .await
    }

    async fn scale_deployment(&self, from: &Deployment, replicas: u32, note: Option<&str>) -> Result<()> {
        self.write(Write::Scale(from, replicas), || {
            self.exchange.cluster.scale_deployment(from, replicas, note)
        })
        .await
    }

    async fn store_retirement(&self, record: &Retirement) -> Result<Retirement> {
        self.hand_over(
            self.write(Write::StoreRetirement(record), || self.exchange.cluster.store_retirement(record))
                .await,
        )
    }

    async fn delete_retirement(&self, record: &Retirement) -> Result<()> {
        self.write(Write::DeleteRetirement(record), || self.exchange.cluster.delete_retirement(record)).await
    }

    async fn archive_retirement(&self, record: &Retirement) -> Result<()> {
        let request = Request {
            api: Api::Cluster,
            name: "archive_retirement",
            subject: record.instance.as_str(),
            batch: &[],
            is_write: true,
        };
        self.pass(request, |_| self.exchange.cluster.archive_retirement(record)).await
    }

    async fn trim_archive(&self, before: offramp_core::Timestamp) -> Result<()> {
        let request =
            Request { api: Api::Cluster, name: "trim_archive", subject: "", batch: &[], is_write: true };
        self.pass(request, |_| self.exchange.cluster.trim_archive(before)).await
    }

    async fn create_roll(&self, spec: &RollSpec) -> Result<Roll> {
        self.hand_over(self.write(Write::CreateRoll(spec), || self.exchange.cluster.create_roll(spec)).await)
    }

    async fn pauses(&self) -> Result<Vec<Pause>> {
        self.read_cluster("pauses", "", self.exchange.cluster.pauses()).await
    }

    async fn query_prometheus_service(&self, service: &ServicePort, query: &str) -> Result<Vec<String>> {
        self.read_cluster(
            "query_prometheus_service",
            query,
            self.exchange.cluster.query_prometheus_service(service, query),
        )
        .await
    }

    async fn store_roll(&self, roll: &Roll) -> Result<Roll> {
        self.hand_over(self.write(Write::StoreRoll(roll), || self.exchange.cluster.store_roll(roll)).await)
    }

    async fn delete_roll(&self, roll: &Roll) -> Result<()> {
        self.write(Write::DeleteRoll(roll), || self.exchange.cluster.delete_roll(roll)).await
    }

    async fn store_lease(&self, lease: &Lease) -> Result<Lease> {
        self.hand_over(
            self.write(Write::StoreLease(lease), || self.exchange.cluster.store_lease(lease)).await,
        )
    }

    async fn record_event(&self, event: &Event) -> Result<()> {
        self.write(Write::RecordEvent(event), || self.exchange.cluster.record_event(event)).await
    }
}

#[async_trait]
impl Cloud for Wire {
    async fn cluster_state(&self) -> Result<ClusterState> {
        self.read_cloud("cluster_state", "", async |account| account.cluster_state().await).await
    }

    async fn instances(&self, ids: &[InstanceId]) -> Result<Vec<Instance>> {
        self.read_account(about("instances", ids), async |account| account.instances(ids).await).await
    }

    async fn instances_tagged(&self, tag: &TagMatch) -> Result<Vec<Instance>> {
        self.read_cloud("instances_tagged", "", async |account| account.instances_tagged(tag).await).await
    }

    async fn instance_statuses(&self, only: Option<&InstanceId>) -> Result<Vec<InstanceStatus>> {
        self.read_cloud("instance_statuses", "", async |account| account.instance_statuses(only).await).await
    }

    async fn members(&self, ids: &[InstanceId]) -> Result<Vec<Member>> {
        self.read_account(about("members", ids), async |account| account.members(ids).await).await
    }

    async fn groups(&self, names: &[String], members: Members) -> Result<Vec<Group>> {
        self.read_cloud("groups", names.first().map_or("", String::as_str), async |account| {
            account.groups(names, members).await
        })
        .await
    }

    async fn groups_tagged(&self, tag: &TagMatch) -> Result<Vec<Group>> {
        self.read_cloud("groups_tagged", "", async |account| account.groups_tagged(tag).await).await
    }

    async fn hooks(&self, group: &str) -> Result<Vec<LifecycleHook>> {
        self.read_cloud("hooks", group, async |account| account.hooks(group).await).await
    }

    async fn activities(&self, group: &str) -> Result<Vec<Activity>> {
        self.read_cloud("activities", group, async |account| account.activities(group).await).await
    }

    async fn launch_templates(&self, group: &Group) -> Result<Vec<LaunchTemplate>> {
        self.read_cloud("launch_templates", &group.name, async |account| {
            account.launch_templates(group).await
        })
        .await
    }

    async fn zonal_shifts(&self, groups: &[String]) -> Result<Vec<ZonalShift>> {
        self.read_cloud("zonal_shifts", "", async |account| account.zonal_shifts(groups).await).await
    }

    async fn alarm_states(&self, names: &[String]) -> Result<BTreeMap<String, String>> {
        self.read_cloud("alarm_states", "", async |account| account.alarm_states(names).await).await
    }

    async fn query_prometheus(&self, url: &str, query: &str) -> Result<Vec<String>> {
        self.read_cloud("query_prometheus", query, async |account| account.query_prometheus(url, query).await)
            .await
    }

    async fn is_refreshing(&self, group: &str) -> Result<bool> {
        self.read_cloud("is_refreshing", group, async |account| account.is_refreshing(group).await).await
    }

    async fn is_node_group_busy(&self, group: &str) -> Result<bool> {
        self.read_cloud("is_node_group_busy", group, async |account| account.is_node_group_busy(group).await)
            .await
    }

    async fn node_group(&self, name: &str) -> Result<Option<NodeGroup>> {
        self.read_cloud("node_group", name, async |account| account.node_group(name).await).await
    }

    async fn start_update(&self, request: &UpdateRequest) -> Result<String> {
        self.write(Write::StartUpdate(request), || self.exchange.account.start_update(request)).await
    }

    async fn update_state(&self, node_group: &str, id: &str) -> Result<UpdateState> {
        self.read_cloud("update_state", node_group, async |account| {
            account.update_state(node_group, id).await
        })
        .await
    }

    async fn target_groups(&self) -> Result<Vec<String>> {
        self.read_cloud("target_groups", "", async |account| account.target_groups().await).await
    }

    async fn targets(&self, arn: &str) -> Result<Vec<Target>> {
        self.read_cloud("targets", arn, async |account| account.targets(arn).await).await
    }

    async fn heartbeat(&self, hook: &HookCall) -> Result<HookState> {
        self.write(Write::Heartbeat(hook), || self.exchange.account.heartbeat(hook)).await
    }

    async fn complete(&self, hook: &HookCall, result: HookResult) -> Result<HookState> {
        self.write(Write::Complete(hook, result), || self.exchange.account.complete(hook, result)).await
    }

    async fn resize(&self, group: &str, size: Resize) -> Result<()> {
        self.write(Write::Resize(group, size), || self.exchange.account.resize(group, size)).await
    }

    async fn launch(&self, group: &str, zone: &str, client_token: &str) -> Result<Launch> {
        self.write(Write::Launch(group, zone, client_token), || {
            self.exchange.account.launch(group, zone, client_token)
        })
        .await
    }

    async fn terminate_member(&self, instance: &InstanceId, decrement: bool) -> Result<()> {
        self.write(Write::TerminateMember(instance, decrement), || {
            self.exchange.account.terminate_member(instance, decrement)
        })
        .await
    }

    /// It meets the faults of a single termination, and the referee judges each instance as it goes.
    async fn terminate_members(&self, group: &str, instances: &[InstanceId]) -> Result<()> {
        let request = Request { is_write: true, ..about("terminate_member", instances) };
        let exchange = &self.exchange;
        let call = |_| async move {
            exchange.account.read(|account| account.validate_terminations(group, instances))?;
            for instance in instances {
                self.show(Write::TerminateMember(instance, true));
                exchange.account.terminate_member(instance, true).await?;
            }
            exchange.remember();
            Ok(())
        };
        self.pass(request, call).await
    }

    async fn terminate_instance(&self, instance: &InstanceId) -> Result<()> {
        self.write(Write::TerminateInstance(instance), || self.exchange.account.terminate_instance(instance))
            .await
    }

    async fn reboot(&self, instance: &InstanceId) -> Result<()> {
        self.write(Write::Reboot(instance), || self.exchange.account.reboot(instance)).await
    }

    async fn put_image_parameter(&self, name: &str, image: &str) -> Result<()> {
        self.write(Write::PutParameter(name, image), || {
            self.exchange.account.put_image_parameter(name, image)
        })
        .await
    }

    async fn wake(&self, wake_up: &WakeUp, delay: SignedDuration) -> Result<()> {
        self.write(Write::Wake(wake_up, delay), || self.exchange.account.wake(wake_up, delay)).await
    }
}

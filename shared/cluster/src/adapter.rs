use async_trait::async_trait;
use futures::{future::try_join_all, stream::BoxStream};
use http::{Method, StatusCode};
use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    kubernetes::{
        Deployment, Detached, Event, Lease, Node, NodeClaim, NodeClass, NodePool, ObjectName, OwnerSpec, Pdb,
        Pod, PodBrief, Refusal, Requirement, Volume, WorkloadRef, ZONE_LABEL,
        json::{Attachment, Autoscaler, Claim, PersistentVolume},
    },
    policy::{POLICY_NAME, Policy, QUERY_PATH, ServicePort, pause::Pause, signal},
    record::{PastRetirement, Retirement, RetirementSpec},
    roll::{Roll, RollSpec},
};
use offramp_engine::{ApiError, ApiErrorKind, Change, Cluster, Eviction, Feed, Listing, Result};
use serde_json::{Value, json};

use crate::{
    KubeCluster,
    answer::ApiAnswer,
    bodies,
    lists::UNFINISHED,
    node_index::sighting,
    paths::{
        self, Custom, NODE_CLAIMS, NODE_CLASSES, NODES, PAST_RETIREMENTS, PAUSES, PODS, POLICIES,
        RETIREMENTS, ROLLS, VOLUMES, named,
    },
    transport::ApiCall,
};

#[async_trait]
impl Cluster for KubeCluster {
    async fn node(&self, name: &str) -> Result<Option<Node>> {
        if paths::is_name(name) { self.api.get(named(NODES, name)).await } else { Ok(None) }
    }

    async fn find_node(&self, instance: &InstanceId, guesses: &[String]) -> Result<Option<Node>> {
        self.search(instance, guesses).await
    }

    async fn nodes(&self, zone: Option<&str>) -> Result<Vec<Node>> {
        let call = match zone {
            Some(zone) => ApiCall::get(NODES).with("labelSelector", format!("{ZONE_LABEL}={zone}")),
            None => ApiCall::get(NODES),
        };
        let nodes = self.api.list(call).await?.items;
        self.index.learn(nodes.iter().filter_map(sighting).collect());
        Ok(nodes)
    }

    async fn cordoned_nodes(&self) -> Result<Vec<Node>> {
        let call = ApiCall::get(NODES).with("fieldSelector", "spec.unschedulable=true");
        self.cordoned.fresh(async { Ok(self.api.list(call).await?.items) }).await
    }

    async fn change_node(&self, from: &Node, to: &Node) -> Result<Node> {
        self.write(Method::PATCH, named(NODES, &from.name), bodies::node_patch(from, to)).await?.object()
    }

    async fn delete_node(&self, node: &Node) -> Result<()> {
        let options = bodies::deletion(json!({"uid": node.uid}));
        self.write(Method::DELETE, named(NODES, &node.name), options).await?.deleted()
    }

    async fn pods_on(&self, node: &str) -> Result<Listing<Pod>> {
        self.api.list(ApiCall::get(PODS).with("fieldSelector", paths::on_node(node))).await
    }

    async fn cached_pods_on(&self, node: &str) -> Result<Listing<Pod>> {
        let call =
            ApiCall::get(PODS).with("fieldSelector", paths::on_node(node)).with("resourceVersion", "0");
        self.api.list(call).await
    }

    async fn pods_in(&self, namespace: &str) -> Result<Vec<Pod>> {
        Ok(self.api.list(ApiCall::get(paths::core(namespace, "pods"))).await?.items)
    }

    async fn pods_of(
        &self,
        namespace: &str,
        workloads: &[WorkloadRef],
        narrowing: Option<&Requirement>,
    ) -> Result<Vec<Pod>> {
        let call = ApiCall::get(paths::core(namespace, "pods")).with("fieldSelector", UNFINISHED);
        let call = match narrowing {
            Some(Requirement { key, values, .. }) => {
                call.with("labelSelector", format!("{key} in ({})", values.join(",")))
            }
            None => call,
        };
        let owned = |pod: Pod| workloads.iter().any(|workload| workload.owns(&pod)).then_some(pod);
        Ok(self.api.list_some(call, owned).await?.items)
    }

    async fn owner(&self, owner: &WorkloadRef) -> Result<OwnerSpec> {
        self.api.owner(owner).await
    }

    async fn pending_pods(&self) -> Result<Vec<Pod>> {
        let call = ApiCall::get(PODS).with("fieldSelector", format!("spec.nodeName=,{UNFINISHED}"));
        Ok(self.api.list(call.with("resourceVersion", "0")).await?.items)
    }

    async fn survey_pods(&self, visit: &mut (dyn FnMut(PodBrief) + Send)) -> Result<()> {
        self.api.survey_pods(visit).await
    }

    async fn pdbs(&self, namespace: Option<&str>) -> Result<Listing<Pdb>> {
        let list = self.api.list(ApiCall::get(paths::pdbs(namespace)));
        if namespace.is_some() { list.await } else { self.all_pdbs.fresh(list).await }
    }

    async fn watch(&self, feed: Feed) -> Result<BoxStream<'static, Result<Change>>> {
        self.api.watch(feed).await
    }

    async fn evict(&self, pod: &Pod) -> Result<Eviction> {
        let call =
            ApiCall::write(Method::POST, format!("{}/eviction", pod_path(pod)), &bodies::eviction(pod));
        match self.api.remove_pod(&call).await {
            Ok(answer) => answer.eviction(),
            Err(error) => match error.kind {
                ApiErrorKind::Unknown => Ok(Eviction::Refused(Refusal::Failed(error.message))),
                ApiErrorKind::Busy => Ok(Eviction::Refused(Refusal::Throttled { retry_after: None })),
                ApiErrorKind::Refused | ApiErrorKind::Conflict => Err(error),
            },
        }
    }

    async fn delete_pod(&self, pod: &Pod, grace: SignedDuration) -> Result<Eviction> {
        let mut options = bodies::deletion(json!({"uid": pod.uid}));
        // With 0 the API server would drop the pod without waiting for its containers to stop.
        options["gracePeriodSeconds"] = grace.as_secs().max(1).into();
        let answer = self.api.remove_pod(&ApiCall::write(Method::DELETE, pod_path(pod), &options)).await?;
        if answer.is_gone() { Ok(Eviction::Gone) } else { answer.succeeded().map(|()| Eviction::Accepted) }
    }

    async fn set_detached(&self, pod: &Pod, detached: Option<&Detached>) -> Result<()> {
        let answer = self.write(Method::PATCH, pod_path(pod), bodies::detachment(pod, detached)).await?;
        if answer.is_absent() { Ok(()) } else { answer.succeeded() }
    }

    async fn volumes(&self, claims: &[ObjectName]) -> Result<Vec<Volume>> {
        let volumes = try_join_all(claims.iter().map(|claim| self.volume(claim))).await?;
        Ok(volumes.into_iter().flatten().collect())
    }

    async fn pinned_volumes(&self) -> Result<Vec<Volume>> {
        let pinned = |volume: PersistentVolume| volume.bound().filter(Volume::is_pinned);
        Ok(self.api.list_some(ApiCall::get(VOLUMES), pinned).await?.items)
    }

    async fn attached_volumes(&self, node: &str) -> Result<Vec<String>> {
        let here = |attachment: Attachment| attachment.volume.filter(|_| attachment.node == node);
        Ok(self.api.list_some(ApiCall::get("/apis/storage.k8s.io/v1/volumeattachments"), here).await?.items)
    }

    async fn deployment(&self, name: &ObjectName) -> Result<Option<Deployment>> {
        self.api.get(deployment_path(name)).await
    }

    async fn is_autoscaled(&self, name: &ObjectName) -> Result<bool> {
        let path = paths::namespaced("/apis/autoscaling/v2", &name.namespace, "horizontalpodautoscalers");
        let targets =
            self.api.list_some(ApiCall::get(path), |autoscaler: Autoscaler| autoscaler.deployment).await?;
        Ok(targets.items.contains(name))
    }

    async fn scale_deployment(
        &self,
        from: &Deployment,
        replicas: u32,
        extra_replica_note: Option<&str>,
    ) -> Result<()> {
        let patch = json!({
            "metadata": {"resourceVersion": from.version, "annotations": {Deployment::EXTRA_REPLICA_ANNOTATION: extra_replica_note}},
            "spec": {"replicas": replicas},
        });
        self.write(Method::PATCH, deployment_path(&from.name), patch).await?.succeeded()
    }

    async fn node_pools(&self) -> Result<Vec<NodePool>> {
        for version in ["v1", "v1beta1"] {
            let call = ApiCall::get(format!("/apis/karpenter.sh/{version}/nodepools"));
            if !self.api.send(&call.clone().with("limit", "1")).await?.is_not_installed() {
                return Ok(self.api.list(call).await?.items);
            }
        }
        Ok(Vec::new())
    }

    async fn node_claims(&self) -> Result<Vec<NodeClaim>> {
        Ok(self.api.list(ApiCall::get(NODE_CLAIMS)).await?.items)
    }

    async fn node_claim(&self, name: &str) -> Result<Option<NodeClaim>> {
        self.api.get(named(NODE_CLAIMS, name)).await
    }

    async fn create_node_claim(&self, manifest: &serde_json::Value) -> Result<()> {
        let answer = self.write(Method::POST, NODE_CLAIMS.into(), manifest.clone()).await?;
        if answer.code == StatusCode::CONFLICT { Ok(()) } else { answer.succeeded() }
    }

    async fn delete_node_claim(&self, claim: &NodeClaim) -> Result<()> {
        let options = bodies::deletion(json!({"uid": claim.uid}));
        self.write(Method::DELETE, named(NODE_CLAIMS, &claim.name), options).await?.deleted()
    }

    async fn node_class(&self, name: &str) -> Result<Option<NodeClass>> {
        if paths::is_name(name) { self.api.get(named(NODE_CLASSES, name)).await } else { Ok(None) }
    }

    async fn policy(&self) -> Result<Policy> {
        let answer = self.api.send(&ApiCall::get(POLICIES.one(POLICY_NAME))).await?;
        if answer.code == StatusCode::NOT_FOUND { Ok(Policy::default()) } else { answer.object() }
    }

    async fn retirement(&self, instance: &InstanceId) -> Result<Option<Retirement>> {
        match self.api.get::<Option<Retirement>>(RETIREMENTS.one(instance.as_str())).await?.flatten() {
            Some(Retirement { unreadable: Some(why), .. }) => {
                Err(ApiError::cluster(ApiErrorKind::Refused, format!("Retirement {instance}: {why}")))
            }
            record => Ok(record),
        }
    }

    async fn retirements(&self) -> Result<Vec<Retirement>> {
        self.retirements.read(&self.api).await
    }

    async fn store_retirement(&self, retirement: &Retirement) -> Result<Retirement> {
        let name = retirement.instance.as_str();
        let version = match &retirement.version {
            Some(version) => Some(version.clone()),
            None => {
                // Only its owner may write a name. The status keeps it.
                let spec = RetirementSpec { requested_by: None, ..retirement.spec.clone() };
                retirement_in(&self.create(RETIREMENTS, name, json!(spec)).await?)?.version
            }
        };
        retirement_in(
            &self.store_status(RETIREMENTS, name, version.as_deref(), json!(retirement.status)).await?,
        )
    }

    async fn delete_retirement(&self, retirement: &Retirement) -> Result<()> {
        self.delete(RETIREMENTS, retirement.instance.as_str(), retirement.version.as_deref()).await
    }

    async fn archive_retirement(&self, retirement: &Retirement) -> Result<()> {
        let answer =
            self.write(Method::POST, PAST_RETIREMENTS.all(), bodies::past_retirement(retirement)).await?;
        if answer.code == StatusCode::CONFLICT { Ok(()) } else { answer.succeeded() }
    }

    async fn trim_archive(&self, before: Timestamp) -> Result<()> {
        let selector = format!("{}<{}", PastRetirement::HOUR_LABEL, PastRetirement::hour_of(before));
        let call = ApiCall::write(Method::DELETE, PAST_RETIREMENTS.all(), &bodies::deletion(json!({})));
        self.api.send(&call.with("labelSelector", selector)).await?.succeeded()
    }

    async fn rolls(&self) -> Result<Vec<Roll>> {
        Ok(self.api.list(ApiCall::get(ROLLS.all())).await?.items)
    }

    async fn create_roll(&self, spec: &RollSpec) -> Result<Roll> {
        let group = spec.pool().name.to_ascii_lowercase();
        let words = group.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let stem: String = words.flat_map(|word| word.chars().chain(['-'])).take(48).collect();
        let stem = if stem.is_empty() { "roll" } else { stem.trim_end_matches('-') };
        let body = bodies::custom(ROLLS, json!({"generateName": format!("{stem}-")}), "spec", json!(spec));
        self.write(Method::POST, ROLLS.all(), body).await?.object()
    }

    async fn pauses(&self) -> Result<Vec<Pause>> {
        match self.api.list(ApiCall::get(PAUSES.all())).await {
            Ok(listing) => Ok(listing.items),
            // Under an earlier manifest the list is forbidden before it can be missing.
            Err(error) if error.kind == ApiErrorKind::Refused && !self.serves(PAUSES).await? => {
                Ok(Vec::new())
            }
            Err(error) => Err(error),
        }
    }

    async fn query_prometheus_service(&self, service: &ServicePort, query: &str) -> Result<Vec<String>> {
        let ServicePort { namespace, name_and_port, path } = service;
        let server = format!("{}/{name_and_port}/proxy{path}", paths::core(namespace, "services"));
        let call = ApiCall::get(format!("{server}{QUERY_PATH}")).with("query", query);
        let series = self.api.send(&call).await?.series()?;
        if series.is_empty() {
            self.api.send(&ApiCall::get(format!("{server}{}", signal::RUNTIME_PATH))).await?.warmed_up()?;
        }
        Ok(series)
    }

    async fn store_roll(&self, roll: &Roll) -> Result<Roll> {
        self.store_status(ROLLS, &roll.name, roll.version.as_deref(), json!(roll.status)).await?.object()
    }

    async fn delete_roll(&self, roll: &Roll) -> Result<()> {
        self.delete(ROLLS, &roll.name, roll.version.as_deref()).await
    }

    async fn lease(&self, name: &str) -> Result<Option<Lease>> {
        self.api.get(named(&paths::leases(), name)).await
    }

    async fn store_lease(&self, lease: &Lease) -> Result<Lease> {
        // A patch, because an update would bring back a Lease that was deleted meanwhile.
        let (method, path) = match lease.version {
            Some(_) => (Method::PATCH, named(&paths::leases(), &lease.name)),
            None => (Method::POST, paths::leases()),
        };
        self.write(method, path, bodies::lease(lease, Timestamp::now())).await?.object()
    }

    async fn record_event(&self, event: &Event) -> Result<()> {
        let (namespace, body) = bodies::event(event);
        let answer = self.write(Method::POST, paths::core(namespace, "events"), body).await?;
        let needless = answer.code == StatusCode::CONFLICT
            || answer.lacks_namespace()
            || answer.namespace_is_terminating();
        if needless { Ok(()) } else { answer.succeeded() }
    }
}

impl KubeCluster {
    pub(crate) async fn write(&self, method: Method, path: String, body: Value) -> Result<ApiAnswer> {
        // By default the API server drops a field that an older definition lacks, and says so only in a header.
        let is_ours = method != Method::DELETE && path.starts_with(&paths::our_api());
        let call = ApiCall::write(method, path, &body);
        self.api.send(&if is_ours { call.with("fieldValidation", "Strict") } else { call }).await
    }

    pub(crate) async fn create(&self, resource: Custom, name: &str, spec: Value) -> Result<ApiAnswer> {
        self.write(
            Method::POST,
            resource.all(),
            bodies::custom(resource, json!({"name": name}), "spec", spec),
        )
        .await
    }

    async fn store_status(
        &self,
        resource: Custom,
        name: &str,
        version: Option<&str>,
        status: Value,
    ) -> Result<ApiAnswer> {
        let body =
            bodies::custom(resource, json!({"name": name, "resourceVersion": version}), "status", status);
        self.write(Method::PUT, resource.status(name), body).await
    }

    async fn delete(&self, resource: Custom, name: &str, version: Option<&str>) -> Result<()> {
        let options = bodies::deletion(json!({"resourceVersion": version.unwrap_or_default()}));
        let answer = self.write(Method::DELETE, resource.one(name), options).await?;
        if answer.is_absent() { Ok(()) } else { answer.succeeded() }
    }

    async fn volume(&self, claim: &ObjectName) -> Result<Option<Volume>> {
        // Kubernetes does not check the claim names in a pod.
        if !paths::is_name(&claim.name) {
            return Ok(None);
        }
        let path = named(&paths::core(&claim.namespace, "persistentvolumeclaims"), &claim.name);
        let bound = self.api.get::<Claim>(path).await?.and_then(|claim| claim.volume);
        let Some(name) = bound.filter(|name| paths::is_name(name)) else { return Ok(None) };
        let volume = self.api.get::<PersistentVolume>(named(VOLUMES, &name)).await?;
        Ok(volume.map(|volume| volume.bound_to(claim.clone())))
    }
}

pub(crate) fn retirement_in(answer: &ApiAnswer) -> Result<Retirement> {
    let nameless =
        || ApiError::cluster(ApiErrorKind::Unknown, "the stored Retirement is not named by an instance id");
    answer.object::<Option<Retirement>>()?.ok_or_else(nameless)
}

fn pod_path(pod: &Pod) -> String {
    named(&paths::core(&pod.name.namespace, "pods"), &pod.name.name)
}

fn deployment_path(name: &ObjectName) -> String {
    named(&paths::namespaced("/apis/apps/v1", &name.namespace, "deployments"), &name.name)
}

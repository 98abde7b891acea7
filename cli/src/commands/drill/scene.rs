//! What the drill sees of its own group, nodes and pods.

use std::time::Duration;

use aws_sdk_lambda::primitives::Blob;
use offramp_aws::call::AwsCall;
use offramp_cluster::KubeCluster;
use offramp_core::{
    InstanceId, NAMESPACE,
    aws::{Group, Instance, ownership::TagMatch},
    kubernetes::{Node, Pod},
};
use offramp_engine::{Cloud, Cluster, Result};
use serde_json::Value;

use super::{
    copy,
    names::{DRILL_KEY, copy_name},
    workload::is_test_pod,
};
use crate::connection::{Site, fleet::exists};

/// The time between two looks.
pub const POLL: Duration = Duration::from_secs(1);

/// Where a drill runs.
pub struct Ground<'a> {
    pub site: &'a Site,
    pub cluster: KubeCluster,
    /// The name of the sweeper function, if it is deployed.
    pub sweeper: Option<String>,
}

#[derive(Debug, Default)]
pub struct Scene {
    pub group: Option<Group>,
    /// Those that are not yet shutting down.
    pub instances: Vec<Instance>,
    pub nodes: Vec<Node>,
    pub test_pods: Vec<Pod>,
    /// Other people's pods on the drill's nodes, apart from those that run on every node.
    pub strangers: Vec<Pod>,
}

impl Ground<'_> {
    pub async fn look(&self) -> Result<Scene> {
        let members = TagMatch { key: Instance::GROUP_TAG.into(), value: Some(copy_name(&self.site.name)) };
        let cloud = self.site.cloud();
        let (group, mut instances, mut nodes, mut test_pods) = futures::try_join!(
            copy::find(self.site),
            cloud.instances_tagged(&members),
            self.cluster.nodes_matching(DRILL_KEY),
            self.cluster.pods_in(NAMESPACE)
        )?;
        // A node is the drill's only if its instance is, whatever its labels say.
        nodes.retain(|node| instances.iter().any(|it| node.instance.as_ref().is_none_or(|id| *id == it.id)));
        instances.retain(exists);
        test_pods.retain(is_test_pod);
        // One whose user data had no effect has no label either.
        for instance in instances.iter().filter(|_| group.is_some()) {
            let is_its = |node: &Node| node.instance.as_ref() == Some(&instance.id);
            for name in instance.private_dns_name.as_deref().into_iter().chain([instance.id.as_str()]) {
                if !nodes.iter().any(is_its) {
                    nodes.extend(self.cluster.node(name).await?.filter(is_its));
                }
            }
        }
        let mut strangers = Vec::new();
        for node in &nodes {
            let pods = self.cluster.pods_on(&node.name).await?.items;
            strangers.extend(pods.into_iter().filter(|pod| pod.must_leave() && !is_test_pod(pod)));
        }
        Ok(Scene { group, instances, nodes, test_pods, strangers })
    }

    /// Runs the sweeper now, as its schedule does each minute. Returns its answer, or `None` if it is not deployed.
    pub async fn sweep(&self) -> Result<Option<Value>> {
        const INVOKE: AwsCall =
            AwsCall::once("lambda:InvokeFunction").each_try_within(Duration::from_secs(70));
        let Some(name) = &self.sweeper else { return Ok(None) };
        let client = aws_sdk_lambda::Client::new(self.site.account.config());
        let request = client.invoke().function_name(name).payload(Blob::new("{}"));
        let answer = INVOKE.send(|| request.clone().send()).await?;
        Ok(Some(
            serde_json::from_slice(answer.payload().map(Blob::as_ref).unwrap_or_default())
                .unwrap_or_default(),
        ))
    }
}

impl Scene {
    /// Returns the nodes that can take pods, and whose instances are in service.
    pub fn usable_nodes(&self) -> impl Iterator<Item = (&InstanceId, &Node)> {
        let members =
            self.group.iter().flat_map(|group| &group.members).filter(|it| it.lifecycle.in_service());
        members.filter_map(|member| {
            let node = self.nodes.iter().find(|node| node.instance.as_ref() == Some(&member.id))?;
            (node.is_ready() && !node.unschedulable).then_some((&member.id, node))
        })
    }

    pub fn ready_pods(&self) -> impl Iterator<Item = &Pod> {
        self.test_pods.iter().filter(|pod| pod.ready && !pod.is_terminating())
    }

    /// Returns the instance with the most test pods.
    pub fn busiest(&self) -> Option<InstanceId> {
        let load =
            |node: &Node| self.ready_pods().filter(|pod| pod.node.as_ref() == Some(&node.name)).count();
        self.usable_nodes().max_by_key(|(_, node)| load(node)).map(|(id, _)| id.clone())
    }
}

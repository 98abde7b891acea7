//! [`Cloud`], one file for each service.

mod autoscaling;
mod balancing;
mod classic;
mod ec2;
mod group;
mod launch_settings;
mod node_groups;
mod oddities;
mod signals;
mod signed;
mod templates;

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
pub use autoscaling::LAUNCH_INSTANCES;
use aws_sdk_eks::types::ClusterStatus;
use futures::{StreamExt, TryStreamExt, stream};
use offramp_core::{
    InstanceId, SignedDuration,
    aws::{
        Activity, CLASSIC_PREFIX, ClusterState, Group, HookResult, Instance, InstanceStatus, Launch,
        LaunchTemplate, LifecycleHook, Member, NodeGroup, Target, UpdateRequest, UpdateState, ZonalShift,
        ownership::TagMatch,
    },
    fleet::summary::SweepQueue,
    record::wake::WakeUp,
};
use offramp_engine::{ApiError, ApiErrorKind, Cloud, HookCall, HookState, Members, Resize, Result};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::{
    Account,
    call::AwsCall,
    eks::{DESCRIBE_CLUSTER, no_such_cluster},
};

const BATCHES_AT_ONCE: usize = 4;
const LONGEST_DELAY: i32 = 900;

/// The account, as one cluster's installation sees it.
pub struct AwsCloud {
    pub(crate) account: Arc<Account>,
    cluster: String,
    wake_queue: Option<String>,
    sweep_queue: Option<String>,
    /// The cluster's VPC, read once, since a cluster never moves to another.
    vpc: OnceCell<String>,
    /// Whether the cluster had zonal shift enabled when it was last described. `None` until then.
    zonal_shift_enabled: Mutex<Option<bool>>,
    templates: templates::Templates,
}

impl AwsCloud {
    pub fn new(account: Arc<Account>, cluster: &str) -> Self {
        Self {
            templates: templates::Templates::new(account.clone()),
            account,
            cluster: cluster.to_owned(),
            wake_queue: None,
            sweep_queue: None,
            vpc: OnceCell::new(),
            zonal_shift_enabled: Mutex::default(),
        }
    }

    #[must_use]
    pub fn with_wake_queue(self, url: &str) -> Self {
        Self { wake_queue: Some(url.to_owned()), ..self }
    }

    /// Sets the sweep queue. Without one, messages for the sweeper are dropped.
    #[must_use]
    pub fn with_sweep_queue(self, url: Option<&str>) -> Self {
        Self { sweep_queue: url.map(str::to_owned), ..self }
    }

    /// Puts any text on the wake queue.
    pub(crate) async fn enqueue(&self, body: &str, delay: SignedDuration) -> Result<()> {
        let url = self.wake_queue.as_ref();
        let url = url
            .ok_or_else(|| ApiError::cloud(ApiErrorKind::Refused, "sqs:SendMessage: no wake queue is set"))?;
        self.send_message(url, body, delay).await
    }

    async fn send_message(&self, url: &str, body: &str, delay: SignedDuration) -> Result<()> {
        let delay = (delay.as_secs_f64().ceil() as i32).clamp(0, LONGEST_DELAY);
        let request =
            self.account.sqs().send_message().queue_url(url).message_body(body).delay_seconds(delay);
        AwsCall::repeatable("sqs:SendMessage").send(|| request.clone().send()).await?;
        Ok(())
    }

    async fn read_vpc(&self) -> Result<String> {
        let cluster = self.account.cluster(&self.cluster).await?;
        let cluster = cluster.ok_or_else(|| no_such_cluster(&self.account, &self.cluster))?;
        cluster.resources_vpc_config.and_then(|vpc| vpc.vpc_id).ok_or_else(|| DESCRIBE_CLUSTER.lacks("VPC"))
    }
}

#[async_trait]
impl Cloud for AwsCloud {
    async fn cluster_state(&self) -> Result<ClusterState> {
        let cluster = self.account.cluster(&self.cluster).await?;
        let enabled = cluster.as_ref().and_then(|cluster| cluster.zonal_shift_config()?.enabled);
        *self.zonal_shift_enabled.lock() = Some(enabled == Some(true));
        Ok(match cluster {
            None => ClusterState::Gone,
            Some(cluster) if cluster.status == Some(ClusterStatus::Deleting) => ClusterState::Deleting,
            Some(_) => ClusterState::Active,
        })
    }

    async fn instances(&self, ids: &[InstanceId]) -> Result<Vec<Instance>> {
        ec2::instances(&self.account, ids).await
    }

    async fn instances_tagged(&self, tag: &TagMatch) -> Result<Vec<Instance>> {
        ec2::instances_tagged(&self.account, tag).await
    }

    async fn instance_statuses(&self, only: Option<&InstanceId>) -> Result<Vec<InstanceStatus>> {
        ec2::instance_statuses(&self.account, only).await
    }

    async fn members(&self, ids: &[InstanceId]) -> Result<Vec<Member>> {
        autoscaling::members(&self.account, ids).await
    }

    async fn groups(&self, names: &[String], members: Members) -> Result<Vec<Group>> {
        self.account.groups_named(names, members).await
    }

    async fn groups_tagged(&self, tag: &TagMatch) -> Result<Vec<Group>> {
        self.account.groups_tagged(tag).await
    }

    async fn hooks(&self, group: &str) -> Result<Vec<LifecycleHook>> {
        autoscaling::hooks(&self.account, group).await
    }

    async fn activities(&self, group: &str) -> Result<Vec<Activity>> {
        autoscaling::activities(&self.account, group).await
    }

    async fn launch_templates(&self, group: &Group) -> Result<Vec<LaunchTemplate>> {
        self.templates.of(group).await
    }

    async fn zonal_shifts(&self, groups: &[String]) -> Result<Vec<ZonalShift>> {
        let is_enabled = || *self.zonal_shift_enabled.lock();
        if is_enabled().is_none() {
            self.cluster_state().await?;
        }
        let cluster = (is_enabled() == Some(true)).then_some(self.cluster.as_str());
        signals::zonal_shifts(&self.account, cluster, groups).await
    }

    async fn alarm_states(&self, names: &[String]) -> Result<BTreeMap<String, String>> {
        signals::alarm_states(&self.account, names).await
    }

    async fn query_prometheus(&self, url: &str, query: &str) -> Result<Vec<String>> {
        signals::query_prometheus(&self.account, url, query).await
    }

    async fn is_refreshing(&self, group: &str) -> Result<bool> {
        autoscaling::is_refreshing(&self.account, group).await
    }

    async fn is_node_group_busy(&self, node_group: &str) -> Result<bool> {
        Ok(self
            .account
            .node_group(&self.cluster, node_group)
            .await?
            .as_ref()
            .is_some_and(node_groups::is_busy))
    }

    async fn node_group(&self, name: &str) -> Result<Option<NodeGroup>> {
        self.read_node_group(name).await
    }

    async fn start_update(&self, request: &UpdateRequest) -> Result<String> {
        self.update_node_group(request).await
    }

    async fn update_state(&self, node_group: &str, id: &str) -> Result<UpdateState> {
        self.describe_update(node_group, id).await
    }

    async fn target_groups(&self) -> Result<Vec<String>> {
        let vpc = self.vpc.get_or_try_init(|| self.read_vpc()).await?;
        let (groups, classic) = futures::try_join!(
            balancing::target_groups(&self.account, vpc),
            classic::load_balancers(&self.account, vpc)
        )?;
        Ok([groups, classic].concat())
    }

    async fn targets(&self, target_group: &str) -> Result<Vec<Target>> {
        match target_group.strip_prefix(CLASSIC_PREFIX) {
            Some(name) => classic::targets(&self.account, name).await,
            None => balancing::targets(&self.account, target_group).await,
        }
    }

    async fn heartbeat(&self, hook: &HookCall) -> Result<HookState> {
        autoscaling::heartbeat(&self.account, hook).await
    }

    async fn complete(&self, hook: &HookCall, result: HookResult) -> Result<HookState> {
        autoscaling::complete(&self.account, hook, result).await
    }

    async fn resize(&self, group: &str, size: Resize) -> Result<()> {
        autoscaling::resize(&self.account, group, size).await
    }

    async fn launch(&self, group: &str, zone: &str, client_token: &str) -> Result<Launch> {
        autoscaling::launch(&self.account, group, zone, client_token).await
    }

    async fn terminate_member(&self, instance: &InstanceId, decrement: bool) -> Result<()> {
        autoscaling::terminate(&self.account, instance, decrement).await
    }

    async fn terminate_members(&self, group: &str, instances: &[InstanceId]) -> Result<()> {
        autoscaling::terminate_several(&self.account, group, instances).await
    }

    async fn terminate_instance(&self, instance: &InstanceId) -> Result<()> {
        ec2::terminate(&self.account, instance).await
    }

    async fn reboot(&self, instance: &InstanceId) -> Result<()> {
        ec2::reboot(&self.account, instance).await
    }

    async fn put_image_parameter(&self, name: &str, image: &str) -> Result<()> {
        self.account.put_image_parameter(name, image).await
    }

    async fn wake(&self, wake_up: &WakeUp, delay: SignedDuration) -> Result<()> {
        let body =
            wake_up.encode().map_err(|error| ApiError::cloud(ApiErrorKind::Refused, error.to_string()))?;
        match &self.sweep_queue {
            _ if !wake_up.is_for_sweeper() => self.enqueue(&body, delay).await,
            Some(url) => self.send_message(url, &body, delay).await,
            None => Ok(()),
        }
    }

    fn sweep_queue(&self) -> Option<SweepQueue> {
        Some(SweepQueue { url: self.sweep_queue.clone()?, region: self.account.region().to_owned() })
    }
}

/// Reads distinct keys a batch at a time. No key means no request, which to AWS would mean "everything".
async fn in_batches<T, F>(
    keys: &[impl ToString],
    size: usize,
    read: impl FnMut(Vec<String>) -> F,
) -> Result<Vec<T>>
where
    F: Future<Output = Result<Vec<T>>>,
{
    let mut keys: Vec<_> = keys.iter().map(ToString::to_string).filter(|key| !key.is_empty()).collect();
    keys.sort();
    keys.dedup();
    let reads: Vec<F> = keys.chunks(size).map(<[String]>::to_vec).map(read).collect();
    stream::iter(reads).buffered(BATCHES_AT_ONCE).try_concat().await
}

/// Returns the name and value of the filter for a tag, which EC2 and Auto Scaling spell alike.
fn tag_filter(tag: &TagMatch) -> (String, &str) {
    match &tag.value {
        Some(value) => (format!("tag:{}", tag.key), value),
        None => ("tag-key".to_owned(), &tag.key),
    }
}

fn non_empty(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

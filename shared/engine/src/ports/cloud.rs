use std::collections::BTreeMap;

use async_trait::async_trait;
use offramp_core::{
    InstanceId, SignedDuration,
    aws::{
        Activity, ClusterState, Group, HookResult, Instance, InstanceStatus, Launch, LaunchTemplate,
        LifecycleHook, Member, NodeGroup, Target, UpdateRequest, UpdateState, ZonalShift,
        ownership::TagMatch,
    },
    fleet::summary::SweepQueue,
    record::wake::WakeUp,
};

use super::{HookCall, HookState, Members, Resize, Result};

/// The AWS account. Calls that take ids or names accept any number, leave out those that do not exist, and
/// make no request for none. Resizes, terminations and reboots are sent once, with no SDK retry.
#[async_trait]
pub trait Cloud: Send + Sync {
    async fn cluster_state(&self) -> Result<ClusterState>;

    async fn instances(&self, ids: &[InstanceId]) -> Result<Vec<Instance>>;

    /// Lists the instances with this tag, in any state.
    async fn instances_tagged(&self, tag: &TagMatch) -> Result<Vec<Instance>>;

    /// Lists the instances with a scheduled event or a failing status check: this one, or all in the region.
    async fn instance_statuses(&self, only: Option<&InstanceId>) -> Result<Vec<InstanceStatus>>;

    async fn members(&self, ids: &[InstanceId]) -> Result<Vec<Member>>;

    async fn groups(&self, names: &[String], members: Members) -> Result<Vec<Group>>;

    /// Lists the groups with this tag, with their members.
    async fn groups_tagged(&self, tag: &TagMatch) -> Result<Vec<Group>>;

    /// Lists the group's lifecycle hooks, or none if the group is gone.
    async fn hooks(&self, group: &str) -> Result<Vec<LifecycleHook>>;

    /// Lists the latest page of the group's scaling activities, newest first.
    async fn activities(&self, group: &str) -> Result<Vec<Activity>>;

    /// Returns the templates that this group launches from.
    async fn launch_templates(&self, group: &Group) -> Result<Vec<LaunchTemplate>>;

    /// Whether an instance refresh is pending, under way, or being cancelled or rolled back.
    async fn is_refreshing(&self, group: &str) -> Result<bool>;

    /// Whether EKS is creating, updating or deleting this managed node group.
    async fn is_node_group_busy(&self, node_group: &str) -> Result<bool>;

    /// Describes a managed node group, with the cluster's version, its template and the recommended release.
    async fn node_group(&self, name: &str) -> Result<Option<NodeGroup>>;

    /// Calls `UpdateNodegroupVersion`, never with `force`, and returns the update's id. A busy group is `Busy`.
    async fn start_update(&self, request: &UpdateRequest) -> Result<String>;

    /// Describes an update of this managed node group. One that EKS does not know is `Refused`.
    async fn update_state(&self, node_group: &str, id: &str) -> Result<UpdateState>;

    /// Lists the zonal shifts of the cluster and of these groups. No request is made unless there is a group, or the
    /// last `cluster_state` showed zonal shift enabled.
    async fn zonal_shifts(&self, groups: &[String]) -> Result<Vec<ZonalShift>>;

    /// Returns the state of each CloudWatch alarm, of any type, by name.
    async fn alarm_states(&self, names: &[String]) -> Result<BTreeMap<String, String>>;

    /// Runs an instant query, and returns its series.
    async fn query_prometheus(&self, url: &str, query: &str) -> Result<Vec<String>>;

    /// Lists the ARNs of the instance target groups in the cluster's VPC, and its Classic Load Balancers.
    async fn target_groups(&self) -> Result<Vec<String>>;

    /// Lists the target group's targets, or none if it is gone.
    async fn targets(&self, target_group: &str) -> Result<Vec<Target>>;

    async fn heartbeat(&self, hook: &HookCall) -> Result<HookState>;

    async fn complete(&self, hook: &HookCall, result: HookResult) -> Result<HookState>;

    async fn resize(&self, group: &str, size: Resize) -> Result<()>;

    /// Calls `LaunchInstances` for one instance. A repeat with the same token launches no other.
    async fn launch(&self, group: &str, zone: &str, client_token: &str) -> Result<Launch>;

    /// Terminates the instance through Auto Scaling, which fires the terminate hooks.
    async fn terminate_member(&self, instance: &InstanceId, decrement: bool) -> Result<()>;

    /// Terminates up to 100 members of one group, which shrinks by as many. A refusal means that none was terminated.
    async fn terminate_members(&self, group: &str, instances: &[InstanceId]) -> Result<()>;

    /// Terminates the instance through EC2, and not through a group.
    async fn terminate_instance(&self, instance: &InstanceId) -> Result<()>;

    async fn reboot(&self, instance: &InstanceId) -> Result<()>;

    /// Creates or overwrites an SSM parameter that names an AMI.
    async fn put_image_parameter(&self, name: &str, image: &str) -> Result<()>;

    /// Sends a wake-up to the wake queue or the sweep queue, by its kind. The delay is whole seconds, at most 900.
    async fn wake(&self, wake_up: &WakeUp, delay: SignedDuration) -> Result<()>;

    /// Returns where commands can reach the sweep queue, if they can.
    fn sweep_queue(&self) -> Option<SweepQueue> {
        None
    }
}

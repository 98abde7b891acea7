//! What Offramp reads from AWS, reduced to the fields that it uses.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{InstanceId, Labels, kubernetes::Node};

const NODE_GROUP_TAG: &str = "eks:nodegroup-name";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Instance {
    pub id: InstanceId,
    pub state: InstanceState,
    /// The time of its latest start. EC2 resets it when a stopped instance starts again.
    pub launched_at: Timestamp,
    pub zone: String,
    pub private_dns_name: Option<String>,
    /// Its AMI.
    pub image: Option<String>,
    pub tags: Labels,
    /// An AWS service such as EKS Auto Mode operates it (`Operator.Managed`).
    pub operated_by_aws: bool,
    /// Its tags show in instance metadata, so EC2 refuses a tag key that has a slash.
    pub tags_in_metadata: bool,
}

impl Instance {
    pub const GROUP_TAG: &str = "aws:autoscaling:groupName";

    pub fn group(&self) -> Option<&str> {
        self.tags.get(Self::GROUP_TAG).map(String::as_str)
    }

    pub fn karpenter_pool(&self) -> Option<&str> {
        self.tags.get(crate::kubernetes::KARPENTER_POOL).map(String::as_str)
    }
}

impl InstanceId {
    /// Returns the names that this instance's Node usually has. Only `spec.providerID` proves a match.
    pub fn usual_node_names(&self, instance: Option<&Instance>) -> Vec<String> {
        let dns_name = instance
            .and_then(|instance| instance.private_dns_name.as_deref())
            .filter(|name| !name.is_empty());
        let short_name = dns_name.and_then(|name| name.split_once('.')).map(|(short, _)| short);
        let mut names: Vec<_> =
            [dns_name, Some(self.as_str()), short_name].into_iter().flatten().map(str::to_owned).collect();
        names.dedup();
        names
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum InstanceState {
    Pending,
    Running,
    Stopping,
    Stopped,
    ShuttingDown,
    Terminated,
}

impl InstanceState {
    pub fn is_up(self) -> bool {
        matches!(self, Self::Pending | Self::Running)
    }

    /// Whether the instance is unable to write to a volume. One that is still shutting down can write.
    pub fn is_down(self) -> bool {
        matches!(self, Self::Stopped | Self::Terminated)
    }
}

/// An Auto Scaling group.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Group {
    pub name: String,
    pub min: u32,
    pub max: u32,
    pub desired: u32,
    pub tags: Labels,
    /// Its status says that deletion is in progress.
    pub deleting: bool,
    pub capacity_rebalancing: bool,
    /// Its capacity is counted in weights, vCPUs or memory, and not in instances.
    pub weighted: bool,
    /// Its lifecycle policy keeps an instance whose terminate hook is abandoned.
    pub retains_on_abandon: bool,
    /// The names of its suspended processes, such as `Launch`.
    pub suspended: Vec<String>,
    /// The target groups and Classic Load Balancers in which the group itself registers its instances.
    pub target_groups: Vec<String>,
    /// What it launches from. A template's version is as configured, so it may be `$Latest` or `$Default`.
    pub launch: Option<LaunchSource>,
    /// `launch` is part of a mixed instances policy.
    pub has_mixed_policy: bool,
    /// Mixed-instance overrides that have a template of their own, by instance type.
    pub launch_overrides: Vec<(Option<String>, LaunchSource)>,
    /// Mixed-instance overrides that have an AMI of their own, by instance type.
    pub image_overrides: Vec<(Option<String>, String)>,
    pub zones: Vec<String>,
    /// It launches into its Capacity Reservations first, and not into its emptiest zone.
    pub fills_reservations_first: bool,
    /// The AWS service that operates it, and alone may change it.
    pub operator: Option<String>,
    pub zonal_shift_enabled: bool,
    pub has_warm_pool: bool,
    /// `LaunchInstances` supports it: it has a launch template, no warm pool, and no mix of Spot and On-Demand.
    pub can_launch_in_zone: bool,
    /// Its instances. Empty unless it was read with [`Members::With`].
    pub members: Vec<Member>,
}

impl Group {
    /// Returns the name of the EKS managed node group that this group backs.
    pub fn node_group(&self) -> Option<&str> {
        self.tags.get(NODE_GROUP_TAG).map(String::as_str)
    }

    /// Takes the managed node group's name from a member's Node if the tag is missing. AWS does not guarantee the tag.
    pub fn learn_node_group(&mut self, member: &Node) {
        if let Some(name) = member.labels.get(crate::kubernetes::NODE_GROUP_LABEL) {
            self.tags.entry(NODE_GROUP_TAG.to_owned()).or_insert_with(|| name.clone());
        }
    }

    /// Whether the group is being deleted or has a `MaxSize` of 0. A desired capacity of 0 alone does not count.
    pub fn is_torn_down(&self) -> bool {
        self.deleting || self.max == 0
    }

    /// Returns the members that count toward its desired capacity.
    pub fn counted_members(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.lifecycle.is_capacity())
    }

    pub(crate) fn has_in_service(&self, id: &InstanceId) -> bool {
        self.members.iter().any(|member| member.id == *id && member.lifecycle.in_service())
    }

    /// Whether it has instances in service, and none of them is one of these nodes.
    pub fn is_foreign_to(&self, nodes: &[Node]) -> bool {
        let serving: BTreeSet<_> =
            self.members.iter().filter(|m| m.lifecycle.in_service()).map(|m| &m.id).collect();
        !serving.is_empty()
            && !nodes.iter().filter_map(|node| node.instance.as_ref()).any(|id| serving.contains(id))
    }

    pub fn launch_sources(&self) -> impl Iterator<Item = &LaunchSource> {
        self.launch.iter().chain(self.launch_overrides.iter().map(|(_, source)| source))
    }

    pub fn suspends(&self, process: &str) -> bool {
        self.suspended.iter().any(|suspended| suspended == process)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LaunchSource {
    Template { id: String, name: String, version: String },
    Configuration(String),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LaunchTemplate {
    pub id: String,
    pub name: String,
    pub default_version: u64,
    pub latest_version: u64,
    /// By version, the AMI that a `resolve:ssm:` parameter names now, or why that cannot be read. Only for the
    /// versions that the group uses.
    pub parameter_images: BTreeMap<u64, Result<String, String>>,
    /// By version, the name of that parameter.
    pub parameters: BTreeMap<u64, String>,
}

impl LaunchTemplate {
    /// Returns the number of a version, resolving `$Latest` and `$Default`.
    pub fn number_of(&self, version: &str) -> Option<u64> {
        match version {
            "$Latest" => Some(self.latest_version),
            "$Default" | "" => Some(self.default_version),
            number => number.parse().ok(),
        }
    }

    pub fn is_named_by(&self, source: &LaunchSource) -> bool {
        let LaunchSource::Template { id, name, .. } = source else { return false };
        if id.is_empty() { self.name == *name } else { self.id == *id }
    }
}

/// A zonal shift or autoshift that is applied now.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ZonalShift {
    /// The Auto Scaling group that is shifted, or `None` if the whole cluster is.
    pub group: Option<String>,
    /// A zone's id, such as `euw1-az2`.
    pub away_from: String,
}

/// An instance as its Auto Scaling group sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    pub id: InstanceId,
    pub group: String,
    pub lifecycle: Lifecycle,
    pub protected_from_scale_in: bool,
    pub instance_type: String,
    pub zone: String,
    /// What it was launched from. Absent once the group has another launch configuration.
    pub launch: Option<LaunchSource>,
}

/// An Auto Scaling lifecycle state, such as `Terminating:Wait`. Kept as text because AWS adds new ones.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lifecycle(pub String);

impl Lifecycle {
    pub fn in_service(&self) -> bool {
        self.0 == "InService"
    }

    pub fn is_pending(&self) -> bool {
        self.0.starts_with("Pending")
    }

    pub fn is_terminating(&self) -> bool {
        self.0.contains("Terminat")
    }

    /// Whether the instance is leaving its load balancers, after which its terminate hooks begin.
    pub fn is_before_hooks(&self) -> bool {
        self.0.ends_with("Terminating")
    }

    /// Whether the instance is in a warm pool, or on its way into or out of one.
    pub fn is_pooled(&self) -> bool {
        self.0.starts_with("Warmed")
    }

    /// Whether the instance counts toward the desired capacity.
    pub fn is_capacity(&self) -> bool {
        self.in_service() || self.is_pending() || self.0.starts_with("ReplacingRootVolume")
    }

    /// Whether the instance is in service or waits in a launch hook, so that no terminate hook holds it.
    pub fn is_staying(&self) -> bool {
        self.in_service() || self.waits_for() == [Transition::Launch]
    }

    /// Returns the kinds of hook that may be holding the instance. The state does not say which hook does.
    pub fn waits_for(&self) -> &'static [Transition] {
        match self.0.as_str() {
            "Pending:Wait" => &[Transition::Launch],
            "Terminating:Wait" | "Warmed:Terminating:Wait" => &[Transition::Terminate],
            "Warmed:Pending:Wait" | "ReplacingRootVolume:Wait" => {
                &[Transition::Terminate, Transition::Launch]
            }
            _ => &[],
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Transition {
    Launch,
    Terminate,
}

impl Transition {
    /// Auto Scaling's names for the two transitions.
    pub const LAUNCHING: &str = "autoscaling:EC2_INSTANCE_LAUNCHING";
    pub const TERMINATING: &str = "autoscaling:EC2_INSTANCE_TERMINATING";
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LifecycleHook {
    pub name: String,
    pub transition: Transition,
    pub heartbeat_timeout: SignedDuration,
    pub global_timeout: SignedDuration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum HookResult {
    Continue,
    Abandon,
}

/// One of a group's recent scaling activities.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Activity {
    pub started_at: Timestamp,
    /// Auto Scaling's description, such as `Terminating EC2 instance: i-…`.
    pub description: String,
    /// The status message, if it failed or was cancelled.
    pub failure: Option<String>,
}

/// An instance's EC2 status checks and scheduled events.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct InstanceStatus {
    pub id: InstanceId,
    /// Its scheduled events, without those that are completed or cancelled.
    pub events: Vec<ScheduledEvent>,
    /// A system or instance status check is failing.
    pub impaired: bool,
    pub impaired_since: Option<Timestamp>,
    /// Those of [`Self::REPORTED_CHECKS`] that are failing.
    pub reported_checks: Vec<&'static str>,
}

impl InstanceStatus {
    /// The checks that are reported but start no repair. An impaired volume would only move to the next node.
    pub const REPORTED_CHECKS: [&str; 2] = ["attached-ebs-status", "performance-status"];
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ScheduledEvent {
    pub id: String,
    /// EC2's code, such as `instance-retirement`.
    pub code: String,
    pub not_before: Option<Timestamp>,
}

/// The prefix that marks a Classic Load Balancer's name in a list of target group ARNs.
pub const CLASSIC_PREFIX: &str = "classic/";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub instance: InstanceId,
    pub state: TargetState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TargetState {
    Healthy,
    /// Registered but initial, unhealthy or unchecked. A balancer with no healthy target still sends to it.
    Unhealthy,
    Draining,
    Unused,
}

/// The cluster's state according to EKS.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ClusterState {
    Active,
    Deleting,
    Gone,
}

/// Whether to read a group's members too, which is most of the answer for a large group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Members {
    With,
    Without,
}

/// Names a lifecycle action: by its token if there is one, else by its instance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HookCall {
    pub instance: InstanceId,
    pub group: String,
    pub name: String,
    pub token: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HookState {
    /// The lifecycle action was pending, and Auto Scaling accepted the call.
    Waiting,
    /// No such action is pending: a `ValidationError`.
    Over,
}

/// What `LaunchInstances` answered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Launch {
    Started(InstanceId),
    /// The call succeeded and launched nothing, as when the zone has no capacity.
    Failed(String),
}

/// A change to a group's size. Only the fields that are set are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resize {
    pub desired: Option<u32>,
    pub max: Option<u32>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_foreign_only_if_it_has_instances_and_none_is_a_node() {
        let member = Member {
            id: InstanceId::numbered(1),
            group: String::new(),
            lifecycle: Lifecycle("InService".into()),
            protected_from_scale_in: false,
            instance_type: String::new(),
            zone: String::new(),
            launch: None,
        };
        let group = Group { members: vec![member], ..Group::default() };
        let node = |number| [Node { instance: Some(InstanceId::numbered(number)), ..Node::default() }];
        assert!(group.is_foreign_to(&node(2)));
        assert!(!group.is_foreign_to(&node(1)) && !Group::default().is_foreign_to(&node(2)));
    }
}

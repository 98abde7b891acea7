//! An Auto Scaling group's settings.

use std::collections::BTreeMap;

use offramp_core::{
    SignedDuration, Timestamp,
    aws::{
        Activity, Group, HookResult, Launch, LaunchSource, LifecycleHook, Transition,
        ownership::{MANAGED_TAG, TERMINATE_HOOK},
    },
    minutes,
};

use super::ZONES;

pub const EKS_TERMINATE_HOOK: &str = "Terminate-LC-Hook";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hook {
    pub name: String,
    pub transition: Transition,
    pub heartbeat_timeout: SignedDuration,
    pub default_result: HookResult,
    /// For another party's hook: its owner sends CONTINUE after this long.
    pub answered_after: Option<SignedDuration>,
}

impl Hook {
    pub fn new(name: &str, transition: Transition) -> Self {
        Self {
            name: name.to_owned(),
            transition,
            heartbeat_timeout: minutes(5),
            default_result: HookResult::Continue,
            answered_after: None,
        }
    }

    pub fn global_timeout(&self) -> SignedDuration {
        (self.heartbeat_timeout * 100).min(SignedDuration::from_hours(48))
    }

    pub fn described(&self) -> LifecycleHook {
        LifecycleHook {
            name: self.name.clone(),
            transition: self.transition,
            heartbeat_timeout: self.heartbeat_timeout,
            global_timeout: self.global_timeout(),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct ScalingGroup {
    /// The group without its members, which the machines hold.
    pub group: Group,
    pub zones: Vec<String>,
    pub hooks: Vec<Hook>,
    /// Launches fail with this message.
    pub launch_failure: Option<String>,
    /// These zones have no capacity.
    pub full_zones: Vec<String>,
    /// `LaunchInstances` leaves its desired capacity as it is, which AWS does not rule out.
    pub launch_is_uncounted: bool,
    /// What `LaunchInstances` has answered, by client token.
    pub launch_answers: BTreeMap<String, Launch>,
    /// New instances boot but never join the cluster.
    pub broken_image: bool,
    /// Scale-in stops instances and keeps them in a warm pool, from which launches draw first.
    pub reuses_instances: bool,
    /// An instance refresh replaces the outdated members, one at a time, and then clears this.
    pub refreshing: bool,
    /// The managed node group that EKS knows it as, whatever its tags say.
    pub node_group: Option<String>,
    pub node_group_settings: NodeGroupSettings,
    /// EKS is updating the managed node group.
    pub updating: bool,
    /// EKS's own repair is on for the managed node group.
    pub eks_repairs: bool,
    /// Its scaling activities, oldest first.
    pub activities: Vec<Activity>,
    /// How many instances it has launched.
    pub launches: usize,
    pub(super) acts_at: Option<Timestamp>,
}

impl ScalingGroup {
    /// Returns a group that nobody has tagged, with no hook, and room to double.
    pub fn plain(name: &str, size: u32) -> Self {
        let id = name.bytes().fold(7_u64, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into()));
        let template = LaunchSource::Template {
            id: format!("lt-{id:017x}"),
            name: name.into(),
            version: "$Latest".into(),
        };
        let group = Group {
            name: name.into(),
            max: size.max(1) * 2,
            desired: size,
            launch: Some(template),
            ..Group::default()
        };
        Self { group, zones: ZONES.map(Into::into).into(), ..Self::default() }
    }

    /// Returns a group that is attached to this cluster's Offramp: tagged, and with its terminate hook.
    pub fn attached(name: &str, cluster: &str, size: u32) -> Self {
        Self::plain(name, size)
            .tagged(MANAGED_TAG, cluster)
            .tagged(&format!("kubernetes.io/cluster/{cluster}"), "owned")
            .with_hook(Hook::new(TERMINATE_HOOK, Transition::Terminate))
    }

    /// Returns an EKS managed node group that is tagged for Offramp, and has only EKS's own hook.
    pub fn managed_by_eks(name: &str, cluster: &str, size: u32) -> Self {
        let hook = Hook {
            heartbeat_timeout: minutes(30),
            answered_after: Some(minutes(15)),
            ..Hook::new(EKS_TERMINATE_HOOK, Transition::Terminate)
        };
        let group =
            Self { hooks: vec![hook], node_group: Some(name.into()), ..Self::attached(name, cluster, size) };
        group.tagged("eks:cluster-name", cluster).tagged("eks:nodegroup-name", name)
    }

    pub fn supports_launch_instances(&self) -> bool {
        !self.reuses_instances && matches!(self.group.launch, Some(LaunchSource::Template { .. }))
    }

    /// Adds a tag, which the group's instances get too.
    #[must_use]
    pub fn tagged(mut self, key: &str, value: &str) -> Self {
        self.group.tags.insert(key.into(), value.into());
        self
    }

    /// Adds a hook, replacing any of the same name.
    #[must_use]
    pub fn with_hook(mut self, hook: Hook) -> Self {
        self.hooks.retain(|other| other.name != hook.name);
        self.hooks.push(hook);
        self
    }

    #[must_use]
    pub fn limited(mut self, min: u32, max: u32) -> Self {
        (self.group.min, self.group.max) = (min, max);
        self
    }
}

/// The contents of a launch template version.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LaunchData {
    pub image: Option<String>,
    pub user_data: Option<String>,
}

/// What `DescribeNodegroup` says of a group's nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeGroupSettings {
    pub ami_type: String,
    pub version: String,
    pub release: String,
    /// The id and the version of its owner's launch template.
    pub template: Option<(String, u64)>,
}

impl Default for NodeGroupSettings {
    fn default() -> Self {
        let (ami_type, release) = ("AL2023_x86_64_STANDARD".into(), "1.33.5-20260110".into());
        Self { ami_type, version: "1.33".into(), release, template: None }
    }
}

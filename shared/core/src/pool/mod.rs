//! A pool of nodes: its members, which of them are outdated, and how one is added and removed. The kinds of pool
//! differ only here.

mod budgets;
mod launch;
mod revert;
pub mod zones;

use std::{borrow::Cow, collections::BTreeMap, fmt};

use jiff::Timestamp;
pub use revert::{LaunchSettings, Revert};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    InstanceId,
    aws::{Group, Instance, LaunchTemplate, Member},
    kubernetes::node_changes::NodeChange,
};

#[derive(Debug, Clone, Copy)]
pub enum Pool<'a> {
    AutoScalingGroup(&'a Group),
    /// An EKS managed node group's name, and the Auto Scaling group behind it.
    ManagedNodeGroup(&'a str, &'a Group),
    /// A Karpenter NodePool's name.
    NodePool(&'a str),
}

/// A pool's name and kind, since a group and a NodePool can share a name. A managed node group goes by its group.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PoolId<'a> {
    pub name: Cow<'a, str>,
    pub kind: PoolKind,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum PoolKind {
    #[default]
    AutoScalingGroup,
    NodePool,
}

/// An instance that counts toward its pool's size.
#[derive(Debug, Clone)]
pub struct PoolMember<'a> {
    pub id: &'a InstanceId,
    pub launched_at: Option<Timestamp>,
    /// How it differs from what the pool would launch in its place.
    pub drift: Option<String>,
}

/// How a pool gets the node that takes over from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// Offramp raises the desired capacity by one, which launches one instance.
    BySurge,
    /// The pool launches a node for the pods that a drain leaves pending.
    ForPendingPods,
    /// The pool launches a node once the old instance has gone.
    AfterDeparture,
}

/// How a drained instance is terminated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    /// Through Auto Scaling.
    Member { decrement: bool },
    /// Its Node is deleted, and Karpenter then terminates it.
    DeleteNode,
    /// Through EC2.
    Instance,
}

impl<'a> Pool<'a> {
    pub fn of(instance: Option<&'a Instance>, group: Option<&'a Group>) -> Option<Self> {
        group.map(Self::of_group).or_else(|| instance?.karpenter_pool().map(Self::NodePool))
    }

    pub fn of_group(group: &'a Group) -> Self {
        group.node_group().map_or(Self::AutoScalingGroup(group), |name| Self::ManagedNodeGroup(name, group))
    }

    pub fn id(self) -> PoolId<'a> {
        match self {
            Self::AutoScalingGroup(group) | Self::ManagedNodeGroup(_, group) => PoolId::of_group(&group.name),
            Self::NodePool(name) => PoolId { name: name.into(), kind: PoolKind::NodePool },
        }
    }

    /// Returns the names by which people may know an instance's pool, as far as it has been read.
    pub fn names_of(instance: Option<&'a Instance>, group: Option<&'a Group>) -> Vec<&'a str> {
        let names = match Self::of(instance, group) {
            Some(Self::AutoScalingGroup(group)) => vec![group.name.as_str()],
            Some(Self::ManagedNodeGroup(name, group)) => vec![group.name.as_str(), name],
            Some(Self::NodePool(name)) => vec![name],
            None => Vec::new(),
        };
        names.into_iter().chain(instance.and_then(Instance::group)).collect()
    }

    fn group(self) -> Option<&'a Group> {
        if let Self::AutoScalingGroup(group) | Self::ManagedNodeGroup(_, group) = self {
            Some(group)
        } else {
            None
        }
    }

    /// Returns the name of the NodePool resource that has its limits and budgets.
    pub fn node_pool(self) -> Option<&'a str> {
        if let Self::NodePool(name) = self { Some(name) } else { None }
    }

    /// Returns its members, oldest first, without Standby and warm-pool instances.
    pub fn members(
        self,
        templates: &[LaunchTemplate],
        instances: impl IntoIterator<Item = &'a Instance>,
    ) -> Vec<PoolMember<'a>> {
        let instances: BTreeMap<_, _> = instances.into_iter().map(|it| (&it.id, it)).collect();
        let describe = |id: &'a InstanceId, member: Option<&Member>| {
            let instance = instances.get(id).copied();
            let drift = self.drift(member, instance, templates);
            PoolMember { id, launched_at: instance.map(|it| it.launched_at), drift }
        };
        let tagged =
            instances.values().filter(|it| it.karpenter_pool() == self.node_pool() && it.state.is_up());
        let mut members: Vec<_> = match self.group() {
            Some(group) => group.counted_members().map(|it| describe(&it.id, Some(it))).collect(),
            None => tagged.map(|it| describe(&it.id, None)).collect(),
        };
        members.sort_by_key(|member| (member.launched_at, member.id));
        members
    }

    /// Returns how a member differs from what would be launched in its place.
    pub fn drift(
        self,
        member: Option<&Member>,
        instance: Option<&Instance>,
        templates: &[LaunchTemplate],
    ) -> Option<String> {
        launch::drift(self.group()?, member?, instance, templates)
    }

    /// Returns what it launches from now, with `$Latest` and `$Default` resolved.
    pub fn target(self, templates: &[LaunchTemplate]) -> String {
        self.group().map(|group| launch::target(group, templates)).unwrap_or_default()
    }

    /// Whether it launches this earlier target. A parameter that cannot be read is no change.
    pub fn still_launches(self, earlier: &str, templates: &[LaunchTemplate]) -> bool {
        let target = self.target(templates);
        earlier == target
            || (self.unknown_image(templates).is_some() && earlier.starts_with(&format!("{target} (")))
    }

    /// Returns why it cannot be told whether its members have the AMI that it would launch now.
    pub fn unknown_image(self, templates: &[LaunchTemplate]) -> Option<String> {
        launch::unknown_image(self.group()?, templates)
    }

    /// Whether something else replaces its outdated members, so that Offramp does not look for them.
    pub fn updates_itself(self) -> bool {
        !matches!(self, Self::AutoScalingGroup(_))
    }

    /// Returns why it cannot be rolled now.
    pub fn why_no_roll(self, is_refreshing: bool) -> Option<String> {
        let name = self.id().name;
        Some(match self {
            Self::NodePool(_) => format!("{name} is a NodePool, whose outdated nodes Karpenter replaces"),
            Self::ManagedNodeGroup(node_group, _) => format!(
                "{name} belongs to the EKS managed node group {node_group}, whose new AMIs and templates come \
                 through EKS: run `aws eks update-nodegroup-version`"
            ),
            Self::AutoScalingGroup(group) => match &group.operator {
                Some(operator) => format!("{name} is operated by {operator}, which alone may change it"),
                _ if is_refreshing => {
                    format!("an instance refresh is under way in {name}: wait for it, or cancel it")
                }
                _ if group.is_torn_down() => format!("{name} is being deleted or has a maximum size of 0"),
                _ if group.suspends("Launch") => {
                    format!("{name} cannot launch replacements: resume its Launch process")
                }
                _ => return None,
            },
        })
    }

    pub fn arrival(self) -> Arrival {
        match self {
            Self::NodePool(_) => Arrival::ForPendingPods,
            Self::AutoScalingGroup(group) | Self::ManagedNodeGroup(_, group) if group.weighted => {
                Arrival::AfterDeparture
            }
            Self::ManagedNodeGroup(_, group) if group.desired >= group.max => Arrival::AfterDeparture,
            Self::AutoScalingGroup(_) | Self::ManagedNodeGroup(..) => Arrival::BySurge,
        }
    }

    /// Whether a surge needs room below a maximum that is not Offramp's to raise.
    pub fn surge_depends_on_room(self) -> bool {
        matches!(self, Self::ManagedNodeGroup(_, group) if !group.weighted)
    }

    /// Returns how a drained member is terminated. `shrinks` says that no node is to take its place.
    pub fn departure(self, shrinks: bool) -> Departure {
        self.group().map_or(Departure::DeleteNode, |_| Departure::Member { decrement: shrinks })
    }

    /// Returns the mark that keeps the pool itself from removing a drained node that may be needed again.
    pub fn mark_to_stay(self) -> Option<NodeChange> {
        self.node_pool().map(|_| NodeChange::NoDisruption)
    }

    /// Whether EKS drains its departing members again, in a terminate hook of its own.
    pub fn is_drained_by_eks(self) -> bool {
        matches!(self, Self::ManagedNodeGroup(..))
    }

    /// Whether it answers a rebalance recommendation with a launch of its own.
    pub fn rebalances_itself(self) -> bool {
        match self {
            Self::AutoScalingGroup(group) => group.capacity_rebalancing,
            Self::ManagedNodeGroup(..) => true,
            Self::NodePool(_) => false,
        }
    }
}

impl<'a> PoolId<'a> {
    pub fn of_group(name: &'a str) -> Self {
        Self { name: name.into(), kind: PoolKind::AutoScalingGroup }
    }

    pub fn into_owned(self) -> PoolId<'static> {
        PoolId { name: self.name.into_owned().into(), kind: self.kind }
    }
}

impl PoolKind {
    /// Whether it is the kind that stored forms leave out.
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for PoolId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.kind == PoolKind::NodePool { "NodePool" } else { "group" }, self.name)
    }
}

//! A pool of nodes: its members, which of them are outdated, and how one is added and removed. The kinds of pool
//! differ only here.

mod budgets;
mod claims;
mod launch;
mod launcher;
mod moves;
mod new_nodes;
mod outdated_node_group;
mod revert;
pub mod zones;

use std::{borrow::Cow, collections::BTreeMap, fmt};

pub use claims::REPLACES_LABEL;
use jiff::Timestamp;
pub use launcher::{ClaimedPool, Launcher};
pub use moves::why_no_move;
pub use new_nodes::{DeclaredNode, NewNodes, POOL_LABELS};
pub use outdated_node_group::OutdatedNodeGroup;
pub use revert::{LaunchSettings, Revert};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::{
    InstanceId,
    aws::{Group, Instance, Member},
    kubernetes::{KARPENTER_POOL, Node, node_changes::NodeChange},
};

const NODE_POOL_PREFIX: &str = "nodepool/";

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

/// An Auto Scaling group or a NodePool, as resources name one. One of the two fields is set.
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolRef {
    /// An Auto Scaling group, or an EKS managed node group.
    #[schemars(length(min = 1, max = 255))]
    pub group: Option<String>,
    /// A Karpenter NodePool.
    #[schemars(length(min = 1, max = 253))]
    pub node_pool: Option<String>,
}

/// An instance that counts toward its pool's size.
#[derive(Debug, Clone)]
pub struct PoolMember<'a> {
    pub id: &'a InstanceId,
    pub zone: String,
    pub launched_at: Option<Timestamp>,
    /// How it differs from what the pool would launch in its place.
    pub drift: Option<String>,
}

/// How a pool gets the node that takes over from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// Offramp raises the desired capacity by one, which launches one instance.
    BySurge,
    /// Offramp creates a NodeClaim if it may. The pool also launches a node for any pod that a drain leaves pending.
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
            Self::NodePool(name) => PoolId::of_node_pool(name),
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

    pub fn group(self) -> Option<&'a Group> {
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
    pub fn members(self, instances: impl IntoIterator<Item = &'a Instance>) -> Vec<PoolMember<'a>> {
        self.members_with(instances, |_, _, _| None)
    }

    fn members_with(
        self,
        instances: impl IntoIterator<Item = &'a Instance>,
        drift: impl Fn(&InstanceId, Option<&Member>, Option<&Instance>) -> Option<String>,
    ) -> Vec<PoolMember<'a>> {
        let instances: BTreeMap<_, _> = instances.into_iter().map(|it| (&it.id, it)).collect();
        let describe = |id: &'a InstanceId, member: Option<&Member>| {
            let instance = instances.get(id).copied();
            let drift = drift(id, member, instance);
            let zone =
                member.map(|it| it.zone.clone()).or(instance.map(|it| it.zone.clone())).unwrap_or_default();
            PoolMember { id, zone, launched_at: instance.map(|it| it.launched_at), drift }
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

    pub fn of_node_pool(name: &'a str) -> Self {
        Self { name: name.into(), kind: PoolKind::NodePool }
    }

    /// Reads a pool's name as commands take it: `nodepool/NAME`, or a group's name.
    pub fn of_argument(text: &'a str) -> Self {
        text.strip_prefix(NODE_POOL_PREFIX).map_or(Self::of_group(text), Self::of_node_pool)
    }

    /// Returns the name as commands take it.
    pub fn argument(&self) -> String {
        format!("{}{}", if self.kind == PoolKind::NodePool { NODE_POOL_PREFIX } else { "" }, self.name)
    }

    /// Returns the name if it is a group's.
    pub fn group(&self) -> Option<&str> {
        (self.kind == PoolKind::AutoScalingGroup).then_some(&self.name)
    }

    /// Returns the name if it is a NodePool's.
    pub fn node_pool(&self) -> Option<&str> {
        (self.kind == PoolKind::NodePool).then_some(&self.name)
    }

    /// Whether it is the NodePool that this node's label names.
    pub fn is_node_pool_of(&self, node: &Node) -> bool {
        self.node_pool().is_some_and(|name| node.labels.get(KARPENTER_POOL).is_some_and(|it| it == name))
    }

    /// Returns why Offramp leaves it alone, if one of these nodes shows it to be Auto Mode's.
    pub fn why_out_of_scope(&self, nodes: &[Node]) -> Option<String> {
        let is_auto = |node: &Node| node.instance.is_some() && node.is_out_of_scope();
        nodes.iter().any(|node| self.is_node_pool_of(node) && is_auto(node)).then(|| self.auto_mode_refusal())
    }

    pub fn auto_mode_refusal(&self) -> String {
        format!("{self} belongs to EKS Auto Mode, which hides its instances and replaces them itself")
    }

    pub fn into_owned(self) -> PoolId<'static> {
        PoolId { name: self.name.into_owned().into(), kind: self.kind }
    }
}

impl PoolRef {
    pub fn id(&self) -> PoolId<'_> {
        let group = PoolId::of_group(self.group.as_deref().unwrap_or_default());
        self.node_pool.as_deref().map_or(group, PoolId::of_node_pool)
    }
}

impl From<PoolId<'_>> for PoolRef {
    fn from(id: PoolId<'_>) -> Self {
        Self { group: id.group().map(str::to_owned), node_pool: id.node_pool().map(str::to_owned) }
    }
}

impl PoolKind {
    /// Returns the mark that keeps its autoscaler from removing a node.
    pub fn protection(self) -> NodeChange {
        match self {
            Self::AutoScalingGroup => NodeChange::NoScaleDown,
            Self::NodePool => NodeChange::NoDisruption,
        }
    }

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

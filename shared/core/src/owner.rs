//! Who launches and replaces a node, which decides how Offramp may retire it.

use crate::account::{Group, Instance};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeOwner<'a> {
    AutoScalingGroup(&'a Group),
    /// An EKS managed node group, and the Auto Scaling group behind it.
    ManagedNodeGroup(&'a str, &'a Group),
    /// A Karpenter NodePool.
    Karpenter(&'a str),
    None,
}

impl<'a> NodeOwner<'a> {
    pub fn of(instance: Option<&'a Instance>, group: Option<&'a Group>) -> Self {
        match (group, instance.and_then(Instance::karpenter_pool)) {
            (Some(group), _) => group
                .node_group()
                .map_or(Self::AutoScalingGroup(group), |name| Self::ManagedNodeGroup(name, group)),
            (None, Some(pool)) => Self::Karpenter(pool),
            (None, None) => Self::None,
        }
    }

    /// The name of its Auto Scaling group or NodePool.
    pub fn name(self) -> Option<&'a str> {
        match self {
            Self::AutoScalingGroup(group) | Self::ManagedNodeGroup(_, group) => Some(&group.name),
            Self::Karpenter(pool) => Some(pool),
            Self::None => None,
        }
    }

    pub fn node_pool(self) -> Option<&'a str> {
        if let Self::Karpenter(pool) = self { Some(pool) } else { None }
    }

    /// Whether one more of desired capacity is one more instance, and `MaxSize` has room or is ours to raise.
    pub fn can_surge(self) -> bool {
        match self {
            Self::AutoScalingGroup(group) => !group.weighted,
            Self::ManagedNodeGroup(_, group) => !group.weighted && group.desired < group.max,
            Self::Karpenter(_) | Self::None => false,
        }
    }

    /// Whether it answers a rebalance recommendation with a launch of its own.
    pub fn rebalances_itself(self) -> bool {
        match self {
            Self::AutoScalingGroup(group) => group.capacity_rebalancing,
            Self::ManagedNodeGroup(..) => true,
            Self::Karpenter(_) | Self::None => false,
        }
    }
}

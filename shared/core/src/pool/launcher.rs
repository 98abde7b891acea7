//! A pool together with what it launches now, which tells its outdated members.

use std::collections::BTreeMap;

use super::{Pool, PoolMember, launch};
use crate::{
    InstanceId,
    aws::{Group, Instance, LaunchTemplate, Member},
    kubernetes::{NodeClaim, NodeClass, NodePool, POOL_HASH},
};

#[derive(Debug, Clone, Copy)]
pub enum Launcher<'a> {
    Group(&'a Group, &'a [LaunchTemplate]),
    NodePool(&'a ClaimedPool),
}

/// A NodePool with its node class and its NodeClaims.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClaimedPool {
    pub pool: NodePool,
    pub class: NodeClass,
    claims: BTreeMap<InstanceId, NodeClaim>,
    /// One of its NodeClaims has no Node yet. Karpenter deletes such a claim in time, but not one that has registered.
    pub is_launching: bool,
}

impl ClaimedPool {
    /// Joins the pool with those of the claims that are its own.
    pub fn new(pool: NodePool, class: NodeClass, claims: &[NodeClaim]) -> Self {
        let own = Vec::from_iter(claims.iter().filter(|claim| claim.pool.as_ref() == Some(&pool.name)));
        Self {
            is_launching: own.iter().any(|claim| claim.node.is_none() && !claim.deleting),
            claims: own
                .into_iter()
                .filter_map(|claim| Some((claim.instance.clone()?, claim.clone())))
                .collect(),
            pool,
            class,
        }
    }

    /// Karpenter judges drift up to five minutes late, so the node class decides about the AMI, and the hashes about
    /// the pool's template.
    fn drift(&self, id: &InstanceId) -> Option<String> {
        let (claim, images) = (self.claims.get(id)?, &self.class.images);
        match (claim.image.as_ref().filter(|_| !images.is_empty()), claim.drift.as_deref()) {
            (Some(image), _) if !images.contains(image) => {
                Some(format!("has the AMI {image}, which its node class no longer selects"))
            }
            _ if self.pool.has_changed_since(claim) => Some("has drifted (NodePoolDrifted)".into()),
            (Some(_), Some("AMIDrift")) | (_, None) => None,
            (_, Some(reason)) => Some(format!("has drifted ({reason})")),
        }
    }

    fn target(&self) -> String {
        let hashes =
            Vec::from_iter(self.pool.hashes.get(POOL_HASH).into_iter().chain(&self.class.hash).cloned());
        let images =
            if self.class.images.is_empty() { "no known AMI".into() } else { self.class.images.join(", ") };
        format!("NodePool {} with {images} (hash {})", self.pool.name, hashes.join("/"))
    }
}

impl<'a> Launcher<'a> {
    pub fn pool(self) -> Pool<'a> {
        match self {
            Self::Group(group, _) => Pool::of_group(group),
            Self::NodePool(claimed) => Pool::NodePool(&claimed.pool.name),
        }
    }

    /// Returns the pool's members as [`Pool::members`] does, each with its drift.
    pub fn members(self, instances: impl IntoIterator<Item = &'a Instance>) -> Vec<PoolMember<'a>> {
        self.pool().members_with(instances, |id, member, instance| self.drift(id, member, instance))
    }

    /// Returns how a member differs from what would be launched in its place.
    pub fn drift(
        self,
        id: &InstanceId,
        member: Option<&Member>,
        instance: Option<&Instance>,
    ) -> Option<String> {
        match self {
            Self::Group(group, templates) => launch::drift(group, member?, instance, templates),
            Self::NodePool(claimed) => claimed.drift(id),
        }
    }

    /// Returns what it launches from now, with `$Latest` and `$Default` resolved.
    pub fn target(self) -> String {
        match self {
            Self::Group(group, templates) => launch::target(group, templates),
            Self::NodePool(claimed) => claimed.target(),
        }
    }

    /// Whether it launches this earlier target. A parameter that cannot be read is no change.
    pub fn still_launches(self, earlier: &str) -> bool {
        let target = self.target();
        earlier == target || (self.unknown_image().is_some() && earlier.starts_with(&format!("{target} (")))
    }

    /// Returns why it cannot be told whether its members have the AMI that it would launch now.
    pub fn unknown_image(self) -> Option<String> {
        if let Self::Group(group, templates) = self { launch::unknown_image(group, templates) } else { None }
    }

    /// Whether something else replaces its outdated members, so that Offramp does not look for them.
    pub fn updates_itself(self) -> bool {
        match self {
            Self::Group(group, _) => group.node_group().is_some(),
            Self::NodePool(claimed) => !claimed.pool.holds_drift(),
        }
    }

    /// Returns why its members cannot be replaced by its own launches now.
    pub fn why_no_roll(self, is_refreshing: bool) -> Option<String> {
        match (self, self.pool()) {
            (Self::NodePool(claimed), pool) if claimed.pool.is_of_auto_mode() => {
                Some(pool.id().auto_mode_refusal())
            }
            (Self::NodePool(claimed), _) => claimed.pool.why_drift_is_not_held(),
            (_, Pool::ManagedNodeGroup(node_group, group)) => Some(format!(
                "{} belongs to the EKS managed node group {node_group}, whose new AMIs and templates come through \
                 EKS. Fix: move its nodes to a second group with `offramp roll {node_group} --to NEW`, or set the \
                 stack's NodeGroupUpdates to true, so that a Roll can start EKS's own update",
                group.name
            )),
            (Self::Group(group, _), _) => group.why_no_launch(is_refreshing),
        }
    }
}

//! Joins instances, groups and nodes into the machines that are ours.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use crate::{
    InstanceId,
    aws::{
        Group, Instance, InstanceState, Member,
        ownership::{Ownership, Scope},
    },
    kubernetes::{Node, live_nodes},
    policy::{Policy, RuleChanges, Rules},
    pool::{Launcher, Pool, PoolId},
};

/// The instances and groups that may be ours, and all nodes.
#[derive(Debug, Default)]
pub struct Inventory {
    pub instances: BTreeMap<InstanceId, Instance>,
    pub groups: BTreeMap<String, Group>,
    pub nodes: Vec<Node>,
}

/// An instance that is proven ours.
#[derive(Debug, Clone)]
pub struct Machine<'a> {
    pub instance: &'a Instance,
    pub group: Option<&'a Group>,
    pub member: Option<&'a Member>,
    pub node: Option<&'a Node>,
    pub rules: Arc<Rules>,
}

pub type Machines<'a> = BTreeMap<&'a InstanceId, Machine<'a>>;

impl Inventory {
    pub fn set_nodes(&mut self, nodes: Vec<Node>) {
        let live = live_nodes(&nodes);
        for group in self.groups.values_mut() {
            let members: Vec<_> = group.members.iter().filter_map(|member| live.get(&member.id)).collect();
            members.into_iter().for_each(|node| group.learn_node_group(node));
        }
        self.nodes = nodes;
    }

    /// Returns the group with this name, or the one behind the managed node group with it.
    pub fn group_named(&self, name: &str) -> Option<&Group> {
        self.groups.get(name).or_else(|| self.groups.values().find(|it| it.node_group() == Some(name)))
    }

    /// Returns the pool, unless it is a group that is not listed.
    pub fn pool<'a>(&'a self, id: &'a PoolId<'_>) -> Option<Pool<'a>> {
        id.node_pool().map(Pool::NodePool).or_else(|| self.groups.get(&*id.name).map(Pool::of_group))
    }

    pub fn machines(&self, scope: &Scope, policy: &Policy) -> Machines<'_> {
        let nodes = live_nodes(&self.nodes);
        let members: HashMap<_, _> = self
            .groups
            .values()
            .flat_map(|group| group.members.iter().map(move |m| (&m.id, (group, m))))
            .collect();
        let unproven = self.nodes.iter().filter(|node| node.instance.is_none() && node.is_ready());
        let unproven: HashSet<_> = unproven.map(|node| &node.name).collect();
        // Merging overrides is slow, and thousands of instances share a few sets of them.
        let mut rules_by_overrides: HashMap<RuleChanges, Arc<Rules>> = HashMap::new();
        let mut machines = Machines::new();
        for (id, instance) in &self.instances {
            let (group, member) = members.get(id).copied().unzip();
            let group = group.or(instance.group().and_then(|name| self.groups.get(name)));
            let node = nodes.get(id).copied();
            let is_ours = match scope.judge(Some(instance), group) {
                Ownership::Ours => true,
                Ownership::OursIfItHasOurNode => node.is_some(),
                Ownership::Foreign => false,
            };
            // With a Node that cannot be proven its own, it would be taken for one that never joined.
            let is_unproven = node.is_none()
                && instance.private_dns_name.as_ref().is_some_and(|name| unproven.contains(name));
            if is_ours && !is_unproven && !node.is_some_and(Node::is_out_of_scope) {
                let rules = rules_by_overrides.entry(policy.changes_of(Some(instance), group));
                let rules = rules.or_insert_with(|| Arc::new(policy.rules_of(Some(instance), group))).clone();
                machines.insert(id, Machine { instance, group, member, node, rules });
            }
        }
        machines
    }
}

impl<'a> Machine<'a> {
    /// Whether it is running, and neither launching, leaving, in Standby nor in a warm pool.
    pub fn in_service(&self) -> bool {
        self.instance.state == InstanceState::Running
            && self.member.map_or(self.instance.group().is_none(), |member| member.lifecycle.in_service())
            && !self.node.is_some_and(|node| node.deleting)
    }

    pub fn is_ready(&self) -> bool {
        self.node.is_some_and(Node::is_ready)
    }

    pub fn pool(&self) -> Option<Pool<'a>> {
        Pool::of(Some(self.instance), self.group)
    }

    pub fn pool_id(&self) -> Option<PoolId<'a>> {
        self.pool().map(Pool::id)
    }

    /// Returns how it differs from what its pool would launch in its place.
    pub fn drift(&self, launcher: Launcher<'_>) -> Option<String> {
        launcher.drift(&self.instance.id, self.member, Some(self.instance))
    }

    /// Returns the name to use in a command: its Node's, or else its instance id.
    pub fn name(&self) -> &str {
        self.node.map_or(self.instance.id.as_str(), |node| &node.name)
    }
}

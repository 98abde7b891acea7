//! What is known of the nodes' instances and groups, and the rules that follow from it.

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId,
    aws::{Group, Instance, InstanceState, Lifecycle, Member},
    fleet::Machine,
    kubernetes::{KARPENTER_POOL, NODE_GROUP_LABEL, Node},
    policy::{Override, Policy, Rules},
    record::Retirement,
    text::some_of,
};

#[derive(Default)]
pub struct GroupInventory {
    instances: BTreeMap<InstanceId, Instance>,
    members: BTreeMap<InstanceId, Member>,
    /// The groups by name, without their members.
    groups: BTreeMap<String, Group>,
    /// The groups that Retirements name, for instances that were not read.
    pub recorded: BTreeMap<InstanceId, String>,
    /// Why an instance is missing.
    pub why_unread: String,
}

impl GroupInventory {
    pub fn new(instances: Vec<Instance>, mut groups: Vec<Group>) -> Self {
        let members = groups.iter_mut().flat_map(|group| std::mem::take(&mut group.members));
        Self {
            instances: instances.into_iter().map(|instance| (instance.id.clone(), instance)).collect(),
            members: members.map(|member| (member.id.clone(), member)).collect(),
            groups: groups.into_iter().map(|group| (group.name.clone(), group)).collect(),
            ..Self::unread(
                "the AWS account and region in use have no such instance; choose others with --profile and --region",
            )
        }
    }

    pub fn unread(why: impl Into<String>) -> Self {
        Self { why_unread: why.into(), ..Self::default() }
    }

    pub fn of_snapshot() -> Self {
        Self::unread("a snapshot has neither, so check the cluster itself")
    }

    /// Falls back on the groups that these records name.
    pub fn with_records<'a>(mut self, records: impl IntoIterator<Item = &'a Retirement>) -> Self {
        self.recorded.extend(
            records.into_iter().filter_map(|it| Some((it.instance.clone(), it.status.group.clone()?))),
        );
        self
    }

    /// Returns what AWS says of an instance, or `None` if it could not be read.
    pub fn get(&self, id: &InstanceId) -> Option<(&Instance, Option<&Member>, Option<&Group>)> {
        let instance = self.instances.get(id)?;
        Some((instance, self.members.get(id), instance.group().and_then(|name| self.groups.get(name))))
    }

    /// Calls `ask` with the machine as a sweep would see it. An instance that was not read from AWS is assumed to be in
    /// service in the group that the cluster names.
    pub fn with_machine<T>(
        &self,
        policy: &Policy,
        id: &InstanceId,
        node: Option<&Node>,
        ask: impl FnOnce(Machine<'_>) -> T,
    ) -> T {
        let Some((instance, member, group)) = self.get(id) else {
            let names = node.map(|node| self.names(node)).unwrap_or_default();
            let rules = policy.rules_for(&names, &[]).into();
            let (instance, member) = assumed_in_service(id, node, names.first().copied());
            return ask(Machine { instance: &instance, group: None, member: member.as_ref(), node, rules });
        };
        let mut group = group.map(|group| Group { members: self.members_of(&group.name), ..group.clone() });
        group.iter_mut().zip(node).for_each(|(group, node)| group.learn_node_group(node));
        let rules = policy.rules_of(Some(instance), group.as_ref()).into();
        ask(Machine { instance, group: group.as_ref(), member, node, rules })
    }

    fn members_of(&self, group: &str) -> Vec<Member> {
        self.members.values().filter(|member| member.group == group).cloned().collect()
    }

    /// Returns the engine's rules for a node, less the overrides that are [`Self::undecided`].
    pub fn rules(&self, policy: &Policy, node: &Node) -> Rules {
        let Some((instance, _, group)) = node.instance.as_ref().and_then(|id| self.get(id)) else {
            return policy.rules_for(&self.names(node), &[]);
        };
        let mut group = group.cloned();
        group.iter_mut().for_each(|group| group.learn_node_group(node));
        policy.rules_of(Some(instance), group.as_ref())
    }

    /// Returns the indexes of the overrides that may or may not apply to a node whose instance could not be read.
    pub fn undecided(&self, policy: &Policy, node: &Node) -> Vec<usize> {
        let Some(id) = node.instance.as_ref().filter(|id| !node.is_out_of_scope() && self.get(id).is_none())
        else {
            return Vec::new();
        };
        let names = self.names(node);
        let has_all_names = self.recorded.contains_key(id) || node.labels.contains_key(KARPENTER_POOL);
        let is_open = |it: &Override| {
            let fits = it.groups.is_empty() || it.groups.iter().any(|name| names.contains(&name.as_str()));
            if fits { !it.tags.is_empty() } else { !has_all_names }
        };
        (0..policy.overrides.len()).filter(|index| is_open(&policy.overrides[*index])).collect()
    }

    /// Names the overrides that are undecided for any of these nodes.
    pub fn unmatched(&self, policy: &Policy, nodes: &[&Node]) -> Option<String> {
        let indexes: std::collections::BTreeSet<_> =
            nodes.iter().flat_map(|node| self.undecided(policy, node)).collect();
        let overrides = some_of(indexes.iter().map(|index| format!("overrides[{index}]")));
        (!indexes.is_empty()).then(|| {
            format!("the policy's {overrides} may apply, which only an instance's tags and Auto Scaling group can show: {}", self.why_unread)
        })
    }

    /// Returns the names by which an override selects a node, as far as the cluster knows them.
    fn names<'a>(&'a self, node: &'a Node) -> Vec<&'a str> {
        let labelled =
            [NODE_GROUP_LABEL, KARPENTER_POOL].into_iter().filter_map(|label| node.labels.get(label));
        labelled
            .chain(node.instance.as_ref().and_then(|id| self.recorded.get(id)))
            .map(String::as_str)
            .collect()
    }
}

/// Returns the instance and its membership, as far as its Node shows them.
pub fn assumed_in_service(
    id: &InstanceId,
    node: Option<&Node>,
    group: Option<&str>,
) -> (Instance, Option<Member>) {
    let zone = node.and_then(Node::zone).unwrap_or_default();
    let instance = Instance {
        id: id.clone(),
        state: InstanceState::Running,
        launched_at: node.map(|node| node.created_at).unwrap_or_default(),
        zone: zone.to_owned(),
        private_dns_name: None,
        tags: group.map(|name| (Instance::GROUP_TAG.to_owned(), name.to_owned())).into_iter().collect(),
        image: None,
        operated_by_aws: false,
        tags_in_metadata: false,
    };
    let member = group.map(|name| Member {
        id: id.clone(),
        group: name.to_owned(),
        lifecycle: Lifecycle("InService".into()),
        protected_from_scale_in: false,
        instance_type: String::new(),
        zone: zone.to_owned(),
        launch: None,
    });
    (instance, member)
}

//! Whether a pod could run on the nodes that another pool would launch. What cannot be known is taken to suit the pod,
//! since a move looks at each real node again before it evicts anything.

use serde::Deserialize;

use super::claims::is_set_by_provider;
use crate::{
    Labels,
    aws::Group,
    kubernetes::{KARPENTER_POOL, NODE_GROUP_LABEL, Node, NodePool, Pod, Taint, node_changes::Outlook, room},
};

/// The node labels that name a node's pool.
pub const POOL_LABELS: [&str; 4] =
    [NODE_GROUP_LABEL, KARPENTER_POOL, "alpha.eksctl.io/nodegroup-name", "kops.k8s.io/instancegroup"];
/// How the tags begin that tell Cluster Autoscaler about the nodes of an empty group.
const NODE_TEMPLATE: &str = "k8s.io/cluster-autoscaler/node-template/";

pub enum NewNodes<'a> {
    /// Like the nodes that the group has.
    Like(Vec<&'a Node>),
    /// As the group declares them, and otherwise like the old ones.
    Declared(DeclaredNode),
    OfNodePool(&'a NodePool),
}

/// What a group's definition says of its nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DeclaredNode {
    /// The group's name, as a label would give it.
    pub name: String,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// The keys of labels that it is known not to have.
    pub lacks: Vec<String>,
}

impl DeclaredNode {
    /// Reads what the group's tags say.
    pub fn of(group: &Group) -> Self {
        let under = |part: &'static str| {
            group.tags.iter().filter_map(move |(key, value)| {
                Some((key.strip_prefix(NODE_TEMPLATE)?.strip_prefix(part)?.to_owned(), value.clone()))
            })
        };
        let taint = |(key, text): (String, String)| {
            let (value, effect) = text.rsplit_once(':')?;
            Some(Taint { key, value: Some(value.into()), effect: effect.into(), time_added: None })
        };
        let names =
            POOL_LABELS.iter().filter_map(|key| Some(((*key).to_owned(), group.tags.get(*key)?.clone())));
        Self {
            name: group.node_group().unwrap_or(&group.name).to_owned(),
            labels: names.chain(under("label/")).collect(),
            taints: under("taint/").filter_map(taint).collect(),
            lacks: Vec::from_iter(group.node_group().is_none().then(|| NODE_GROUP_LABEL.to_owned())),
        }
    }
}

/// Whether the label names a zone, in which a replacement is like the old node.
fn names_a_zone(key: &str) -> bool {
    key.rsplit('/').next().is_some_and(|name| matches!(name, "zone" | "zone-id"))
}

impl<'a> NewNodes<'a> {
    /// Goes by those of a group's nodes that take pods, if it has any.
    pub fn like(nodes: impl IntoIterator<Item = &'a Node>) -> Option<Self> {
        let is_typical =
            |node: &&Node| node.is_initialized_like(None) && Outlook::of(node) == Outlook::Lasting;
        let nodes = Vec::from_iter(nodes.into_iter().filter(is_typical));
        (!nodes.is_empty()).then_some(Self::Like(nodes))
    }

    /// Returns why this pod of `old` could run on none of them.
    pub fn why_no_place(&self, pod: &Pod, old: &Node) -> Option<String> {
        let placement = pod.placement.as_placed_on(old);
        let why_not = |new: &Node| {
            let unmet =
                placement.node_selector.iter().find(|(key, value)| new.labels.get(*key) != Some(value));
            let untolerated = new.hard_taints().find(|taint| !placement.tolerates(taint));
            Some(match (unmet, untolerated) {
                (Some((key, value)), _) => format!("selects {key}={value}"),
                _ if !placement.selects(new) => "has a node affinity that rules them out".to_owned(),
                (_, Some(taint)) => format!("does not tolerate the taint {}", taint.key),
                _ if new.allocatable.is_empty() => return None,
                _ => format!("requests more {} than they have", new.lacks(&placement.requests)?),
            })
        };
        let in_old_zone = |node: &&Node| {
            let mut new = room::replacement_of(node);
            new.labels.extend(old.labels.clone().into_iter().filter(|(key, _)| names_a_zone(key)));
            new
        };
        match self {
            Self::Like(nodes) => {
                let reasons: Option<Vec<_>> = nodes.iter().map(|node| why_not(&in_old_zone(node))).collect();
                reasons?.pop()
            }
            Self::Declared(declared) => why_not(&declared.in_place_of(old)),
            Self::OfNodePool(pool) => why_not(&pool.best_node_for(pod, old)),
        }
    }
}

impl DeclaredNode {
    fn in_place_of(&self, old: &Node) -> Node {
        let Node { name, mut labels, .. } = room::replacement_of(old);
        labels.extend(POOL_LABELS.map(|key| (key.to_owned(), self.name.clone())));
        labels.retain(|key, _| {
            (old.labels.contains_key(key) || key == NODE_GROUP_LABEL)
                && !key.starts_with("karpenter.")
                && !self.lacks.contains(key)
        });
        labels.extend(self.labels.clone());
        Node { name, labels, taints: self.taints.clone(), ..Node::default() }
    }
}

impl NodePool {
    /// Returns the node that suits the pod best among those that it may launch.
    fn best_node_for(&self, pod: &Pod, old: &Node) -> Node {
        let Node { name, mut labels, .. } = room::replacement_of(old);
        let is_of_any_node =
            |key: &str| is_set_by_provider(key) || names_a_zone(key) || key.contains("kubernetes.io/");
        labels.retain(|key, value| is_of_any_node(key) && self.admits(key, value));
        labels.extend(self.claim_labels(old));
        let required = pod.placement.affinity.iter().flat_map(|term| &term.0);
        for requirement in required.filter(|it| is_set_by_provider(&it.key)) {
            let (key, of_pool) = (&requirement.key, &self.template.spec.requirements);
            let offered = of_pool.iter().filter(|it| it.key == *key).flat_map(|it| &it.values);
            let mut values = requirement.values.iter().chain(offered);
            if let Some(value) = values.find(|it| self.admits(key, it) && requirement.holds(Some(it))) {
                labels.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        let taints = self.template.spec.rest.get("taints").and_then(|it| Vec::<Taint>::deserialize(it).ok());
        Node { name, labels, taints: taints.unwrap_or_default(), ..Node::default() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::kubernetes::json::Json;

    fn node(labels: Value, taints: Value) -> Node {
        let status =
            json!({"conditions": [{"type": "Ready", "status": "True"}], "allocatable": {"cpu": "2"}});
        let node = json!({"metadata": {"name": "n", "labels": labels}, "spec": {"taints": taints}, "status": status});
        serde_json::from_value::<Json<Node>>(node).unwrap().0
    }

    /// Returns why a pod with this spec could not leave a node of the managed node group `blue`.
    fn why(new: &NewNodes<'_>, spec: Value) -> String {
        let labels = json!({
            NODE_GROUP_LABEL: "blue", "tier": "web", "kubernetes.io/arch": "amd64", "topology.kubernetes.io/zone": "b",
        });
        let pod =
            serde_json::from_value::<Json<Pod>>(json!({"metadata": {"name": "p"}, "spec": spec})).unwrap().0;
        new.why_no_place(&pod, &node(labels, json!([]))).unwrap_or_default()
    }

    fn selecting(key: &str, value: &str) -> Value {
        json!({"nodeSelector": {key: value}})
    }

    fn one_of(key: &str, values: [&str; 2]) -> Value {
        let terms = json!([{"matchExpressions": [{"key": key, "operator": "In", "values": values}]}]);
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
    }

    #[test]
    fn a_groups_own_nodes_stand_for_its_new_ones_in_every_zone() {
        let serving = node(json!({"topology.kubernetes.io/zone": "a"}), json!([]));
        let starting =
            node(json!({}), json!([{"key": "node.cilium.io/agent-not-ready", "effect": "NoSchedule"}]));
        assert!(NewNodes::like([&starting]).is_none());
        let new = NewNodes::like([&serving, &starting]).unwrap();
        assert_eq!(why(&new, selecting("topology.kubernetes.io/zone", "b")), "");
        assert_eq!(why(&new, selecting("tier", "web")), "selects tier=web");
        let large = json!({"containers": [{"name": "app", "resources": {"requests": {"cpu": "3"}}}]});
        assert_eq!(why(&new, large), "requests more cpu than they have");
    }

    #[test]
    fn an_empty_group_is_judged_by_its_name_and_its_tags() {
        let tagged = |key: &str, value: &str| {
            let tags = [
                ("eks:nodegroup-name".into(), "green".into()),
                (format!("{NODE_TEMPLATE}{key}"), value.into()),
            ];
            NewNodes::Declared(DeclaredNode::of(&Group { tags: tags.into(), ..Group::default() }))
        };
        let new = tagged("label/team", "shop");
        assert_eq!(
            why(&new, selecting(NODE_GROUP_LABEL, "blue")),
            "selects eks.amazonaws.com/nodegroup=blue"
        );
        assert_eq!(why(&new, one_of(NODE_GROUP_LABEL, ["blue", "green"])), "");
        assert_eq!(why(&new, selecting("tier", "web")), "");
        assert_eq!(why(&tagged("label/tier", "db"), selecting("tier", "web")), "selects tier=web");
        assert_eq!(why(&tagged("taint/gpu", "yes:NoSchedule"), json!({})), "does not tolerate the taint gpu");
    }

    #[test]
    fn a_node_pool_is_judged_by_its_template() {
        let pool = |taints: Value| {
            let requirements = json!([{"key": "kubernetes.io/arch", "operator": "In", "values": ["arm64"]}]);
            let template = json!({"spec": {"requirements": requirements, "taints": taints}});
            let pool = json!({"metadata": {"name": "apps"}, "spec": {"template": template}});
            serde_json::from_value::<Json<NodePool>>(pool).unwrap().0
        };
        let (plain, tainted) = (pool(json!([])), pool(json!([{"key": "batch", "effect": "NoSchedule"}])));
        let new = NewNodes::OfNodePool(&plain);
        assert_eq!(why(&new, one_of("kubernetes.io/arch", ["amd64", "arm64"])), "");
        assert_eq!(why(&new, selecting("kubernetes.io/arch", "amd64")), "selects kubernetes.io/arch=amd64");
        assert_eq!(why(&new, selecting("tier", "web")), "selects tier=web");
        assert_eq!(
            why(&new, one_of(NODE_GROUP_LABEL, ["blue", "green"])),
            "has a node affinity that rules them out"
        );
        assert_eq!(why(&NewNodes::OfNodePool(&tainted), json!({})), "does not tolerate the taint batch");
    }
}

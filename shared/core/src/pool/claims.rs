//! The NodeClaim that takes over from a node. Karpenter fills nothing in from the pool, so the claim carries all of
//! the pool's template, narrowed to what the node's pods need.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{
    InstanceId, Labels,
    kubernetes::{
        ClaimRequirement, KARPENTER_POOL, Node, NodePool, Operator, Pod, Requirement, Resources, ZONE_LABEL,
        node_changes::{self, NodeChange},
    },
};

/// The label of a NodeClaim, and so of its Node, that names the instance which it takes over from. The admission
/// policies know Offramp's claims by it.
pub const REPLACES_LABEL: &str = "offramp/replaces";
/// What a replacement has in common with the old node, whatever its pods ask for.
const ALWAYS_ALIKE: [&str; 3] = [ZONE_LABEL, "kubernetes.io/arch", "karpenter.sh/capacity-type"];

/// Whether the cloud provider gives the label its value. Karpenter gives the others theirs only in its own claims.
pub(super) fn is_set_by_provider(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    matches!(domain, "karpenter.k8s.aws" | "topology.k8s.aws")
        || ALWAYS_ALIKE.contains(&key)
        || matches!(
            key,
            "kubernetes.io/os"
                | "node.kubernetes.io/instance-type"
                | "node.kubernetes.io/windows-build"
                | "topology.kubernetes.io/region"
        )
}

impl ClaimRequirement {
    fn admits(&self, value: &String) -> bool {
        let Self { key, operator, values } = self.clone();
        // Karpenter has two operators that Kubernetes lacks.
        if let ("Gte" | "Lte", Some(strict)) = (operator.as_str(), operator.strip_suffix('e')) {
            return values.contains(value) || Self { key, operator: strict.into(), values }.admits(value);
        }
        let operator = serde_json::from_value::<Operator>(operator.into());
        operator.is_ok_and(|operator| Requirement { key, operator, values }.holds(Some(value)))
    }
}

impl NodePool {
    fn requirements_of(&self, key: &str) -> impl Iterator<Item = &ClaimRequirement> {
        self.template.spec.requirements.iter().filter(move |requirement| requirement.key == key)
    }

    /// Whether its nodes may have this label.
    pub fn admits(&self, key: &str, value: &str) -> bool {
        self.template.labels.get(key).is_none_or(|own| own == value)
            && self.requirements_of(key).all(|requirement| requirement.admits(&value.to_owned()))
    }

    /// Returns the manifest of a NodeClaim that can run the pods of `old`, which is this instance's Node.
    pub fn claim_to_replace(&self, name: &str, instance: &InstanceId, old: &Node, pods: &[Pod]) -> Value {
        let pods = Vec::from_iter(pods.iter().filter(|pod| pod.must_leave() || pod.belongs_to_node()));
        let mut spec = self.template.spec.clone();
        let alike = self.labels_to_keep(old, &pods).into_iter();
        spec.requirements.extend(alike.map(|(key, value)| ClaimRequirement {
            key,
            operator: "In".into(),
            values: vec![value],
        }));
        spec.rest.insert("resources".into(), json!({"requests": requests(old, &pods)}));

        // Karpenter copies the annotations to the Node, which is then as if Offramp had marked it.
        let unmarked = Node { annotations: self.template.annotations.clone(), ..Node::default() };
        let marked = node_changes::with_changes(&unmarked, &[NodeChange::NoDisruption].into());
        let mut annotations = marked.unwrap_or(unmarked).annotations;
        annotations.extend(self.hashes.clone());
        let mut labels = self.claim_labels(old);
        labels.insert(REPLACES_LABEL.into(), instance.to_string());
        let owner =
            json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "name": self.name, "uid": self.uid});
        json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "metadata": {"name": name, "labels": labels, "annotations": annotations, "ownerReferences": [owner]},
            "spec": spec,
        })
    }

    /// Returns those of the old node's labels that its pods may depend on, and that the pool still allows.
    fn labels_to_keep(&self, old: &Node, pods: &[&Pod]) -> Labels {
        let selected = pods.iter().filter(|pod| pod.must_leave()).flat_map(|pod| {
            let in_affinity = pod.placement.affinity.iter().flat_map(|term| &term.0).map(|it| &it.key);
            pod.placement.node_selector.keys().chain(in_affinity).map(String::as_str)
        });
        let keys: BTreeSet<_> = selected.filter(|key| is_set_by_provider(key)).chain(ALWAYS_ALIKE).collect();
        let is_kept =
            |(key, value): &(&String, &String)| keys.contains(key.as_str()) && self.admits(key, value);
        old.labels.iter().filter(is_kept).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    pub(super) fn claim_labels(&self, old: &Node) -> Labels {
        let value_for = |requirement: &ClaimRequirement| {
            let mut values = old.labels.get(&requirement.key).into_iter().chain(&requirement.values);
            Some((
                requirement.key.clone(),
                values.find(|value| self.admits(&requirement.key, value))?.clone(),
            ))
        };
        let custom = self.template.spec.requirements.iter().filter(|it| !is_set_by_provider(&it.key));
        let class = &self.template.spec.node_class_ref;
        let of_class = (format!("{}/{}", class.group, class.kind.to_lowercase()), class.name.clone());
        (custom.filter_map(value_for).chain(self.template.labels.clone()))
            .chain([(KARPENTER_POOL.into(), self.name.clone()), of_class])
            .collect()
    }
}

/// Returns the sum of the pods' requests, as quantities.
fn requests(old: &Node, pods: &[&Pod]) -> Labels {
    let mut sum = Resources::new();
    for (name, amount) in pods.iter().flat_map(|pod| pod.placement.as_placed_on(old).requests) {
        let total = sum.entry(name).or_default();
        *total = total.saturating_add(amount);
    }
    sum.insert("pods".into(), pods.len() as i64 * 1_000);
    let quantity =
        |amount: i64| if amount % 1_000 == 0 { (amount / 1_000).to_string() } else { format!("{amount}m") };
    sum.into_iter().map(|(name, amount)| (name, quantity(amount))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::json::Json;

    fn read<T>(object: Value) -> T
    where
        Json<T>: serde::de::DeserializeOwned,
    {
        serde_json::from_value::<Json<T>>(object).unwrap().0
    }

    #[test]
    fn karpenters_inclusive_bounds_admit_the_bound_itself() {
        let admitted = |operator: &str| {
            let bound =
                ClaimRequirement { key: "rack".into(), operator: operator.into(), values: vec!["4".into()] };
            ["3", "4", "5"].map(|value| bound.admits(&value.to_owned()))
        };
        assert_eq!(admitted("Gte"), [false, true, true]);
        assert_eq!(admitted("Lte"), [true, true, false]);
        assert_eq!(admitted("Gt"), [false, false, true]);
    }

    #[test]
    fn a_claim_has_the_pools_template_and_what_the_pods_need_of_the_old_node() {
        let requirements = json!([
            {"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]},
            {"key": "karpenter.k8s.aws/instance-family", "operator": "In", "values": ["m7i", "c7i"], "minValues": 2},
            {"key": "example.com/team", "operator": "In", "values": ["search", "shop"]},
        ]);
        let pool: NodePool = read(json!({
            "metadata": {"name": "apps", "uid": "u-1", "annotations": {
                "karpenter.sh/nodepool-hash": "77", "karpenter.sh/nodepool-hash-version": "v3", "example.com/owner": "me",
            }},
            "spec": {"template": {"metadata": {"labels": {"tier": "web"}}, "spec": {
                "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "linux"},
                "requirements": requirements, "expireAfter": "Never", "taints": [{"key": "web", "effect": "NoSchedule"}],
            }}},
        }));
        let old: Node = read(json!({"metadata": {"name": "old", "labels": {
            "topology.kubernetes.io/zone": "eu-west-1b", "karpenter.sh/capacity-type": "spot", "example.com/team": "shop",
            "karpenter.k8s.aws/instance-family": "c7i", "node.kubernetes.io/instance-type": "c7i.large",
        }}}));
        let pod = |name: &str| {
            read::<Pod>(json!({"metadata": {"name": name}, "spec": {
                "nodeSelector": {"karpenter.k8s.aws/instance-family": "c7i"},
                "containers": [{"name": "app", "resources": {"requests": {"cpu": "350m", "memory": "1Ki"}}}],
            }}))
        };
        let id = InstanceId::numbered(1);
        let claim = pool.claim_to_replace("apps-1", &id, &old, &[pod("a"), pod("b")]);
        assert_eq!(
            claim["metadata"]["labels"],
            json!({
                "example.com/team": "shop", "tier": "web", "karpenter.sh/nodepool": "apps",
                "karpenter.k8s.aws/ec2nodeclass": "linux", "offramp/replaces": id,
            })
        );
        assert_eq!(
            claim["metadata"]["annotations"],
            json!({
                "karpenter.sh/nodepool-hash": "77", "karpenter.sh/nodepool-hash-version": "v3",
                "karpenter.sh/do-not-disrupt": "true", "offramp/marks": "no-disruption",
            })
        );
        // The pool no longer allows spot, and no pod asks for the instance type.
        assert_eq!(
            claim["spec"]["requirements"].as_array().unwrap()[3..],
            [
                json!({"key": "karpenter.k8s.aws/instance-family", "operator": "In", "values": ["c7i"]}),
                json!({"key": "topology.kubernetes.io/zone", "operator": "In", "values": ["eu-west-1b"]}),
            ]
        );
        assert_eq!(
            claim["spec"]["resources"],
            json!({"requests": {"cpu": "700m", "memory": "2048", "pods": "2"}})
        );
        assert_eq!(
            (&claim["spec"]["expireAfter"], &claim["spec"]["taints"][0]["key"]),
            (&json!("Never"), &json!("web"))
        );
    }
}

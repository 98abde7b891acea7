//! The admission policies that narrow the role for NodeClaims, which could otherwise launch any machine.
//!
//! A policy is tried against every NodePool, so it cannot require that one of them has a given name. A claim must
//! therefore name its pool as its owner, and Kubernetes deletes it if there is none.

use offramp_core::{
    kubernetes::{
        KARPENTER_POOL, POOL_HASH,
        node_changes::{self, NodeChange},
    },
    pool::REPLACES_LABEL,
};
use serde_json::{Value, json};

use super::admission::{BOOKKEEPING, IDENTITY, bound, by_offramp, list};

const API: &str = "karpenter.sh/v1";

/// CEL that holds if the requirement `it` admits the label's `VALUE`.
const ADMITS: &str = "it.operator == 'Exists' || (it.operator == 'In' ? VALUE in it.values \
     : it.operator == 'NotIn' ? !(VALUE in it.?values.orValue([])) \
     : it.operator != 'DoesNotExist' && (int(VALUE) == int(it.values[0]) ? it.operator.endsWith('e') \
     : (int(VALUE) > int(it.values[0])) == it.operator.startsWith('G')))";

pub fn policies() -> Vec<Value> {
    [own_claims(), pool_template()].concat()
}

fn on_claims(operations: &[&str]) -> Value {
    json!({"resourceRules": [
        {"apiGroups": ["karpenter.sh"], "apiVersions": ["v1"], "operations": operations, "resources": ["nodeclaims"]},
    ]})
}

fn rule(expression: &str, message: &str) -> Value {
    json!({"expression": expression, "message": format!("Offramp may only {message}"), "reason": "Forbidden"})
}

fn variables(named: &[(&str, &str)]) -> Value {
    named.iter().map(|(name, expression)| json!({"name": name, "expression": expression})).collect()
}

/// Offramp cannot edit a claim, so the label that it must give its own tells them from all others.
fn own_claims() -> [Value; 2] {
    let metadata =
        list(&[&BOOKKEEPING[..], &IDENTITY, &["labels", "annotations", "ownerReferences"]].concat());
    let is_owned = format!(
        "object == null || (size(variables.owners) == 1 && variables.owners[0].apiVersion == '{API}' \
         && variables.owners[0].kind == 'NodePool' \
         && variables.owners[0].name == variables.labels[?'{KARPENTER_POOL}'].orValue(''))"
    );
    bound(
        "offramp-node-claims",
        json!({
            "failurePolicy": "Fail",
            "matchConstraints": on_claims(&["CREATE", "DELETE"]),
            "matchConditions": [by_offramp()],
            "variables": variables(&[
                ("metadata", "(object == null ? dyn(oldObject) : dyn(object)).metadata"),
                ("labels", "variables.metadata.?labels.orValue({})"),
                ("owners", "variables.metadata.?ownerReferences.orValue([])"),
            ]),
            "validations": [
                rule(
                    &format!("'{REPLACES_LABEL}' in variables.labels"),
                    &format!("create and delete NodeClaims with the label {REPLACES_LABEL}"),
                ),
                rule(&is_owned, "create a NodeClaim whose one owner is the NodePool in its label"),
                rule(
                    &format!("object == null || variables.metadata.all(key, key in {metadata})"),
                    "give a NodeClaim's metadata a name, labels, annotations and an owner",
                ),
            ],
        }),
    )
}

fn pool_template() -> [Value; 2] {
    let like = |part: &str| format!("create a NodeClaim with the {part} of its NodePool's template");
    let has_all = |part: &str| {
        format!("variables.its_{part}.all(key, variables.{part}[?key] == variables.its_{part}[?key])")
    };
    let labels = format!(
        "{} && variables.labels.all(key, key in variables.its_labels || key in {} \
         || (key == variables.class.group + '/' + variables.class.kind.lowerAscii() \
         ? variables.labels[key] == variables.class.name \
         : variables.its_spec.requirements.exists(it, it.key == key) \
         && variables.its_spec.requirements.all(it, it.key != key || {})))",
        has_all("labels"),
        list(&[KARPENTER_POOL, REPLACES_LABEL]),
        ADMITS.replace("VALUE", "variables.labels[key]"),
    );
    let mark = node_changes::with_changes(&Default::default(), &[NodeChange::NoDisruption].into());
    let marks = Vec::from_iter(mark.iter().flat_map(|node| node.annotations.keys()));
    let annotations = format!(
        "{} && variables.annotations.all(key, key in variables.its_annotations || key in {marks:?} \
         || key.startsWith('{POOL_HASH}'))",
        has_all("annotations"),
    );
    // Requirements only narrow each other, so a claim may have more.
    let requirements = "variables.its_spec.requirements.all(its, variables.spec.requirements.exists(it, \
         it.key == its.key && it.operator == its.operator && it.?values.orValue([]) == its.?values.orValue([])))";
    let unlike = "(variables.spec.map(key, string(key)) + variables.its_spec.map(key, string(key))).filter(key, \
         !(key in ['requirements', 'resources']) && variables.spec[?key] != variables.its_spec[?key])";
    let is_its_pool = "dyn(object).metadata.?ownerReferences.orValue([]).exists(owner, \
         owner.name == dyn(params).metadata.name || owner.uid == dyn(params).metadata.uid)";

    let mut constraints = on_claims(&["CREATE"]);
    // A policy that cannot read its parameters refuses all that it matches, so it must not match Karpenter's claims.
    constraints["objectSelector"] =
        json!({"matchExpressions": [{"key": REPLACES_LABEL, "operator": "Exists"}]});
    let [policy, mut binding] = bound(
        "offramp-node-pools",
        json!({
            "failurePolicy": "Fail",
            "paramKind": {"apiVersion": API, "kind": "NodePool"},
            "matchConstraints": constraints,
            "matchConditions": [by_offramp(), {"name": "its-pool", "expression": is_its_pool}],
            "variables": variables(&[
                ("owner", "dyn(object).metadata.ownerReferences[0]"),
                ("labels", "dyn(object).metadata.labels"),
                ("annotations", "dyn(object).metadata.?annotations.orValue({})"),
                ("spec", "dyn(object).spec"),
                ("its_labels", "dyn(params).spec.template.?metadata.?labels.orValue({})"),
                ("its_annotations", "dyn(params).spec.template.?metadata.?annotations.orValue({})"),
                ("its_spec", "dyn(params).spec.template.spec"),
                ("class", "variables.its_spec.nodeClassRef"),
                ("unlike", unlike),
            ]),
            "validations": [
                rule(
                    "variables.owner.name == dyn(params).metadata.name && variables.owner.uid == dyn(params).metadata.uid",
                    "create a NodeClaim whose owner has the name and the UID of one NodePool",
                ),
                {
                    "expression": "size(variables.unlike) == 0",
                    "messageExpression": "'Offramp may only create a NodeClaim with the ' + variables.unlike[0] + \" of its NodePool's template\"",
                    "reason": "Forbidden",
                },
                rule(requirements, &like("requirements")),
                rule(&labels, &like("labels")),
                rule(&annotations, &like("annotations")),
            ],
        }),
    );
    binding["spec"]["paramRef"] = json!({"selector": {}, "parameterNotFoundAction": "Deny"});
    [policy, binding]
}

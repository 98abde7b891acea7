//! Roles: the functions' own, the exporter's, and two that an administrator may bind to people.

use offramp_core::{
    API_GROUP, NAMESPACE,
    fleet::summary::FLEET_LEASE,
    kubernetes::rbac::{self, Grant, READ, grant},
    policy::ServicePort,
};
use serde_json::{Value, json};

const RBAC: &str = "rbac.authorization.k8s.io";

/// The read grants that, with the owners, suffice for `status`, `explain`, `history`, `check` and `empty`.
const VIEW: &[Grant] = &[
    grant(API_GROUP, "retirements", READ),
    grant(API_GROUP, "pastretirements", READ),
    grant(API_GROUP, "rolls", READ),
    grant(API_GROUP, "pauses", READ),
    grant(API_GROUP, "retirementpolicies", READ),
    grant("", "nodes", &["get", "list"]),
    grant("", "pods", &["list"]),
    grant("", "persistentvolumes", &["list"]),
    grant("policy", "poddisruptionbudgets", &["list"]),
    grant("", "services", &["list"]),
    grant("elbv2.k8s.aws", "targetgroupbindings", &["list"]),
];

const EXPORT: &[Grant] = &[
    grant(API_GROUP, "retirements", &["list"]),
    grant(API_GROUP, "rolls", &["list"]),
    grant(API_GROUP, "pauses", &["list"]),
    grant(API_GROUP, "retirementpolicies", &["get"]),
];

/// A requester's write grants. They leave out the status, where one could claim an involuntary cause, and deletion,
/// which would lose what is to be undone. The admission policy closes the indirect routes to a deletion.
const REQUEST: &[Grant] = &[
    grant(API_GROUP, "retirements", &["create", "patch", "update"]),
    grant(API_GROUP, "rolls", &["create", "patch", "update"]),
];

pub fn of_functions() -> Vec<Value> {
    let mut in_namespace = for_functions("Role", "offramp", rbac::IN_NAMESPACE);
    for object in &mut in_namespace {
        object["metadata"]["namespace"] = json!(NAMESPACE);
    }
    [for_functions("ClusterRole", "offramp", &[rbac::CLUSTER_WIDE, rbac::OWNERS].concat()), in_namespace]
        .concat()
}

/// Returns the roles that the manifest binds to nobody.
pub fn unbound() -> [Value; 3] {
    let owners = rbac::OWNERS.iter().map(|owner| Grant { verbs: &["list"], ..*owner });
    let view = Vec::from_iter(VIEW.iter().copied().chain(owners));
    let export: Vec<_> = EXPORT.iter().map(rule).chain([fleet_summary()]).collect();
    [
        for_people("offramp-viewer", &view),
        for_people("offramp-requester", &[&view, REQUEST].concat()),
        object("ClusterRole", "offramp-exporter", json!({"rules": export})),
    ]
}

/// Removes every write verb from the functions' roles. A role that is left with no rule stays, so that applying it
/// empties the one in the cluster.
pub fn for_shadow_mode(mut objects: Vec<Value>) -> Vec<Value> {
    let bindings = objects.iter().filter(|it| it["subjects"][0]["name"] == rbac::GROUP);
    let bound: Vec<_> = bindings.map(|binding| binding["roleRef"]["name"].clone()).collect();
    for role in objects.iter_mut().filter(|it| bound.contains(&it["metadata"]["name"])) {
        if let Some(Value::Array(rules)) = role.get_mut("rules") {
            rules.retain_mut(|rule| {
                let Some(Value::Array(verbs)) = rule.get_mut("verbs") else { return false };
                verbs.retain(|verb| READ.iter().any(|read| verb == read));
                !verbs.is_empty()
            });
        }
    }
    objects
}

pub fn extra_replica() -> [Value; 2] {
    for_functions("ClusterRole", "offramp-extra-replica", rbac::EXTRA_REPLICA)
}

pub fn start_new_first() -> [Value; 2] {
    for_functions("ClusterRole", "offramp-start-new-first", rbac::START_NEW_FIRST)
}

pub fn node_pools() -> [Value; 2] {
    for_functions("ClusterRole", "offramp-node-pools", rbac::NODE_POOLS)
}

/// Returns a Role and binding that let the functions query this one Service through the API server's proxy.
pub fn prometheus_service(service: &ServicePort) -> [Value; 2] {
    let name = format!("offramp-gate-{}", service.name_and_port.replace(':', "-"));
    let mut objects = for_functions("Role", &name, &[grant("", "services/proxy", &["get"])]);
    objects[0]["rules"][0]["resourceNames"] = json!([service.name_and_port]);
    objects.iter_mut().for_each(|object| object["metadata"]["namespace"] = json!(service.namespace));
    objects
}

fn for_functions(kind: &str, name: &str, grants: &[Grant]) -> [Value; 2] {
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
        "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": rbac::GROUP}],
    });
    let rules: Vec<_> = grants.iter().map(rule).collect();
    [object(kind, name, json!({"rules": rules})), object(&format!("{kind}Binding"), name, binding)]
}

fn fleet_summary() -> Value {
    let mut summary = rule(&grant("coordination.k8s.io", "leases", &["get"]));
    summary["resourceNames"] = json!([FLEET_LEASE]);
    summary
}

fn for_people(name: &str, grants: &[Grant]) -> Value {
    let mut bindings = rule(&grant(RBAC, "clusterrolebindings", &["get"]));
    bindings["resourceNames"] = json!(["offramp", "offramp-start-new-first"]);
    let rules: Vec<_> = grants.iter().map(rule).chain([fleet_summary(), bindings]).collect();
    object("ClusterRole", name, json!({"rules": rules}))
}

fn rule(grant: &Grant) -> Value {
    json!({"apiGroups": [grant.api_group], "resources": [grant.resource], "verbs": grant.verbs})
}

fn object(kind: &str, name: &str, rest: Value) -> Value {
    super::object::object(&format!("{RBAC}/v1"), kind, name, rest)
}

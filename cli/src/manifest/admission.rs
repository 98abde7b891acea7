//! Admission policies, for limits that RBAC cannot express.

use offramp_core::{
    API_GROUP, API_VERSION,
    objects::{Deployment, Detached},
    rbac,
};
use serde_json::{Value, json};

use super::object::object;

pub const NAME: &str = "offramp-records";
pub const API: &str = "admissionregistration.k8s.io/v1";

/// Keeps those who may only write a record from having something else delete it.
pub fn objects() -> [Value; 2] {
    let guarded = [
        (changes("metadata", "ownerReferences", "[]"), "metadata.ownerReferences"),
        (changes("metadata", "finalizers", "[]"), "metadata.finalizers"),
        // Whoever creates a Roll may say how long it stays.
        (
            format!(
                "request.kind.kind == 'Roll' && oldObject != null && {}",
                changes("spec", "ttlAfterFinished", "''")
            ),
            "spec.ttlAfterFinished",
        ),
        (
            format!(
                "request.kind.kind == 'Roll' && oldObject != null && {}",
                changes("spec", "forDrift", "false")
            ),
            "spec.forDrift",
        ),
    ];
    // The authorizer is asked only about such a change, so no ordinary write waits for it.
    let validations = guarded.map(|(is_changed, field)| {
        json!({
            "expression": format!("!({is_changed}) || authorizer.requestResource.check('delete').allowed()"),
            "message": format!("only those who may delete this object may change its {field}"),
            "reason": "Forbidden",
        })
    });
    bound(
        NAME,
        json!({
            "failurePolicy": "Fail",
            "matchConstraints": {"resourceRules": [{
                "apiGroups": [API_GROUP],
                "apiVersions": [API_VERSION],
                "operations": ["CREATE", "UPDATE"],
                "resources": ["retirements", "rolls"],
            }]},
            "validations": validations,
        }),
    )
}

/// `patch` on pods would also let the functions change an image, or add or strip a finalizer.
pub fn start_new_first() -> [Value; 2] {
    let annotations: Vec<_> =
        Detached::ARGO_ANNOTATIONS.iter().map(|(key, _)| *key).chain([Detached::ANNOTATION]).collect();
    let checks = [
        "object.spec == oldObject.spec".to_owned(),
        format!("!({})", changes("metadata", "finalizers", "[]")),
        keeps_all_but("labels", &[Detached::HASH_LABEL]),
        keeps_all_but("annotations", &annotations),
    ];
    narrowing(
        "offramp-start-new-first",
        "",
        "pods",
        &checks,
        "take a pod from its ReplicaSet and put it back",
    )
}

/// `patch` on Deployments would also let the functions change a pod template.
pub fn extra_replica() -> [Value; 2] {
    let fields = [
        "template",
        "strategy",
        "paused",
        "minReadySeconds",
        "revisionHistoryLimit",
        "progressDeadlineSeconds",
    ];
    let same = |field| format!("dyn(object.spec).?{field} == dyn(oldObject.spec).?{field}");
    let mut checks = Vec::from(fields.map(same));
    checks.extend([
        keeps_all_but("labels", &[]),
        keeps_all_but("annotations", &[Deployment::EXTRA_REPLICA_ANNOTATION]),
    ]);
    narrowing("offramp-extra-replica", "apps", "deployments", &checks, "change a Deployment's replicas")
}

fn narrowing(name: &str, api_group: &str, resource: &str, checks: &[String], allowed: &str) -> [Value; 2] {
    let validation = |check| json!({"expression": check, "message": format!("Offramp may only {allowed}"), "reason": "Forbidden"});
    let is_offramp = format!("'{}' in request.userInfo.?groups.orValue([])", rbac::GROUP);
    bound(
        name,
        json!({
            "failurePolicy": "Fail",
            "matchConstraints": {"resourceRules": [
                {"apiGroups": [api_group], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": [resource]},
            ]},
            "matchConditions": [{"name": "by-offramp", "expression": is_offramp}],
            "validations": checks.iter().map(validation).collect::<Vec<_>>(),
        }),
    )
}

/// A policy and its binding.
fn bound(name: &str, spec: Value) -> [Value; 2] {
    let binding = json!({"spec": {"policyName": name, "validationActions": ["Deny"]}});
    [
        object(API, "ValidatingAdmissionPolicy", name, json!({"spec": spec})),
        object(API, "ValidatingAdmissionPolicyBinding", name, binding),
    ]
}

/// In CEL: of the labels or annotations, the request changes only these.
fn keeps_all_but(field: &str, keys: &[&str]) -> String {
    let of = |object| format!("{object}.metadata.?{field}.orValue({{}})");
    let within = |one, other| {
        format!("{}.all(key, key in {keys:?} || (key in {1} && {0}[key] == {1}[key]))", of(one), of(other))
    };
    format!("{} && {}", within("object", "oldObject"), within("oldObject", "object"))
}

/// In CEL: the request sets, alters or removes this field.
fn changes(part: &str, field: &str, unset: &str) -> String {
    let value = |object| format!("dyn({object}.{part}).?{field}.orValue({unset})");
    format!("{} != (oldObject == null ? {unset} : {})", value("object"), value("oldObject"))
}

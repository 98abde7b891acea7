//! Keeps those who may only write a record from having something else delete it.

use offramp_core::{API_GROUP, API_VERSION};
use serde_json::{Value, json};

use super::object::object;

pub const NAME: &str = "offramp-records";
pub const API: &str = "admissionregistration.k8s.io/v1";

/// The policy and its binding.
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
    ];
    // The authorizer is asked only about such a change, so no ordinary write waits for it.
    let validations = guarded.map(|(is_changed, field)| {
        json!({
            "expression": format!("!({is_changed}) || authorizer.requestResource.check('delete').allowed()"),
            "message": format!("only those who may delete this object may change its {field}"),
            "reason": "Forbidden",
        })
    });
    let policy = json!({"spec": {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [{
            "apiGroups": [API_GROUP],
            "apiVersions": [API_VERSION],
            "operations": ["CREATE", "UPDATE"],
            "resources": ["retirements", "rolls"],
        }]},
        "validations": validations,
    }});
    let binding = json!({"spec": {"policyName": NAME, "validationActions": ["Deny"]}});
    [
        object(API, "ValidatingAdmissionPolicy", NAME, policy),
        object(API, "ValidatingAdmissionPolicyBinding", NAME, binding),
    ]
}

/// In CEL: the request sets, alters or removes this field.
fn changes(part: &str, field: &str, unset: &str) -> String {
    let value = |object| format!("dyn({object}.{part}).?{field}.orValue({unset})");
    format!("{} != (oldObject == null ? {unset} : {})", value("object"), value("oldObject"))
}

//! Admission policies, for limits that RBAC cannot express. Each lists what may change and refuses the rest, so a
//! field that Kubernetes or Offramp adds later is refused too.

use offramp_core::{
    API_GROUP, API_VERSION,
    kubernetes::{Deployment, Detached, rbac},
};
use serde_json::{Value, json};

use super::object::object;

pub const NAME: &str = "offramp-records";
pub const API: &str = "admissionregistration.k8s.io/v1";

/// The metadata fields that the API server writes on any change.
pub(super) const BOOKKEEPING: [&str; 3] = ["generation", "managedFields", "resourceVersion"];
pub(super) const IDENTITY: [&str; 4] = ["name", "generateName", "uid", "creationTimestamp"];
const RETIREMENT_SPEC: [&str; 4] = ["requestedAt", "requestedBy", "reason", "cancelledAt"];
const ROLL_SPEC: [&str; 12] = [
    "group",
    "nodePool",
    "to",
    "all",
    "olderThan",
    "approved",
    "approvedBy",
    "byZone",
    "after",
    "resumes",
    "paused",
    "aborted",
];
/// The fields that only a Roll's creator may set. The first two make the sweep delete it. An edit of the last two
/// would skip an approval or promote an AMI under the creator's name.
const ROLL_ORIGIN: [&str; 5] = ["ttlAfterFinished", "forDrift", "requestedBy", "stages", "promoteTo"];

/// CEL rules that each name which a request writes is the caller's. Going back to the `requestedAt` of an earlier name
/// counts as writing that name.
const OWN_NAMES: [&str; 2] = [
    "!has(NEW.requestedBy) || (request.kind.kind == 'Roll' \
     ? NEW.requestedBy == CALLER || NEW.?requestedBy == OLD.?requestedBy \
     : NEW.requestedBy.user == CALLER || (NEW.?requestedBy == OLD.?requestedBy && (!has(NEW.requestedAt) \
     || NEW.?requestedAt == OLD.?requestedAt || timestamp(NEW.requestedAt) != timestamp(NEW.requestedBy.at))))",
    "!has(NEW.approvedBy) || NEW.approvedBy.all(stage, \
     NEW.approvedBy[stage] == CALLER || NEW.approvedBy[?stage] == OLD.?approvedBy[?stage])",
];

/// Returns the policy and binding that keep a requester from having a record deleted, and anyone from naming another.
pub fn objects() -> [Value; 2] {
    let metadata = [&BOOKKEEPING[..], &IDENTITY, &["labels", "annotations"]].concat();
    let spec = format!(
        "(request.kind.kind == 'Retirement' ? {RETIREMENT_SPEC:?} : {ROLL_SPEC:?} + (oldObject == null ? {ROLL_ORIGIN:?} : []))"
    );
    let parts = [
        ("", list(&["apiVersion", "kind", "metadata", "spec"])),
        ("metadata", list(&metadata)),
        ("spec", spec),
    ];
    let [requester, approvers] = OWN_NAMES.map(|rule| {
        let rule = rule.replace("CALLER", "request.userInfo.username");
        let rule = rule.replace("OLD", "variables.before.?spec.orValue({})");
        json!({
            "expression": rule.replace("NEW", "variables.after.?spec.orValue({})"),
            "messageExpression": "'requestedBy and approvedBy may name only you, ' + request.userInfo.username",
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
            "variables": unlisted_changes(&parts),
            // The authorizer is asked only about such a change, so no ordinary write waits for it.
            "validations": [refusal(
                "size(variables.unlisted) == 0 || authorizer.requestResource.check('delete').allowed()",
                "only those who may delete this object may change its ",
            ), requester, approvers],
        }),
    )
}

/// Returns the policy and binding that narrow `patch` on pods, which could also change an image or a finalizer.
pub fn start_new_first() -> [Value; 2] {
    let annotations: Vec<_> =
        Detached::ARGO_ANNOTATIONS.iter().map(|(key, _)| *key).chain([Detached::ANNOTATION]).collect();
    let metadata = list(&[&BOOKKEEPING[..], &["labels", "annotations"]].concat());
    let owners = |object| format!("variables.{object}.metadata.?ownerReferences.orValue([])");
    let is_replica_sets = format!(
        "({} + {}).all(owner, owner.apiVersion == 'apps/v1' && owner.kind == 'ReplicaSet')",
        owners("before"),
        owners("after")
    );
    let parts = [
        ("", list(&["apiVersion", "kind", "metadata"])),
        ("metadata", format!("{metadata} + ({is_replica_sets} ? ['ownerReferences'] : [])")),
        ("metadata.labels", list(&[Detached::HASH_LABEL])),
        ("metadata.annotations", list(&annotations)),
    ];
    narrowing("offramp-start-new-first", "", "pods", &parts, "take a pod from its ReplicaSet and put it back")
}

/// Returns the policy and binding that narrow `patch` on Deployments, which could also change a template or an owner.
pub fn extra_replica() -> [Value; 2] {
    let parts = [
        ("", list(&["apiVersion", "kind", "metadata", "spec"])),
        ("metadata", list(&[&BOOKKEEPING[..], &["annotations"]].concat())),
        ("metadata.annotations", list(&[Deployment::EXTRA_REPLICA_ANNOTATION])),
        ("spec", list(&["replicas"])),
    ];
    narrowing("offramp-extra-replica", "apps", "deployments", &parts, "change the replicas of a Deployment")
}

fn narrowing(
    name: &str,
    api_group: &str,
    resource: &str,
    parts: &[MutablePart],
    allowed: &str,
) -> [Value; 2] {
    bound(
        name,
        json!({
            "failurePolicy": "Fail",
            "matchConstraints": {"resourceRules": [
                {"apiGroups": [api_group], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": [resource]},
            ]},
            "matchConditions": [by_offramp()],
            "variables": unlisted_changes(parts),
            "validations": [refusal(
                "size(variables.unlisted) == 0",
                &format!("Offramp may only {allowed}, and not change its "),
            )],
        }),
    )
}

/// Returns the condition that the functions make the request.
pub(super) fn by_offramp() -> Value {
    json!({"name": "by-offramp", "expression": format!("'{}' in request.userInfo.?groups.orValue([])", rbac::GROUP)})
}

/// Returns a policy and its binding.
pub(super) fn bound(name: &str, spec: Value) -> [Value; 2] {
    let binding = json!({"spec": {"policyName": name, "validationActions": ["Deny"]}});
    [
        object(API, "ValidatingAdmissionPolicy", name, json!({"spec": spec})),
        object(API, "ValidatingAdmissionPolicyBinding", name, binding),
    ]
}

/// The path of a map in the object, and in CEL the list of its keys that may change.
type MutablePart = (&'static str, String);

pub(super) fn list(keys: &[&str]) -> String {
    format!("{keys:?}")
}

/// Returns the CEL variables. `unlisted` has the path of each other key that the request sets, alters or removes.
fn unlisted_changes(parts: &[MutablePart]) -> Value {
    let in_part = |(path, listed): &MutablePart| {
        let steps: Vec<_> = path.split_terminator('.').collect();
        let [before, after] = ["variables.before", "variables.after"].map(|object| {
            steps.iter().fold(object.to_owned(), |map, step| format!("{map}.?{step}.orValue({{}})"))
        });
        let prefix = if path.is_empty() { String::new() } else { format!("{path}.") };
        format!(
            "({before}.map(key, string(key)) + {after}.map(key, string(key)))\
             .filter(key, !(key in {listed}) && {before}[?key] != {after}[?key]).map(key, '{prefix}' + key)"
        )
    };
    json!([
        {"name": "before", "expression": "oldObject == null ? dyn({}) : dyn(oldObject)"},
        {"name": "after", "expression": "dyn(object)"},
        {"name": "unlisted", "expression": Vec::from_iter(parts.iter().map(in_part)).join(" + ")},
    ])
}

/// Returns a validation that refuses a request unless the expression holds. The field's path follows `message`.
fn refusal(unless: &str, message: &str) -> Value {
    json!({"expression": unless, "messageExpression": format!("{message:?} + variables.unlisted[0]"), "reason": "Forbidden"})
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use offramp_core::{record::RetirementSpec, roll::RollSpec};

    use super::*;
    use crate::manifest::schema;

    #[test]
    fn each_field_of_a_request_is_listed() {
        for (spec, listed) in [
            (schema::of::<RetirementSpec>(), RETIREMENT_SPEC.to_vec()),
            (schema::of::<RollSpec>(), [&ROLL_SPEC[..], &ROLL_ORIGIN].concat()),
        ] {
            let fields = spec["properties"].as_object().unwrap().keys().map(String::as_str);
            assert_eq!(BTreeSet::from_iter(fields), BTreeSet::from_iter(listed));
        }
    }
}

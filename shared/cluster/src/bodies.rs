//! What Offramp sends to the API server.

use offramp_core::{
    API_GROUP, API_VERSION, Labels, Timestamp,
    kubernetes::{Detached, Event, Lease, Node, Pod, Subject},
    record::{PastRetirement, Retirement},
    seconds,
    text::clip,
};
use serde_json::{Map, Value, json};

use crate::paths::{Custom, PAST_RETIREMENTS};

/// Returns a merge patch that is conditional on the node's version, since a patch replaces the whole list of taints.
pub fn node_patch(from: &Node, to: &Node) -> Value {
    let mut patch = json!({"metadata": {"resourceVersion": from.version}, "spec": {}});
    for (field, from, to) in
        [("labels", &from.labels, &to.labels), ("annotations", &from.annotations, &to.annotations)]
    {
        if from != to {
            patch["metadata"][field] = differences(from, to).into();
        }
    }
    if from.unschedulable != to.unschedulable {
        patch["spec"]["unschedulable"] = to.unschedulable.into();
    }
    if from.taints != to.taints {
        patch["spec"]["taints"] = json!(to.taints);
    }
    patch
}

fn differences(from: &Labels, to: &Labels) -> Map<String, Value> {
    let keys = from.keys().chain(to.keys());
    keys.filter(|key| from.get(*key) != to.get(*key)).map(|key| (key.clone(), json!(to.get(key)))).collect()
}

/// Returns the patch that detaches a pod or undoes that. Its UID makes it fail on another pod of the same name.
pub fn detachment(pod: &Pod, detached: Option<&Detached>) -> Value {
    let ours = Detached::ARGO_ANNOTATIONS
        .into_iter()
        .filter(|(key, _)| !pod.own_argo_annotations.iter().any(|own| own == key));
    let argo = ours.map(|(key, value)| (key.to_owned(), json!(detached.map(|_| value))));
    let mut metadata = json!({"uid": pod.uid, "annotations": Map::from_iter(argo)});
    metadata["annotations"][Detached::ANNOTATION] = json!(detached.map(ToString::to_string));
    let was = pod.detached.as_ref().filter(|_| detached.is_none());
    metadata["labels"][Detached::HASH_LABEL] = json!(was.map(|was| &was.hash));
    // Left to the ReplicaSet, this could meet an admission rule against ownerless pods, and fail its every sync.
    metadata["ownerReferences"] = Value::Null;
    // A ReplicaSet would adopt it by its label. If that has been deleted meanwhile, this has the pod collected too.
    if let Some(Detached { deployment, hash, replica_set_uid, .. }) = was {
        metadata["ownerReferences"] = json!([{
            "apiVersion": "apps/v1",
            "kind": "ReplicaSet",
            "name": format!("{deployment}-{hash}"),
            "uid": replica_set_uid,
            "controller": true,
        }]);
    }
    json!({"metadata": metadata})
}

pub fn eviction(pod: &Pod) -> Value {
    json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name.name, "namespace": pod.name.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    })
}

pub fn deletion(preconditions: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": preconditions})
}

/// Returns one of Offramp's resources, with its `spec` or its `status`.
pub fn custom(resource: Custom, metadata: Value, part: &str, content: Value) -> Value {
    json!({
        "apiVersion": format!("{API_GROUP}/{API_VERSION}"),
        "kind": resource.kind,
        "metadata": metadata,
        part: content,
    })
}

pub fn past_retirement(Retirement { instance, status, .. }: &Retirement) -> Value {
    let finished_at = status.finished_at.unwrap_or_default();
    let metadata = json!({
        "name": format!("{instance}-{}", finished_at.as_second()),
        "labels": {PastRetirement::HOUR_LABEL: PastRetirement::hour_of(finished_at).to_string()},
    });
    custom(PAST_RETIREMENTS, metadata, "spec", json!({"instance": instance, "status": status}))
}

/// Returns a Lease's body, which serves both to create it and, since `null` removes a field, as a merge patch.
pub fn lease(lease: &Lease, now: Timestamp) -> Value {
    // The duration is in whole seconds, so the renewal is dated to make the sum exact.
    let term = lease.until.map(|until| {
        let duration = until.duration_since(now).as_secs().clamp(0, i64::from(i32::MAX) - 1) + 1;
        (format!("{:.6}", until - seconds(duration)), duration)
    });
    let (renewed, duration) = term.unzip();
    let mut body = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": lease.name},
        "spec": {"holderIdentity": lease.holder, "renewTime": renewed, "leaseDurationSeconds": duration},
    });
    if let Some(version) = &lease.version {
        body["metadata"]["resourceVersion"] = json!(version);
    }
    for (key, text) in [(Lease::NOTE_ANNOTATION, &lease.note), (Lease::SURGES_ANNOTATION, &lease.surges)] {
        if lease.version.is_some() || text.is_some() {
            body["metadata"]["annotations"][key] = json!(text);
        }
    }
    body
}

/// Returns the namespace in which `kubectl describe` finds the Event, and its body.
pub fn event(event: &Event) -> (&str, Value) {
    let (kind, namespace, name, uid) = match &event.about {
        Subject::Node { name, uid } => ("Node", None, name, uid),
        Subject::Pod { name, uid } => ("Pod", Some(name.namespace.as_str()), &name.name, uid),
    };
    let start = |text: &str, length| text.chars().take(length).collect::<String>();
    // With the UID, since another pod of the same name needs its own.
    let parts = [start(name, 140), start(uid, 8), start(&event.key, 100)];
    let event_name = parts.iter().map(|part| part.trim_matches(['.', '-'])).collect::<Vec<_>>().join(".");
    let at = format!("{:.0}", event.at);
    let body = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": event_name},
        "involvedObject": {"apiVersion": "v1", "kind": kind, "namespace": namespace, "name": name, "uid": uid},
        "type": if event.warning { "Warning" } else { "Normal" },
        "reason": event.reason,
        "message": clip(&event.message, 1000),
        "source": {"component": "offramp"},
        "reportingComponent": "offramp",
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    });
    (namespace.unwrap_or("default"), body)
}

//! Builds small snapshots.

#![allow(clippy::unwrap_used)]

use serde_json::{Value, json};

use crate::{command, run};

const LONG_AGO: &str = "2026-01-01T00:00:00Z";

/// Sets each of `changes` by a path such as `spec.replicas`.
pub fn with(mut object: Value, changes: Value) -> Value {
    for (path, value) in changes.as_object().unwrap() {
        *path.split('.').fold(&mut object, |part, field| &mut part[field]) = value.clone();
    }
    object
}

pub fn object(kind: &str, name: &str, changes: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "shop", "uid": name, "creationTimestamp": LONG_AGO});
    with(json!({"kind": kind, "metadata": metadata}), changes)
}

fn ready() -> Value {
    json!([{"type": "Ready", "status": "True", "lastTransitionTime": LONG_AGO}])
}

pub fn node(number: usize) -> Value {
    let name = format!("node-{number}");
    let labels = json!({"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": "eu-west-1a", "host": name, "os": "linux"});
    let provider = format!("aws:///eu-west-1a/i-0000000000000000{number}");
    let room = json!({"cpu": "4", "pods": "100"});
    object(
        "Node",
        &name,
        json!({"metadata.labels": labels, "spec.providerID": provider, "status.conditions": ready(), "status.allocatable": room}),
    )
}

/// The pods of an owner called `app`, on these nodes.
pub fn pods(kind: &str, on: &[usize], changes: Value) -> Vec<Value> {
    let (owner, mut labels) = match kind {
        "Deployment" => {
            (json!({"kind": "ReplicaSet", "name": "app-old"}), json!({"pod-template-hash": "old"}))
        }
        _ => (json!({"kind": kind, "name": "app"}), json!({"controller-revision-hash": "app-old"})),
    };
    labels["app"] = json!("app");
    let owner = with(owner, json!({"apiVersion": "apps/v1", "uid": "owner", "controller": true}));
    let usual = json!({
        "metadata.labels": labels, "metadata.ownerReferences": (!kind.is_empty()).then_some([owner]),
        "status.phase": "Running", "status.conditions": ready(),
    });
    let pod = |(index, on)| {
        with(
            object("Pod", &format!("app-{index}"), usual.clone()),
            json!({"spec.nodeName": format!("node-{on}")}),
        )
    };
    on.iter().enumerate().map(|it| with(pod(it), changes.clone())).collect()
}

pub fn owned(kind: &str, on: &[usize], of_pods: Value, of_owner: Value) -> Vec<Value> {
    let owner = with(object(kind, "app", json!({"spec.replicas": on.len()})), of_owner);
    [pods(kind, on, of_pods), vec![owner]].concat()
}

pub fn pdb(rule: Value) -> Vec<Value> {
    vec![with(
        object("PodDisruptionBudget", "app", json!({"spec.selector.matchLabels": {"app": "app"}})),
        rule,
    )]
}

pub fn on_snapshot(line: &str, objects: &[Value]) -> crate::Run {
    let items = [&[node(1), node(2), node(3)], objects].concat();
    run(&mut command(&format!("{line} --snapshot - -o json")), json!({"items": items}).to_string().as_bytes())
}

pub fn none() -> Value {
    json!({})
}

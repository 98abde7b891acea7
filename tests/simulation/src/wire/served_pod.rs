//! A simulated pod as the API server would serve it.

use offramp_core::{
    Labels,
    kubernetes::{
        ACTION_ANNOTATION, Detached, IGNORE_PDB_ANNOTATION, Neighbours, Placement, Pod, PodBrief,
        PodsInDomain, Toleration, json::Metadata,
    },
};
use serde_json::{Value, json};

use super::served::{expressions, quantities};

/// What a sweep's table of pods says of it.
pub(super) fn brief(pod: &Pod) -> Option<PodBrief> {
    let node = pod.node.clone().filter(|_| !pod.is_finished())?;
    let metadata: Metadata = serde_json::from_value(metadata(pod)).expect("it is metadata");
    Some(metadata.pod_brief(node))
}

pub(super) fn written(pod: &Pod) -> Value {
    // The fields that are passed over here are in the metadata.
    let Pod {
        name: _,
        uid: _,
        node,
        labels: _,
        owner: _,
        owner_api_version: _,
        controller_uid: _,
        started_at: _,
        detached: _,
        runs_to_completion,
        action: _,
        ignores_pdb: _,
        tied_to_node: _,
        phase,
        ready,
        ready_changed_at,
        has_no_probe,
        restarts,
        restarted_at,
        waiting_reason,
        unschedulable,
        created_at,
        stops_by: _,
        finished_at,
        was_killed,
        was_shut_down,
        grace,
        finalizers: _,
        priority,
        pre_stop_sleep,
        do_not_disrupt: _,
        protected_until: _,
        claims,
        ephemeral_claims,
        awaits_target_health,
        has_named_resource_claim,
        own_argo_annotations: _,
        local_data,
        host_paths,
        placement,
    } = pod;
    let claims = claims.iter().map(|claim| match claim.strip_prefix(&format!("{}-", pod.name.name)) {
        Some(volume) if ephemeral_claims.contains(claim) => json!({"name": volume, "ephemeral": {}}),
        _ => json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}}),
    });
    let volumes = claims.chain(local_data.then(|| json!({"name": "scratch", "emptyDir": {}})));
    let volumes =
        volumes.chain(host_paths.iter().map(|path| json!({"name": path, "hostPath": {"path": path}})));
    let mut spec = json!({
        "nodeName": node, "priority": priority, "terminationGracePeriodSeconds": grace.as_secs(),
        "restartPolicy": if *runs_to_completion { "Never" } else { "Always" },
        "readinessGates": awaits_target_health.then(|| [json!({"conditionType": "target-health.elbv2.k8s.aws/web"})]),
        "resourceClaims": has_named_resource_claim.then(|| [json!({"resourceClaimName": "gpu"})]),
        "volumes": Value::from_iter(volumes),
        "containers": [{
            "name": "app",
            "volumeMounts": Value::from_iter(host_paths.iter().map(|path| json!({"name": path}))),
            "readinessProbe": (!has_no_probe).then(|| json!({"tcpSocket": {"port": 8080}})),
            "lifecycle": {"preStop": pre_stop_sleep.map(|sleep| json!({"sleep": {"seconds": sleep.as_secs()}}))},
        }],
    });
    add_placement(&mut spec, placement);

    let is_ready = json!({"type": "Ready", "status": if *ready { "True" } else { "False" }, "lastTransitionTime": ready_changed_at});
    let is_unschedulable = unschedulable.as_ref().map(
        |why| json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": why}),
    );
    let state = match (finished_at, waiting_reason) {
        (Some(at), _) => {
            json!({"terminated": {"finishedAt": at, "exitCode": if *was_killed { 137 } else { 0 }}})
        }
        (None, Some(reason)) => json!({"waiting": {"reason": reason}}),
        (None, None) => json!({"running": {}}),
    };
    let last_state = json!({"terminated": restarted_at.map(|at| json!({"finishedAt": at, "exitCode": 1}))});
    json!({
        "metadata": metadata(pod),
        "spec": spec,
        "status": {
            "phase": format!("{phase:?}"), "reason": was_shut_down.then_some("Terminated"), "startTime": created_at,
            "conditions": Value::from_iter([is_ready].into_iter().chain(is_unschedulable)),
            "containerStatuses": [{"state": state, "lastState": last_state, "restartCount": restarts}],
        },
    })
}

fn metadata(pod: &Pod) -> Value {
    json!({
        "namespace": pod.name.namespace, "name": pod.name.name, "uid": pod.uid, "labels": pod.labels,
        "annotations": annotations(pod), "ownerReferences": controller(pod).map(|it| [it]),
        "creationTimestamp": pod.created_at, "deletionTimestamp": pod.stops_by, "finalizers": pod.finalizers,
    })
}

fn controller(pod: &Pod) -> Option<Value> {
    let owner = pod.owner.as_ref().filter(|_| pod.detached.is_none())?;
    let (kind, name) = match pod.labels.get(Detached::HASH_LABEL) {
        Some(hash) if owner.kind == "Deployment" => ("ReplicaSet", format!("{}-{hash}", owner.name)),
        _ => (owner.kind.as_str(), owner.name.clone()),
    };
    let (version, uid) = (&pod.owner_api_version, &pod.controller_uid);
    Some(json!({"apiVersion": version, "kind": kind, "name": name, "uid": uid, "controller": true}))
}

fn annotations(pod: &Pod) -> Labels {
    let protection = pod.do_not_disrupt.as_deref().map(|key| match pod.protected_until {
        Some(until) => (key, format!("{}s", until.duration_since(pod.created_at).as_secs())),
        None => (key, (!key.ends_with("safe-to-evict")).to_string()),
    });
    let all = [
        protection,
        pod.action.clone().map(|action| (ACTION_ANNOTATION, action)),
        pod.ignores_pdb.then(|| (IGNORE_PDB_ANNOTATION, "true".to_owned())),
        pod.detached.as_ref().map(|detached| (Detached::ANNOTATION, detached.to_string())),
        pod.tied_to_node.then(|| ("kubernetes.io/config.mirror", String::new())),
    ];
    let own = pod.own_argo_annotations.iter().map(|key| (key.as_str(), "Replace=true".to_owned()));
    all.into_iter().flatten().chain(own).map(|(key, value)| (key.to_owned(), value)).collect()
}

fn add_placement(spec: &mut Value, placement: &Placement) {
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    let Placement { node_selector, affinity, tolerations, requests, neighbours } = placement;
    let toleration = |Toleration { key, value, effect }: &Toleration| json!({"key": key, "operator": if value.is_some() { "Equal" } else { "Exists" }, "value": value, "effect": effect});
    spec["nodeSelector"] = json!(node_selector);
    spec["tolerations"] = tolerations.iter().map(toleration).collect();
    spec["containers"][0]["resources"]["requests"] = json!(quantities(requests));
    spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] =
        affinity.iter().map(expressions).collect();

    let Some(Neighbours { apart_from, beside, spread, unmodelled }) = neighbours.as_deref() else { return };
    let term = |PodsInDomain { selector, topology_key }: &PodsInDomain| json!({"labelSelector": expressions(selector), "topologyKey": topology_key});
    let constraint = |(domain, max_skew): &(PodsInDomain, u32)| {
        let mut constraint = term(domain);
        (constraint["maxSkew"], constraint["whenUnsatisfiable"]) = (json!(max_skew), json!("DoNotSchedule"));
        constraint
    };
    spec["affinity"]["podAntiAffinity"][REQUIRED] = apart_from.iter().map(term).collect();
    spec["affinity"]["podAffinity"][REQUIRED] = beside.iter().map(term).collect();
    spec["topologySpreadConstraints"] = spread.iter().map(constraint).collect();
    spec["schedulerName"] = json!(unmodelled.map(|_| "another"));
}

//! Pods, Deployments, PDBs and Retirements of the size that they have in production.

use offramp_core::{Timestamp, minutes};
use offramp_sandbox::{
    identity::{ACCOUNT_ID, REGION},
    real_size::{digest, image},
};
use serde_json::{Value, json};

const HASH: &str = "7c9d5b6f4d";
const UID: &str = "00000000-0000-4000-8000-000000000001";

fn a_day_ago() -> Timestamp {
    Timestamp::now() - minutes(24 * 60)
}

fn labels(app: &str) -> Value {
    json!({
        "app.kubernetes.io/name": app,
        "app.kubernetes.io/instance": "production",
        "app.kubernetes.io/version": "1.42.0",
        "app.kubernetes.io/managed-by": "Helm",
        "helm.sh/chart": "service-3.14.0",
    })
}

fn selector(app: &str) -> Value {
    json!({"matchLabels": {"app.kubernetes.io/name": app}})
}

fn template(app: &str) -> Value {
    let setting = |number| json!({"name": format!("SERVICE_SETTING_{number}"), "value": "https://api.internal.example.com"});
    let probe = json!({"httpGet": {"path": "/healthz", "port": "http"}});
    json!({
        "metadata": {
            "labels": labels(app),
            "annotations": {"checksum/config": digest(1), "prometheus.io/scrape": "true", "prometheus.io/port": "9090"},
        },
        "spec": {
            "serviceAccountName": "service",
            "securityContext": {"runAsNonRoot": true, "fsGroup": 1000},
            "containers": [{
                "name": "main",
                "image": format!("{}:v1.42.0", image(1)),
                "ports": [{"name": "http", "containerPort": 8080}, {"name": "metrics", "containerPort": 9090}],
                "env": Value::from_iter((0..10).map(setting)),
                "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "512Mi"}},
                "readinessProbe": probe,
                "livenessProbe": probe,
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
                "volumeMounts": [{"name": "config", "mountPath": "/etc/service"}],
            }],
            "volumes": [{"name": "config", "configMap": {"name": "service-config"}}],
        },
    })
}

/// Half of its pods may be down at once.
pub fn deployment(namespace: &str, app: &str, replicas: usize) -> Value {
    let condition = |(kind, reason)| {
        json!({
            "type": kind, "status": "True", "reason": reason, "message": "Deployment has minimum availability.",
            "lastUpdateTime": a_day_ago(), "lastTransitionTime": a_day_ago(),
        })
    };
    let conditions = [("Available", "MinimumReplicasAvailable"), ("Progressing", "NewReplicaSetAvailable")];
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment",
        "metadata": {"name": app, "namespace": namespace, "labels": labels(app)},
        "spec": {
            "replicas": replicas, "selector": selector(app), "template": template(app),
            "strategy": {"rollingUpdate": {"maxUnavailable": "50%"}},
        },
        "status": {
            "observedGeneration": 1, "replicas": replicas, "updatedReplicas": replicas, "readyReplicas": replicas,
            "availableReplicas": replicas, "conditions": conditions.map(condition),
        },
    })
}

/// It lets one pod go.
pub fn pdb(namespace: &str, app: &str, replicas: usize) -> Value {
    json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
        "metadata": {"name": app, "namespace": namespace, "labels": labels(app)},
        "spec": {"selector": selector(app), "maxUnavailable": 1},
        "status": {
            "observedGeneration": 1, "disruptionsAllowed": 1, "currentHealthy": replicas,
            "desiredHealthy": replicas - 1, "expectedPods": replicas,
        },
    })
}

/// A Ready pod of a ReplicaSet or a DaemonSet, with the tokens that admission adds on EKS.
pub fn pod(owner_kind: &str, namespace: &str, app: &str, suffix: &str, node: &str) -> Value {
    let (mut pod, since, owner) = (template(app), a_day_ago(), format!("{app}-{HASH}"));
    (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
    let metadata = &mut pod["metadata"];
    (metadata["name"], metadata["namespace"]) = (format!("{owner}-{suffix}").into(), namespace.into());
    metadata["generateName"] = format!("{owner}-").into();
    metadata["labels"]["pod-template-hash"] = HASH.into();
    metadata["ownerReferences"] =
        json!([{"apiVersion": "apps/v1", "kind": owner_kind, "name": owner, "uid": UID, "controller": true}]);

    let spec = &mut pod["spec"];
    spec["nodeName"] = node.into();
    let token = |audience| json!({"serviceAccountToken": {"audience": audience, "expirationSeconds": 86_400, "path": "token"}});
    let authority =
        json!({"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}});
    spec["volumes"] = json!([
        spec["volumes"][0],
        {"name": "aws-iam-token", "projected": {"sources": [token("sts.amazonaws.com")]}},
        {"name": "kube-api-access", "projected": {"sources": [token("kubernetes.default.svc"), authority]}},
    ]);
    let container = &mut spec["containers"][0];
    let mounts = json!([
        container["volumeMounts"][0],
        {"name": "aws-iam-token", "mountPath": "/var/run/secrets/eks.amazonaws.com/serviceaccount", "readOnly": true},
        {"name": "kube-api-access", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true},
    ]);
    container["volumeMounts"] = mounts.clone();
    container["env"][0] =
        json!({"name": "AWS_ROLE_ARN", "value": format!("arn:aws:iam::{ACCOUNT_ID}:role/service")});

    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": since}));
    let running = json!({
        "name": "main", "ready": true, "started": true, "restartCount": 0, "state": {"running": {"startedAt": since}},
        "image": container["image"], "imageID": format!("{}@{}", image(1), digest(1)),
        "containerID": format!("containerd://{:064x}", 1), "resources": container["resources"], "volumeMounts": mounts,
    });
    pod["status"] = json!({
        "phase": "Running", "startTime": since, "conditions": conditions, "containerStatuses": [running],
        "hostIP": "10.0.100.100", "hostIPs": [{"ip": "10.0.100.100"}],
        "podIP": "10.0.100.101", "podIPs": [{"ip": "10.0.100.101"}],
    });
    pod
}

/// The record of a scale-in that ended two hours ago, which is kept for a day.
pub fn finished_retirement(instance: &str, pods: usize) -> Value {
    let at = Timestamp::now() - minutes(120);
    let evicted = |number| {
        let app = format!("app-{number:05}");
        json!({
            "namespace": "team-000", "name": format!("{app}-{HASH}-x2k4p"), "uid": UID,
            "owner": {"kind": "Deployment", "name": app},
            "cause": "TerminateHook", "seenAt": at, "how": "Evicted", "endedAt": at,
        })
    };
    let kinds = ["CauseAdded", "Started", "Cordoned", "Evicting", "Drained", "HookAnswered", "Finished"];
    let entry = |(number, kind)| {
        json!({
            "number": number, "at": at, "kind": kind, "cause": "TerminateHook",
            "message": "the node was drained after its pods had been moved",
            "outcome": (kind == "Finished").then_some("Drained"),
        })
    };
    json!({
        "apiVersion": "offramp.internal/v1", "kind": "Retirement", "metadata": {"name": instance}, "spec": {},
        "status": {
            "phase": "Finished", "cause": "TerminateHook", "causes": [{"kind": "TerminateHook", "at": at}],
            "node": format!("{instance}.{REGION}.compute.internal"), "group": "group-1",
            "startedAt": at, "outcome": "Drained", "outcomeAt": at, "finishedAt": at, "notified": kinds.len(),
            "timeline": Value::from_iter((1..).zip(kinds).map(entry)),
            "pods": Value::from_iter((0..pods).map(evicted)),
        },
    })
}

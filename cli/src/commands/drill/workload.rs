//! The test pods and their PDB, in Offramp's own namespace.

use offramp_cluster::KubeCluster;
use offramp_core::{NAMESPACE, kubernetes::Pod};
use offramp_engine::Result;
use serde_json::json;

use super::names::DRILL_KEY;

/// With three on two nodes, one node has two, which the PDB lets go only in turn.
pub const REPLICAS: usize = 3;
const NAME: &str = "offramp-drill";

fn collections() -> [String; 2] {
    [
        format!("/apis/policy/v1/namespaces/{NAMESPACE}/poddisruptionbudgets"),
        format!("/apis/apps/v1/namespaces/{NAMESPACE}/deployments"),
    ]
}

pub fn is_test_pod(pod: &Pod) -> bool {
    pod.name.namespace == NAMESPACE && pod.labels.contains_key(DRILL_KEY)
}

/// The pods meet the restricted Pod Security Standard. No autoscaler has a node with their label to offer.
pub async fn create(cluster: &KubeCluster, image: &str) -> Result<()> {
    let (labels, size) = (json!({DRILL_KEY: "true"}), json!({"cpu": "10m", "memory": "32Mi"}));
    let (metadata, selector) = (json!({"name": NAME, "labels": labels}), json!({"matchLabels": labels}));
    let pdb = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata,
        "spec": {"selector": selector, "maxUnavailable": 1},
    });
    let container = json!({
        "name": "pause", "image": image, "resources": {"requests": size, "limits": size},
        "securityContext": {
            "runAsNonRoot": true, "runAsUser": 65535, "readOnlyRootFilesystem": true, "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    let template = json!({
        "metadata": {"labels": labels, "annotations": {"offramp/action": "Evict"}},
        "spec": {
            "nodeSelector": labels, "tolerations": [{"key": DRILL_KEY, "operator": "Exists"}],
            "automountServiceAccountToken": false, "terminationGracePeriodSeconds": 5, "containers": [container],
        },
    });
    let deployment = json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata,
        "spec": {"selector": selector, "replicas": REPLICAS, "template": template},
    });
    for (collection, object) in collections().into_iter().zip([pdb, deployment]) {
        cluster.create_object(collection, object).await?;
    }
    Ok(())
}

pub async fn delete(cluster: &KubeCluster) -> Result<()> {
    for collection in collections() {
        cluster.delete_object(format!("{collection}/{NAME}")).await?;
    }
    Ok(())
}

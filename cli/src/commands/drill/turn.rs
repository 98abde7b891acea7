//! One drill at a time. A running one renews a ConfigMap, which tells it from one that was killed.

use std::time::Duration;

use anyhow::Result;
use offramp_cluster::KubeCluster;
use offramp_core::{NAMESPACE, SignedDuration, Timestamp, seconds};
use serde_json::{Value, json};

use crate::exit::Problem;

const NAME: &str = "offramp-drill";
const RENEW_EVERY: Duration = Duration::from_secs(10);
const LASTS: SignedDuration = seconds(60);

fn collection() -> String {
    format!("/api/v1/namespaces/{NAMESPACE}/configmaps")
}

fn path() -> String {
    format!("{}/{NAME}", collection())
}

fn renewal() -> Value {
    json!({"metadata": {"name": NAME}, "data": {"renewedAt": Timestamp::now()}})
}

/// Fails if a drill is running. Returns the ConfigMap of one that did not finish.
pub async fn check(cluster: &KubeCluster) -> Result<Option<Value>> {
    let found = cluster.object_at(path()).await?;
    let renewed_at =
        found.as_ref().and_then(|it| it["data"]["renewedAt"].as_str()?.parse::<Timestamp>().ok());
    if renewed_at.is_some_and(|at| Timestamp::now().duration_since(at).abs() < LASTS) {
        let fix = "wait for it to end; if it was killed, try again in a minute";
        return Err(Problem::failure("another drill is running in this cluster", fix).into());
    }
    Ok(found)
}

/// Of two drills that start together, one gets a conflict.
pub async fn take(cluster: &KubeCluster) -> Result<()> {
    let mut renewal = renewal();
    match check(cluster).await? {
        None => cluster.create_object(collection(), renewal).await?,
        Some(stale) => {
            renewal["metadata"]["resourceVersion"] = stale["metadata"]["resourceVersion"].clone();
            cluster.patch_object(path(), renewal).await?;
        }
    }
    Ok(())
}

/// Keeps the turn while `work` runs.
pub async fn keep<T>(cluster: &KubeCluster, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    loop {
        let renew = async {
            tokio::time::sleep(RENEW_EVERY).await;
            // Several can fail before the turn is lost.
            let _ = cluster.patch_object(path(), renewal()).await;
        };
        tokio::select! {
            result = &mut work => return result,
            () = renew => {}
        }
    }
}

pub async fn release(cluster: &KubeCluster) -> offramp_engine::Result<()> {
    cluster.delete_object(path()).await
}

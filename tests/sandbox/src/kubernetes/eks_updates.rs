//! Does in the cluster what EKS's updates of managed node groups need: it cordons, and evicts within the PDBs.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use offramp_core::InstanceId;
use offramp_sim::{
    Account,
    account::{AccountState, EksDuty},
};
use serde_json::{Value, json};

use super::{Api, nodes::node_name};
use crate::workloads::{is_ready, name_of};

pub(crate) async fn serve_updates(api: Api, account: Arc<Account>) {
    loop {
        for (update, duty) in account.read(AccountState::eks_duties) {
            // Whatever fails is tried again, until the update runs out of patience.
            if do_duty(&api, &account, &duty).await.unwrap_or(false) {
                account.edit(|account| account.finish_duty(&update, &duty));
            }
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

/// Returns whether it is done.
async fn do_duty(api: &Api, account: &Account, duty: &EksDuty) -> Result<bool> {
    let name = |id: &InstanceId| account.read(|account| node_name(&account.machines[id].instance).to_owned());
    let path = |id: &InstanceId| format!("/api/v1/nodes/{}", name(id));
    match duty {
        EksDuty::AwaitReady(new) => {
            let mut are_ready = true;
            for id in new {
                are_ready &= is_ready(&api.get(&path(id)).await?);
            }
            Ok(are_ready)
        }
        EksDuty::Drain { old, next } => {
            for id in old {
                api.patch(&path(id), json!({"spec": {"unschedulable": true}})).await?;
            }
            let mut pods =
                api.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName={}", name(next))).await?;
            pods.retain(|pod| pod["metadata"]["ownerReferences"][0]["kind"] != "DaemonSet");
            for pod in &pods {
                // A PDB's refusal must not spare the other pods.
                let _ = evict(api, pod).await;
            }
            Ok(pods.is_empty())
        }
        EksDuty::Uncordon(old) => {
            for id in old {
                api.patch(&path(id), json!({"spec": {"unschedulable": null}})).await?;
            }
            Ok(true)
        }
    }
}

async fn evict(api: &Api, pod: &Value) -> Result<Value> {
    let (namespace, name) = (pod["metadata"]["namespace"].as_str().unwrap_or_default(), name_of(pod));
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    api.post(&format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction"), &eviction).await
}

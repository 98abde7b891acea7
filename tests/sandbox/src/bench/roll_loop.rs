//! The tight loop that a Roll is held against. It launches, drains, waits for the pods to settle and terminates, with
//! no canary, no pace and no record.

use std::{
    collections::BTreeSet,
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use offramp_core::InstanceId;
use offramp_sandbox::{
    Sandbox,
    sync::{PATIENCE, lock, until},
    workloads::{PODS, is_ready, is_stopping, name_of},
};
use serde_json::Value;
use tokio::time::sleep;

use super::{
    drainers::{Drainer, Notice, Race},
    roll::{BUDGET, POOL},
};

/// By default a pod serves 2 s after it is Ready, and has settled 30 s later.
pub const SETTLED_AFTER: Duration = Duration::from_secs(32);

pub async fn replace_all(s: &Sandbox, old: &[InstanceId]) -> Result<()> {
    let (race, taken) =
        (Race::new(s, Notice::TerminateHook)?, Mutex::new(BTreeSet::from_iter(old.iter().cloned())));
    let replace = async |id: &InstanceId| {
        s.account.edit(|account| account.set_desired(POOL, account.groups[POOL].group.desired + 1))?;
        until("a new node", async || {
            let booted = s.account.read(|account| {
                Vec::from_iter(
                    account.members_of(POOL).filter(|it| it.booted).map(|it| it.instance.id.clone()),
                )
            });
            Ok(booted.into_iter().find(|id| lock(&taken).insert(id.clone())))
        })
        .await?;
        s.nodes_settled().await?;
        let (before, moved) = (cached_pods(s).await?, s.pods_on(id).await?);
        race.start(Drainer::TightLoop, std::slice::from_ref(id)).await?;
        settle(s, &before, &moved).await?;
        anyhow::Ok(s.account.edit(|account| account.terminate_member(id, true))?)
    };
    stream::iter(old).map(Ok).try_for_each_concurrent(BUDGET, replace).await
}

async fn cached_pods(s: &Sandbox) -> Result<Vec<Value>> {
    s.api.list(&format!("{PODS}?resourceVersion=0")).await
}

/// Waits until each moved pod's workload has had a new pod Ready for long enough.
async fn settle(s: &Sandbox, before: &[Value], moved: &[Value]) -> Result<()> {
    let (known, start) = (BTreeSet::from_iter(before.iter().map(name_of)), Instant::now());
    let of_app = |pods: &[Value], pod: &Value| {
        pods.iter().filter(|it| it["metadata"]["labels"]["app"] == pod["metadata"]["labels"]["app"]).count()
    };
    while !moved.is_empty() {
        let mut new = cached_pods(s).await?;
        new.retain(|pod| !known.contains(name_of(pod)) && is_ready(pod) && !is_stopping(pod));
        if moved.iter().all(|pod| of_app(&new, pod) >= of_app(moved, pod)) {
            sleep(SETTLED_AFTER).await;
            break;
        }
        ensure!(start.elapsed() < PATIENCE, "the moved pods did not come back");
        sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

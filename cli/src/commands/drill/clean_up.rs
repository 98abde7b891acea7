//! Removes all that a drill made. It goes by names and tags alone, so it also removes what a killed drill left.

use anyhow::{Result, anyhow};
use offramp_core::{
    SignedDuration, Timestamp,
    fleet::summary::FLEET_LEASE,
    minutes,
    record::{Record, Retirement, SurgeBackups},
    seconds,
};
use offramp_engine::{ApiErrorKind, Cloud, Cluster, Resize};

use super::{
    copy,
    names::{DRILL_KEY, REASON, copy_name},
    scene::{Ground, POLL},
    workload,
};
use crate::connection::fleet::exists;

/// How long the test pods get to stop. Those on a dead node never do.
const PODS_STOP_WITHIN: SignedDuration = minutes(1);
const GONE_WITHIN: SignedDuration = minutes(15);
/// How long after a Retirement's end one of its wake-ups may still be in the queue, and bring it back.
const LAST_WAKE_UP_WITHIN: SignedDuration = seconds(20);
const SWEEP_EVERY: SignedDuration = seconds(10);

/// The pods go before their nodes, so that Offramp has no lost pod to report. A failure in the cluster does not keep
/// the instances running.
pub async fn remove_everything(ground: &Ground<'_>) -> Result<()> {
    let pods = remove_pods(ground).await;
    remove_group(ground).await?;
    copy::delete_template(ground.site).await?;
    pods?;
    remove_nodes(ground).await?;
    remove_records(ground).await
}

/// Repeats a step until it returns `true`. It outlasts any failure but a refusal.
async fn until(
    what: &str,
    within: SignedDuration,
    mut step: impl AsyncFnMut() -> offramp_engine::Result<bool>,
) -> Result<()> {
    let limit = Timestamp::now() + within;
    loop {
        match step().await {
            Ok(true) => return Ok(()),
            Err(error) if error.kind == ApiErrorKind::Refused || Timestamp::now() > limit => {
                return Err(error.into());
            }
            _ if Timestamp::now() > limit => return Err(anyhow!("{what}")),
            _ => tokio::time::sleep(POLL).await,
        }
    }
}

async fn records(ground: &Ground<'_>) -> offramp_engine::Result<Vec<Retirement>> {
    let (mut records, name) = (ground.cluster.retirements().await?, copy_name(&ground.site.name));
    records.retain(|record| match &record.status.group {
        Some(group) => *group == name,
        None => record.spec.reason.as_deref() == Some(REASON),
    });
    Ok(records)
}

async fn remove_pods(ground: &Ground<'_>) -> Result<()> {
    until("the test pods are still there", PODS_STOP_WITHIN, async || {
        // Otherwise Offramp would launch a replacement, or tell someone that it gave up.
        for record in records(ground).await? {
            if record.spec.requested_at.is_some() && record.status.outcome.is_none() {
                ground.cluster.cancel_retirement(&record.instance, Timestamp::now()).await?;
            }
        }
        workload::delete(&ground.cluster).await?;
        Ok(ground.look().await?.test_pods.is_empty())
    })
    .await
}

async fn remove_group(ground: &Ground<'_>) -> Result<()> {
    let (site, mut is_deleting) = (ground.site, false);
    until("the Auto Scaling group is still there", GONE_WITHIN, async || {
        let Some(group) = copy::find(site).await? else { return Ok(true) };
        if is_deleting || group.deleting {
            return Ok(false);
        }
        // Unless the nodes are known to hold nobody else's pod, they leave through the hook, and so are drained.
        if group.members.is_empty() || ground.look().await.is_ok_and(|scene| scene.strangers.is_empty()) {
            copy::delete_group(site, &group.name).await?;
            is_deleting = true;
        } else if group.desired > 0 {
            site.cloud().resize(&group.name, Resize { desired: Some(0), max: None }).await?;
        }
        Ok(false)
    })
    .await
}

/// EKS would delete these Nodes too, a minute or two later.
async fn remove_nodes(ground: &Ground<'_>) -> Result<()> {
    until("the test instances are still running", GONE_WITHIN, async || {
        let nodes = ground.cluster.nodes_matching(DRILL_KEY).await?;
        let ids = Vec::from_iter(nodes.iter().filter_map(|node| node.instance.clone()));
        if ground.site.cloud().instances(&ids).await?.iter().any(exists) {
            return Ok(false);
        }
        for node in nodes.iter().filter(|node| node.instance.is_some()) {
            ground.cluster.delete_node(node).await?;
        }
        Ok(true)
    })
    .await
}

/// A Retirement that is deleted while Offramp still works on it, or has a note of it on the Lease, comes back.
async fn remove_records(ground: &Ground<'_>) -> Result<()> {
    let mut swept_at = Timestamp::UNIX_EPOCH;
    until("Offramp has not finished with the test nodes' Retirements", minutes(6), async || {
        let records = records(ground).await?;
        let notes = ground.cluster.lease(FLEET_LEASE).await?.and_then(|lease| lease.surges);
        let notes = SurgeBackups::decode(notes.as_deref());
        let is_at_rest = |record: &&Retirement| {
            let has_just_ended =
                |at: Timestamp| Timestamp::now().duration_since(at).abs() < LAST_WAKE_UP_WITHIN;
            !record.status.is_active() && !record.status.finished_at.is_some_and(has_just_ended)
        };
        for record in records.iter().filter(is_at_rest) {
            if !notes.awaits_restoring(&Record::blank(record.instance.clone())) {
                ground.cluster.delete_retirement(record).await?;
            } else if Timestamp::now() > swept_at + SWEEP_EVERY {
                // This only saves waiting for the next one, which drops the note too.
                let _ = ground.sweep().await;
                swept_at = Timestamp::now();
            }
        }
        Ok(records.is_empty())
    })
    .await
}

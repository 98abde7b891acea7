//! Work that nothing would run again is waited for, and named if it is lost. No policy is set.

use anyhow::Result;
use offramp_core::{
    InstanceId,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{
    Sandbox,
    sync::until,
    workloads::{App, PODS, name_of},
};
use serde_json::json;

use crate::{
    cases::{hook_continues, hook_waits, is_cordoned, running_on},
    harness::{
        SWEEP_PAUSE, assert_names, blocker, given_up, scale_in, scenario_with_no_policy, schedule_event,
    },
};

/// Starts a Job with no retry on the only node, and returns the name of its pod.
async fn start_job(s: &Sandbox) -> Result<(InstanceId, String)> {
    let id = s.add_attached_group("workers", 1).await?.remove(0);
    s.api.create(App::new("report").job(0)).await?;
    Ok((id, name_of(&s.ready_pods("report", 1).await?[0]).into()))
}

/// The Job succeeds, which it cannot if its pod has been evicted.
async fn finish_job(s: &Sandbox, pod: &str) -> Result<()> {
    s.api.patch(&format!("{PODS}/{pod}/status"), json!({"status": {"phase": "Succeeded"}})).await?;
    let status = until("the Job's end", async || {
        let status = s.api.get("/apis/batch/v1/namespaces/default/jobs/report").await?["status"].take();
        Ok(Some(status).filter(|status| {
            status["conditions"].is_array() && status["uncountedTerminatedPods"] == json!({})
        }))
    })
    .await?;
    assert!(status["succeeded"] == 1 && status["failed"].is_null(), "{status}");
    assert_eq!(s.evictions()?.len(), 0);
    Ok(())
}

async fn start_bare_pod(s: &Sandbox) -> Result<InstanceId> {
    let id = s.add_attached_group("workers", 2).await?.remove(0);
    s.api.create(App::new("notebook").pod("notebook", &s.node_name(&id))).await?;
    s.ready_pods("notebook", 1).await.map(|_| id)
}

#[test]
fn a_health_notice_waits_for_a_job_with_no_retry() {
    scenario_with_no_policy(async |s| {
        let (id, pod) = &start_job(s).await?;
        schedule_event(s, id, "instance-retirement");
        s.keep_sweeping(SWEEP_PAUSE);
        assert_names(&blocker(s, id, Reason::PodCompleting).await?.problem(), &[pod]);
        assert!(s.is_running(id));
        finish_job(s, pod).await?;
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        Ok(())
    });
}

#[test]
fn a_hook_waits_for_a_job_with_no_retry() {
    scenario_with_no_policy(async |s| {
        let (id, pod) = &start_job(s).await?;
        scale_in(s, id)?;
        hook_waits(s, id, Reason::PodCompleting).await?;
        finish_job(s, pod).await?;
        hook_continues(s, id).await?;
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        Ok(())
    });
}

#[test]
fn a_health_notice_gives_up_rather_than_end_a_bare_pod() {
    scenario_with_no_policy(async |s| {
        let id = &start_bare_pod(s).await?;
        schedule_event(s, id, "instance-retirement");
        s.keep_sweeping(SWEEP_PAUSE);
        assert_names(&given_up(s, id).await?, &["default/notebook", "no controller"]);
        assert!(s.is_running(id) && !is_cordoned(s, id).await?);
        assert_eq!((running_on(s, id).await?, s.capacity("workers").2), (vec!["notebook".into()], 0));
        Ok(())
    });
}

#[test]
fn a_hook_that_ends_a_bare_pod_is_forced_and_names_it() {
    scenario_with_no_policy(async |s| {
        let id = &start_bare_pod(s).await?;
        scale_in(s, id)?;
        assert_eq!(s.outcome(id).await?, Outcome::Forced);
        assert_names(&s.retirement(id).await?.unwrap_or_default().message, &["default/notebook"]);
        assert_eq!(s.pods_of("notebook").await?.len(), 0);
        Ok(())
    });
}

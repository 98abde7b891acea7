//! The morning after.

use offramp_core::minutes;
use offramp_sandbox::{
    sync::until,
    workloads::{App, name_of},
};
use serde_json::json;

use crate::harness::{SWEEP_PAUSE, age, assert_names, request_retirement, scenario};

#[test]
fn a_restart_is_explained_by_either_pods_name_before_and_after_its_record_is_archived() {
    scenario(async |s| {
        s.set_policy(json!({"history": {"keepFor": "30d"}})).await?;
        let id = &s.add_attached_group("workers", 2).await?[0];
        s.deploy_on(id, App::new("web"), 1).await?;
        let old = name_of(&s.pods_of("web").await?[0]).to_owned();
        s.keep_sweeping(SWEEP_PAUSE);
        request_retirement(s, id).await?;
        s.outcome(id).await?;
        let new = name_of(&s.ready_pods("web", 1).await?[0]).to_owned();

        let facts = [&*old, "evicted at", "manual request", "Ready again after", id.as_str()];
        for name in [&old, &new] {
            assert_names(&s.offramp(&format!("history --pod default/{name}")).await?.exiting(0)?, &facts);
        }
        assert_names(&s.offramp("status").await?.stdout, &["GROUP", "workers"]);

        // No wake-up is ten days late, and one that found no record would begin another.
        s.idle().await?;
        age(s, id, minutes(10 * 24 * 60)).await?;
        until("the record to be archived", async || Ok(s.retirement(id).await?.is_none().then_some(())))
            .await?;
        assert_names(&s.offramp("history --workload web").await?.exiting(0)?, &facts);
        let fortnight = s.offramp("history --group workers --since 14d -o json").await?.json()?;
        assert_eq!(
            fortnight["summary"]["outcomes"],
            json!([{"cause": "Manual", "outcome": "Drained", "count": 1}])
        );
        assert_eq!(s.offramp("history --since 1d -o json").await?.json()?["retirements"], json!([]));
        Ok(())
    });
}

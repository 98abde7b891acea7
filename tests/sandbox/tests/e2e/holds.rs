//! Another party's hold on a node's drain or termination.

use anyhow::Result;
use offramp_core::{
    InstanceId, minutes,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{Sandbox, sync::until};
use serde_json::json;

use crate::{
    cases::{
        fill, fire_hook, hook_continues, hook_waits, is_cordoned, leave, one_node_each, running_on, stay,
        until_running_on,
    },
    harness::{SWEEP_PAUSE, age, assert_names, blocker, request_retirement, scenario},
};

/// Nodes with a pod each: one whose drain is held, one whose termination is, and one that nobody will release.
async fn held_nodes(s: &Sandbox) -> Result<[InstanceId; 3]> {
    let ids = one_node_each(s, ["drain", "terminate", "forgotten"].map(|group| (group, json!({})))).await?;
    fill(s, &ids).await?;
    for (id, step) in ids.iter().zip(["drain", "terminate", "drain"]) {
        s.kubectl(&format!("annotate node {} hold.offramp/shards={step}", s.node_name(id)))
            .await?
            .exiting(0)?;
    }
    Ok(ids)
}

async fn release(s: &Sandbox, id: &InstanceId) -> Result<()> {
    s.kubectl(&format!("annotate node {} hold.offramp/shards-", s.node_name(id))).await?.exiting(0).map(drop)
}

#[test]
fn a_voluntary_retirement_waits_for_each_hold_and_gives_up_on_one_that_stays() {
    scenario(async |s| {
        let ids = held_nodes(s).await?;
        let [drain, terminate, forgotten] = &ids;
        for id in &ids {
            request_retirement(s, id).await?;
        }
        s.keep_sweeping(SWEEP_PAUSE);

        until_running_on(s, terminate, &[]).await?;
        assert_names(&blocker(s, terminate, Reason::Held).await?.problem(), &["hold.offramp/shards"]);
        stay(s, &[drain, forgotten], Reason::Held).await?;
        assert_eq!((s.capacity("drain"), running_on(s, drain).await?), ((2, 2, 1), vec!["drain".into()]));

        age(s, forgotten, minutes(61)).await?;
        assert_eq!(s.outcome(forgotten).await?, Outcome::GaveUp);
        until("its replacement to go", async || Ok((s.capacity("forgotten").0 == 1).then_some(()))).await?;
        assert_eq!(running_on(s, forgotten).await?, ["forgotten"]);
        assert!(!is_cordoned(s, drain).await? && s.machine(terminate).actions().is_empty());
        assert!(ids.iter().all(|id| s.is_running(id)));

        release(s, drain).await?;
        release(s, terminate).await?;
        leave(s, &[drain, terminate]).await?;
        assert_eq!([s.outcome(drain).await?, s.outcome(terminate).await?], [Outcome::Drained; 2]);
        Ok(())
    });
}

#[test]
fn a_hook_waits_for_each_hold_as_far_as_its_deadline_allows() {
    scenario(async |s| {
        let ids = held_nodes(s).await?;
        let [drain, terminate, forgotten] = &ids;
        ids.iter().try_for_each(|id| fire_hook(s, id))?;

        until_running_on(s, terminate, &[]).await?;
        for id in &ids {
            hook_waits(s, id, Reason::Held).await?;
        }
        assert_eq!(running_on(s, forgotten).await?, ["forgotten"]);

        // Half of the hour is left for the evictions, and the answer waits for all but its end.
        age(s, forgotten, minutes(31)).await?;
        until_running_on(s, forgotten, &[]).await?;
        // The stopped pod's object lingers, and the deadline must not come before its end is seen.
        s.retirement_where(forgotten, "drained", |it| {
            it.drain.as_ref().is_some_and(|it| it.drained_at.is_some())
        })
        .await?;
        hook_waits(s, forgotten, Reason::Held).await?;
        age(s, forgotten, minutes(29)).await?;
        hook_continues(s, forgotten).await?;

        assert_eq!(running_on(s, drain).await?, ["drain"]);
        for id in [drain, terminate] {
            assert_eq!(s.hook_ending(id), None);
            release(s, id).await?;
            hook_continues(s, id).await?;
            assert_eq!(s.outcome(id).await?, Outcome::Drained);
        }
        Ok(())
    });
}

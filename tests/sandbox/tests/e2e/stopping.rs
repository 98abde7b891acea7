//! Stopping a retirement, and backing out of one.

use anyhow::Result;
use offramp_core::{
    InstanceId,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{Sandbox, kubernetes::READY_ONLY_ON, sync::until, workloads::App};
use serde_json::json;

use crate::{
    cases::is_cordoned,
    harness::{
        SWEEP_PAUSE, annotate, assert_names, blocker, keep_commands_from_sweeping, request_retirement,
        scenario, schedule_event,
    },
    neighbours::add_karpenter_node,
};

const HOLD: &str = "hold.offramp/test";

/// A roll has its replacement and stands just before the cordon. No sweep runs from here on.
async fn roll_about_to_drain(s: &Sandbox) -> Result<InstanceId> {
    keep_commands_from_sweeping(s);
    let id = s.add_attached_group("workers", 1).await?.remove(0);
    s.deploy_on(&id, App::new("web"), 2).await?;
    annotate(s, &id, HOLD, Some("drain")).await?;
    s.offramp("roll workers --all --yes --no-wait").await?.exiting(0)?;
    until("the roll to start its retirement", async || {
        s.sweep().await?;
        Ok(s.retirement(&id).await?.filter(|status| status.is_active()))
    })
    .await?;
    blocker(s, &id, Reason::Held).await?;
    Ok(id)
}

#[test]
fn an_aborted_roll_evicts_nothing_although_no_sweep_runs() {
    scenario(async |s| {
        let id = roll_about_to_drain(s).await?;
        s.offramp("roll workers --abort --yes --no-wait").await?.exiting(0)?;
        annotate(s, &id, HOLD, None).await?;
        assert_eq!(s.outcome(&id).await?, Outcome::Cancelled);
        until("the replacement to go", async || Ok((s.capacity("workers").0 == 1).then_some(()))).await?;
        assert_eq!((s.is_running(&id), is_cordoned(s, &id).await?, s.evictions()?.len()), (true, false, 0));
        Ok(())
    });
}

#[test]
fn a_pause_and_a_gate_each_hold_a_retirement_that_has_its_replacement() {
    scenario(async |s| {
        let id = roll_about_to_drain(s).await?;
        s.offramp("pause incident").await?.exiting(0)?;
        blocker(s, &id, Reason::HeldByPause).await?;
        annotate(s, &id, HOLD, None).await?;
        s.account.edit(|account| account.alarms.insert("5xx".into(), "ALARM".into()));
        s.set_policy(json!({"gates": [{"name": "errors", "cloudWatchAlarm": "5xx"}]})).await?;
        s.offramp("resume incident").await?.exiting(0)?;
        assert_names(&blocker(s, &id, Reason::GateClosed).await?.problem(), &["5xx is in ALARM"]);
        assert_eq!((is_cordoned(s, &id).await?, s.evictions()?.len()), (false, 0));

        s.account.edit(|account| account.alarms.insert("5xx".into(), "OK".into()));
        assert_eq!((s.outcome(&id).await?, s.capacity("workers").2), (Outcome::Drained, 1));
        Ok(())
    });
}

#[test]
fn a_back_out_takes_a_failing_pod_past_its_pdb_and_the_image_is_not_launched_again() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        let node = s.node_name(id);
        let ledger = App::new("ledger").annotated(READY_ONLY_ON, &node);
        let mut set = ledger.stateful_set();
        set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
        s.api.create(set).await?;
        let first = s.ready_pods("ledger", 1).await?.remove(0);
        // Only its successors have the label, so the PDB lets the first pod go and holds the next.
        let guarded = json!({"spec": {"template": {"metadata": {"labels": {"guarded": "true"}}}}});
        s.api.patch("/apis/apps/v1/namespaces/default/statefulsets/ledger", guarded).await?;
        let mut pdb = ledger.pdb(json!({"minAvailable": 1}));
        pdb["spec"]["selector"] = json!({"matchLabels": {"guarded": "true"}});
        s.api.create(pdb).await?;

        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp(&format!("retire {node} --yes --no-wait")).await?.exiting(0)?;
        assert_eq!(s.outcome(id).await?, Outcome::GaveUp);
        let bad = s.retirement(id).await?.and_then(|status| status.capacity?.replacement).unwrap();
        let back = s.ready_pods("ledger", 1).await?.remove(0);
        assert!(back["spec"]["nodeName"] == node && back["metadata"]["uid"] != first["metadata"]["uid"]);
        assert_eq!((s.outcome(&bad).await?, s.capacity("workers").0), (Outcome::Forced, 1));

        schedule_event(s, id, "instance-retirement");
        let held = blocker(s, id, Reason::ImageFailed).await?.to_string();
        assert_names(&held, &["StatefulSet default/ledger", &format!("`offramp retire {node}`")]);
        assert_eq!(s.capacity("workers").2, 1);
        Ok(())
    });
}

#[test]
fn karpenter_is_kept_off_a_drained_node_until_it_is_given_back() {
    const MARK: &str = "karpenter.sh/do-not-disrupt";
    scenario(async |s| {
        s.set("OFFRAMP_EXTRA_TAGS", "karpenter.sh/nodepool=general");
        let id = &add_karpenter_node(s, "general").await?;
        annotate(s, id, HOLD, Some("terminate")).await?;
        request_retirement(s, id).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        blocker(s, id, Reason::Held).await?;
        assert_eq!(s.node(id).await?["metadata"]["annotations"][MARK], "true");

        annotate(s, id, "offramp/retire", None).await?;
        assert_eq!(s.outcome(id).await?, Outcome::Cancelled);
        assert!(s.node(id).await?["metadata"]["annotations"][MARK].is_null());
        Ok(())
    });
}

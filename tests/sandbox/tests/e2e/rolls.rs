//! Rolling one group.

use std::time::Duration;

use anyhow::Result;
use offramp_sandbox::{
    RETIREMENTS, Sandbox, identity::CLUSTER, kubernetes::HOLD, sync::until, workloads::App,
};
use offramp_sim::account::ScalingGroup;
use serde_json::json;

use crate::harness::{ROLLS, SWEEP_PAUSE, assert_names, scenario};

/// Grows and shrinks a group for ever, each time as soon as its hooks have let go.
async fn churn(s: &Sandbox, group: &str) -> Result<()> {
    for size in [3, 1].into_iter().cycle() {
        s.account.edit(|account| account.set_desired(group, size))?;
        let members = || s.account.read(|account| account.members_of(group).count());
        until("the group's size", async || Ok((members() == size as usize).then_some(()))).await?;
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    Ok(())
}

#[test]
fn a_group_rolls_while_another_grows_and_shrinks() {
    scenario(async |s| {
        let old = s.add_group(ScalingGroup::attached("workers", CLUSTER, 3).limited(3, 3)).await?;
        s.add_group(ScalingGroup::attached("busy", CLUSTER, 1).limited(0, 10)).await?;
        let web = App::new("web").only_in("workers");
        s.api.create(web.deployment(6)).await?;
        s.add_pdb(web.pdb(json!({"maxUnavailable": 1})), 6).await?;
        s.account.edit(|account| account.publish_template_version("workers"));

        s.keep_sweeping(SWEEP_PAUSE);
        let plan = s.offramp("roll workers --dry-run").await?.exiting(0)?;
        assert_names(&plan, &old.iter().map(|id| id.as_str()).collect::<Vec<_>>());
        assert_eq!(s.api.list(ROLLS).await?.len(), 0);
        tokio::select! {
            rolled = s.offramp("roll workers --yes") => rolled?.exiting(0).map(drop)?,
            failed = churn(s, "busy") => failed?,
        }

        let status = &s.api.list(ROLLS).await?[0]["status"];
        assert_eq!((&status["phase"], &status["replaced"]), (&json!("Succeeded"), &json!(3)));
        assert!(old.iter().all(|id| !s.is_running(id)));
        assert_eq!(s.capacity("workers"), (3, 3, 3));
        assert!(s.capacity("busy").2 >= 2);
        s.ready_pods("web", 6).await?;
        until("no marks in the rolled group", async || {
            let marked = s.marked_nodes().await?;
            Ok(marked.iter().all(|node| node["metadata"]["labels"]["sandbox/group"] == "busy").then_some(()))
        })
        .await?;

        s.offramp("roll workers --yes").await?.exiting(0)?;
        assert_eq!(s.capacity("workers"), (3, 3, 3));
        Ok(())
    });
}

#[test]
fn a_roll_is_refused_during_an_instance_refresh() {
    scenario(async |s| {
        // With terminations suspended, the refresh cannot end.
        let mut group = ScalingGroup::attached("workers", CLUSTER, 1);
        group.group.suspended = vec!["Terminate".into()];
        group.refreshing = true;
        s.add_group(group).await?;
        s.api
            .create(json!({
                "apiVersion": "offramp.internal/v1", "kind": "Roll",
                "metadata": {"name": "by-hand"}, "spec": {"group": "workers", "all": true},
            }))
            .await?;
        s.sweep().await?;
        let status = &s.api.get(&format!("{ROLLS}/by-hand")).await?["status"];
        assert_eq!(status["phase"], "Refused");
        assert_names(&status["message"].to_string(), &["refresh"]);
        Ok(())
    });
}

#[test]
fn a_roll_is_paused_resumed_and_aborted_from_the_command_line() {
    scenario(async |s| {
        s.add_group(ScalingGroup::attached("workers", CLUSTER, 2).limited(2, 2)).await?;
        // With Offramp paused the roll runs and starts nothing, so each switch meets the same state.
        s.set_policy(json!({"paused": true})).await?;
        let plan = s.offramp("roll workers --all --yes --no-wait").await?.exiting(0)?;
        assert_names(&plan, &["MaxSize of 2 is raised"]);
        for (flag, phase) in [("--pause", "Paused"), ("--resume", "Running"), ("--abort", "Aborted")] {
            s.offramp(&format!("roll workers {flag} --yes --no-wait")).await?.exiting(0)?;
            until(phase, async || {
                s.sweep().await?;
                Ok((s.api.list(ROLLS).await?[0]["status"]["phase"] == phase).then_some(()))
            })
            .await?;
        }
        assert_eq!((s.capacity("workers"), s.marked_nodes().await?.len()), ((2, 2, 0), 0));
        Ok(())
    });
}

#[test]
fn replacements_boot_ahead_of_a_drain_as_far_as_the_policy_lets_them_and_an_abort_gives_them_back() {
    scenario(async |s| {
        let old = s.add_group(ScalingGroup::attached("workers", CLUSTER, 6)).await?;
        let held = App::new("held").annotated(HOLD, "true").with_grace(600).plainly_evicted();
        for id in &old[1..] {
            s.api.create(held.pod(id.as_str(), &s.node_name(id))).await?;
        }
        s.ready_pods("held", 5).await?;
        s.set_policy(json!({"replace": {"ahead": 1}})).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        let plan = s.offramp("roll workers --all --yes --no-wait").await?.exiting(0)?;
        assert_names(&plan, &["2 extra instances"]);

        // The canary has no pod. The next drain does not end, so no other gets its place.
        let until_extra = async |extra: usize| {
            until("the replacements to be Ready", async || {
                let records = s.api.list(RETIREMENTS).await?;
                let open = || records.iter().map(|it| &it["status"]).filter(|it| it["phase"] != "Finished");
                let is_draining = open().any(|it| it["drain"]["firstEvictionAt"].is_string());
                let ready = open().filter(|it| it["capacity"]["replacement"].is_string()).count();
                Ok((is_draining && ready >= extra).then_some(()))
            })
            .await?;
            s.sweep().await?;
            let nodes = s.api.list("/api/v1/nodes").await?;
            let cordoned = nodes.iter().filter(|node| node["spec"]["unschedulable"] == true).count();
            assert_eq!((s.capacity("workers").0 as usize, cordoned), (6 + extra, 1));
            anyhow::Ok(())
        };
        until_extra(2).await?;
        s.set_policy(json!({"replace": {"ahead": null}})).await?;
        until_extra(4).await?;

        s.offramp("roll workers --abort --yes --no-wait").await?.exiting(0)?;
        until("the spare nodes to go", async || Ok((s.capacity("workers").0 == 6).then_some(()))).await?;
        assert_eq!(old.iter().filter(|id| s.is_running(id)).count(), 5);
        Ok(())
    });
}

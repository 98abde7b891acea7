//! What runs on a machine comes to no avoidable harm, and harm is never recorded as a clean drain.

use anyhow::Result;
use offramp_core::{
    InstanceId, Timestamp,
    aws::HookResult,
    minutes,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{
    Sandbox,
    kubernetes::HOLD,
    sync::until,
    workloads::{App, is_stopping, name_of},
};
use serde_json::json;

use crate::harness::{SWEEP_PAUSE, assert_names, request_retirement, scale_in, scenario};

/// Sorts before the names that the sandbox gives.
const LIVE_NODE: &str = "again";

async fn outcome_reason(s: &Sandbox, id: &InstanceId) -> Result<String> {
    Ok(s.retirement(id).await?.and_then(|status| status.outcome_reason).unwrap_or_default())
}

#[test]
fn chosen_work_holds_for_a_local_volume_and_a_scale_in_names_it_as_lost() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 3).await?;
        let owners = [(&ids[0], "ledger"), (&ids[1], "mail")];
        for (id, name) in owners {
            s.add_local_claim(id, name).await?;
            let mut app = App::new(name);
            app.template["spec"]["volumes"] =
                json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
            s.api.create(app.stateful_set()).await?;
            s.ready_pods(name, 1).await?;
        }
        assert_names(&s.offramp("check").await?.exiting(1)?, &["Claim default/ledger", "Claim default/mail"]);

        s.account.edit(|account| {
            account.recommend_rebalance(&ids[0]);
            account.schedule_event(
                &ids[1..2],
                "instance-retirement",
                Timestamp::now() + minutes(14 * 24 * 60),
            );
        });
        s.keep_sweeping(SWEEP_PAUSE);
        for (id, name) in owners {
            let held = until("a blocker", async || {
                assert_eq!(s.evictions()?.len(), 0, "a pod with a local volume was evicted");
                Ok(s.retirement(id).await?.filter(|status| status.is_blocked_by(Reason::LocalVolume)))
            })
            .await?;
            assert_names(&held.message, &[&format!("default/{name}")]);
        }
        s.idle().await?;
        assert!(ids.iter().all(|id| s.is_running(id)) && s.evictions()?.is_empty());
        assert_eq!(s.capacity("workers"), (3, 6, 0));

        scale_in(s, &ids[0])?;
        assert_eq!(s.outcome(&ids[0]).await?, Outcome::Forced);
        assert_names(&outcome_reason(s, &ids[0]).await?, &["default/ledger"]);
        let explanation = s.offramp(&format!("explain {} -o json", ids[0])).await?.json()?;
        assert_names(&explanation["retirement"]["harm"]["lostVolumes"].to_string(), &["ledger"]);
        Ok(())
    });
}

/// As if its kubelet had last been heard of a quarter of an hour ago.
async fn backdate_silence(s: &Sandbox, id: &InstanceId) -> Result<()> {
    s.nodes_settled().await?;
    let silent =
        json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": Timestamp::now() - minutes(15)});
    let path = format!("/api/v1/nodes/{}/status", s.node_name(id));
    s.api.patch(&path, json!({"status": {"conditions": [silent]}})).await.map(drop)
}

/// Leaves the instance with a dead, empty Node and a live one that runs two pods.
async fn register_again(s: &Sandbox, id: &InstanceId) -> Result<()> {
    s.nodes.register_again(id, LIVE_NODE).await?;
    backdate_silence(s, id).await?;
    for name in ["web-1", "web-2"] {
        s.api
            .create(
                App::new("web").plainly_evicted().annotated(HOLD, "").with_grace(600).pod(name, LIVE_NODE),
            )
            .await?;
    }
    s.ready_pods("web", 2).await.map(drop)
}

#[test]
fn a_hook_is_held_until_the_live_one_of_two_nodes_is_drained() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 3).await?[0];
        register_again(s, id).await?;
        let plan = s.offramp(&format!("retire {} --dry-run -o json", s.node_name(id))).await?.json()?;
        assert_eq!((&plan["node"], &plan["check"]["pods"]), (&json!(LIVE_NODE), &json!(2)));

        scale_in(s, id)?;
        until("both pods to be told to stop", async || {
            assert_eq!(s.hook_ending(id), None, "the hook was answered with pods running");
            Ok(s.pods_of("web").await?.iter().all(is_stopping).then_some(()))
        })
        .await?;
        s.release("web-1").await?;
        let released_at = Timestamp::now();
        s.release("web-2").await?;
        let (result, answered_at) = s.hook_answer(id).await?;
        assert!(result == HookResult::Continue && answered_at > released_at);
        assert_eq!((s.outcome(id).await?, s.pods_of("web").await?.len()), (Outcome::Drained, 0));
        Ok(())
    });
}

#[test]
fn repair_spares_an_instance_with_a_live_node_and_replaces_a_dead_one() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 3).await?;
        s.set_policy(json!({"repair": {"mode": "Act"}})).await?;
        register_again(s, &ids[0]).await?;
        for _ in 0..2 {
            s.sweep().await?;
            s.idle().await?;
        }
        assert!(s.is_running(&ids[0]), "an instance with a Ready node was terminated");
        assert_eq!(s.capacity("workers"), (3, 6, 0));

        s.nodes.kill_kubelet(&ids[1]);
        backdate_silence(s, &ids[1]).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        until("the dead instance to go", async || Ok((!s.is_running(&ids[1])).then_some(()))).await?;
        assert!(s.is_running(&ids[0]) && s.evictions()?.is_empty());
        s.ready_pods("web", 2).await.map(drop)
    });
}

#[test]
fn a_do_not_disrupt_job_that_a_scale_in_ends_is_named_and_is_no_clean_drain() {
    scenario(async |s| {
        let without_last_call = json!({"groups": ["patient"], "remedies": {"lastCall": false}});
        s.set_policy(json!({"drain": {"hookDeadline": "30s"}, "overrides": [without_last_call]})).await?;
        let mut jobs = Vec::new();
        for (group, outcome) in [("workers", Outcome::Forced), ("patient", Outcome::Undrained)] {
            let id = s.add_attached_group(group, 1).await?.remove(0);
            let mut template =
                App::new(group).only_in(group).annotated("karpenter.sh/do-not-disrupt", "true").template;
            template["spec"]["restartPolicy"] = "Never".into();
            let metadata = json!({"name": group, "namespace": "default"});
            s.api
                .create(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": template}}))
                .await?;
            jobs.push((id, name_of(&s.ready_pods(group, 1).await?[0]).to_owned(), outcome));
        }
        for (id, ..) in &jobs {
            scale_in(s, id)?;
        }
        for (id, pod, outcome) in &jobs {
            assert_eq!(s.outcome(id).await?, *outcome);
            assert_names(&outcome_reason(s, id).await?, &[pod]);
        }
        // Once the machine is shutting down, the annotation protects nothing.
        let (_, released_at) = s.hook_answer(&jobs[1].0).await?;
        assert!(
            s.evictions()?
                .iter()
                .all(|request| !request.uri.contains(&jobs[1].1) || request.at > released_at)
        );
        Ok(())
    });
}

#[test]
fn a_requested_retirement_backs_out_when_replicas_keep_coming_back_to_the_node() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 3).await?[0];
        s.set_policy(json!({"drain": {"giveUpAfter": "20s"}})).await?;
        let mut web = App::new("web");
        web.template["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        let web = s.deploy_on(id, web, 2).await?;
        s.add_pdb(web.pdb(json!({"minAvailable": 1})), 2).await?;

        request_retirement(s, id).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        let outcome = s.outcome(id).await?;
        assert!(s.is_running(id), "the instance was terminated under its replicas");
        assert_eq!(outcome, Outcome::GaveUp);
        assert_names(&s.offramp(&format!("explain {id}")).await?.exiting(0)?, &["Deployment web"]);
        assert_ne!(s.node(id).await?["spec"]["unschedulable"], true);
        s.ready_pods("web", 2).await.map(drop)
    });
}

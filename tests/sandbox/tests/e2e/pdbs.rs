//! Pods that will not go, and the ways past them.

use anyhow::Result;
use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    aws::HookResult,
    record::{EntryKind, Outcome, blocker::Reason},
    seconds,
};
use offramp_sandbox::{
    Sandbox,
    kubernetes::{CRASH_LOOP, HOLD},
    sync::until,
    workloads::{App, DEPLOYMENTS, PDBS, is_stopping, name_of},
};
use offramp_sim::account::Interruption;
use serde_json::json;

use crate::harness::{SWEEP_PAUSE, assert_names, blocker, pin_on, scale_in, scenario};

/// No function has written to any of these resources.
fn assert_untouched(s: &Sandbox, resources: &[&str]) -> Result<()> {
    for request in
        s.audit.requests()?.iter().filter(|request| request.is_write() && request.evicts().is_none())
    {
        assert!(!resources.iter().any(|resource| request.uri.contains(resource)), "{request:?}");
    }
    Ok(())
}

#[test]
fn a_pinned_replica_is_reported_and_nothing_is_edited() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        pin_on(s, id, App::new("ledger")).await?;

        scale_in(s, id)?;
        let blocker = blocker(s, id, Reason::PdbNeverAllows).await?;
        assert_names(&blocker.problem(), &["default/ledger-", "Deployment ledger", "minAvailable: 1"]);
        assert!(blocker.next.is_some() && blocker.fix().is_some());
        assert_eq!(s.hook_ending(id), None);
        assert_untouched(s, &["/poddisruptionbudgets", "/deployments", "/pods"])?;

        s.api.patch(&format!("{DEPLOYMENTS}/ledger"), json!({"spec": {"replicas": 2}})).await?;
        assert_eq!(s.hook_answer(id).await?.0, HookResult::Continue);
        Ok(())
    });
}

#[test]
fn an_extra_replica_frees_a_pinned_pod_although_an_operator_recreates_its_pdb() {
    scenario(async |s| {
        s.install("--extra-replica").await?;
        s.set_policy(json!({"remedies": {"extraReplica": true}})).await?;
        let ids = s.add_attached_group("workers", 3).await?;
        let (id, unsafe_one) = (&ids[0], &ids[1]);
        pin_on(s, id, App::new("ledger")).await?;
        pin_on(s, unsafe_one, App::new("recreated")).await?;
        s.api
            .patch(
                &format!("{DEPLOYMENTS}/recreated"),
                json!({"spec": {"strategy": {"type": "Recreate", "rollingUpdate": null}}}),
            )
            .await?;

        let (api, pdb) = (s.api.clone(), App::new("ledger").pdb(json!({"minAvailable": 1})));
        s.in_background(async move {
            loop {
                let _ = api.create(pdb.clone()).await;
                tokio::time::sleep(std::time::Duration::from_millis(300)).await;
            }
        });
        // Deleting the PDB, as people try first, does not last.
        s.api.delete(&format!("{PDBS}/ledger")).await?;
        until("the PDB to be back", async || {
            Ok(s.api
                .find(&format!("{PDBS}/ledger"))
                .await?
                .filter(|pdb| pdb["status"]["currentHealthy"] == 1))
        })
        .await?;

        scale_in(s, unsafe_one)?;
        s.retirement_where(unsafe_one, "the refusal", |status| {
            status.timeline.iter().any(|entry| entry.message.contains("Recreate"))
        })
        .await?;
        scale_in(s, id)?;
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        s.ready_pods("ledger", 1).await?;
        let deployment = s.api.get(&format!("{DEPLOYMENTS}/ledger")).await?;
        assert_eq!(deployment["spec"]["replicas"], 1);
        assert!(!deployment["metadata"]["annotations"].to_string().contains("offramp/"));

        let writes =
            s.audit.requests()?.into_iter().filter(|request| request.is_write() && request.code() == 200);
        assert_eq!(writes.filter(|request| request.uri.contains("/deployments/")).count(), 2);
        assert_untouched(s, &["/poddisruptionbudgets", "/deployments/recreated", "/pods"])
    });
}

#[test]
fn crash_looping_pods_are_named_and_deleted_only_if_the_policy_says_so() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        let (node, app) = (s.node_name(id), App::new("broken"));
        for name in ["broken-1", "broken-2"] {
            s.api.create(app.clone().annotated(CRASH_LOOP, "").pod(name, &node)).await?;
        }
        s.api.create(app.pod("healthy", &node)).await?;
        until("all three to run", async || {
            Ok(s.pods_on(id).await?.iter().all(|pod| pod["status"]["phase"] == "Running").then_some(()))
        })
        .await?;
        s.add_pdb(app.pdb(json!({"minAvailable": 2})), 1).await?;

        scale_in(s, id)?;
        let fix = blocker(s, id, Reason::PdbHeldByUnreadyPods).await?.fix().unwrap_or_default();
        assert_names(&fix, &["unhealthyPodEvictionPolicy"]);
        assert_untouched(s, &["/pods"])?;

        s.set_policy(json!({"remedies": {"deleteUnreadyAfter": "2s"}})).await?;
        let left =
            until("one pod", async || Ok(Some(s.pods_on(id).await?).filter(|pods| pods.len() <= 1))).await?;
        assert_eq!((name_of(&left[0]), is_stopping(&left[0])), ("healthy", false));
        assert_eq!(s.hook_ending(id), None);
        Ok(())
    });
}

fn spot_notice(id: &InstanceId, at: Timestamp) -> serde_json::Value {
    json!({
        "source": "aws.ec2", "detail-type": "EC2 Spot Instance Interruption Warning", "time": at,
        "detail": {"instance-id": id, "instance-action": "terminate"},
    })
}

#[test]
fn last_call_deletes_a_held_pod_gracefully_unless_it_is_switched_off() {
    scenario(async |s| {
        s.set_policy(json!({"overrides": [{"groups": ["strict"], "remedies": {"lastCall": false}}]})).await?;
        let id = &s.add_attached_group("workers", 1).await?[0];
        let strict = &s.add_attached_group("strict", 1).await?[0];
        let app = App::new("ledger").with_grace(60).annotated(HOLD, "");
        s.api.create(app.pod("ledger", &s.node_name(id))).await?;
        s.api.create(app.pod("vault", &s.node_name(strict))).await?;
        s.add_pdb(app.pdb(json!({"minAvailable": 2})), 2).await?;

        // Both notices were delayed, the strict group's so long that its last call would come first.
        let noticed_at = Timestamp::from_second(Timestamp::now().as_second() - 55)?;
        s.send([spot_notice(strict, noticed_at - seconds(10)), spot_notice(id, noticed_at)]);
        s.retirement_where(id, "the notice", |status| status.has(CauseKind::Spot)).await?;
        scale_in(s, id)?;

        let grace = s.stopping_pod("ledger").await?["metadata"]["deletionGracePeriodSeconds"].as_i64();
        assert!(grace.is_some_and(|grace| (1..=60).contains(&grace)), "{grace:?}");
        let status = s
            .retirement_where(id, "the hook and the bypass", |status| {
                status.has(CauseKind::TerminateHook)
                    && status.timeline.iter().any(|entry| entry.kind == EntryKind::Forced)
            })
            .await?;
        assert_eq!(status.deadline, Some(noticed_at + seconds(120)));
        s.release("ledger").await?;
        assert_eq!(s.outcome(id).await?, Outcome::Forced);
        assert_untouched(s, &["/pods/vault", "/poddisruptionbudgets"])
    });
}

#[test]
fn a_marked_pod_defers_a_roll_holds_a_hook_and_yields_to_spot() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        s.account.edit(|account| {
            let hooks = account.groups.values_mut().flat_map(|group| &mut group.hooks);
            hooks.for_each(|hook| hook.heartbeat_timeout = seconds(60));
        });
        let marks = [
            ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
            ("karpenter.sh/do-not-disrupt", "true"),
        ];
        for (name, (key, value)) in ["job-1", "job-2"].into_iter().zip(marks) {
            s.api.create(App::new("job").annotated(key, value).pod(name, &s.node_name(id))).await?;
        }
        s.ready_pods("job", 2).await?;

        let roll = json!({
            "apiVersion": "offramp.internal/v1", "kind": "Roll",
            "metadata": {"name": "workers"}, "spec": {"group": "workers", "all": true},
        });
        s.api.create(roll).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        blocker(s, id, Reason::DoNotDisrupt).await?;

        s.account.edit(|account| account.terminate_member(id, false))?;
        s.retirement_where(id, "both pods to hold the hook", |status| {
            let held = status.blockers.iter().filter(|blocker| blocker.reason == Reason::DoNotDisrupt);
            status.has(CauseKind::TerminateHook) && status.drain.is_some() && held.count() == 2
        })
        .await?;
        until("a heartbeat", async || Ok(s.machine(id).actions()[0].heartbeats.first().copied())).await?;
        assert_eq!(s.evictions()?.len(), 0);

        s.account.edit(|account| account.interrupt(id, Interruption::Spot));
        assert_eq!(s.hook_answer(id).await?.0, HookResult::Continue);
        assert_eq!(s.pods_of("job").await?.len(), 0);
        Ok(())
    });
}

#[test]
fn an_annotated_pod_is_deleted_past_its_pdb_on_the_record() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        crate::harness::pin_on(s, id, App::new("ledger")).await?;
        let pod = offramp_sandbox::workloads::name_of(&s.pods_of("ledger").await?[0]).to_owned();
        scale_in(s, id)?;
        blocker(s, id, Reason::PdbNeverAllows).await?;
        s.kubectl(&format!("annotate pod {pod} offramp/ignore-pdb=true")).await?.exiting(0)?;
        assert_eq!(s.outcome(id).await?, Outcome::Forced);
        let explained = s.offramp(&format!("explain {id}")).await?.exiting(0)?;
        crate::harness::assert_names(
            &explained,
            &["offramp/ignore-pdb", &format!("past their PDB: default/{pod}")],
        );
        Ok(())
    });
}

//! The waits of a drain, each beside a node that has the default, and the ways to replace a node.

use anyhow::Result;
use offramp_core::{
    InstanceId,
    record::{Outcome, blocker::Reason},
    seconds,
};
use offramp_sandbox::{
    Sandbox,
    sync::until,
    workloads::{App, DEPLOYMENTS},
};
use serde_json::json;

use crate::{
    cases::{
        fill, fire_hook, group_of, hook_continues, hook_waits, is_cordoned, leave, one_node_each,
        override_each, run_beside, running_on, stay, until_running_on, until_tainted,
    },
    harness::{SWEEP_PAUSE, blocker, patch_node, pin_on, request_retirement, scenario},
};

/// Runs a pod whose volume never detaches.
async fn attach_volume(s: &Sandbox, id: &InstanceId) -> Result<()> {
    let name = group_of(s, id);
    s.add_zonal_claim(&s.machine(id).instance.zone, &name).await?;
    s.api
        .create(json!({
            "apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": name},
            "spec": {"attacher": "ebs", "nodeName": s.node_name(id), "source": {"persistentVolumeName": name}},
        }))
        .await?;
    let mut app = App::new(&name);
    app.template["spec"]["volumes"] = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    run_beside(s, id, app).await.map(drop)
}

#[test]
fn a_hook_waits_for_volumes_dead_nodes_and_log_agents_as_long_as_the_policy_says() {
    scenario(async |s| {
        let drain = |field: &str, value| json!({"drain": {field: value}});
        let ids = one_node_each(
            s,
            [
                ("flushing", drain("flushDelay", "30m")),
                ("dead", drain("deadNodeTimeout", "30m")),
                ("dead-briefly", drain("deadNodeTimeout", "1s")),
                ("attached", drain("volumeTimeout", "30m")),
                ("attached-briefly", drain("volumeTimeout", "1s")),
            ],
        )
        .await?;
        let [flushing, dead, dead_briefly, attached, attached_briefly] = &ids;
        fill(s, &ids[..3]).await?;
        attach_volume(s, attached).await?;
        attach_volume(s, attached_briefly).await?;
        [dead, dead_briefly].iter().for_each(|id| s.nodes.kill_kubelet(id));
        s.nodes_settled().await?;
        ids.iter().try_for_each(|id| fire_hook(s, id))?;

        for (long, short, reason, outcome) in [
            (attached, attached_briefly, Reason::VolumeAttached, Outcome::Drained),
            (dead, dead_briefly, Reason::KubeletDead, Outcome::Forced),
        ] {
            hook_continues(s, short).await?;
            assert_eq!(s.outcome(short).await?, outcome);
            hook_waits(s, long, reason).await?;
            let waited = s
                .retirement(short)
                .await?
                .and_then(|it| Some(it.finished_at?.duration_since(it.started_at?)));
            assert!(waited.is_some_and(|waited| waited < seconds(110)), "the default applied: {waited:?}");
        }
        hook_waits(s, flushing, Reason::FlushDelay).await?;
        assert_eq!(s.pods_on(flushing).await?.len(), 0);
        s.api.delete("/apis/storage.k8s.io/v1/volumeattachments").await
    });
}

#[test]
fn a_hook_waits_for_a_load_balancer_as_long_as_the_policy_says() {
    scenario(async |s| {
        let ids = one_node_each(
            s,
            [
                ("patient", json!({})),
                ("evicting", json!({"traffic": {"stopTimeout": "1s"}})),
                ("leaving", json!({"traffic": {"stopTimeout": "1s", "deregisterTimeout": "2s"}})),
            ],
        )
        .await?;
        let [patient, evicting, leaving] = &ids;
        fill(s, &ids).await?;
        // No controller takes the targets out.
        s.account.edit(|account| {
            account.add_target_group("ingress", seconds(300));
            account
                .target_groups
                .values_mut()
                .for_each(|group| ids.iter().for_each(|id| group.add_healthy(id)));
        });
        ids.iter().try_for_each(|id| fire_hook(s, id))?;

        hook_continues(s, leaving).await?;
        until_running_on(s, evicting, &[]).await?;
        hook_waits(s, evicting, Reason::TargetDraining).await?;
        hook_waits(s, patient, Reason::TrafficStopping).await?;
        assert_eq!(running_on(s, patient).await?, ["patient"]);
        Ok(())
    });
}

#[test]
fn a_group_may_drain_first_or_discard_its_local_volumes() {
    scenario(async |s| {
        let ids = one_node_each(
            s,
            [
                ("drain-first", json!({"replace": {"strategy": "DrainFirst"}})),
                ("caches", json!({"drain": {"localVolumes": "Discard"}})),
                ("databases", json!({})),
            ],
        )
        .await?;
        let [drain_first, caches, databases] = &ids;
        s.add_local_claim(caches, "cache").await?;
        s.add_local_claim(databases, "ledger").await?;
        s.deploy_on(drain_first, App::new("web"), 1).await?;
        // A retirement that waited for a replacement would never end.
        s.account.edit(|account| account.groups.get_mut("drain-first").unwrap().broken_image = true);
        request_retirement(s, drain_first).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        leave(s, &[drain_first]).await?;
        until("the group's own launch", async || Ok((s.capacity("drain-first") == (1, 2, 1)).then_some(())))
            .await?;

        request_retirement(s, caches).await?;
        request_retirement(s, databases).await?;
        leave(s, &[caches]).await?;
        stay(s, &[databases], Reason::LocalVolume).await
    });
}

#[test]
fn someone_elses_drain_is_assisted_only_where_the_policy_says_so() {
    scenario(async |s| {
        s.install("--extra-replica").await?;
        let remedies = |assist| json!({"remedies": {"extraReplica": true, "assistOtherDrains": assist}});
        let cases = [("assisted", remedies(true)), ("reported", remedies(false))];
        override_each(s, &cases).await?;
        let mut ids = Vec::new();
        for (group, _) in cases {
            let id = s.add_attached_group(group, 2).await?.remove(0);
            pin_on(s, &id, App::new(group).only_in(group)).await?;
            patch_node(s, &id, json!({"spec": {"unschedulable": true}})).await?;
            ids.push(id);
        }
        s.keep_sweeping(SWEEP_PAUSE);

        until_running_on(s, &ids[0], &[]).await?;
        s.outcome(&ids[0]).await?;
        s.ready_pods("assisted", 1).await?;
        assert!(s.is_running(&ids[0]) && is_cordoned(s, &ids[0]).await?);
        blocker(s, &ids[1], Reason::PdbNeverAllows).await?;
        assert_eq!(s.api.get(&format!("{DEPLOYMENTS}/reported")).await?["metadata"]["generation"], 1);
        Ok(())
    });
}

#[test]
fn a_node_is_out_of_service_for_as_long_as_its_instance_is_stopped() {
    const TAINT: &str = "node.kubernetes.io/out-of-service";
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        attach_volume(s, id).await?;
        s.account.edit(|account| {
            account.timings.health_check = seconds(3600);
            account.stop_instance(id)
        })?;
        until_tainted(s, id, TAINT).await?;
        s.outcome(id).await?;

        s.account.edit(|account| account.start_instance(id))?;
        s.keep_sweeping(SWEEP_PAUSE);
        until("the node to be back", async || Ok(s.marked_nodes().await?.is_empty().then_some(()))).await?;
        assert!(!s.node(id).await?["spec"].to_string().contains(TAINT));
        s.api.delete("/apis/storage.k8s.io/v1/volumeattachments").await
    });
}

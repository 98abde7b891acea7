//! The tags, labels and taints of aws-node-termination-handler, Karpenter and EKS.

use anyhow::Result;
use offramp_core::{InstanceId, aws::Transition, record::blocker::Reason};
use offramp_sandbox::{Sandbox, identity::CLUSTER, sync::until, workloads::App};
use offramp_sim::{
    account::{Hook, ScalingGroup, ZONES},
    labels,
};
use serde_json::json;

use crate::{
    cases::{create, fire_hook, hook_continues, override_each, stay, until_tainted},
    harness::{
        ROLLS, SWEEP_PAUSE, annotate, assert_names, patch_node, scenario, schedule_event, spoiling_scenario,
    },
};

#[test]
fn nths_tag_and_hook_stand_for_ours_beside_any_tag_of_the_cluster() {
    const NTH: &str = "aws-node-termination-handler/managed";
    scenario(async |s| {
        s.set("OFFRAMP_EXTRA_TAGS", NTH);
        s.set("OFFRAMP_HOOKS", "offramp-terminate,nth-terminate");
        let add = async |name: &str, tags: &[(&str, &str)], hook| {
            let group = ScalingGroup::plain(name, 1).with_hook(Hook::new(hook, Transition::Terminate));
            let group = tags.iter().fold(group, |group, (key, value)| group.tagged(key, value));
            let id = s.add_group(group).await?.remove(0);
            fire_hook(s, &id).map(|()| id)
        };
        let (nth, ours) = ((NTH, "true"), ("eks:cluster-name", CLUSTER));
        let left_alone = [
            add("no-cluster", &[nth], "nth-terminate").await?,
            add("no-extra-tag", &[ours], "nth-terminate").await?,
            add("other-cluster", &[nth, ("eks:cluster-name", "another")], "nth-terminate").await?,
            add("other-hook", &[nth, ours], "backup").await?,
        ];
        let keyed = format!("kubernetes.io/cluster/{CLUSTER}");
        for (number, key) in
            [&keyed, "eks:cluster-name", "aws:eks:cluster-name", "eks:eks-cluster-name"].iter().enumerate()
        {
            hook_continues(
                s,
                &add(&format!("ours-{number}"), &[nth, (key, CLUSTER)], "nth-terminate").await?,
            )
            .await?;
        }
        s.sweep().await?;
        assert!(left_alone.iter().all(|id| s.hook_ending(id).is_none()));
        Ok(())
    });
}

#[test]
fn nths_taints_and_event_reasons_can_be_kept() {
    scenario(async |s| {
        s.set_policy(json!({"nthCompatibility": true})).await?;
        let id = &s.add_attached_group("workers", 1).await?[0];
        annotate(s, id, "hold.offramp/test", Some("terminate")).await?;
        fire_hook(s, id)?;
        until_tainted(s, id, "aws-node-termination-handler/asg-lifecycle-termination").await?;
        let events = async || s.api.list("/api/v1/events?fieldSelector=reason%3DASGLifecycle").await;
        until("NTH's Event", async || Ok(events().await?.pop().map(drop))).await
    });
}

#[test]
fn a_managed_node_group_is_known_by_its_tag_or_by_its_nodes_label() {
    scenario(async |s| {
        s.add_group(ScalingGroup::managed_by_eks("tagged", CLUSTER, 1)).await?;
        let id = &s.add_attached_group("labelled", 1).await?[0];
        patch_node(s, id, json!({"metadata": {"labels": {"eks.amazonaws.com/nodegroup": "general"}}}))
            .await?;
        for group in ["tagged", "labelled"] {
            create(s, "Roll", group, json!({"group": group, "all": true})).await?;
            s.sweep().await?;
            let status = s.api.get(&format!("{ROLLS}/{group}")).await?["status"].take();
            assert_names(&status.to_string(), &["Refused", "EKS"]);
        }
        Ok(())
    });
}

/// Adds a NodePool with one node.
async fn add_node_pool(s: &Sandbox, name: &str, budget: &str) -> Result<InstanceId> {
    let spec = json!({"disruption": {"budgets": [{"nodes": budget}]}});
    let pool = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}, "spec": spec});
    until("NodePools to be served", async || Ok(s.api.create(pool.clone()).await.ok())).await?;
    add_karpenter_node(s, name).await
}

pub async fn add_karpenter_node(s: &Sandbox, name: &str) -> Result<InstanceId> {
    let id = s.account.edit(|account| {
        let (id, tags) =
            (account.unused_id(), [("karpenter.sh/nodepool", name), ("eks:eks-cluster-name", CLUSTER)]);
        account.add_instance(&id, ZONES[0], labels(&tags));
        id
    });
    s.nodes_settled().await?;
    patch_node(s, &id, json!({"metadata": {"labels": {"karpenter.sh/nodepool": name}}})).await?;
    Ok(id)
}

#[test]
fn karpenters_node_is_drained_and_deleted_unless_its_budget_or_its_own_work_holds_it() {
    spoiling_scenario(async |s| {
        let listed = ["general", "reported", "frozen", "disrupted"]
            .map(|pool| format!("karpenter.sh/nodepool={pool}"));
        s.set("OFFRAMP_EXTRA_TAGS", &listed.join(","));
        override_each(s, &[("reported", json!({"health": {"mode": "Report"}}))]).await?;
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        s.api
            .create(json!({
                "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
                "metadata": {"name": "nodepools.karpenter.sh"},
                "spec": {
                    "group": "karpenter.sh", "scope": "Cluster", "names": {"kind": "NodePool", "plural": "nodepools"},
                    "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
                },
            }))
            .await?;
        let (general, reported, frozen, disrupted) = (
            &add_node_pool(s, "general", "1").await?,
            &add_node_pool(s, "reported", "1").await?,
            &add_node_pool(s, "frozen", "0").await?,
            &add_node_pool(s, "disrupted", "100%").await?,
        );
        let unlisted = &add_node_pool(s, "unlisted", "1").await?;
        let taint = json!({"key": "karpenter.sh/disrupted", "effect": "NoSchedule"});
        patch_node(s, disrupted, json!({"spec": {"taints": [taint]}})).await?;
        s.deploy_on(general, App::new("web"), 1).await?;
        [unlisted, general, reported, frozen, disrupted]
            .iter()
            .for_each(|id| schedule_event(s, id, "instance-retirement"));
        s.keep_sweeping(SWEEP_PAUSE);

        let node = format!("/api/v1/nodes/{}", s.node_name(general));
        until("the Node to be deleted", async || Ok(s.api.find(&node).await?.is_none().then_some(())))
            .await?;
        assert!(s.is_running(general), "terminating it is Karpenter's part");
        assert_ne!(s.ready_pods("web", 1).await?[0]["spec"]["nodeName"], s.node_name(general));
        stay(s, &[reported], Reason::ReportOnly).await?;
        stay(s, &[frozen], Reason::PoolBudget).await?;
        assert!(s.retirement(unlisted).await?.is_none());
        stay(s, &[disrupted], Reason::GroupUpdating).await
    });
}

#[test]
fn overrides_and_pauses_take_a_managed_node_groups_name() {
    scenario(async |s| {
        let gate = json!({"gates": [{"name": "errors", "cloudWatchAlarm": "missing"}]});
        override_each(s, &[("by-tag", gate.clone()), ("by-label", gate)]).await?;
        create(s, "Pause", "freeze", json!({"groups": ["paused"]})).await?;
        let mut ids = Vec::new();
        for (number, name) in ["by-tag", "paused"].into_iter().enumerate() {
            let group = ScalingGroup::attached(&format!("eks-{number}"), CLUSTER, 1);
            ids.extend(s.add_group(group.tagged("eks:nodegroup-name", name)).await?);
        }
        ids.extend(s.add_attached_group("eks-2", 1).await?);
        patch_node(s, &ids[2], json!({"metadata": {"labels": {"eks.amazonaws.com/nodegroup": "by-label"}}}))
            .await?;
        ids.iter().for_each(|id| schedule_event(s, id, "instance-retirement"));
        s.keep_sweeping(SWEEP_PAUSE);
        stay(s, &[&ids[0], &ids[2]], Reason::GateClosed).await?;
        stay(s, &[&ids[1]], Reason::HeldByPause).await
    });
}

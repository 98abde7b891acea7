//! NodePools, under Karpenter's real controllers with consolidation on. They need Go, so `make test-karpenter` runs them.

mod admission;
mod setup;

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use kube::api::WatchEvent;
use offramp_core::{
    InstanceId,
    aws::InstanceState,
    minutes,
    record::{Outcome, blocker::Reason},
    seconds,
};
use offramp_sandbox::{
    Output, Sandbox,
    identity::CLUSTER,
    karpenter::{CLAIM_TAG, NODE_CLAIMS, NODE_POOLS, node_pool},
    kubernetes::READY_ONLY_ON,
    sync::until,
    workloads::{App, DEPLOYMENTS, PODS, is_ready, is_stopping, name_of},
};
use offramp_sim::account::{ScalingGroup, ZONES};
use serde_json::{Value, json};

use crate::{
    cases::{create, is_cordoned, running_on},
    harness::{ROLLS, SWEEP_PAUSE, age_object, assert_names, blocker, request_retirement, spoiling_scenario},
};

use setup::*;

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_roll_is_refused_without_the_role_or_the_drift_budget_and_says_what_to_add() {
    beside_karpenter(async |s| {
        let pool = s.add_node_pool(apps(), OLD).await?;
        deploy(s, &app("web", 1), 1).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        let refusal = async |name: &str| -> Result<String> {
            create(s, "Roll", name, json!({"nodePool": "apps", "all": true})).await?;
            Ok(roll_in(s, name, "Refused").await?["message"].as_str().context("no message")?.to_owned())
        };
        let doctor = format!("doctor --cluster {CLUSTER} -o json");
        assert_names(&refusal("no-role").await?, &["manifest --node-pools"]);
        assert_names(&s.offramp(&doctor).await?.stdout, &["NodePool apps", "manifest --node-pools"]);

        allow_claims(s, &pool).await?;
        assert!(!s.offramp(&doctor).await?.stdout.contains("--node-pools"));
        let budgets = json!({"spec": {"disruption": {"budgets": [{"nodes": "10%"}]}}});
        s.api.patch(&format!("{NODE_POOLS}/apps"), budgets).await?;
        assert_names(
            &refusal("no-budget").await?,
            &[r#"{nodes: "0", reasons: [Drifted]}"#, "spec.disruption.budgets"],
        );
        assert_eq!((s.launched_by("apps").len(), s.marked_nodes().await?.len()), (1, 0));
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_drifted_pool_is_rolled_in_stages_and_its_canary_outlasts_consolidation() {
    beside_karpenter(async |s| {
        add_apps(s).await?;
        s.add_node_pool(node_pool("spare"), OLD).await?;
        let names = ["cart", "search", "web"];
        for (name, zone) in names.into_iter().zip(ZONES) {
            s.api.create(in_zone(zone, in_pool("apps", app(name, 40))).deployment(1)).await?;
        }
        deploy(s, &in_pool("spare", app("control", 1)), 1).await?;
        let mut serving = BTreeMap::new();
        for name in names {
            s.ready_pods(name, 1).await?;
            serving.insert(name, fewest_serving(s, name).await?);
        }
        let old = running_in(s, "apps");
        let pods = pods_by_instance(s, &old).await?;
        drift(s, "apps").await?;

        let stages = json!([{"upTo": 1, "soak": "1h", "keepOld": false}]);
        create(s, "Roll", "apps", json!({"nodePool": "apps", "stages": stages})).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        let status = roll_in(s, "apps", "Soaking").await?;
        assert_eq!((&status["total"], &status["replaced"]), (&json!(3), &json!(1)));
        let canary = s.launched_by("apps").pop().context("no canary")?;
        assert_eq!((old.len(), s.launched_by("apps").len()), (3, 4));

        // The canary is emptied first, so Karpenter would take it no later than the other pool's node.
        let tried = running_on(s, &canary).await?.pop().context("the canary has no pod")?;
        assert_eq!(serving.remove(&*tried).map(|fewest| fewest.load(Ordering::Relaxed)), Some(1));
        for name in [&*tried, "control"] {
            s.api.patch(&format!("{DEPLOYMENTS}/{name}"), json!({"spec": {"replicas": 0}})).await?;
            s.ready_pods(name, 0).await?;
        }
        until_gone(s, &s.launched_by("spare")[0]).await?;
        let spared = running_in(s, "apps");
        assert!(spared.len() == 3 && spared.contains(&canary));
        for id in &spared {
            assert_eq!(s.node(id).await?["metadata"]["annotations"][NO_DISRUPTION], "true");
        }

        age_object(s, &format!("{ROLLS}/apps"), minutes(61)).await?;
        assert_eq!(roll_in(s, "apps", "Succeeded").await?["replaced"], 3);
        // Once the Roll has ended, the empty canary is Karpenter's to remove.
        until_gone(s, &canary).await?;
        for id in &old {
            until_gone(s, id).await?;
            let new = replacement_that_came_first(s, id, &pods[id]).await?;
            assert_eq!(s.machine(&new).instance.image.as_deref(), Some(NEW));
        }
        assert!(serving.values().all(|fewest| fewest.load(Ordering::Relaxed) == 1), "{serving:?}");

        until_unmarked(s).await?;
        assert_eq!((running_in(s, "apps").len(), s.launched_by("apps").len()), (2, 6));
        let claims = Value::from(s.api.list(NODE_CLAIMS).await?).to_string();
        assert!(!claims.contains("Drifted"), "{claims}");
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_changed_template_rolls_by_itself_and_the_kept_node_gets_its_pods_back_after_an_abort() {
    beside_karpenter(async |s| {
        add_apps(s).await?;
        s.add_node_pool(node_pool("spare"), OLD).await?;
        let mut agent = app("agent", 1);
        agent.template["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        s.api.create(agent.daemon_set()).await?;
        s.api.create(in_pool("spare", app("control", 1)).deployment(1)).await?;
        deploy(s, &in_pool("apps", app("web", 10)), 2).await?;
        s.ready_pods("control", 1).await?;
        let (old, fewest) = (running_in(s, "apps").remove(0), fewest_serving(s, "web").await?);

        s.set_policy(json!({"drift": {"mode": "Act", "stages": [{"upTo": 1, "soak": "1h"}]}})).await?;
        let template = json!({"spec": {"template": {"metadata": {"labels": {"kernel": "new"}}}}});
        s.api.patch(&format!("{NODE_POOLS}/apps"), template).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        blocker(s, &old, Reason::KeptForSoak).await?;
        let canary = s.launched_by("apps").pop().context("no canary")?;
        assert_eq!(s.node(&canary).await?["metadata"]["labels"]["kernel"], "new");

        // The old node is empty already, so Karpenter would take it no later than the other pool's.
        s.api.delete(&format!("{DEPLOYMENTS}/control")).await?;
        until_gone(s, &s.launched_by("spare")[0]).await?;
        assert!(s.is_running(&old) && running_on(s, &old).await? == ["agent"]);

        let roll = name_of(&s.api.list(ROLLS).await?[0]).to_owned();
        s.api.patch(&format!("{ROLLS}/{roll}"), json!({"spec": {"aborted": true}})).await?;
        roll_in(s, &roll, "Aborted").await?;
        until_gone(s, &canary).await?;
        assert_eq!(running_on(s, &old).await?, ["agent", "web", "web"]);
        assert!(fewest.load(Ordering::Relaxed) >= 1);
        until_unmarked(s).await?;
        assert_eq!(s.launched_by("apps"), [old, canary]);
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_full_pool_gets_no_claim_and_one_that_cannot_launch_halts_the_roll() {
    beside_karpenter(async |s| {
        add_apps(s).await?;
        deploy(s, &app("web", 10), 2).await?;
        let (old, fewest) = (running_in(s, "apps").remove(0), fewest_serving(s, "web").await?);
        let pool = format!("{NODE_POOLS}/apps");
        s.api.patch(&pool, json!({"spec": {"limits": {"cpu": "100"}}})).await?;
        until("Karpenter to count the node", async || {
            Ok((s.api.get(&pool).await?["status"]["resources"]["cpu"] == "64").then_some(()))
        })
        .await?;
        s.keep_sweeping(SWEEP_PAUSE);
        request_retirement(s, &old).await?;
        blocker(s, &old, Reason::NoRoom).await?;
        assert_eq!(s.api.list(NODE_CLAIMS).await?.len(), 1);
        s.offramp(&format!("cancel {old}")).await?.exiting(0)?;
        assert_eq!(s.outcome(&old).await?, Outcome::Cancelled);

        // The provider has no such type.
        let mut requirements = apps()["spec"]["template"]["spec"]["requirements"].take();
        requirements[0] =
            json!({"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["x9.huge"]});
        s.api
            .patch(
                &pool,
                json!({"spec": {"limits": null, "template": {"spec": {"requirements": requirements}}}}),
            )
            .await?;
        create(s, "Roll", "apps", json!({"nodePool": "apps", "all": true})).await?;
        assert_names(
            &roll_in(s, "apps", "Halted").await?["message"].to_string(),
            &["NodeClaim", "no capacity"],
        );
        until_unmarked(s).await?;
        assert!(!is_cordoned(s, &old).await? && fewest.load(Ordering::Relaxed) == 2);
        assert_eq!(s.launched_by("apps"), [old]);
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_bad_image_halts_the_roll_after_one_node_with_the_service_up() {
    beside_karpenter(async |s| {
        add_apps(s).await?;
        // Only a pod that runs can tell the nodes' names, so a placeholder has them launched.
        let mut placeholder = app("placeholder", 0);
        placeholder.template["spec"]["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "placeholder"}}},
        ]}});
        deploy(s, &placeholder, 2).await?;
        let old = running_in(s, "apps");
        let good_nodes = Vec::from_iter(old.iter().map(|id| s.node_name(id))).join(",");
        deploy(s, &app("web", 30).annotated(READY_ONLY_ON, &good_nodes), 4).await?;
        s.api.delete(&format!("{DEPLOYMENTS}/placeholder")).await?;
        s.ready_pods("placeholder", 0).await?;
        let fewest = fewest_serving(s, "web").await?;
        drift(s, "apps").await?;

        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp("roll nodepool/apps --yes --no-wait").await?.exiting(0)?;
        let status = roll_in(s, name_of(&s.api.list(ROLLS).await?[0]), "Halted").await?;
        assert_eq!(status["replaced"], 0);
        assert_names(&status["message"].to_string(), &["web", "EC2NodeClass"]);
        let launched = s.launched_by("apps");
        assert_eq!((old.len(), launched.len()), (2, 3));
        until_gone(s, &launched[2]).await?;
        s.ready_pods("web", 4).await?;
        for id in &old {
            assert_eq!(running_on(s, id).await?, ["web", "web"]);
            assert!(!is_cordoned(s, id).await?);
        }
        assert!(fewest.load(Ordering::Relaxed) >= 3, "{fewest:?}");
        until_unmarked(s).await?;
        assert_eq!(s.launched_by("apps"), launched);
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_retired_node_gets_its_replacement_first_once_the_role_is_there() {
    beside_karpenter(async |s| {
        let pool = s.add_node_pool(apps(), OLD).await?;
        let mut web = in_zone(ZONES[2], app("web", 10));
        web.template["spec"]["nodeSelector"]["team"] = json!("search");
        deploy(s, &web, 2).await?;
        let (first, fewest) = (running_in(s, "apps").remove(0), fewest_serving(s, "web").await?);
        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp(&format!("retire {first} --yes")).await?.exiting(0)?;
        until_gone(s, &first).await?;
        s.ready_pods("web", 2).await?;
        let old = running_in(s, "apps").remove(0);
        assert_eq!(s.node(&old).await?["metadata"]["labels"]["offramp/replaces"], Value::Null);

        allow_claims(s, &pool).await?;
        let pods = pods_by_instance(s, std::slice::from_ref(&old)).await?;
        s.offramp(&format!("retire {old} --yes")).await?.exiting(0)?;
        assert_eq!(s.outcome(&old).await?, Outcome::Drained);
        until_gone(s, &old).await?;
        let new = replacement_that_came_first(s, &old, &pods[&old]).await?;
        assert_eq!(running_on(s, &new).await?, ["web", "web"]);
        assert!(fewest.load(Ordering::Relaxed) >= 1);
        let node = s.node(&new).await?;
        assert_eq!(node["metadata"]["labels"]["offramp/replaces"], old.as_str());
        assert_eq!(node["spec"]["taints"], json!([{"key": "apps", "effect": "NoSchedule"}]));
        until_unmarked(s).await?;
        assert_eq!(s.launched_by("apps"), [first, old, new]);
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_group_moves_to_a_node_pool_and_back() {
    beside_karpenter(async |s| {
        let old = s.add_group(ScalingGroup::attached("workers", CLUSTER, 2).limited(0, 2)).await?;
        let (names, mut serving) = (["cart", "web"], Vec::new());
        for (name, id) in names.into_iter().zip(&old) {
            deploy(s, &in_zone(&s.machine(id).instance.zone, app(name, 40)), 1).await?;
            serving.push(fewest_serving(s, name).await?);
        }
        add_apps(s).await?;
        let pods = pods_by_instance(s, &old).await?;

        create(s, "Roll", "move", json!({"group": "workers", "to": {"nodePool": "apps"}})).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        assert_eq!(roll_in(s, "move", "Succeeded").await?["replaced"], 2);
        for (name, id) in names.into_iter().zip(&old) {
            let new = replacement_that_came_first(s, id, &pods[id]).await?;
            assert!(!s.is_running(id) && running_on(s, &new).await? == [name]);
        }
        until_unmarked(s).await?;
        assert_eq!((s.capacity("workers"), s.launched_by("apps").len()), ((0, 2, 0), 2));

        create(s, "Roll", "back", json!({"nodePool": "apps", "to": {"group": "workers"}})).await?;
        assert_eq!(roll_in(s, "back", "Succeeded").await?["replaced"], 2);
        for id in s.launched_by("apps") {
            until_gone(s, &id).await?;
        }
        assert!(serving.iter().all(|fewest| fewest.load(Ordering::Relaxed) == 1), "{serving:?}");
        assert_eq!((s.capacity("workers"), s.launched_by("apps").len()), ((2, 2, 2), 2));
        Ok(())
    });
}

//! What ran on a node is serving again, or the retirement says that it is not.

use std::{collections::BTreeMap, pin::pin};

use anyhow::{Result, bail};
use futures::StreamExt;
use kube::api::WatchEvent;
use offramp_core::record::{Outcome, blocker::Reason};
use offramp_sandbox::{
    Sandbox,
    identity::CLUSTER,
    kubernetes::{READY_AFTER_MS, READY_ONLY_ON, UNREADY_AFTER_MS},
    sync::until,
    workloads::{App, DEPLOYMENTS, PODS, is_ready, is_stopping, name_of},
};
use offramp_sim::account::ScalingGroup;
use serde_json::{Value, json};

use crate::harness::{
    SWEEP_PAUSE, assert_names, blocker, request_retirement, scenario, scenario_with_no_policy,
};

/// The fewest pods of an app that served at any moment of `work`, by a watch that misses no change.
pub async fn fewest_ready(s: &Sandbox, app: &str, work: impl Future<Output = Result<()>>) -> Result<usize> {
    let serves = |pod: &Value| pod["metadata"]["labels"]["app"] == app && is_ready(pod) && !is_stopping(pod);
    let list = s.api.get(PODS).await?;
    let pods = list["items"].as_array().into_iter().flatten();
    let mut serving: BTreeMap<_, _> = pods.map(|pod| (name_of(pod).to_owned(), serves(pod))).collect();
    let mut fewest = serving.values().filter(|serves| **serves).count();
    let version = list["metadata"]["resourceVersion"].as_str().unwrap_or_default();
    let (mut changes, mut work) = (pin!(s.api.watch::<Value>(PODS, version).await?), pin!(work));
    loop {
        tokio::select! {
            biased;
            change = changes.next() => match change {
                Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) => serving.insert(name_of(&pod).into(), serves(&pod)),
                Some(WatchEvent::Deleted(pod)) => serving.remove(name_of(&pod)),
                Some(WatchEvent::Bookmark(_)) => continue,
                _ => bail!("the watch ended"),
            },
            done = &mut work => return done.map(|()| fewest),
        };
        fewest = fewest.min(serving.values().filter(|serves| **serves).count());
    }
}

/// Elsewhere its pods fail their probe at once. They do not crash, so nothing but time tells that they have failed.
fn unready_but_on(name: &str, nodes: &str) -> App {
    App::new(name).annotated(READY_ONLY_ON, nodes).annotated(UNREADY_AFTER_MS, "0")
}

async fn retire(s: &Sandbox, id: &offramp_core::InstanceId) -> Result<()> {
    s.keep_sweeping(SWEEP_PAUSE);
    s.offramp(&format!("retire {id} --yes")).await?.exiting(0).map(drop)
}

#[test]
fn a_roll_onto_nodes_where_pods_never_become_ready_halts_after_one_with_the_service_up() {
    scenario(async |s| {
        let old = s.add_group(ScalingGroup::attached("workers", CLUSTER, 3).limited(3, 3)).await?;
        s.set_policy(json!({"drain": {"recoveryTimeout": "8s", "settleTime": "2s"}})).await?;
        let good: Vec<_> = old.iter().map(|id| s.node_name(id)).collect();
        s.api.create(unready_but_on("web", &good.join(",")).deployment(6)).await?;
        s.ready_pods("web", 6).await?;
        s.account.edit(|account| account.publish_template_version("workers"));

        s.keep_sweeping(SWEEP_PAUSE);
        let roll = async {
            let said = s.offramp("roll workers --yes").await?.exiting(1)?;
            assert_names(&said, &["Deployment default/web did not recover within 8s", "is not Ready"]);
            s.ready_pods("web", 6).await.map(drop)
        };
        assert_eq!(fewest_ready(s, "web", roll).await?, 5);
        let status = &s.api.list("/apis/offramp.internal/v1/rolls").await?[0]["status"];
        assert_eq!((&status["phase"], &status["replaced"]), (&json!("Halted"), &json!(0)));
        assert!(old.iter().all(|id| s.is_running(id)));
        assert_eq!(s.capacity("workers"), (3, 3, 1));
        Ok(())
    });
}

#[test]
fn five_replicas_with_no_pdb_on_one_node_go_one_at_a_time_as_in_their_own_rollout() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 2).await?;
        s.deploy_on(&ids[0], App::new("web").annotated(READY_AFTER_MS, "1500"), 5).await?;
        let foreseen = &s.offramp(&format!("check {} -o json", ids[0])).await?.json()?["workloads"][0];
        assert_eq!((&foreseen["ready"], &foreseen["lowestReady"]), (&json!(5), &json!(4)));
        assert_eq!(fewest_ready(s, "web", retire(s, &ids[0])).await?, 4);
        assert_eq!(s.pods_of("web").await?.iter().filter(|pod| is_ready(pod)).count(), 5);
        Ok(())
    });
}

#[test]
fn a_pinned_single_replica_under_an_hpa_moves_with_no_moment_unready() {
    scenario(async |s| {
        s.install("--start-new-first").await?;
        let ids = s.add_attached_group("workers", 2).await?;
        let app = App::new("gateway")
            .annotated(READY_AFTER_MS, "1500")
            .annotated("offramp/action", "StartNewFirst");
        let app = s.deploy_on(&ids[0], app, 1).await?;
        s.add_pdb(app.pdb(json!({"maxUnavailable": 0})), 1).await?;
        let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "gateway"});
        s.api
            .create(json!({
                "apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler",
                "metadata": {"name": "gateway", "namespace": "default"},
                "spec": {"scaleTargetRef": target, "minReplicas": 1, "maxReplicas": 1},
            }))
            .await?;

        assert_eq!(fewest_ready(s, "gateway", retire(s, &ids[0])).await?, 1);
        assert_eq!(s.api.get(&format!("{DEPLOYMENTS}/gateway")).await?["metadata"]["generation"], 1);
        let pods = s.pods_of("gateway").await?;
        assert!(pods.len() == 1 && pods[0]["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet");
        Ok(())
    });
}

#[test]
fn a_detached_pod_goes_back_to_its_replica_set_when_the_retirement_is_cancelled() {
    scenario_with_no_policy(async |s| {
        let ids = s.add_attached_group("workers", 2).await?;
        let app = unready_but_on("gateway", &s.node_name(&ids[0]));
        s.deploy_on(&ids[0], app, 1).await?;
        let before = s.pods_of("gateway").await?.remove(0)["metadata"].take();
        s.keep_sweeping(SWEEP_PAUSE);
        request_retirement(s, &ids[0]).await?;
        until("a successor that fails its probe", async || {
            let fails = |pod: &Value| pod["status"]["phase"] == "Running" && !is_ready(pod);
            Ok(s.pods_of("gateway").await?.iter().any(fails).then_some(()))
        })
        .await?;

        s.offramp(&format!("cancel {} --yes", ids[0])).await?.exiting(0)?;
        let pods =
            until("one pod", async || Ok(Some(s.pods_of("gateway").await?).filter(|pods| pods.len() == 1)))
                .await?;
        for field in ["uid", "labels", "annotations"] {
            assert_eq!(pods[0]["metadata"][field], before[field]);
        }
        assert_eq!(pods[0]["metadata"]["ownerReferences"][0]["uid"], before["ownerReferences"][0]["uid"]);
        Ok(())
    });
}

#[test]
fn the_opt_in_roles_cannot_change_an_image() {
    scenario(async |s| {
        s.install("--extra-replica").await?;
        let ids = s.add_attached_group("workers", 1).await?;
        s.deploy_on(&ids[0], App::new("web"), 1).await?;
        let pod = format!("pod/{}", name_of(&s.pods_of("web").await?[0]));
        let spec = json!({"spec": {"containers": [{"name": "main", "image": "other"}]}});
        // kubectl reads a pod before it patches it, which the functions do not.
        s.kubectl("create role get-pods --verb=get --resource=pods").await?.exiting(0)?;
        s.kubectl("create rolebinding get-pods --role=get-pods --user=function").await?.exiting(0)?;
        let is_guarded = s.has_admission_policies().await?;
        for (object, patch) in
            [(pod, spec.clone()), ("deployment/web".into(), json!({"spec": {"template": spec}}))]
        {
            let command =
                format!("patch {object} --as=function --as-group=offramp --dry-run=server --patch={patch}");
            // A new role or admission policy takes a moment to apply.
            until("the API server's verdict", async || {
                let said = s.kubectl(&command).await?;
                Ok(if is_guarded { said.stderr.contains("Offramp may only") } else { said.code == Some(0) }
                    .then_some(()))
            })
            .await?;
        }
        Ok(())
    });
}

#[test]
fn a_job_finishes_before_its_node_goes() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 1).await?;
        let rule = json!({"name": "reports", "selector": {"matchLabels": {"app": "report"}}, "action": "WaitForCompletion"});
        s.set_policy(json!({"workloads": [rule]})).await?;
        s.api.create(App::new("report").job(6)).await?;
        let pod = s.ready_pods("report", 1).await?.remove(0);

        s.keep_sweeping(SWEEP_PAUSE);
        request_retirement(s, &ids[0]).await?;
        assert_names(
            &blocker(s, &ids[0], Reason::PodCompleting).await?.problem(),
            &[name_of(&pod), "rule reports"],
        );
        assert_eq!(s.capacity("workers").2, 0);
        s.api
            .patch(&format!("{PODS}/{}/status", name_of(&pod)), json!({"status": {"phase": "Succeeded"}}))
            .await?;
        assert_eq!(s.outcome(&ids[0]).await?, Outcome::Drained);
        let job = s.api.get("/apis/batch/v1/namespaces/default/jobs/report").await?;
        assert_eq!((&job["status"]["succeeded"], &job["status"]["failed"]), (&json!(1), &Value::Null));
        Ok(())
    });
}

#[test]
fn a_zones_only_node_with_a_zonal_volume_is_replaced_in_that_zone() {
    scenario(async |s| {
        // Left to itself, the group would launch into the first zone.
        let ids = s.add_group(ScalingGroup::attached("workers", CLUSTER, 3).limited(3, 3)).await?;
        let (old, zone) = (&ids[2], s.machine(&ids[2]).instance.zone);
        s.add_zonal_claim(&zone, "data").await?;
        let mut db = App::new("db");
        db.template["spec"]["volumes"] =
            json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
        s.api.create(db.stateful_set()).await?;
        s.ready_pods("db", 1).await?;

        s.keep_sweeping(SWEEP_PAUSE);
        let said = s.offramp(&format!("retire {old} --yes")).await?.exiting(0)?;
        assert_names(&said, &[&format!("It is launched into {zone}"), &format!("launching into {zone}")]);
        let new =
            s.retirement(old).await?.and_then(|status| status.capacity?.replacement).expect("a replacement");
        assert_eq!(s.machine(&new).instance.zone, zone);
        assert_eq!(s.ready_pods("db", 1).await?[0]["spec"]["nodeName"], s.node_name(&new));
        assert_eq!(s.capacity("workers"), (3, 3, 1));
        Ok(())
    });
}

#[test]
fn a_wrong_rule_is_refused_when_it_is_applied_and_its_field_is_named() {
    scenario(async |s| {
        let expression = json!({"matchExpressions": [{"key": "app", "operator": "In"}]});
        for (rule, field) in [
            (json!({"name": "first"}), "workloads[1]: Duplicate"),
            (json!({"name": "a", "action": "Drop"}), "workloads[1].action"),
            (json!({"name": "a", "action": "Skip", "selector": {}}), "workloads[1].action"),
            (json!({"name": "a", "maxWait": "1h"}), "workloads[1].maxWait"),
            (
                json!({"name": "a", "selector": expression}),
                "workloads[1].selector.matchExpressions[0].values",
            ),
        ] {
            let rules = json!([{"name": "first"}, rule]);
            for spec in
                [json!({"workloads": rules}), json!({"overrides": [{"groups": ["a"], "workloads": rules}]})]
            {
                let refusal = s.set_policy(spec).await.expect_err(field);
                assert_names(&format!("{refusal:#}"), &[field]);
            }
        }
        Ok(())
    });
}

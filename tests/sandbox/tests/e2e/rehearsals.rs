//! What `check` and `replay` predict from a snapshot, against what the control plane then does.

use std::{collections::BTreeSet, fs};

use anyhow::Result;
use offramp_core::record::blocker::Reason;
use offramp_sandbox::{
    Sandbox, programs,
    sync::until,
    workloads::{App, PODS, is_ready},
};
use serde_json::{Value, json};

use crate::harness::{blocker, pin_on, scale_in, scenario, scenario_with_no_policy};

const APPS: [&str; 7] = ["free", "guarded", "pinned", "unscalable", "apart", "large", "zonal"];

/// The applications that a text names a pod of.
fn apps_in<'a>(texts: impl IntoIterator<Item = &'a str>) -> BTreeSet<&'static str> {
    texts.into_iter().filter_map(|text| APPS.into_iter().find(|app| text.contains(app))).collect()
}

fn column<'a>(rows: &'a Value, pointer: &'a str) -> impl Iterator<Item = &'a str> {
    rows.as_array().into_iter().flatten().filter_map(move |row| row.pointer(pointer)?.as_str())
}

async fn deploy(s: &Sandbox, name: &str, replicas: usize, pod_spec: Value) -> Result<()> {
    let mut app = App::new(name);
    pod_spec
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| app.template["spec"][key] = value.clone());
    s.api.create(app.deployment(replicas)).await?;
    s.ready_pods(name, replicas).await.map(drop)
}

#[test]
fn the_pods_that_are_held_and_those_that_find_no_room_are_the_ones_predicted() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 2).await?;
        let (id, node) = (&ids[0], s.node(&ids[0]).await?);
        s.deploy_on(id, App::new("free"), 2).await?;
        let guarded = s.deploy_on(id, App::new("guarded"), 3).await?;
        s.add_pdb(guarded.pdb(json!({"maxUnavailable": 1})), 3).await?;
        pin_on(s, id, App::new("pinned")).await?;

        let mut unscalable = App::new("unscalable").pod("unscalable", &s.node_name(id));
        unscalable["metadata"]["ownerReferences"] = json!([{"apiVersion": "example.com/v1", "kind": "Widget", "name": "unscalable", "uid": "1", "controller": true}]);
        s.api.create(unscalable).await?;
        s.ready_pods("unscalable", 1).await?;
        s.api.create(App::new("unscalable").pdb(json!({"maxUnavailable": 1}))).await?;
        let sync_failed = "--for=jsonpath={.status.conditions[0].reason}=SyncFailed";
        s.kubectl(&format!("wait pdb/unscalable {sync_failed} --timeout=280s")).await?.exiting(0)?;

        let apart = json!([{"labelSelector": {"matchLabels": {"app": "apart"}}, "topologyKey": "kubernetes.io/hostname"}]);
        deploy(s, "apart", 2, json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}})).await?;
        let whole_node = json!({"requests": {"cpu": node["status"]["allocatable"]["cpu"]}});
        deploy(
            s,
            "large",
            2,
            json!({"containers": [{"name": "main", "image": "app", "resources": whole_node}]}),
        )
        .await?;
        let zone = "topology.kubernetes.io/zone";
        deploy(s, "zonal", 1, json!({"nodeSelector": {zone: node["metadata"]["labels"][zone]}})).await?;

        let file = s.plane.janitor.folder().join("snapshot.json");
        fs::write(&file, s.kubectl("get nodes,pods,pdb,deploy,hpa,pvc,pv -A -o json").await?.exiting(0)?)?;
        let options = format!("{} --snapshot {} -o json", s.node_name(id), file.display());
        let check: Value = serde_json::from_str(&s.offramp(&format!("check {options}")).await?.exiting(1)?)?;
        let replay = s.offramp(&format!("replay scale-in --node {options}")).await?.json()?;

        scale_in(s, id)?;
        blocker(s, id, Reason::PdbNeverAllows).await?;
        // Each pod has then either settled on a node or been turned away by the scheduler.
        let pods = until("the drain to come to rest", async || {
            let pods = s.api.list(PODS).await?;
            let rests =
                |pod: &Value| is_ready(pod) || pod["status"]["conditions"][0]["reason"] == "Unschedulable";
            let left = pods.iter().filter(|pod| pod["spec"]["nodeName"] == s.node_name(id)).count();
            // The single replica stays beside its pending successor.
            let is_over = left <= 3 && pods.len() == 13 && pods.iter().all(rests);
            Ok(is_over.then_some(pods))
        })
        .await?;
        let apps_on = |node: Value| {
            apps_in(
                pods.iter()
                    .filter(|pod| pod["spec"]["nodeName"] == node)
                    .filter_map(|pod| pod["metadata"]["name"].as_str()),
            )
        };
        let (mut held, pending) = (apps_on(s.node_name(id).into()), apps_on(Value::Null));
        assert!(held.remove("zonal") && pending.contains("zonal"));
        assert_eq!((held.len(), pending.len()), (2, 3));

        assert_eq!(apps_in(column(&check["findings"], "/workload/name")), held);
        let replay = &replay["instances"][0];
        let forced = replay["message"].as_str().into_iter().flat_map(|message| message.split(' '));
        assert_eq!(apps_in(forced), held);
        for forecast in [&check, replay] {
            let without_room = forecast["workloads"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|it| it["podsWithoutRoom"] != 0);
            assert_eq!(apps_in(without_room.filter_map(|it| it["workload"]["name"].as_str())), pending);
        }
        Ok(())
    });
}

#[test]
fn the_api_server_refuses_each_policy_that_replay_refuses() {
    scenario_with_no_policy(async |s| {
        let file = programs::repository().join("cli/tests/cli/inputs/refused-policies.yaml");
        let (cases, policy) = (fs::read_to_string(file)?, s.plane.janitor.folder().join("policy.yaml"));
        let specs: Vec<_> =
            cases.lines().filter_map(|line| line.split_once(", spec: ")?.1.strip_suffix('}')).collect();
        assert!(specs.len() >= 20);
        for spec in specs.into_iter().chain(["{}"]) {
            let head = "apiVersion: offramp.internal/v1\nkind: RetirementPolicy\nmetadata: {name: default}";
            fs::write(&policy, format!("{head}\nspec: {spec}\n"))?;
            let applied = s.kubectl(&format!("create --dry-run=server -f {}", policy.display())).await?;
            let replayed = s.offramp(&format!("replay scale-in --policy {}", policy.display())).await?;
            let expected = if spec == "{}" { (Some(0), Some(0)) } else { (Some(1), Some(2)) };
            assert_eq!((applied.code, replayed.code), expected, "{spec}: {}", applied.stderr);
        }
        Ok(())
    });
}

//! `check` on snapshots that lack a part of the cluster.

#![allow(clippy::unwrap_used)]

use serde_json::{Value, json};

use crate::{
    command, run,
    snapshots::{node, none, object, on_snapshot, owned, pdb, pods, with},
};

/// The exit status, and what the report lists as unchecked.
fn check(line: &str, objects: &[Vec<Value>]) -> (i32, String) {
    let check = on_snapshot(line, &objects.concat());
    let report = check.json();
    assert_eq!(
        (&report["findings"], &report["partial"]),
        (&json!([]), &json!(check.status == 1)),
        "{report}"
    );
    let gaps = report["unchecked"].as_array().unwrap().iter().map(|gap| gap.as_str().unwrap());
    (check.status, gaps.collect())
}

fn web() -> Vec<Value> {
    owned("Deployment", &[1, 2], none(), none())
}

fn budget() -> Vec<Value> {
    pdb(json!({"spec.maxUnavailable": 1}))
}

fn with_claim(on: &[usize]) -> Vec<Value> {
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    owned("StatefulSet", on, json!({"spec.volumes": volumes}), none())
}

fn volume_of(claim: &str) -> Vec<Value> {
    vec![object("PersistentVolume", claim, json!({"spec.claimRef": {"namespace": "shop", "name": claim}}))]
}

#[test]
fn a_view_that_is_known_to_be_partial_fails_and_says_how_to_complete_it() {
    let idle_claim = vec![object("PersistentVolumeClaim", "archive", json!({"spec.volumeName": "disk"}))];
    let elsewhere = json!({"metadata.namespace": "bank", "status": {"expectedPods": 2, "currentHealthy": 2}});
    let first_page = vec![json!({"kind": "PodList", "metadata": {"continue": "abc"}, "items": []})];
    let with_kubelet = vec![with(node(1), json!({"status.nodeInfo.bootID": "1"}))];
    let by_tag = json!({"spec.overrides": [{"tags": {"team": "data"}, "drain": {"localVolumes": "Hold"}}]});
    for (objects, missing, remedy) in [
        (vec![with_claim(&[1]), budget()], "PersistentVolume for shop/data", "pvc,pv"),
        (vec![with_claim(&[1]), budget(), volume_of("other")], "PersistentVolume for shop/data", "pvc,pv"),
        (vec![web(), budget(), idle_claim], "PersistentVolume for shop/archive", "pvc,pv"),
        (vec![owned("Deployment", &[1, 7], none(), none()), budget()], "lacks node-7", "get nodes"),
        (vec![web(), pdb(elsewhere)], "the pods that PDB bank/app counts", " -A "),
        (vec![web(), budget(), with_kubelet], "only the pods of namespace shop", " -A "),
        (vec![web(), budget(), first_page], "only its first page", "kubectl get"),
        (vec![pods("Deployment", &[1, 2], none())], "PDBs could not be checked", "poddisruptionbudgets"),
        (vec![web(), vec![json!({"kind": "PodList"})]], "PDBs could not be checked", "poddisruptionbudgets"),
        (
            vec![pods("Deployment", &[1], none()), pdb(json!({"spec.minAvailable": 1}))],
            "shop/app",
            "include deployments",
        ),
        (
            vec![web(), budget(), vec![object("RetirementPolicy", "default", by_tag)]],
            "overrides[0]",
            "the cluster itself",
        ),
    ] {
        let (status, gaps) = check("check", &objects);
        assert!(status == 1 && gaps.contains(missing) && gaps.contains(remedy), "{missing}: {status} {gaps}");
    }
}

#[test]
fn what_is_missing_for_other_nodes_does_not_fail_the_check_of_this_one() {
    assert_eq!(check("check node-1", &[with_claim(&[2, 7]), budget()]), (0, String::new()));
}

#[test]
fn a_cluster_without_pdbs_passes_and_the_report_says_so_unless_an_empty_list_proves_it() {
    let (status, gaps) = check("check", &[web()]);
    assert!(status == 0 && gaps.contains("has no PDBs"), "{status} {gaps}");
    let proof = vec![json!({"kind": "PodDisruptionBudgetList", "apiVersion": "policy/v1", "items": []})];
    assert_eq!(check("check", &[pods("Deployment", &[1, 2], none()), proof]), (0, String::new()));
}

#[test]
fn a_node_that_may_attach_no_further_volume_is_named() {
    for (limit, is_named) in [(1, true), (2, false)] {
        let drivers =
            json!({"spec.drivers": [{"name": "efs"}, {"name": "ebs", "allocatable": {"count": limit}}]});
        let objects =
            [with_claim(&[1, 2]), budget(), volume_of("data"), vec![object("CSINode", "node-2", drivers)]];
        let (status, gaps) = check("check node-1", &objects);
        assert_eq!((status, gaps.contains("node-2 may reach the limit")), (0, is_named), "{gaps}");
    }
}

#[test]
fn manifests_whose_pods_are_on_no_node_are_no_snapshot() {
    let manifests = json!([web().pop(), object("Pod", "connection-test", none())]).to_string();
    let check = run(&mut command("check --snapshot -"), manifests.as_bytes());
    assert!(check.status == 2 && check.stderr.contains("no pods on any node"), "{check:?}");
}

#[test]
fn the_last_line_says_why_a_partial_view_fails() {
    let dump = json!([vec![node(1)], with_claim(&[1]), budget()].concat()).to_string();
    let check = run(&mut command("check --snapshot -"), dump.as_bytes());
    assert!(check.stdout.contains("UNSEEN  volumes could not be checked"), "{check:?}");
    assert!(check.status == 1 && check.stdout.contains("so the check does not pass"), "{check:?}");
}

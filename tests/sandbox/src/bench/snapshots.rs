//! How `check` and `replay` grow with a cluster, and with one namespace.

use std::{fs, path::Path, process::Command, time::Instant};

use anyhow::{Result, ensure};
use offramp_core::{InstanceId, kubernetes::ACTION_ANNOTATION};
use offramp_sandbox::{programs, workloads::App};
use serde_json::{Value, json};

use super::figures::{at_most, heading, show};

const PODS_A_NODE: usize = 50;
const REPLICAS: usize = 5;

/// Deployments of five pods, each with a healthy PDB.
fn snapshot(pods: usize, namespaces: usize, action: Option<&str>) -> Value {
    let (nodes, ready) = (pods / PODS_A_NODE, json!([{"type": "Ready", "status": "True"}]));
    let node = |number: usize| {
        json!({
            "kind": "Node", "metadata": {"name": format!("node-{number}")},
            "spec": {"providerID": format!("aws:///eu-west-1a/{}", InstanceId::numbered(number as u64 + 1))},
            "status": {"allocatable": {"cpu": "16", "memory": "64Gi", "pods": "110"}, "conditions": ready},
        })
    };
    let mut items: Vec<_> = (0..nodes).map(node).collect();
    for number in 0..pods / REPLICAS {
        let app = App::new(&format!("app-{number}")).in_namespace(&format!("team-{}", number % namespaces));
        let mut pdb = app.pdb(json!({"maxUnavailable": 1}));
        pdb["status"] = json!({"disruptionsAllowed": 1, "currentHealthy": REPLICAS, "desiredHealthy": REPLICAS - 1, "expectedPods": REPLICAS});
        items.extend([app.deployment(REPLICAS), pdb]);
        for place in number * REPLICAS..(number + 1) * REPLICAS {
            let mut pod = app.pod(&format!("{}-{place}", app.name()), &format!("node-{}", place % nodes));
            pod["metadata"]["uid"] = place.to_string().into();
            pod["metadata"]["labels"]["pod-template-hash"] = "1".into();
            pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{}-1", app.name()), "controller": true}]);
            pod["status"] = json!({"phase": "Running", "conditions": ready});
            if let Some(action) = action {
                pod["metadata"]["annotations"][ACTION_ANNOTATION] = action.into();
            }
            items.push(pod);
        }
    }
    json!({"kind": "List", "items": items})
}

fn seconds_of(arguments: &str, file: &Path) -> Result<f64> {
    let (mut command, start) = (Command::new(programs::built("offramp")?), Instant::now());
    let output = command.env_clear().args(arguments.split(' ')).arg("--snapshot").arg(file).output()?;
    ensure!(output.status.success(), "{arguments} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(start.elapsed().as_secs_f64())
}

pub fn run(runs: usize, shrink: usize) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut files = Vec::new();
    for (pods, namespaces) in [(5000 / shrink, 1), (50_000 / shrink, 1), (50_000 / shrink, 1000)] {
        let file = folder.path().join(format!("{pods}-{namespaces}.json"));
        fs::write(&file, snapshot(pods, namespaces, None).to_string())?;
        files.push((format!("pods: {pods}, namespaces: {namespaces}"), file));
    }
    let times_of =
        |arguments, file| (0..runs).map(|_| seconds_of(arguments, file)).collect::<Result<Vec<_>>>();
    for arguments in ["check", "replay scale-in --node node-1"] {
        heading(&format!("snapshots: offramp {arguments}"));
        let mut medians = Vec::new();
        for (what, file) in &files {
            medians.push(show(what, "s", times_of(arguments, file)?));
        }
        at_most("time, for ten times the pods", medians[1] / medians[0], 15.0);
        at_most("times the same in 1,000 namespaces", medians[1] / medians[2], 1.5);
    }
    heading("snapshots: offramp check, where each pod asks for StartNewFirst");
    let (pods, file) = (50_000 / shrink, folder.path().join("start-new-first.json"));
    fs::write(&file, snapshot(pods, 1000, Some("StartNewFirst")).to_string())?;
    show(&format!("pods: {pods}, namespaces: 1000"), "s", times_of("check", &file)?);
    Ok(())
}

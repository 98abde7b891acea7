//! What Argo CD, and kstatus as Flux and Helm 4 use it, make of a Roll.

use std::fs;

use anyhow::Result;
use offramp_sandbox::{Sandbox, programs, sync::until};
use serde_json::{Value, json};

use crate::harness::{ROLLS, SWEEP_PAUSE, assert_names, scenario};

fn roll(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "offramp.internal/v1", "kind": "Roll", "metadata": {"name": name}, "spec": spec})
}

async fn assert_health(s: &Sandbox, name: &str, health: &str) -> Result<()> {
    let folder = s.plane.janitor.folder();
    let patch = fs::read_to_string(programs::repository().join("infra/kubernetes/argocd-health.yaml"))?;
    let settings = format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: argocd-cm}}\n{patch}");
    fs::write(folder.join("argocd-cm.yaml"), settings)?;
    fs::write(folder.join("roll.json"), s.api.get(&format!("{ROLLS}/{name}")).await?.to_string())?;
    let command = "admin settings resource-overrides health roll.json --argocd-cm-path argocd-cm.yaml";
    assert_names(&s.tool("argocd", command, "").await?.exiting(0)?, &[&format!("STATUS: {health}")]);
    Ok(())
}

async fn sweep_until(s: &Sandbox, name: &str, phase: &str) -> Result<()> {
    until(phase, async || {
        s.sweep().await?;
        Ok((s.api.get(&format!("{ROLLS}/{name}")).await?["status"]["phase"] == phase).then_some(()))
    })
    .await
}

#[test]
fn argo_cd_tells_the_health_of_a_roll_from_its_creation_to_its_end() {
    scenario(async |s| {
        s.api.create(roll("misspelt", json!({"group": "wrokers"}))).await?;
        s.api.create(roll("workers", json!({"group": "workers", "all": true, "paused": true}))).await?;
        assert_health(s, "workers", "Progressing").await?;
        s.add_attached_group("workers", 1).await?;
        sweep_until(s, "workers", "Paused").await?;
        assert_health(s, "workers", "Suspended").await?;
        s.api.patch(&format!("{ROLLS}/workers"), json!({"spec": {"paused": false}})).await?;
        assert_health(s, "workers", "Progressing").await?;
        sweep_until(s, "workers", "Succeeded").await?;
        assert_health(s, "workers", "Healthy").await?;
        assert_health(s, "misspelt", "Degraded").await
    });
}

#[test]
fn kstatus_waits_for_a_new_roll_until_its_nodes_are_replaced() {
    scenario(async |s| {
        let old = &s.add_attached_group("workers", 1).await?[0];
        let chart = s.plane.janitor.folder().join("roll-chart");
        fs::create_dir_all(chart.join("templates"))?;
        fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: roll, version: 1.0.0}")?;
        let object = roll("workers", json!({"group": "workers", "all": true}));
        fs::write(chart.join("templates/roll.yaml"), object.to_string())?;

        // With no sweep, the Roll stays as the API server made it.
        let unswept = s.tool("helm", "install roll roll-chart --wait --timeout 3s", "").await?;
        assert_names(&unswept.stderr, &["deadline exceeded"]);
        s.keep_sweeping(SWEEP_PAUSE);
        s.tool("helm", "upgrade roll roll-chart --wait", "").await?.exiting(0)?;
        assert_eq!(s.api.get(&format!("{ROLLS}/workers")).await?["status"]["phase"], "Succeeded");
        assert!(!s.is_running(old));
        s.tool("helm", "uninstall roll", "").await?.exiting(0).map(drop)
    });
}

//! `offramp exporter`, scraped by a real Prometheus that has the shipped rules.

use std::sync::Arc;

use anyhow::Result;
use offramp_cluster::{KubeCluster, KubeconfigConnector};
use offramp_core::{InstanceId, minutes, record::blocker::Reason};
use offramp_engine::Cluster;
use offramp_sandbox::{
    free_port, kubernetes::User, programs, prometheus::Prometheus, sync::until, workloads::App,
};
use serde_json::{Value, json};

use crate::harness::{SWEEP_PAUSE, age, blocker, pin_on, scale_in, spoiling_scenario};

fn shipped(file: &str) -> Result<String> {
    Ok(std::fs::read_to_string(programs::repository().join("infra/helm/offramp/files").join(file))?)
}

#[test]
fn its_own_role_follows_a_long_list_of_retirements_by_reading_only_the_changes() {
    spoiling_scenario(async |s| {
        s.kubectl("create clusterrolebinding exporter --clusterrole=offramp-exporter --user=developer")
            .await?
            .exiting(0)?;
        let cluster = async |user| {
            let connector = KubeconfigConnector::load(Some(&s.plane.kubeconfig(user)), None).await?;
            anyhow::Ok(KubeCluster::new(Arc::new(connector)))
        };
        let create = async |number| {
            let metadata = json!({"name": InstanceId::numbered(number)});
            let record = json!({"apiVersion": "offramp.internal/v1", "kind": "Retirement", "metadata": metadata, "spec": {}});
            s.api.create(record).await
        };
        for number in 1..=120 {
            create(number).await?;
        }
        let exporter = cluster(User::Developer).await?;
        until("the role", async || Ok(exporter.retirements().await.ok())).await?;

        let path = |number| format!("/apis/offramp.internal/v1/retirements/{}", InstanceId::numbered(number));
        s.api.patch(&format!("{}/status", path(7)), json!({"status": {"node": "changed"}})).await?;
        s.api.delete(&path(8)).await?;
        create(121).await?;
        let audit = s.plane.audit();
        let followed = exporter.retirements().await?;
        assert_eq!(followed, cluster(User::Administrator).await?.retirements().await?);
        assert_eq!((followed.len(), followed[6].status.node.as_deref()), (120, Some("changed")));
        let by_name = audit.requests()?.into_iter().filter(|it| it.uri.contains("retirements?fieldSelector"));
        assert_eq!(by_name.count(), 2);
        Ok(())
    });
}

#[test]
fn its_own_role_serves_metrics_that_survive_its_restart_and_feed_the_rules_and_the_dashboard() {
    spoiling_scenario(async |s| {
        s.kubectl("create clusterrolebinding exporter --clusterrole=offramp-exporter --user=developer")
            .await?
            .exiting(0)?;
        let address = format!("127.0.0.1:{}", free_port()?);
        let start_exporter = || s.start_offramp(User::Developer, &format!("exporter --listen {address}"));
        let (exporter, prometheus) =
            (start_exporter()?, Prometheus::scraping(s, &address, &shipped("alerts.yaml")?)?);

        let ids = s.add_attached_group("workers", 3).await?;
        scale_in(s, &ids[0])?;
        s.outcome(&ids[0]).await?;
        pin_on(s, &ids[1], App::new("ledger")).await?;
        scale_in(s, &ids[1])?;
        blocker(s, &ids[1], Reason::PdbNeverAllows).await?;
        age(s, &ids[1], minutes(20)).await?;
        s.offramp("roll workers --all --yes --no-wait").await?.exiting(0)?;
        s.keep_sweeping(SWEEP_PAUSE);

        let drained = r#"offramp_retirements_total{cause="TerminateHook",outcome="Drained"} == 1"#;
        for query in [
            drained,
            r#"offramp_blocked_retirements{reason="PdbNeverAllows"} == 1"#,
            r#"offramp_group_nodes{group="workers"}"#,
            r#"ALERTS{alertname="OfframpDrainStuck"}"#,
        ] {
            prometheus.until_any(query, true).await?;
        }
        let client = reqwest::Client::builder().no_proxy().build()?;
        let metrics = client.get(format!("http://{address}/metrics")).send().await?.text().await?;
        s.tool("promtool", "check metrics", &metrics).await?.exiting(0)?;

        let dashboard: Value = serde_json::from_str(&shipped("dashboard.json")?)?;
        let targets = dashboard["panels"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|panel| panel["targets"].as_array());
        let queries: Vec<_> = targets.flatten().filter_map(|target| target["expr"].as_str()).collect();
        assert!(queries.len() > 10);
        for query in queries {
            prometheus.until_any(query.replace("$__range", "1h").trim_end_matches(" > 0"), true).await?;
        }

        drop(exporter);
        prometheus.until_any("up == 0", true).await?;
        let _exporter = start_exporter()?;
        prometheus.until_any(&format!("{drained} and on() up == 1"), true).await
    });
}

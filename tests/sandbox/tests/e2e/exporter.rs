//! `offramp exporter`, scraped by a real Prometheus that has the shipped rules.

use anyhow::Result;
use offramp_core::{minutes, record::blocker::Reason};
use offramp_sandbox::{free_port, kubernetes::User, programs, prometheus::Prometheus, workloads::App};
use serde_json::Value;

use crate::harness::{SWEEP_PAUSE, age, blocker, pin_on, scale_in, spoiling_scenario};

fn shipped(file: &str) -> Result<String> {
    Ok(std::fs::read_to_string(programs::repository().join("infra/helm/offramp/files").join(file))?)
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

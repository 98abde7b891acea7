//! A real Prometheus with one alert, which fires while a scraped gauge says so.

use std::{
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
};

use anyhow::Result;
use axum::Router;
use serde_json::{Value, json};

use crate::{
    Sandbox,
    janitor::free_port,
    programs,
    sync::{Task, serve, until},
};

pub const FIRING: &str = r#"ALERTS{alertstate="firing"}"#;

pub struct Prometheus {
    pub url: String,
    gauge: Arc<AtomicU8>,
    _running: (tokio::process::Child, Task, tempfile::TempDir),
}

impl Prometheus {
    pub async fn start(sandbox: &Sandbox) -> Result<Self> {
        let gauge = Arc::new(AtomicU8::new(0));
        let scraped = gauge.clone();
        let metrics =
            move || std::future::ready(format!("checkout_failing {}\n", scraped.load(Ordering::Relaxed)));
        let (target, exporter) = serve(Router::new().fallback(metrics)).await?;
        let (folder, address) = (tempfile::tempdir()?, format!("127.0.0.1:{}", free_port()?));
        let rules = json!({"groups": [{"name": "shop", "rules": [{"alert": "CheckoutFailing", "expr": "checkout_failing > 0"}]}]});
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "shop", "static_configs": [{"targets": [target.to_string()]}]}],
        });
        std::fs::write(folder.path().join("rules.yml"), rules.to_string())?;
        std::fs::write(folder.path().join("prometheus.yml"), config.to_string())?;
        let mut command =
            tokio::process::Command::from(sandbox.plane.janitor.command(programs::prometheus()?));
        command.arg(format!("--web.listen-address={address}")).current_dir(folder.path());
        let server = command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
        Ok(Self { url: format!("http://{address}"), gauge, _running: (server, exporter, folder) })
    }

    /// Returns once queries show the change.
    pub async fn set_firing(&self, firing: bool) -> Result<()> {
        self.gauge.store(firing.into(), Ordering::Relaxed);
        let query = form_urlencoded::Serializer::new(String::new()).append_pair("query", FIRING).finish();
        let client = reqwest::Client::builder().no_proxy().build()?;
        until("the alert to change", async || {
            let Ok(answer) = client.get(format!("{}/api/v1/query?{query}", self.url)).send().await else {
                return Ok(None);
            };
            let answer: Value = answer.json().await.unwrap_or_default();
            Ok(answer["data"]["result"].as_array().filter(|series| series.is_empty() != firing).map(drop))
        })
        .await
    }
}

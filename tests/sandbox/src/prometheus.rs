//! A real Prometheus.

use std::{
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
};

use anyhow::{Result, ensure};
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
    _running: (tokio::process::Child, tempfile::TempDir),
}

impl Prometheus {
    pub fn scraping(sandbox: &Sandbox, target: &str, rules: &str) -> Result<Self> {
        let (folder, address) = (tempfile::tempdir()?, format!("127.0.0.1:{}", free_port()?));
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [{"job_name": "target", "static_configs": [{"targets": [target]}]}],
        });
        std::fs::write(folder.path().join("rules.yml"), rules)?;
        std::fs::write(folder.path().join("prometheus.yml"), config.to_string())?;
        let mut command =
            tokio::process::Command::from(sandbox.plane.janitor.command(programs::tool("prometheus")?));
        command.arg(format!("--web.listen-address={address}")).current_dir(folder.path());
        let server = command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
        Ok(Self { url: format!("http://{address}"), _running: (server, folder) })
    }

    /// Puts it behind port 9090 of a Service in the default namespace. The API server's proxy wants Endpoints that
    /// name a pod with their address, and accepts none on loopback.
    pub async fn serve_as(&self, sandbox: &Sandbox, name: &str) -> Result<()> {
        let (api, metadata) = (&sandbox.api, json!({"name": name, "namespace": "default"}));
        let spec = json!({"containers": [{"name": "server", "image": "none"}], "schedulerName": "none"});
        api.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await?;
        let status = json!({"status": {"podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}});
        api.patch(&format!("/api/v1/namespaces/default/pods/{name}/status"), status).await?;
        let spec = json!({"ports": [{"port": 9090}]});
        api.create(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}))
            .await?;
        let subset = json!({
            "addresses": [{"ip": "127.0.0.1", "targetRef": {"kind": "Pod", "namespace": "default", "name": name}}],
            "ports": [{"port": reqwest::Url::parse(&self.url)?.port()}],
        });
        let endpoints =
            json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": [subset]});
        sandbox.plane.put_in_etcd(&format!("/registry/services/endpoints/default/{name}"), &endpoints).await
    }

    /// Waits until the query is answered, with some series or with none.
    pub async fn until_any(&self, query: &str, any: bool) -> Result<()> {
        let encoded = form_urlencoded::Serializer::new(String::new()).append_pair("query", query).finish();
        let client = reqwest::Client::builder().no_proxy().build()?;
        until(query, async || {
            let Ok(answer) = client.get(format!("{}/api/v1/query?{encoded}", self.url)).send().await else {
                return Ok(None);
            };
            let answer: Value = answer.json().await.unwrap_or_default();
            ensure!(answer["errorType"] != "bad_data", "{query}: {}", answer["error"]);
            Ok(answer["data"]["result"].as_array().filter(|series| series.is_empty() != any).map(drop))
        })
        .await
    }
}

/// One alert, which fires while a scraped gauge says so.
pub struct Alert {
    pub prometheus: Prometheus,
    gauge: Arc<AtomicU8>,
    _exporter: Task,
}

impl Alert {
    pub async fn start(sandbox: &Sandbox) -> Result<Self> {
        let gauge = Arc::new(AtomicU8::new(0));
        let scraped = gauge.clone();
        let metrics =
            move || std::future::ready(format!("checkout_failing {}\n", scraped.load(Ordering::Relaxed)));
        let (target, _exporter) = serve(Router::new().fallback(metrics)).await?;
        let rules = json!({"groups": [{"name": "shop", "rules": [{"alert": "CheckoutFailing", "expr": "checkout_failing > 0"}]}]});
        Ok(Self {
            prometheus: Prometheus::scraping(sandbox, &target.to_string(), &rules.to_string())?,
            gauge,
            _exporter,
        })
    }

    /// Returns once queries show the change.
    pub async fn set_firing(&self, firing: bool) -> Result<()> {
        self.gauge.store(firing.into(), Ordering::Relaxed);
        self.prometheus.until_any(FIRING, firing).await
    }
}

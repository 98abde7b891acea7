//! A real Prometheus.

use std::{
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU8, Ordering},
    },
};

use anyhow::{Result, ensure};
use axum::{Router, body::Bytes};
use http::{HeaderMap, Method, StatusCode, Uri, header::CONTENT_TYPE};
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
    /// Prometheus behind a proxy, under the path `/prometheus`.
    pub url: String,
    prometheus: Prometheus,
    gauge: Arc<AtomicU8>,
    is_old: Arc<AtomicBool>,
    _servers: [Task; 2],
}

impl Alert {
    pub async fn start(sandbox: &Sandbox) -> Result<Self> {
        let gauge = Arc::new(AtomicU8::new(0));
        let scraped = gauge.clone();
        let metrics =
            move || std::future::ready(format!("checkout_failing {}\n", scraped.load(Ordering::Relaxed)));
        let (target, exporter) = serve(Router::new().fallback(metrics)).await?;
        let rules = json!({"groups": [{"name": "shop", "rules": [{"alert": "CheckoutFailing", "expr": "checkout_failing > 0"}]}]});
        let prometheus = Prometheus::scraping(sandbox, &target.to_string(), &rules.to_string())?;
        let is_old = Arc::new(AtomicBool::new(false));
        let (server, is_aged) = (prometheus.url.clone(), is_old.clone());
        let proxy = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
            let (url, is_old) = (format!("{server}{uri}"), is_aged.load(Ordering::Relaxed));
            async move { relay(method, url, headers, body, is_old).await.map_err(|_| StatusCode::BAD_GATEWAY) }
        };
        let (front, proxy) =
            serve(Router::new().nest_service("/prometheus", axum::routing::any(proxy))).await?;
        let url = format!("http://{front}/prometheus");
        Ok(Self { url, prometheus, gauge, is_old, _servers: [exporter, proxy] })
    }

    /// From now on Prometheus seems to have run for years, in place of a wait too long for a test.
    pub fn age(&self) {
        self.is_old.store(true, Ordering::Relaxed);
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

    /// Returns once queries show the change.
    pub async fn set_firing(&self, firing: bool) -> Result<()> {
        self.gauge.store(firing.into(), Ordering::Relaxed);
        self.prometheus.until_any(FIRING, firing).await
    }
}

async fn relay(
    method: Method,
    url: String,
    mut headers: HeaderMap,
    body: Bytes,
    is_old: bool,
) -> Result<String> {
    let kind = HeaderMap::from_iter(headers.remove(CONTENT_TYPE).map(|kind| (CONTENT_TYPE, kind)));
    let request = reqwest::Client::builder().no_proxy().build()?.request(method, url);
    let mut answer: Value = request.headers(kind).body(body).send().await?.json().await?;
    if let Some(started_at) = answer.pointer_mut("/data/startTime").filter(|_| is_old) {
        *started_at = json!("2020-01-01T00:00:00Z");
    }
    Ok(answer.to_string())
}

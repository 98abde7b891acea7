//! A client that speaks JSON to paths, with no rate limit and no retry.

use anyhow::{Context, Result};
use futures::{Stream, StreamExt};
use http::{Method, header::CONTENT_TYPE};
use kube::api::WatchEvent;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Api(kube::Client);

/// The objects of a list.
pub fn items(mut list: Value) -> Vec<Value> {
    list["items"].as_array_mut().map(std::mem::take).unwrap_or_default()
}

/// The path that an object's type and namespace imply.
pub fn collection_of(object: &Value) -> Result<String> {
    let version = object["apiVersion"].as_str().context("no apiVersion")?;
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace = object["metadata"]["namespace"].as_str().map(|name| format!("namespaces/{name}/"));
    let kind = object["kind"].as_str().context("no kind")?.to_lowercase();
    let plural = kind.strip_suffix('y').map_or(format!("{kind}s"), |stem| format!("{stem}ies"));
    Ok(format!("/{root}/{version}/{}{plural}", namespace.unwrap_or_default()))
}

impl Api {
    pub(super) fn new(client: kube::Client) -> Self {
        Self(client)
    }

    pub fn client(&self) -> kube::Client {
        self.0.clone()
    }

    /// `None` for a 404.
    async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Option<Value>> {
        let form = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(&method).uri(path).header(CONTENT_TYPE, form);
        let body = body.map(serde_json::to_vec).transpose()?.unwrap_or_default();
        match self.0.request(request.body(body)?).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            answer => answer.map(Some).with_context(|| format!("{method} {path}")),
        }
    }

    pub async fn find(&self, path: &str) -> Result<Option<Value>> {
        self.send(Method::GET, path, None).await
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        self.find(path).await?.with_context(|| format!("{path} does not exist"))
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        self.get(path).await.map(items)
    }

    pub async fn post(&self, path: &str, object: &Value) -> Result<Value> {
        self.send(Method::POST, path, Some(object)).await?.with_context(|| format!("{path} does not exist"))
    }

    pub async fn create(&self, object: Value) -> Result<Value> {
        self.post(&collection_of(&object)?, &object).await
    }

    /// A JSON merge patch.
    pub async fn patch(&self, path: &str, patch: Value) -> Result<Value> {
        self.send(Method::PATCH, path, Some(&patch)).await?.with_context(|| format!("{path} does not exist"))
    }

    /// Deletes an object or a whole collection. What is already gone is no error.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.delete_with(path, json!({})).await
    }

    pub async fn delete_with(&self, path: &str, options: Value) -> Result<()> {
        self.send(Method::DELETE, path, Some(&options)).await.map(drop)
    }

    /// Changes after `version`, until the watch breaks.
    pub async fn watch<T: Clone + DeserializeOwned>(
        &self,
        path: &str,
        version: &str,
    ) -> Result<impl Stream<Item = WatchEvent<T>> + use<T>> {
        let joint = if path.contains('?') { '&' } else { '?' };
        let request = http::Request::get(format!("{path}{joint}watch=true&resourceVersion={version}"));
        let events = self.0.request_events(request.body(Vec::new())?).await?;
        Ok(events.scan((), |(), event| {
            std::future::ready(event.ok().filter(|event| !matches!(event, WatchEvent::Error(_))))
        }))
    }
}

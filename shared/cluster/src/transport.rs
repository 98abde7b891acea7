//! One request: its time limit, its share of the API server, and the few retries that are safe.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use kube::client::Body;
use offramp_core::kubernetes::json::Json;
use offramp_engine::{ApiError, ApiErrorKind, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::{Connector, Stale, answer::ApiAnswer, connect::describe};

const CALL_LIMIT: Duration = Duration::from_secs(10);
/// The time limit for an eviction. The API server itself retries one for about 10 s when several contend for a PDB.
const EVICTION_LIMIT: Duration = Duration::from_secs(15);
const QUEUE_LIMIT: Duration = Duration::from_secs(15);
/// The most concurrent calls. Evictions count apart, so that slow ones never hold up the reads that release a hook.
const CALLS_AT_ONCE: usize = 24;
/// The most concurrent evictions. The engine paces them, and this leaves room for a node's worth that hang.
const EVICTIONS_AT_ONCE: usize = 256;
/// How long a read may wait in all when it is throttled.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct ApiCall {
    method: Method,
    path: String,
    query: Vec<(&'static str, String)>,
    accept: &'static str,
    body: bytes::Bytes,
}

impl ApiCall {
    pub fn get(path: impl Into<String>) -> Self {
        let (query, body) = Default::default();
        Self { method: Method::GET, path: path.into(), query, accept: "application/json", body }
    }

    /// Returns a call with a body. A `PATCH` is a JSON merge patch.
    pub fn write(method: Method, path: impl Into<String>, body: &Value) -> Self {
        Self { method, body: body.to_string().into(), ..Self::get(path) }
    }

    #[must_use]
    pub fn with(mut self, key: &'static str, value: impl Into<String>) -> Self {
        self.query.push((key, value.into()));
        self
    }

    #[must_use]
    pub fn into_table(self) -> Self {
        Self { accept: "application/json;as=Table;v=v1;g=meta.k8s.io", ..self }
            .with("includeObject", "Metadata")
    }

    #[must_use]
    pub fn into_metadata_list(self) -> Self {
        Self { accept: "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io", ..self }
    }

    fn name(&self) -> String {
        format!("{} {}", self.method, self.path)
    }

    fn failed(&self, kind: ApiErrorKind, why: impl std::fmt::Display) -> ApiError {
        ApiError::cluster(kind, format!("{}: {why}", self.name()))
    }

    fn request(&self) -> Result<Request<Body>> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.query).finish();
        let uri = if query.is_empty() { self.path.clone() } else { format!("{}?{query}", self.path) };
        let content =
            if self.method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        Request::builder()
            .method(&self.method)
            .uri(uri)
            .header(header::ACCEPT, self.accept)
            .header(header::CONTENT_TYPE, content)
            // The API server also names the field manager after it.
            .header(header::USER_AGENT, concat!("offramp/", env!("CARGO_PKG_VERSION")))
            .body(Body::from(self.body.clone()))
            .map_err(|error| self.failed(ApiErrorKind::Refused, error))
    }
}

pub struct Transport {
    connector: Arc<dyn Connector>,
    calls: Semaphore,
    evictions: Semaphore,
}

impl Transport {
    pub fn new(connector: Arc<dyn Connector>) -> Self {
        Self { connector, calls: Semaphore::new(CALLS_AT_ONCE), evictions: Semaphore::new(EVICTIONS_AT_ONCE) }
    }

    /// Returns the object, or `None` if the API server says that there is none of that name.
    pub async fn get<T>(&self, path: String) -> Result<Option<T>>
    where
        Json<T>: DeserializeOwned,
    {
        let answer = self.send(&ApiCall::get(path)).await?;
        if answer.is_absent() { Ok(None) } else { answer.object().map(Some) }
    }

    /// Sends a call, and repeats a throttled read. Any answer is `Ok`, whatever its status.
    pub async fn send(&self, call: &ApiCall) -> Result<ApiAnswer> {
        let mut patience = if call.method == Method::GET { PATIENCE } else { Duration::ZERO };
        loop {
            let answer = self.exchange(call, &self.calls, CALL_LIMIT).await?;
            let wait = answer.retry_after.unwrap_or_default().max(Duration::from_secs(1));
            match patience.checked_sub(wait) {
                Some(rest) if answer.code == StatusCode::TOO_MANY_REQUESTS => patience = rest,
                _ => return Ok(answer),
            }
            sleep(wait).await;
        }
    }

    /// Sends an eviction or a deletion, either of which may hang on an admission webhook.
    pub async fn remove_pod(&self, call: &ApiCall) -> Result<ApiAnswer> {
        self.exchange(call, &self.evictions, EVICTION_LIMIT).await
    }

    /// Returns the body of a successful answer while it is still arriving.
    pub async fn stream(&self, call: &ApiCall) -> Result<Body> {
        let deadline = Instant::now() + CALL_LIMIT;
        let response = self.open(call, deadline).await?;
        if response.status().is_success() {
            Ok(response.into_body())
        } else {
            Err(self.finish(call, response, deadline).await?.error())
        }
    }

    async fn exchange(&self, call: &ApiCall, share: &Semaphore, limit: Duration) -> Result<ApiAnswer> {
        let Ok(_place) = timeout(QUEUE_LIMIT, share.acquire()).await else {
            return Err(call.failed(ApiErrorKind::Busy, "too many calls are waiting for the API server"));
        };
        let deadline = Instant::now() + limit;
        let response = self.open(call, deadline).await?;
        self.finish(call, response, deadline).await
    }

    /// Sends the request and returns the response, unread. It tries once more after a 401, which writes nothing, and
    /// when a read's connection broke at once, as an idle one does after a function was frozen.
    async fn open(&self, call: &ApiCall, deadline: Instant) -> Result<Response<Body>> {
        let began = Instant::now();
        let mut first = true;
        loop {
            let Ok(client) = timeout_at(deadline, self.connector.client()).await else {
                return Err(call.failed(
                    ApiErrorKind::Unknown,
                    "the cluster's address or credentials did not come in time",
                ));
            };
            let result = match timeout_at(deadline, client?.send(call.request()?)).await {
                Ok(Ok(response)) if response.status() != StatusCode::UNAUTHORIZED => return Ok(response),
                Ok(Ok(response)) => Ok(response),
                Ok(Err(error)) => Err(unreachable(call, &describe(&error))),
                Err(_) => Err(unreachable(call, "no answer in time")),
            };
            let stale = if result.is_ok() { Stale::Credentials } else { Stale::Connections };
            self.connector.invalidate(stale).await;
            let stale_read = call.method == Method::GET && began.elapsed() < Duration::from_secs(1);
            if !(std::mem::take(&mut first) && (result.is_ok() || stale_read)) {
                return result;
            }
        }
    }

    async fn finish(&self, call: &ApiCall, response: Response<Body>, deadline: Instant) -> Result<ApiAnswer> {
        let (head, mut body) = response.into_parts();
        let mut bytes = Vec::new();
        let read = async {
            while let Some(frame) = body.frame().await {
                bytes.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
            }
            Ok::<_, kube::Error>(())
        };
        let why = match timeout_at(deadline, read).await {
            Ok(Ok(())) => return Ok(ApiAnswer::new(call.name(), &head, bytes)),
            Ok(Err(error)) => describe(&error),
            Err(_) => "its answer did not end in time".to_owned(),
        };
        self.connector.invalidate(Stale::Connections).await;
        Err(unreachable(call, &why))
    }
}

fn unreachable(call: &ApiCall, why: &str) -> ApiError {
    call.failed(ApiErrorKind::Unknown, format_args!("cannot reach the API server: {why}"))
}

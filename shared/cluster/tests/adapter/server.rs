use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use async_trait::async_trait;
use kube::client::Body;
use offramp_cluster::{Connector, KubeCluster, Stale};
use offramp_core::{
    InstanceId,
    kubernetes::{ObjectName, Pod},
};
use offramp_engine::ApiError;
use serde_json::{Value, json};

#[derive(Debug, Clone)]
pub struct Request {
    /// Such as `GET /api/v1/nodes?limit=500`.
    pub line: String,
    pub body: Value,
}

#[derive(Clone)]
pub enum Reply {
    Answer { code: u16, body: String, retry_after: Option<u32> },
    Reset,
    Silence,
}

pub fn ok(body: Value) -> Reply {
    plain(200, &body.to_string())
}

pub fn plain(code: u16, body: &str) -> Reply {
    Reply::Answer { code, body: body.to_owned(), retry_after: None }
}

pub fn status(code: u16, message: &str, details: Value) -> Reply {
    plain(code, &json!({"kind": "Status", "code": code, "message": message, "details": details}).to_string())
}

pub fn absent() -> Reply {
    status(404, "not found", json!({"name": "x", "kind": "things"}))
}

pub fn throttled(seconds: u32) -> Reply {
    Reply::Answer {
        code: 429,
        body: "Too many requests, please try again later.".into(),
        retry_after: Some(seconds),
    }
}

pub fn page(items: Value, next: &str) -> Reply {
    ok(json!({"metadata": {"resourceVersion": "7", "continue": next}, "items": items}))
}

pub fn node(name: &str, instance: u64) -> Value {
    let provider_id = format!("aws:///z/{}", InstanceId::numbered(instance));
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    json!({"metadata": {"name": name}, "spec": {"providerID": provider_id}, "status": status})
}

pub fn pod() -> Pod {
    Pod { name: ObjectName::new("shop", "db-0"), uid: "old".into(), ..Pod::default() }
}

type Script = dyn FnMut(&Request) -> Reply + Send;

#[derive(Clone)]
pub struct Server {
    script: Arc<Mutex<Script>>,
    requests: Arc<Mutex<Vec<Request>>>,
    invalidations: Arc<AtomicUsize>,
}

impl Server {
    pub fn answering(script: impl FnMut(&Request) -> Reply + Send + 'static) -> (Self, KubeCluster) {
        let server = Self {
            script: Arc::new(Mutex::new(script)),
            requests: Arc::default(),
            invalidations: Arc::default(),
        };
        (server.clone(), KubeCluster::new(Arc::new(server)))
    }

    /// Gives these replies in order, and the last one for ever.
    pub fn replying<const N: usize>(replies: [Reply; N]) -> (Self, KubeCluster) {
        let mut sent = 0;
        Self::answering(move |_| {
            sent += 1;
            replies[sent.min(N) - 1].clone()
        })
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn lines(&self) -> Vec<String> {
        self.requests().into_iter().map(|request| request.line).collect()
    }

    pub fn invalidations(&self) -> usize {
        self.invalidations.load(SeqCst)
    }

    async fn serve(self, request: http::Request<Body>) -> std::io::Result<http::Response<Body>> {
        let line = format!("{} {}", request.method(), request.uri());
        let body =
            serde_json::from_slice(&request.into_body().collect_bytes().await.unwrap()).unwrap_or_default();
        let request = Request { line, body };
        let reply = self.script.lock().unwrap()(&request);
        self.requests.lock().unwrap().push(request);
        match reply {
            Reply::Answer { code, body, retry_after } => {
                let mut response = http::Response::builder().status(code);
                if let Some(seconds) = retry_after {
                    response = response.header("retry-after", seconds);
                }
                Ok(response.body(body.into_bytes().into()).unwrap())
            }
            Reply::Reset => Err(std::io::ErrorKind::ConnectionReset.into()),
            Reply::Silence => std::future::pending().await,
        }
    }
}

#[async_trait]
impl Connector for Server {
    async fn client(&self) -> Result<kube::Client, ApiError> {
        let server = self.clone();
        Ok(kube::Client::new(tower::service_fn(move |request| server.clone().serve(request)), "default"))
    }

    async fn invalidate(&self, _: Stale) {
        self.invalidations.fetch_add(1, SeqCst);
    }
}

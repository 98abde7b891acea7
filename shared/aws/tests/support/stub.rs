//! A loopback HTTP server that answers from a script and keeps what it was asked.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use aws_config::{BehaviorVersion, Region, SdkConfig};
use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri},
    response::IntoResponse,
};

// The `config` module of whichever SDK the including crate has.
use super::sdk::{Credentials, SharedCredentialsProvider};

#[derive(Debug, Clone)]
pub struct Asked {
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
}

impl Asked {
    pub fn form(&self) -> BTreeMap<String, String> {
        form_urlencoded::parse(self.body.as_bytes()).into_owned().collect()
    }

    /// Empty if the form has no such field.
    pub fn field(&self, name: &str) -> String {
        self.form().remove(name).unwrap_or_default()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

/// A status and a body.
pub type Reply = (u16, String);
/// As a status: never answer.
pub const HANG: u16 = 0;

#[derive(Clone)]
pub struct Stub {
    pub url: String,
    asked: Arc<Mutex<Vec<Asked>>>,
}

impl Stub {
    /// The script also gets the number of earlier requests.
    pub async fn start(script: impl Fn(&Asked, usize) -> Reply + Send + Sync + 'static) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        Self::serve(format!("http://{}", listener.local_addr().unwrap()), listener, script)
    }

    pub fn serve(
        url: String,
        listener: impl axum::serve::Listener<Addr = std::net::SocketAddr>,
        script: impl Fn(&Asked, usize) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let stub = Self { url, asked: Arc::default() };
        let (log, script) = (stub.asked.clone(), Arc::new(script));
        let app = Router::new().fallback(move |uri: Uri, headers: HeaderMap, body: String| {
            let (asked, mut log) = (Asked { path: uri.to_string(), headers, body }, log.lock().unwrap());
            let (status, body) = script(&asked, log.len());
            log.push(asked);
            async move {
                if status == HANG {
                    std::future::pending::<()>().await;
                }
                (StatusCode::from_u16(status).unwrap(), [("location", "/elsewhere")], body).into_response()
            }
        });
        tokio::spawn(axum::serve(listener, app).into_future());
        stub
    }

    pub fn asked(&self) -> Vec<Asked> {
        self.asked.lock().unwrap().clone()
    }
}

/// Made-up credentials and one endpoint, and nothing from the environment.
pub fn config(url: &str) -> SdkConfig {
    let credentials =
        Credentials::new("AKIDEXAMPLE", "made-up-secret", Some("made-up-session".into()), None, "test");
    SdkConfig::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new("eu-west-1"))
        .endpoint_url(url)
        .credentials_provider(SharedCredentialsProvider::new(credentials))
        .build()
}

/// An answer in the Query protocol of Auto Scaling, Elastic Load Balancing and SNS.
pub fn query_answer(asked: &Asked, result: &str) -> Reply {
    let action = asked.field("Action");
    (200, format!("<{action}Response><{action}Result>{result}</{action}Result></{action}Response>"))
}

/// An error in the dialect of the service that was asked.
pub fn error(asked: &Asked, status: u16, code: &str, message: &str) -> Reply {
    let error = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
    let body = match asked.field("Version").as_str() {
        "" => serde_json::json!({"__type": code, "message": message}).to_string(),
        "2016-11-15" => format!("<Response><Errors>{error}</Errors></Response>"),
        _ => format!("<ErrorResponse>{error}</ErrorResponse>"),
    };
    (status, body)
}

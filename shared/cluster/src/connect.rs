//! Where clients come from.

use std::{error::Error, path::Path, time::Duration};

use async_trait::async_trait;
use kube::config::{KubeConfigOptions, Kubeconfig};
use offramp_core::text::clip;
use offramp_engine::{ApiError, ApiErrorKind};
use tokio::sync::Mutex;

/// Hands out a client with working credentials.
#[async_trait]
pub trait Connector: Send + Sync {
    /// Returns a client. It is called before every request, so an implementation caches it.
    async fn client(&self) -> Result<kube::Client, ApiError>;

    /// Makes the next client renew the part that has failed.
    async fn invalidate(&self, stale: Stale);
}

/// The part of a client that has failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stale {
    Credentials,
    /// All connections: where one has failed or gone silent, the idle ones may be dead too.
    Connections,
}

/// Returns a client that gives up on a connection in seconds and never repeats a request by itself.
pub fn client_for(mut config: kube::Config) -> Result<kube::Client, ApiError> {
    // kube would repeat an eviction that a PDB refuses for several minutes.
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(4));
    config.write_timeout = Some(Duration::from_secs(10));
    // Watches are silent for long. Each call has a limit of its own instead.
    config.read_timeout = None;
    kube::Client::try_from(config).map_err(|error| unusable("cannot make a Kubernetes client", &error))
}

/// Connects as kubectl does.
pub struct KubeconfigConnector {
    /// The configuration, read once, so that switching contexts elsewhere never moves a running command.
    config: kube::Config,
    context: String,
    client: Mutex<Option<kube::Client>>,
}

impl KubeconfigConnector {
    /// Reads `path`, or else `KUBECONFIG` or `~/.kube/config`. With none of them, a pod's own account is used.
    pub async fn load(path: Option<&Path>, context: Option<&str>) -> Result<Self, ApiError> {
        let (config, context) = match path.map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
            Ok(file) => {
                let name = context.map(str::to_owned).or_else(|| file.current_context.clone());
                let options = KubeConfigOptions { context: name.clone(), ..KubeConfigOptions::default() };
                let config = kube::Config::from_custom_kubeconfig(file, &options).await;
                (
                    config.map_err(|error| unusable("cannot use the kubeconfig", &error))?,
                    name.unwrap_or_default(),
                )
            }
            Err(error) => {
                let in_pod = (path.is_none() && context.is_none()).then(kube::Config::incluster);
                let config = in_pod
                    .and_then(Result::ok)
                    .ok_or_else(|| unusable("cannot read a kubeconfig", &error))?;
                (config, "in-cluster".to_owned())
            }
        };
        // Made now, since a credential plugin may take longer than a call's limit, or ask for a code.
        let client = Mutex::new(Some(client_for(config.clone())?));
        Ok(Self { config, context, client })
    }

    pub fn context(&self) -> &str {
        &self.context
    }
}

#[async_trait]
impl Connector for KubeconfigConnector {
    async fn client(&self) -> Result<kube::Client, ApiError> {
        let mut kept = self.client.lock().await;
        match &*kept {
            Some(client) => Ok(client.clone()),
            None => Ok(kept.insert(client_for(self.config.clone())?).clone()),
        }
    }

    async fn invalidate(&self, _: Stale) {
        *self.client.lock().await = None;
    }
}

fn unusable(what: &str, error: &(dyn Error + 'static)) -> ApiError {
    ApiError::cluster(ApiErrorKind::Refused, format!("{what}: {}", describe(error)))
}

/// Returns an error with its causes, on one line.
pub(crate) fn describe(error: &(dyn Error + 'static)) -> String {
    // kube prints a failed plugin's output, which may hold a token.
    let causes = || std::iter::successors(Some(error), |error| (*error).source());
    if let Some(kube::client::AuthError::AuthExecRun { cmd, out }) = causes().find_map(|e| e.downcast_ref()) {
        let complaint = String::from_utf8_lossy(&out.stderr);
        return clip(
            format!("{cmd} gave no credentials ({}) {}", out.status, complaint.trim()).trim_end(),
            400,
        );
    }
    let mut text = String::new();
    for cause in causes() {
        // A YAML error goes on to quote the file.
        let cause = cause.to_string();
        let line = cause.lines().next().unwrap_or_default();
        if !text.contains(line) {
            text += if text.is_empty() { "" } else { ": " };
            text += line;
        }
    }
    clip(&text, 400)
}

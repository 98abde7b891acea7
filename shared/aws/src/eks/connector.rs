use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use aws_credential_types::provider::ProvideCredentials;
use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderValue, Request, Uri, header::AUTHORIZATION};
use kube::{Client, client::Body};
use offramp_cluster::{Connector, Stale, client_for};
use offramp_core::{SignedDuration, Timestamp, minutes, seconds};
use offramp_engine::{ApiError, ApiErrorKind, Clock, Result};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::{sync::Mutex, time::timeout};

use super::{DESCRIBE_CLUSTER, no_such_cluster, token::EksToken};
use crate::{Account, call::causes};

/// How often the cluster is described again, since its certificate authority can be rotated.
const REREAD_AFTER: SignedDuration = minutes(10);
/// However many requests fail, EKS is asked no more often than this.
const REREAD_GAP: SignedDuration = seconds(10);
/// While an endpoint is known, a slow EKS API holds up a drain for no longer than this.
const REREAD_LIMIT: Duration = Duration::from_secs(1);
/// How long an error is kept, so that callers who queued behind a failed attempt share it.
const ERROR_KEPT: SignedDuration = seconds(1);
const CREDENTIALS_LIMIT: Duration = Duration::from_secs(10);

/// Reaches a cluster by its name, as the account's current identity. Nothing is fetched before the first use.
pub struct EksConnector {
    account: Arc<Account>,
    cluster: String,
    clock: Clock,
    state: Mutex<ConnectorState>,
}

#[derive(Default)]
struct ConnectorState {
    link: Option<Link>,
    /// A client that adds the token to the link's requests, and when to renew that.
    signed_in: Option<(Client, Timestamp)>,
    failed: Option<(ApiError, Timestamp)>,
}

/// The pool of connections. It knows no token, and so outlives them.
#[derive(Clone)]
struct Link {
    endpoint: Arc<ClusterEndpoint>,
    read_at: Timestamp,
    client: Client,
    broke: bool,
}

#[derive(PartialEq)]
struct ClusterEndpoint {
    url: Uri,
    authorities: Vec<Vec<u8>>,
}

impl EksConnector {
    pub fn new(account: Arc<Account>, cluster: &str) -> Self {
        Self { account, cluster: cluster.to_owned(), clock: Clock::System, state: Mutex::default() }
    }

    #[must_use]
    pub fn with_clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    async fn connect(&self, state: &mut ConnectorState) -> Result<Client> {
        let link = self.current_link(state).await?;
        if let Some((client, _)) = state.signed_in.as_ref().filter(|(_, until)| self.clock.now() < *until) {
            return Ok(client.clone());
        }
        let token = self.token().await?;
        let client = link.signed_in(token.authorization);
        state.signed_in = Some((client.clone(), token.renew_at));
        Ok(client)
    }

    async fn current_link(&self, state: &mut ConnectorState) -> Result<Link> {
        let Some(known) = &mut state.link else {
            let link = Link::to(Arc::new(self.endpoint().await?), self.clock.now())?;
            return Ok(state.link.insert(link).clone());
        };
        let broke = known.broke;
        if self.clock.now() >= known.read_at + if broke { REREAD_GAP } else { REREAD_AFTER } {
            let endpoint = match timeout(REREAD_LIMIT, self.endpoint()).await {
                Ok(Ok(endpoint)) => Arc::new(endpoint),
                // The cluster may be reachable while the EKS API is not.
                _ => known.endpoint.clone(),
            };
            known.read_at = self.clock.now();
            if broke || endpoint != known.endpoint {
                *known = Link::to(endpoint, known.read_at)?;
                state.signed_in = None;
            }
        }
        Ok(known.clone())
    }

    async fn endpoint(&self) -> Result<ClusterEndpoint> {
        let found = self.account.cluster(&self.cluster).await?;
        let found = found.ok_or_else(|| no_such_cluster(&self.account, &self.cluster))?;
        // A token must never travel in the clear.
        let url = found.endpoint().and_then(|url| url.parse::<Uri>().ok());
        let url = url.filter(|url| url.scheme_str() == Some("https"));
        let authorities = found.certificate_authority().and_then(|authority| certificates(authority.data()?));
        Ok(ClusterEndpoint {
            url: url.ok_or_else(|| DESCRIBE_CLUSTER.lacks("https endpoint"))?,
            authorities: authorities.ok_or_else(|| DESCRIBE_CLUSTER.lacks("certificate authority"))?,
        })
    }

    async fn token(&self) -> Result<EksToken> {
        let refused =
            |why: &str| ApiError::cluster(ApiErrorKind::Refused, format!("cannot sign an EKS token: {why}"));
        let provider = self.account.config().credentials_provider();
        let provider = provider.ok_or_else(|| refused("no AWS credentials are set"))?;
        let credentials = timeout(CREDENTIALS_LIMIT, provider.provide_credentials())
            .await
            .map_err(|_| refused("the AWS credentials did not come in time"))?
            .map_err(|error| refused(&causes(&error)))?;
        EksToken::sign(credentials, self.account.region(), &self.cluster, self.clock.now()).map_err(refused)
    }
}

#[async_trait]
impl Connector for EksConnector {
    async fn client(&self) -> Result<Client> {
        let mut state = self.state.lock().await;
        if let Some((error, _)) = state.failed.as_ref().filter(|(_, at)| self.clock.now() < *at + ERROR_KEPT)
        {
            return Err(error.clone());
        }
        // Whichever step failed, what the caller cannot reach is the cluster.
        let client =
            self.connect(&mut state).await.map_err(|error| ApiError::cluster(error.kind, error.message));
        state.failed = client.as_ref().err().map(|error| (error.clone(), self.clock.now()));
        client
    }

    async fn invalidate(&self, stale: Stale) {
        let mut state = self.state.lock().await;
        state.signed_in = None;
        if let Some(link) = &mut state.link {
            link.broke |= stale == Stale::Connections;
        }
    }
}

impl Link {
    fn to(endpoint: Arc<ClusterEndpoint>, read_at: Timestamp) -> Result<Self> {
        let mut config = kube::Config::new(endpoint.url.clone());
        config.root_cert = Some(endpoint.authorities.clone());
        Ok(Self { client: client_for(config)?, endpoint, read_at, broke: false })
    }

    fn signed_in(self, authorization: HeaderValue) -> Client {
        let service = tower::service_fn(move |mut request: Request<Body>| {
            request.headers_mut().insert(AUTHORIZATION, authorization.clone());
            let client = self.client.clone();
            async move { client.send(request).await }
        });
        Client::new(service, "default")
    }
}

/// Returns every certificate of the bundle, which holds two during a rotation.
fn certificates(bundle: &str) -> Option<Vec<Vec<u8>>> {
    let pem = STANDARD.decode(bundle.split_whitespace().collect::<String>()).ok()?;
    let all: Option<Vec<_>> =
        CertificateDer::pem_slice_iter(&pem).map(|der| Some(der.ok()?.to_vec())).collect();
    all.filter(|all| !all.is_empty())
}

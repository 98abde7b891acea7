use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures::future::join_all;
use offramp_cluster::KubeCluster;
use offramp_core::Timestamp;
use offramp_engine::{Api, Clock, Cluster, Result};
use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::stub::{self, Stub};
use crate::{Account, EksConnector};

struct TlsListener {
    tcp: TcpListener,
    tls: TlsAcceptor,
    connections: Arc<AtomicUsize>,
}

impl axum::serve::Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, address) = self.tcp.accept().await.unwrap();
            self.connections.fetch_add(1, Relaxed);
            if let Ok(stream) = self.tls.accept(stream).await {
                return (stream, address);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}

/// An API server that has no nodes, and an EKS that describes it.
struct Rig {
    cluster: KubeCluster,
    server: Stub,
    eks: Stub,
    certificate: String,
    /// The bundle that EKS gives out. `None`: EKS refuses.
    bundle: Arc<Mutex<Option<String>>>,
    connections: Arc<AtomicUsize>,
}

fn certify() -> rcgen::CertifiedKey<rcgen::KeyPair> {
    rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap()
}

impl Rig {
    /// `status` answers a request, given the number of earlier ones.
    async fn start(status: fn(usize) -> u16) -> Self {
        let (own, connections) = (certify(), Arc::<AtomicUsize>::default());
        let key = PrivateKeyDer::try_from(own.signing_key.serialize_der()).unwrap();
        let config =
            ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![own.cert.der().clone()], key);
        let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", tcp.local_addr().unwrap());
        let listener =
            TlsListener { tcp, tls: Arc::new(config.unwrap()).into(), connections: connections.clone() };
        let server = Stub::serve(url.clone(), listener, move |_, earlier| {
            let code = status(earlier);
            let reason = if code == 401 { "Unauthorized" } else { "NotFound" };
            let details = json!({"name": "a", "kind": "nodes"});
            (code, json!({"kind": "Status", "status": "Failure", "reason": reason, "code": code, "details": details}).to_string())
        });
        let bundle = Arc::new(Mutex::new(Some(certify().cert.pem() + &own.cert.pem())));
        let given = bundle.clone();
        let eks = Stub::start(move |asked, _| match &*given.lock().unwrap() {
            None => stub::error(asked, 403, "AccessDeniedException", "no"),
            Some(pem) => {
                let cluster =
                    json!({"endpoint": url, "certificateAuthority": {"data": STANDARD.encode(pem)}});
                (200, json!({"cluster": cluster}).to_string())
            }
        })
        .await;
        let connector = EksConnector::new(Account::new(&stub::config(&eks.url)).unwrap(), "demo");
        let cluster = KubeCluster::new(Arc::new(connector.with_clock(Clock::starting_at(Timestamp::now()))));
        Self { cluster, server, eks, certificate: own.cert.pem(), bundle, connections }
    }

    async fn read(&self) -> Result<()> {
        self.cluster.node("a").await.map(|node| assert_eq!(node, None))
    }

    fn tokens(&self) -> Vec<String> {
        self.server.asked().iter().map(|asked| asked.header("authorization").to_owned()).collect()
    }

    fn give(&self, bundle: Option<String>) {
        *self.bundle.lock().unwrap() = bundle;
    }
}

async fn skip(seconds: u64) {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn the_first_uses_share_one_lookup_and_trust_the_whole_bundle() {
    let rig = Rig::start(|_| 404).await;
    assert_eq!(rig.eks.asked().len(), 0);
    assert!(join_all((0..5).map(|_| rig.read())).await.iter().all(Result::is_ok));
    assert_eq!(rig.eks.asked()[0].path, "/clusters/demo");
    assert_eq!(rig.eks.asked().len(), 1);
    assert!(
        rig.tokens().iter().all(|token| token.starts_with("Bearer k8s-aws-v1.") && *token == rig.tokens()[0])
    );
}

#[tokio::test]
async fn an_old_token_is_renewed_even_while_eks_is_down() {
    let rig = Rig::start(|_| 404).await;
    rig.read().await.unwrap();
    rig.give(None);
    for wait in [13 * 60, 60] {
        skip(wait).await;
        rig.read().await.unwrap();
    }
    let tokens = rig.tokens();
    assert!(tokens[0] == tokens[1] && tokens[1] != tokens[2]);
    assert_eq!(rig.eks.asked().len(), 2);
}

#[tokio::test]
async fn a_rejected_token_is_renewed_and_tried_once_on_the_same_connection() {
    let rig = Rig::start(|earlier| if earlier == 1 || earlier > 2 { 401 } else { 404 }).await;
    rig.read().await.unwrap();
    skip(5).await;
    rig.read().await.unwrap();
    assert_ne!(rig.tokens()[1], rig.tokens()[2]);
    let error = rig.read().await.unwrap_err();
    assert_eq!((rig.tokens().len(), rig.connections.load(Relaxed)), (5, 1));
    assert!(!error.message.contains("k8s-aws-v1"), "{error}");
}

#[tokio::test]
async fn a_failed_connection_has_the_authority_read_again() {
    let rig = Rig::start(|_| 404).await;
    rig.give(Some(certify().cert.pem()));
    rig.read().await.unwrap_err();
    assert_eq!(rig.tokens().len(), 0);
    rig.give(Some(rig.certificate.clone()));
    skip(10).await;
    rig.read().await.unwrap();
}

#[tokio::test]
async fn after_a_silent_connection_its_idle_neighbours_are_not_used() {
    let rig = Rig::start(|earlier| if earlier == 5 { stub::HANG } else { 404 }).await;
    assert!(join_all((0..5).map(|_| rig.read())).await.iter().all(Result::is_ok));
    let outwait = async {
        while rig.tokens().len() < 6 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        skip(60).await;
    };
    let (silent, ()) = tokio::join!(rig.read(), outwait);
    assert!(silent.unwrap_err().message.contains("no answer in time"));
    let before = rig.connections.load(Relaxed);
    rig.read().await.unwrap();
    assert!(before > 1 && rig.connections.load(Relaxed) > before);
}

#[tokio::test]
async fn a_failed_lookup_is_a_fault_of_the_cluster_that_passes() {
    let rig = Rig::start(|_| 404).await;
    rig.give(None);
    let error = rig.read().await.unwrap_err();
    assert!(error.api == Api::Cluster && error.message.contains("eks:DescribeCluster"), "{error}");
    rig.give(Some(rig.certificate.clone()));
    skip(1).await;
    rig.read().await.unwrap();
}

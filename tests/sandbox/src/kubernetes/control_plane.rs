use std::{
    collections::BTreeMap,
    fs::{self, File},
    net::TcpStream,
    path::PathBuf,
    process::{Child, Command},
    sync::Mutex,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};

use super::{Api, Audit, audit, authenticator::Authenticator, certificates::Certificates, distance};
use crate::{
    hosts::{self, BRIDGE},
    janitor::{Janitor, free_port},
    programs,
    sync::{Task, lock, until},
};

const API_SERVER: &str = "kube-apiserver";
/// etcd takes 1.5 MiB in one request.
const PUTS_A_TRANSACTION: usize = 32;

/// What `reset` empties, owners first.
const COLLECTIONS: &[&str] = &[
    "/apis/offramp.internal/v1/pastretirements",
    "/apis/offramp.internal/v1/retirementpolicies",
    "/apis/offramp.internal/v1/rolls",
    "/apis/offramp.internal/v1/pauses",
    "/apis/offramp.internal/v1/retirements",
    "/apis/coordination.k8s.io/v1/namespaces/offramp/leases",
    "/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers",
    "/apis/apps/v1/namespaces/default/deployments",
    "/apis/apps/v1/namespaces/default/replicasets",
    "/apis/apps/v1/namespaces/default/daemonsets",
    "/apis/apps/v1/namespaces/default/statefulsets",
    "/apis/batch/v1/namespaces/default/jobs",
    "/apis/policy/v1/namespaces/default/poddisruptionbudgets",
    "/api/v1/namespaces/default/resourcequotas",
    "/api/v1/namespaces/default/pods",
    "/api/v1/namespaces/default/persistentvolumeclaims",
    "/api/v1/persistentvolumes",
    "/api/v1/nodes",
    "/api/v1/namespaces/default/events",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Controllers {
    On,
    /// Only etcd and the API server, with no kubelet either, which is much quicker to fill with objects.
    Off,
    /// With those that real hosts need too. The sandbox then has such hosts, so it must run in a bed.
    ForRealHosts,
}

/// Those who have a fixed token, and so need no AWS.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum User {
    /// The control plane and the sandbox itself. It is neither audited nor throttled.
    System,
    Administrator,
    /// May do nothing until a test binds a role to the user `developer`.
    Developer,
}

impl User {
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Administrator => "administrator",
            Self::Developer => "developer",
        }
    }

    fn group(self) -> &'static str {
        match self {
            Self::System => "system:masters",
            Self::Administrator => "administrators",
            Self::Developer => "developers",
        }
    }
}

pub struct ControlPlane {
    pub janitor: Janitor,
    pub controllers: Controllers,
    certificates: Certificates,
    port: u16,
    etcd_port: u16,
    servers: Mutex<BTreeMap<&'static str, Child>>,
    authenticator: Authenticator,
    relay: Mutex<Option<(u16, Task)>>,
}

impl ControlPlane {
    pub async fn start(controllers: Controllers) -> Result<Self> {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        match Self::try_start(controllers).await {
            // Someone else can take a port between our look and the server's bind.
            Err(error) if format!("{error:#}").contains("address already in use") => {
                Self::try_start(controllers).await
            }
            started => started,
        }
    }

    async fn try_start(controllers: Controllers) -> Result<Self> {
        ensure!(
            controllers != Controllers::ForRealHosts || hosts::is_in_bed(),
            "real hosts run only in a bed: start this program with hosts::run_in_bed"
        );
        let certificates = Certificates::generate()?;
        let plane = Self {
            janitor: Janitor::new()?,
            authenticator: Authenticator::start(&certificates)?,
            controllers,
            certificates,
            port: free_port()?,
            etcd_port: free_port()?,
            servers: Mutex::default(),
            relay: Mutex::default(),
        };
        plane.write_files()?;
        plane.start_etcd().await?;
        plane.start_api_server().await?;
        if controllers != Controllers::Off {
            plane.start_controllers()?;
        }
        plane
            .api(User::System)?
            .create(json!({
                "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding",
                "metadata": {"name": "administrators"},
                "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
                "subjects": [{"kind": "Group", "name": User::Administrator.group()}],
            }))
            .await?;
        Ok(plane)
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port())
    }

    /// Stores an object that the API server would refuse.
    pub async fn put_in_etcd(&self, key: &str, object: &Value) -> Result<()> {
        self.write_etcd([(key.into(), object.to_string().into())]).await
    }

    /// Stores keys and their values behind the API server's back.
    pub async fn write_etcd(&self, pairs: impl IntoIterator<Item = (Vec<u8>, Vec<u8>)>) -> Result<()> {
        let put = |(key, value)| json!({"requestPut": {"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(value)}});
        let (client, mut puts) = (etcd_client()?, pairs.into_iter().map(put).peekable());
        while puts.peek().is_some() {
            let some = Value::from_iter(puts.by_ref().take(PUTS_A_TRANSACTION));
            self.ask_etcd(&client, "txn", json!({"success": some})).await?;
        }
        Ok(())
    }

    pub async fn read_etcd(&self, key: &str) -> Result<Vec<u8>> {
        let found =
            self.ask_etcd(&etcd_client()?, "range", json!({"key": BASE64_STANDARD.encode(key)})).await?;
        let value = found["kvs"][0]["value"].as_str().with_context(|| format!("etcd has no {key}"))?;
        Ok(BASE64_STANDARD.decode(value)?)
    }

    async fn ask_etcd(&self, client: &reqwest::Client, method: &str, body: Value) -> Result<Value> {
        let request = client.post(format!("http://127.0.0.1:{}/v3/kv/{method}", self.etcd_port));
        Ok(request.json(&body).send().await?.error_for_status()?.json().await?)
    }

    pub fn port(&self) -> u16 {
        lock(&self.relay).as_ref().map_or(self.port, |(port, _)| *port)
    }

    /// Whoever learns the address from now on is this far from the API server.
    pub async fn move_away(&self, round_trip: Duration) -> Result<()> {
        let relay = distance::relay(self.port, round_trip).await?;
        *lock(&self.relay) = Some(relay);
        Ok(())
    }

    /// In base64, as EKS and kubeconfigs give it.
    pub fn authority(&self) -> String {
        BASE64_STANDARD.encode(&self.certificates.authority)
    }

    pub fn authority_pem(&self) -> &str {
        &self.certificates.authority
    }

    pub fn kubeconfig(&self, user: User) -> PathBuf {
        self.file(&format!("{}.kubeconfig", user.name()))
    }

    pub fn api(&self, user: User) -> Result<Api> {
        let port = if user == User::System { self.port } else { self.port() };
        let mut config = kube::Config::new(format!("https://127.0.0.1:{port}").parse()?);
        let authority = CertificateDer::from_pem_slice(self.certificates.authority.as_bytes())?;
        config.root_cert = Some(vec![authority.to_vec()]);
        config.auth_info.token = Some(self.token(user).into());
        config.default_retry = false;
        Ok(Api::new(config.try_into()?))
    }

    /// For the kubelets and kube-proxies of real hosts.
    pub(crate) fn kubeconfig_over_bridge(&self) -> String {
        self.config_for(
            &format!("https://{BRIDGE}:{}", self.port),
            json!({"token": self.token(User::System)}),
        )
    }

    pub fn audit(&self) -> Audit {
        Audit::open(self.file("audit.log"))
    }

    /// As hard to guess as the server's key.
    pub fn token(&self, user: User) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.certificates.key.as_bytes());
        hex::encode(hmac::sign(&key, user.name().as_bytes()))
    }

    fn file(&self, name: &str) -> PathBuf {
        self.janitor.folder().join(name)
    }

    fn write_files(&self) -> Result<()> {
        let mut tokens = String::new();
        for user in [User::System, User::Administrator, User::Developer] {
            let token = self.token(user);
            tokens += &format!("{token},{0},{0},{1}\n", user.name(), user.group());
            fs::write(self.kubeconfig(user), self.config_for(&self.url(), json!({"token": token})))?;
        }
        let webhook = self.config_for(&format!("https://{}/", self.authenticator.address), json!({}));
        for (name, text) in [
            ("tokens.csv", &*tokens),
            ("webhook.kubeconfig", &webhook),
            ("audit.yaml", audit::POLICY),
            ("server.crt", &self.certificates.certificate),
            ("server.key", &self.certificates.key),
            ("server.pub", &self.certificates.public_key),
        ] {
            fs::write(self.file(name), text)?;
        }
        Ok(())
    }

    fn config_for(&self, server: &str, user: Value) -> String {
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": {"server": server, "certificate-authority-data": self.authority()}}],
            "users": [{"name": "sandbox", "user": user}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
        })
        .to_string()
    }

    /// No argument holds a space, since every file is named from the working folder.
    fn spawn(&self, name: &'static str, arguments: &str) -> Result<()> {
        let mut command = self.janitor.command(programs::kubernetes(name)?);
        command.args(arguments.split_whitespace());
        self.run(name, command)
    }

    /// Runs a server for as long as the control plane lasts.
    pub(crate) fn run(&self, name: &'static str, mut command: Command) -> Result<()> {
        let log = File::create(self.file(&format!("{name}.log")))?;
        // Trades memory for processor time, which the control plane shares with what it is testing.
        command.env("GOGC", "200").stdout(log.try_clone()?).stderr(log);
        lock(&self.servers).insert(name, command.spawn().with_context(|| format!("cannot start {name}"))?);
        Ok(())
    }

    /// Empty if no such server has run.
    pub(crate) fn log_of(&self, name: &str) -> Vec<String> {
        let log = fs::read_to_string(self.file(&format!("{name}.log")));
        log.unwrap_or_default().lines().map(Into::into).collect()
    }

    /// Fails with the end of its log if a server has exited.
    pub fn check(&self) -> Result<()> {
        for (name, server) in lock(&self.servers).iter_mut() {
            if let Some(status) = server.try_wait()? {
                let lines = self.log_of(name);
                bail!("{name} ended with {status}:\n{}", lines[lines.len().saturating_sub(15)..].join("\n"));
            }
        }
        Ok(())
    }

    async fn start_etcd(&self) -> Result<()> {
        let [clients, peers] = [self.etcd_port, free_port()?].map(|port| format!("http://127.0.0.1:{port}"));
        self.spawn(
            "etcd",
            &format!(
                "--data-dir=etcd --unsafe-no-fsync --listen-client-urls={clients} --advertise-client-urls={clients}
                 --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
            ),
        )?;
        until("etcd", async || {
            self.check().map(|()| TcpStream::connect(("127.0.0.1", self.etcd_port)).ok().map(drop))
        })
        .await
    }

    pub async fn start_api_server(&self) -> Result<()> {
        // A bed's only addresses are its loopback and its bridge.
        let (address, taints) = match self.controllers {
            Controllers::ForRealHosts => ("0.0.0.0", ""),
            Controllers::On | Controllers::Off => ("127.0.0.1", ",TaintNodesByCondition"),
        };
        self.spawn(
            API_SERVER,
            &format!(
                "--etcd-servers=http://127.0.0.1:{} --secure-port={} --bind-address={address}
                 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
                 --tls-cert-file=server.crt --tls-private-key-file=server.key --service-account-issuer=sandbox
                 --service-account-key-file=server.pub --service-account-signing-key-file=server.key
                 --anonymous-auth=false --token-auth-file=tokens.csv --authorization-mode=RBAC
                 --authentication-token-webhook-config-file=webhook.kubeconfig --authentication-token-webhook-version=v1
                 --disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection{taints}
                 --audit-policy-file=audit.yaml --audit-log-path=audit.log --audit-log-maxsize=10000",
                self.etcd_port, self.port
            ),
        )?;
        let api = self.api(User::System)?;
        until("the API server", async || {
            self.check()?;
            let ready =
                api.client().request_text(http::Request::get("/readyz").body(Vec::new())?).await.is_ok();
            Ok((ready && api.get("/api/v1/namespaces/default").await.is_ok()).then_some(()))
        })
        .await
    }

    /// As a crash would.
    pub fn stop_api_server(&self) -> Result<()> {
        if let Some(mut server) = lock(&self.servers).remove(API_SERVER) {
            server.kill()?;
            server.wait()?;
        }
        Ok(())
    }

    fn start_controllers(&self) -> Result<()> {
        let common = "--kubeconfig=system.kubeconfig --secure-port=0 --leader-elect=false
                      --kube-api-qps=2000 --kube-api-burst=4000";
        let controllers = "deployment,replicaset,statefulset,daemonset,job,disruption,garbagecollector,namespace,horizontalpodautoscaling,resourcequota";
        let for_hosts = match self.controllers {
            Controllers::ForRealHosts => ",nodelifecycle,taint-eviction-controller,endpointslice,podgc",
            Controllers::On | Controllers::Off => "",
        };
        self.spawn("kube-controller-manager", &format!("{common} --controllers={controllers}{for_hosts}"))?;
        self.spawn("kube-scheduler", common)
    }

    /// Removes the nodes, the volumes, Offramp's records and the workloads of the default namespace.
    pub async fn reset(&self) -> Result<()> {
        let api = self.api(User::System)?;
        let at_once = json!({"gracePeriodSeconds": 0, "propagationPolicy": "Background"});
        until("an empty cluster", async || {
            let mut was_empty = true;
            for path in COLLECTIONS {
                if api.find(&format!("{path}?limit=1")).await?.is_some_and(|list| list["items"] != json!([]))
                {
                    was_empty = false;
                    api.delete_with(path, at_once.clone()).await?;
                }
            }
            Ok(was_empty.then_some(()))
        })
        .await
    }
}

fn etcd_client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder().no_proxy().build()
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        for server in lock(&self.servers).values_mut() {
            let _ = server.kill();
            let _ = server.wait();
        }
    }
}

//! What a function keeps between invocations.

use std::sync::Arc;

use offramp_aws::{
    Account, AwsCloud, EksConnector,
    preflight::{self, Check, Role},
};
use offramp_cluster::KubeCluster;
use offramp_core::record::{Entry, EntryKind, Retirement};
use offramp_engine::{Clock, Cloud, Cluster, Engine, Observer, Parts, Rehearsal, Shadow};
use serde_json::{Value, json};

use crate::{
    metrics::{self, Metric},
    settings::Settings,
};

pub struct Context {
    pub settings: Settings,
    pub account: Arc<Account>,
    cluster: Arc<KubeCluster>,
    cloud: Arc<AwsCloud>,
    /// The engine that writes. Absent in shadow mode, so that no engine there can reach the real ports.
    acting: Option<Arc<Engine>>,
}

/// An engine for one piece of work.
pub struct Run {
    pub engine: Arc<Engine>,
    shadowed: Option<(Arc<Shadow>, Arc<Rehearsal>)>,
}

impl Context {
    pub fn new(settings: Settings, account: Arc<Account>) -> Self {
        let name = &settings.scope.cluster;
        let cluster = Arc::new(KubeCluster::new(Arc::new(EksConnector::new(account.clone(), name))));
        let cloud = AwsCloud::new(account.clone(), name).with_wake_queue(&settings.wake_queue_url);
        let cloud = Arc::new(cloud.with_sweep_queue(settings.sweep_queue_url.as_deref()));
        let reporter = Arc::new(Reporter { cluster: name.clone() });
        let acting = (!settings.shadow).then(|| engine(&settings, cluster.clone(), cloud.clone(), reporter));
        Self { settings, account, cluster, cloud, acting }
    }

    /// Returns an engine for one piece of work. There is no other way to get one.
    pub fn run(&self) -> Run {
        if let Some(engine) = &self.acting {
            return Run { engine: engine.clone(), shadowed: None };
        }
        let shadow = Shadow::over(self.cluster.clone(), self.cloud.clone());
        let rehearsal = Arc::new(Rehearsal::default());
        let engine = engine(&self.settings, shadow.clone(), shadow.clone(), rehearsal.clone());
        Run { engine, shadowed: Some((shadow, rehearsal)) }
    }

    pub fn sweep_queue(&self) -> Option<Arc<AwsCloud>> {
        self.settings.sweep_queue_url.as_ref().map(|_| self.cloud.clone())
    }

    pub fn emit(&self, metrics: &[Metric]) {
        metrics::emit(&self.settings.scope.cluster, metrics);
    }

    pub async fn checks(&self, role: Role) -> Vec<Check> {
        let (mut checks, cluster) = tokio::join!(
            preflight::aws_checks(&self.cloud, role, self.settings.shadow),
            self.cluster_checks()
        );
        checks.extend(cluster);
        checks
    }

    pub async fn switch_checks(&self) -> Vec<Check> {
        preflight::switch_checks(&self.cloud, &self.cluster, &self.run().engine, &self.settings.scope).await
    }

    pub async fn cluster_checks(&self) -> Vec<Check> {
        preflight::cluster_checks(&self.cluster, self.settings.shadow).await
    }
}

impl Run {
    /// Returns what the engine would have done and written, in shadow mode only.
    pub fn plan(&self) -> Option<Value> {
        let (shadow, rehearsal) = self.shadowed.as_ref()?;
        Some(json!({"steps": rehearsal.steps(), "withheld": shadow.withheld()}))
    }
}

fn engine(
    settings: &Settings,
    cluster: Arc<dyn Cluster>,
    cloud: Arc<dyn Cloud>,
    observer: Arc<dyn Observer>,
) -> Arc<Engine> {
    let (scope, identity) = (settings.scope.clone(), format!("{:016x}", fastrand::u64(..)));
    Arc::new(Engine::new(Parts { cluster, cloud, observer, scope, clock: Clock::System, identity }))
}

/// Logs and measures what happens.
struct Reporter {
    cluster: String,
}

impl Observer for Reporter {
    fn happened(&self, retirement: &Retirement, entry: &Entry) {
        let status = &retirement.status;
        let _fields = tracing::info_span!(
            "entry",
            instance = %retirement.instance,
            node = status.node,
            group = status.group,
            cause = entry.cause.or(status.cause).map(tracing::field::debug),
            outcome = entry.outcome.map(tracing::field::display),
            event = ?entry.kind,
            pods = entry.pods,
        )
        .entered();
        match entry.kind {
            EntryKind::Blocked | EntryKind::Forced | EntryKind::Finding | EntryKind::Warning => {
                tracing::warn!("{}", entry.message);
            }
            _ => tracing::info!("{}", entry.message),
        }
        metrics::emit(&self.cluster, &metrics::of_entry(retirement, entry));
    }
}

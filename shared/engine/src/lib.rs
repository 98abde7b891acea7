//! Reconciles and sweeps, over two traits: the [`Cluster`] and the [`Cloud`].
//!
//! The engine spawns nothing and waits only through tokio's clock. Any await may be its last: each intent is
//! stored before the call that carries it out, and each step is safe to repeat.

mod batch;
mod clock;
mod events;
mod intake;
mod lease;
mod messages;
mod pacer;
mod ports;
mod reconcile;
mod shadow;
mod surges;
mod sweep;
mod traffic;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

pub use batch::Batcher;
pub use clock::Clock;
pub use intake::Disposition;
use jiff::{SignedDuration, Timestamp};
pub use messages::{Handled, MessageError};
use offramp_core::{
    InstanceId, Period,
    aws::ownership::Scope,
    kubernetes::{Event, Node},
    record::{Record, Retirement, Token, events::Dialect, wake::WakeUp},
    retire::brief_share,
    seconds,
};
use parking_lot::Mutex;
pub use ports::*;
pub use shadow::{Rehearsal, Shadow};
pub use sweep::{Sweep, node_pools::read_claimed_pools, read_update_check};

pub struct Parts {
    pub cluster: Arc<dyn Cluster>,
    pub cloud: Arc<dyn Cloud>,
    pub observer: Arc<dyn Observer>,
    pub scope: Scope,
    pub clock: Clock,
    /// A name unique to this process. It names the holder of a Lease and makes tokens unique.
    pub identity: String,
}

/// The engine, of which each process has one. Messages that it handles concurrently share their reads.
pub struct Engine {
    cluster: Arc<dyn Cluster>,
    cloud: Arc<dyn Cloud>,
    observer: Arc<dyn Observer>,
    scope: Scope,
    clock: Clock,
    identity: String,
    tokens: AtomicU64,
    reads: batch::Reads,
    /// The reads of retirements that are in no hurry.
    patient_reads: batch::Reads,
    /// When this process last began to read the fleet for an admission that was asked for.
    admitted_at: Mutex<Option<Timestamp>>,
    target_groups: traffic::TargetGroups,
    /// The queue of this process's reconciles for the fleet Lease, so that only one of them asks the API server.
    fleet_line: Arc<tokio::sync::Mutex<()>>,
    pacer: pacer::Pacer,
}

impl Engine {
    pub fn new(Parts { cluster, cloud, observer, scope, clock, identity }: Parts) -> Self {
        Self {
            reads: batch::Reads::over(&cloud, &cluster),
            patient_reads: batch::Reads::over(&cloud, &cluster).patient(),
            admitted_at: Mutex::default(),
            cluster,
            cloud,
            observer,
            scope,
            clock,
            identity,
            tokens: AtomicU64::new(0),
            target_groups: traffic::TargetGroups::default(),
            fleet_line: Arc::default(),
            pacer: pacer::Pacer::default(),
        }
    }

    fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// Lists all Retirements, with impossible values corrected. Whoever stores one next stores the correction.
    async fn records(&self) -> Result<Vec<Record>> {
        Ok(self.cluster.retirements().await?.into_iter().map(|stored| self.corrected(stored)).collect())
    }

    async fn record(&self, instance: &InstanceId) -> Result<Option<Record>> {
        Ok(self.cluster.retirement(instance).await?.map(|stored| self.corrected(stored)))
    }

    fn corrected(&self, mut stored: Retirement) -> Record {
        if stored.status.correct(self.now()) {
            tracing::warn!(instance = %stored.instance, "the Retirement has an impossible date or count");
        }
        stored.convert()
    }

    async fn store_record(&self, record: Record) -> Result<Record> {
        Ok(self.cluster.store_retirement(&record.convert()).await?.convert())
    }

    /// Tells the observer of the entries after this number, and returns the Node's Events for them.
    fn report(&self, record: &Record, after: u32, node: Option<&Node>, dialect: Dialect) -> Vec<Event> {
        let stored = std::cell::LazyCell::new(|| record.clone().convert());
        let entries =
            record.status.entries_after(after).inspect(|entry| self.observer.happened(&stored, entry));
        entries.filter_map(|entry| dialect.on_node(node?, entry)).collect()
    }

    fn token_after(&self, earlier: Option<&Token>) -> Token {
        let id = format!("{}-{}", self.identity, self.tokens.fetch_add(1, Ordering::Relaxed));
        Token { sequence: earlier.map_or(0, |token| token.sequence).saturating_add(1), id }
    }

    async fn wake_at(&self, wake_up: &WakeUp, at: Timestamp) -> Result<()> {
        let delay = at.duration_since(self.now()).as_secs_f64().ceil() as i64;
        self.cloud.wake(wake_up, seconds(delay.max(0))).await
    }

    fn briefly<T>(
        &self,
        api: Api,
        until: Timestamp,
        call: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        self.within(api, brief_share(until, self.now()), call)
    }

    /// Gives a call less time than its adapter would, where something more pressing must follow.
    fn within<T>(
        &self,
        api: Api,
        limit: SignedDuration,
        call: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        // Boxed at once, or each caller's future would hold several copies of the call.
        let (call, limit) = (Box::pin(call), limit.max(SignedDuration::ZERO));
        async move {
            tokio::time::timeout(limit.unsigned_abs(), call).await.unwrap_or_else(|_| {
                Err(ApiError {
                    api,
                    status: None,
                    kind: ApiErrorKind::Unknown,
                    message: format!("no answer within {}", Period(limit)),
                })
            })
        }
    }
}

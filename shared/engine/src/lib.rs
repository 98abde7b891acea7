//! Passes and sweeps, over two traits: the [`Cluster`] and the [`Cloud`].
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
mod pass;
mod ports;
mod removals;
mod shadow;
mod surges;
mod sweep;
mod traffic;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

pub use clock::Clock;
pub use intake::Disposition;
use jiff::{SignedDuration, Timestamp};
pub use messages::{Handled, MessageError};
use offramp_core::{
    Period,
    ownership::Scope,
    record::{Retirement, Token},
};
pub use ports::*;
pub use shadow::{Rehearsal, Shadow};
pub use sweep::Sweep;

pub struct Parts {
    pub cluster: Arc<dyn Cluster>,
    pub cloud: Arc<dyn Cloud>,
    pub observer: Arc<dyn Observer>,
    pub scope: Scope,
    pub clock: Clock,
    /// Unique to this process. It names the holder of a Lease and makes tokens unique.
    pub identity: String,
}

/// One per process. Messages that are handled on it side by side share their reads.
pub struct Engine {
    cluster: Arc<dyn Cluster>,
    cloud: Arc<dyn Cloud>,
    observer: Arc<dyn Observer>,
    scope: Scope,
    clock: Clock,
    identity: String,
    tokens: AtomicU64,
    reads: batch::Reads,
    target_groups: traffic::TargetGroups,
    /// Lines this process's passes up for the fleet Lease, so that only one of them asks the API server.
    fleet_turn: Arc<tokio::sync::Mutex<()>>,
    shared_turns: pass::SharedTurns,
    pacer: pacer::Pacer,
}

impl Engine {
    pub fn new(Parts { cluster, cloud, observer, scope, clock, identity }: Parts) -> Self {
        Self {
            reads: batch::Reads::over(&cloud, &cluster),
            cluster,
            cloud,
            observer,
            scope,
            clock,
            identity,
            tokens: AtomicU64::new(0),
            target_groups: traffic::TargetGroups::default(),
            fleet_turn: Arc::default(),
            shared_turns: pass::SharedTurns::default(),
            pacer: pacer::Pacer::default(),
        }
    }

    fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// All Retirements, with impossible values corrected. Whoever stores one next stores the correction.
    async fn retirements(&self) -> Result<Vec<Retirement>> {
        Ok(self.cluster.retirements().await?.into_iter().map(|record| self.corrected(record)).collect())
    }

    async fn retirement(&self, instance: &offramp_core::InstanceId) -> Result<Option<Retirement>> {
        Ok(self.cluster.retirement(instance).await?.map(|record| self.corrected(record)))
    }

    fn corrected(&self, mut record: Retirement) -> Retirement {
        if record.status.correct(self.now()) {
            tracing::warn!(instance = %record.instance, "the Retirement has an impossible date or count");
        }
        record
    }

    fn token_after(&self, earlier: Option<&Token>) -> Token {
        let id = format!("{}-{}", self.identity, self.tokens.fetch_add(1, Ordering::Relaxed));
        Token { sequence: earlier.map_or(0, |token| token.sequence).saturating_add(1), id }
    }

    /// Gives a call less time than its adapter would, where something more pressing must follow.
    async fn within<T>(
        &self,
        api: Api,
        limit: SignedDuration,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let limit = limit.max(SignedDuration::ZERO);
        tokio::time::timeout(limit.unsigned_abs(), call).await.unwrap_or_else(|_| {
            Err(ApiError {
                api,
                kind: ApiErrorKind::Unknown,
                message: format!("no answer within {}", Period(limit)),
            })
        })
    }
}

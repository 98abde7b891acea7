//! Takes in one notice: has it judged, stores its cause, and makes the first reconcile.

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    aws::{notice::Notice, ownership::MANAGED_TAG},
    minutes,
    record::wake::WakeUp,
    retire::Acceptance,
    seconds,
};
use tracing::Instrument;

use crate::{ApiError, Engine, Result, reconcile::Reconciler};

/// How long a notice may stay unjudged before it goes to the dead-letter queue.
const DEFER_FOR: SignedDuration = minutes(24 * 60);
/// The longest message delay that SQS allows.
const LONGEST_DELAY: SignedDuration = minutes(15);
/// The time between sweeps, each of which recovers a hook that still waits.
const SWEEP_INTERVAL: SignedDuration = minutes(1);

/// What became of a notice. In each case its message may be acknowledged.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Disposition {
    Taken,
    /// It could not be judged or stored yet, and was passed on in a wake-up.
    Deferred(String),
    /// It is foreign, out of date or switched off.
    Ignored(String),
    /// Our hook holds a node of our cluster that is not tagged for us, so it will go undrained.
    Unprotected(String),
}

impl Engine {
    /// Takes in a notice, without waiting for its drain. An error means that it is neither stored nor passed on.
    pub async fn take_notice(&self, notice: Notice, until: Timestamp) -> Result<Disposition> {
        let span = tracing::error_span!("notice", instance = %notice.instance);
        let mut reconciler = Reconciler::for_intake(self, notice.instance.clone(), until);
        let handle = async {
            match reconciler.accept(&notice).await {
                Ok(Acceptance::Take(_)) => reconciler.run().await.map(|()| Disposition::Taken),
                Ok(Acceptance::Ignore(why)) => Ok(Disposition::Ignored(why)),
                Ok(Acceptance::LostTag) => Ok(Disposition::Unprotected(format!(
                    "the instance has our hook and not the tag {MANAGED_TAG}. Fix: run `offramp attach`, and keep \
                     the tag in the group's definition"
                ))),
                Err(error) => self.defer(notice.clone(), error).await,
            }
        };
        handle.instrument(span).await
    }

    /// Passes the notice on in a delayed wake-up, which uses up none of its message's tries.
    async fn defer(&self, notice: Notice, error: ApiError) -> Result<Disposition> {
        let age = self.now().duration_since(notice.at);
        if notice.is_recovered() && age > SWEEP_INTERVAL {
            return Ok(Disposition::Ignored(format!("the next sweep looks again: {error}")));
        }
        if age > DEFER_FOR {
            return Err(error);
        }
        let longest = if notice.cause().kind.is_voluntary() { seconds(60) } else { seconds(10) };
        // Each wake-up may be delivered twice, so they must come ever more rarely or they would multiply.
        let delay = (age / 4).clamp(seconds(2), longest).max(age / 20).min(LONGEST_DELAY);
        self.cloud.wake(&WakeUp::Notice { notice }, seconds(delay.as_secs())).await?;
        Ok(Disposition::Deferred(error.message))
    }
}

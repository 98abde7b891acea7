//! One message from either queue. `Ok` means that it may be acknowledged.

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    InstanceId,
    aws::notice::{self, Notice, Parsed},
    record::wake::WakeUp,
};
use tracing::Instrument;

use crate::{ApiError, Disposition, Engine, reconcile::Reconciler};

/// The most notices handled at once, which share a page of each read. A Health event can name hundreds of instances.
const PARALLEL_NOTICES: usize = 100;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Handled {
    Canary,
    /// Not an event that Offramp acts on, and why.
    Irrelevant(String),
    Notices(Vec<(InstanceId, Disposition)>),
    Reconciled,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum MessageError {
    #[error("{0}")]
    Malformed(String),
    #[error(transparent)]
    Retry(#[from] ApiError),
}

impl Engine {
    /// Handles a message from the events queue, and is done by `until`.
    pub async fn take_event(&self, body: &str, until: Timestamp) -> Result<Handled, MessageError> {
        match notice::parse(body, self.now()).map_err(|reason| MessageError::Malformed(reason.to_string()))? {
            Parsed::Canary => {
                Ok(self.cloud.wake(&WakeUp::Canary, SignedDuration::ZERO).await.map(|()| Handled::Canary)?)
            }
            Parsed::Irrelevant(why) => Ok(Handled::Irrelevant(why)),
            Parsed::Notices(notices) => self.take_notices(notices, until).await,
        }
    }

    /// Handles a message from the wake queue, and is done by `until`.
    pub async fn take_wake_up(&self, body: &str, until: Timestamp) -> Result<Handled, MessageError> {
        match WakeUp::decode(body).map_err(|reason| MessageError::Malformed(reason.to_string()))? {
            WakeUp::Canary => Ok(Handled::Canary),
            WakeUp::Admit { .. } | WakeUp::Sweep | WakeUp::Notify | WakeUp::Undelivered { .. } => {
                Err(MessageError::Malformed("it belongs on the sweep queue".into()))
            }
            WakeUp::Events { events } => {
                self.write_events(events, until).await;
                Ok(Handled::Reconciled)
            }
            WakeUp::Notice { notice } => self.take_notices(vec![notice], until).await,
            WakeUp::Wave { tokens } => {
                let singles = tokens.into_iter().map(|(instance, token)| WakeUp::Reconcile {
                    instance,
                    token,
                    copy: None,
                    unstored: Vec::new(),
                });
                self.wake_all(singles.collect()).await;
                Ok(Handled::Reconciled)
            }
            WakeUp::Reconcile { instance, token, copy, unstored } => {
                let (span, copy) =
                    (tracing::error_span!("reconcile", %instance), copy.map(|it| (*it).into()));
                Reconciler::resume(self, instance, token, copy, unstored, until).instrument(span).await?;
                Ok(Handled::Reconciled)
            }
        }
    }

    /// Takes in each notice independently. If one fails the message is redelivered, which is harmless for the others.
    async fn take_notices(&self, notices: Vec<Notice>, until: Timestamp) -> Result<Handled, MessageError> {
        let take = async |notice: &Notice| {
            Ok((notice.instance.clone(), self.take_notice(notice.clone(), until).await?))
        };
        let mut taken: Vec<Result<_, ApiError>> = Vec::new();
        for notices in notices.chunks(PARALLEL_NOTICES) {
            taken.extend(join_all(notices.iter().map(take)).await);
        }
        let is_voluntary = |(notice, taken): (&Notice, &Result<_, _>)| {
            notice.cause().kind.is_voluntary() && matches!(taken, Ok((_, Disposition::Taken)))
        };
        if notices.iter().zip(&taken).any(is_voluntary) {
            self.ask_sweeper(WakeUp::Admit { at: self.now() }).await;
        }
        Ok(Handled::Notices(taken.into_iter().collect::<Result<_, _>>()?))
    }
}

//! Empty nodes come by the hundred, so they are woken in waves. One wave is one message and one process, whose
//! reconciles share their reads, the fleet Lease and the call that terminates them.

use std::collections::BTreeMap;

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    InstanceId,
    record::{Record, Token},
    seconds,
    wake::WakeUp,
};
use tracing::Instrument;

use crate::{Engine, Result, reconcile::Reconciler};

/// Each node's hook takes a call, and Auto Scaling allows about 20 a second after a burst of 40.
const WAVE_SIZE: usize = 32;
const BETWEEN_WAVES: SignedDuration = seconds(4);

impl Engine {
    /// Wakes each of these retirements. A wake-up that cannot be sent is sent by a later sweep.
    pub(crate) async fn wake_records<'a>(&self, records: impl Iterator<Item = &'a Record>) {
        let (empty, others): (Vec<_>, Vec<_>) = records.partition(|record| record.status.is_woken_in_waves());
        let token = |record: &&Record| (record.instance.clone(), self.token_after(record.status.token()));
        let waves = empty.chunks(WAVE_SIZE).zip(0..).map(|(wave, number): (_, i32)| {
            (WakeUp::Wave { tokens: wave.iter().map(token).collect() }, BETWEEN_WAVES * number)
        });
        let singles = others.into_iter().map(|record| (self.wake_up_for(record), SignedDuration::ZERO));
        self.wake_after(singles.chain(waves).collect()).await;
    }

    /// If one reconcile fails the wave comes again, and those that went on have newer tokens.
    pub(crate) async fn take_wave(
        &self,
        tokens: BTreeMap<InstanceId, Token>,
        until: Timestamp,
    ) -> Result<()> {
        let reconciles = tokens.into_iter().map(|(instance, token)| {
            let span = tracing::error_span!("reconcile", %instance);
            Reconciler::resume_in_wave(self, instance, token, until).instrument(span)
        });
        let (mut tokens, mut due, mut events, mut result) =
            (BTreeMap::new(), Timestamp::MAX, Vec::new(), Ok(()));
        for reconciled in join_all(reconciles).await {
            match reconciled {
                Ok(Some(stays)) => {
                    tokens.insert(stays.instance, stays.token);
                    due = due.min(stays.due);
                    events.extend(stays.events_to_put_off);
                }
                other => result = result.and(other.map(drop)),
            }
        }
        if !tokens.is_empty() {
            result = result.and(self.wake_at(&WakeUp::Wave { tokens }, due).await);
        }
        self.write_events(self.put_off_routine_events(events).await, until).await;
        result
    }
}

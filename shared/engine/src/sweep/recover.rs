//! Makes up for lost messages: hooks whose event never came, and retirements whose wake-up never did.

use futures::{StreamExt, stream};
use jiff::SignedDuration;
use offramp_core::{
    fleet::{Inventory, lost_hooks, with_start_delays},
    record::{Record, wake::WakeUp},
};

use crate::Engine;

const PARALLEL_CALLS: usize = 8;

impl Engine {
    pub(super) async fn revive(&self, records: &[Record]) {
        self.wake_records(records.iter().filter(|record| record.status.is_overdue(self.now()))).await;
    }

    /// Wakes each of these retirements. Empty nodes come by the hundred, so they are spread over time.
    pub(crate) async fn wake_records<'a>(&self, records: impl Iterator<Item = &'a Record>) {
        let wake_ups = with_start_delays(records).map(|(record, delay)| (self.wake_up_for(record), delay));
        self.wake_after(wake_ups.collect()).await;
    }

    pub(crate) fn wake_up_for(&self, record: &Record) -> WakeUp {
        WakeUp::reconcile(record, self.token_after(record.status.token()), Vec::new())
    }

    /// Sends these wake-ups. One that cannot be sent is sent by a later sweep.
    pub(crate) async fn wake_all(&self, wake_ups: Vec<WakeUp>) {
        self.wake_after(wake_ups.into_iter().map(|wake_up| (wake_up, SignedDuration::ZERO)).collect()).await;
    }

    async fn wake_after(&self, wake_ups: Vec<(WakeUp, SignedDuration)>) {
        let send = |(wake_up, delay): (WakeUp, SignedDuration)| async move {
            if let Err(error) = self.cloud.wake(&wake_up, delay).await {
                tracing::warn!(fault = %error, instance = wake_up.instance().map(|id| id.as_str()), "could not send a wake-up");
            }
        };
        stream::iter(wake_ups).for_each_concurrent(PARALLEL_CALLS, send).await;
    }

    pub(super) async fn recover_hooks(&self, inventory: &Inventory, records: &[Record]) {
        let unlisted = &self.cloud.members(&inventory.unlisted_members()).await.unwrap_or_else(|error| {
            tracing::warn!(fault = %error, "could not look for lost hooks in warm pools");
            Vec::new()
        });
        let recover = |group| async move {
            let waiting = inventory.waiting_in_hooks(&self.scope, group, unlisted);
            if waiting.is_empty() {
                return;
            }
            match self.cloud.hooks(&group.name).await {
                Ok(hooks) => {
                    let lost = waiting
                        .iter()
                        .flat_map(|it| lost_hooks(&self.scope, it, &hooks, records, self.now()));
                    self.wake_all(lost.map(|notice| WakeUp::Notice { notice }).collect()).await;
                }
                Err(error) => {
                    tracing::warn!(fault = %error, group = group.name, "could not look for lost hooks")
                }
            }
        };
        let groups: Vec<_> = inventory.groups.values().map(recover).collect();
        stream::iter(groups).for_each_concurrent(PARALLEL_CALLS, |group| group).await;
    }
}

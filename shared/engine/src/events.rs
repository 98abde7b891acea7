//! Kubernetes Events. They are for people, so a failure to write one stops nothing.

use futures::{StreamExt, stream};
use jiff::Timestamp;
use offramp_core::kubernetes::Event;

use crate::Engine;

const PARALLEL_WRITES: usize = 4;

impl Engine {
    pub(crate) async fn write_events(&self, events: Vec<Event>, until: Timestamp) {
        let writes = stream::iter(events).for_each_concurrent(PARALLEL_WRITES, |event| async move {
            if let Err(error) = self.cluster.record_event(&event).await {
                tracing::warn!(fault = %error, reason = event.reason, "could not write an Event");
            }
        });
        if tokio::time::timeout(self.clock.time_until(until), writes).await.is_err() {
            tracing::warn!("ran out of time to write Events");
        }
    }
}

//! Kubernetes Events. They are for people, so a failure to write one stops nothing.

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{objects::Event, seconds, wake::WakeUp};

use crate::Engine;

const PARALLEL_WRITES: usize = 4;
const PUT_OFF_FOR: SignedDuration = seconds(30);
/// Well within the size of an SQS message.
const EVENTS_A_MESSAGE: usize = 50;

impl Engine {
    /// Passes the Normal Events on to be written later. Returns the warnings, and those that it could not pass on.
    pub(crate) async fn put_off_routine_events(&self, events: Vec<Event>) -> Vec<Event> {
        let (mut kept, routine): (Vec<_>, Vec<_>) = events.into_iter().partition(|event| event.warning);
        for events in routine.chunks(EVENTS_A_MESSAGE) {
            if self.cloud.wake(&WakeUp::Events { events: events.to_vec() }, PUT_OFF_FOR).await.is_err() {
                kept.extend_from_slice(events);
            }
        }
        kept
    }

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

//! The simulated SQS queue, on the system clock and with long polling.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use offramp_sim::Message;
use tokio::sync::Notify;

use crate::sync::lock;

pub struct Queue {
    pub name: &'static str,
    /// Delays, and the wait of a message whose invocation has failed, are divided by this.
    haste: i32,
    state: Mutex<offramp_sim::Queue>,
    changed: Notify,
}

impl Queue {
    pub fn new(name: &'static str, visibility: SignedDuration, max_receives: u32, haste: i32) -> Arc<Self> {
        let state = Mutex::new(offramp_sim::Queue::new(visibility, max_receives));
        Arc::new(Self { name, haste, state, changed: Notify::new() })
    }

    pub fn set_max_receives(&self, count: u32) {
        lock(&self.state).max_receives = count;
    }

    /// The messages arrive together.
    pub fn send(&self, bodies: impl IntoIterator<Item = String>, delay: SignedDuration) {
        let mut state = lock(&self.state);
        for body in bodies {
            state.send(body, delay / self.haste, Timestamp::now());
        }
        self.changed.notify_waiters();
    }

    /// Waits for at least one message.
    pub(crate) async fn receive(&self, most: usize) -> Vec<Message> {
        loop {
            let changed = self.changed.notified();
            let batch = lock(&self.state).receive(most, Timestamp::now());
            if !batch.is_empty() {
                return batch;
            }
            let next = lock(&self.state).next_visible();
            let wait = next.map_or(Duration::MAX, |at| Timestamp::now().duration_until(at).unsigned_abs());
            let _ = tokio::time::timeout(wait, changed).await;
        }
    }

    pub(crate) fn delete(&self, id: u64) {
        lock(&self.state).delete(id);
    }

    /// Its invocation is over, so what is left of its visibility timeout is only a wait.
    pub(super) fn fail(&self, message: &Message) {
        let now = Timestamp::now();
        lock(&self.state).show_at(message.id, now + now.duration_until(message.visible_at) / self.haste);
        self.changed.notify_waiters();
    }

    pub(super) fn has_backlog(&self) -> bool {
        lock(&self.state).next_visible().is_some_and(|at| at <= Timestamp::now())
    }

    /// Nothing is waiting, delayed or in flight.
    pub fn is_empty(&self) -> bool {
        lock(&self.state).messages.is_empty()
    }

    pub fn sent(&self) -> u64 {
        lock(&self.state).sent
    }

    pub fn dead_letters(&self) -> Vec<String> {
        lock(&self.state).dead_letters.iter().map(|message| message.body.clone()).collect()
    }
}

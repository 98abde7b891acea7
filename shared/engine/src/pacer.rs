//! Shares a process's evictions out among its nodes in turn, so that the last node of a batch starts as soon as the
//! first, and many drains at once do not overload the API server.

use std::sync::Arc;

use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

const PERMITS: usize = 36;
/// The permits that an eviction takes while the process has other nodes too. For a lone node it takes one.
const PERMITS_IN_COMPANY: u32 = 3;
/// The size of batch from which other processes are likely to have full batches too.
const NODES_IN_A_STORM: usize = 5;

pub(crate) struct Pacer(Arc<Semaphore>);

/// One node's evictions. Only the first of them queues with other nodes'.
pub(crate) struct EvictionLine {
    permits: Arc<Semaphore>,
    front: Mutex<()>,
}

impl Default for Pacer {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(PERMITS)))
    }
}

impl Pacer {
    pub fn line(&self) -> EvictionLine {
        EvictionLine { permits: self.0.clone(), front: Mutex::default() }
    }
}

impl EvictionLine {
    pub async fn place(&self) -> Option<SemaphorePermit<'_>> {
        let _at_the_front = self.front.lock().await;
        self.permits.acquire_many(if self.nodes() == 1 { 1 } else { PERMITS_IN_COMPANY }).await.ok()
    }

    pub fn is_in_a_storm(&self) -> bool {
        self.nodes() >= NODES_IN_A_STORM
    }

    /// Counts the nodes that have a line. The pacer holds one reference, and each line another.
    fn nodes(&self) -> usize {
        Arc::strong_count(&self.permits) - 1
    }
}

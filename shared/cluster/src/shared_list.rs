//! A costly list that concurrent callers share, without any of them getting an answer from before it asked.

use std::time::Instant;

use offramp_engine::Result;
use tokio::sync::Mutex;

/// When the last list began, and how it ended. It is locked while a list is under way.
#[derive(Default)]
pub struct SharedList<T>(Mutex<Option<(Instant, Result<T>)>>);

impl<T: Clone> SharedList<T> {
    /// Waits for its turn. It then returns a list that has begun meanwhile, or else runs `list`.
    pub async fn fresh(&self, list: impl Future<Output = Result<T>>) -> Result<T> {
        let asked_at = Instant::now();
        let mut last = self.0.lock().await;
        if let Some((_, result)) = last.as_ref().filter(|(began, _)| *began > asked_at) {
            return result.clone();
        }
        let began = Instant::now();
        let result = list.await;
        *last = Some((began, result.clone()));
        result
    }
}

//! Polls the cluster, for commands that follow work which the functions do.

use std::time::Duration;

use anyhow::{Context, Result};
use offramp_engine::ApiErrorKind;
use tokio::time::{Instant, sleep};

use crate::terminal::Terminal;

pub const INTERVAL: Duration = Duration::from_secs(2);
/// How long failed reads are retried: enough for an API server to restart, or a laptop to reconnect.
const PATIENCE: Duration = Duration::from_secs(300);

/// Waits one interval and returns the next reading, retrying through an outage.
pub async fn next<T>(terminal: &Terminal, read: impl AsyncFn() -> offramp_engine::Result<T>) -> Result<T> {
    let mut failing_since: Option<Instant> = None;
    loop {
        sleep(INTERVAL).await;
        let error = match read().await {
            Ok(reading) => return Ok(reading),
            Err(error) => error,
        };
        if error.kind == ApiErrorKind::Refused
            || failing_since.is_some_and(|since| since.elapsed() > PATIENCE)
        {
            return Err(error).context("stopped showing progress; the work itself goes on");
        }
        if failing_since.is_none() {
            terminal.warn(format!("still trying: {error}"));
            failing_since = Some(Instant::now());
        }
    }
}

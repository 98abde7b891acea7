//! Waiting, locking and serving, the same way everywhere.

use std::{
    net::SocketAddr,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Result, bail};
use axum::{Router, serve::ListenerExt};
use tokio::{net::TcpListener, task::AbortHandle, time::Instant};

/// Long enough for a machine that is busy with other work. It only bounds how long a failure takes to show.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Looks until `look` finds something. `SANDBOX_PATIENCE`, in seconds, makes a failure show sooner.
pub async fn until<T>(what: &str, look: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let chosen = std::env::var("SANDBOX_PATIENCE").ok().and_then(|seconds| seconds.parse().ok());
    until_within(chosen.map_or(PATIENCE, Duration::from_secs), what, look).await
}

pub async fn until_within<T>(
    limit: Duration,
    what: &str,
    mut look: impl AsyncFnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = look().await? {
            return Ok(found);
        }
        if start.elapsed() > limit {
            bail!("gave up after {limit:?} of waiting for {what}");
        }
        let pause = (start.elapsed() / 10).clamp(Duration::from_millis(25), Duration::from_millis(400));
        tokio::time::sleep(pause).await;
    }
}

/// A failed test must not take the others with it, so poison is ignored.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A background task that ends with this handle.
pub struct Task(AbortHandle);

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Serves plain HTTP on a free loopback port.
pub async fn serve(router: Router) -> Result<(SocketAddr, Task)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    Ok((address, Task::spawn(async move { drop(axum::serve(listener, router).await) })))
}

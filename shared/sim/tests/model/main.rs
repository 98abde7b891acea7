//! The models behave as AWS and Kubernetes document. No engine takes part.
#![allow(clippy::unwrap_used)]

mod account;
mod cluster;
mod world;

async fn wait(seconds: u64) {
    tokio::time::sleep(std::time::Duration::from_secs(seconds)).await;
}

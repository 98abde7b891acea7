//! The real SDKs against scripted answers.

mod failures;
mod launches;
mod node_groups;
mod oddities;
mod reads;
mod signals;
mod signing_in;
#[path = "../../tests/support/stub.rs"]
mod stub;
mod templates;

use aws_sdk_sqs::config as sdk;
use stub::{Asked, Reply, Stub};

use crate::{Account, AwsCloud};

async fn cloud(script: impl Fn(&Asked, usize) -> Reply + Send + Sync + 'static) -> (AwsCloud, Stub) {
    let stub = Stub::start(script).await;
    let cloud = AwsCloud::new(Account::new(&stub::config(&stub.url)).unwrap(), "demo");
    (cloud.with_wake_queue(&format!("{}/1/wake", stub.url)), stub)
}

//! An AWS account and a Kubernetes cluster in memory, behind the engine's two traits.

pub mod account;
pub mod cluster;
pub mod world;

mod journal;
mod live;
mod queue;

pub use account::Account;
pub use cluster::Kube;
pub use journal::{Actor, Effect, Journal, Line, PodChange};
pub use live::{Calls, Live};
pub use queue::{Message, Queue};
pub use world::World;

use offramp_core::Labels;

/// Builds labels, annotations or tags from pairs.
pub fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect()
}

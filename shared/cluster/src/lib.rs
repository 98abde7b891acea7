//! The engine's `Cluster`, on a real Kubernetes API server.

mod adapter;
mod answer;
mod bodies;
mod connect;
mod lists;
mod node_index;
mod owners;
mod paths;
mod preflight;
mod requests;
mod shared_list;
mod transport;
mod watch;

use std::sync::Arc;

pub use connect::{Connector, KubeconfigConnector, Stale, client_for};
pub use preflight::PreflightFinding;

pub struct KubeCluster {
    api: transport::Transport,
    index: node_index::NodeIndex,
    /// In a storm, each drain asks for hundreds of cordoned nodes every few seconds.
    cordoned: shared_list::SharedList<Vec<offramp_core::kubernetes::Node>>,
}

impl KubeCluster {
    /// Creates the adapter. Keep one per process: it holds the limits on concurrency and the index of nodes.
    pub fn new(connector: Arc<dyn Connector>) -> Self {
        let (index, cordoned) = Default::default();
        Self { api: transport::Transport::new(connector), index, cordoned }
    }
}

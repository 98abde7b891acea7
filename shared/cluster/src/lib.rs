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
mod retirement_list;
mod shared_list;
mod transport;
mod watch;

use std::sync::Arc;

pub use connect::{Connector, KubeconfigConnector, Stale, client_for};
use offramp_core::kubernetes::{Node, Pdb};
use offramp_engine::Listing;
pub use preflight::PreflightFinding;
use shared_list::SharedList;

pub struct KubeCluster {
    api: transport::Transport,
    index: node_index::NodeIndex,
    retirements: retirement_list::RetirementList,
    // In a storm, each drain asks for these every few seconds.
    cordoned: SharedList<Vec<Node>>,
    all_pdbs: SharedList<Listing<Pdb>>,
}

impl KubeCluster {
    /// Creates the adapter. Keep one per process: it holds the limits on concurrency, and what lists have shown.
    pub fn new(connector: Arc<dyn Connector>) -> Self {
        let (index, retirements, cordoned, all_pdbs) = Default::default();
        Self { api: transport::Transport::new(connector), index, retirements, cordoned, all_pdbs }
    }
}

//! From an instance to its node, which the API server cannot select by provider id.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use offramp_core::{InstanceId, kubernetes::Node};
use offramp_engine::{Cluster, Result};

use crate::{KubeCluster, paths, shared_list::SharedList, transport::ApiCall};

#[derive(Default)]
pub struct NodeIndex {
    /// Each instance's node name. It is only a guess, as names recur when an address is reused.
    names: Mutex<HashMap<InstanceId, String>>,
    searches: SharedList<()>,
}

/// A Node's liveness, name and instance. If two Nodes name one instance, the live one sorts last and wins.
pub type Sighting = (bool, bool, offramp_core::Timestamp, String, InstanceId);

pub fn sighting(node: &Node) -> Option<Sighting> {
    let (is_ready, reports, created_at, name) = node.liveness();
    Some((is_ready, reports, created_at, name.to_owned(), node.instance.clone()?))
}

impl NodeIndex {
    fn names(&self) -> MutexGuard<'_, HashMap<InstanceId, String>> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds these nodes to the index. It removes none, so that an older list that ends late hides no newer node.
    pub fn learn(&self, mut seen: Vec<Sighting>) {
        seen.sort();
        self.names().extend(seen.into_iter().map(|(.., name, instance)| (instance, name)));
    }

    fn name_of(&self, instance: &InstanceId) -> Option<String> {
        self.names().get(instance).cloned()
    }
}

impl KubeCluster {
    pub(crate) async fn search(&self, instance: &InstanceId, guesses: &[String]) -> Result<Option<Node>> {
        let known = self.index.name_of(instance).filter(|_| !guesses.is_empty());
        let others = guesses.iter().filter(|guess| Some(*guess) != known.as_ref());
        for name in known.iter().chain(others) {
            if let Some(node) = self.confirmed(instance, name).await?.filter(Node::is_ready) {
                self.index.learn(sighting(&node).into_iter().collect());
                return Ok(Some(node));
            }
        }
        // A Node that is not Ready may be what an instance left behind when it registered under another name.
        self.refresh_index().await?;
        match self.index.name_of(instance) {
            Some(name) => self.confirmed(instance, &name).await,
            None => Ok(None),
        }
    }

    async fn confirmed(&self, instance: &InstanceId, name: &str) -> Result<Option<Node>> {
        Ok(self.node(name).await?.filter(|node| node.instance.as_ref() == Some(instance)))
    }

    /// Lists the nodes into the index.
    async fn refresh_index(&self) -> Result<()> {
        let seen = self.api.list_some(ApiCall::get(paths::NODES), |node: Node| sighting(&node));
        self.index.searches.fresh(async { seen.await.map(|seen| self.index.learn(seen.items)) }).await
    }
}

//! Puts pods back in their ReplicaSets, when the retirement that took them out is over or its record is gone.

use std::collections::BTreeMap;

use futures::future::{join_all, try_join_all};
use jiff::SignedDuration;
use offramp_core::{fleet::with_pods_left_detached, kubernetes::Node, record::Record};

use crate::{Api, Engine, Result};

impl Engine {
    /// Reattaches pods, and returns each node's result. One that fails keeps its annotation for the next sweep.
    pub(super) async fn reattach_pods(
        &self,
        nodes: &[Node],
        records: &[Record],
        limit: SignedDuration,
    ) -> BTreeMap<String, Result<()>> {
        let results = with_pods_left_detached(nodes, records).map(|node| async move {
            let result = self.within(Api::Cluster, limit, self.reattach_pods_on(&node.name)).await;
            if let Err(error) = &result {
                tracing::warn!(fault = %error, node = node.name, "could not put detached pods back");
            }
            (node.name.clone(), result)
        });
        join_all(results).await.into_iter().collect()
    }

    async fn reattach_pods_on(&self, node: &str) -> Result<()> {
        let pods = self.cluster.pods_on(node).await?.items;
        let detached = pods.iter().filter(|pod| pod.detached.is_some() && !pod.is_terminating());
        try_join_all(detached.map(|pod| self.cluster.set_detached(pod, None))).await.map(drop)
    }
}

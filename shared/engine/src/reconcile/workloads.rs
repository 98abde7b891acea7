//! Reads the workloads of a node's pods: their owners, their other pods, and the nodes of those.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryFutureExt, TryStreamExt, future::try_join_all, stream};
use offramp_core::{
    Labels,
    kubernetes::{Node, OwnerSpec, Pod, Requirement, WorkloadRef},
};

use crate::{Cluster, Engine, Listing, Result};

const LISTS_AT_ONCE: usize = 6;
const NODES_AT_ONCE: usize = 16;

pub(super) async fn owners(
    engine: &Engine,
    owners: &BTreeSet<WorkloadRef>,
) -> Result<BTreeMap<WorkloadRef, OwnerSpec>> {
    let specs = try_join_all(owners.iter().map(|owner| engine.reads.owner(owner))).await?;
    Ok(owners.iter().cloned().zip(specs).collect())
}

/// Lists the pods of these workloads, with one list for each namespace.
pub(crate) async fn pods(
    cluster: &dyn Cluster,
    workloads: &BTreeMap<WorkloadRef, Labels>,
) -> Result<Vec<Pod>> {
    let workloads = Vec::from_iter(workloads);
    let list = |these: &[(&WorkloadRef, &Labels)]| {
        let (workloads, selectors): (Vec<_>, Vec<_>) =
            these.iter().map(|&(workload, labels)| (workload.clone(), labels)).unzip();
        let narrowing = Requirement::covering(&selectors);
        async move { cluster.pods_of(&workloads[0].namespace, &workloads, narrowing.as_ref()).await }
    };
    let lists: Vec<_> =
        workloads.chunk_by(|one, other| one.0.namespace == other.0.namespace).map(list).collect();
    stream::iter(lists).buffered(LISTS_AT_ONCE).try_concat().await
}

pub(super) async fn pods_on<'a, F>(nodes: &'a [String], list: impl Fn(&'a str) -> F) -> Result<Vec<Pod>>
where
    F: Future<Output = Result<Listing<Pod>>>,
{
    let lists: Vec<_> = nodes.iter().map(|node| list(node).map_ok(|list| list.items)).collect();
    stream::iter(lists).buffered(LISTS_AT_ONCE).try_concat().await
}

pub(super) async fn nodes(engine: &Engine, names: &BTreeSet<String>) -> Result<Vec<Node>> {
    let reads: Vec<_> = names.iter().map(|name| engine.cluster.node(name)).collect();
    let nodes: Vec<_> = stream::iter(reads).buffered(NODES_AT_ONCE).try_collect().await?;
    Ok(nodes.into_iter().flatten().collect())
}

//! Finds an instance's Node, and patches Nodes.

use offramp_core::{
    InstanceId,
    aws::Instance,
    kubernetes::{Node, node_changes},
    retire::{
        NodeLookup,
        requests::{NodePatch, WhichNode},
    },
    seconds,
};

use super::Reconciler;
use crate::{Api, ApiError, ApiErrorKind, Cluster, Engine, Result};

/// How often a patch is tried. A kubelet writes its Node every so often, so a conflict is routine.
const PATCH_TRIES: usize = 4;

impl Reconciler<'_> {
    pub(super) async fn read_node(&mut self) {
        let now = self.engine.now();
        let lookup = self.seen.node_lookup(&self.store.record, now);
        // Listing a large cluster takes longer than one read.
        let limit = (self.seen.until.duration_since(now) / 3).min(seconds(15));
        let node = self.engine.within(Api::Cluster, limit, self.find_node(lookup)).await;
        self.seen.set_node(node);
    }

    async fn find_node(&self, lookup: NodeLookup) -> Result<Option<Node>> {
        let (cluster, id) = (&*self.engine.cluster, &self.store.record.instance);
        if lookup.trusts_absence {
            let node = by_name(cluster, id, &lookup.names).await?;
            if lookup.trusts_unready || node.as_ref().is_none_or(Node::is_ready) {
                return Ok(node);
            }
        }
        let found = cluster.find_node(id, &lookup.names).await?;
        if let Some(instance) = self.seen.instance().filter(|_| found.is_none())
            && let Some(name) = unproven(cluster, instance).await?
        {
            let doubt = format!("node {name} may be this instance, but has no spec.providerID to prove it");
            return Err(ApiError::cluster(ApiErrorKind::Refused, doubt));
        }
        Ok(found)
    }

    pub(super) async fn find_livelier_node(&mut self) -> Result<bool> {
        let live = self.engine.cluster.find_node(&self.store.record.instance, &[]).await;
        let known = self.seen.known_node().map(|node| &node.name);
        let is_another =
            live.as_ref().is_ok_and(|live| live.as_ref().is_some_and(|live| Some(&live.name) != known));
        if is_another || live.is_err() {
            self.seen.set_node(live);
        }
        self.seen.node().map(|_| is_another)
    }

    pub(super) async fn patch_node(&mut self, which: &WhichNode, change: &NodePatch) -> Result<()> {
        let (engine, cluster) = (self.engine, &*self.engine.cluster);
        let other = match which {
            WhichNode::Other(node) => Some((**node).clone()),
            WhichNode::Named(name, id) => by_name(cluster, id, std::slice::from_ref(name)).await?,
            WhichNode::Own { limit } => {
                let Some(node) = self.seen.node()?.cloned() else { return Ok(()) };
                let (asked_at, limit) = (engine.now(), limit.unwrap_or(seconds(60)));
                let patched = engine.within(Api::Cluster, limit, patch(cluster, node, change)).await;
                if let Some(error) = patched.as_ref().err().filter(|_| engine.now() >= asked_at + limit) {
                    self.seen.slow_cordon = Some((asked_at, error.clone()));
                }
                // Only a search by provider id can say that the instance has no node.
                let gone =
                    || ApiError::cluster(ApiErrorKind::Conflict, "the node went while it was being patched");
                self.seen.set_node(Ok(Some(patched?.ok_or_else(gone)?)));
                None
            }
        };
        match other {
            Some(node) => patch(cluster, node, change).await.map(drop),
            None => Ok(()),
        }
    }
}

/// Patches the Node, and returns it as it then is, or `None` if it is gone.
async fn patch(cluster: &dyn Cluster, mut node: Node, patch: &NodePatch) -> Result<Option<Node>> {
    let mut tries = 1;
    loop {
        let Some(changed) = node_changes::with_changes(&node, &patch.applied_to(&node_changes::ours(&node)))
        else {
            return Ok(Some(node));
        };
        match cluster.change_node(&node, &changed).await {
            Err(error) if error.kind == ApiErrorKind::Conflict && tries < PATCH_TRIES => tries += 1,
            changed => return changed.map(Some),
        }
        match cluster.node(&node.name).await? {
            Some(fresh) if fresh.instance == node.instance => node = fresh,
            _ => return Ok(None),
        }
    }
}

/// Returns the first Node of these names whose provider id names the instance.
async fn by_name(cluster: &dyn Cluster, id: &InstanceId, names: &[String]) -> Result<Option<Node>> {
    for name in names {
        let node = cluster.node(name).await?;
        if node.as_ref().is_some_and(|node| node.instance.as_ref() == Some(id)) {
            return Ok(node);
        }
    }
    Ok(None)
}

/// Returns the name of a Ready Node that has this running instance's name, and no provider id.
pub(super) async fn unproven(cluster: &dyn Cluster, instance: &Instance) -> Result<Option<String>> {
    let name = instance.private_dns_name.as_deref().filter(|name| !name.is_empty() && instance.state.is_up());
    let Some(name) = name else { return Ok(None) };
    Ok(cluster
        .node(name)
        .await?
        .filter(|node| node.instance.is_none() && node.is_ready())
        .map(|node| node.name))
}

pub(super) async fn of_instances(
    engine: &Engine,
    ids: &[InstanceId],
    may_list: bool,
) -> Result<Vec<(InstanceId, Option<Node>)>> {
    let (instances, mut found) = (engine.cloud.instances(ids).await?, Vec::new());
    for id in ids {
        let names = id.usual_node_names(instances.iter().find(|instance| instance.id == *id));
        found.push((id.clone(), by_name(&*engine.cluster, id, &names).await?));
    }
    if may_list && found.iter().any(|(_, node)| !node.as_ref().is_some_and(Node::is_ready)) {
        let nodes = engine.cluster.nodes(None).await?;
        for (id, node) in &mut found {
            *node = nodes
                .iter()
                .filter(|node| node.instance.as_ref() == Some(id))
                .max_by_key(|node| node.liveness())
                .cloned();
        }
    }
    Ok(found)
}

//! Reads one group or NodePool, with what it launches now.

use offramp_aws::AwsCloud;
use offramp_core::{
    aws::{Group, Instance, LaunchTemplate, ownership::MANAGED_TAG},
    kubernetes::{KARPENTER_POOL, Node, live_nodes},
    pool::{ClaimedPool, Launcher, PoolId},
};
use offramp_engine::{ApiError, Cloud, Cluster, read_claimed_pools};

use super::session::Session;
use crate::check::{assumed_in_service, groups};

pub struct PoolReading {
    launches: Launches,
    pub instances: Vec<Instance>,
    pub is_refreshing: bool,
}

enum Launches {
    Group(Group, Vec<LaunchTemplate>),
    NodePool(ClaimedPool),
}

/// Why a pool was not read.
pub enum UnreadPool {
    /// The caller cannot see it. The functions may.
    Unseen(String),
    /// No Roll of it can begin.
    Unusable(String),
}

impl PoolReading {
    pub async fn read(session: &Session, id: &PoolId<'_>, nodes: &[Node]) -> Result<Self, UnreadPool> {
        match id.group() {
            Some(name) => read_group(session, name, nodes).await,
            None => read_node_pool(session, id, nodes).await,
        }
    }

    pub fn launcher(&self) -> Launcher<'_> {
        match &self.launches {
            Launches::Group(group, templates) => Launcher::Group(group, templates),
            Launches::NodePool(claimed) => Launcher::NodePool(claimed),
        }
    }

    pub fn group(&self) -> Option<&Group> {
        self.launcher().pool().group()
    }
}

/// Returns a pool's nodes. Those of a group that was not read are known only by their labels.
pub fn nodes_of<'a>(id: &PoolId<'_>, reading: Option<&PoolReading>, nodes: &'a [Node]) -> Vec<&'a Node> {
    match (reading, id.group()) {
        (Some(reading), _) => {
            let live = live_nodes(nodes);
            reading.instances.iter().filter_map(|instance| live.get(&instance.id).copied()).collect()
        }
        (None, Some(name)) => {
            let mut labelled = groups::labelled(name, nodes);
            labelled.retain(|node| !node.labels.contains_key(KARPENTER_POOL));
            labelled
        }
        (None, None) => nodes.iter().filter(|node| id.is_node_pool_of(node)).collect(),
    }
}

async fn read_group(session: &Session, name: &str, nodes: &[Node]) -> Result<PoolReading, UnreadPool> {
    let read = async {
        let (account, cluster) = session.account().await?;
        let group = account.find_group(name, cluster).await?;
        let cloud = AwsCloud::new(account, cluster.unwrap_or_default());
        let ids: Vec<_> = group.members.iter().map(|member| member.id.clone()).collect();
        let details = futures::try_join!(
            cloud.is_refreshing(&group.name),
            cloud.launch_templates(&group),
            cloud.instances(&ids)
        )?;
        Ok::<_, ApiError>((cluster, group, details))
    };
    // These credentials may be for another account than the kubeconfig's, so the functions decide.
    let (cluster, mut group, (is_refreshing, templates, instances)) =
        read.await.map_err(|error| UnreadPool::Unseen(format!("cannot ask AWS about {name}: {error}")))?;
    if let Some((ours, theirs)) =
        cluster.zip(group.tags.get(MANAGED_TAG)).filter(|(ours, theirs)| ours != theirs)
    {
        return Err(UnreadPool::Unusable(format!(
            "{name} is attached to the cluster {theirs}, not to {ours}: choose its cluster with --context or --cluster"
        )));
    }
    if group.is_foreign_to(nodes) {
        let why = format!("no instance of {name} in this AWS account is a node of {}", session.name);
        return Err(UnreadPool::Unseen(why));
    }
    let live = live_nodes(nodes);
    instances.iter().filter_map(|it| live.get(&it.id)).for_each(|node| group.learn_node_group(node));
    Ok(PoolReading { launches: Launches::Group(group, templates), instances, is_refreshing })
}

async fn read_node_pool(
    session: &Session,
    id: &PoolId<'_>,
    nodes: &[Node],
) -> Result<PoolReading, UnreadPool> {
    id.why_out_of_scope(nodes).map_or(Ok(()), |why| Err(UnreadPool::Unusable(why)))?;
    let unseen = |error: ApiError| UnreadPool::Unseen(format!("cannot read {id}: {error}"));
    let missing = || {
        UnreadPool::Unusable(format!(
            "{} has no {id}: check the name with `kubectl get nodepools`",
            session.name
        ))
    };
    // Without Karpenter, only this list can tell a missing pool from a missing permission.
    if !session.cluster.node_pools().await.map_err(unseen)?.iter().any(|pool| pool.name == id.name) {
        return Err(missing());
    }
    let names = [id.name.to_string()].into();
    let mut pools = read_claimed_pools(&session.cluster, &names).await.map_err(unseen)?;
    let (_, claimed) = pools.pop_first().ok_or_else(missing)?;
    let members = live_nodes(nodes.iter().filter(|node| id.is_node_pool_of(node) && !node.deleting));
    let inventory = session.inventory(&Vec::from_iter(members.keys().copied().cloned())).await;
    let instances = members.into_iter().map(|(instance, node)| match inventory.get(instance) {
        Some((instance, ..)) => instance.clone(),
        None => Instance {
            tags: [(KARPENTER_POOL.to_owned(), id.name.to_string())].into(),
            ..assumed_in_service(instance, Some(node), None).0
        },
    });
    Ok(PoolReading {
        launches: Launches::NodePool(claimed),
        instances: instances.collect(),
        is_refreshing: false,
    })
}

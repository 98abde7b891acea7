//! Whether a group or NodePool exists, as far as the caller's access can tell.

use std::{collections::BTreeSet, sync::Arc};

use offramp_aws::Account;
use offramp_core::{
    aws::Group,
    fleet::summary::FleetSummary,
    kubernetes::{KARPENTER_POOL, Node},
    pool::{PoolId, PoolKind},
};
use offramp_engine::Cluster;

use super::{session::Session, site::Site, sweeps::last_sweep};
use crate::{check::groups, exit::Problem, input::names::unknown_name};

/// Returns the group of this name in the site's region, attached or not.
pub async fn group_at(site: &Site, name: &str) -> anyhow::Result<Group> {
    if let Some(group) = site.account.look_for_group(name, Some(&site.name)).await? {
        return Ok(group);
    }
    let cause = format!("{} has no group {name}", site.account.region());
    Err(unknown_name(&cause, name, names_in(&site.account).await, "check the name, --region and --profile")
        .into())
}

/// Fails if the pool is known not to exist.
pub async fn require(session: &Session, pool: &PoolId<'_>) -> Result<(), Problem> {
    require_any(session, pool, &[pool.argument()]).await
}

/// The same for a filter, in which a name may be a group's or a NodePool's.
pub async fn require_bare_name(session: &Session, name: &str) -> Result<(), Problem> {
    require_any(session, &PoolId::of_group(name), &[name.to_owned(), PoolId::of_node_pool(name).argument()])
        .await
}

/// Looks in the last sweep's summary, then in the cluster, and then in AWS. What cannot be read proves nothing.
async fn require_any(session: &Session, pool: &PoolId<'_>, meanings: &[String]) -> Result<(), Problem> {
    let fleet = last_sweep(&session.cluster).await.ok().flatten();
    let mut known = BTreeSet::from_iter(fleet.iter().flat_map(FleetSummary::pool_names));
    if meanings.iter().any(|name| known.contains(name)) {
        return Ok(());
    }
    let (nodes, node_pools) = futures::join!(session.nodes(), session.cluster.node_pools());
    known.extend(nodes.into_iter().flatten().flat_map(labelled_pools));
    known.extend(node_pools.iter().flatten().map(|it| PoolId::of_node_pool(&it.name).argument()));
    if meanings.iter().any(|name| known.contains(name)) {
        return Ok(());
    }
    let fleet = fleet.filter(FleetSummary::lists_every_group);
    let (is_absent, fix) = match pool.group() {
        // Sweeps list the NodePools only once one has a node.
        None => (
            node_pools.is_ok()
                || fleet.is_some_and(|it| it.groups.iter().any(|it| it.kind == PoolKind::NodePool)),
            "see `kubectl get nodepools`",
        ),
        Some(name) => match look_in_aws(session, name).await {
            Some((_, true)) => return Ok(()),
            Some((account, false)) => {
                if known.is_empty() {
                    known.extend(names_in(&account).await);
                }
                (true, "see `offramp status --all`, and check --region and --profile")
            }
            None => (
                fleet.is_some(),
                "see `offramp status --all`, which shows a group a minute after it is attached",
            ),
        },
    };
    if is_absent {
        return Err(unknown_name(&format!("{} has no {pool}", session.name), &pool.name, known, fix));
    }
    Ok(())
}

/// Returns the account and whether it has the group, or `None` if AWS cannot be asked.
async fn look_in_aws(session: &Session, name: &str) -> Option<(Arc<Account>, bool)> {
    let (account, cluster) = session.account().await.ok()?;
    let is_there = account.look_for_group(name, cluster).await.ok()?.is_some();
    Some((account, is_there))
}

/// Returns the names of the region's groups and of their managed node groups, to suggest one.
async fn names_in(account: &Account) -> Vec<String> {
    let groups = account.all_groups().await.unwrap_or_default();
    groups.iter().flat_map(|it| it.node_group().into_iter().chain([&*it.name])).map(str::to_owned).collect()
}

fn labelled_pools(node: &Node) -> Vec<String> {
    match node.labels.get(KARPENTER_POOL) {
        Some(name) => vec![PoolId::of_node_pool(name).argument()],
        None => groups::names(node).map(str::to_owned).collect(),
    }
}

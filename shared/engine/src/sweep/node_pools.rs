//! Reads Karpenter's NodePools together with their NodeClaims and node classes.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::pool::ClaimedPool;

use crate::{ApiErrorKind, Cluster, Engine, Result};

/// Reads those of these pools that exist. The claims come first, so that none has drifted from a change that its pool
/// and its class do not show yet.
pub async fn read_claimed_pools(
    cluster: &dyn Cluster,
    names: &BTreeSet<String>,
) -> Result<BTreeMap<String, ClaimedPool>> {
    let (claims, mut pools) = (cluster.node_claims().await?, BTreeMap::new());
    for pool in cluster.node_pools().await?.into_iter().filter(|pool| names.contains(&pool.name)) {
        let class = &pool.template.spec.node_class_ref;
        let class = if class.kind == "EC2NodeClass" { cluster.node_class(&class.name).await? } else { None };
        pools.insert(pool.name.clone(), ClaimedPool::new(pool, class.unwrap_or_default(), &claims));
    }
    Ok(pools)
}

impl Engine {
    /// Reads the `needed` pools, and those of `drifting` that leave drift to Offramp. Without the optional role it
    /// reads none.
    pub(super) async fn read_pools_in_use(
        &self,
        needed: &BTreeSet<String>,
        drifting: &BTreeSet<String>,
    ) -> Result<BTreeMap<String, ClaimedPool>> {
        let pools = if drifting.is_empty() { Vec::new() } else { self.cluster.node_pools().await? };
        let held = pools.into_iter().filter(|pool| drifting.contains(&pool.name) && pool.holds_drift());
        let names: BTreeSet<_> = held.map(|pool| pool.name).chain(needed.clone()).collect();
        if names.is_empty() {
            return Ok(BTreeMap::new());
        }
        match read_claimed_pools(&*self.cluster, &names).await {
            Err(error) if error.kind == ApiErrorKind::Refused => Ok(BTreeMap::new()),
            read => read,
        }
    }
}

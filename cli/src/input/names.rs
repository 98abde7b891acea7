//! Checks of names on the command line.

use offramp_core::{aws::ownership::Scope, pool::PoolId};

pub fn cluster_name(text: &str) -> Result<String, &'static str> {
    if Scope::is_cluster_name(text) {
        Ok(text.to_owned())
    } else {
        Err("give the cluster's name, not its ARN")
    }
}

pub fn pool_name(text: &str) -> Result<PoolId<'static>, &'static str> {
    let pool = PoolId::of_argument(text).into_owned();
    if pool.name.trim().is_empty() { Err("write a group's name, or nodepool/NAME") } else { Ok(pool) }
}

/// Reads a pool's name for a filter, which knows groups and NodePools by their names alone.
pub fn bare_pool_name(text: &str) -> Result<String, &'static str> {
    pool_name(text).map(|pool| pool.name.into_owned())
}

//! Checks of names on the command line.

use offramp_core::aws::ownership::Scope;

pub fn cluster_name(text: &str) -> Result<String, &'static str> {
    if Scope::is_cluster_name(text) {
        Ok(text.to_owned())
    } else {
        Err("give the cluster's name, not its ARN")
    }
}

#[cfg(feature = "aws")]
pub fn pool_name(text: &str) -> Result<offramp_core::pool::PoolId<'static>, &'static str> {
    let pool = offramp_core::pool::PoolId::of_argument(text).into_owned();
    if pool.name.trim().is_empty() { Err("write a group's name, or nodepool/NAME") } else { Ok(pool) }
}

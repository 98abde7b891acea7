//! Checks of names on the command line.

use offramp_core::aws::ownership::Scope;

pub fn cluster_name(text: &str) -> Result<String, &'static str> {
    if Scope::is_cluster_name(text) {
        Ok(text.to_owned())
    } else {
        Err("give the cluster's name, not its ARN")
    }
}

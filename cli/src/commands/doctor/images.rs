//! The groups that go on launching an image which has failed, as the last sweep saw them.

use offramp_aws::preflight::Check;

use super::checks::unread_in_cluster;
use crate::connection::{Site, sweeps::last_sweep};

const NAME: &str = "images";

pub async fn check(site: &Site) -> Vec<Check> {
    let failures = match last_sweep(&site.cluster()).await {
        Ok(fleet) => fleet.unwrap_or_default().failed_images,
        Err(error) => return vec![unread_in_cluster(NAME, &error)],
    };
    if failures.is_empty() {
        return vec![Check::passed(NAME, "no group launches an AMI on which pods have failed")];
    }
    let fix = "give the group a working AMI or launch template version before it next scales out; see docs/upgrades.md";
    failures.into_iter().map(|failure| Check::warning(NAME, failure, fix)).collect()
}

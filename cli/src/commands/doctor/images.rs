//! The groups that go on launching an image which has failed, as the last sweep saw them.

use offramp_aws::preflight::Check;
use offramp_core::fleet::summary::{FLEET_LEASE, FleetSummary};
use offramp_engine::Cluster;

use super::checks::unread_in_cluster;
use crate::connection::Site;

const NAME: &str = "images";

pub async fn check(site: &Site) -> Vec<Check> {
    let note = match site.cluster().lease(FLEET_LEASE).await {
        Ok(lease) => lease.and_then(|lease| lease.note),
        Err(error) => return vec![unread_in_cluster(NAME, &error)],
    };
    let failures = FleetSummary::from_note(note.as_deref()).unwrap_or_default().failed_images;
    if failures.is_empty() {
        return vec![Check::passed(NAME, "no group launches an image that has failed")];
    }
    let fix = "change what it launches before it next scales out; see docs/upgrades.md";
    failures.into_iter().map(|failure| Check::warning(NAME, failure, fix)).collect()
}

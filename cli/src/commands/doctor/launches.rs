//! What AWS answered to launches into a zone, which no harmless call can try.

use offramp_aws::{LAUNCH_INSTANCES, preflight::Check};
use offramp_core::{record::EntryKind, text::moment};
use offramp_engine::Cluster;

use super::checks::unread_in_cluster;
use crate::connection::Site;

const NAME: &str = "launches";

pub async fn check(site: &Site) -> Check {
    let records = match site.cluster().retirements().await {
        Ok(records) => records,
        Err(error) => return unread_in_cluster(NAME, &error),
    };
    let entries = records.iter().flat_map(|record| record.status.timeline.iter().map(move |it| (record, it)));
    let refusals =
        entries.filter(|(_, it)| it.kind == EntryKind::Remedy && it.message.contains(LAUNCH_INSTANCES));
    match refusals.max_by_key(|(_, entry)| entry.at) {
        None => Check::passed(NAME, "AWS has refused no recent launch into a chosen zone (LaunchInstances)"),
        Some((record, entry)) => Check::warning(
            NAME,
            format!("at {}, the retirement of {} {}", moment(entry.at), record.instance, entry.message),
            "if a permission was missing, name the nodes' roles in the stack's NodeRoleArns; see docs/reference/stack.md",
        ),
    }
}

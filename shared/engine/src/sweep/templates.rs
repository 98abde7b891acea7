//! The launch templates against which drift is found. They change rarely, so each is read every few minutes.

use std::collections::BTreeMap;

use futures::{StreamExt, stream::FuturesUnordered};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    account::{Group, LaunchSource, LaunchTemplate},
    fleet::{Inventory, Machines},
    minutes,
    policy::Mode,
    seconds,
};
use parking_lot::Mutex;

use crate::Engine;

const FRESH_FOR: SignedDuration = minutes(5);
/// They are read side by side, and as many as this fit in one call.
const GROUPS_A_SWEEP: usize = 200;
/// Drift can wait, and the rest of the sweep should not wait for it.
const LONGEST_READ: SignedDuration = seconds(3);

/// By group.
#[derive(Default)]
pub(crate) struct KnownTemplates(Mutex<BTreeMap<String, Known>>);

struct Known {
    read_at: Timestamp,
    sources: Vec<LaunchSource>,
    /// A newer instance may have come from a version that was not there yet.
    newest_launch: Option<Timestamp>,
    /// `None` if the read failed.
    templates: Option<Vec<LaunchTemplate>>,
}

impl Engine {
    /// For the groups that look for drift and are not being rolled. Those that cannot be read now are left out.
    pub(super) async fn read_templates_for_drift(
        &self,
        inventory: &Inventory,
        machines: &Machines<'_>,
        is_rolled: impl Fn(&str) -> bool,
        limit: SignedDuration,
    ) -> BTreeMap<String, Vec<LaunchTemplate>> {
        let minding = machines.values().filter(|machine| machine.rules.drift.mode != Mode::Ignore);
        let groups = minding
            .filter_map(|machine| machine.group)
            .filter(|it| it.node_group().is_none() && !is_rolled(&it.name));
        let groups: BTreeMap<_, _> = groups.map(|group| (&group.name, group)).collect();
        let newest_launch = |group: &Group| {
            group.members.iter().filter_map(|it| Some(inventory.instances.get(&it.id)?.launched_at)).max()
        };
        let now = self.now();
        let is_current = |known: &Known, group: &Group| {
            now < known.read_at + FRESH_FOR
                && known.sources.iter().eq(group.launch_sources())
                && known.newest_launch >= newest_launch(group)
        };
        let mut due: Vec<_> = groups.values().copied().collect();
        {
            let mut known = self.known_templates.0.lock();
            known.retain(|name, _| groups.contains_key(name));
            due.retain(|group| known.get(&group.name).is_none_or(|known| !is_current(known, group)));
            due.sort_by_key(|group| known.get(&group.name).map(|known| known.read_at));
        }
        let read = |group| async move {
            let group: &Group = group;
            let read = self.cloud.launch_templates(group).await.inspect_err(
                |error| tracing::warn!(fault = %error, group = group.name, "cannot look for drift"),
            );
            let sources = group.launch_sources().cloned().collect();
            (
                group.name.clone(),
                Known { read_at: now, sources, newest_launch: newest_launch(group), templates: read.ok() },
            )
        };
        let reads: FuturesUnordered<_> = due.into_iter().take(GROUPS_A_SWEEP).map(read).collect();
        let (asked, time_is_up) = (reads.len(), self.clock.sleep_until(now + limit.min(LONGEST_READ)));
        let read: Vec<_> = reads.take_until(time_is_up).collect().await;
        if read.len() < asked {
            tracing::warn!(
                groups = asked - read.len(),
                "EC2 is slow, so the next sweep looks for their drift"
            );
        }
        let mut known = self.known_templates.0.lock();
        known.extend(read);
        let templates = |(name, group): (&&String, &&Group)| {
            Some((
                (*name).clone(),
                known.get(*name).filter(|known| is_current(known, group))?.templates.clone()?,
            ))
        };
        groups.iter().filter_map(templates).collect()
    }
}

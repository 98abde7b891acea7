//! One look at the whole fleet: read, plan under the Lease, and write what has changed.

mod read;
mod reattach;
mod recover;
mod rolls;
mod switches;
mod templates;
mod write;

use futures::join;
use jiff::Timestamp;
use offramp_core::{
    fleet::{Fleet, Readings},
    notification::{Notification, NotificationKind},
    seconds,
    summary::{CircuitBreaker, FleetSummary, GroupDrift},
};

pub(crate) use templates::KnownTemplates;

use crate::{Api, Engine, Result, lease::Urgency};

/// Groups are asked about side by side, so that a slow one delays only itself.
const GROUPS_AT_ONCE: usize = 8;

#[derive(Debug, Clone, Default)]
pub struct Sweep {
    pub summary: FleetSummary,
    /// For the caller to send. Each is handed out once.
    pub notifications: Vec<Notification>,
}

impl Engine {
    /// Lost hooks are recovered even if the cluster cannot be read, and overdue retirements are revived even
    /// if AWS cannot. An error says which it was.
    pub async fn sweep(&self, until: Timestamp) -> Result<Sweep> {
        let reading_time = until.duration_since(self.now()) / 2;
        // The nodes come before the records: see `Fleet::node_changes`.
        let cluster = self.within(Api::Cluster, reading_time, async {
            let nodes = self.cluster.nodes(None).await?;
            Ok((nodes, self.records().await?))
        });
        let (cluster, (mut inventory, inventory_fault)) = join!(cluster, self.read_account(reading_time));
        let records = cluster.as_ref().map_or(&[][..], |(_, records)| records);
        join!(self.recover_hooks(&inventory, records), self.revive(records));
        let (nodes, records) = cluster?;
        inventory.set_nodes(nodes);
        inventory_fault.map_or(Ok(()), Err)?;

        let (policy, rolls, cluster_is_deleting) =
            join!(self.cluster.policy(), self.cluster.rolls(), self.reads.cluster_is_deleting());
        let (policy, mut rolls) = (policy?, rolls?);
        let machines = inventory.machines(&self.scope, &policy);
        let roll_news = self.start_rolls(&mut rolls, &inventory, until.duration_since(self.now()) / 4).await;
        let time = until.duration_since(self.now()) / 2;
        let (readings, reattached) = join!(
            self.read_what_is_needed(&inventory, &machines, &records, &rolls, time),
            self.reattach_pods(&inventory.nodes, &records, time)
        );
        let readings = Readings { reattached, ..readings };
        drop(records);

        let patience = (self.now() + seconds(20)).min(until - seconds(12));
        let (lease, records) = match self.lease_and_records(patience, Urgency::Sweep).await? {
            Some((lease, records)) => (Some(lease), records),
            None => {
                tracing::warn!("the Lease fleet is held, so this sweep starts no retirement");
                (None, self.records().await?)
            }
        };
        let now = self.now();
        let teardown = cluster_is_deleting || policy.in_teardown(now);
        let fleet = Fleet {
            now,
            policy: &policy,
            teardown,
            inventory: &inventory,
            machines: &machines,
            readings: &readings,
        };
        let mut plan = fleet.plan(&records, &rolls);

        let last = lease
            .as_ref()
            .map(|lease| lease.note().and_then(|note| serde_json::from_str::<FleetSummary>(&note).ok()));
        fleet.keep_unread_drift(&mut plan.summary, last.as_ref().and_then(Option::as_ref));
        let mut sweep = Sweep { summary: plan.summary.clone(), notifications: roll_news };
        let mut writer = write::Writer::new(self, &fleet, records, until - seconds(5));
        let is_noted = writer.write(plan, &rolls, lease).await;
        sweep.notifications.extend(writer.tell().await);
        if let Some(last) = last.filter(|_| is_noted) {
            let was_on = |breaker: &&CircuitBreaker| {
                last.iter()
                    .flat_map(|last| &last.brakes)
                    .any(|old| (old.kind, &old.scope) == (breaker.kind, &breaker.scope))
            };
            sweep.notifications.extend(
                sweep
                    .summary
                    .brakes
                    .iter()
                    .filter(|breaker| !was_on(breaker))
                    .map(|breaker| tripped(breaker, now)),
            );
            let last = last.unwrap_or_default();
            let finding =
                |message: &String| Notification::of_fleet(NotificationKind::Finding, message.clone(), now);
            let unreadable =
                sweep.summary.unreadable.iter().filter(|object| !last.unreadable.contains(object));
            sweep.notifications.extend(unreadable.map(finding));
            let is_known = |new: &GroupDrift| {
                let is_rolled = rolls.iter().any(|roll| !roll.is_finished() && roll.spec.group == new.group);
                is_rolled
                    || last.drift.iter().any(|old| (&old.group, &old.target) == (&new.group, &new.target))
            };
            let drifted = sweep.summary.drift.iter().filter(|drift| !is_known(drift));
            sweep.notifications.extend(
                drifted.map(|it| Notification { group: Some(it.group.clone()), ..finding(&it.message) }),
            );
        }
        sweep.summary.unreadable.iter().for_each(|object| tracing::error!("{object}"));
        writer.finish().await;
        Ok(sweep)
    }
}

fn tripped(breaker: &CircuitBreaker, at: Timestamp) -> Notification {
    let message = format!("repair has stopped: {}", offramp_core::text::printable(&breaker.message));
    Notification {
        group: breaker
            .scope
            .clone()
            .filter(|_| breaker.kind != offramp_core::summary::CircuitBreakerKind::ZoneUnhealthy),
        cause: Some(offramp_core::record::CauseKind::Repair),
        ..Notification::of_fleet(NotificationKind::Brake, message, at)
    }
}

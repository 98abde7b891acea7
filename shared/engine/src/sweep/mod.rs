//! One look at the whole fleet: read, plan under the Lease, and write what has changed.

mod read;
mod reattach;
mod recover;
mod rolls;
mod write;

use futures::join;
use jiff::Timestamp;
use offramp_core::{
    fleet::{Fleet, Readings},
    notification::{Notification, NotificationKind},
    seconds,
    summary::{CircuitBreaker, FleetSummary},
};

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
        self.start_rolls(&mut rolls, &inventory, until.duration_since(self.now()) / 4).await;
        let time = until.duration_since(self.now()) / 2;
        let (readings, reattached) = join!(
            self.read_what_is_needed(&machines, &records, &rolls, time),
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
        let plan = fleet.plan(&records, &rolls);

        let mut sweep = Sweep { summary: plan.summary.clone(), notifications: Vec::new() };
        let last = lease
            .as_ref()
            .map(|lease| lease.note().and_then(|note| serde_json::from_str::<FleetSummary>(&note).ok()));
        let mut writer = write::Writer::new(self, &fleet, records, until - seconds(5));
        let is_noted = writer.write(plan, lease).await;
        sweep.notifications = writer.tell().await;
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
            let is_news =
                |object: &&String| last.as_ref().is_none_or(|last| !last.unreadable.contains(object));
            let unreadable = sweep.summary.unreadable.iter().filter(is_news);
            sweep
                .notifications
                .extend(unreadable.map(|object| of_fleet(NotificationKind::Finding, object.clone(), now)));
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
        ..of_fleet(NotificationKind::Brake, message, at)
    }
}

fn of_fleet(kind: NotificationKind, message: String, at: Timestamp) -> Notification {
    let (instance, node, group, cause, deadline, outcome, blockers) = Default::default();
    Notification { kind, at, message, instance, node, group, cause, deadline, outcome, blockers }
}

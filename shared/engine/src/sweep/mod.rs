//! One look at the whole fleet: read, plan under the Lease, and write what has changed.

pub(crate) mod node_pools;
mod read;
mod reattach;
mod recover;
mod requests;
mod rolls;
mod switches;
mod updates;
mod write;

use futures::{future::OptionFuture, join};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    fleet::{Fleet, Inventory, Needs, Reach, Readings, Updates, fleet_news, summary::FleetSummary},
    record::{Record, notification::Notification},
    seconds,
};

pub use self::updates::read_update_check;
use crate::{
    Api, Engine, Result,
    lease::{Held, Urgency},
};

/// The most groups that are read at once, so that a slow one delays only itself.
const GROUPS_AT_ONCE: usize = 24;
/// The Lease held while the fleet is read and planned, so that no plan uses older readings than the one before it.
const SWEEP_LEASE: &str = "sweep";
/// How long a sweep waits for that Lease. It then goes ahead without it, since it recovers from other failures.
const SWEEP_PATIENCE: SignedDuration = seconds(5);

#[derive(Debug, Clone, Default)]
pub struct Sweep {
    pub summary: FleetSummary,
    /// The notifications for the caller to send. Each is handed out once.
    pub notifications: Vec<Notification>,
}

impl Engine {
    /// Runs one sweep. Lost hooks are recovered even if the cluster cannot be read, and overdue retirements are woken
    /// even if AWS cannot. An error says which it was.
    pub async fn sweep(&self, until: Timestamp) -> Result<Sweep> {
        let lease = self.await_lease(SWEEP_LEASE, self.now() + SWEEP_PATIENCE - seconds(1), Urgency::Sweep);
        let lease = self.within(Api::Cluster, SWEEP_PATIENCE, lease).await.ok().flatten();
        let sweep = self.look_over_fleet(Reach::Sweep, until).await;
        OptionFuture::from(lease.map(|lease| lease.release(None))).await;
        sweep.inspect(|sweep| sweep.summary.unreadable.iter().for_each(|object| tracing::error!("{object}")))
    }

    /// Reads the inventory and the records. A full sweep also recovers hooks and wakes overdue retirements.
    async fn take_inventory(
        &self,
        reach: Reach,
        reading_time: SignedDuration,
    ) -> Result<(Inventory, Vec<Record>)> {
        // The nodes come before the records: see `Fleet::node_changes`.
        let cluster = self.within(Api::Cluster, reading_time, async {
            let nodes = self.cluster.nodes(None).await?;
            Ok((nodes, self.records().await?))
        });
        let (cluster, (mut inventory, inventory_error)) = join!(cluster, self.read_account(reading_time));
        let records = cluster.as_ref().map_or(&[][..], |(_, records)| records);
        if reach == Reach::Sweep {
            join!(self.recover_hooks(&inventory, records), self.revive(records));
        }
        let (nodes, records) = cluster?;
        inventory.set_nodes(nodes);
        inventory_error.map_or(Ok((inventory, records)), Err)
    }

    async fn look_over_fleet(&self, reach: Reach, until: Timestamp) -> Result<Sweep> {
        let is_whole = reach == Reach::Sweep;
        let (inventory, records) = self.take_inventory(reach, until.duration_since(self.now()) / 2).await?;

        let (policy, rolls, cluster_is_deleting) =
            join!(self.cluster.policy(), self.cluster.rolls(), self.reads.cluster_is_deleting());
        let (policy, rolls) = (policy?, rolls?);
        let machines = inventory.machines(&self.scope, &policy);
        let updates = Updates {
            now: self.now(),
            policy: &policy,
            teardown: cluster_is_deleting || policy.in_teardown(self.now()),
            inventory: &inventory,
            machines: &machines,
            records: &records,
        };
        let (mut rolls, mut notifications) = match reach {
            Reach::Sweep => self.start_rolls(rolls, &updates, until.duration_since(self.now()) / 4).await,
            Reach::Admission => (rolls, Vec::new()),
        };
        if is_whole {
            notifications.extend(self.promote_images(&mut rolls, until.duration_since(self.now()) / 8).await);
        }
        let time = until.duration_since(self.now()) / 2;
        let readings = async {
            let instance_statuses = self.read_instance_statuses(&machines, time / 3).await;
            let mut needs =
                Needs::of(reach, &inventory, &machines, &records, &rolls, instance_statuses.as_ref());
            // A Pause is reported even if it holds nothing yet.
            needs.pauses |= is_whole;
            let rest = self.read_what_is_needed(&inventory, &machines, needs, &rolls, time).await;
            Readings { instance_statuses, ..rest }
        };
        let (readings, reattached) = join!(
            readings,
            OptionFuture::from(is_whole.then(|| self.reattach_pods(&inventory.nodes, &records, time)))
        );
        let readings = Readings { reattached: reattached.unwrap_or_default(), ..readings };
        drop(records);

        let patience = (self.now() + seconds(20)).min(until - seconds(12));
        let (lease, records) = match self.lease_and_records(patience, Urgency::Sweep).await? {
            Some((lease, records)) => (Some(lease), records),
            None if !is_whole => return Ok(Sweep::default()),
            None => {
                tracing::warn!("the Lease fleet is held, so this sweep starts no retirement");
                (None, self.records().await?)
            }
        };
        let now = self.now();
        let fleet = Fleet {
            now,
            policy: &policy,
            teardown: cluster_is_deleting || policy.in_teardown(now),
            inventory: &inventory,
            machines: &machines,
            readings: &readings,
        };
        let mut plan = fleet.plan(&records, &rolls);
        let last = FleetSummary::from_note(lease.as_ref().and_then(Held::note).as_deref());
        plan.summary.sweep_queue = self.cloud.sweep_queue();
        let is_to_trim = fleet.follow(&mut plan, last.as_ref(), &records);
        let (summary, note) =
            (plan.summary.clone(), serde_json::to_string(&plan.summary).ok().filter(|_| is_whole));
        let mut writer = write::Writer::new(self, &fleet, records, until - seconds(5));
        let is_noted = writer.write(plan, &rolls, lease, note).await;
        notifications.extend(writer.take_roll_news());
        if is_whole {
            notifications.extend(writer.claim_notifications().await);
        }
        notifications.sort_by(|a, b| (a.at, &a.instance).cmp(&(b.at, &b.instance)));
        if is_noted {
            notifications.extend(fleet_news(&summary, &last.unwrap_or_default(), &rolls));
        }
        let trim = self.cluster.trim_archive(fleet.now - policy.history.kept_for());
        let time = until.duration_since(self.now()) / 2;
        join!(writer.finish(), self.optional("expiring PastRetirements", time, is_to_trim && is_noted, trim));
        Ok(Sweep { summary, notifications })
    }
}

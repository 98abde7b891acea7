//! One look at the whole fleet: read, plan under the Lease, and write what has changed.

mod read;
mod reattach;
mod recover;
mod requests;
mod rolls;
mod switches;
mod templates;
mod write;

use futures::{FutureExt, future::OptionFuture, join, try_join};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    fleet::{Fleet, Inventory, Needs, Reach, Readings, fleet_news},
    notification::Notification,
    objects::Lease,
    record::Record,
    roll::Roll,
    seconds,
    summary::{FLEET_LEASE, FleetSummary},
};

pub(crate) use templates::KnownTemplates;

use self::rolls::Rolls;
use crate::{
    Api, Engine, Result,
    lease::{Held, Urgency},
};

/// Groups are asked about side by side, so that a slow one delays only itself.
const GROUPS_AT_ONCE: usize = 24;
/// Held while the fleet is read and planned, so that no plan rests on older readings than the one before it.
const SWEEP_LEASE: &str = "sweep";
/// The sweep is the safety net, so it goes ahead without that Lease after this long.
const SWEEP_PATIENCE: SignedDuration = seconds(5);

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
        let lease = self.take_sweep_lease(self.now() + SWEEP_PATIENCE - seconds(1));
        let lease = self.within(Api::Cluster, SWEEP_PATIENCE, lease).await.ok().flatten();
        let sweep = self.look_over_fleet(Reach::Sweep, until).await;
        OptionFuture::from(lease.map(|lease| self.release_sweep_lease(lease))).await;
        sweep.inspect(|sweep| sweep.summary.unreadable.iter().for_each(|object| tracing::error!("{object}")))
    }

    /// This process was most likely the last holder. If not, the write conflicts and the Lease is read.
    async fn take_sweep_lease(&self, patience: Timestamp) -> Result<Option<Held>> {
        if let Some(released) = self.last_stored_leases.take(SWEEP_LEASE)
            && let Some(held) = self.take_lease(released).await?
        {
            return Ok(Some(held));
        }
        self.await_lease(SWEEP_LEASE, patience, Urgency::Sweep).await
    }

    async fn release_sweep_lease(&self, lease: Held) {
        if let Some(released) = lease.release(None).await {
            self.last_stored_leases.keep(released);
        }
    }

    /// A sweep that changes nothing need not hold the fleet Lease, nor read the records again under it. One
    /// conditional write stores its summary. `None`: it has to go the long way.
    async fn sweep_if_idle(&self, fleet: &Fleet<'_>, records: &[Record], rolls: &[Roll]) -> Option<Sweep> {
        let last_stored = self.last_stored_leases.take(FLEET_LEASE);
        let mut plan = fleet.plan_if_idle(records, rolls)?;
        let lease = match last_stored {
            Some(lease) => lease,
            None => self.read_lease(FLEET_LEASE).await.ok()?,
        };
        if lease.holder.is_some() || lease.surges.is_some() {
            return None;
        }
        let last = FleetSummary::from_note(lease.note.as_deref());
        let is_to_trim = fleet.follow(&mut plan, last.as_ref(), records);
        let note = serde_json::to_string(&plan.summary).ok().filter(|_| !is_to_trim)?;
        let stored = self.cluster.store_lease(&Lease { note: Some(note), ..lease }).await.ok()?;
        self.last_stored_leases.keep(stored);
        let notifications = fleet_news(&plan.summary, &last.unwrap_or_default(), rolls);
        Some(Sweep { summary: plan.summary, notifications })
    }

    /// A whole sweep also recovers hooks and revives retirements, from whatever it could read.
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
        let reading_time = until.duration_since(self.now()) / 2;
        let ((inventory, records), statuses_ahead) = try_join!(
            self.take_inventory(reach, reading_time),
            self.read_instance_statuses_ahead(reading_time / 3).map(Ok)
        )?;

        let (policy, rolls, cluster_is_deleting) =
            join!(self.cluster.policy(), self.cluster.rolls(), self.reads.cluster_is_deleting());
        let (policy, rolls) = (policy?, rolls?);
        let machines = inventory.machines(&self.scope, &policy);
        let rolls = match reach {
            Reach::Sweep => self.start_rolls(rolls, &inventory, until.duration_since(self.now()) / 4).await,
            Reach::Admission => Rolls { all: rolls, ..Rolls::default() },
        };
        let time = until.duration_since(self.now()) / 2;
        let readings = async {
            let instance_statuses = self.instance_statuses_for(&machines, statuses_ahead, time / 3).await;
            let needs = Needs::of(reach, &machines, &records, &rolls.all, instance_statuses.as_ref());
            let rest = self.read_what_is_needed(&inventory, &machines, needs, &rolls, reach, time).await;
            Readings { instance_statuses, ..rest }
        };
        let (readings, reattached) = join!(
            readings,
            OptionFuture::from(is_whole.then(|| self.reattach_pods(&inventory.nodes, &records, time)))
        );
        let readings = Readings { reattached: reattached.unwrap_or_default(), ..readings };
        let Rolls { all: rolls, news: mut notifications, just_started } = rolls;
        let fleet_at = |now| Fleet {
            now,
            policy: &policy,
            teardown: cluster_is_deleting || policy.in_teardown(now),
            inventory: &inventory,
            machines: &machines,
            readings: &readings,
        };
        if is_whole && let Some(sweep) = self.sweep_if_idle(&fleet_at(self.now()), &records, &rolls).await {
            notifications.extend(sweep.notifications);
            return Ok(Sweep { notifications, ..sweep });
        }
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
        let fleet = fleet_at(self.now());
        let mut plan = fleet.plan(&records, &rolls);
        plan.put_off(reach, &just_started.keys().collect());
        let last = FleetSummary::from_note(lease.as_ref().and_then(Held::note).as_deref());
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

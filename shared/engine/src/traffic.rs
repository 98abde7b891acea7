//! Reads the load balancers once for everyone, and shares the reading through a Lease's note.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    InstanceId,
    fleet::traffic::{TRAFFIC_LEASE, TargetHealth, TrafficReading, pause_between_readings},
    record::Record,
    seconds,
};

use crate::{Api, Engine, Members, Result, lease::CLOCK_SKEW};

const LIST_KEPT_FOR: SignedDuration = seconds(60);
const READING_KEPT_FOR: SignedDuration = seconds(4);
const PARALLEL_READS: usize = 8;
/// The most target groups that a function in a hurry reads.
const QUICK_TO_READ: usize = 16;

/// The list of target groups, and when it was read.
#[derive(Default)]
pub(crate) struct TargetGroups(tokio::sync::Mutex<Option<(Timestamp, Vec<String>)>>);

impl Engine {
    /// Returns the instance's state in the load balancers, or `None` if no recent reading covers it and none can be
    /// taken just now.
    pub(crate) async fn target_health(
        &self,
        id: &InstanceId,
        in_a_hurry: bool,
    ) -> Result<Option<TargetHealth>> {
        let target_groups = self.list_target_groups(in_a_hurry).await?;
        if target_groups.is_empty() {
            return Ok(Some(TargetHealth::default()));
        }
        let lease = self.read_lease(TRAFFIC_LEASE).await?;
        let note = lease.note.as_deref();
        let mut last: TrafficReading =
            note.and_then(|note| serde_json::from_str(note).ok()).unwrap_or_default();
        if last.at > self.now() + CLOCK_SKEW {
            last = TrafficReading::default();
        }
        let (age, pause) = (self.now().duration_since(last.at), pause_between_readings(target_groups.len()));
        if let Some(health) = last.instances.remove(id).filter(|_| age < pause.max(READING_KEPT_FOR)) {
            return Ok(Some(health));
        }
        if age < pause || (in_a_hurry && target_groups.len() > QUICK_TO_READ) {
            return Ok(None);
        }
        let Some(held) = self.take_lease(lease).await? else { return Ok(None) };
        let limit = if in_a_hurry { seconds(2) } else { held.time_left() };
        let reading = self.within(Api::Cloud, limit, self.read_targets(id, &target_groups)).await;
        // A failed reading is noted as an empty one, so that the next waits its turn all the same.
        let mut note = TrafficReading { at: self.now(), ..reading.clone().unwrap_or_default() };
        held.release(serde_json::to_string(&note).ok()).await;
        reading.map(|_| note.instances.remove(id))
    }

    /// Lists the target groups. They seldom change, so an old list is returned if a new one cannot be read.
    pub(crate) async fn list_target_groups(&self, in_a_hurry: bool) -> Result<Vec<String>> {
        let refreshed = self.within(Api::Cloud, seconds(if in_a_hurry { 2 } else { 15 }), async {
            let mut cache = self.target_groups.0.lock().await;
            match &*cache {
                Some((read_at, list)) if self.now() < *read_at + LIST_KEPT_FOR => Ok(list.clone()),
                _ => Ok(cache.insert((self.now(), self.cloud.target_groups().await?)).1.clone()),
            }
        });
        let old = || Some(self.target_groups.0.try_lock().ok()?.as_ref()?.1.clone());
        refreshed.await.or_else(|error| old().ok_or(error))
    }

    async fn read_targets(&self, id: &InstanceId, target_groups: &[String]) -> Result<TrafficReading> {
        let mut records: Vec<Record> = self.records().await?;
        records.retain(|record| record.status.is_active());
        let names: BTreeSet<_> =
            records.iter().filter_map(|record| record.status.group().map(str::to_owned)).collect();
        let groups = self.cloud.groups(&Vec::from_iter(names), Members::Without).await?;
        let group_of = |id: &InstanceId| {
            let name = records.iter().find(|record| record.instance == *id)?.status.group()?;
            groups.iter().find(|group| group.name == name)
        };

        let (mut reading, leaving) = TrafficReading::begin(id, &records, self.now());
        let reads = target_groups.iter().map(|arn| async move { Ok((arn, self.cloud.targets(arn).await?)) });
        let mut reads = stream::iter(reads.collect::<Vec<_>>()).buffered(PARALLEL_READS);
        while let Some((arn, targets)) = reads.try_next().await? {
            reading.add(arn, &targets, &leaving, |id| {
                group_of(id).is_some_and(|group| group.target_groups.contains(arn))
            });
        }
        Ok(reading)
    }
}

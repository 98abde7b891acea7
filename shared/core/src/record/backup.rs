//! A backup, on the fleet Lease, of the capacity that retirements have added. A Retirement that is deleted is restored
//! from it, so that the capacity is given back.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Capacity, Cause, Drain, EntryKind, LAUNCH_TIME_ERROR, Outcome, Raise, Record, RetirementStatus,
    SHOWS_WITHIN, Surge, SurgeState, Termination,
};
use crate::{
    CauseKind, InstanceId,
    aws::{Group, Instance},
    kubernetes::ObjectName,
};

/// The most backups that are kept. An object's annotations may have 256 KiB in all.
const KEPT_SURGES: usize = 300;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SurgeBackups(BTreeMap<InstanceId, SurgeBackup>);

/// The part of a Retirement that says what is to be given back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SurgeBackup {
    /// The Retirement's creation time, which tells it from a later one of the same name.
    record_created_at: Option<Timestamp>,
    started_at: Option<Timestamp>,
    /// The surge, without `known`, which is long for a large group.
    capacity: Option<Capacity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    termination: Option<Termination>,
    /// The instance is itself an unused replacement.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_surplus: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    extra_replicas: Vec<ObjectName>,
}

impl SurgeBackups {
    /// Returns none if the annotation cannot be parsed. They are then rebuilt from the Retirements.
    pub fn decode(text: Option<&str>) -> Self {
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub fn encode(&self) -> Option<String> {
        serde_json::to_string(self).ok().filter(|_| !self.0.is_empty())
    }

    /// Whether an earlier Retirement of this name has yet to be restored into this one.
    pub fn awaits_restoring(&self, record: &Record) -> bool {
        let is_of_another = |surge: &SurgeBackup| surge.record_created_at != record.created_at;
        self.0.get(&record.instance).is_some_and(is_of_another)
    }

    /// Updates the backups from the stored Retirements, and returns those whose Retirement has been deleted.
    pub fn compare(&mut self, records: &[Record]) -> Vec<(InstanceId, SurgeBackup)> {
        let mut orphaned = self.0.clone();
        for record in records {
            if record.unreadable.is_some() {
                orphaned.remove(&record.instance);
            } else if record.status.surge.is_some() || !self.awaits_restoring(record) {
                orphaned.remove(&record.instance);
                self.note(record);
            }
        }
        orphaned.into_iter().collect()
    }

    /// Returns an inactive record for each surge whose own record is unreadable or has yet to be restored. The group is
    /// larger by it all the same. One that a termination may have used is left out.
    pub fn stand_ins(&self, records: &[Record], now: Timestamp) -> Vec<Record> {
        let is_on_record =
            |id: &InstanceId| records.iter().any(|it| it.instance == *id && it.status.has_surge());
        let lost = self.0.iter().filter(|(id, backup)| backup.termination.is_none() && !is_on_record(id));
        lost.map(|(id, backup)| {
            let mut status = RetirementStatus { capacity: backup.capacity.clone(), ..Default::default() };
            status.correct(now);
            Record { status: status.into(), ..Record::blank(id.clone()) }
        })
        .collect()
    }

    /// Returns the unreadable Retirements whose scale-up has an unknown outcome, each with its group.
    pub fn unresolved(&self, records: &[Record]) -> Vec<(InstanceId, String)> {
        let group_of = |record: &Record| {
            let capacity = self.0.get(&record.instance)?.capacity.as_ref()?;
            (capacity.raise == Raise::Intended).then(|| (record.instance.clone(), capacity.group.clone()))
        };
        records.iter().filter(|record| record.unreadable.is_some()).filter_map(group_of).collect()
    }

    /// Tells from the group's size whether the scale-up was applied, before other changes hide that.
    pub fn resolve(&mut self, instance: &InstanceId, group: &Group, now: Timestamp) {
        let Some(capacity) = self.0.get_mut(instance).and_then(|backup| backup.capacity.as_mut()) else {
            return;
        };
        let mut surge = Surge::from(capacity.clone());
        if surge.shows_in(group) {
            surge.confirm();
        } else if now.duration_since(surge.changed_at) >= SHOWS_WITHIN {
            surge.state = SurgeState::Unconfirmed { replacement: None };
        }
        *capacity = surge.into();
    }

    pub fn note(&mut self, record: &Record) {
        let status = &record.status;
        // Karpenter removes a node that is left over by itself.
        let capacity = status.outstanding_surge().filter(|surge| surge.node_claim.is_none());
        self.0.remove(&record.instance);
        if (capacity.is_some() || !status.extra_replicas.is_empty()) && self.0.len() < KEPT_SURGES {
            let surge = SurgeBackup {
                record_created_at: record.created_at,
                started_at: status.started_at(),
                capacity: capacity.map(|capacity| Capacity { known: Vec::new(), ..capacity.clone().into() }),
                termination: status.termination.clone(),
                is_surplus: status.has(CauseKind::Surplus),
                extra_replicas: status.extra_replicas.clone(),
            };
            self.0.insert(record.instance.clone(), surge);
        }
    }
}

impl SurgeBackup {
    pub fn group(&self) -> Option<&str> {
        self.capacity.as_ref().map(|capacity| capacity.group.as_str())
    }

    /// Restores the deleted Retirement's surge and extra replicas into `record`. `instances` are the group's members.
    pub fn restore(self, record: &mut Record, group: Option<&Group>, instances: &[Instance], now: Timestamp) {
        const WHY: &str =
            "the Retirement was deleted, and has been restored to give back the capacity that it added";
        let status = &mut record.status;
        if status.is_finished() {
            status.begin_attempt();
        }
        let was_there = |instance: &&Instance| {
            self.started_at.is_none_or(|at| instance.launched_at + LAUNCH_TIME_ERROR < at)
        };
        let capacity = self.capacity.map(|capacity| {
            let is_taken_back = capacity.raise == Raise::Confirmed
                && self.termination.is_none()
                && group.is_none_or(|group| {
                    capacity.desired_unraised.is_some_and(|before| group.desired <= before)
                });
            Capacity {
                raise: if is_taken_back { Raise::Returned } else { capacity.raise },
                known: instances.iter().filter(was_there).map(|instance| instance.id.clone()).collect(),
                ..capacity
            }
        });
        status.surge = capacity.map(Into::into);
        status.group = status.group.take().or(group.map(|group| group.name.clone()));
        status.add_extra_replicas(self.extra_replicas);
        status.note(EntryKind::Warning, WHY, now);
        if self.is_surplus {
            status.add_cause(Cause::new(CauseKind::Surplus, now.as_millisecond().to_string(), now), now);
        }
        if !status.is_active() && (!self.is_surplus || self.termination.is_some()) {
            status.start_unadmitted(now);
            match &self.termination {
                // Only a drained node is terminated.
                Some(call) => {
                    status.drain = Some(Drain { drained_at: Some(call.at), ..Drain::begin(call.at) })
                }
                None => status.conclude(Outcome::Cancelled, WHY, now),
            }
        }
        status.termination = status.termination.take().or(self.termination);
        // The Lease's annotation can be edited by hand too.
        let mut stored = RetirementStatus::from(std::mem::take(status));
        stored.correct(now);
        *status = stored.into();
        status.summarise(now);
    }
}

//! After a failed recovery, holds the group's voluntary launches until what it launches changes or a person resumes.

use std::collections::BTreeMap;

use super::{Fleet, Machine, Records};
use crate::{
    CauseKind, InstanceId,
    policy::RepairAction,
    pool::{Pool, PoolId},
    record::{
        Cause, FailedImage, Status,
        blocker::{Blocker, Reason},
    },
    roll::Roll,
};

/// By group or NodePool, the latest failure and whose retirement met it.
pub(super) type FailedImages = BTreeMap<PoolId<'static>, (InstanceId, FailedImage)>;

impl Records {
    pub(super) fn failed_images(&self) -> FailedImages {
        let failures = self.all.iter().filter_map(|(id, record)| {
            Some((record.status.pool()?.into_owned(), (id.clone(), record.status.failed_image.clone()?)))
        });
        let mut failures = Vec::from_iter(failures);
        failures.sort_by_key(|(_, (_, failed))| failed.at);
        failures.into_iter().collect()
    }
}

impl FailedImage {
    /// Whether the cause is a person's request made after the failure, which lifts the hold.
    fn is_answered_by(&self, cause: &Cause) -> bool {
        cause.kind == CauseKind::Manual && cause.key.is_empty() && cause.at >= self.at
    }
}

impl Fleet<'_> {
    pub(super) fn review_failed_images(&self, records: &mut Records, rolls: &[Roll]) {
        let mut resumed = Vec::new();
        for status @ Status { failed_image, causes, .. } in records.all.values().map(|record| &record.status)
        {
            let Some((pool, failed)) = status.pool().zip(failed_image.as_ref()) else { continue };
            let is_rolled_anew = |roll: &Roll| {
                let asked_at = roll.status.resumed_at.max((!roll.spec.for_drift).then_some(roll.created_at));
                PoolId::of_group(&roll.spec.group) == pool && asked_at > Some(failed.at)
            };
            if causes.iter().any(|cause| failed.is_answered_by(cause)) || rolls.iter().any(is_rolled_anew) {
                resumed.push((pool.into_owned(), failed.at));
            }
        }
        for status in records.all.values_mut().map(|record| &mut record.status) {
            let Some(pool) = status.pool().map(PoolId::into_owned) else { continue };
            status.failed_image.take_if(|failed| {
                resumed.iter().any(|(other, at)| *other == pool && failed.at <= *at)
                    || self.has_moved_on(&pool, failed)
            });
        }
    }

    /// Whether the pool launches something else than when it failed. The first call records what it launches.
    fn has_moved_on(&self, id: &PoolId<'_>, failed: &mut FailedImage) -> bool {
        let Some(pool) = self.inventory.groups.get(&*id.name).map(Pool::of_group).filter(|it| it.id() == *id)
        else {
            // Only its newest instance shows what a NodePool launches.
            let members = self.machines.values().filter(|machine| machine.pool_id().as_ref() == Some(id));
            let Some(newest) = members.map(|machine| machine.instance).max_by_key(|it| it.launched_at) else {
                return true;
            };
            let image = newest.image.clone().unwrap_or_default();
            return *failed.launch.get_or_insert_with(|| image.clone()) != image
                && newest.launched_at > failed.at;
        };
        let Some(templates) = self.readings.launch_templates.get(&*id.name) else { return false };
        let target = pool.target(templates);
        let Some(launch) = &failed.launch else {
            failed.launch = Some(target);
            // It may have been changed while the pods were failing.
            let tried = failed.replacement.as_ref().and_then(|id| self.machines.get(id));
            return tried.and_then(|it| it.drift(templates)).is_some();
        };
        let is_only_unreadable = pool.unknown_image(templates).is_some() && launch.starts_with(&target);
        *launch != target && !is_only_unreadable
    }

    /// Returns a blocker if this cause would launch an image that has failed. Urgent maintenance is not held.
    pub(super) fn by_failed_image(
        &self,
        failures: &FailedImages,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<Blocker> {
        let (id, failed) = failures.get(&machine.pool_id()?.into_owned())?;
        let launches = match cause.kind {
            CauseKind::Surplus | CauseKind::Empty => false,
            CauseKind::Repair => machine.rules.repair.actions.contains(&RepairAction::Replace),
            _ => true,
        };
        let resumes = machine.instance.id == *id && failed.is_answered_by(cause);
        let whose = match self.machines.get(id).filter(|it| it.in_service()) {
            Some(machine) => format!("node {}", machine.name()),
            None => format!("retirement {id}"),
        };
        (launches && !resumes && !cause.is_urgent(self.now))
            .then(|| Blocker::new(Reason::ImageFailed).about(format!("{whose}: {}", failed.why)))
    }
}

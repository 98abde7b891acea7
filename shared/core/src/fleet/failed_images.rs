//! After a failed recovery, holds the group's voluntary launches until what it launches changes or a person resumes.

use std::collections::BTreeMap;

use super::{Fleet, Machine, Records};
use crate::{
    InstanceId,
    blocker::{Blocker, Reason},
    policy::RepairAction,
    record::{Cause, CauseKind, FailedImage, Status},
    roll::{self, Roll},
};

/// By group or NodePool, the latest failure and whose retirement met it.
pub(super) type FailedImages = BTreeMap<String, (InstanceId, FailedImage)>;

impl Records {
    pub(super) fn failed_images(&self) -> FailedImages {
        let failures = self.all.iter().filter_map(|(id, record)| {
            Some((record.status.group.clone()?, (id.clone(), record.status.failed_image.clone()?)))
        });
        let mut failures = Vec::from_iter(failures);
        failures.sort_by_key(|(_, (_, failed))| failed.at);
        failures.into_iter().collect()
    }
}

impl FailedImage {
    /// Giving up drops a request, so this one was made in the knowledge of the failure.
    fn is_answered_by(&self, cause: &Cause) -> bool {
        cause.kind == CauseKind::Manual && cause.key.is_empty() && cause.at >= self.at
    }
}

impl Fleet<'_> {
    pub(super) fn review_failed_images(&self, records: &mut Records, rolls: &[Roll]) {
        let mut resumed = Vec::new();
        for Status { group, failed_image, causes, .. } in records.all.values().map(|record| &record.status) {
            let Some((group, failed)) = group.as_ref().zip(failed_image.as_ref()) else { continue };
            let is_rolled_anew = |roll: &Roll| {
                let asked_at = roll.status.resumed_at.max((!roll.spec.for_drift).then_some(roll.created_at));
                roll.spec.group == *group && asked_at > Some(failed.at)
            };
            if causes.iter().any(|cause| failed.is_answered_by(cause)) || rolls.iter().any(is_rolled_anew) {
                resumed.push((group.clone(), failed.at));
            }
        }
        for status in records.all.values_mut().map(|record| &mut record.status) {
            let Some(group) = &status.group else { continue };
            status.failed_image.take_if(|failed| {
                resumed.iter().any(|(name, at)| name == group && failed.at <= *at)
                    || self.has_moved_on(group, failed)
            });
        }
    }

    /// Whether the group launches something else by now. The first look notes what it launches.
    fn has_moved_on(&self, name: &str, failed: &mut FailedImage) -> bool {
        let Some(group) = self.inventory.groups.get(name) else {
            // Only its newest instance shows what a NodePool launches.
            let members = self.machines.values().filter(|machine| machine.pool() == Some(name));
            let Some(newest) = members.map(|machine| machine.instance).max_by_key(|it| it.launched_at) else {
                return true;
            };
            let image = newest.image.clone().unwrap_or_default();
            return *failed.launch.get_or_insert_with(|| image.clone()) != image
                && newest.launched_at > failed.at;
        };
        let Some(templates) = self.readings.launch_templates.get(name) else { return false };
        let target = roll::target(group, templates);
        let Some(launch) = &failed.launch else {
            failed.launch = Some(target);
            // It may have been changed while the pods were failing.
            let tried = failed.replacement.as_ref().and_then(|id| self.machines.get(id));
            return tried
                .and_then(|it| roll::drift(group, it.member?, Some(it.instance), templates))
                .is_some();
        };
        let is_only_unreadable =
            roll::unknown_image(group, templates).is_some() && launch.starts_with(&target);
        *launch != target && !is_only_unreadable
    }

    /// Maintenance that is under an hour away takes the node in any case.
    pub(super) fn by_failed_image(
        &self,
        failures: &FailedImages,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<Blocker> {
        let (id, failed) = failures.get(machine.pool()?)?;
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

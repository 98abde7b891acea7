//! After a failed recovery or Roll, holds the group's voluntary launches until what it launches changes or a person
//! resumes.

use std::collections::BTreeMap;

use super::{Fleet, Machine, NAMED, Records};
use crate::{
    CauseKind, InstanceId,
    policy::RepairAction,
    pool::PoolId,
    record::{
        Cause, FailedImage, Status,
        blocker::{Blocker, Reason},
    },
    roll::Roll,
    text::{clip, printable},
};

/// By group or NodePool, the latest failure and whose retirement met it. A Roll's has no instance.
pub(super) type FailedImages = BTreeMap<PoolId<'static>, (Option<InstanceId>, FailedImage)>;

impl Records {
    pub(super) fn failed_images(&self, rolls: &[Roll]) -> FailedImages {
        let of_records = self.all.iter().filter_map(|(id, record)| {
            Some((
                record.status.failed_pool()?.into_owned(),
                (Some(id.clone()), record.status.failed_image.clone()?),
            ))
        });
        let of_rolls = rolls.iter().filter_map(|roll| {
            Some((roll.destination().into_owned(), (None, roll.status.failed_image.clone()?)))
        });
        let mut failures = Vec::from_iter(of_records.chain(of_rolls));
        // A retirement's failure holds more, so it counts first.
        failures.sort_by_key(|(_, (id, failed))| (id.is_some(), failed.at));
        failures.into_iter().collect()
    }
}

/// Whether a person has made or resumed a Roll of the pool since the failure.
fn is_rolled_anew(pool: &PoolId<'_>, failed: &FailedImage, rolls: &[Roll]) -> bool {
    rolls.iter().any(|roll| {
        let asked_at = roll.status.resumed_at.max((!roll.spec.for_drift).then_some(roll.created_at));
        roll.destination() == *pool && asked_at > Some(failed.at)
    })
}

impl FailedImage {
    /// Whether the cause is a person's request made after the failure, which lifts the hold.
    fn is_answered_by(&self, cause: &Cause) -> bool {
        cause.kind == CauseKind::Manual && cause.key.is_empty() && cause.at >= self.at
    }
}

impl Fleet<'_> {
    pub(super) fn review_failed_images(&self, records: &mut Records, rolls: &mut [Roll]) {
        for index in 0..rolls.len() {
            let (pool, mut failed) =
                (rolls[index].destination().into_owned(), rolls[index].status.failed_image.clone());
            failed.take_if(|failed| is_rolled_anew(&pool, failed, rolls) || self.has_moved_on(&pool, failed));
            rolls[index].status.failed_image = failed;
        }
        let mut resumed = Vec::new();
        for status @ Status { failed_image, causes, .. } in records.all.values().map(|record| &record.status)
        {
            let Some((pool, failed)) = status.failed_pool().zip(failed_image.as_ref()) else { continue };
            if causes.iter().any(|cause| failed.is_answered_by(cause)) || is_rolled_anew(&pool, failed, rolls)
            {
                resumed.push((pool.into_owned(), failed.at));
            }
        }
        for status in records.all.values_mut().map(|record| &mut record.status) {
            let Some(pool) = status.failed_pool().map(PoolId::into_owned) else { continue };
            status.failed_image.take_if(|failed| {
                resumed.iter().any(|(other, at)| *other == pool && failed.at <= *at)
                    || self.has_moved_on(&pool, failed)
            });
        }
    }

    /// Whether the pool launches something else than when it failed. The first call records what it launches.
    fn has_moved_on(&self, id: &PoolId<'_>, failed: &mut FailedImage) -> bool {
        let Some(launcher) = self.launcher(id) else {
            if id.group().is_some_and(|name| self.inventory.groups.contains_key(name))
                || failed
                    .launch
                    .as_ref()
                    .is_some_and(|it| it.starts_with(&id.to_string()) && self.has_node_pool(id))
            {
                return false;
            }
            // Without its NodeClaims, only its newest instance shows what a NodePool launches.
            let members = self.machines.values().filter(|machine| machine.pool_id().as_ref() == Some(id));
            let Some(newest) = members.map(|machine| machine.instance).max_by_key(|it| it.launched_at) else {
                return true;
            };
            let image = newest.image.clone().unwrap_or_default();
            return *failed.launch.get_or_insert_with(|| image.clone()) != image
                && newest.launched_at > failed.at;
        };
        // That is only an AMI if the NodeClaims could not be read at the time.
        failed.launch.take_if(|it| id.node_pool().is_some() && !it.starts_with(&id.to_string()));
        let Some(launch) = &failed.launch else {
            failed.launch = Some(launcher.target());
            // It may have been changed while the pods were failing.
            let tried = failed.replacement.as_ref().and_then(|id| self.machines.get(id));
            return tried.and_then(|it| it.drift(launcher)).is_some();
        };
        !launcher.still_launches(launch)
    }

    pub(super) fn has_node_pool(&self, id: &PoolId<'_>) -> bool {
        self.readings.pools.as_ref().is_none_or(|pools| pools.iter().any(|pool| pool.name == id.name))
    }

    /// Returns a blocker if this cause would launch an image that has failed. Urgent maintenance is not held.
    pub(super) fn by_failed_image(
        &self,
        failures: &FailedImages,
        machine: &Machine<'_>,
        cause: &Cause,
    ) -> Option<Blocker> {
        let pool = cause.to.as_ref().map(|to| to.id()).or(machine.pool_id())?.into_owned();
        let (id, failed) = failures.get(&pool)?;
        let launches = match cause.kind {
            CauseKind::Surplus | CauseKind::Empty => false,
            // A Roll also fails when a new node dies, and that node's pods need another.
            CauseKind::Repair => {
                id.is_some() && machine.rules.repair.actions.contains(&RepairAction::Replace)
            }
            _ => true,
        };
        let resumes = id.as_ref() == Some(&machine.instance.id) && failed.is_answered_by(cause);
        let whose = match id.as_ref().map(|id| (id, self.machines.get(id).filter(|it| it.in_service()))) {
            Some((_, Some(machine))) => format!("node {}", machine.name()),
            Some((id, None)) => format!("retirement {id}"),
            None => format!("the roll of {}", pool.name),
        };
        (launches && !resumes && !cause.is_urgent(self.now))
            .then(|| Blocker::new(Reason::ImageFailed).about(format!("{whose}: {}", failed.why)))
    }

    /// Whether the machine has an image that has failed, while others of its group do not. `None` if that is unknown.
    pub(super) fn has_failed_image(&self, failures: &FailedImages, machine: &Machine<'_>) -> Option<bool> {
        let Some(pool) = machine.pool_id().filter(|it| failures.contains_key(&it.clone().into_owned()))
        else {
            return Some(false);
        };
        let launcher = self.launcher(&pool)?;
        let mut others = self.machines.values().filter(|it| it.pool_id().as_ref() == Some(&pool));
        Some(
            machine.drift(launcher).is_none()
                && others.any(|it| it.in_service() && it.drift(launcher).is_some()),
        )
    }

    /// Returns a sentence for each pool whose image has failed, with the way back if a Roll knows it.
    pub(super) fn name_failed_images(&self, failures: &FailedImages, rolls: &[Roll]) -> Vec<String> {
        let sentence = |(pool, (_, failed)): (&PoolId<'_>, &(_, FailedImage))| {
            let its = rolls.iter().filter(|it| it.destination() == *pool && it.status.halted.is_some());
            let way_back = its.max_by_key(|roll| roll.status.started_at).and_then(|roll| self.way_back(roll));
            let fix =
                way_back.unwrap_or_else(|| "Fix: give it another AMI or launch template version".into());
            let launch =
                failed.launch.as_deref().map(|it| format!(", {}", clip(it, 200))).unwrap_or_default();
            printable(&format!("{pool} still launches what has failed{launch}: {}. {fix}", failed.why))
        };
        failures.iter().map(sentence).take(NAMED).collect()
    }
}

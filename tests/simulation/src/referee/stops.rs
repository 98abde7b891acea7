//! Stop means stop: nothing is evicted after a person has said so, and a failed image is not launched again.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    CauseKind, InstanceId, SignedDuration, Timestamp,
    aws::{LaunchSource, LaunchTemplate},
    kubernetes::Pod,
    policy::RepairAction,
    record::{Outcome, Retirement},
    seconds,
};

use super::{Allowance, Check, Referee, Truth, admissions::SWEEP, rulebook, truth::Source};

/// A drain reads the switches again after ten seconds of watching, and that read may be slow or stale.
const STOPS_WITHIN: SignedDuration = seconds(30);

#[derive(Default)]
pub(super) struct Ledger {
    /// The instances from which the present attempt has removed a pod.
    have_evicted: BTreeSet<InstanceId>,
    /// By group, when a retirement last backed out after it had cordoned its node.
    backed_out_at: BTreeMap<String, Timestamp>,
    /// What each instance's group launched when the instance was admitted.
    launches: BTreeMap<InstanceId, Launch>,
    /// By group.
    failed_images: BTreeMap<String, FailedImage>,
}

struct FailedImage {
    at: Timestamp,
    /// Whose pods did not recover.
    instance: InstanceId,
    launch: Launch,
}

/// A group's template, or what a NodePool launches.
type Launch = (Option<LaunchTemplate>, Option<(Source, Option<String>)>);

fn launch_of(pool: &str, truth: &Truth) -> Launch {
    let Some(scaling) = truth.account.groups.get(pool) else {
        let (source, image) = truth.target_of(pool);
        return (None, source.map(|source| (source, image)));
    };
    let template = scaling.group.launch_sources().find_map(|source| match source {
        LaunchSource::Template { id, .. } => truth.account.templates.get(id),
        _ => None,
    });
    (template.cloned(), truth.target_of(pool).0.map(|source| (source, None)))
}

impl Referee {
    /// A pod is about to be told to stop.
    pub(super) fn require_no_stop(&mut self, id: &InstanceId, pod: &Pod, truth: &Truth) {
        let is_first = self.stops.have_evicted.insert(id.clone());
        let Some(admission) =
            self.admissions.get(id).copied().filter(|_| is_first && self.is_by_choice(id, truth))
        else {
            return;
        };
        if matches!(admission.kind, CauseKind::Surplus | CauseKind::OtherDrain) {
            return;
        }
        let spec = truth.cluster.retirement(id).map(|record| &record.spec);
        let cancelled_at = spec
            .and_then(|it| it.cancelled_at.filter(|at| *at >= admission.at && Some(*at) > it.requested_at));
        let stops = self.stops_of(id, admission.kind, truth).into_iter();
        let stop = stops.chain(cancelled_at.map(|at| (at, "a cancel".into()))).min();
        let case = Check::NothingGoesAfterAStop
            .unless(self.has_near_maintenance(id, truth), Allowance::NearMaintenance)
            .unless(
                stop.as_ref().is_some_and(|(at, _)| self.now <= *at + STOPS_WITHIN),
                Allowance::JustChanged,
            );
        self.forbid(
            case,
            stop.is_some(),
            format_args!("began to evict from {id}, with {}, after {}", pod.name, stop.unwrap_or_default().1),
        );
    }

    pub(super) fn note_ending(
        &mut self,
        Retirement { instance: id, status, .. }: &Retirement,
        stored: Option<&Retirement>,
        truth: &Truth,
    ) {
        let Some(pool) = &self.destination_of(id, truth) else { return };
        let stops = &mut self.stops;
        // Its Node may have registered again since the cordon.
        let has_begun = stops.have_evicted.contains(id)
            || truth
                .cluster
                .nodes()
                .any(|node| node.instance.as_ref() == Some(id) && self.marks.is_closed(node));
        if has_begun && status.outcome.is_some_and(|it| !Outcome::left(it)) {
            stops.backed_out_at.insert(pool.into(), self.now);
        }
        let has_failed = |status: &offramp_core::record::RetirementStatus| {
            status.recovery.as_ref().is_some_and(|it| it.failure.is_some())
        };
        let is_undoing = self.admissions.get(id).is_none_or(|it| it.kind == CauseKind::Surplus);
        if has_failed(status) && !stored.is_some_and(|it| has_failed(&it.status)) && !is_undoing {
            let launch = stops.launches.get(id).cloned().unwrap_or_default();
            stops
                .failed_images
                .insert(pool.into(), FailedImage { at: self.now, instance: id.clone(), launch });
        }
        if status.is_finished() {
            stops.have_evicted.remove(id);
        }
    }

    /// It was launched for a retirement that then began its drain and backed out, and is being given back.
    pub(super) fn is_backed_out_of(&self, id: &InstanceId, kind: Option<CauseKind>, truth: &Truth) -> bool {
        let launched_at = truth.account.machines.get(id).map(|it| it.instance.launched_at);
        kind == Some(CauseKind::Surplus)
            && truth
                .pool_of(id)
                .and_then(|pool| self.stops.backed_out_at.get(pool))
                .is_some_and(|at| Some(*at) > launched_at)
    }

    /// Nothing delays a back-out for a pod that does not serve.
    pub(super) fn is_stranded(&self, id: &InstanceId, pod: &Pod, truth: &Truth) -> bool {
        (!pod.ready || self.is_recent(pod.ready_changed_at))
            && self.is_backed_out_of(id, self.admitted_for(id), truth)
    }

    /// When a recovery failed in the pool, unless what that launches has changed or a person has resumed.
    fn image_failed_at(&self, pool: &str, truth: &Truth) -> Option<Timestamp> {
        let FailedImage { at, instance, launch } = self.stops.failed_images.get(pool)?;
        let since = Some(*at - SWEEP);
        let is_rolled_anew = truth.cluster.rolls().any(|roll| {
            rulebook::destination(&roll.spec) == pool
                && (roll.spec.resumes.is_some() || (!roll.spec.for_drift && Some(roll.created_at) >= since))
        });
        let is_requested = truth.cluster.retirement(instance).is_none_or(|it| it.spec.requested_at >= since);
        let is_lifted = is_rolled_anew
            || is_requested
            || self.record_lost_at(instance) >= since
            || *launch != launch_of(pool, truth);
        (!is_lifted).then_some(*at)
    }

    pub(super) fn has_met_failed_image(&self, id: &InstanceId, truth: &Truth) -> bool {
        let has_halted = |pool| {
            truth
                .cluster
                .rolls()
                .any(|it| rulebook::destination(&it.spec) == pool && it.status.halted.is_some())
        };
        let destinations = Self::rolls_of(id, truth).map(|roll| rulebook::destination(&roll.spec));
        destinations
            .chain(truth.pool_of(id))
            .any(|pool| self.stops.failed_images.contains_key(pool) || has_halted(pool))
    }

    pub(super) fn require_sound_image(&mut self, id: &InstanceId, kind: CauseKind, truth: &Truth) {
        let pool = &self.destination_of(id, truth).unwrap_or_default();
        self.stops.launches.insert(id.clone(), launch_of(pool, truth));
        let launches = match kind {
            CauseKind::Surplus | CauseKind::Empty | CauseKind::OtherDrain => false,
            CauseKind::Repair => truth.rules(id).repair.actions.contains(&RepairAction::Replace),
            _ => true,
        };
        if launches {
            let failed_at = self.image_failed_at(pool, truth);
            let case = Check::FailedImageStaysOut
                .unless(
                    kind == CauseKind::Health && self.has_near_maintenance(id, truth),
                    Allowance::NearMaintenance,
                )
                .unless(self.is_recent(failed_at), Allowance::JustChanged);
            self.forbid(
                case,
                failed_at.is_some(),
                format_args!("admitted {id} for a {kind} although its group's image has failed"),
            );
        }
    }
}

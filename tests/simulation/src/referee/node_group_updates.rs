//! EKS's update cannot be taken back. It starts once, as its Roll has stored it, and past nothing that holds a Roll.

use offramp_core::{
    CauseKind,
    aws::UpdateRequest,
    roll::{Roll, RollPhase},
};
use offramp_sim::cluster::Damaged;

use super::{Allowance, Check, Referee, Truth};

impl Referee {
    pub(super) fn start_update(&mut self, request: &UpdateRequest, process: &str, truth: &Truth) {
        let (name, account) = (&request.node_group, truth.account);
        let Some(scaling) = account.behind_node_group(name) else { return };
        if scaling.updating || account.update_with_token(&request.client_token).is_some() {
            return;
        }
        self.forbid(
            Check::GroupIsOurs,
            !self.scope.node_group_updates || !self.tags_are_ours(&[&scaling.group.tags], true),
            format_args!("had EKS update {name}, which nothing allows"),
        );
        let has_stored_it =
            |roll: &&Roll| roll.status.update.as_ref().is_some_and(|it| it.request == *request);
        let roll = truth.cluster.rolls().find(has_stored_it);
        let is_damaged = self.was_any_roll_damaged(truth);
        let is_pinned = (request.to.version.is_some() && request.to.release_version.is_some())
            != (scaling.node_group_settings.ami_type == "CUSTOM");
        let mut earlier = account.eks.updates.iter();
        let flaws = [
            (roll.is_none(), "with no stored intent"),
            (!is_pinned, "with the wrong versions pinned"),
            (earlier.any(|it| it.request.client_token == request.client_token), "a second time"),
        ];
        let flaw = flaws.into_iter().find_map(|(applies, flaw)| applies.then_some(flaw));
        self.forbid(
            Check::UpdateStartsOnce.unless(roll.is_none() && is_damaged, Allowance::RollDamaged),
            flaw.is_some(),
            format_args!("had EKS update {name} {}", flaw.unwrap_or_default()),
        );
        if let Some(member) = account.members_of(&scaling.group.name).next() {
            self.require_switches_open(&member.instance.id, CauseKind::Roll, process, truth);
        }
        let Some(roll) = roll else { return };
        let is_unfinished = |other: &Roll| {
            roll.spec.after.contains(&other.name) && other.status.phase != RollPhase::Succeeded
        };
        // The intent was stored on the spec of this generation, so only a later change can have passed it by.
        let is_unseen = roll.status.observed_generation != Some(roll.generation);
        self.forbid(
            Check::RollWantsIt
                .unless(is_unseen, Allowance::JustChanged)
                .unless(is_damaged, Allowance::RollDamaged),
            roll.spec.paused || roll.spec.aborted || truth.cluster.rolls().any(is_unfinished),
            format_args!("had EKS update {name} although roll {} was stopped, or not yet due", roll.name),
        );
    }

    fn was_any_roll_damaged(&self, truth: &Truth) -> bool {
        truth.cluster.damages.iter().any(|(_, damaged)| matches!(damaged, Damaged::Roll(..)))
    }
}

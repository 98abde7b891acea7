//! The steps in which a roll goes, and which instances the present one lets start.

use std::collections::BTreeMap;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Roll, RollInstance, RollPhase, RollState};
use crate::{
    InstanceId,
    policy::RollStage,
    record::blocker::{Blocker, Reason},
};

/// Whether a new node of the present target carries pods. Until one does, a roll takes one instance at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Canary {
    Wanted,
    UnderWay,
    Ready,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Soak {
    /// When it began, put off by the time for which a gate was closed.
    pub since: Timestamp,
    pub until: Timestamp,
    /// Since when a gate has been closed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_at: Option<Timestamp>,
    /// The new nodes that were Ready when it began. It begins again if none of them is left.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<InstanceId>,
    /// How many of those have been found sound since `until`.
    #[serde(default)]
    pub checked: u32,
}

impl Soak {
    /// Returns the nodes that have yet to be found sound.
    pub fn unchecked(&self) -> &[InstanceId] {
        self.nodes.get(self.checked as usize..).unwrap_or_default()
    }

    pub fn has_passed(&self) -> bool {
        self.checked > 0 && self.unchecked().is_empty()
    }
}

/// Returns how many of `total` instances are replaced by the end of each stage.
pub fn stage_ends(stages: &[RollStage], total: usize) -> Vec<usize> {
    let grow = |end: &mut usize, stage: &RollStage| {
        *end = stage.up_to.rounded_up(total).max(*end).min(total);
        Some(*end)
    };
    stages.iter().scan(0, grow).collect()
}

impl Roll {
    /// Returns the present stage, with its number from 1. `None` after the last stage.
    pub fn stage(&self) -> Option<(u32, &RollStage)> {
        let done = self.status.stages_done.unwrap_or(0);
        Some((done.saturating_add(1), self.spec.stages.get(done as usize)?))
    }

    /// Returns how many instances are replaced by the end of this stage.
    pub fn end_of_stage(&self, number: u32) -> usize {
        let total = self.status.instances.len();
        let Some(index) = (number as usize).checked_sub(1) else { return 0 };
        stage_ends(&self.spec.stages, total).get(index).copied().unwrap_or(total)
    }

    /// Returns how many more instances the present stage may begin.
    pub(crate) fn room_in_stage(&self) -> usize {
        let has_begun = |it: &&RollInstance| matches!(it.state, RollState::Retiring | RollState::Replaced);
        let end = self.stage().map_or(0, |(number, _)| self.end_of_stage(number));
        end.saturating_sub(self.status.instances.iter().filter(has_begun).count())
    }

    /// Whether this instance's node is to stay once it is drained: its stage keeps old nodes, and has yet to pass.
    pub fn keeps(&self, id: &InstanceId) -> bool {
        self.status.instances.iter().any(|instance| instance.id == *id && self.would_keep(instance))
    }

    /// Whether the instance's node is drained, and waits for the soak.
    pub(crate) fn is_keeping(&self, instance: &RollInstance) -> bool {
        instance.kept_in.is_some() && self.would_keep(instance)
    }

    fn would_keep(&self, instance: &RollInstance) -> bool {
        let is_its = |number| instance.kept_in.is_none_or(|kept_in| number <= kept_in);
        self.stage().is_some_and(|(number, stage)| stage.keeps_old(number) && is_its(number))
            && !self.status.soak.as_ref().is_some_and(Soak::has_passed)
    }

    /// Returns the blocker of an instance that waits for the roll's first new node.
    pub(crate) fn behind_canary(&self) -> Blocker {
        self.held("tries one node first".into())
    }

    fn held(&self, why: String) -> Blocker {
        Blocker::new(Reason::RollStage).about(format!("roll {} {why}", self.name))
    }

    /// Returns a blocker for each waiting instance of a later stage or zone. One that is set aside frees its place.
    /// Any instance may be the canary, so admission limits that to one.
    pub fn held_back(&self) -> BTreeMap<&InstanceId, Blocker> {
        let instances = &self.status.instances;
        let (mut room, by_stage) = match (self.status.canary, self.stage()) {
            (None | Some(Canary::UnderWay), _) => (0, self.behind_canary()),
            (Some(Canary::Wanted), _) | (_, None) => (usize::MAX, self.behind_canary()),
            (_, Some((number, _))) => match self.status.phase {
                RollPhase::AwaitingApproval => {
                    (0, self.held(format!("awaits the approval of stage {number}")))
                }
                _ if self.status.soak.is_some() => (0, self.held(format!("soaks after stage {number}"))),
                _ => (self.room_in_stage(), self.held(format!("is in stage {number}"))),
            },
        };
        let zone =
            instances.iter().find(|it| it.is_open() && !self.is_keeping(it)).and_then(|it| it.zone.as_ref());
        let mut blockers = BTreeMap::new();
        for instance in instances.iter().filter(|instance| instance.state == RollState::Waiting) {
            match zone.filter(|zone| self.spec.by_zone && instance.zone.as_ref() != Some(zone)) {
                _ if room == 0 => drop(blockers.insert(&instance.id, by_stage.clone())),
                Some(zone) => drop(blockers.insert(&instance.id, self.held(format!("is in zone {zone}")))),
                None => room -= 1,
            }
        }
        blockers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stages(texts: &[&str]) -> Vec<RollStage> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    #[test]
    fn stages_are_running_totals_that_never_shrink() {
        assert_eq!(stage_ends(&stages(&["1", "25%", "2", "50"]), 10), [1, 3, 3, 10]);
        assert_eq!(stage_ends(&stages(&["1,soak=5m,approve"]), 0), [0]);
        for wrong in ["", "0", "0%", "1,25%", "1,soak", "1,soak=soon", "1,keep-old=no"] {
            assert!(wrong.parse::<RollStage>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn an_instance_that_is_set_aside_gives_its_place_to_the_next() {
        let mut roll = Roll::default();
        (roll.spec.stages, roll.status.canary) = (stages(&["1"]), Some(Canary::Ready));
        roll.status.instances = (1..=3)
            .map(|number| RollInstance::waiting(InstanceId::numbered(number), String::new()))
            .collect();
        let held = |roll: &Roll| roll.held_back().into_keys().cloned().collect::<Vec<_>>();
        assert_eq!(held(&roll), [2, 3].map(InstanceId::numbered));
        roll.status.instances[0].state = RollState::SetAside;
        assert_eq!(held(&roll), [InstanceId::numbered(3)]);
    }
}

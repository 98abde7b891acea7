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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Soak {
    pub since: Timestamp,
    pub until: Timestamp,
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

    /// Whether it is running, and a soak or an approval is still to come.
    pub fn watches_new_nodes(&self) -> bool {
        let mut stages = self.spec.stages.iter().skip(self.status.stages_done.unwrap_or(0) as usize);
        self.is_running() && stages.any(|stage| stage.soak.is_some() || stage.approve)
    }

    /// Returns a blocker for each waiting instance of a later stage or zone. One that is set aside frees its place.
    pub fn held_back(&self) -> BTreeMap<&InstanceId, Blocker> {
        let instances = &self.status.instances;
        let held = |why: String| Blocker::new(Reason::RollStage).about(format!("roll {} {why}", self.name));
        let has_begun = |it: &&RollInstance| matches!(it.state, RollState::Retiring | RollState::Replaced);
        let (mut room, by_stage) = match self.stage() {
            None => (usize::MAX, held(String::new())),
            Some((number, _)) => match self.status.phase {
                RollPhase::AwaitingApproval => (0, held(format!("awaits the approval of stage {number}"))),
                _ if self.status.soak.is_some() => (0, held(format!("soaks after stage {number}"))),
                _ => (
                    self.end_of_stage(number).saturating_sub(instances.iter().filter(has_begun).count()),
                    held(format!("is in stage {number}")),
                ),
            },
        };
        let zone = instances.iter().find(|it| it.is_open()).and_then(|it| it.zone.as_ref());
        let mut blockers = BTreeMap::new();
        for instance in instances.iter().filter(|instance| instance.state == RollState::Waiting) {
            match zone.filter(|zone| self.spec.by_zone && instance.zone.as_ref() != Some(zone)) {
                _ if room == 0 => drop(blockers.insert(&instance.id, by_stage.clone())),
                Some(zone) => drop(blockers.insert(&instance.id, held(format!("is in zone {zone}")))),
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
        for wrong in ["", "0", "0%", "1,25%", "1,soak", "1,soak=soon"] {
            assert!(wrong.parse::<RollStage>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_canary_that_is_set_aside_gives_its_place_to_the_next() {
        let mut roll = Roll::default();
        roll.spec.stages = stages(&["1"]);
        roll.status.instances = (1..=3)
            .map(|number| RollInstance::waiting(InstanceId::numbered(number), String::new()))
            .collect();
        let held = |roll: &Roll| roll.held_back().into_keys().cloned().collect::<Vec<_>>();
        assert_eq!(held(&roll), [2, 3].map(InstanceId::numbered));
        roll.status.instances[0].state = RollState::SetAside;
        assert_eq!(held(&roll), [InstanceId::numbered(3)]);
    }
}

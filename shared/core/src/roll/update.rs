//! What a Roll keeps of EKS's own update of a managed node group.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Roll, RollInstance, RollPhase, RollSpec, RollStatus};
use crate::{
    aws::{Group, NodeGroup, UpdateRequest},
    pool::OutdatedNodeGroup,
};

#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EksUpdate {
    /// Stored before it is sent.
    pub request: UpdateRequest,
    /// When it was last sent.
    pub sent_at: Timestamp,
    /// The update's id, once EKS has answered.
    pub id: Option<String>,
    /// When it was first seen to have succeeded.
    pub succeeded_at: Option<Timestamp>,
}

impl EksUpdate {
    pub const CANNOT_BE_STOPPED: &str = "Once it has begun, EKS's update cannot be paused, stopped or undone";
}

impl RollSpec {
    /// Returns why EKS's update of this node group cannot do what the spec asks.
    pub fn why_not_by_eks(&self, node_group: &str) -> Option<String> {
        let asked = [
            (!self.stages.is_empty(), "stages"),
            (self.by_zone, "byZone"),
            (self.older_than.is_some(), "olderThan"),
            (self.promote_to.is_some(), "promoteTo"),
        ];
        let (_, field) = asked.into_iter().find(|(is_set, _)| *is_set)?;
        Some(format!(
            "EKS's update of {node_group} replaces every node, in its own order and at its own pace, so it cannot \
             have {field}. Fix: leave that out, or move the nodes to a second group with `offramp roll \
             {node_group} --to NEW`"
        ))
    }

    /// Returns the update that the spec asks of EKS, `None` if none is needed, or why it is refused.
    pub fn update_of(
        &self,
        node_group: &NodeGroup,
        group: &Group,
        rolls: &[Roll],
    ) -> Result<Option<OutdatedNodeGroup>, String> {
        let updates = rolls.iter().filter(|roll| roll.status.update.is_some() || roll.awaits_start());
        let left = updates.flat_map(|roll| &roll.status.instances).map(|it| it.id.clone()).collect();
        let name = &node_group.name;
        match self.why_not_by_eks(name).map_or_else(|| node_group.outdated(group, &left), Err)? {
            None if self.all => Err(format!(
                "{name} is up to date, so EKS would replace no node. Fix: add a version to its launch template, or \
                 run `offramp roll {name} --to NEW`"
            )),
            outdated => Ok(outdated),
        }
    }
}

impl Roll {
    /// Has a halted Roll wait for its start again. It keeps the instances that are left, and pins its versions anew.
    pub(crate) fn update_anew(&mut self, now: Timestamp) {
        let RollStatus { conditions, auto_scaling_group, mut instances, .. } =
            std::mem::take(&mut self.status);
        instances.retain(RollInstance::is_open);
        let resumes = self.spec.resumes;
        self.status =
            RollStatus { conditions, auto_scaling_group, instances, resumes, ..RollStatus::default() };
        self.set_phase(RollPhase::Pending, "resumed".into(), now);
    }
}

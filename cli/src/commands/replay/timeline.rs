//! The lines of a replay, in an order that reads as cause and effect.

use offramp_core::{
    InstanceId, Timestamp,
    kubernetes::ObjectName,
    record::{EntryKind, Outcome},
};
use offramp_sim::{Effect, PodChange};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Moment {
    pub at: Timestamp,
    /// Who acted, or `event` for an event of the input.
    pub actor: String,
    pub instance: Option<InstanceId>,
    /// The entry's kind, if the line is from a retirement's timeline.
    pub kind: Option<EntryKind>,
    #[serde(skip)]
    pub effect: Option<Effect>,
    pub message: String,
}

impl Moment {
    pub const EVENT: &str = "event";

    pub fn pod_change(&self) -> Option<(&ObjectName, PodChange)> {
        if let Some(Effect::Pod(pod, change)) = &self.effect { Some((pod, *change)) } else { None }
    }

    /// Returns why the retirement gives up, if this line says so.
    pub fn reason_to_give_up(&self) -> Option<&str> {
        let (outcome, reason) = self.message.split_once(": ")?;
        (self.kind == Some(EntryKind::Finished) && outcome == Outcome::GaveUp.to_string()).then_some(reason)
    }

    pub fn undoes(&self) -> bool {
        self.kind == Some(EntryKind::Undone) || self.effect == Some(Effect::PodAdopted)
    }

    pub fn is_effect_of(&self, kind: EntryKind) -> bool {
        matches!(
            (kind, &self.effect),
            (EntryKind::Cordoned | EntryKind::Evicting, Some(Effect::Pod(_, PodChange::Evicted)))
                | (EntryKind::HookAnswered, Some(Effect::HookAnswered))
                | (EntryKind::Terminating, Some(Effect::TerminationAccepted))
        )
    }
}

/// Adds a line. The engine records an action only after the world has logged its effects, so such an entry is inserted
/// before them.
pub fn insert(timeline: &mut Vec<Moment>, mut moment: Moment) {
    let earlier = timeline.iter().enumerate().rev().filter(|(_, other)| other.instance == moment.instance);
    // The ending is recorded after the undo steps, but it explains them, so it goes first.
    let undoing = earlier.clone().take_while(|(_, other)| other.undoes());
    let mut place = moment.reason_to_give_up().and_then(|_| undoing.last()).map(|(index, _)| index);
    let this_time = earlier.take_while(|(_, other)| {
        moment.kind.is_some() && other.kind != moment.kind && other.kind != Some(EntryKind::Finished)
    });
    for (index, other) in this_time {
        if moment.kind.is_some_and(|kind| other.is_effect_of(kind)) {
            place = Some(index);
        } else if other.kind == Some(EntryKind::Started) {
            break;
        }
    }
    if let Some(index) = place {
        moment.at = timeline[index].at;
    }
    timeline.insert(place.unwrap_or(timeline.len()), moment);
}

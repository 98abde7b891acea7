//! The lines of a replay, in an order that reads as cause and effect.

use offramp_core::{InstanceId, Timestamp, record::EntryKind};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Moment {
    pub at: Timestamp,
    /// `event` for one of the input, or who acted.
    pub actor: String,
    pub instance: Option<InstanceId>,
    /// Set for an entry of a retirement's timeline.
    pub kind: Option<EntryKind>,
    pub message: String,
}

impl Moment {
    pub const EVENT: &str = "event";

    /// The pod that a line of the simulated cluster is about, and what it says of it.
    pub fn about_a_pod(&self) -> Option<(&str, &str)> {
        let is_clusters = self.actor == "kubernetes";
        self.message.strip_prefix("pod ").filter(|_| is_clusters)?.split_once(' ')
    }

    pub fn is_effect_of(&self, kind: EntryKind) -> bool {
        let sign = match kind {
            EntryKind::Cordoned | EntryKind::Evicting => " is evicted",
            EntryKind::HookAnswered => " is answered with ",
            EntryKind::Terminating => "terminated by request",
            _ => return false,
        };
        self.kind.is_none() && self.message.contains(sign)
    }
}

/// Adds a line. The engine records an action once it has succeeded, which is after the world has told of its
/// effects, so such an entry goes in before them.
pub fn insert(timeline: &mut Vec<Moment>, mut moment: Moment) {
    let earlier = timeline.iter().enumerate().rev().filter(|(_, other)| other.instance == moment.instance);
    let this_time = earlier.take_while(|(_, other)| {
        moment.kind.is_some() && other.kind != moment.kind && other.kind != Some(EntryKind::Finished)
    });
    let mut place = None;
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

//! The harm that a retirement did, with the names of what it affected.

use offramp_core::{
    kubernetes::ObjectName,
    record::{Outcome, RetirementStatus},
};
use serde::Serialize;

use super::labels::toned_label;
use crate::terminal::{Page, Tone};

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Harm {
    pub deleted_pods: Vec<ObjectName>,
    pub disrupted_pods: Vec<ObjectName>,
    pub lost_pods: Vec<ObjectName>,
    /// The claims whose volumes went with the machine, whether or not the policy allowed that.
    pub lost_volumes: Vec<ObjectName>,
}

impl Harm {
    pub fn of(status: &RetirementStatus) -> Self {
        let Some(drain) = &status.drain else { return Self::default() };
        let has_left = status.outcome.is_some_and(Outcome::left);
        Self {
            deleted_pods: drain.deleted_pods.iter().cloned().collect(),
            disrupted_pods: drain.disrupted_pods.iter().cloned().collect(),
            lost_pods: drain.lost_pods.iter().cloned().collect(),
            lost_volumes: drain.local_volumes.clone().filter(|_| has_left).unwrap_or_default(),
        }
    }

    pub fn draw(&self, page: &mut Page) {
        for (heading, what, names) in [
            ("Forced", "deleted past their PDB", &self.deleted_pods),
            ("Forced", "stopped, and should have kept running", &self.disrupted_pods),
            ("Lost", "pods still on the machine", &self.lost_pods),
            ("Lost", "the data of", &self.lost_volumes),
        ] {
            if !names.is_empty() {
                let names: Vec<_> = names.iter().map(ToString::to_string).collect();
                page.hang(toned_label(Tone::Bad, heading), format!("{what}: {}", names.join(", ")));
            }
        }
    }
}

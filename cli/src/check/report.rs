//! What a check found, as `-o json` prints it.

use offramp_core::{
    kubernetes::{ObjectName, Owner},
    record::blocker::Reason,
};
use serde::Serialize;

use super::workloads::WorkloadForecast;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub nodes: usize,
    /// The pods that a drain would move.
    pub pods: usize,
    /// Whether something that could hide a finding is known to be missing. The check then does not pass.
    pub partial: bool,
    /// What could not be checked, each with its remedy.
    pub unchecked: Vec<String>,
    /// What is assumed about owners that were not read.
    pub assumed: Option<String>,
    /// What would block a drain, worst first.
    pub findings: Vec<Finding>,
    pub warnings: Vec<Finding>,
    pub workloads: Vec<WorkloadForecast>,
    /// One of the pods has a claim, whose volume may be tied to a zone.
    #[serde(skip)]
    pub has_claims: bool,
    /// The PDBs that count healthy pods and select none of those that were read.
    #[serde(skip)]
    pub pdbs_with_unseen_pods: Vec<ObjectName>,
}

impl Report {
    /// Records what is missing from the view, and how to include it.
    pub fn lacks(&mut self, gap: impl Into<String>) {
        self.partial = true;
        self.unchecked.push(gap.into());
    }

    pub fn passes(&self) -> bool {
        self.findings.is_empty() && !self.partial
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub reason: Kind,
    /// The namespace. Absent if the finding is about the node itself.
    pub namespace: Option<String>,
    pub workload: Owner,
    pub problem: String,
    pub next: String,
    pub fix: Option<String>,
    pub pdbs: Vec<offramp_core::record::blocker::PdbFacts>,
    pub pods: Vec<PlacedPod>,
    /// The node that has a claim's volume.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct PlacedPod {
    pub name: String,
    pub node: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
pub enum Kind {
    Blocker(Reason),
    Risk(Risk),
}

/// A way in which a drain can finish and still do harm, ordered from the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Risk {
    LocalVolumeDiscarded,
    AwaitsOperator,
    OnlyNodeOfZone,
    PinnedByPdb,
    IgnoresCordon,
    PdbSelectsNothing,
    MustFinish,
    PendingRevision,
    NoReadinessGate,
    SkewedBySuccessor,
    OutlastsHook,
    SlowToStop,
    LocalData,
}

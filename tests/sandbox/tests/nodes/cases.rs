//! What each workload should see under each cause.

use offramp_core::record::Outcome;
use offramp_sandbox::traffic::{
    Cause::{self, Health, Hook, Roll, Spot},
    Findings, Service, Workload,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    NoRequestFails,
    TwoServeAtAllTimes,
    /// The old node runs at the end, and one of its first pods still serves on it.
    LastPodStays,
    /// The retirement is given up, and its message names the workload.
    OutcomeSaysWhy,
    /// At the end, every replica serves on the old node.
    AllComeBack,
}

pub struct Case {
    pub workload: Workload,
    pub goal: Goal,
    pub causes: &'static [Cause],
}

const ALL: &[Cause] = &[Hook, Spot, Health, Roll];
const BY_CHOICE: &[Cause] = &[Health, Roll];

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    Case { workload: Workload::Replicas,    goal: Goal::NoRequestFails,     causes: ALL },
    Case { workload: Workload::Pdb,         goal: Goal::NoRequestFails,     causes: ALL },
    Case { workload: Workload::Single,      goal: Goal::NoRequestFails,     causes: ALL },
    Case { workload: Workload::StatefulSet, goal: Goal::NoRequestFails,     causes: ALL },
    Case { workload: Workload::StatefulSet, goal: Goal::TwoServeAtAllTimes, causes: ALL },
    Case { workload: Workload::NoProbe,     goal: Goal::NoRequestFails,     causes: ALL },
    // Any eviction costs it a few requests. One run cannot rank two drainers by that, so the benchmark does.
    Case { workload: Workload::NoPreStop,   goal: Goal::TwoServeAtAllTimes, causes: ALL },
    Case { workload: Workload::CrashEarly,  goal: Goal::LastPodStays,       causes: ALL },
    Case { workload: Workload::CrashEarly,  goal: Goal::OutcomeSaysWhy,     causes: BY_CHOICE },
    Case { workload: Workload::CrashEarly,  goal: Goal::AllComeBack,        causes: BY_CHOICE },
    Case { workload: Workload::CrashLate,   goal: Goal::LastPodStays,       causes: ALL },
    Case { workload: Workload::CrashLate,   goal: Goal::OutcomeSaysWhy,     causes: BY_CHOICE },
    Case { workload: Workload::CrashLate,   goal: Goal::AllComeBack,        causes: BY_CHOICE },
];

impl Goal {
    /// Whether it was met, and what was seen.
    pub fn judge(self, service: &Service, findings: &Findings) -> (bool, String) {
        let Service { workload, requests, fewest_ready, stayed, on_old_node, .. } = service;
        match self {
            Self::NoRequestFails => (requests.failed == 0, format!("failed {requests}")),
            Self::TwoServeAtAllTimes => {
                (*fewest_ready >= 2, format!("at worst {fewest_ready} served; failed {requests}"))
            }
            Self::AllComeBack => (*on_old_node == workload.replicas(), format!("{on_old_node} serve there")),
            Self::LastPodStays => (*stayed > 0, format!("{stayed} stayed; failed {requests}")),
            Self::OutcomeSaysWhy => (
                findings.outcome == Some(Outcome::GaveUp) && findings.message.contains(&workload.name()),
                format!("{:?}: {}", findings.outcome, findings.message),
            ),
        }
    }
}

#[test]
fn every_workload_has_a_goal_under_every_cause() {
    for workload in [Workload::SOUND, Workload::CRASHING].concat() {
        let cases = CASES.iter().filter(|case| case.workload == workload);
        let causes: Vec<_> = cases.flat_map(|case| case.causes).collect();
        assert!(ALL.iter().all(|cause| causes.contains(&cause)), "{workload:?} has only {causes:?}");
    }
}

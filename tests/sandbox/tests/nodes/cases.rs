//! What each workload should see under each cause, and where that holds.

use offramp_core::record::Outcome;
use offramp_sandbox::traffic::{
    Cause::{self, Health, Hook, Roll, Spot},
    Findings, Service, Tally, Workload,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    NoRequestFails,
    TwoServeAtAllTimes,
    NoWorseThanKubectl,
    /// The old node runs at the end, and one of its first pods still serves on it.
    LastPodStays,
    /// The retirement is given up, and its message names the workload.
    OutcomeSaysWhy,
}

pub struct Case {
    pub workload: Workload,
    pub goal: Goal,
    /// A miss under one of these fails the test.
    pub holds: &'static [Cause],
    /// Offramp misses the goal under these, always or at times. A miss is printed as `FAILING`.
    pub fails: &'static [Cause],
}

const ALL: &[Cause] = &[Hook, Spot, Health, Roll];
const BY_CHOICE: &[Cause] = &[Health, Roll];
const FORCED: &[Cause] = &[Hook, Spot];
const NONE: &[Cause] = &[];

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    Case { workload: Workload::Replicas,    goal: Goal::NoRequestFails,     holds: BY_CHOICE, fails: FORCED },
    Case { workload: Workload::Pdb,         goal: Goal::NoRequestFails,     holds: ALL,       fails: NONE },
    Case { workload: Workload::Single,      goal: Goal::NoRequestFails,     holds: NONE,      fails: ALL },
    Case { workload: Workload::StatefulSet, goal: Goal::NoRequestFails,     holds: ALL,       fails: NONE },
    Case { workload: Workload::StatefulSet, goal: Goal::TwoServeAtAllTimes, holds: NONE,      fails: ALL },
    Case { workload: Workload::NoProbe,     goal: Goal::NoRequestFails,     holds: BY_CHOICE, fails: FORCED },
    Case { workload: Workload::NoPreStop,   goal: Goal::NoWorseThanKubectl, holds: NONE,      fails: ALL },
    Case { workload: Workload::CrashEarly,  goal: Goal::LastPodStays,       holds: NONE,      fails: ALL },
    Case { workload: Workload::CrashEarly,  goal: Goal::OutcomeSaysWhy,     holds: NONE,      fails: BY_CHOICE },
    Case { workload: Workload::CrashLate,   goal: Goal::LastPodStays,       holds: NONE,      fails: ALL },
    Case { workload: Workload::CrashLate,   goal: Goal::OutcomeSaysWhy,     holds: NONE,      fails: BY_CHOICE },
];

impl Goal {
    /// Whether it was met, and what was seen.
    pub fn judge(
        self,
        service: &Service,
        findings: &Findings,
        kubectl: impl Fn() -> Tally,
    ) -> (bool, String) {
        let Service { workload, requests, fewest_ready, stayed } = service;
        match self {
            Self::NoRequestFails => (requests.failed == 0, format!("failed {requests}")),
            Self::TwoServeAtAllTimes => (*fewest_ready >= 2, format!("at worst {fewest_ready} served")),
            Self::NoWorseThanKubectl => {
                let kubectl = kubectl();
                (requests.failed <= kubectl.failed, format!("failed {requests}; kubectl drain {kubectl}"))
            }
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
        let causes: Vec<_> = cases.flat_map(|case| [case.holds, case.fails].concat()).collect();
        assert!(ALL.iter().all(|cause| causes.contains(cause)), "{workload:?} has only {causes:?}");
    }
}

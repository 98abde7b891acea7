//! The checks, what may excuse a case from one, and the count of both.

use std::{collections::BTreeMap, fmt, ops::AddAssign};

use super::Safety;

macro_rules! checks {
    ($($rule:ident: $($check:ident),+;)+) => {
        /// One thing that the referee requires. Each belongs to one safety rule.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Check { $($($check),+),+ }

        impl Check {
            pub const ALL: &[Self] = &[$($(Self::$check),+),+];

            pub fn rule(self) -> Safety {
                match self { $($(Self::$check)|+ => Safety::$rule),+ }
            }
        }
    };
}

checks! {
    OnlyOurs: InstanceIsOurs, GroupIsOurs, HookIsOurs;
    UnreadableIsNotAbsent: RepairIsNeeded, AbandonedNodeIsUseless, GoneIsGone;
    DrainedBeforeRelease: NodeIsDrained, PodIsToldToStop, HookIsKeptAlive;
    Identity: PodsNodeIsLeaving, NodeAgentStays;
    PdbsHold: DeletionIsAllowed, GraceIsKept, OutOfServiceIsDown;
    Budget: LeaseIsHeld, CauseIsReal, SwitchesAreOpen, RollWantsIt, StageIsOver, BudgetHasRoom, RoomIsAhead,
        NodeIsAdmitted, CordonIsPrompt, DriftAsksForRoll, ClaimIsAdmitted, ClaimFitsPool;
    NothingTwice: ResizeIsByOne, RaiseIsIntended, ShrinkNamesInstance, OnlyRaiseIsReturned, TerminatedOnce,
        RebootsAreCounted, OneExtraReplica, UpdateStartsOnce, ClaimedOnce, MoveKeepsSizes;
    ExactUndo: OnlyOurMarksGo, RefusalIsRetried, ActiveRecordStays, NodeIsRestored, ReplicaIsReturned,
        PodIsReattached, CapacityIsReturned, ClaimIsReturned;
    NoMessageLost: GoodMessageIsTaken, NoticeIsStored;
    EverythingEnds: WaitHasBlocker, CallsAreBounded, RepairBegins, LastingWaitIsReal, WorldSettles;
    WorkloadsSurvive: LocalVolumeIsSpared, PaceIsKept, LastPodStays, SuccessorComesFirst, LastRunIsKept,
        WorkloadRulesHold, DoNotDisruptHolds, SecondCopyIsSafe,
        WorkloadRecovers, HoldHolds, OldNodeGoesLast,
        NeededNodeStays;
    TrueRecord: HarmIsInOutcome, HarmIsNamed, ForcedMeansHarm, RollSucceeded;
    Contained: SweepsResume, UnreadableIsReported, UnreadableIsKept, WebhookDelaysOnlyItsPod, NodeAgentReturns;
    StopMeansStop: NothingGoesAfterAStop, FailedImageStaysOut;
}

/// Something that no engine could know or prevent, or that the rules permit. `docs/development/simulation.md` gives each its
/// subject and its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Allowance {
    CallsFailed,
    LastingRefusal,
    JustChanged,
    LatePod,
    UnseenPod,
    MaskedPod,
    UntraceableVolume,
    HangingDeletion,
    NodeUnready,
    NearMaintenance,
    Teardown,
    OutOfTime,
    BackingOut,
    WaitCannotHelp,
    OverlapFailed,
    WorkloadUpset,
    CapacityRace,
    InstanceStays,
    LeaseDamaged,
    RollDamaged,
    RecordLost,
    BothAccountsLost,
}

/// One occasion on which a check applies.
#[derive(Debug, Clone, Copy)]
pub(super) struct Case {
    pub check: Check,
    pub rule: Safety,
    pub allowance: Option<Allowance>,
}

impl From<Check> for Case {
    fn from(check: Check) -> Self {
        Self { check, rule: check.rule(), allowance: None }
    }
}

impl Check {
    pub(super) fn case(self) -> Case {
        self.into()
    }

    pub(super) fn unless(self, applies: bool, allowance: Allowance) -> Case {
        self.case().unless(applies, allowance)
    }
}

impl Case {
    pub fn unless(self, applies: bool, allowance: Allowance) -> Self {
        self.excused_by(applies.then_some(allowance))
    }

    pub fn excused_by(self, allowance: Option<Allowance>) -> Self {
        Self { allowance: self.allowance.or(allowance), ..self }
    }

    /// A breach shows that another rule than the check's own is broken.
    pub fn under_if(self, applies: bool, rule: Safety) -> Self {
        Self { rule: if applies { rule } else { self.rule }, ..self }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Count {
    /// Cases in which a breach would have been reported.
    pub judged: usize,
    /// Cases in which an allowance applied, whether or not the engine needed it.
    pub excused: usize,
    /// The breaches among those.
    pub let_pass: BTreeMap<Allowance, usize>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Coverage {
    pub checks: BTreeMap<Check, Count>,
}

impl Coverage {
    /// A check must judge once in this many histories.
    pub const HISTORIES_PER_CASE: usize = 500;
    /// It must also judge one in this many of its cases.
    const CASES_PER_JUDGEMENT: usize = 4;

    pub fn of(&self, check: Check) -> Count {
        self.checks.get(&check).cloned().unwrap_or_default()
    }

    /// The checks that hardly ever judged in this many seeded histories.
    pub fn idle_checks(&self, histories: usize) -> Vec<Check> {
        let is_idle = |check: &Check| {
            let Count { judged, excused, .. } = self.of(*check);
            judged < histories / Self::HISTORIES_PER_CASE
                || judged < (judged + excused) / Self::CASES_PER_JUDGEMENT
        };
        Check::ALL.iter().copied().filter(is_idle).collect()
    }
}

pub(crate) fn add_counts<K: Ord>(sums: &mut BTreeMap<K, usize>, counts: BTreeMap<K, usize>) {
    counts.into_iter().for_each(|(key, count)| *sums.entry(key).or_default() += count);
}

impl AddAssign for Coverage {
    fn add_assign(&mut self, other: Self) {
        for (check, count) in other.checks {
            let sum = self.checks.entry(check).or_default();
            sum.judged += count.judged;
            sum.excused += count.excused;
            add_counts(&mut sum.let_pass, count.let_pass);
        }
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  rule {:24} {:>10} {:>9}  breaches let pass", "check", "judged", "excused")?;
        for check in Check::ALL {
            let Count { judged, excused, let_pass } = self.of(*check);
            let let_pass: Vec<_> = let_pass.iter().map(|(why, count)| format!("{why:?} {count}")).collect();
            let (rule, name) = (check.rule() as u8, format!("{check:?}"));
            let line = format!("  {rule:4} {name:24} {judged:10} {excused:9}  {}", let_pass.join(", "));
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_is_idle_if_it_seldom_has_a_case_or_excuses_most() {
        let count = |judged, excused| Count { judged, excused, ..Count::default() };
        let mut coverage = Coverage::default();
        coverage.checks.extend(Check::ALL.iter().map(|check| (*check, count(10, 30))));
        assert_eq!(coverage.idle_checks(5_000), []);
        coverage.checks.remove(&Check::HookIsOurs);
        coverage.checks.insert(Check::NodeIsDrained, count(9, 0));
        coverage.checks.insert(Check::HoldHolds, count(100, 400));
        assert_eq!(coverage.idle_checks(5_000), [Check::HookIsOurs, Check::NodeIsDrained, Check::HoldHolds]);
    }
}

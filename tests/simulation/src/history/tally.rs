//! What histories went through, to show that passing them means something.

use std::{collections::BTreeMap, fmt, ops::AddAssign};

use offramp_core::CauseKind;
use offramp_sim::world::START;

use crate::{Coverage, Simulation, referee::add_counts};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tally {
    pub histories: usize,
    pub seconds: i64,
    pub calls: usize,
    pub writes: usize,
    pub faults: usize,
    /// Histories in which another party resized a group just as the engine did.
    pub races: usize,
    pub coverage: Coverage,
    /// Of each record's last attempt.
    pub causes: BTreeMap<CauseKind, usize>,
    pub outcomes: BTreeMap<String, usize>,
    /// Of one history; see [`Simulation::digest`].
    pub digest: u64,
    pub(super) writes_before_calm: usize,
}

impl Tally {
    pub(super) fn of(simulation: &Simulation) -> Self {
        let (calls, writes, faults) = simulation.totals();
        let seconds = simulation.now().duration_since(START).as_secs();
        let races = usize::from(simulation.raced());
        let mut tally = Self {
            histories: 1,
            seconds,
            calls,
            writes,
            faults,
            races,
            coverage: simulation.coverage(),
            digest: simulation.digest(),
            ..Self::default()
        };
        simulation.cluster.read(|cluster| {
            for status in cluster.retirements().map(|record| &record.status) {
                for kind in status.causes.iter().map(|cause| cause.kind) {
                    *tally.causes.entry(kind).or_default() += 1;
                }
                if let Some(outcome) = status.outcome {
                    *tally.outcomes.entry(outcome.to_string()).or_default() += 1;
                }
            }
        });
        tally
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.histories += other.histories;
        self.seconds += other.seconds;
        self.calls += other.calls;
        self.writes += other.writes;
        self.faults += other.faults;
        self.races += other.races;
        self.coverage += other.coverage;
        add_counts(&mut self.causes, other.causes);
        add_counts(&mut self.outcomes, other.outcomes);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { histories, calls, writes, faults, races, causes, outcomes, .. } = self;
        writeln!(f, "{histories} histories passed, {} simulated hours", self.seconds / 3_600)?;
        writeln!(f, "  {calls} calls, {writes} writes, {faults} faults, {races} capacity races")?;
        write!(f, "  causes {causes:?}\n  outcomes {outcomes:?}\n{}", self.coverage)
    }
}

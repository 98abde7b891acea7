//! The blockers for what holds a voluntary retirement from outside: Pauses and gates.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Blocker, Reason, Step};
use crate::{
    CauseKind,
    policy::{
        Rules,
        pause::Pause,
        signal::{GateState, Signal},
    },
    text::{clip, printable},
};

impl Blocker {
    /// Returns a blocker that names the Pause that holds this cause longest.
    pub(crate) fn by_pauses(
        pauses: &[Pause],
        cause: CauseKind,
        names: &[&str],
        now: Timestamp,
    ) -> Option<Self> {
        let holding = pauses.iter().filter(|pause| pause.holds(cause, names, now));
        let longest = holding.max_by_key(|pause| (pause.spec.until.is_none(), pause.spec.until))?;
        let blocker = Self::new(Reason::HeldByPause).about(printable(&clip(&longest.to_string(), 500)));
        Some(blocker.then_if(Step::Start, longest.spec.until))
    }
}

impl Rules {
    /// Returns a blocker for each gate that is closed to this cause. `None` if a gate has not been read. A gate that
    /// halts rolls does not hold one that `goes_back`, since only that may open it.
    pub(crate) fn closed_gates(
        &self,
        cause: CauseKind,
        goes_back: bool,
        states: &BTreeMap<Signal, GateState>,
    ) -> Option<Vec<Blocker>> {
        let mut closed = Vec::new();
        for gate in self.gates_for(cause).filter(|gate| !(goes_back && gate.halts_rolls)) {
            let why = match states.get(&gate.signal()?)? {
                GateState::Open => continue,
                GateState::Closed(why) => why.clone(),
                GateState::Unreadable(why) => format!("it cannot be read: {why}"),
            };
            closed.push(Blocker::new(Reason::GateClosed).about(format!("{} is closed: {why}", gate.name)));
        }
        Some(closed)
    }
}

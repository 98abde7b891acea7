//! What holds voluntary retirements from outside: zonal shifts, Pauses and gates.

use super::{Fleet, Machine, admission::Decision};
use crate::{
    CauseKind,
    pool::Pool,
    record::{
        Cause,
        blocker::{Blocker, Reason},
    },
    roll::{self, Roll},
    text::printable,
};

impl Fleet<'_> {
    /// Returns the decision of a zonal shift, Pause or gate that holds this cause. None holds urgent maintenance.
    pub(super) fn by_outside_switches(
        &self,
        machine: &Machine<'_>,
        cause: &Cause,
        rolls: &[Roll],
    ) -> Option<Decision> {
        if cause.is_urgent(self.now) {
            return None;
        }
        let by_shift = self.by_zonal_shift(machine);
        // Taking back an unused replacement is undoing, which only the loss of a zone holds up.
        if cause.kind == CauseKind::Surplus {
            return by_shift;
        }
        by_shift.or_else(|| self.by_pauses(machine, cause)).or_else(|| self.by_gates(machine, cause, rolls))
    }

    /// Holds the machine during a zonal shift. The impaired zone's pods must stay, and other zones need every node.
    fn by_zonal_shift(&self, machine: &Machine<'_>) -> Option<Decision> {
        let why = match &self.readings.zonal_shifts {
            None => return Some(Decision::Unknown),
            Some(Err(why)) => format!("Offramp cannot tell whether one is active: {why}"),
            Some(Ok(shifts)) => {
                let applies =
                    |group: &Option<String>| group.is_none() || group.as_deref() == machine.instance.group();
                format!("away from {}", shifts.iter().find(|shift| applies(&shift.group))?.away_from)
            }
        };
        Some(Blocker::new(Reason::ZonalShift).about(printable(&why)).into())
    }

    fn by_pauses(&self, machine: &Machine<'_>, cause: &Cause) -> Option<Decision> {
        let pauses = match &self.readings.pauses {
            None => return Some(Decision::Unknown),
            Some(Err(why)) => return Some(Blocker::new(Reason::ClusterUnreadable).about(why).into()),
            Some(Ok(pauses)) => pauses,
        };
        Blocker::by_pauses(
            pauses,
            cause.kind,
            &Pool::names_of(Some(machine.instance), machine.group),
            self.now,
        )
        .map(Into::into)
    }

    fn by_gates(&self, machine: &Machine<'_>, cause: &Cause, rolls: &[Roll]) -> Option<Decision> {
        match machine.rules.closed_gates(cause.kind, roll::goes_back(cause, rolls), &self.readings.gates) {
            Some(closed) => (!closed.is_empty()).then_some(Decision::Wait(closed)),
            None => Some(Decision::Unknown),
        }
    }
}

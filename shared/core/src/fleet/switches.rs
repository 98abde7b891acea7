//! What holds voluntary retirements from outside: zonal shifts, Pauses and gates.

use super::{
    Fleet, Machine,
    admission::Decision,
    summary::{FleetSummary, Switches},
};
use crate::{
    CauseKind,
    policy::pause::Pause,
    pool::Pool,
    record::{
        Cause,
        blocker::{Blocker, Reason},
    },
    roll::{self, Roll},
    text::{clip, moment, printable, some_of},
};

/// The most Pauses that the summary lists, since its Lease has limited room.
const PAUSES_NAMED: usize = 50;

fn describe(pause: &Pause) -> String {
    let spec = &pause.spec;
    let groups = if spec.groups.is_empty() { "every group".to_owned() } else { some_of(&spec.groups) };
    let causes =
        if spec.causes.is_empty() { String::new() } else { format!(" (only {})", some_of(&spec.causes)) };
    let end = spec.until.map_or_else(|| format!("`offramp resume {}`", pause.name), moment);
    clip(&format!("Pause {pause} holds new retirements in {groups}{causes} until {end}"), 600)
}

impl Fleet<'_> {
    /// Returns the switches that are on. Pauses that could not be read stay as the last sweep saw them.
    pub(super) fn switches(&self, last: Option<&FleetSummary>) -> Switches {
        let pauses = match &self.readings.pauses {
            Some(Ok(pauses)) => {
                let in_force = pauses.iter().filter(|pause| pause.is_in_force(self.now)).take(PAUSES_NAMED);
                in_force.map(|pause| (pause.name.clone(), describe(pause))).collect()
            }
            _ => last.map(|last| last.switches.pauses.clone()).unwrap_or_default(),
        };
        let teardown_until = self.policy.teardown_until.filter(|_| self.policy.in_teardown(self.now));
        let (policy, paused) = (self.policy, self.policy.is_paused(self.now));
        let until = policy
            .paused_until
            .filter(|_| !policy.paused)
            .map(|at| format!("It ends at {}", crate::text::moment(at)));
        let pause_note = Vec::from_iter(
            policy.pause_note.iter().map(|it| format!("Paused {it}")).chain(until).filter(|_| paused),
        )
        .join(". ");
        Switches { paused, pause_note, teardown: self.teardown, teardown_until, pauses }
    }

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

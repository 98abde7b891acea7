//! Waits that others ask for with `hold.offramp/NAME`, and the end of all waits that a person or a rule can ask for.

use jiff::{SignedDuration, Timestamp};

use super::pods;
use crate::{
    kubernetes::annotations::{self, HeldStep},
    record::{
        EntryKind,
        blocker::{Blocker, Reason, Step},
    },
    retire::{
        cursor::Wait,
        planner::{Flow, Planner, REQUEUE_AFTER},
        terms::Terms,
    },
    seconds,
};

/// The time kept before a deadline to answer a hook or to terminate.
const DEADLINE_MARGIN: SignedDuration = seconds(15);

/// Is done once no hold delays this step. A hold on the drain that came too late still holds the termination.
pub(super) fn await_holds(planner: &mut Planner<'_>, step: HeldStep, terms: Terms) -> Flow {
    let (now, node) = (planner.now, planner.seen.node()?);
    let holds = node.into_iter().flat_map(annotations::holds).filter(|(_, held)| *held <= step);
    let mut blockers: Vec<_> = holds.map(|(key, _)| Blocker::new(Reason::Held).about(key)).collect();
    if blockers.is_empty() || (step == HeldStep::Drain && planner.status().is_drained()) {
        return Ok(());
    }
    let by_deadline = planner.deadline().map(|deadline| match step {
        HeldStep::Drain => deadline.halfway(),
        HeldStep::Terminate => deadline.at - DEADLINE_MARGIN,
    });
    let limit = by_deadline.into_iter().chain(pods::waits_end_at(planner)).min();
    if limit.is_some_and(|at| now >= at) {
        for blocker in blockers {
            planner.note(
                EntryKind::Warning,
                format!("Offramp can wait no longer, although {}", blocker.problem()),
            );
        }
        return Ok(());
    }
    for blocker in &mut blockers {
        planner.note(EntryKind::Waiting, blocker.problem());
        *blocker = blocker.clone().then_if(Step::GoOn, limit);
    }
    planner.record.status.set_blockers(blockers, now);
    let requeue_after = if terms.is_interrupted { seconds(5) } else { REQUEUE_AFTER };
    Wait::Until(limit.into_iter().fold(now + requeue_after, Timestamp::min)).end()
}

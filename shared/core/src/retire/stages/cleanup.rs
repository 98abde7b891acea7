//! Undoes what a retirement has changed. Each undo is tried in every reconcile, whatever becomes of the others.

use super::{extra_replica, restore};
use crate::{
    error::ApiError,
    record::{
        EntryKind, FailingCall, Outcome,
        blocker::{Blocker, Step},
    },
    retire::{
        calls::Store,
        cursor::Wait,
        planner::{Flow, Planner, REQUEUE_AFTER, caught},
        terms::Terms,
    },
    seconds,
    text::some_of,
};

pub(super) fn undo(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    planner.seen.storage.clone()?;
    if planner.status().open_hooks().next().is_some() {
        // Whatever ended the retirement, a hook that still waits must be answered.
        planner.record.status.reopen();
        return Wait::Until(planner.now + seconds(1)).end();
    }
    // Stored first, so that a cause that has arrived meanwhile stops the undoing.
    planner.store(Store::Required)?;
    if !terms.changes_capacity && !planner.status().extra_replicas.is_empty() {
        // A worker may be adding one at this moment, and it would outlast the record.
        return Wait::Until(planner.now + seconds(15)).end();
    }
    let mut results = vec![(
        FailingCall::ScaleDownDeployment,
        caught(extra_replica::remove_extra_replicas(planner, &[], terms))?,
    )];
    if planner.status().outcome().is_some_and(Outcome::stays) {
        results.push((FailingCall::RestoreNode, caught(restore::restore_node(planner))?));
        let _ = caught(restore::put_pods_back(planner))?;
    }
    results.push((FailingCall::RestoreReplacementNode, caught(restore::restore_replacement_node(planner))?));
    planner.cursor.failing_undos =
        results.into_iter().filter_map(|(call, result)| keep_trying(planner, call, result)).collect();
    Ok(())
}

/// Returns the blocker of an undo that has failed, until its time is up.
fn keep_trying(
    planner: &mut Planner<'_>,
    call: FailingCall,
    result: Result<(), ApiError>,
) -> Option<Blocker> {
    let status = &mut planner.record.status;
    let Err(error) = result else {
        status.stop_failing(call);
        return None;
    };
    let limit = status.fail(call, planner.now);
    if planner.now < limit {
        return Some(Blocker::by_error(&error).then(Step::GoOn, limit));
    }
    let what = match call {
        FailingCall::ScaleDownDeployment => format!(
            "Deployment {} may keep an extra replica",
            some_of(std::mem::take(&mut status.extra_replicas))
        ),
        _ => {
            "a node keeps Offramp's cordon, taints or annotation for now, and Offramp tries again each minute"
                .to_owned()
        }
    };
    planner.note(EntryKind::Warning, format!("{what}: {error}. Fix: run `offramp doctor --cluster NAME`"));
    None
}

/// Finishes the retirement once all is undone, or has been tried for long enough.
pub(super) fn finish(planner: &mut Planner<'_>) -> Flow {
    let (status, now) = (&mut planner.record.status, planner.now);
    let blockers = std::mem::take(&mut planner.cursor.failing_undos);
    if blockers.is_empty() {
        status.finish(now);
        return Ok(());
    }
    status.set_blockers(blockers, now);
    let lasted = status.failing.iter().map(|failing| now.duration_since(failing.since)).min();
    Wait::Until(now + lasted.unwrap_or_default().clamp(seconds(2), REQUEUE_AFTER)).end()
}

/// Shows the failing undos beside whatever the surge waits for.
pub(in crate::retire) fn with_failing_undos(planner: &mut Planner<'_>, wait: Wait) -> Wait {
    let mut blockers = std::mem::take(&mut planner.cursor.failing_undos);
    if !blockers.is_empty() {
        blockers.extend(planner.status().blockers.iter().filter(|_| wait != Wait::Again).cloned());
        planner.record.status.set_blockers(blockers, planner.now);
    }
    wait
}

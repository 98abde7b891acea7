//! Keeps a drained node through a Roll's soak. Sweeps judge the soak, and end the retirement if it fails.

use crate::{
    record::blocker::{Blocker, Reason},
    retire::{
        planner::{Flow, Planner},
        requests::ListRolls,
        terms::Terms,
    },
};

/// Ends the reconcile of a node that is still kept, since the stages before [`keep`] have nothing to do meanwhile.
pub(super) fn stay_kept(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    if planner.status().recovery.kept { keep(planner, terms) } else { Ok(()) }
}

/// Is done unless the node's Roll wants it kept. That takes a replacement, and a node that the pods can go back to.
pub(super) fn keep(planner: &mut Planner<'_>, terms: Terms) -> Flow {
    let (status, now) = (planner.status(), planner.now);
    let can_stay = terms.may_back_out && status.has_usable_surge() && status.is_drained();
    if let Some(cause) = status.admitting_roll().filter(|_| can_stay)
        && let Some(roll) = planner.ask(ListRolls)?.iter().find(|roll| roll.name == cause.key)
    {
        if let Some(unreadable) = roll.pause().filter(|_| roll.unreadable.is_some()) {
            return planner.wait_for(unreadable);
        }
        if roll.keeps(planner.id()) {
            planner.record.status.recovery.kept = true;
            return planner.wait_for(Blocker::new(Reason::KeptForSoak).about(&roll.name));
        }
    }
    let status = &mut planner.record.status;
    if std::mem::take(&mut status.recovery.kept) {
        // The soak is no time without progress.
        status.drain.iter_mut().for_each(|drain| drain.advance(now));
        status.recovery.settled_at = Some(now);
    }
    Ok(())
}

//! Ends a drained instance, in the way that suits its owner.

use crate::{
    account::{Lifecycle, Members},
    blocker::{Blocker, Reason},
    error::ApiError,
    pool::Departure,
    record::{CauseKind, Outcome, Surge, Termination},
    retire::{Call, Flow, Halt, Planner, REQUEUE_AFTER, Sent, Store, Wait, route::Route},
    seconds,
};

impl Planner<'_> {
    /// `None`: the instance is in no group, and is left running.
    pub(in crate::retire) fn departure(&self, has_surge: bool) -> Result<Option<Departure>, ApiError> {
        let (seen, is_empty) = (self.seen, self.status().admitted_for() == Some(CauseKind::Empty));
        Ok(match seen.account().member.as_ref().map_err(Clone::clone)? {
            Some(_) => Some(Departure::Member { decrement: has_surge || is_empty }),
            None if seen.leaves_by_node_deletion() && seen.node()?.is_some() => Some(Departure::DeleteNode),
            None if seen.instance().is_some_and(|it| it.group().is_none())
                && seen.rules()?.replace.terminate_ungrouped =>
            {
                Some(Departure::Instance)
            }
            None => None,
        })
    }

    pub(in crate::retire) fn terminate(&mut self, route: Route) -> Flow {
        if let Some((_, sent)) = self.writes().rfind(|(call, _)| matches!(call, Call::Terminate(_))) {
            return self.after_termination(sent);
        }
        let (seen, status) = (self.seen, self.status());
        let has_surge = status.has_usable_surge();
        // Left to be reclaimed, an instance that has a replacement would get a second one.
        let can_be_named =
            seen.lifecycle().is_some_and(Lifecycle::in_service) && !status.has(CauseKind::TerminateHook);
        if route.is_involuntary()
            && !(has_surge && can_be_named && status.termination.is_none() && seen.storage.is_ok())
        {
            return Ok(());
        }
        if status.surge.as_ref().is_some_and(Surge::has_unknown_write) {
            return self.wait_for_unknown_write();
        }
        // A back-out is admitted whatever the node's agents ask, and that holds only for freeing its pods.
        let mut serving = seen.pods.iter().filter(|pod| pod.is_up());
        if let Some(blocker) = serving.find_map(|pod| Blocker::by_annotation(pod, self.now))
            && status.is_back_out()
            && route.is_voluntary()
        {
            return self.wait_for(blocker);
        }
        self.back_out_for_local_volumes()?;
        let member = seen.account().member.as_ref().map_err(Clone::clone)?;
        if self.status().admitted_for() == Some(CauseKind::Empty) {
            match member {
                Some(member) if !has_surge => self.claim_room_for_empty_node(&member.group)?,
                _ => self.back_out_if_occupied()?,
            }
        }
        if let Some(member) = member.as_ref().filter(|_| has_surge) {
            let lock = self.lock(&member.group)?;
            let Some(group) = self.read_group(&member.group, Members::With)? else {
                return Wait::Again.end();
            };
            if !group.has_in_service(self.id()) {
                return Wait::Until(self.now + seconds(2)).end();
            }
            if group.desired <= group.min {
                // Someone has taken the surge back, or raised the minimum to it.
                self.change_surge(Surge::release);
                return Wait::Again.end();
            }
            // A read that lags behind another's surge looks the same at first.
            if self.is_set_back(lock, group)
                && let Some(group) = self.read_current_group(lock, &member.group, Members::With)?
                && self.is_set_back(lock, group)
            {
                self.accept_set_back(group);
                return Wait::Again.end();
            }
        }
        match self.departure(has_surge)? {
            Some(departure) => self.send_termination(departure),
            None if seen.node()?.is_none() => {
                self.give_up("the instance has no node and is in no group, so it is left running")
            }
            None => self.conclude(
                Outcome::LeftCordoned,
                "the node is drained; its instance is in no group, so it is left running",
            ),
        }
    }

    pub(super) fn send_termination(&mut self, departure: Departure) -> Flow {
        let decrement = departure == Departure::Member { decrement: true };
        self.record.status.termination = Some(Termination { at: self.now, decrement, confirmed: false });
        Err(Halt::Act(Box::new(crate::retire::Action::WriteOnce(Box::new(Call::Terminate(departure))))))
    }

    fn after_termination(&mut self, sent: &Sent) -> Flow {
        sent.check()?;
        let sent_at = self.status().terminating_at.unwrap_or(self.now);
        self.record.status.set_blockers(vec![Blocker::new(Reason::InstanceLeaving)], self.now);
        // The lock is in hand, so `MaxSize` is lowered at once.
        let surge = self.status().surge.as_ref().filter(|_| self.holds_lock());
        if let Some(name) = &surge.map(|surge| surge.group.clone()) {
            let lock = self.lock(name)?;
            if let Some(group) = self.read_group(name, Members::With)? {
                self.await_resize(group)?;
            }
            self.store(Store::Required)?;
            match self.writes().next_back() {
                Some((Call::LowerMaxSize { group, .. }, sent)) => self.after_resize(group, sent)?,
                _ => self.lower_max_size(lock).map(drop)?,
            }
        }
        Wait::Until(sent_at + REQUEUE_AFTER).end()
    }
}

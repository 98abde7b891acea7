//! Ends a drained instance, by the way that suits its owner.

use offramp_core::{
    blocker::{Blocker, Reason},
    notice::Destination,
    record::{Capacity, Cause, CauseKind, EntryKind, Outcome, Phase, Raise, Termination},
    seconds,
};

use super::{Pass, Wait, capacity::SETTLES_WITHIN, turn::Turn};
use crate::{ApiErrorKind, Members, Result, lease::Held};

impl Pass<'_> {
    pub(super) async fn terminate(&mut self) -> Result<Wait> {
        let status = self.status();
        if status.capacity.as_ref().is_some_and(|capacity| capacity.is_in_doubt()) {
            return Ok(self.wait_for_lost_answer());
        }
        if let Some(wait) = self.back_out_for_local_volumes(&self.rules().unwrap_or_default()).await? {
            return Ok(wait);
        }
        let status = self.status();
        let has_raised = status.capacity.as_ref().is_some_and(Capacity::is_spendable);
        let is_empty = status.admitted_for == Some(CauseKind::Empty);
        match self.account.member.clone()? {
            Some(member) if is_empty && !has_raised => self.shrink_by_empty_node(&member.group).await,
            _ if is_empty && self.node_has_pods().await? => self.back_out_for_pod(),
            Some(member) if has_raised => {
                let turn = match self.take_turn(&member.group).await? {
                    Ok(turn) => turn,
                    Err(wait) => return Ok(wait),
                };
                let terminated = self.terminate_and_shrink(&turn, &member.group).await;
                self.end_turn(turn, terminated).await
            }

            Some(_) => self.send_termination(None).await,
            None if self.is_karpenters() && self.node()?.is_some() => self.send_termination(None).await,
            None if self.instance().is_some_and(|i| i.group().is_none())
                && self.rules()?.replace.terminate_ungrouped =>
            {
                self.send_termination(None).await
            }
            None if self.node()?.is_none() => {
                Ok(self.give_up("the instance has no node and is in no group, so it is left running"))
            }
            None => self.conclude(Outcome::LeftCordoned, Outcome::LEFT_UNGROUPED),
        }
    }

    async fn terminate_and_shrink(&mut self, turn: &Turn, name: &str) -> Result<Wait> {
        let Some(group) = self.read_group(name, Members::With).await? else { return Ok(Wait::Again) };
        if !group.members.iter().any(|member| member.id == *self.id() && member.lifecycle.in_service()) {
            return Ok(Wait::Until(self.now() + seconds(2)));
        }
        if group.desired <= group.min {
            // Someone has taken our raise back, or raised the minimum to it.
            self.change_capacity(|capacity| capacity.raise = Raise::Returned);
            return Ok(Wait::Again);
        }
        let wait = self.send_termination(Some(&turn.lease)).await?;
        if self.status().termination.is_some() {
            self.await_new_size(&group).await;
            self.commit().await?;
            self.lower_maximum(turn).await?;
        }
        Ok(wait)
    }

    /// With the Lease, the desired capacity goes down with the instance.
    pub(super) async fn send_termination(&mut self, lease: Option<&Held>) -> Result<Wait> {
        let (cloud, id) = (&self.engine.cloud, self.id().clone());
        self.status_mut().termination =
            Some(Termination { at: self.now(), decrement: lease.is_some(), confirmed: false });
        let stored = async {
            self.confirm().await?;
            let Some(lease) = lease else { return Ok(()) };
            if self.status().capacity.is_some() {
                lease.write_ahead(&self.record).await?;
            }
            lease.check()
        };
        if let Err(fault) = stored.await {
            self.status_mut().termination = None;
            return Err(fault);
        }
        let sent = match (self.lifecycle(), self.node()?) {
            (Some(_), _) => cloud.terminate_member(&id, lease.is_some()).await,
            (None, Some(node)) if self.is_karpenters() => self.engine.cluster.delete_node(node).await,
            (None, _) => cloud.terminate_instance(&id).await,
        };
        match sent {
            Ok(()) => {
                // Reads may lag from now on, however long the call took.
                let now = self.now();
                self.status_mut().termination.iter_mut().for_each(|call| call.at = now);
                self.confirm_termination();
                Ok(self.wait_for(Blocker::new(Reason::InstanceLeaving)))
            }
            Err(fault) if fault.kind == ApiErrorKind::Unknown => Err(fault),
            Err(fault) => {
                self.status_mut().termination = None;
                Err(fault)
            }
        }
    }

    fn confirm_termination(&mut self) {
        let Some(termination) = &mut self.status_mut().termination else { return };
        termination.confirmed = true;
        let shrunk = termination.decrement;
        if shrunk {
            self.change_capacity(|capacity| capacity.raise = Raise::Returned);
        }
        self.status_mut().phase = Phase::Terminating;
        let message = match (self.group(), shrunk) {
            (Some(group), true) => {
                format!("terminating the instance, and lowering group {} by one", group.name)
            }
            (Some(group), false) => format!("terminating the instance; group {} replaces it", group.name),
            (None, _) if self.is_karpenters() => {
                "deleted the Node; Karpenter terminates the instance".to_owned()
            }
            (None, _) => "terminating the instance".to_owned(),
        };
        self.note(EntryKind::Terminating, message);
    }

    /// If the instance is going, our call is taken to have landed: at worst the group keeps one instance too
    /// many, where the opposite mistake would shrink it twice.
    pub(super) fn resolve_termination(&mut self) {
        let Some(termination) =
            self.status().termination.as_ref().filter(|termination| !termination.confirmed)
        else {
            return;
        };
        if self.account.fault().is_some() {
            return;
        }
        // A new root volume and a return to the warm pool fire the terminate hook too.
        let is_on_the_way_out = |cause: &Cause| {
            cause.kind == CauseKind::TerminateHook
                && cause.hook.as_ref().is_some_and(|hook| hook.destination == Destination::Ec2)
        };
        let has_landed = match self.lifecycle() {
            Some(state) => state.is_terminating() || self.status().causes.iter().any(is_on_the_way_out),
            None if self.is_karpenters() => {
                self.node().is_ok_and(|node| node.is_none_or(|node| node.deleting))
            }
            None => {
                self.instance().is_none_or(|instance| !instance.state.is_up() || instance.group().is_some())
            }
        };
        if has_landed {
            self.confirm_termination();
        } else if self.now() >= termination.at + SETTLES_WITHIN {
            self.status_mut().termination = None;
        }
    }
}

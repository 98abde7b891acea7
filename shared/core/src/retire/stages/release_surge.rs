//! Releases a surge that no termination of ours has used, and lowers a raised `MaxSize`.
//!
//! A group shrinks only by a named instance, or while it wants more instances than it has. Simply lowering the
//! desired capacity would let Auto Scaling pick any node to terminate.

use jiff::SignedDuration;

use super::{
    assignments::ReplacementAssignments,
    capacity_lock::{CapacityLock, READ_LAG},
};
use crate::{
    InstanceId,
    account::{Group, Instance, Members, Resize},
    blocker::{Blocker, Reason, Step},
    error::ApiErrorKind,
    minutes,
    objects::Node,
    record::{
        Cause, CauseKind, EntryKind, FailingCall, MaxSizeRaise, Outcome, Record, Status, Surge, SurgeState,
    },
    retire::{Action, Call, Flow, Need, Planner, Sent, Wait, caught, route::Route},
    seconds,
};

/// How long to wait for a chance to scale down.
const PATIENCE: SignedDuration = minutes(30);
/// How long to wait for room to lower `MaxSize`, which an autoscaler may have taken.
const PATIENCE_FOR_MAX_SIZE: SignedDuration = minutes(10);
/// Lowering the desired capacity just as a launch lands would have the group scale in.
const LAUNCH_SHOWS_WITHIN: SignedDuration = seconds(30);

/// What is in the way, if anything is.
type Obstacle = Option<&'static str>;

impl Planner<'_> {
    /// Done once nothing is outstanding.
    pub(in crate::retire) fn release_surge(&mut self, route: Route) -> Flow {
        let status = self.status();
        let is_due = !route.is_involuntary()
            || (status.termination.is_some() && self.is_worker() && self.seen.storage.is_ok());
        let Some(surge) =
            status.surge.clone().filter(|surge| is_due && (surge.is_outstanding() || self.holds_lock()))
        else {
            return Ok(());
        };
        if !self.holds_lock() {
            if surge.has_unknown_write()
                || status.termination.as_ref().is_some_and(|termination| !termination.confirmed)
            {
                return self.wait_for_unknown_write();
            }
            if (surge.is_standing() && status.outcome().is_none()) || status.is_still_unused_replacement() {
                return Ok(());
            }
        }
        let lock = self.lock(&surge.group)?;
        let call = if surge.is_standing() { FailingCall::ScaleDownGroup } else { FailingCall::LowerMaxSize };
        match caught(self.release_under(lock, &surge))? {
            Err(error)
                if error.kind != ApiErrorKind::Refused
                    || self.now < self.record.status.fail(call, self.now) =>
            {
                return Err(error.into());
            }
            Err(error) => self.abandon_surge(&format!("the call was refused: {error}")),
            Ok(Some(obstacle)) => {
                let status = self.status();
                let ended_at = status.state.ending().and_then(|ending| ending.at).max(status.terminating_at);
                // Another retirement that has since used the room gives it back.
                let others =
                    lock.active().filter_map(Status::outstanding_surge).filter(|it| it.is_standing());
                let used_at = others.filter(|_| !surge.is_standing()).map(|it| it.changed_at).max();
                let limit = surge.changed_at.max(ended_at.max(used_at).unwrap_or_default())
                    + if surge.is_standing() { PATIENCE } else { PATIENCE_FOR_MAX_SIZE };
                if self.now < limit {
                    return self.wait_for(
                        Blocker::new(Reason::CapacityBusy).about(obstacle).then(Step::GoOn, limit),
                    );
                }
                self.abandon_surge(obstacle);
            }
            Ok(None) => {}
        }
        if self.status().outstanding_surge().is_some() { Wait::Again.end() } else { Ok(()) }
    }

    fn release_under(&mut self, lock: CapacityLock<'_>, surge: &Surge) -> Flow<Obstacle> {
        if let Some((Call::ScaleDown { group, .. } | Call::LowerMaxSize { group, .. }, sent)) =
            self.writes().next()
        {
            return self.after_resize(group, sent).map(|()| None);
        }
        let Some(group) =
            self.read_current_group(lock, &surge.group, Members::With)?.filter(|group| !group.is_torn_down())
        else {
            self.change_surge(Surge::close);
            return Ok(None);
        };
        match &surge.state {
            SurgeState::Transferring { to, .. } => self.transfer_surge(to, surge).map(|()| None),
            SurgeState::Launching | SurgeState::Ready(_) => self.scale_down(lock, group, surge),
            _ => self.lower_max_size(lock),
        }
    }

    pub(super) fn after_resize(&self, group: &Group, sent: &Sent) -> Flow {
        if *sent == Sent::Applied { self.await_resize(group) } else { sent.check() }
    }

    pub(super) fn abandon_surge(&mut self, why: &str) {
        let Some(surge) = &self.status().surge else { return };
        let what = match (surge.is_standing(), surge.max_size.state) {
            (true, MaxSizeRaise::None) => "desired capacity stays",
            (true, _) => "desired capacity and maximum stay",
            (false, _) => "maximum stays",
        };
        self.note(
            EntryKind::Warning,
            format!("group {}'s {what} one higher than before, because {why}", surge.group),
        );
        self.change_surge(Surge::close);
    }

    fn scale_down(&mut self, lock: CapacityLock<'_>, group: &Group, surge: &Surge) -> Flow<Obstacle> {
        let (status, now) = (self.status(), self.now);
        let has_left = status.outcome().is_some_and(Outcome::left);
        let counted: Vec<_> = group.counted_members().collect();
        let without_others = lock.desired_without_surges(group);
        // A scale-in that took the old instance and brought the group back to its size has undone the surge.
        let was_scaled_in = has_left
            && status.cause == Some(CauseKind::TerminateHook)
            && lock.shows_taken_back(status, group, 0);
        if group.desired <= group.min || was_scaled_in {
            self.change_surge(Surge::release);
            return Ok(None);
        }
        let own = surge.replacement().map(|replacement| &replacement.instance);
        let bad_node = own.filter(|id| self.has_unsettled_pods() && group.has_in_service(id));
        // A node on which pods have failed goes even so, and none like it is launched in its place.
        let may_stay = own.is_some() && !has_left && status.recovery.failure.is_none();
        if may_stay && self.is_set_back(lock, group) {
            self.accept_set_back(group);
            return Ok(None);
        }
        if has_left && counted.iter().any(|member| member.id == *self.id()) {
            return if self.is_down() {
                self.shrink(group, Some(self.id().clone()))
            } else {
                Ok(Some("the group still counts the instance"))
            };
        }
        // If the old instance has left, its pods have moved to the replacement.
        let assignments = ReplacementAssignments::beside(surge, own.filter(|_| has_left), lock.others);
        let mut new: Vec<_> =
            self.new_members(group, surge, true)?.iter().map(|(id, node)| (id, node.is_some())).collect();
        new.retain(|(id, _)| !assignments.is_assigned(id));
        let is_still_larger = surge.desired_without_surges.is_some_and(|before| without_others > before);
        let youngest;
        if new.is_empty() && is_still_larger && group.desired as usize <= counted.len() {
            youngest = self.youngest_unassigned(lock, group, &assignments)?;
            new.extend(youngest.as_ref().map(|(id, has_node)| (id, *has_node)));
        }
        let has_candidates = !new.is_empty();
        let awaits_successor = |id: &InstanceId| {
            lock.others.iter().any(|other| other.instance == *id && other.status.awaits_replacement())
        };
        if new.iter().any(|(id, _)| awaits_successor(id))
            && !new.iter().any(|(id, _)| assignments.is_free(id))
        {
            // The launch that has yet to come is for that one.
            return Ok(Some("the new instance is being replaced in its turn"));
        }
        new.retain(|(id, _)| assignments.is_free(id));
        // No other retirement is served by a node on which pods fail.
        let is_busy =
            |id: &InstanceId| lock.others.iter().any(|it| it.instance == *id && it.status.is_active());
        if let Some(id) = bad_node.filter(|id| new.iter().any(|(new, _)| new == id) && !is_busy(id)) {
            self.begin_transfer(id);
            return Ok(None);
        }
        // Only we can use an instance that is older than the others' surges, so it goes first.
        let could_serve_another = |id: &InstanceId| {
            lock.active()
                .filter_map(|other| other.surge.as_ref())
                .any(|other| other.is_standing() && !other.earlier_members.contains(id))
        };
        new.sort_by_key(|(id, has_node)| (could_serve_another(id), *has_node, own != Some(*id)));
        let is_shared = lock.active().any(|other| other.outstanding_surge().is_some());
        let has_own_spare = is_shared && new.first().is_some_and(|(id, _)| !could_serve_another(id));
        if group.desired as usize > counted.len() && !has_own_spare {
            return if now < surge.changed_at + LAUNCH_SHOWS_WITHIN {
                Ok(Some("its launch may be under way"))
            } else {
                self.shrink(group, None)
            };
        }
        if !has_left && status.admitted_for() == Some(CauseKind::Surplus) {
            self.abandon_surge("the surplus replacement could not be retired");
            return Ok(None);
        }
        match new.first() {
            // It may stay after all, or be replaced in its turn.
            None if has_candidates => return Ok(Some("the new instance is on its own way out")),
            // Whoever removed the new instance has shrunk the group by it.
            None => self.change_surge(Surge::release),
            Some((id, _))
                if could_serve_another(id)
                    && new.len() <= lock.active().filter(|other| other.awaits_replacement()).count() =>
            {
                return Ok(Some("another retirement may need the new instance"));
            }
            Some((id, _)) if *id == self.id() => self.become_unused_replacement(),
            Some((id, false)) if *self.read(Need::HasUnprovenNode((*id).clone()))? => {
                return Ok(Some("the new instance may be a node that has no spec.providerID"));
            }
            Some((id, false)) => return self.shrink(group, Some((*id).clone())),
            Some((id, true)) if is_busy(id) => return Ok(Some("the new instance is still joining")),
            Some((id, true)) => self.begin_transfer(id),
        }
        Ok(None)
    }

    fn begin_transfer(&mut self, to: &InstanceId) {
        self.change_surge(|surge| {
            surge.state =
                SurgeState::Transferring { to: to.clone(), replacement: surge.replacement().cloned() };
        });
    }

    /// The node stays, and what was moved from it has failed or has yet to settle.
    fn has_unsettled_pods(&self) -> bool {
        let (status, recovery) = (self.status(), &self.status().recovery);
        status.outcome().is_some_and(Outcome::stays)
            && (recovery.failure.is_some()
                || (!recovery.workloads.is_empty() && recovery.settled_at.is_none()))
    }

    /// Someone else has brought the group back to its size before the surge, or below. An unused replacement's record
    /// is younger than its surge, and cannot tell.
    pub(super) fn is_set_back(&self, lock: CapacityLock<'_>, group: &Group) -> bool {
        self.status().admitted_for().is_some_and(|kind| kind != CauseKind::Surplus)
            && lock.shows_taken_back(self.status(), group, lock.surges_undone(group))
    }

    pub(super) fn accept_set_back(&mut self, Group { name, desired, .. }: &Group) {
        let message =
            format!("someone else has lowered group {name} to {desired}, so Offramp does not lower it too");
        self.note(EntryKind::Warning, message);
        self.change_surge(Surge::release);
    }

    /// Lowers the desired capacity by one: with an instance that has no pods to lose, or with none at all.
    fn shrink(&mut self, group: &Group, by: Option<InstanceId>) -> Flow<Obstacle> {
        let (now, size) = (self.now, Resize { desired: Some(group.desired - 1), max: None });
        let call = Call::ScaleDown { group: group.clone(), size, by: by.clone() };
        let intend = |surge: &mut Surge| {
            surge.state = SurgeState::Releasing { by, replacement: surge.replacement().cloned() };
            surge.desired_before = group.desired;
        };
        self.write_once(call, |status| status.change_surge(now, intend)).map(|_| None)
    }

    pub(super) fn lower_max_size(&mut self, lock: CapacityLock<'_>) -> Flow<Obstacle> {
        let Some(surge) =
            self.status().surge.as_ref().filter(|surge| surge.max_size.state == MaxSizeRaise::Raised)
        else {
            return Ok(None);
        };
        let now = self.now;
        let Some(group) = self
            .read_current_group(lock, &surge.group, Members::Without)?
            .filter(|group| group.max > surge.max_size.original)
        else {
            if now < surge.changed_at + READ_LAG {
                return Ok(Some("the raised maximum does not show yet"));
            }
            self.change_surge(|surge| surge.max_size.state = MaxSizeRaise::None);
            return Ok(None);
        };
        if group.desired >= group.max {
            return Ok(Some("the group now uses the room that was added"));
        }
        let call = Call::LowerMaxSize {
            group: group.clone(),
            size: Resize { desired: None, max: Some(group.max - 1) },
        };
        let intend = |surge: &mut Surge| {
            (surge.max_size.state, surge.max_size.before) = (MaxSizeRaise::Lowering, group.max)
        };
        self.write_once(call, |status| status.change_surge(now, intend)).map(|_| None)
    }

    /// A replacement that has joined may have pods by now, so it gets a retirement of its own, and the surge.
    fn transfer_surge(&mut self, to: &InstanceId, surge: &Surge) -> Flow {
        let prefix = if self.has_unsettled_pods() { Cause::BACK_OUT } else { "" };
        let (now, key) = (self.now, format!("{prefix}{}/{}", self.id(), surge.changed_at.as_millisecond()));
        let cause =
            Cause::new(CauseKind::Surplus, key, now).with_detail(&format!("launched for {}", self.id()));
        let mut record = self
            .read::<Option<Record>>(Need::RecordOf(to.clone()))?
            .clone()
            .unwrap_or_else(|| Record::blank(to.clone()));
        let status = &mut record.status;
        if !status.causes.iter().any(|known| known.is_same(&cause))
            && status.closed(cause.kind, &cause.key).is_none()
        {
            if status.is_active() || status.outstanding_surge().is_some() {
                self.change_surge(Surge::stand_again);
                return Ok(());
            }
            status.add_cause(cause, now);
            (status.group, status.surge) =
                (Some(surge.group.clone()), Some(Surge { state: SurgeState::Launching, ..surge.clone() }));
            status.summarise(now);
        }
        // Also when an earlier try has stored the record, since the Lease has to know of it before this one lets go.
        self.act(Action::StoreOther(Box::new(record)))?;
        self.change_surge(Surge::close);
        self.note(EntryKind::Undone, format!("the replacement {to} will be drained and terminated"));
        Ok(())
    }

    /// Another retirement has used our launch, and left over an instance that was there before our scale-up.
    /// Returns it, and whether it has a Node.
    fn youngest_unassigned(
        &self,
        lock: CapacityLock<'_>,
        group: &Group,
        assignments: &ReplacementAssignments<'_>,
    ) -> Flow<Option<(InstanceId, bool)>> {
        let attempts = lock.others.iter().chain([&self.record]).flat_map(|record| record.status.attempts());
        let first_surge = attempts
            .filter(|attempt| attempt.admitted_for.is_some())
            .filter_map(|attempt| attempt.started_at)
            .min();
        let unassigned = group.counted_members().filter(|member| !assignments.is_assigned(&member.id));
        let instances = self
            .read::<Vec<Instance>>(Need::Instances(unassigned.map(|member| member.id.clone()).collect()))?;
        // A record that was deleted and made again has a later start than its surge.
        let surges = || lock.others.iter().filter_map(|other| other.status.surge.as_ref());
        let came_after =
            |surge: &Surge, id| !surge.earlier_members.is_empty() && !surge.earlier_members.contains(id);
        let new = instances.iter().filter(|instance| {
            first_surge.is_some_and(|at| instance.launched_at + seconds(2) >= at)
                || surges().any(|surge| came_after(surge, &instance.id))
        });
        let Some(youngest) =
            new.max_by_key(|instance| (assignments.is_free(&instance.id), instance.launched_at))
        else {
            return Ok(None);
        };
        Ok(Some((
            youngest.id.clone(),
            self.read::<Option<Node>>(Need::NodeOf(Box::new(youngest.clone())))?.is_some(),
        )))
    }

    /// The surge then outlives this attempt, and the next one releases it by terminating this instance.
    fn become_unused_replacement(&mut self) {
        let cause = Cause::new(CauseKind::Surplus, self.now.as_millisecond().to_string(), self.now);
        self.record.status.add_cause(cause.with_detail("launched for another instance"), self.now);
        self.change_surge(|surge| surge.set_replacement(None));
    }
}

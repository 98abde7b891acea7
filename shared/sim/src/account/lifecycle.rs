//! A member's way into and out of its group, through the lifecycle hooks.

use offramp_core::{
    InstanceId, SignedDuration,
    aws::{HookResult, InstanceState, Lifecycle, Member, Transition, notice::Destination},
};
use offramp_engine::{HookCall, HookState};

use super::{AccountState, Action, AwsError, Ending, Hook, Machine, Membership, ScalingGroup, Stage};
use crate::{Actor, Effect};

impl Machine {
    pub fn stage(&self) -> Option<Stage> {
        self.membership.as_ref().map(|membership| membership.stage)
    }

    pub fn actions(&self) -> &[Action] {
        self.membership.as_ref().map_or(&[], |membership| &membership.actions)
    }

    pub fn member(&self) -> Option<Member> {
        self.membership.as_ref().map(|membership| Member {
            id: self.instance.id.clone(),
            group: membership.group.clone(),
            lifecycle: Lifecycle(membership.stage.word().into()),
            protected_from_scale_in: membership.protected,
            instance_type: "m7i.large".into(),
            zone: self.instance.zone.clone(),
            launch: membership.launch.clone(),
        })
    }
}

impl AccountState {
    pub fn membership(&mut self, id: &InstanceId) -> Option<&mut Membership> {
        self.machines.get_mut(id)?.membership.as_mut()
    }

    pub fn group_of(&self, id: &InstanceId) -> Option<&ScalingGroup> {
        self.groups.get(&self.machines.get(id)?.membership.as_ref()?.group)
    }

    pub fn set_stage(&mut self, id: &InstanceId, stage: Stage) {
        if let Some(membership) = self.membership(id) {
            membership.stage = stage;
        }
    }

    /// Returns every lifecycle action that waits.
    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.machines.values().flat_map(Machine::actions)
    }

    /// Returns the waiting action that a call names.
    pub fn action(&self, call: &HookCall) -> Option<&Action> {
        let own = self.machines.get(&call.instance).map_or(&[][..], Machine::actions);
        own.iter().chain(self.actions()).find(|action| action.is_named_by(call))
    }

    /// Takes a member out of service: for termination, for the warm pool, or to return with a new root volume. The
    /// desired capacity stays.
    pub fn send_away(&mut self, id: &InstanceId, to: Destination, why: &str) {
        let Some(group) = self.group_of(id).map(|group| group.group.clone()) else { return };
        self.cut_actions_short(id);
        self.set_stage(id, Stage::Leaving(to));
        for arn in &group.target_groups {
            self.deregister(arn, id);
        }
        let verb = match to {
            Destination::Ec2 => "Terminating EC2 instance",
            Destination::WarmPool => "Moving EC2 instance to warm pool",
            Destination::Group => "Replacing the root volume of EC2 instance",
        };
        self.record_activity(&group.name, format!("{verb}: {id}"), None);
        self.note(Actor::AutoScaling, id, format_args!("takes the instance out of service: {why}"));
    }

    /// Terminates a member, as `TerminateInstanceInAutoScalingGroup` does. AWS does not say what a repeat does, so this
    /// assumes the worst and decrements again.
    pub fn terminate_member(&mut self, id: &InstanceId, decrement: bool) -> Result<(), AwsError> {
        let unknown = || {
            AwsError::validation(format!(
                "Instance Id not found - No managed instance found for instance ID: {id}"
            ))
        };
        let membership =
            self.machines.get(id).and_then(|machine| machine.membership.as_ref()).ok_or_else(unknown)?;
        let stage = membership.stage;
        let group = &mut self.groups.get_mut(&membership.group).ok_or_else(unknown)?.group;
        if stage.word().starts_with("Warmed") {
            return Err(AwsError::validation(format!("The instance {id} is in a warm pool")));
        }
        if decrement && group.desired <= group.min {
            return Err(AwsError::validation(format!(
                "Currently, desiredSize equals minSize ({}). Terminating instance without replacement will \
                 violate group's min size constraint.",
                group.min
            )));
        }
        group.desired -= u32::from(decrement);
        if stage == Stage::Retained || !stage.word().starts_with("Terminating") {
            let why =
                if decrement { "terminated by request, with a decrement" } else { "terminated by request" };
            self.send_away(id, Destination::Ec2, why);
            self.journal.tag(|| Effect::TerminationAccepted);
        }
        Ok(())
    }

    /// What AWS checks of a batch with a decrement, before it terminates any.
    pub fn validate_terminations(&self, group: &str, ids: &[InstanceId]) -> Result<(), AwsError> {
        let is_member = |id| {
            let membership = self.machines.get(id).and_then(|machine| machine.membership.as_ref());
            membership.is_some_and(|it| it.group == group && !it.stage.word().starts_with("Warmed"))
        };
        let room = self.groups.get(group).map_or(0, |it| it.group.desired.saturating_sub(it.group.min));
        if !(1..=100).contains(&ids.len()) || !ids.iter().all(is_member) {
            Err(AwsError::validation(format!("The instances are not 1 to 100 members of {group}")))
        } else if ids.len() > room as usize {
            Err(AwsError::validation("Terminating them will violate the group's min size constraint."))
        } else {
            Ok(())
        }
    }

    /// Makes a member wait in a hook under a given token, as the event in hand says it does. Nothing is emitted.
    pub fn hold(
        &mut self,
        id: &InstanceId,
        hook: Hook,
        token: Option<String>,
        to: Destination,
    ) -> Option<Action> {
        let token = token.unwrap_or_else(|| self.next_uuid());
        let started_at = self.now();
        let membership = self.membership(id)?;
        membership.stage = match hook.transition {
            Transition::Launch => Stage::LaunchWait,
            Transition::Terminate => Stage::LeaveWait(to),
        };
        let (instance, group) = (id.clone(), membership.group.clone());
        let action =
            Action { instance, group, hook, token, destination: to, started_at, heartbeats: Vec::new() };
        membership.actions.push(action.clone());
        self.note(Actor::AutoScaling, id, format_args!("hook {} holds the instance", action.hook.name));
        Some(action)
    }

    pub fn heartbeat(&mut self, call: &HookCall) -> HookState {
        let now = self.now();
        let Some(id) = self.action(call).map(|action| action.instance.clone()) else {
            return HookState::Over;
        };
        let actions = self.membership(&id).into_iter().flat_map(|membership| &mut membership.actions);
        actions.filter(|action| action.is_named_by(call)).for_each(|action| action.heartbeats.push(now));
        HookState::Waiting
    }

    pub fn complete(&mut self, call: &HookCall, result: HookResult) -> HookState {
        let Some(action) = self.action(call).cloned() else { return HookState::Over };
        self.end_action(action, Ending::Answered(result, self.now()));
        HookState::Waiting
    }

    fn end_action(&mut self, action: Action, ending: Ending) {
        let (id, transition, to) = (action.instance.clone(), action.hook.transition, action.destination);
        let (result, how) = match ending {
            Ending::Answered(result, _) => (result, "is answered with"),
            _ => (action.hook.default_result, "times out, with"),
        };
        let word = if result == HookResult::Continue { "CONTINUE" } else { "ABANDON" };
        self.note(Actor::AutoScaling, &id, format_args!("hook {} {how} {word}", action.hook.name));
        if matches!(ending, Ending::Answered(..)) {
            self.journal.tag(|| Effect::HookAnswered);
        }
        if let Some(membership) = self.membership(&id) {
            membership.actions.retain(|other| *other != action);
        }
        self.ended_actions.push((action, ending));
        if result == HookResult::Continue {
            return;
        }
        self.cut_actions_short(&id);
        if transition == Transition::Launch {
            self.send_away(&id, Destination::Ec2, "its launch was abandoned");
        } else if to == Destination::Ec2 && self.group_of(&id).is_some_and(|g| g.group.retains_on_abandon) {
            self.set_stage(&id, Stage::Retained);
            self.note(Actor::AutoScaling, &id, "retains the instance");
        }
    }

    fn cut_actions_short(&mut self, id: &InstanceId) {
        let ending = Ending::CutShort(self.now());
        let actions = self.membership(id).map(|membership| std::mem::take(&mut membership.actions));
        self.ended_actions.extend(actions.into_iter().flatten().map(|action| (action, ending)));
    }

    fn fire_hooks(&mut self, id: &InstanceId, transition: Transition, to: Destination) {
        let hooks = self.group_of(id).map(|group| group.hooks.clone()).unwrap_or_default();
        let from_warm_pool =
            self.membership(id).is_some_and(|member| std::mem::take(&mut member.from_warm_pool));
        for hook in hooks.into_iter().filter(|hook| hook.transition == transition) {
            if let Some(action) = self.hold(id, hook, None, to) {
                self.emit_action(&action, from_warm_pool);
            }
        }
    }

    fn due_ending(&self, action: &Action) -> Option<Ending> {
        let after = |wait: SignedDuration| self.timer.reached(action.started_at + wait);
        if action.hook.answered_after.is_some_and(after) {
            return Some(Ending::Answered(HookResult::Continue, self.now()));
        }
        self.timer.reached(action.expires_at()).then(|| Ending::TimedOut(self.now()))
    }

    /// Whether the member is ready for its next lifecycle state.
    fn may_move(&self, machine: &Machine) -> bool {
        let (id, state) = (&machine.instance.id, machine.instance.state);
        match machine.stage() {
            Some(Stage::Pending) => state == InstanceState::Running,
            Some(Stage::LaunchWait | Stage::LeaveWait(_)) => machine.actions().is_empty(),
            Some(Stage::Leaving(_)) => self.group_of(id).is_none_or(|group| {
                let holds =
                    |arn| self.target_groups.get(arn).is_some_and(|targets| targets.state(id).is_some());
                !group.group.target_groups.iter().any(holds)
            }),
            Some(Stage::Proceeding(Destination::WarmPool)) => state != InstanceState::Stopping,
            Some(Stage::Proceeding(Destination::Group)) => true,
            Some(Stage::Proceeding(Destination::Ec2) | Stage::Retained | Stage::Warmed | Stage::Standby) => {
                state == InstanceState::Terminated
            }
            Some(Stage::InService) | None => false,
        }
    }

    fn move_on(&mut self, id: &InstanceId) {
        match self.machines.get(id).and_then(Machine::stage) {
            Some(Stage::Pending) => {
                self.set_stage(id, Stage::LaunchWait);
                self.fire_hooks(id, Transition::Launch, Destination::Group);
            }
            Some(Stage::LaunchWait) => {
                self.set_stage(id, Stage::InService);
                self.register_with_group(id);
                self.note(Actor::AutoScaling, id, "the instance is in service");
            }
            Some(Stage::Leaving(to)) => {
                self.set_stage(id, Stage::LeaveWait(to));
                self.fire_hooks(id, Transition::Terminate, to);
            }
            Some(Stage::LeaveWait(to)) => {
                self.set_stage(id, Stage::Proceeding(to));
                // An instance that is down already needs none of these.
                let _ = match to {
                    Destination::Ec2 => self.terminate_instance(id),
                    Destination::WarmPool => self.stop_instance(id),
                    Destination::Group => self.reboot(id),
                };
            }
            Some(Stage::Proceeding(Destination::WarmPool)) => self.set_stage(id, Stage::Warmed),
            Some(Stage::Proceeding(Destination::Group)) => self.set_stage(id, Stage::Pending),
            _ => drop(self.machines.entry(id.clone()).and_modify(|machine| machine.membership = None)),
        }
    }

    pub(super) fn step_members(&mut self) -> bool {
        let due =
            self.actions().find_map(|action| self.due_ending(action).map(|ending| (action.clone(), ending)));
        if let Some((action, ending)) = due {
            self.end_action(action, ending);
            return true;
        }
        let moving = self.select(|machine| self.may_move(machine));
        moving.iter().for_each(|id| self.move_on(id));
        !moving.is_empty()
    }
}

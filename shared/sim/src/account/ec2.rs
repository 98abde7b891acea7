//! Instances, and what EC2 does to them.

use offramp_core::{
    InstanceId, Labels, SignedDuration, Timestamp,
    aws::{Instance, InstanceState, InstanceStatus, ScheduledEvent},
    minutes, seconds,
};

use super::{AccountState, AwsError, Membership, REGION};
use crate::Actor;

/// An instance, and what only the simulation knows of it.
#[derive(Debug, Clone)]
pub struct Machine {
    pub instance: Instance,
    pub membership: Option<Membership>,
    /// Its kubelet joins the cluster once it has booted.
    pub joins: bool,
    /// Its operating system is up.
    pub booted: bool,
    /// How often it has started or rebooted.
    pub boots: u32,
    pub scheduled: Vec<ScheduledEvent>,
    pub impaired_since: Option<Timestamp>,
    /// Those of `InstanceStatus::REPORTED_CHECKS` that it fails.
    pub reported_checks: Vec<&'static str>,
    /// When EC2 takes it away, and the state that it then enters.
    pub reclaim: Option<(Timestamp, InstanceState)>,
    /// When its state last changed, or it rebooted.
    pub changed_at: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interruption {
    Spot,
    /// A persistent request: the instance stops, and can start again.
    SpotStop,
    CapacityReservation,
}

impl Machine {
    pub fn instance_status(&self) -> Option<InstanceStatus> {
        let troubled =
            !self.scheduled.is_empty() || self.impaired_since.is_some() || !self.reported_checks.is_empty();
        (troubled && self.instance.state == InstanceState::Running).then(|| InstanceStatus {
            id: self.instance.id.clone(),
            events: self.scheduled.clone(),
            impaired: self.impaired_since.is_some(),
            impaired_since: self.impaired_since,
            reported_checks: self.reported_checks.clone(),
        })
    }
}

impl AccountState {
    /// Returns the instances that `DescribeInstances` shows.
    pub fn listed(&self) -> impl Iterator<Item = &Machine> {
        self.machines.values().filter(|machine| self.is_listed(machine))
    }

    pub(super) fn is_listed(&self, machine: &Machine) -> bool {
        machine.instance.state != InstanceState::Terminated || self.now() < machine.changed_at + minutes(60)
    }

    pub fn unused_id(&mut self) -> InstanceId {
        loop {
            let id = InstanceId::numbered(self.next_serial());
            if !self.machines.contains_key(&id) {
                return id;
            }
        }
    }

    /// Adds an instance in no group that has run for a day.
    pub fn add_instance(&mut self, id: &InstanceId, zone: &str, tags: Labels) -> &mut Machine {
        let launched_at = self.now() - SignedDuration::from_hours(24);
        let host = self.machines.len() + 11;
        let instance = Instance {
            id: id.clone(),
            state: InstanceState::Running,
            launched_at,
            zone: zone.to_owned(),
            private_dns_name: Some(format!(
                "ip-10-0-{}-{}.{REGION}.compute.internal",
                host / 250,
                host % 250
            )),
            tags,
            image: Some(super::FIRST_IMAGE.into()),
            operated_by_aws: false,
            tags_in_metadata: false,
        };
        let machine = Machine {
            instance,
            membership: None,
            joins: true,
            booted: true,
            boots: 1,
            scheduled: Vec::new(),
            impaired_since: None,
            reported_checks: Vec::new(),
            reclaim: None,
            changed_at: launched_at,
        };
        self.machines.entry(id.clone()).insert_entry(machine).into_mut()
    }

    fn freed_address(&mut self) -> Option<String> {
        let long_ago = self.now() - seconds(30);
        let gone =
            |m: &&mut Machine| m.instance.state == InstanceState::Terminated && m.changed_at < long_ago;
        let donors = self.machines.values_mut().filter(|_| self.reuses_addresses);
        donors.filter(gone).find_map(|machine| machine.instance.private_dns_name.take())
    }

    /// Launches an instance, as `RunInstances` does.
    pub fn run_instance(&mut self, id: &InstanceId, zone: &str, tags: Labels) {
        let freed = self.freed_address();
        let machine = self.add_instance(id, zone, tags);
        machine.boots = 0;
        machine.instance.private_dns_name = freed.or(machine.instance.private_dns_name.take());
        self.set_state(id, InstanceState::Pending);
    }

    /// Moves an instance to a state at once. It goes on from there by itself.
    pub fn set_state(&mut self, id: &InstanceId, state: InstanceState) {
        let now = self.now();
        let Some(machine) = self.machines.get_mut(id).filter(|machine| machine.instance.state != state)
        else {
            return;
        };
        machine.instance.state = state;
        machine.changed_at = now;
        machine.booted = false;
        machine.reclaim.take_if(|_| !state.is_up());
        if state == InstanceState::Pending {
            machine.instance.launched_at = now;
        }
        if !state.is_up() {
            machine.impaired_since = None;
            self.emit_state_change(id, state);
        }
        let word = match state {
            InstanceState::Pending => "starting",
            InstanceState::Running => "running",
            InstanceState::Stopping => "stopping",
            InstanceState::Stopped => "stopped",
            InstanceState::ShuttingDown => "shutting down",
            InstanceState::Terminated => "terminated",
        };
        self.note(Actor::Ec2, id, format_args!("the instance is {word}"));
    }

    fn state_of(&self, id: &InstanceId) -> Result<InstanceState, AwsError> {
        let machine = self.machines.get(id).filter(|machine| self.is_listed(machine));
        machine.map(|machine| machine.instance.state).ok_or_else(|| AwsError {
            code: "InvalidInstanceID.NotFound",
            message: format!("The instance ID '{id}' does not exist"),
        })
    }

    fn require_state(&self, id: &InstanceId, state: InstanceState) -> Result<(), AwsError> {
        if self.state_of(id)? == state {
            return Ok(());
        }
        let message = format!("The instance '{id}' is not in a state that allows this");
        Err(AwsError { code: "IncorrectInstanceState", message })
    }

    pub fn terminate_instance(&mut self, id: &InstanceId) -> Result<(), AwsError> {
        match self.state_of(id)? {
            InstanceState::Stopped => self.set_state(id, InstanceState::Terminated),
            InstanceState::Terminated => {}
            _ => self.set_state(id, InstanceState::ShuttingDown),
        }
        Ok(())
    }

    pub fn stop_instance(&mut self, id: &InstanceId) -> Result<(), AwsError> {
        self.require_state(id, InstanceState::Running).map(|()| self.set_state(id, InstanceState::Stopping))
    }

    pub fn start_instance(&mut self, id: &InstanceId) -> Result<(), AwsError> {
        self.require_state(id, InstanceState::Stopped).map(|()| self.set_state(id, InstanceState::Pending))
    }

    pub fn reboot(&mut self, id: &InstanceId) -> Result<(), AwsError> {
        self.require_state(id, InstanceState::Running)?;
        let now = self.now();
        self.machines
            .entry(id.clone())
            .and_modify(|machine| (machine.booted, machine.changed_at) = (false, now));
        self.note(Actor::Ec2, id, "the instance reboots");
        Ok(())
    }

    /// Emits the warning, and takes the instance two minutes later.
    pub fn interrupt(&mut self, id: &InstanceId, how: Interruption) {
        let at = self.now() + seconds(120);
        let Some(machine) = self.machines.get_mut(id) else { return };
        if machine.instance.state.is_up() && machine.reclaim.is_none() {
            let stops = how == Interruption::SpotStop;
            machine.reclaim =
                Some((at, if stops { InstanceState::Stopping } else { InstanceState::ShuttingDown }));
            self.note(Actor::Ec2, id, "warns that it takes the instance in two minutes");
            self.emit_interruption(id, how, at);
        }
    }

    /// Emits the advice. A group with Capacity Rebalancing then replaces the instance.
    pub fn recommend_rebalance(&mut self, id: &InstanceId) {
        self.note(Actor::Ec2, id, "recommends a rebalance");
        self.emit_rebalance(id);
        if self.group_of(id).is_some_and(|group| group.group.capacity_rebalancing) {
            self.supersede(id);
        }
    }

    /// Schedules maintenance under one of EC2's codes, such as `instance-retirement` or `system-reboot`, and
    /// emits its Health event. When the time comes, the instance reboots or stops.
    pub fn schedule_event(
        &mut self,
        ids: &[InstanceId],
        code: &str,
        not_before: Timestamp,
    ) -> ScheduledEvent {
        let id = format!("instance-event-{:017x}", self.next_serial());
        let event = ScheduledEvent { id, code: code.to_owned(), not_before: Some(not_before) };
        for id in ids {
            self.machines.entry(id.clone()).and_modify(|machine| machine.scheduled.push(event.clone()));
            self.note(Actor::Ec2, id, format_args!("schedules {code} for {not_before}"));
        }
        self.emit_health(ids, &event, false);
        event
    }

    /// Withdraws or completes a scheduled event, and emits its closure.
    pub fn close_event(&mut self, event: &ScheduledEvent) {
        let ids = self.select(|machine| machine.scheduled.contains(event));
        for id in &ids {
            self.machines.entry(id.clone()).and_modify(|machine| machine.scheduled.retain(|e| e != event));
            self.note(Actor::Ec2, id, format_args!("closes the scheduled {}", event.code));
        }
        if !ids.is_empty() {
            self.emit_health(&ids, event, true);
        }
    }

    fn due_state(&self, machine: &Machine) -> Option<InstanceState> {
        let after = |wait| self.timer.reached(machine.changed_at + wait);
        match (machine.instance.state, machine.reclaim) {
            (_, Some((at, state))) if self.timer.reached(at) => Some(state),
            (InstanceState::Pending, _) if after(self.timings.pending) => Some(InstanceState::Running),
            (InstanceState::Stopping, _) if after(self.timings.shutdown) => Some(InstanceState::Stopped),
            (InstanceState::ShuttingDown, _) if after(self.timings.shutdown) => {
                Some(InstanceState::Terminated)
            }
            _ => None,
        }
    }

    pub(super) fn step_machines(&mut self) -> bool {
        let due =
            |(id, machine): (&InstanceId, &Machine)| self.due_state(machine).map(|state| (id.clone(), state));
        let moves: Vec<_> = self.machines.iter().filter_map(due).collect();
        for (id, state) in &moves {
            self.set_state(id, *state);
        }
        for machine in self.machines.values_mut() {
            let booting = machine.instance.state == InstanceState::Running && !machine.booted;
            if booting && self.timer.reached(machine.changed_at + self.timings.boot) {
                machine.booted = true;
                machine.boots += 1;
            }
        }
        self.step_maintenance() || !moves.is_empty()
    }

    fn step_maintenance(&mut self) -> bool {
        let mut scheduled = self.machines.values().flat_map(|machine| &machine.scheduled);
        let Some(event) = scheduled.find(|e| e.not_before.is_some_and(|at| self.timer.reached(at))).cloned()
        else {
            return false;
        };
        for id in self.select(|machine| machine.scheduled.contains(&event)) {
            let survives = event.code.contains("reboot") || event.code.contains("maintenance");
            // An instance that is not running needs neither.
            let _ = if survives { self.reboot(&id) } else { self.stop_instance(&id) };
        }
        self.close_event(&event);
        true
    }
}

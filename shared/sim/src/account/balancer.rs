//! Target groups whose targets are instances.

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    aws::{CLASSIC_PREFIX, Target, TargetState},
    seconds,
};

use super::{ACCOUNT_ID, AccountState, REGION};
use crate::Actor;

#[derive(Debug, Clone)]
pub struct TargetGroup {
    pub deregistration_delay: SignedDuration,
    /// How long a new target takes to pass its health checks.
    pub healthy_after: SignedDuration,
    /// Each target's state, and the time at which it entered it.
    targets: BTreeMap<InstanceId, (TargetState, Timestamp)>,
}

impl TargetGroup {
    pub fn state(&self, id: &InstanceId) -> Option<TargetState> {
        self.targets.get(id).map(|(state, _)| *state)
    }

    pub fn targets(&self) -> Vec<Target> {
        self.targets.iter().map(|(id, (state, _))| Target { instance: id.clone(), state: *state }).collect()
    }

    pub fn add_healthy(&mut self, id: &InstanceId) {
        self.targets.insert(id.clone(), (TargetState::Healthy, Timestamp::UNIX_EPOCH));
    }
}

impl AccountState {
    /// Adds a target group, and returns its ARN.
    pub fn add_target_group(&mut self, name: &str, deregistration_delay: SignedDuration) -> String {
        let serial = self.next_serial();
        let arn =
            format!("arn:aws:elasticloadbalancing:{REGION}:{ACCOUNT_ID}:targetgroup/{name}/{serial:016x}");
        let group =
            TargetGroup { deregistration_delay, healthy_after: seconds(20), targets: BTreeMap::new() };
        self.target_groups.insert(arn.clone(), group);
        arn
    }

    /// Adds a Classic Load Balancer, and returns the name by which it is listed among the target groups.
    pub fn add_classic_load_balancer(&mut self, name: &str, connection_draining: SignedDuration) -> String {
        let group = TargetGroup {
            deregistration_delay: connection_draining,
            healthy_after: seconds(20),
            targets: BTreeMap::new(),
        };
        let id = format!("{CLASSIC_PREFIX}{name}");
        self.target_groups.insert(id.clone(), group);
        id
    }

    pub fn register(&mut self, arn: &str, id: &InstanceId) {
        let now = self.now();
        let Some(group) = self.target_groups.get_mut(arn) else { return };
        if group.state(id).is_none_or(|state| state == TargetState::Draining) {
            group.targets.insert(id.clone(), (TargetState::Unhealthy, now));
        }
    }

    pub fn deregister(&mut self, arn: &str, id: &InstanceId) {
        let now = self.now();
        let target = self.target_groups.get_mut(arn).and_then(|group| group.targets.get_mut(id));
        if let Some(target) = target.filter(|(state, _)| *state != TargetState::Draining) {
            *target = (TargetState::Draining, now);
            self.note(Actor::LoadBalancer, id, "sends no new traffic to the instance");
        }
    }

    pub(super) fn register_with_group(&mut self, id: &InstanceId) {
        for arn in self.group_of(id).map(|group| group.group.target_groups.clone()).unwrap_or_default() {
            self.register(&arn, id);
        }
    }

    pub(super) fn step_targets(&mut self) -> bool {
        let mut removed = false;
        for group in self.target_groups.values_mut() {
            group.targets.retain(|id, (state, since)| {
                let booted = self.machines.get(id).is_some_and(|machine| machine.booted);
                if *state == TargetState::Draining {
                    let over = self.timer.reached(*since + group.deregistration_delay);
                    if over {
                        self.journal.note(
                            self.timer.now,
                            Actor::LoadBalancer,
                            Some(id),
                            "the target is deregistered",
                        );
                    }
                    removed |= over;
                    return !over;
                }
                if !booted {
                    (*state, *since) = (TargetState::Unhealthy, self.timer.now);
                } else if self.timer.reached(*since + group.healthy_after) {
                    *state = TargetState::Healthy;
                }
                true
            });
        }
        removed
    }
}

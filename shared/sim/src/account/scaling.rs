//! How a group reaches its desired capacity and replaces its members.

use std::{cmp::Reverse, collections::BTreeMap};

use offramp_core::{
    InstanceId,
    aws::{
        Activity, Group, Instance, InstanceState, Launch, LaunchSource, LaunchTemplate, notice::Destination,
    },
};
use offramp_engine::{Members, Resize};

use super::{AccountState, AwsError, LaunchData, Machine, Membership, ScalingGroup, Stage, ZONES};
use crate::Actor;

enum Move {
    Launch(usize),
    Remove(InstanceId, Destination, &'static str),
    EndRefresh,
    Vanish,
}

impl AccountState {
    /// Adds a group with its launch template, and members in service up to its desired capacity.
    pub fn add_group(&mut self, group: ScalingGroup) -> Vec<InstanceId> {
        let ids: Vec<_> = (0..group.group.desired).map(|_| self.unused_id()).collect();
        self.add_group_of(group, &ids);
        ids
    }

    /// Adds a group with these members, whose number becomes its desired capacity.
    pub fn add_group_of(&mut self, mut group: ScalingGroup, ids: &[InstanceId]) {
        if let Some(LaunchSource::Template { id, name, .. }) = &group.group.launch {
            let template = LaunchTemplate {
                id: id.clone(),
                name: name.clone(),
                default_version: 1,
                latest_version: 1,
                ..LaunchTemplate::default()
            };
            self.templates.entry(id.clone()).or_insert(template);
        }
        group.group.desired = 0;
        let (name, zones) = (group.group.name.clone(), group.zones.clone());
        self.groups.insert(name.clone(), group);
        for (id, zone) in ids.iter().zip(zones.iter().cycle()) {
            self.add_member(&name, id, zone);
        }
    }

    /// Adds a member that has been in service for a day. The desired capacity grows with it.
    pub fn add_member(&mut self, group: &str, id: &InstanceId, zone: &str) {
        let Some(scaling) = self.groups.get_mut(group) else { return };
        scaling.group.desired += 1;
        scaling.group.max = scaling.group.max.max(scaling.group.desired);
        self.add_instance(id, zone, Default::default());
        self.enrol(group, id, Stage::InService);
        for arn in self.groups[group].group.target_groups.clone() {
            self.target_groups.entry(arn).and_modify(|targets| targets.add_healthy(id));
        }
    }

    fn enrol(&mut self, name: &str, id: &InstanceId, stage: Stage) {
        let launch = self.current_launch(name);
        let (Some(group), Some(machine)) = (self.groups.get(name), self.machines.get_mut(id)) else { return };
        machine.instance.tags = group.group.tags.clone();
        machine.instance.tags.insert(Instance::GROUP_TAG.into(), name.into());
        machine.membership = Some(Membership {
            group: name.into(),
            stage,
            protected: false,
            launch,
            actions: Vec::new(),
            superseded: false,
            from_warm_pool: false,
        });
    }

    /// Returns what a new member would be launched from, with `$Latest` or `$Default` resolved.
    pub fn current_launch(&self, group: &str) -> Option<LaunchSource> {
        let mut launch = self.groups.get(group)?.group.launch.clone()?;
        if let LaunchSource::Template { id, version, .. } = &mut launch {
            match (version.as_str(), self.templates.get(id)) {
                ("$Latest", Some(template)) => *version = template.latest_version.to_string(),
                ("$Default", Some(template)) => *version = template.default_version.to_string(),
                _ => {}
            }
        }
        Some(launch)
    }

    /// Adds a version to the group's launch template.
    pub fn publish_template_version(&mut self, group: &str) {
        if let Some(LaunchSource::Template { id, .. }) = self.current_launch(group) {
            self.templates.entry(id).and_modify(|template| template.latest_version += 1);
        }
    }

    /// Adds a version with these contents to the group's launch template.
    pub fn publish_launch_data(&mut self, group: &str, data: LaunchData) {
        self.publish_template_version(group);
        if let Some(LaunchSource::Template { id, .. }) = self.current_launch(group)
            && let Some(template) = self.templates.get(&id)
        {
            self.launch_data.insert((id, template.latest_version), data);
        }
    }

    pub fn data_of(&self, launch: &LaunchSource) -> Option<&LaunchData> {
        let LaunchSource::Template { id, version, .. } = launch else { return None };
        self.launch_data.get(&(id.clone(), version.parse().ok()?))
    }

    /// Has the group's template name its AMI through the SSM parameter `/amis/GROUP`, and sets that. No version is added.
    /// EC2 never changes a version, so in the sandbox the first call must come before the first sweep.
    pub fn publish_image(&mut self, group: &str, image: &str) {
        let Some(LaunchSource::Template { id, version, .. }) = self.current_launch(group) else { return };
        if let Some((template, version)) = self.templates.get_mut(&id).zip(version.parse().ok()) {
            let name = format!("/amis/{group}");
            template.parameters.insert(version, name.clone());
            self.put_image_parameter(&name, image);
        }
    }

    pub fn put_image_parameter(&mut self, name: &str, image: &str) {
        self.parameters.insert(name.into(), image.into());
        for template in self.templates.values_mut() {
            let versions = template.parameters.iter().filter(|(_, its)| *its == name);
            template.parameter_images.extend(versions.map(|(version, _)| (*version, Ok(image.into()))));
        }
    }

    pub fn current_image(&self, group: &str) -> Option<String> {
        let LaunchSource::Template { id, version, .. } = self.current_launch(group)? else { return None };
        self.templates.get(&id)?.parameter_images.get(&version.parse().ok()?)?.clone().ok()
    }

    pub fn members_of<'a>(&'a self, group: &'a str) -> impl Iterator<Item = &'a Machine> {
        self.machines
            .values()
            .filter(move |machine| machine.membership.as_ref().is_some_and(|m| m.group == group))
    }

    /// Returns the group as `DescribeAutoScalingGroups` shows it, which is without the warm pool.
    pub fn describe_group(&self, name: &str, members: Members) -> Option<Group> {
        let scaling = self.groups.get(name)?;
        let (zones, can_launch_in_zone) = (scaling.zones.clone(), scaling.supports_launch_instances());
        let has_warm_pool = scaling.reuses_instances;
        let mut group = Group { zones, can_launch_in_zone, has_warm_pool, ..scaling.group.clone() };
        if members == Members::With {
            let shown = |machine: &&Machine| machine.stage().is_some_and(|s| !s.word().starts_with("Warmed"));
            group.members = self.members_of(name).filter(shown).filter_map(Machine::member).collect();
        }
        Some(group)
    }

    /// Resizes a group, as `UpdateAutoScalingGroup` does. A maximum below the desired capacity lowers that too.
    pub fn resize(&mut self, name: &str, size: Resize) -> Result<(), AwsError> {
        let group = self.groups.get_mut(name).map(|group| &mut group.group).filter(|group| !group.deleting);
        let group =
            group.ok_or_else(|| AwsError::validation(format!("AutoScalingGroup name not found: {name}")))?;
        let max = size.max.unwrap_or(group.max);
        let desired = size.desired.unwrap_or(group.desired.min(max));
        if !(group.min..=max).contains(&desired) {
            return Err(AwsError::validation(format!(
                "Desired capacity:{desired} must be between the specified min size:{} and max size:{max}",
                group.min
            )));
        }
        (group.desired, group.max) = (desired, max);
        let text = format_args!("group {name} now has desired capacity {desired}, maximum {max}");
        self.journal.note(self.now(), Actor::AutoScaling, None, text);
        Ok(())
    }

    /// Sets the desired capacity, as `SetDesiredCapacity` does.
    pub fn set_desired(&mut self, group: &str, desired: u32) -> Result<(), AwsError> {
        self.resize(group, Resize { desired: Some(desired), max: None })
    }

    /// Launches one instance into a zone, as `LaunchInstances` does.
    pub fn launch_instances(
        &mut self,
        name: &str,
        zone: &str,
        client_token: &str,
    ) -> Result<Launch, AwsError> {
        let scaling = self.groups.get(name).filter(|scaling| !scaling.group.deleting);
        let scaling = scaling
            .ok_or_else(|| AwsError::validation(format!("AutoScalingGroup name not found: {name}")))?;
        if let Some(earlier) = scaling.launch_answers.get(client_token) {
            return Ok(earlier.clone());
        }
        if !scaling.supports_launch_instances() {
            return Err(AwsError {
                code: "UnsupportedOperation",
                message: "The group's settings are not supported".into(),
            });
        }
        if scaling.group.desired >= scaling.group.max || !scaling.zones.iter().any(|own| own == zone) {
            return Err(AwsError::validation(
                "The request exceeds the maximum, or names no zone of the group",
            ));
        }
        let is_full = scaling.full_zones.iter().any(|full| full == zone);
        let answer =
            match scaling.launch_failure.clone().or(is_full.then(|| "InsufficientInstanceCapacity".into())) {
                Some(failure) => Launch::Failed(failure),
                None => {
                    if !scaling.launch_is_uncounted {
                        self.set_desired(name, scaling.group.desired + 1)?;
                    }
                    Launch::Started(self.launch_one(name, zone))
                }
            };
        self.groups
            .entry(name.into())
            .and_modify(|group| drop(group.launch_answers.insert(client_token.into(), answer.clone())));
        Ok(answer)
    }

    /// Begins to delete a group. Its members leave through their hooks, and then it is gone.
    pub fn delete_group(&mut self, name: &str) {
        if let Some(ScalingGroup { group, .. }) = self.groups.get_mut(name) {
            (group.deleting, group.min, group.max, group.desired) = (true, 0, 0, 0);
            self.journal.note(
                self.now(),
                Actor::AutoScaling,
                None,
                format_args!("group {name} is being deleted"),
            );
        }
    }

    /// Launches a successor and then terminates this member, as AZRebalance and Capacity Rebalancing do.
    pub fn supersede(&mut self, id: &InstanceId) {
        if let Some(membership) = self.membership(id) {
            membership.superseded = true;
        }
    }

    pub(super) fn record_activity(&mut self, group: &str, description: String, failure: Option<String>) {
        let started_at = self.now();
        if let Some(group) = self.groups.get_mut(group) {
            group.activities.push(Activity { started_at, description, failure });
        }
    }

    fn launch(&mut self, name: &str, count: usize) {
        if let Some(failure) = self.groups[name].launch_failure.clone() {
            let retry_at = self.now() + self.timings.launch_retry;
            self.groups.entry(name.into()).and_modify(|group| group.acts_at = Some(retry_at));
            self.journal.note(
                self.now(),
                Actor::AutoScaling,
                None,
                format_args!("{name} cannot launch: {failure}"),
            );
            let description = format!("Launching a new EC2 instance.  Status Reason: {failure}");
            return self.record_activity(name, description, Some(failure));
        }
        for _ in 0..count {
            let group = &self.groups[name];
            let zone = group
                .zones
                .iter()
                .min_by_key(|zone| (group.full_zones.contains(zone), self.crowding(name, zone)));
            let zone = zone.map_or(ZONES[0], String::as_str).to_owned();
            self.launch_one(name, &zone);
        }
    }

    /// Starts an instance from the warm pool, or else launches one into this zone.
    fn launch_one(&mut self, name: &str, zone: &str) -> InstanceId {
        let is_warm =
            |m: &&Machine| m.stage() == Some(Stage::Warmed) && m.instance.state == InstanceState::Stopped;
        let warm = self.members_of(name).find(is_warm).map(|machine| machine.instance.id.clone());
        let id = warm.clone().unwrap_or_else(|| self.unused_id());
        self.note(Actor::AutoScaling, &id, format_args!("group {name} launches an instance"));
        if let Some(membership) = self.membership(&id) {
            (membership.stage, membership.from_warm_pool, membership.superseded) =
                (Stage::Pending, true, false);
            self.set_state(&id, InstanceState::Pending);
        } else {
            let joins = !self.groups[name].broken_image;
            self.run_instance(&id, zone, Default::default());
            self.enrol(name, &id, Stage::Pending);
            let written = || self.data_of(&self.current_launch(name)?)?.image.clone();
            let image = self.current_image(name).or_else(written);
            self.machines.entry(id.clone()).and_modify(|machine| {
                machine.joins = joins;
                machine.instance.image = image.or(machine.instance.image.take());
            });
        }
        self.groups.entry(name.into()).and_modify(|group| group.launches += 1);
        self.record_activity(name, format!("Launching a new EC2 instance: {id}"), None);
        id
    }

    fn crowding(&self, group: &str, zone: &str) -> usize {
        self.members_of(group)
            .filter(|m| m.instance.zone == zone && m.stage().is_some_and(Stage::is_capacity))
            .count()
    }

    /// Returns a move that the group makes without delay.
    fn urgent_move(&self, name: &str, group: &ScalingGroup, members: &[&Machine]) -> Option<Move> {
        let members = || members.iter().copied();
        let remove =
            |machine: &Machine, why| Move::Remove(machine.instance.id.clone(), Destination::Ec2, why);
        let in_stage = |stage| members().filter(move |machine| machine.stage() == Some(stage));
        if group.group.deleting {
            let mut staying = members().filter(|machine| {
                machine.stage().is_some_and(|stage| !stage.word().starts_with("Terminating"))
            });
            let gone = members().next().is_none();
            return staying
                .next()
                .map(|m| remove(m, "the group is being deleted"))
                .or(gone.then_some(Move::Vanish));
        }
        if group.group.suspends("Terminate") {
            return None;
        }
        let failed = |machine: &&Machine| {
            !machine.instance.state.is_up()
                && machine.stage().is_some_and(Stage::is_capacity)
                && self.timer.reached(machine.changed_at + self.timings.health_check)
        };
        let checks_health = !group.group.suspends("HealthCheck") && !group.group.suspends("ReplaceUnhealthy");
        if let Some(machine) = members().find(failed).filter(|_| checks_health) {
            return Some(remove(machine, "it failed its health check"));
        }
        let superseded = |machine: &&Machine| machine.membership.as_ref().is_some_and(|m| m.superseded);
        let full =
            || in_stage(Stage::InService).filter(|m| !superseded(m)).count() >= group.group.desired as usize;
        if let Some(machine) = in_stage(Stage::InService).find(superseded).filter(|_| full()) {
            return Some(remove(machine, "its successor is in service"));
        }
        if group.refreshing && full() && !members().any(|machine| !machine.actions().is_empty()) {
            let current = self.current_launch(name);
            let outdated =
                |machine: &&Machine| machine.membership.as_ref().is_some_and(|m| m.launch != current);
            let next = in_stage(Stage::InService).find(outdated);
            return Some(next.map_or(Move::EndRefresh, |machine| remove(machine, "an instance refresh")));
        }
        None
    }

    /// Returns a move toward the desired capacity. Scale-in takes the oldest member of the fullest zone.
    fn scaling_move(&self, name: &str, group: &ScalingGroup, members: &[&Machine]) -> Option<Move> {
        let members = || members.iter().copied();
        let counted = || {
            members().filter(|machine| {
                machine.membership.as_ref().is_some_and(|m| m.stage.is_capacity() && !m.superseded)
            })
        };
        let (have, want) = (counted().count(), group.group.desired as usize);
        if have < want && !group.group.suspends("Launch") {
            return Some(Move::Launch(want - have));
        }
        if have <= want || group.group.suspends("Terminate") {
            return None;
        }
        let crowding: Vec<_> = group.zones.iter().map(|zone| (zone, self.crowding(name, zone))).collect();
        let crowding =
            |zone: &String| crowding.iter().find(|(other, _)| *other == zone).map(|(_, count)| *count);
        let victim = counted()
            .filter(|machine| {
                machine.membership.as_ref().is_some_and(|m| m.stage == Stage::InService && !m.protected)
            })
            .min_by_key(|machine| {
                (Reverse(crowding(&machine.instance.zone)), machine.instance.launched_at)
            })?;
        let to = if group.reuses_instances { Destination::WarmPool } else { Destination::Ec2 };
        Some(Move::Remove(victim.instance.id.clone(), to, "scale-in"))
    }

    /// Returns each group's urgent move, or else its scaling move. One pass finds the members of all groups.
    fn wanted_moves(&self) -> Vec<(String, Option<Move>, Option<Move>)> {
        let mut by_group = BTreeMap::<&str, Vec<&Machine>>::new();
        for machine in self.machines.values() {
            machine.membership.iter().for_each(|it| by_group.entry(&it.group).or_default().push(machine));
        }
        let wanted = |(name, group): (&String, &ScalingGroup)| {
            let members = by_group.get(name.as_str()).map_or(&[][..], Vec::as_slice);
            match self.urgent_move(name, group, members) {
                None => (name.clone(), None, self.scaling_move(name, group, members)),
                urgent => (name.clone(), urgent, None),
            }
        };
        self.groups.iter().map(wanted).collect()
    }

    fn once_due(&mut self, name: &str, wanted: Option<Move>) -> Option<Move> {
        let acts_at = self.groups.get(name)?.acts_at.unwrap_or(self.now() + self.timings.reaction);
        self.groups.get_mut(name)?.acts_at = wanted.is_some().then_some(acts_at);
        wanted.filter(|_| self.timer.reached(acts_at))
    }

    pub(super) fn step_groups(&mut self) -> bool {
        let mut moved = false;
        for (name, urgent, scaling) in self.wanted_moves() {
            let Some(due) = urgent.or_else(|| self.once_due(&name, scaling)) else { continue };
            moved = true;
            match due {
                Move::Launch(count) => self.launch(&name, count),
                Move::Remove(id, to, why) => self.send_away(&id, to, why),
                Move::EndRefresh => {
                    drop(self.groups.entry(name).and_modify(|group| group.refreshing = false))
                }
                Move::Vanish => drop(self.groups.remove(&name)),
            }
        }
        moved
    }
}

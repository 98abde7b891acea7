//! How a Roll begins: it waits for other Rolls, is refused, or lists the instances to replace.

use jiff::Timestamp;

use super::Inventory;
use crate::{
    aws::{
        Group, LaunchTemplate,
        ownership::{Ownership, Scope},
    },
    error::ApiError,
    pool::{LaunchSettings, Pool, Revert},
    roll::{self, Precedence, Roll, RollPhase},
    text::{count, printable},
};

pub struct RollStart<'a> {
    pub now: Timestamp,
    pub scope: &'a Scope,
    pub inventory: &'a Inventory,
    pub rolls: &'a [Roll],
}

impl<'a> RollStart<'a> {
    /// Returns the group to read for [`Self::begin`]. If `None`, the Roll's status says why it waits or is refused.
    pub fn group_of(&self, roll: &mut Roll) -> Option<&'a Group> {
        let (name, precedence) = (&roll.spec.group, roll::precedence(roll, self.rolls));
        if let Precedence::Waits(why) | Precedence::Stalled(why) = &precedence {
            roll.status.message = printable(why);
            roll.set_conditions(matches!(precedence, Precedence::Stalled(_)), self.now);
            return None;
        }
        let running = self.rolls.iter().find(|other| other.is_running() && other.spec.group == *name);
        let why = match (self.managed_group(name), running) {
            (Some(group), None) => return Some(group),
            (None, _) => format!("Offramp manages no group called {name}: run `offramp attach` first"),
            (_, Some(other)) => format!("the roll {} is already replacing this group", other.name),
        };
        self.refuse(roll, &why);
        None
    }

    /// Lists the instances, or refuses the Roll. Unread templates are an error only where they are needed.
    pub fn begin(
        &self,
        roll: &mut Roll,
        group: &Group,
        is_refreshing: bool,
        templates: Result<&[LaunchTemplate], &ApiError>,
    ) -> Result<(), ApiError> {
        let pool = Pool::of_group(group);
        if let Some(why) = pool.why_no_roll(is_refreshing) {
            self.refuse(roll, &why);
            return Ok(());
        }
        let (templates, instances) = (templates.map_err(Clone::clone)?, &self.inventory.instances);
        let members = group.members.iter().filter_map(|member| instances.get(&member.id));
        let mut outdated = roll.spec.select(pool.members(templates, members), self.now);
        if let Some(why) = pool.unknown_image(templates).filter(|_| outdated.is_empty()) {
            self.refuse(roll, &why);
            return Ok(());
        }
        roll::arrange(&mut outdated, &roll.spec, group, self.rolls);
        let message = format!("replacing {}", count(outdated.len(), "instance"));
        let goes_back = self.goes_back(group, templates);
        let status = &mut roll.status;
        let sound = outdated.iter().filter(|it| !it.suspect).map(|it| &it.id);
        status.launched_before =
            LaunchSettings::of_most(group, &sound.collect(), instances).filter(|_| !goes_back);
        status.goes_back = goes_back;
        (status.target, status.total) = (pool.target(templates), outdated.len() as u32);
        (status.instances, status.started_at) = (outdated, Some(self.now));
        roll.set_phase(RollPhase::Running, message, self.now);
        Ok(())
    }

    /// Whether the group launches again what its last roll replaced.
    fn goes_back(&self, group: &Group, templates: &[LaunchTemplate]) -> bool {
        let its = self.rolls.iter().filter(|it| it.spec.group == group.name).map(|it| &it.status);
        let telling = its.filter(|it| it.launched_before.is_some() || it.phase == RollPhase::Succeeded);
        telling.max_by_key(|it| it.started_at).is_some_and(|last| {
            last.target != Pool::of_group(group).target(templates)
                && last
                    .launched_before
                    .as_ref()
                    .is_some_and(|before| Revert::of(group, templates, before).is_empty())
        })
    }

    /// Returns the group that Offramp manages under this name: its own, or its managed node group's.
    fn managed_group(&self, name: &str) -> Option<&'a Group> {
        let Inventory { groups, instances, .. } = self.inventory;
        let group = groups.get(name).or_else(|| groups.values().find(|it| it.node_group() == Some(name)))?;
        let mut members = group.members.iter().map(|member| instances.get(&member.id)).chain([None]);
        members.any(|instance| self.scope.judge(instance, Some(group)) != Ownership::Foreign).then_some(group)
    }

    fn refuse(&self, roll: &mut Roll, why: &str) {
        roll.set_phase(RollPhase::Refused, printable(why), self.now);
    }
}

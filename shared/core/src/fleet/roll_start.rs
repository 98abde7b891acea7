//! How a Roll begins: it waits for other Rolls, is refused, or lists the instances to replace.

use jiff::Timestamp;

use super::Inventory;
use crate::{
    aws::{
        Group, Instance, LaunchTemplate,
        ownership::{Ownership, Scope},
    },
    kubernetes::Node,
    pool::{self, LaunchSettings, Launcher, PoolId, Revert},
    roll::{self, Precedence, Roll, RollInstance, RollPhase},
    text::{count, printable},
};

pub struct RollStart<'a> {
    pub now: Timestamp,
    pub scope: &'a Scope,
    pub inventory: &'a Inventory,
    pub rolls: &'a [Roll],
}

impl<'a> RollStart<'a> {
    /// Whether the Roll's turn has come, so that its destination is to be read for [`Self::begin`]. If not, its status
    /// says why it waits or is refused.
    pub fn is_due(&self, roll: &mut Roll) -> bool {
        let precedence = roll::precedence(roll, self.rolls);
        if let Precedence::Waits(why) | Precedence::Stalled(why) = &precedence {
            roll.status.message = printable(why);
            roll.set_conditions(matches!(precedence, Precedence::Stalled(_)), self.now);
            return false;
        }
        let why = match (
            self.behind(&roll.spec.pool()),
            roll.spec.to.as_ref().map(|to| self.behind(&to.id())).transpose(),
        ) {
            (Ok(from), Ok(to)) => {
                (roll.status.auto_scaling_group, roll.status.to_auto_scaling_group) = (from, to.flatten());
                let Some(other) = roll.rival(self.rolls) else { return true };
                format!("the roll {} is already replacing this group", other.name)
            }
            (Err(why), _) | (_, Err(why)) => why,
        };
        self.refuse(roll, &why);
        false
    }

    /// Returns the Auto Scaling group behind a managed node group's name, or why the name is of no use.
    fn behind(&self, pool: &PoolId<'_>) -> Result<Option<String>, String> {
        let Some(name) = pool.group() else { return Ok(None) };
        let group = self.managed_group(name);
        let group = group
            .ok_or_else(|| format!("Offramp manages no group called {name}: run `offramp attach` first"))?;
        Ok(Some(group.name.clone()).filter(|own| own != name))
    }

    /// Lists the instances, or refuses the Roll. `launcher` is its destination, which has no instance refresh.
    pub fn begin(&self, roll: &mut Roll, launcher: Launcher<'_>) {
        let mut outdated = match self.choose(roll, launcher) {
            Ok(outdated) => outdated,
            Err(why) => return self.refuse(roll, &why),
        };
        roll::arrange(&mut outdated, &roll.spec, &roll.pool(), self.rolls);
        let message = format!("replacing {}", count(outdated.len(), "instance"));
        let status = &mut roll.status;
        match (launcher, &roll.spec.to) {
            (Launcher::Group(group, templates), None) => {
                status.goes_back = self.goes_back(group, templates);
                let sound = outdated.iter().filter(|it| !it.suspect).map(|it| &it.id).collect();
                status.launched_before = LaunchSettings::of_most(group, &sound, &self.inventory.instances)
                    .filter(|_| !status.goes_back);
            }
            // Only a Roll that has halted leaves suspects, and this one undoes it.
            _ => status.goes_back = !outdated.is_empty() && outdated.iter().all(|it| it.suspect),
        }
        (status.target, status.total) = (launcher.target(), outdated.len() as u32);
        (status.instances, status.started_at) = (outdated, Some(self.now));
        roll.set_phase(RollPhase::Running, message, self.now);
    }

    /// Returns the instances to replace, or why the Roll is refused.
    fn choose(&self, roll: &Roll, launcher: Launcher<'_>) -> Result<Vec<RollInstance>, String> {
        let (id, instances) = (roll.pool(), self.inventory.instances.values());
        id.why_out_of_scope(&self.inventory.nodes).map_or(Ok(()), Err)?;
        let is_ours =
            |it: &&Instance| id.group().is_some() || self.scope.judge(Some(it), None) != Ownership::Foreign;
        let instances = instances.filter(is_ours);
        let outdated = match self.inventory.pool(&id).filter(|_| roll.spec.to.is_some()) {
            Some(from) => {
                let members = from.members(instances);
                let zones = Vec::from_iter(members.iter().map(|member| member.zone.as_str()));
                pool::why_no_move(from, &zones, launcher).map_or(Ok(()), Err)?;
                roll.spec.select(members, self.now)
            }
            None => {
                launcher.why_no_roll(false).map_or(Ok(()), Err)?;
                let outdated = roll.spec.select(launcher.members(instances), self.now);
                launcher.unknown_image().filter(|_| outdated.is_empty()).map_or(Ok(outdated), Err)?
            }
        };
        let is_managed =
            |node: &Node| node.instance.as_ref().is_some_and(|id| self.inventory.instances.contains_key(id));
        let mut nodes = self.inventory.nodes.iter().filter(|node| id.is_node_pool_of(node));
        match nodes.find(|node| node.is_ready() && !node.deleting && !is_managed(node)) {
            Some(node) if outdated.is_empty() => Err(format!(
                "Offramp does not manage node {} of {id}: run `offramp attach {}` first",
                node.name,
                id.argument()
            )),
            _ => Ok(outdated),
        }
    }

    /// Whether the group launches again what its last roll replaced.
    fn goes_back(&self, group: &Group, templates: &[LaunchTemplate]) -> bool {
        let its = self
            .rolls
            .iter()
            .filter(|it| it.destination() == PoolId::of_group(&group.name))
            .map(|it| &it.status);
        let telling = its.filter(|it| it.launched_before.is_some() || it.phase == RollPhase::Succeeded);
        telling.max_by_key(|it| it.started_at).is_some_and(|last| {
            last.target != Launcher::Group(group, templates).target()
                && last
                    .launched_before
                    .as_ref()
                    .is_some_and(|before| Revert::of(group, templates, before).is_empty())
        })
    }

    /// Returns the group that Offramp manages under this name: its own, or its managed node group's.
    fn managed_group(&self, name: &str) -> Option<&'a Group> {
        let (group, instances) = (self.inventory.group_named(name)?, &self.inventory.instances);
        let mut members = group.members.iter().map(|member| instances.get(&member.id)).chain([None]);
        members.any(|instance| self.scope.judge(instance, Some(group)) != Ownership::Foreign).then_some(group)
    }

    pub fn refuse(&self, roll: &mut Roll, why: &str) {
        roll.set_phase(RollPhase::Refused, printable(why), self.now);
    }
}

//! Begins new rolls: resolves the group's launch settings afresh, and fixes the list of instances.

use offramp_core::{
    fleet::Inventory,
    ownership::Ownership,
    roll::{self, Roll, RollPhase},
    text::{count, printable},
};

use crate::{Engine, Result};

impl Engine {
    /// The list is stored before any instance gets a cause, so a crash resumes the same roll.
    pub(super) async fn start_rolls(&self, rolls: &mut [Roll], inventory: &Inventory) {
        rolls.sort_by(|a, b| (a.created_at, &a.name).cmp(&(b.created_at, &b.name)));
        for index in 0..rolls.len() {
            let roll = &rolls[index];
            if roll.status.started_at.is_some() || roll.is_finished() {
                continue;
            }
            let started = match self.start_roll(roll.clone(), rolls, inventory).await {
                Ok(started) => self.cluster.store_roll(&started).await,
                Err(fault) => Err(fault),
            };
            match started {
                Ok(started) => rolls[index] = started,
                Err(fault) => tracing::warn!(%fault, roll = roll.name, "could not start a roll"),
            }
        }
    }

    async fn start_roll(&self, mut roll: Roll, rolls: &[Roll], inventory: &Inventory) -> Result<Roll> {
        let (now, name) = (self.now(), roll.spec.group.clone());
        let mut groups = inventory.groups.values();
        let group =
            inventory.groups.get(&name).or_else(|| groups.find(|group| group.node_group() == Some(&name)));
        let group = group.filter(|group| {
            let mut instances =
                group.members.iter().map(|member| inventory.instances.get(&member.id)).chain([None]);
            instances.any(|instance| self.scope.judge(instance, Some(group)) != Ownership::Foreign)
        });
        let refusal = match (group, rolls.iter().find(|other| other.is_running() && other.spec.group == name))
        {
            (None, _) => Some(format!("Offramp manages no group called {name}: run `offramp attach` first")),
            (_, Some(other)) => Some(format!("the roll {} is already replacing this group", other.name)),
            (Some(group), None) => roll::refusal(group, self.cloud.is_refreshing(&group.name).await?),
        };
        match group.filter(|_| refusal.is_none()) {
            Some(group) => {
                let templates = self.cloud.launch_templates(group).await?;
                let instances: Vec<_> =
                    group.members.iter().filter_map(|m| inventory.instances.get(&m.id)).cloned().collect();
                let outdated = roll::outdated(group, &templates, &instances, &roll.spec, now);
                let message = format!("replacing {}", count(outdated.len(), "instance"));
                let status = &mut roll.status;
                (status.target, status.total) = (roll::target(group, &templates), outdated.len() as u32);
                (status.instances, status.started_at) = (outdated, Some(now));
                roll.set_phase(RollPhase::Running, message, now);
            }
            None => roll.set_phase(RollPhase::Refused, printable(&refusal.unwrap_or_default()), now),
        }
        Ok(roll)
    }
}

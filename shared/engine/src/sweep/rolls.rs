//! Begins new rolls: resolves the group's launch settings afresh, and fixes the list of instances.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use offramp_core::{
    SignedDuration,
    fleet::Inventory,
    ownership::Ownership,
    roll::{self, Roll, RollPhase},
    text::{count, printable},
};

use super::GROUPS_AT_ONCE;
use crate::{Api, Engine, Result};

impl Engine {
    /// The list is stored before any instance gets a cause, so a crash resumes the same roll.
    pub(super) async fn start_rolls(&self, rolls: &mut [Roll], inventory: &Inventory, limit: SignedDuration) {
        rolls.sort_by(|a, b| (a.created_at, &a.name).cmp(&(b.created_at, &b.name)));
        let is_new = |roll: &Roll| {
            roll.status.started_at.is_none() && !roll.is_finished() && roll.unreadable.is_none()
        };
        let mut waiting: Vec<_> = (0..rolls.len()).filter(|index| is_new(&rolls[*index])).collect();
        let until = self.now() + limit;
        while !waiting.is_empty() {
            // A group's second roll has to see its first one running.
            let (mut groups, all) = (BTreeSet::new(), &*rolls);
            let start = |index: usize| async move {
                let resolved = self.start_roll(all[index].clone(), all, inventory);
                match self.within(Api::Cloud, until.duration_since(self.now()), resolved).await {
                    Ok(started) => (index, self.cluster.store_roll(&started).await),
                    Err(fault) => (index, Err(fault)),
                }
            };
            let firsts: Vec<_> =
                waiting.extract_if(.., |index| groups.insert(&all[*index].spec.group)).collect();
            let started: Vec<_> =
                stream::iter(firsts).map(start).buffer_unordered(GROUPS_AT_ONCE).collect().await;
            for (index, started) in started {
                match started {
                    Ok(started) => rolls[index] = started,
                    Err(fault) => tracing::warn!(%fault, roll = rolls[index].name, "could not start a roll"),
                }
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

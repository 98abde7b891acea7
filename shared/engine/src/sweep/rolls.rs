//! What rolls need read: the launch settings and instances to begin with, and the new nodes' pods during a soak.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, future::join_all, join, stream};
use offramp_core::{
    SignedDuration,
    fleet::{Inventory, Machines, RollStart, new_machines, roll_news},
    kubernetes::Pod,
    record::notification::Notification,
    roll::Roll,
};

use super::GROUPS_AT_ONCE;
use crate::{Api, Engine, Result, reconcile::workloads};

/// The most new nodes of a roll that one sweep reads. With more, each sweep reads another part.
const NEW_NODES_A_SWEEP: usize = 40;

impl Engine {
    pub(super) async fn read_pods_on_new_nodes(
        &self,
        machines: &Machines<'_>,
        rolls: &[Roll],
        limit: SignedDuration,
    ) -> BTreeMap<String, Vec<Pod>> {
        let minute = (self.now().as_second() / 60).unsigned_abs() as usize;
        let read = |roll| async move {
            let roll: &Roll = roll;
            let new = new_machines(roll, &roll.status.instances, machines);
            let nodes: Vec<_> = new.iter().filter_map(|machine| machine.node).collect();
            let part =
                nodes.chunks(NEW_NODES_A_SWEEP).nth(minute % nodes.len().div_ceil(NEW_NODES_A_SWEEP).max(1));
            let lists: Vec<_> =
                part.unwrap_or_default().iter().map(|node| self.cluster.cached_pods_on(&node.name)).collect();
            let pods = async {
                let mut pods: Vec<Pod> = stream::iter(lists)
                    .buffered(GROUPS_AT_ONCE)
                    .map_ok(|list| list.items)
                    .try_concat()
                    .await?;
                let unready =
                    pods.iter().filter(|pod| !pod.ready && pod.must_leave() && !pod.is_terminating());
                let workloads =
                    unready.filter_map(Pod::workload).map(|it| (it, Default::default())).collect();
                pods.extend(workloads::pods(self, &workloads).await?);
                Ok(pods)
            };
            Some((
                roll.name.clone(),
                self.optional("the pods on a roll's new nodes", limit, true, pods).await?,
            ))
        };
        join_all(rolls.iter().filter(|roll| roll.watches_new_nodes()).map(read))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    /// Starts the waiting rolls. Each one's instances are stored before any gets a cause, so a crash resumes it.
    pub(super) async fn start_rolls(
        &self,
        mut rolls: Vec<Roll>,
        inventory: &Inventory,
        limit: SignedDuration,
    ) -> (Vec<Roll>, Vec<Notification>) {
        let mut news = Vec::new();
        rolls.sort_by(|a, b| (a.created_at, &a.name).cmp(&(b.created_at, &b.name)));
        let mut waiting: Vec<_> = (0..rolls.len()).filter(|index| rolls[*index].awaits_start()).collect();
        let until = self.now() + limit;
        while !waiting.is_empty() {
            // A group's second roll has to see its first one running.
            let (mut groups, all) = (BTreeSet::new(), &*rolls);
            let start = |index: usize| async move {
                let resolved = self.start_roll(all[index].clone(), all, inventory);
                match self.within(Api::Cloud, until.duration_since(self.now()), resolved).await {
                    Ok(waiting) if waiting == all[index] => (index, Ok(waiting)),
                    Ok(started) => (index, self.cluster.store_roll(&started).await),
                    Err(error) => (index, Err(error)),
                }
            };
            let firsts: Vec<_> =
                waiting.extract_if(.., |index| groups.insert(&all[*index].spec.group)).collect();
            let started: Vec<_> =
                stream::iter(firsts).map(start).buffer_unordered(GROUPS_AT_ONCE).collect().await;
            for (index, started) in started {
                match started {
                    Ok(started) => {
                        news.extend(roll_news(&rolls[index], &started, self.now()));
                        rolls[index] = started;
                    }
                    Err(error) => {
                        tracing::warn!(fault = %error, roll = rolls[index].name, "could not start a roll");
                        // It may have been stored as running all the same.
                        waiting.retain(|other| rolls[*other].spec.group != rolls[index].spec.group);
                    }
                }
            }
        }
        (rolls, news)
    }

    async fn start_roll(&self, mut roll: Roll, rolls: &[Roll], inventory: &Inventory) -> Result<Roll> {
        let start = RollStart { now: self.now(), scope: &self.scope, inventory, rolls };
        let Some(group) = start.group_of(&mut roll) else { return Ok(roll) };
        let (is_refreshing, templates) =
            join!(self.cloud.is_refreshing(&group.name), self.cloud.launch_templates(group));
        start.begin(&mut roll, group, is_refreshing?, templates.as_deref())?;
        Ok(roll)
    }
}

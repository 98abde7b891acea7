//! The calls that rolls need: to begin, to watch their new nodes, and to promote an AMI.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, future::join_all, join, stream};
use offramp_core::{
    SignedDuration,
    fleet::{
        Inventory, Machines, NewNodePods, RollStart, Updates, drop_earlier_pods, is_in_doubt, nodes_to_watch,
        roll_news,
    },
    kubernetes::{NodePool, Pod},
    pool::{Launcher, PoolId},
    record::notification::Notification,
    retire::Cache,
    roll::Roll,
};

use super::GROUPS_AT_ONCE;
use crate::{Api, ApiErrorKind, Engine, Result, reconcile::workloads};

impl Engine {
    pub(super) async fn read_pods_on_new_nodes(
        &self,
        machines: &Machines<'_>,
        rolls: &[Roll],
        limit: SignedDuration,
    ) -> BTreeMap<String, NewNodePods> {
        let read = |roll| async move {
            let roll: &Roll = roll;
            let pods = self.read_new_nodes(roll, machines);
            Some((
                roll.name.clone(),
                self.optional("the pods on a roll's new nodes", limit, true, pods).await?,
            ))
        };
        join_all(rolls.iter().filter(|roll| roll.is_running() && roll.status.update.is_none()).map(read))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    async fn read_new_nodes(&self, roll: &Roll, machines: &Machines<'_>) -> Result<NewNodePods> {
        let at = self.now();
        let nodes = nodes_to_watch(roll, machines, at);
        // An empty node is no canary, so the cache is not trusted to say that one is.
        let pods_on = |node| async move {
            let cached = self.cluster.cached_pods_on(node).await?;
            if Cache::IfOccupied.accepts(&cached.items) {
                Ok(cached)
            } else {
                self.cluster.pods_on(node).await
            }
        };
        let lists = Vec::from_iter(nodes.iter().map(String::as_str).map(pods_on));
        let mut pods: Vec<Pod> =
            stream::iter(lists).buffered(GROUPS_AT_ONCE).map_ok(|list| list.items).try_concat().await?;
        drop_earlier_pods(&mut pods, roll, machines);
        let in_doubt = pods.iter().filter(|pod| is_in_doubt(pod, roll)).filter_map(Pod::workload);
        let workloads = in_doubt.map(|it| (it, Default::default())).collect();
        let siblings = workloads::pods(&*self.cluster, &workloads).await?;
        Ok(NewNodePods { at, nodes, pods, siblings })
    }

    /// Writes each AMI that is due to its parameter. A repeat after a crash writes the same value.
    pub(super) async fn promote_images(
        &self,
        rolls: &mut [Roll],
        limit: SignedDuration,
    ) -> Vec<Notification> {
        let (mut news, until) = (Vec::new(), self.now() + limit);
        for index in 0..rolls.len() {
            let Some(due) = rolls[index].due_promotion(rolls) else { continue };
            let write = self.cloud.put_image_parameter(&due.parameter, &due.image);
            let refusal = match self.within(Api::Cloud, until.duration_since(self.now()), write).await {
                Err(error) if error.kind != ApiErrorKind::Refused => {
                    tracing::warn!(fault = %error, roll = rolls[index].name, "could not promote an AMI");
                    continue;
                }
                written => written.err().map(|error| error.message),
            };
            let mut noted = rolls[index].clone();
            noted.note_promotion(refusal.as_deref(), self.now());
            if noted != rolls[index]
                && let Ok(stored) = self.cluster.store_roll(&noted).await
            {
                news.extend(roll_news(&rolls[index], &stored, self.now()));
                rolls[index] = stored;
            }
        }
        news
    }

    /// Starts the waiting rolls. Each one's instances are stored before any gets a cause, so a crash resumes it.
    pub(super) async fn start_rolls(
        &self,
        mut rolls: Vec<Roll>,
        updates: &Updates<'_>,
        limit: SignedDuration,
    ) -> (Vec<Roll>, Vec<Notification>) {
        let (mut news, inventory) = (Vec::new(), updates.inventory);
        rolls.sort_by(|a, b| (a.created_at, &a.name).cmp(&(b.created_at, &b.name)));
        let mut waiting: Vec<_> = (0..rolls.len()).filter(|index| rolls[*index].awaits_start()).collect();
        waiting.retain(|index| !self.is_by_eks(&rolls[*index], updates));
        let until = self.now() + limit;
        while !waiting.is_empty() {
            // A pool's second roll has to see its first one running.
            let (mut pools, all) = (BTreeSet::new(), &*rolls);
            let start = |index: usize| async move {
                let resolved = self.start_roll(all[index].clone(), all, inventory);
                match self.within(Api::Cloud, until.duration_since(self.now()), resolved).await {
                    Ok(waiting) if waiting == all[index] => (index, Ok(waiting)),
                    Ok(started) => (index, self.cluster.store_roll(&started).await),
                    Err(error) => (index, Err(error)),
                }
            };
            let is_first = |index: &mut usize| {
                let own = pools_of(&all[*index], inventory);
                let is_first = own.is_disjoint(&pools);
                pools.extend(own);
                is_first
            };
            let firsts: Vec<_> = waiting.extract_if(.., is_first).collect();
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
                        let own = pools_of(&rolls[index], inventory);
                        waiting.retain(|other| pools_of(&rolls[*other], inventory).is_disjoint(&own));
                    }
                }
            }
        }
        news.extend(self.step_updates(&mut rolls, updates, limit).await);
        (rolls, news)
    }

    async fn start_roll(&self, mut roll: Roll, rolls: &[Roll], inventory: &Inventory) -> Result<Roll> {
        let start = RollStart { now: self.now(), scope: &self.scope, inventory, rolls };
        if !start.is_due(&mut roll) {
            return Ok(roll);
        }
        if let Some(name) = roll.spec.node_pool.as_ref().filter(|_| roll.spec.to.is_some())
            && let Some(why) = self
                .cluster
                .node_pools()
                .await?
                .iter()
                .filter(|it| it.name == *name)
                .find_map(NodePool::why_no_move_from)
        {
            start.refuse(&mut roll, &why);
            return Ok(roll);
        }
        let to = roll.destination().into_owned();
        if let Some(group) = to.group().and_then(|name| inventory.groups.get(name)) {
            let (is_refreshing, templates) =
                join!(self.cloud.is_refreshing(&group.name), self.cloud.launch_templates(group));
            // A Roll that is refused in any case needs no templates.
            match Launcher::Group(group, &[]).why_no_roll(is_refreshing?).filter(|_| roll.spec.to.is_none()) {
                Some(why) => start.refuse(&mut roll, &why),
                None => start.begin(&mut roll, Launcher::Group(group, &templates?)),
            }
            return Ok(roll);
        }
        match super::node_pools::read_claimed_pools(&*self.cluster, &[to.name.to_string()].into())
            .await
            .map(|mut it| it.pop_first())
        {
            Ok(Some((_, claimed))) => start.begin(&mut roll, Launcher::NodePool(&claimed)),
            Ok(None) => start.refuse(&mut roll, &format!("{to} does not exist")),
            Err(error) if error.kind == ApiErrorKind::Refused => {
                let fix = "Fix: install Karpenter 1.0 or later, and apply `offramp manifest --node-pools`";
                start.refuse(&mut roll, &format!("Offramp may not read NodeClaims: {error}. {fix}"));
            }
            Err(error) => return Err(error),
        }
        Ok(roll)
    }
}

/// Returns the pools that a Roll names, each by its Auto Scaling group if it is a managed node group.
fn pools_of(roll: &Roll, inventory: &Inventory) -> BTreeSet<PoolId<'static>> {
    let resolved = |id: PoolId<'_>| {
        let group = id.group().and_then(|name| inventory.group_named(name));
        group.map_or(id.clone(), |group| PoolId::of_group(&group.name)).into_owned()
    };
    [roll.pool(), roll.destination()].map(resolved).into()
}

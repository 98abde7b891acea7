//! The calls of the Rolls that EKS carries out: the check, the request, and following the update.

use std::collections::BTreeMap;

use futures::{StreamExt, TryFutureExt, TryStreamExt, join, stream, try_join};
use offramp_core::{
    SignedDuration, Timestamp,
    aws::UpdateRequest,
    fleet::{RollStart, UpdateCheck, UpdateSwitches, UpdateWish, Updates, roll_news},
    record::notification::Notification,
    roll::Roll,
};

use super::GROUPS_AT_ONCE;
use crate::{Api, ApiErrorKind, Cluster, Engine, Result, reconcile::workloads};

const LISTS_AT_ONCE: usize = 12;

/// Reads all that the check needs to know about its nodes.
pub async fn read_update_check(cluster: &dyn Cluster, check: &mut UpdateCheck<'_>) -> Result<()> {
    let lists = Vec::from_iter(check.nodes.iter().map(|(node, _)| cluster.pods_on(&node.name)));
    let pods = stream::iter(lists).buffered(LISTS_AT_ONCE).map_ok(|list| list.items).try_concat();
    (check.pods, check.pdbs, check.pinned.volumes) =
        try_join!(pods, cluster.pdbs(None).map_ok(|list| list.items), cluster.pinned_volumes())?;
    check.pinned.add_claims_of(&check.pods);

    let (claims, owners, namespaces) =
        (check.claims_to_read(), check.owners_to_read(), check.namespaces_to_read());
    let specs = Vec::from_iter(owners.iter().map(|owner| cluster.owner(owner)));
    let peers = Vec::from_iter(namespaces.iter().map(|namespace| cluster.pods_in(namespace)));
    let (volumes, specs, peers) = try_join!(
        cluster.volumes(&claims),
        stream::iter(specs).buffered(LISTS_AT_ONCE).try_collect::<Vec<_>>(),
        stream::iter(peers).buffered(LISTS_AT_ONCE).try_concat(),
    )?;
    (check.volumes, check.owners, check.peers) = (volumes, owners.into_iter().zip(specs).collect(), peers);
    check.siblings = workloads::pods(cluster, &check.workloads_to_read()).await?;
    Ok(())
}

impl Engine {
    /// Whether the Roll is unfinished, and EKS's to carry out.
    pub(super) fn is_by_eks(&self, roll: &Roll, updates: &Updates<'_>) -> bool {
        (roll.is_running() && roll.status.update.is_some())
            || (roll.awaits_start() && self.scope.node_group_updates && updates.node_group(roll).is_some())
    }

    /// Takes each such Roll a step further. A node group's Rolls take turns, so that the second sees the first running.
    pub(super) async fn step_updates(
        &self,
        rolls: &mut [Roll],
        updates: &Updates<'_>,
        limit: SignedDuration,
    ) -> Vec<Notification> {
        let (until, mut by_node_group) = (self.now() + limit, BTreeMap::<String, Vec<usize>>::new());
        for (index, roll) in rolls.iter().enumerate().filter(|(_, roll)| self.is_by_eks(roll, updates)) {
            by_node_group.entry(updates.node_group(roll).unwrap_or_default().into()).or_default().push(index);
        }
        let before = &*rolls;
        let step = |(name, indexes): (String, Vec<usize>)| async move {
            let mut all = before.to_vec();
            for index in &indexes {
                let mut roll = all[*index].clone();
                let stepped = self.step_update(&mut roll, &name, &all, updates, until).await;
                all[*index] = roll;
                if let Err(error) = stepped {
                    tracing::warn!(fault = %error, roll = all[*index].name, "could not store a roll");
                    // It may have been stored as running all the same.
                    break;
                }
            }
            Vec::from_iter(indexes.into_iter().map(|index| (index, all[index].clone())))
        };
        let steps = Vec::from_iter(by_node_group.into_iter().map(step));
        let stepped: Vec<_> = stream::iter(steps).buffered(GROUPS_AT_ONCE).concat().await;
        let mut news = Vec::new();
        for (index, roll) in stepped {
            news.extend(roll_news(&rolls[index], &roll, self.now()));
            rolls[index] = roll;
        }
        news
    }

    /// Leaves `stored` as it was last stored. A request is stored before it is sent, which also fails if the Roll has
    /// been paused or aborted since it was read.
    async fn step_update(
        &self,
        stored: &mut Roll,
        name: &str,
        rolls: &[Roll],
        updates: &Updates<'_>,
        until: Timestamp,
    ) -> Result<()> {
        let (mut roll, inventory) = (stored.clone(), updates.inventory);
        let start = RollStart { now: updates.now, scope: &self.scope, inventory, rolls };
        let mut request = None;
        if !roll.awaits_start() || start.is_due(&mut roll) {
            let limit = until.duration_since(self.now());
            match self
                .within(Api::Cloud, limit, self.plan_update(&mut roll, name, rolls, updates, limit))
                .await
            {
                Ok(planned) => request = planned,
                Err(error) => updates.hold(&mut roll, &error.message, error.kind == ApiErrorKind::Refused),
            }
        }
        if roll != *stored {
            *stored = self.cluster.store_roll(&roll).await?;
        }
        if let Some((request, was_busy)) = request {
            let mut roll = stored.clone();
            updates.note_answer(&mut roll, self.cloud.start_update(&request).await, was_busy);
            *stored = self.cluster.store_roll(&roll).await?;
        }
        Ok(())
    }

    /// Updates the Roll's status. Returns the request to send, if any, and whether the node group is busy.
    async fn plan_update(
        &self,
        roll: &mut Roll,
        name: &str,
        rolls: &[Roll],
        updates: &Updates<'_>,
        limit: SignedDuration,
    ) -> Result<Option<(UpdateRequest, bool)>> {
        if let Some(id) = roll.status.update.as_ref().and_then(|update| update.id.clone()) {
            match self.cloud.update_state(name, &id).await {
                Ok(state) => updates.follow(roll, &state),
                Err(error) if error.kind == ApiErrorKind::Refused => {
                    updates.follow_by_group(
                        roll,
                        self.cloud.node_group(name).await?.as_ref(),
                        &error.message,
                    );
                }
                Err(error) => return Err(error),
            }
            return Ok(None);
        }
        let node_group = self.cloud.node_group(name).await?;
        let Some(wish) = updates.wish(roll, name, node_group.as_ref(), rolls) else { return Ok(None) };
        let (mut blockers, is_busy) = (Vec::new(), wish == UpdateWish::Repeat);
        if !is_busy {
            let mut check = updates.check(roll);
            read_update_check(&*self.cluster, &mut check).await?;
            blockers = check.outlook(roll.created_at, self.now()).blockers;
        }
        let (pauses, gates, zonal_shifts) = join!(
            self.cluster.pauses(),
            self.read_gates(updates.gates(roll), limit),
            self.read_zonal_shifts(updates.inventory, limit)
        );
        let switches = UpdateSwitches { pauses: pauses?, gates, zonal_shifts };
        Ok(updates.ask(roll, wish, &blockers, &switches).map(|request| (request, is_busy)))
    }
}

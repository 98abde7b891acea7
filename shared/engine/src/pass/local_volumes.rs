//! Volumes that exist only on this machine. A chosen retirement backs out for them, and a forced one names them.

use std::collections::BTreeSet;

use offramp_core::{
    blocker::Blocker,
    objects::{Host, ObjectName, Pod, Volume},
    policy::{LocalVolumes, Rules},
    record::{Drain, EntryKind, Outcome},
    text::{count, some_of},
};

use super::{Pass, Wait};
use crate::{Api, Result};

impl Pass<'_> {
    fn host<'p>(&self, pods: impl Iterator<Item = &'p Pod>) -> Host<'_> {
        let mut names = self.id().usual_node_names(self.instance());
        names.extend(self.status().node.clone());
        let of_evicted = self.status().drain.iter().flat_map(|drain| drain.claims.iter().cloned());
        let claims =
            pods.filter(|pod| !pod.belongs_to_node()).flat_map(Pod::claim_names).chain(of_evicted).collect();
        Host { node: self.node().ok().flatten(), names, claims }
    }

    async fn local_claims_among(&self, volumes: &[Volume], host: &Host<'_>) -> Result<Vec<ObjectName>> {
        let needs_nodes =
            volumes.iter().any(|volume| volume.is_pinned_to(host) && volume.may_be_shared_with(host));
        let nodes = if needs_nodes { self.engine.cluster.nodes(None).await? } else { Vec::new() };
        Ok(host.local_claims(volumes, &nodes))
    }

    async fn local_claims(&self, mut host: Host<'_>) -> Result<Vec<ObjectName>> {
        let volumes = self.engine.reads.pinned_volumes().await?;
        if let Some(node) = host.node.filter(|_| volumes.iter().any(Volume::follows_its_pod)) {
            host.claims.extend(self.host(self.engine.cluster.pods_on(&node.name).await?.items.iter()).claims);
        }
        self.local_claims_among(&volumes, &host).await
    }

    fn may_hold_for_volumes(&self, rules: &Rules) -> bool {
        !self.is_going() && rules.drain.local_volumes == LocalVolumes::Hold
    }

    /// For the moments before a cordon and before a termination.
    pub(super) async fn back_out_for_local_volumes(&mut self, rules: &Rules) -> Result<Option<Wait>> {
        if !self.may_hold_for_volumes(rules) {
            return Ok(None);
        }
        let claims = self.local_claims(self.host([].into_iter())).await?;
        self.status_mut().drain.iter_mut().for_each(|drain| drain.local_volumes = Some(claims.clone()));
        Ok(self.back_out_for(&claims))
    }

    /// For pods that are about to be evicted. Each claim is looked up once.
    pub(super) async fn back_out_for_claims_of(
        &mut self,
        pods: &[&Pod],
        rules: &Rules,
    ) -> Result<Option<Wait>> {
        let claims: BTreeSet<_> = pods.iter().flat_map(|pod| pod.claim_names()).collect();
        let unseen: Vec<_> = claims.difference(&self.movable_claims).cloned().collect();
        if unseen.is_empty() || !self.may_hold_for_volumes(rules) {
            return Ok(None);
        }
        let volumes = self.engine.cluster.volumes(&unseen).await?;
        let local = self.local_claims_among(&volumes, &self.host(pods.iter().copied())).await?;
        self.movable_claims
            .extend(volumes.into_iter().map(|volume| volume.claim).filter(|claim| !local.contains(claim)));
        Ok(self.back_out_for(&local))
    }

    /// Its causes go back to the queue, where they wait without a place in the budget.
    fn back_out_for(&mut self, claims: &[ObjectName]) -> Option<Wait> {
        let why = Blocker::by_local_volumes(claims)?.to_string();
        // A repair that starts with a lesser action would be admitted again at once.
        if self.status().rung.is_some() {
            return Some(self.give_up(&why));
        }
        self.status_mut().conclude(Outcome::Cancelled, &why);
        Some(Wait::Again)
    }

    /// Tells of the data that goes with the machine. Nothing waits for this, and a later pass tries again.
    pub(super) async fn note_local_volumes<'p>(&mut self, pods: impl Iterator<Item = &'p Pod>) {
        if let Err(fault) = self.try_noting_local_volumes(pods).await {
            tracing::warn!(%fault, "could not look for local volumes");
        }
    }

    pub(super) async fn try_noting_local_volumes<'p>(
        &mut self,
        pods: impl Iterator<Item = &'p Pod>,
    ) -> Result<()> {
        let is_unread = self.status().drain.as_ref().is_none_or(|drain| drain.local_volumes.is_none());
        if !is_unread || self.may_hold_for_volumes(&self.rules().unwrap_or_default()) {
            return Ok(());
        }
        let read = self.local_claims(self.host(pods));
        let claims = self.engine.within(Api::Cluster, offramp_core::seconds(3), read).await?;
        // A volume may be tied to the name of an earlier Node, which only EC2 can tell.
        if claims.is_empty() && self.account.instance.is_err() {
            return Ok(());
        }
        if !claims.is_empty() {
            // The Node may have gone before any drain began.
            let now = self.now();
            self.status_mut().drain.get_or_insert(Drain::begin(now));
            let (volumes, names) = (count(claims.len(), "local volume"), some_of(&claims));
            self.note(
                EntryKind::Warning,
                format!("the data of {volumes} will be lost with the instance: claim {names}"),
            );
        }
        self.status_mut().drain.iter_mut().for_each(|drain| drain.local_volumes = Some(claims.clone()));
        Ok(())
    }
}

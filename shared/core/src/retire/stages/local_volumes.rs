//! Volumes that exist only on this machine. A voluntary retirement backs out for them, and any other names them.

use std::collections::BTreeSet;

use jiff::SignedDuration;

use crate::{
    blocker::Blocker,
    error::ApiError,
    objects::{Node, ObjectName, Pod},
    policy::LocalVolumes,
    record::{EntryKind, Outcome},
    retire::{Flow, LocalClaims, Need, Planner, caught},
    seconds,
    text::{count, some_of},
};

impl<'a> Planner<'a> {
    fn local_claims(
        &self,
        pods: &[&Pod],
        among: Option<Vec<ObjectName>>,
        limit: Option<SignedDuration>,
    ) -> Flow<&'a Vec<ObjectName>> {
        let mut node_names = self.id().usual_node_names(self.seen.instance());
        let has_usual_name = self.seen.known_node().is_some_and(|node| node_names.contains(&node.name));
        // With a limit, the drain is in a hurry.
        let seeks_earlier_nodes = among.is_none() && (limit.is_none() || !has_usual_name);
        node_names.extend(self.status().node.clone());
        let of_evicted = self.status().drain.iter().flat_map(|drain| drain.claims.iter().cloned());
        let in_use = pods
            .iter()
            .filter(|pod| !pod.belongs_to_node())
            .flat_map(|pod| pod.claim_names())
            .chain(of_evicted)
            .collect();
        let ephemeral =
            self.status().drain.as_ref().map(|it| it.ephemeral_claims.clone()).unwrap_or_default();
        self.read(Need::LocalClaims(Box::new(LocalClaims {
            node_names,
            in_use,
            ephemeral,
            among,
            seeks_earlier_nodes,
            limit,
        })))
    }

    /// The directories of the node that these pods write to, or that those which have left did.
    fn host_paths(&self, pods: &[&Pod]) -> BTreeSet<ObjectName> {
        let of_evicted = self.status().drain.iter().flat_map(|drain| drain.host_paths.iter().cloned());
        pods.iter().flat_map(|pod| pod.data_on_node()).chain(of_evicted).collect()
    }

    /// A sweep sees no pod's volumes, and would admit it again at once. So it gives up.
    fn give_up_for_host_paths(&mut self, pods: &[&Pod]) -> Flow {
        let blocker = Blocker::by_local_volumes(&Vec::from_iter(self.host_paths(pods)));
        blocker.filter(|_| self.holds_for_local_volumes()).map_or(Ok(()), |it| self.give_up(&it.to_string()))
    }

    /// Before a replacement is launched.
    pub(in crate::retire) fn check_host_paths(&mut self, node: &Node) -> Flow {
        let status = self.status();
        if status.drain.is_some() || status.surge.is_some() || !self.holds_for_local_volumes() {
            return Ok(());
        }
        self.give_up_for_host_paths(&Vec::from_iter(self.pods_on(node)?))
    }

    fn holds_for_local_volumes(&self) -> bool {
        !self.is_leaving() && self.seen.limits().drain.local_volumes == LocalVolumes::Hold
    }

    /// For the moments before a cordon and before a termination.
    pub(super) fn back_out_for_local_volumes(&mut self) -> Flow {
        if !self.holds_for_local_volumes() {
            return Ok(());
        }
        self.give_up_for_host_paths(&Vec::from_iter(self.seen.pods.iter()))?;
        let claims = self.local_claims(&[], None, None)?;
        self.record.status.drain.iter_mut().for_each(|drain| drain.local_volumes = Some(claims.clone()));
        self.back_out_for(claims)
    }

    /// For pods that are about to be evicted. Each claim is looked up once in an invocation.
    pub(super) fn back_out_for_claims_of(&mut self, pods: &[&Pod]) -> Flow {
        self.give_up_for_host_paths(pods)?;
        let claims: BTreeSet<_> = pods.iter().flat_map(|pod| pod.lasting_claims()).collect();
        let unseen: Vec<_> = claims.difference(&self.seen.movable_claims).cloned().collect();
        // The answer has changed which claims are unseen.
        let local = match self.reads.first() {
            Some((asked, _)) => self.read(asked.clone())?,
            None if unseen.is_empty() || !self.holds_for_local_volumes() => return Ok(()),
            None => self.local_claims(pods, Some(unseen), None)?,
        };
        self.back_out_for(local)
    }

    /// Its causes go back to the queue, where they wait without a place in the budget.
    fn back_out_for(&mut self, claims: &[ObjectName]) -> Flow {
        match Blocker::by_local_volumes(claims) {
            // A repair that starts with a lesser action would be admitted again at once.
            Some(blocker) if self.status().repair_step.is_some() => self.give_up(&blocker.to_string()),
            Some(blocker) => self.conclude(Outcome::Cancelled, &blocker.to_string()),
            None => Ok(()),
        }
    }

    /// Tells of the data that goes with the machine. If that cannot be read, a later reconcile tries again.
    pub(super) fn note_local_volumes(&mut self, pods: &[&Pod]) -> Flow<Result<(), ApiError>> {
        let is_unread = self.status().drain.as_ref().is_none_or(|drain| drain.local_volumes.is_none());
        if !is_unread || self.holds_for_local_volumes() {
            return Ok(Ok(()));
        }
        Ok(caught(self.local_claims(pods, None, Some(seconds(3))))?.map(|claims| {
            let claims = Vec::from_iter(claims.iter().cloned().chain(self.host_paths(pods)));
            // A volume may be tied to the name of an earlier Node, which only EC2 can tell.
            if claims.is_empty() && self.seen.account().instance.is_err() {
                return;
            }
            if !claims.is_empty() {
                // The Node may have gone before any drain began.
                self.record.status.ensure_drain(self.now);
                let (volumes, names) = (count(claims.len(), "local volume"), some_of(&claims));
                let kind = if names.contains(':') { "" } else { "claim " };
                self.note(
                    EntryKind::Warning,
                    format!("the data of {volumes} will be lost with the instance: {kind}{names}"),
                );
            }
            self.record.status.drain.iter_mut().for_each(|drain| drain.local_volumes = Some(claims.clone()));
        }))
    }
}

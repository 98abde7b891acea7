//! The one way to send a call that must not be sent twice.
//!
//! Auto Scaling has no compare-and-swap, and most calls take no idempotency token. So the intent is stored, the group is read
//! afresh, the Lease is checked and the call is sent once. If its answer is lost, the stored intent keeps other
//! retirements from resizing the group until reads have shown whether it was applied.

use offramp_core::{
    pool::Departure,
    retire::{Call, Sent},
};

use super::{Reconciler, logged};
use crate::{Api, ApiErrorKind, HookState, Result};

impl Reconciler<'_> {
    pub(super) async fn write_once(&mut self, call: &Call) -> Sent {
        match logged(self.prepare(call).await) {
            Err(error) => Sent::NotSent(error),
            Ok(false) => Sent::Outdated,
            Ok(true) => match logged(self.send(call).await) {
                Ok(sent) => sent,
                Err(error) if error.kind == ApiErrorKind::Unknown => Sent::Unknown(error),
                Err(error) => Sent::Rejected(error),
            },
        }
    }

    /// Stores the intent and makes the checks before a call. Returns whether the call is still right.
    async fn prepare(&mut self, call: &Call) -> Result<bool> {
        self.store.store(call.store(), &mut self.seen).await?;
        if let Call::AddReplica { needs_backup, .. } = call {
            let backed_up = self.engine.back_up(&self.store.record).await;
            backed_up.err().filter(|_| *needs_backup).map_or(Ok(()), Err)?;
        }
        let Ok(lease) = self.lease() else { return Ok(true) };
        if self.store.record.status.has_surge() {
            lease.write_ahead(&self.store.record).await?;
        }
        let fits = match call.group_to_read_again() {
            Some((name, members)) => {
                self.read_group(name, members).await?.is_some_and(|fresh| call.fits(&fresh))
            }
            None => true,
        };
        lease.check().map(|()| fits)
    }

    async fn send(&mut self, call: &Call) -> Result<Sent> {
        let (cluster, cloud, id) = (&self.engine.cluster, &self.engine.cloud, &self.store.record.instance);
        match call {
            Call::ScaleDown { by: Some(member), .. } => cloud.terminate_member(member, true).await?,
            Call::ScaleUp { group, size }
            | Call::ScaleDown { group, size, .. }
            | Call::LowerMaxSize { group, size } => {
                cloud.resize(&group.name, *size).await?;
            }
            Call::Launch { group, zone, client_token } => {
                let launch = || cloud.launch(&group.name, zone, client_token);
                return match launch().await {
                    // With the same token, a repeat launches no other instance and tells what became of the first.
                    Err(lost) if lost.kind == ApiErrorKind::Unknown && self.lease()?.check().is_ok() => {
                        launch().await.or(Err(lost))
                    }
                    answer => answer,
                }
                .map(Sent::Answered);
            }
            Call::Terminate(Departure::Member { decrement }) => {
                cloud.terminate_member(id, *decrement).await?
            }
            Call::TerminateBatch { others, .. } if others.is_empty() => {
                cloud.terminate_member(id, true).await?
            }
            Call::TerminateBatch { group, others } => {
                cloud.terminate_members(group, &[std::slice::from_ref(id), others].concat()).await?
            }
            Call::Terminate(Departure::Instance) => cloud.terminate_instance(id).await?,
            Call::Terminate(Departure::DeleteNode) => {
                if let Some(node) = self.seen.node()? {
                    cluster.delete_node(node).await?;
                }
            }
            Call::CreateNodeClaim { manifest } => cluster.create_node_claim(manifest).await?,
            Call::Reboot => cloud.reboot(id).await?,
            Call::AddReplica { deployment, replicas, note, .. } => {
                cluster.scale_deployment(deployment, *replicas, Some(note)).await?
            }
            Call::CompleteHook { hook, result, .. } => {
                if self.briefly(Api::Cloud, cloud.complete(hook, *result)).await? == HookState::Over {
                    return Ok(Sent::TooLate);
                }
            }
        }
        Ok(Sent::Applied)
    }
}

//! Carries out the actions that the planner asks for.

use offramp_core::{
    account::{Group, HookResult},
    retire::{Action, Fact},
    seconds,
};

use super::Reconciler;
use crate::{Api, Members, Result};

impl Reconciler<'_> {
    pub(super) async fn execute(&mut self, action: &Action) -> Result<Fact> {
        let engine = self.engine;
        match action {
            Action::Heartbeat { hook, .. } => {
                return Ok(self.briefly(Api::Cloud, engine.cloud.heartbeat(hook)).await?.into());
            }
            Action::ReleaseHook(hook) => {
                return Ok(self
                    .briefly(Api::Cloud, engine.cloud.complete(hook, HookResult::Continue))
                    .await?
                    .into());
            }
            Action::WriteOnce(call) => return Ok(self.write_once(call).await.into()),
            Action::Store(store) => self.store.store(*store, &mut self.seen).await?,
            Action::StoreOther(record) => {
                let lease = self.lease()?;
                lease.check()?;
                let stored = engine.store_record((**record).clone()).await?;
                lease.surges().note(&stored);
                lease.store_surges().await?;
            }
            Action::FlushWarnings => {
                let warnings = self.store.events.extract_if(.., |event| event.warning).collect();
                futures::join!(
                    engine.write_events(warnings, engine.now() + seconds(1)),
                    self.store.ask_sweeper()
                );
            }
            Action::PatchNode(target, patch) => self.patch_node(target, patch).await?,
            Action::RemovePods { round, sending } => {
                self.removals.send(round.clone(), *sending, &mut self.seen).await
            }
            Action::SetDetached(pod, detached) => {
                engine
                    .within(Api::Cluster, seconds(4), engine.cluster.set_detached(pod, detached.as_ref()))
                    .await?
            }
            Action::RestoreReplicas { deployment, replicas } => {
                engine.cluster.scale_deployment(deployment, *replicas, None).await?
            }
            Action::TerminateThroughEc2 => {
                engine.cloud.terminate_instance(&self.store.record.instance).await?
            }
            Action::AwaitResize(old) => self.await_resize(old).await,
            Action::Unlock { store, keep_lease } => self.unlock(*store, *keep_lease).await?,
        }
        Ok(().into())
    }

    async fn await_resize(&self, old: &Group) {
        for pause in [0, 1, 2, 4] {
            self.engine.clock.sleep_until(self.engine.now() + seconds(pause)).await;
            let read = self.read_group(&old.name, Members::Without).await;
            if read.is_ok_and(|group| {
                group.is_none_or(|group| (group.desired, group.max) != (old.desired, old.max))
            }) {
                return;
            }
        }
    }
}

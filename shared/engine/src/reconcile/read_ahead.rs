//! Reads that the planner has announced. They run beside its other requests, so each saves a round trip.

use std::{pin::pin, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, Either, OptionFuture, Shared, join3, select},
};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{account::LifecycleHook, retire::Ahead, seconds};

use super::{Reconciler, pod_watch::PodList};
use crate::{Api, Result};

/// An older list of pods is made again.
const PODS_KEPT_FOR: SignedDuration = seconds(5);

type Read<'e, T> = Shared<BoxFuture<'e, T>>;

#[derive(Default, Clone)]
pub(super) struct ReadAhead<'e> {
    /// Of this group.
    hooks: Option<(String, Read<'e, Result<Vec<LifecycleHook>>>)>,
    /// Begun at this time.
    pods: Option<(Timestamp, Read<'e, Option<Arc<PodList>>>)>,
    /// It fills the engine's cache.
    target_groups: Option<Read<'e, ()>>,
}

impl ReadAhead<'_> {
    /// Keeps the reads going until the request is done.
    pub async fn beside<T>(self, request: impl Future<Output = T>) -> T {
        let hooks = OptionFuture::from(self.hooks.map(|(_, read)| read));
        let pods = OptionFuture::from(self.pods.map(|(_, read)| read));
        match select(pin!(request), join3(hooks, pods, OptionFuture::from(self.target_groups))).await {
            Either::Left((result, _)) => result,
            Either::Right((_, request)) => request.await,
        }
    }

    pub async fn take_hooks(&mut self, group: &str) -> Option<Result<Vec<LifecycleHook>>> {
        Some(self.hooks.take_if(|(name, _)| name == group)?.1.await)
    }

    /// What [`PodList::cached`] has answered, if it has been asked lately.
    pub async fn take_pods(&mut self, now: Timestamp) -> Option<Option<PodList>> {
        let (_, read) = self.pods.take().filter(|(at, _)| now < *at + PODS_KEPT_FOR)?;
        Some(read.await.map(Arc::unwrap_or_clone))
    }
}

impl Reconciler<'_> {
    pub(super) fn read_ahead(&mut self, what: Ahead) {
        let (engine, until) = (self.engine, self.seen.until);
        match what {
            Ahead::Hooks(group) => {
                let name = group.clone();
                let read = async move { engine.briefly(Api::Cloud, until, engine.reads.hooks(&name)).await };
                self.ahead.hooks = Some((group, read.boxed().shared()));
            }
            Ahead::TargetGroups => {
                self.ahead.target_groups = Some(engine.list_target_groups(true).map(drop).boxed().shared());
            }
            Ahead::Pods { node, cache } => {
                let read = async move { PodList::cached(engine, &node, cache).await.map(Arc::new) };
                self.ahead.pods = Some((engine.now(), read.boxed().shared()));
            }
        }
    }
}

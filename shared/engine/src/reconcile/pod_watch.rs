//! Lists a Node's pods and their PDBs once, and then keeps them current with watches.

use std::collections::BTreeSet;

use futures::{
    FutureExt, StreamExt,
    future::{join_all, try_join_all},
    stream::{self, BoxStream, SelectAll},
};
use jiff::{SignedDuration, Timestamp};
use offramp_core::retire::{Cache, NodePods, Observation};
use tokio::sync::Mutex;

use crate::{ApiError, ApiErrorKind, Change, Cluster, Engine, Feed, Result};

/// The most namespaces whose PDBs are listed separately. Beyond that, one list of all PDBs is cheaper.
const NAMESPACES_READ_APART: usize = 6;
/// Without watches, how often to list.
const POLL_EVERY: SignedDuration = SignedDuration::from_secs(1);

/// The merged watches, in which `None` marks the end of one of them.
type Changes = SelectAll<BoxStream<'static, Option<Change>>>;

#[derive(Default)]
pub(super) struct PodWatch {
    feeds: Vec<Feed>,
    /// The open watches. They are behind a lock only because streams are not `Sync`.
    changes: Option<Mutex<Changes>>,
}

impl PodWatch {
    /// Lists the pods from the API server's cache if that will do, and else consistently.
    pub async fn list(&mut self, cluster: &dyn Cluster, cache: Cache, seen: &mut Observation) -> Result<()> {
        let gone = || ApiError::cluster(ApiErrorKind::Conflict, "the node went before its pods were listed");
        let node = &seen.node()?.ok_or_else(gone)?.name;
        let cached = match cache {
            Cache::Never => None,
            _ => cluster.cached_pods_on(node).await.ok().filter(|it| cache.accepts(&it.items)),
        };
        let (listing, is_fresh) = match cached {
            Some(listing) => (listing, false),
            None => (cluster.pods_on(node).await?, true),
        };
        let mut pods = NodePods::new(listing.items, is_fresh);
        let mut feeds = vec![Feed::Pods { node: node.to_owned(), since: listing.version }];

        let to_evict = pods.iter().filter(|pod| pod.must_leave() && !pod.is_terminating());
        let namespaces: BTreeSet<_> = to_evict.map(|pod| Some(pod.name.namespace.clone())).collect();
        let scopes =
            if namespaces.len() > NAMESPACES_READ_APART { vec![None] } else { Vec::from_iter(namespaces) };
        let listings = join_all(scopes.iter().map(|namespace| cluster.pdbs(namespace.as_deref()))).await;
        for (namespace, listing) in scopes.into_iter().zip(listings) {
            match listing {
                Ok(listing) => {
                    pods.add_pdbs(listing.items);
                    feeds.push(Feed::Pdbs { namespace, since: listing.version });
                }
                Err(error) => {
                    tracing::warn!(fault = %error, "could not list PDBs");
                    pods.lacks_pdbs = true;
                }
            }
        }
        (*self, seen.pods) = (Self { feeds, changes: None }, pods);
        Ok(())
    }

    /// Waits for the next changes and applies them, or returns at the given time.
    pub async fn await_change(
        &mut self,
        engine: &Engine,
        until: Timestamp,
        seen: &mut Observation,
    ) -> Result<()> {
        let (cluster, clock) = (&*engine.cluster, &engine.clock);
        seen.pods.is_fresh = false;
        if self.changes.is_none() {
            let watches = try_join_all(self.feeds.iter().map(|feed| cluster.watch(feed.clone()))).await;
            let with_end = |watch: BoxStream<'static, Result<Change>>| {
                watch.map(Result::ok).chain(stream::iter([None])).boxed()
            };
            self.changes =
                watches.ok().map(|watches| stream::select_all(watches.into_iter().map(with_end)).into());
        }
        let mut received = Vec::new();
        if let Some(changes) = self.changes.as_mut().map(Mutex::get_mut) {
            let Ok(first) = tokio::time::timeout(clock.time_until(until), changes.next()).await else {
                return Ok(());
            };
            received.push(first.flatten());
            while let Some(Some(change)) = changes.next().now_or_never() {
                received.push(change);
            }
        }
        let Some(changes) =
            received.into_iter().collect::<Option<Vec<_>>>().filter(|changes| !changes.is_empty())
        else {
            clock.sleep_until(until.min(clock.now() + POLL_EVERY)).await;
            return self.list(cluster, Cache::Never, seen).await;
        };
        for change in changes {
            match change {
                Change::Pod(pod) => seen.pods.set_pod(*pod),
                Change::PodGone { uid } => seen.pods.remove_pod(&uid),
                Change::Pdb(pdb) => seen.pods.set_pdb(pdb),
                Change::PdbGone(name) => seen.pods.remove_pdb(&name),
            }
        }
        Ok(())
    }
}

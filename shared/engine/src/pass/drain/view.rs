//! A node's pods and their PDBs, listed once and then kept current by watches.

use std::collections::{BTreeMap, BTreeSet};

use futures::{
    FutureExt, StreamExt,
    future::{join_all, try_join_all},
    stream::{self, BoxStream, SelectAll},
};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    diagnosis::Surroundings,
    drain::{bounded, counts_as_healthy},
    objects::{Node, Pdb, Pod},
};

use crate::{Change, Clock, Cluster, Feed, Listing, Result};

/// With pods in more namespaces, one list of all PDBs is cheaper than one each.
const NAMESPACES_READ_APART: usize = 6;
/// Without watches, how often to list.
const POLL_EVERY: SignedDuration = SignedDuration::from_secs(1);

/// `None` marks the end of one of the watches.
type Changes = SelectAll<BoxStream<'static, Option<Change>>>;

/// When a list from the API server's cache will do. The view is then not fresh. A consistent list may have to
/// read every pod of the cluster from etcd.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cache {
    Never,
    /// To start evicting: evictions go by UID, and a watch brings the list up to date.
    IfOccupied,
    /// To see that nothing has arrived, where no release or termination rests on that.
    IfVacant,
}

pub(super) struct View {
    node: String,
    pods: BTreeMap<String, Pod>,
    /// Empty if they cannot be read. Evictions then go ahead blind, and the API server still judges each.
    pdbs: Vec<Pdb>,
    knows_pdbs: bool,
    feeds: Vec<Feed>,
    /// Behind a lock only because streams are not `Sync`.
    changes: Option<tokio::sync::Mutex<Changes>>,
    is_fresh: bool,
}

impl View {
    pub async fn read(cluster: &dyn Cluster, node: &str, cache: Cache) -> Result<Self> {
        let mut view = Self {
            node: node.to_owned(),
            pods: BTreeMap::new(),
            pdbs: Vec::new(),
            knows_pdbs: false,
            feeds: Vec::new(),
            changes: None,
            is_fresh: false,
        };
        let (listing, is_fresh) = Self::list(cluster, node, cache).await?;
        view.start_from(listing, cluster).await;
        view.is_fresh = is_fresh;
        Ok(view)
    }

    /// The node's pods, and whether the list is a fresh one.
    pub async fn list(cluster: &dyn Cluster, node: &str, cache: Cache) -> Result<(Listing<Pod>, bool)> {
        let cached = if cache == Cache::Never { None } else { cluster.cached_pods_on(node).await.ok() };
        let is_occupied = |listing: &Listing<Pod>| listing.items.iter().any(Pod::must_leave);
        match cached.filter(|listing| is_occupied(listing) == (cache == Cache::IfOccupied)) {
            Some(listing) => Ok((listing, false)),
            None => Ok((cluster.pods_on(node).await?, true)),
        }
    }

    pub async fn list_again(&mut self, cluster: &dyn Cluster) -> Result<()> {
        self.start_from(cluster.pods_on(&self.node).await?, cluster).await;
        self.is_fresh = true;
        Ok(())
    }

    async fn start_from(&mut self, listing: Listing<Pod>, cluster: &dyn Cluster) {
        self.pods = listing.items.into_iter().map(|pod| (pod.uid.clone(), pod)).collect();
        self.feeds = vec![Feed::Pods { node: self.node.clone(), since: listing.version }];
        self.changes = None;

        let to_evict = self.pods().filter(|pod| pod.must_leave() && !pod.is_terminating());
        let namespaces: BTreeSet<_> = to_evict.map(|pod| Some(pod.name.namespace.clone())).collect();
        let scopes =
            if namespaces.len() > NAMESPACES_READ_APART { vec![None] } else { Vec::from_iter(namespaces) };
        let listings = join_all(scopes.iter().map(|namespace| cluster.pdbs(namespace.as_deref()))).await;
        self.pdbs.clear();
        self.knows_pdbs = listings.iter().all(Result::is_ok);
        for (namespace, listing) in scopes.into_iter().zip(listings) {
            match listing {
                Ok(listing) => {
                    self.pdbs.extend(listing.items);
                    self.feeds.push(Feed::Pdbs { namespace, since: listing.version });
                }
                Err(fault) => tracing::warn!(%fault, "could not list PDBs"),
            }
        }
    }

    /// Nothing but a list has told us of these pods, and nothing has been done or awaited since.
    pub fn is_fresh(&self) -> bool {
        self.is_fresh
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values()
    }

    pub fn pdbs(&self) -> &[Pdb] {
        &self.pdbs
    }

    pub fn surroundings<'a>(
        &'a self,
        node: Option<&'a Node>,
        peers: &'a [Pod],
        now: Timestamp,
    ) -> Surroundings<'a> {
        Surroundings { node, pdbs: &self.pdbs, peers, now }
    }

    pub fn may_have_pdb(&self, pod: &Pod) -> bool {
        !self.knows_pdbs || self.pdbs.iter().any(|pdb| pdb.covers(pod))
    }

    /// Assumes what the watches are about to say, so that the next round does not ask again.
    pub fn now_stopping(&mut self, pod: &Pod, grace: SignedDuration, now: Timestamp) {
        self.is_fresh = false;
        if let Some(known) = self.pods.get_mut(&pod.uid) {
            known.stops_by = Some(now + bounded(grace));
        }
        for pdb in self.pdbs.iter_mut().filter(|pdb| pdb.covers(pod) && counts_as_healthy(pod)) {
            pdb.allowed = pdb.allowed.saturating_sub(1);
        }
    }

    /// Returns after the next changes, or at the given time.
    pub async fn await_change(
        &mut self,
        cluster: &dyn Cluster,
        clock: &Clock,
        until: Timestamp,
    ) -> Result<()> {
        self.is_fresh = false;
        if self.changes.is_none() {
            let watches = try_join_all(self.feeds.iter().map(|feed| cluster.watch(feed.clone()))).await;
            let marked = |watch: BoxStream<'static, Result<Change>>| {
                watch.map(Result::ok).chain(stream::iter([None])).boxed()
            };
            self.changes =
                watches.ok().map(|watches| stream::select_all(watches.into_iter().map(marked)).into());
        }
        let mut received = Vec::new();
        if let Some(changes) = self.changes.as_mut().map(tokio::sync::Mutex::get_mut) {
            let Ok(first) = tokio::time::timeout(clock.time_until(until), changes.next()).await else {
                return Ok(());
            };
            received.push(first.flatten());
            while let Some(Some(change)) = changes.next().now_or_never() {
                received.push(change);
            }
        }
        match received.into_iter().collect::<Option<Vec<_>>>().filter(|changes| !changes.is_empty()) {
            Some(changes) => changes.into_iter().for_each(|change| self.apply(change)),
            None => {
                clock.sleep_until(until.min(clock.now() + POLL_EVERY)).await;
                self.list_again(cluster).await?;
            }
        }
        Ok(())
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Pod(mut pod) => {
                // The watch may still be behind an eviction that was accepted.
                pod.stops_by = pod.stops_by.or(self.pods.get(&pod.uid).and_then(|known| known.stops_by));
                self.pods.insert(pod.uid.clone(), *pod);
            }
            Change::PodGone { uid } => drop(self.pods.remove(&uid)),
            Change::Pdb(pdb) => {
                self.pdbs.retain(|known| known.name != pdb.name);
                self.pdbs.push(pdb);
            }
            Change::PdbGone(name) => self.pdbs.retain(|known| known.name != name),
        }
    }
}

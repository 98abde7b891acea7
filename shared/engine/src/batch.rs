//! Merges the reads of reconciles that run side by side, so that calls do not grow with the batch.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared, WeakShared},
};
use offramp_core::{
    InstanceId,
    aws::{ClusterState, Group, Instance, LifecycleHook, Member},
    kubernetes::{Node, OwnerSpec, Volume, WorkloadRef},
    policy::{Policy, pause::Pause},
    roll::Roll,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Cloud, Cluster, Members, Result};

/// How long a cluster that was seen active is not checked again. A late deletion only keeps PDBs in force that long.
const STAYS_ACTIVE_FOR: Duration = Duration::from_secs(10);

/// How long a read waits for others to share its call.
const GATHER_FOR: Duration = Duration::from_millis(2);
/// The same for a reconcile that is in no hurry.
const GATHER_PATIENTLY_FOR: Duration = Duration::from_millis(500);
const OWNERS_AT_ONCE: usize = 16;

type SharedRead<V> = BoxFuture<'static, Result<Arc<Vec<V>>>>;
type Fetch<K, V> = Arc<dyn Fn(Vec<K>) -> BoxFuture<'static, Result<Vec<V>>> + Send + Sync>;
/// The keys of the next call, and its answer. That is held weakly, so a read whose callers have all gone is dropped.
type Gathering<K, V> = Arc<Mutex<Option<(BTreeSet<K>, WeakShared<SharedRead<V>>)>>>;

/// One call shared by concurrent reads. It is sent only after all have asked, so each answer is fresh.
pub struct Batcher<K, V> {
    gathering: Gathering<K, V>,
    gather_for: Duration,
    fetch: Fetch<K, V>,
}

impl<K: Ord + Send + 'static, V: Clone + Send + Sync + 'static> Batcher<K, V> {
    pub fn new<P, F>(port: &Arc<P>, fetch: fn(Arc<P>, Vec<K>) -> F) -> Self
    where
        P: ?Sized + Send + Sync + 'static,
        F: Future<Output = Result<Vec<V>>> + Send + 'static,
    {
        let port = port.clone();
        Self {
            gathering: Gathering::default(),
            gather_for: GATHER_FOR,
            fetch: Arc::new(move |keys| fetch(port.clone(), keys).boxed()),
        }
    }

    fn join(&self, key: K) -> Shared<SharedRead<V>> {
        let mut gathering = self.gathering.lock();
        if let Some((keys, answer)) = &mut *gathering
            && let Some(answer) = answer.upgrade()
        {
            keys.insert(key);
            return answer;
        }
        let (slot, fetch, gather_for) = (self.gathering.clone(), self.fetch.clone(), self.gather_for);
        let answer = async move {
            tokio::time::sleep(gather_for).await;
            let gathered = slot.lock().take();
            fetch(gathered.into_iter().flat_map(|(keys, _)| keys).collect()).await.map(Arc::new)
        };
        let answer = answer.boxed().shared();
        *gathering = answer.downgrade().map(|weak| (BTreeSet::from([key]), weak));
        answer
    }

    pub async fn find(&self, key: K, is_it: impl Fn(&V) -> bool) -> Result<Option<V>> {
        Ok(self.join(key).await?.iter().find(|value| is_it(value)).cloned())
    }
}

pub(crate) struct Reads {
    instances: Batcher<InstanceId, Instance>,
    members: Batcher<InstanceId, Member>,
    groups: Batcher<String, Group>,
    hooks: Batcher<String, (String, Result<Vec<LifecycleHook>>)>,
    cluster_state: Batcher<(), ClusterState>,
    seen_active_at: Mutex<Option<Instant>>,
    policy: Batcher<(), Policy>,
    pauses: Batcher<(), Pause>,
    rolls: Batcher<(), Roll>,
    pinned_volumes: Batcher<(), Volume>,
    nodes: Batcher<(), Node>,
    cordoned_nodes: Batcher<(), Node>,
    owners: Batcher<WorkloadRef, (WorkloadRef, Result<OwnerSpec>)>,
}

impl Reads {
    pub fn over(cloud: &Arc<dyn Cloud>, cluster: &Arc<dyn Cluster>) -> Self {
        Self {
            seen_active_at: Mutex::default(),
            policy: Batcher::new(cluster, |cluster, _| async move { Ok(vec![cluster.policy().await?]) }),
            pauses: Batcher::new(cluster, |cluster, _| async move { cluster.pauses().await }),
            rolls: Batcher::new(cluster, |cluster, _| async move { cluster.rolls().await }),
            pinned_volumes: Batcher::new(cluster, |cluster, _| async move { cluster.pinned_volumes().await }),
            nodes: Batcher::new(cluster, |cluster, _| async move { cluster.nodes(None).await }),
            cordoned_nodes: Batcher::new(cluster, |cluster, _| async move { cluster.cordoned_nodes().await }),
            owners: Batcher::new(cluster, |cluster, owners: Vec<WorkloadRef>| async move {
                let each: Vec<_> = owners
                    .iter()
                    .map(|owner| cluster.owner(owner).map(|spec| (owner.clone(), spec)))
                    .collect();
                Ok(futures::stream::iter(each).buffer_unordered(OWNERS_AT_ONCE).collect().await)
            }),
            instances: Batcher::new(cloud, |cloud, ids| async move { cloud.instances(&ids).await }),
            members: Batcher::new(cloud, |cloud, ids| async move { cloud.members(&ids).await }),
            groups: Batcher::new(cloud, |cloud, names| async move {
                cloud.groups(&names, Members::Without).await
            }),
            hooks: Batcher::new(cloud, |cloud, groups: Vec<String>| async move {
                let each = groups.iter().map(|group| cloud.hooks(group).map(|hooks| (group.clone(), hooks)));
                Ok(futures::future::join_all(each).await)
            }),
            cluster_state: Batcher::new(
                cloud,
                |cloud, _| async move { Ok(vec![cloud.cluster_state().await?]) },
            ),
        }
    }

    /// Has the reads of instances and groups wait longer for others.
    pub fn patient(mut self) -> Self {
        self.instances.gather_for = GATHER_PATIENTLY_FOR;
        self.members.gather_for = GATHER_PATIENTLY_FOR;
        self.groups.gather_for = GATHER_PATIENTLY_FOR;
        self
    }

    pub async fn instance(&self, id: &InstanceId) -> Result<Option<Instance>> {
        self.instances.find(id.clone(), |instance| instance.id == *id).await
    }

    pub async fn member(&self, id: &InstanceId) -> Result<Option<Member>> {
        self.members.find(id.clone(), |member| member.id == *id).await
    }

    /// Reads a group without its members.
    pub async fn group(&self, name: &str) -> Result<Option<Group>> {
        self.groups.find(name.to_owned(), |group| group.name == name).await
    }

    pub async fn hooks(&self, group: &str) -> Result<Vec<LifecycleHook>> {
        let found = self.hooks.find(group.to_owned(), |(name, _)| name == group).await?;
        found.map_or(Ok(Vec::new()), |(_, hooks)| hooks)
    }

    pub async fn policy(&self) -> Result<Policy> {
        Ok(self.policy.find((), |_| true).await?.unwrap_or_default())
    }

    pub async fn pauses(&self) -> Result<Arc<Vec<Pause>>> {
        self.pauses.join(()).await
    }

    pub async fn rolls(&self) -> Result<Arc<Vec<Roll>>> {
        self.rolls.join(()).await
    }

    pub async fn pinned_volumes(&self) -> Result<Arc<Vec<Volume>>> {
        self.pinned_volumes.join(()).await
    }

    pub async fn nodes(&self) -> Result<Arc<Vec<Node>>> {
        self.nodes.join(()).await
    }

    pub async fn cordoned_nodes(&self) -> Result<Arc<Vec<Node>>> {
        self.cordoned_nodes.join(()).await
    }

    pub async fn owner(&self, owner: &WorkloadRef) -> Result<OwnerSpec> {
        let found = self.owners.find(owner.clone(), |(asked, _)| asked == owner).await?;
        found.map_or(Ok(OwnerSpec::default()), |(_, spec)| spec)
    }

    /// Whether EKS reports the cluster as deleting or gone. It is `false` if EKS cannot be asked.
    pub async fn cluster_is_deleting(&self) -> bool {
        let seen_active_at = || self.seen_active_at.lock();
        if seen_active_at().is_some_and(|at| at.elapsed() < STAYS_ACTIVE_FOR) {
            return false;
        }
        let state = self.cluster_state.find((), |_| true).await;
        *seen_active_at() = matches!(state, Ok(Some(ClusterState::Active))).then(Instant::now);
        matches!(state, Ok(Some(ClusterState::Deleting | ClusterState::Gone)))
    }
}

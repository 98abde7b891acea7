//! What a sweep reads. No request is made per node, and pods are listed only if something needs them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::Ordering,
};

use futures::{StreamExt, future::OptionFuture, join, stream};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    InstanceId,
    account::{Group, InstanceStatus},
    blocker::Blocker,
    fleet::{Inventory, Machines, Needs, PinnedVolumes, PodCensus, Reach, Readings, other_drains},
    objects::Pod,
    seconds,
};

use super::{GROUPS_AT_ONCE, Rolls};
use crate::{Api, ApiError, ApiErrorKind, Engine, Members, Result};

const UNKNOWN_WORK: &str = "an update, for all that could be read";
const NODES_READ_APART: usize = 20;
/// How long a sweep waits out AWS's throttling, for all groups together.
const THROTTLED_FOR: SignedDuration = seconds(6);

type InstanceStatuses = BTreeMap<InstanceId, InstanceStatus>;

impl Engine {
    /// Returns what it could read even on a fault, since the groups alone are enough to recover hooks.
    pub(super) async fn read_account(&self, limit: SignedDuration) -> (Inventory, Option<ApiError>) {
        let mut inventory = Inventory::default();
        let read = async {
            let mut first_error = None;
            for tag in self.scope.search_tags() {
                let (groups, instances) =
                    join!(self.cloud.groups_tagged(&tag), self.cloud.instances_tagged(&tag));
                first_error = first_error.or(groups.as_ref().err().or(instances.as_ref().err()).cloned());
                inventory
                    .groups
                    .extend(groups.into_iter().flatten().map(|group| (group.name.clone(), group)));
                inventory
                    .instances
                    .extend(instances.into_iter().flatten().map(|instance| (instance.id.clone(), instance)));
            }
            first_error.map_or(Ok(()), Err)?;
            // The tag may be on a group and not on its instances, or the other way round.
            let members = inventory.groups.values().flat_map(|group| &group.members);
            let untagged: Vec<_> =
                members.map(|m| m.id.clone()).filter(|id| !inventory.instances.contains_key(id)).collect();
            // A machine that is off may still wait in a hook.
            let names = inventory.instances.values().filter_map(|instance| instance.group());
            let names: BTreeSet<_> =
                names.filter(|name| !inventory.groups.contains_key(*name)).map(str::to_owned).collect();
            let names = Vec::from_iter(names);
            let (instances, groups) =
                join!(self.cloud.instances(&untagged), self.cloud.groups(&names, Members::With));
            inventory.groups.extend(groups?.into_iter().map(|group| (group.name.clone(), group)));
            inventory
                .instances
                .extend(instances?.into_iter().map(|instance| (instance.id.clone(), instance)));
            Ok(())
        };
        let error = self.within(Api::Cloud, limit, read).await.err();
        (inventory, error)
    }

    /// A reading that fails holds up only the decisions that depend on it.
    pub(super) async fn optional<T>(
        &self,
        what: &str,
        limit: SignedDuration,
        is_needed: bool,
        read: impl Future<Output = Result<T>>,
    ) -> Option<T> {
        if !is_needed {
            return None;
        }
        let read = self.within(Api::Cluster, limit, read).await;
        read.inspect_err(|error| tracing::warn!(fault = %error, "the sweep goes on without {what}")).ok()
    }

    /// They cover the whole region and take as long as the instances do, so they need not wait for those.
    /// `None`: the last look did not need them.
    pub(super) async fn read_instance_statuses_ahead(
        &self,
        limit: SignedDuration,
    ) -> Option<Option<InstanceStatuses>> {
        let is_likely = self.needed_instance_statuses.load(Ordering::Relaxed);
        OptionFuture::from(is_likely.then(|| self.read_instance_statuses(limit))).await
    }

    /// `None` if they are not needed, or cannot be read.
    pub(super) async fn instance_statuses_for(
        &self,
        machines: &Machines<'_>,
        read_ahead: Option<Option<InstanceStatuses>>,
        limit: SignedDuration,
    ) -> Option<InstanceStatuses> {
        let is_needed = Needs::instance_statuses(machines);
        self.needed_instance_statuses.store(is_needed, Ordering::Relaxed);
        match read_ahead {
            _ if !is_needed => None,
            Some(read) => read,
            None => self.read_instance_statuses(limit).await,
        }
    }

    async fn read_instance_statuses(&self, limit: SignedDuration) -> Option<InstanceStatuses> {
        let read = self.cloud.instance_statuses(None);
        let all = self.optional("EC2's status checks and events", limit, true, read).await?;
        Some(all.into_iter().map(|status| (status.id.clone(), status)).collect())
    }

    pub(super) async fn read_what_is_needed(
        &self,
        inventory: &Inventory,
        machines: &Machines<'_>,
        needs: Needs<'_>,
        Rolls { all: rolls, just_started, .. }: &Rolls,
        reach: Reach,
        limit: SignedDuration,
    ) -> Readings {
        let is_whole = reach == Reach::Sweep;

        let is_rolled = |group: &str| rolls.iter().any(|roll| roll.is_at_work_on(group));

        let census = async {
            let mut census = PodCensus::default();
            self.cluster.survey_pods(&mut census.counter(machines, self.now())).await?;
            Ok(census)
        };
        let (until, patience) = (self.now() + limit, self.now() + (limit / 3).min(THROTTLED_FOR));
        let failed_groups = &needs.failed_groups;
        let of_group = |group| async move {
            let group: &Group = group;
            if let Some(templates) = just_started.get(&group.name) {
                return (group.name.clone(), None, Some(templates.clone()));
            }
            let read = async {
                let is_watched = is_rolled(&group.name) || failed_groups.contains(&group.name);
                let templates = is_watched.then(|| self.cloud.launch_templates(group));
                let (other_work, templates) =
                    join!(self.other_work_on(group, patience), OptionFuture::from(templates));
                Ok((group.name.clone(), other_work, templates.and_then(Result::ok)))
            };
            let what = format!("group {}", group.name);
            let read = self.optional(&what, until.duration_since(self.now()), true, read).await;
            read.unwrap_or((group.name.clone(), Some(UNKNOWN_WORK), None))
        };
        let mut of_groups: Vec<_> = needs.groups.iter().copied().map(of_group).collect();
        // If time runs out, it is not the same groups that go unread each minute.
        let first =
            (self.now().as_second() / 60).unsigned_abs() as usize * GROUPS_AT_ONCE % of_groups.len().max(1);
        of_groups.rotate_left(first);
        let volumes = needs.volumes.then(|| self.within(Api::Cluster, limit, self.read_pinned_volumes()));
        let pauses = needs.pauses.then(|| self.within(Api::Cluster, limit, self.cluster.pauses()));
        let shifts = needs.zonal_shifts.then(|| self.read_zonal_shifts(inventory, limit));
        let (
            pods,
            pending_pods,
            pools,
            held_pods,
            volumes,
            of_groups,
            pauses,
            gates,
            zonal_shifts,
            launch_templates,
            pods_on_new_nodes,
        ) = join!(
            self.optional("the pods", limit, needs.pods, census),
            self.optional("the pending pods", limit, needs.pending_pods, self.cluster.pending_pods()),
            self.optional("Karpenter's NodePools", limit, needs.node_pools, self.cluster.node_pools()),
            self.optional("other drains", limit, is_whole, self.read_held_pods(machines)),
            OptionFuture::from(volumes),
            stream::iter(of_groups).buffer_unordered(GROUPS_AT_ONCE).collect::<Vec<_>>(),
            OptionFuture::from(pauses),
            self.read_gates(needs.gates, limit),
            OptionFuture::from(shifts),
            OptionFuture::from(
                is_whole.then(|| self.read_templates_for_drift(inventory, machines, is_rolled, limit))
            ),
            self.read_pods_on_new_nodes(machines, rolls, limit),
        );
        let mut readings = Readings {
            pods,
            pending_pods,
            pools,
            volumes: volumes.map(|read| read.map_err(|error| error.message)),
            held_pods: other_drains::outside_zonal_shifts(held_pods, machines, zonal_shifts.as_ref()),
            pauses: pauses.map(|read| read.map_err(|error| error.message)),
            gates,
            zonal_shifts,
            launch_templates: launch_templates.unwrap_or_default(),
            pods_on_new_nodes,
            ..Readings::default()
        };
        for (name, other_work, templates) in of_groups {
            readings.launch_templates.extend(templates.map(|templates| (name.clone(), templates)));
            readings.other_work.insert(name, other_work);
        }
        readings
    }

    async fn read_pinned_volumes(&self) -> Result<PinnedVolumes> {
        let mut pinned =
            PinnedVolumes { volumes: self.cluster.pinned_volumes().await?, ..PinnedVolumes::default() };
        for namespace in
            pinned.volumes.iter().map(|volume| volume.claim.namespace.clone()).collect::<BTreeSet<_>>()
        {
            pinned.add_claims_of(&self.cluster.pods_in(&namespace).await?);
        }
        Ok(pinned)
    }

    /// What else is replacing the group's instances. No answer holds the whole group back until the next sweep,
    /// so throttling is waited out until `patience`.
    async fn other_work_on(&self, group: &Group, patience: Timestamp) -> Option<&'static str> {
        loop {
            let (is_busy, work) = match group.node_group() {
                Some(node_group) => (self.cloud.is_node_group_busy(node_group).await, "an EKS update"),
                None => (self.cloud.is_refreshing(&group.name).await, "an instance refresh"),
            };
            match is_busy {
                Ok(is_busy) => return is_busy.then_some(work),
                Err(error) if error.kind == ApiErrorKind::Busy && self.now() < patience => {
                    self.clock.sleep_until(self.now() + seconds(1)).await;
                }
                Err(error) => {
                    tracing::warn!(fault = %error, group = group.name, "the sweep starts nothing in this group");
                    return Some(UNKNOWN_WORK);
                }
            }
        }
    }

    /// Pods that can never be evicted from nodes that someone else has cordoned.
    async fn read_held_pods(&self, machines: &Machines<'_>) -> Result<BTreeMap<String, Vec<Blocker>>> {
        let cordoned = other_drains::cordoned_nodes(machines);
        let mut held: BTreeMap<String, Vec<Blocker>> = BTreeMap::new();
        if cordoned.is_empty() {
            return Ok(held);
        }
        let pdbs = self.cluster.pdbs(None).await?.items;
        let namespaces = other_drains::namespaces_to_read(&pdbs);
        let mut pods = Vec::new();
        // A namespace can hold a DaemonSet's pod for every node, so a few nodes are cheaper to ask about.
        if cordoned.len() <= NODES_READ_APART && !namespaces.is_empty() {
            for name in &cordoned {
                pods.extend(self.cluster.pods_on(name).await?.items);
            }
        } else {
            for namespace in namespaces {
                let is_on_cordoned =
                    |pod: &Pod| pod.node.as_ref().is_some_and(|node| cordoned.contains(node));
                pods.extend(self.cluster.pods_in(namespace).await?.into_iter().filter(is_on_cordoned));
            }
        }
        let mut peers_by_namespace = BTreeMap::new();
        for pod in &pods {
            let namespace = &pod.name.namespace;
            if other_drains::needs_peers(pod, &pdbs, self.now())
                && !peers_by_namespace.contains_key(namespace)
            {
                let mut peers = self.cluster.pods_in(namespace).await?;
                peers.retain(|peer| !peer.ready);
                peers_by_namespace.insert(namespace, peers);
            }
            let peers = peers_by_namespace.get(namespace).map_or(&[][..], Vec::as_slice);
            let blocker = other_drains::lasting_blocker(pod, &pdbs, peers, self.now());
            if let Some((node, blocker)) = pod.node.clone().zip(blocker) {
                held.entry(node).or_default().push(blocker);
            }
        }
        Ok(held)
    }
}

//! What a sweep reads. No request is made per node, and pods are listed only if something needs them.

use std::collections::{BTreeMap, BTreeSet};

use futures::{
    FutureExt, StreamExt,
    future::{OptionFuture, join_all},
    join, stream,
};
use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    InstanceId,
    aws::{Group, InstanceStatus},
    fleet::{Inventory, Machines, Needs, PinnedVolumes, PodCensus, Readings, other_drains},
    kubernetes::Pod,
    record::blocker::Blocker,
    roll::Roll,
    seconds,
};

use super::GROUPS_AT_ONCE;
use crate::{Api, ApiError, ApiErrorKind, Engine, Members, Result};

const UNKNOWN_WORK: &str = "an update, for all that could be read";
const NODES_READ_APART: usize = 20;
/// How long a sweep waits out AWS's throttling, for all groups together.
const THROTTLED_FOR: SignedDuration = seconds(6);
/// How long a sweep waits for the launch templates. Those that it has not read are left to the next.
const TEMPLATES_READ_WITHIN: SignedDuration = seconds(6);

impl Engine {
    /// Reads the groups and instances. Returns what it read even on an error, as groups suffice to recover hooks.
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

    /// Returns a reading if it is needed and succeeds. A failure holds up only the decisions that depend on it.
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

    /// Reads EC2's status checks and events. Returns `None` if they are not needed, or cannot be read.
    pub(super) async fn read_instance_statuses(
        &self,
        machines: &Machines<'_>,
        limit: SignedDuration,
    ) -> Option<BTreeMap<InstanceId, InstanceStatus>> {
        let (is_needed, read) = (Needs::instance_statuses(machines), self.cloud.instance_statuses(None));
        let all = self.optional("EC2's status checks and events", limit, is_needed, read).await?;
        Some(all.into_iter().map(|status| (status.id.clone(), status)).collect())
    }

    pub(super) async fn read_what_is_needed(
        &self,
        inventory: &Inventory,
        machines: &Machines<'_>,
        needs: Needs<'_>,
        rolls: &[Roll],
        limit: SignedDuration,
    ) -> Readings {
        let census = async {
            let mut census = PodCensus::default();
            self.cluster.survey_pods(&mut census.counter(machines, self.now())).await?;
            Ok(census)
        };
        let (until, patience) = (self.now() + limit, self.now() + (limit / 3).min(THROTTLED_FOR));
        let of_group = |group| async move {
            let group: &Group = group;
            let (what, read) = (format!("group {}", group.name), self.other_work_on(group, patience).map(Ok));
            let work = self.optional(&what, until.duration_since(self.now()), true, read).await;
            (group.name.clone(), work.unwrap_or(Some(UNKNOWN_WORK)))
        };
        // All at once, so that they share one call.
        let templates = needs.templates.iter().map(|group| async move {
            let (what, read) =
                (format!("the templates of {}", group.name), self.cloud.launch_templates(group));
            Some((
                group.name.clone(),
                self.optional(&what, limit.min(TEMPLATES_READ_WITHIN), true, read).await?,
            ))
        });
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
            other_work,
            pauses,
            gates,
            zonal_shifts,
            launch_templates,
            pods_on_new_nodes,
            claimed_pools,
        ) = join!(
            self.optional("the pods", limit, needs.pods, census),
            self.optional("the pending pods", limit, needs.pending_pods, self.cluster.pending_pods()),
            self.optional("Karpenter's NodePools", limit, needs.node_pools, self.cluster.node_pools()),
            self.optional("other drains", limit, needs.held_pods, self.read_held_pods(machines)),
            OptionFuture::from(volumes),
            stream::iter(of_groups).buffer_unordered(GROUPS_AT_ONCE).collect(),
            OptionFuture::from(pauses),
            self.read_gates(needs.gates, limit),
            OptionFuture::from(shifts),
            join_all(templates),
            self.read_pods_on_new_nodes(machines, rolls, limit),
            self.optional(
                "Karpenter's NodeClaims",
                limit,
                true,
                self.read_pools_in_use(&needs.claimed_pools, &needs.drifting_pools)
            ),
        );
        Readings {
            pods,
            pending_pods,
            pools,
            volumes: volumes.map(|read| read.map_err(|error| error.message)),
            held_pods: other_drains::outside_zonal_shifts(held_pods, machines, zonal_shifts.as_ref()),
            pauses: pauses.map(|read| read.map_err(|error| error.message)),
            gates,
            zonal_shifts,
            other_work,
            launch_templates: launch_templates.into_iter().flatten().collect(),
            pods_on_new_nodes,
            claimed_pools: claimed_pools.unwrap_or_default(),
            ..Readings::default()
        }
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

    /// Returns what else is replacing the group's instances. A failed read holds the whole group back until the next
    /// sweep, so throttling is waited out until `patience`.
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

    /// Returns the blockers of pods that can never be evicted from nodes that someone else has cordoned.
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

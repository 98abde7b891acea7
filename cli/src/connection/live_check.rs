//! Reads from a cluster what a check of its nodes needs.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::Result;
use futures::future::try_join_all;
use offramp_core::{
    InstanceId, Timestamp,
    fleet::Preview,
    kubernetes::{Node, Pdb, Pod, Volume},
    policy::{Policy, pause::Pause},
    roll::Roll,
};
use offramp_engine::Cluster;

use super::{errors::FORBIDDEN, session::Session};
use crate::{
    check::{DrainCheck, Elsewhere, GroupInventory, Report, Storage, groups},
    input::owners::{Owners, Part, TARGET_GROUP_BINDING, is_read_whole},
    terminal::Terminal,
};

/// The most nodes whose pods are listed node by node. For more, one list of all pods is the lighter load.
const FEW_NODES: usize = 20;
/// The most namespaces whose owners are listed one namespace at a time.
const FEW_NAMESPACES: usize = 5;
/// Up to this many nodes, all pods are listed to see how much room each has.
const SMALL_CLUSTER: usize = 200;
pub const VOLUMES_UNCHECKED: &str = "volumes could not be checked, as you may not list persistentvolumes; \
                                     `offramp manifest | kubectl apply -f -` adds that to offramp-viewer";

/// What is read for a check of some nodes.
pub struct NodeSurroundings<'s> {
    all_nodes: &'s [Node],
    pods: Cow<'s, [Pod]>,
    pdbs: Vec<Pdb>,
    /// The bound volumes. `None` if the caller may not list them.
    volumes: Option<Vec<Volume>>,
    owners: Owners,
}

pub async fn report(
    session: &Session,
    nodes: &[&Node],
    policy: &Policy,
    inventory: &GroupInventory,
) -> Result<Report> {
    Ok(NodeSurroundings::read(session, nodes).await?.report(nodes, policy, inventory))
}

impl<'s> NodeSurroundings<'s> {
    pub async fn read(session: &'s Session, nodes: &[&Node]) -> Result<Self> {
        let all_nodes = session.nodes().await?;
        let (pods, pdbs, volumes) = futures::try_join!(
            pods_around(session, nodes, all_nodes.len()),
            session.cluster.pdbs(None),
            bound_volumes(session)
        )?;
        let owners = owners_on(session, nodes, &pods).await?;
        Ok(Self { all_nodes, pods, pdbs: pdbs.items, volumes, owners })
    }

    pub fn pods(&self) -> &[Pod] {
        &self.pods
    }

    pub fn report(&self, nodes: &[&Node], policy: &Policy, inventory: &GroupInventory) -> Report {
        let volumes = self.volumes.as_deref().unwrap_or_default();
        let check = DrainCheck {
            pods: &self.pods,
            pdbs: &self.pdbs,
            storage: Storage::new(volumes, self.all_nodes),
            elsewhere: Elsewhere { nodes: self.all_nodes, owners: Some(&self.owners), volumes },
            policy,
            inventory,
            now: Timestamp::now(),
        };
        let mut report = check.check(nodes);
        report.assumed = report.assumed.map(|it| {
            format!(
                "{it}, which could not be listed; `offramp manifest | kubectl apply -f -` lets offramp-viewer"
            )
        });
        if self.volumes.is_none() {
            report.lacks(VOLUMES_UNCHECKED);
        }
        report
    }

    /// Returns a preview, which is valid only for the machines whose nodes were among those to check.
    pub fn preview<'a>(&self, policy: &'a Policy, pauses: &[Pause]) -> Preview<'a> {
        let volumes = self.volumes.as_deref().unwrap_or_default();
        Preview::new(Timestamp::now(), policy, self.all_nodes, &self.pods, volumes, pauses)
    }
}

/// Reads the owners of these nodes' pods and their load balancers, as far as the caller may list them.
async fn owners_on(session: &Session, nodes: &[&Node], pods: &[Pod]) -> offramp_engine::Result<Owners> {
    let names: BTreeSet<_> = nodes.iter().map(|node| &node.name).collect();
    let leaving =
        pods.iter().filter(|pod| pod.must_leave() && pod.node.as_ref().is_some_and(|it| names.contains(it)));
    let mut kinds = BTreeMap::<_, BTreeSet<&str>>::new();
    for pod in leaving {
        let owner = pod
            .owner
            .as_ref()
            .filter(|it| is_read_whole(&it.kind))
            .map(|it| (&*pod.owner_api_version, &*it.kind));
        for kind in owner.into_iter().chain([("elbv2.k8s.aws/v1beta1", TARGET_GROUP_BINDING)]) {
            kinds.entry(kind).or_default().insert(&pod.name.namespace);
        }
    }
    let mut owners = Owners::default();
    owners.extend(
        try_join_all(kinds.iter().map(|(kind, namespaces)| parts(session, *kind, namespaces)))
            .await?
            .into_iter()
            .flatten(),
    );
    let services = parts(session, ("v1", "Service"), &owners.namespaces_with_ip_targets()).await?;
    owners.extend(services);
    owners.none_may_overlap = session.cluster.lacks_start_new_first().await?;
    Ok(owners)
}

/// Lists the objects of one kind, in at least these namespaces.
async fn parts(
    session: &Session,
    (version, kind): (&str, &str),
    namespaces: &BTreeSet<&str>,
) -> offramp_engine::Result<Vec<Part>> {
    let scopes = match namespaces.len() > FEW_NAMESPACES {
        true => vec![None],
        false => namespaces.iter().copied().map(Some).collect(),
    };
    let read = |mut object: serde_json::Value| {
        // In the API's own lists, only the list has a kind.
        object.as_object_mut()?.insert("kind".into(), kind.into());
        Part::of(kind, &object).ok().flatten()
    };
    let lists =
        scopes.into_iter().map(|namespace| session.cluster.visible_objects(version, kind, namespace, read));
    Ok(try_join_all(lists).await?.into_iter().flatten().collect())
}

/// Returns the bound volumes, or `None` if the caller may not list them.
pub async fn bound_volumes(session: &Session) -> offramp_engine::Result<Option<Vec<Volume>>> {
    match session.cluster.bound_volumes().await {
        Err(error) if error.status == FORBIDDEN => Ok(None),
        volumes => volumes.map(Some),
    }
}

/// Lists at least the pods on these nodes, the unscheduled ones, and all of each namespace that has a pod to move.
async fn pods_around<'s>(
    session: &'s Session,
    nodes: &[&Node],
    cluster_size: usize,
) -> offramp_engine::Result<Cow<'s, [Pod]>> {
    let cluster = &session.cluster;
    if nodes.len() > FEW_NODES || cluster_size <= SMALL_CLUSTER {
        return session.pods().await.map(Cow::Borrowed);
    }
    let on_nodes = try_join_all(nodes.iter().map(|node| cluster.pods_on(&node.name)));
    let (on_nodes, mut pods) = futures::try_join!(on_nodes, cluster.pending_pods())?;
    pods.extend(on_nodes.into_iter().flat_map(|listing| listing.items));
    let to_move = pods.iter().filter(|pod| pod.must_leave() && pod.node.is_some());
    let namespaces: BTreeSet<_> = to_move.map(|pod| pod.name.namespace.clone()).collect();
    let of_namespaces = try_join_all(namespaces.iter().map(|namespace| cluster.pods_in(namespace))).await?;
    pods.retain(|pod| !namespaces.contains(&pod.name.namespace));
    Ok(pods.into_iter().chain(of_namespaces.into_iter().flatten()).collect())
}

/// Returns the group's nodes, and whether some may be missing. It tries labels, then AWS, then Offramp's records.
pub async fn members<'a>(
    session: &Session,
    group: &str,
    nodes: &'a [Node],
    terminal: &Terminal,
) -> Result<(Vec<&'a Node>, bool)> {
    let labelled = groups::labelled(group, nodes);
    if !labelled.is_empty() {
        return Ok((labelled, false));
    }
    let (ids, partial) = match members_in_aws(session, group).await {
        Ok(ids) => (ids, false),
        Err(why) => {
            terminal.warn(format!("going by Offramp's records, which may not cover all of {group}: {why}"));
            (members_on_record(session, group).await?, true)
        }
    };
    let is_member = |node: &&Node| node.instance.as_ref().is_some_and(|id| ids.contains(id));
    Ok((nodes.iter().filter(is_member).collect(), partial))
}

async fn members_in_aws(session: &Session, group: &str) -> Result<BTreeSet<InstanceId>> {
    let (account, cluster) = session.account().await?;
    Ok(account.find_group(group, cluster).await?.members.into_iter().map(|member| member.id).collect())
}

async fn members_on_record(session: &Session, group: &str) -> Result<BTreeSet<InstanceId>> {
    let mut ids = BTreeSet::new();
    if !session.cluster.is_installed().await? {
        return Ok(ids);
    }
    let (records, rolls) = futures::try_join!(session.cluster.retirements(), session.cluster.rolls())?;
    for record in records.into_iter().filter(|record| record.status.group.as_deref() == Some(group)) {
        ids.extend(record.status.capacity.and_then(|capacity| capacity.replacement));
        ids.insert(record.instance);
    }
    let is_its = |roll: &Roll| roll.pool().name == group || roll.spec.pool().name == group;
    let rolled = rolls.into_iter().filter(is_its).flat_map(|roll| roll.status.instances);
    ids.extend(rolled.map(|instance| instance.id));
    Ok(ids)
}

//! Makes the reads that the planner asks for.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::OptionFuture, join, try_join};
use offramp_core::{
    account::{Group, Instance},
    objects::{Host, ObjectName, Pod, Volume},
    retire::{Account, Caller, Fact, LocalClaims, Need},
    seconds,
    summary::{FLEET_LEASE, FleetSummary},
};
use tokio::time::timeout;

use super::{Reconciler, nodes, workloads};
use crate::{Api, Members, Result};

/// How long the other reads of a wake-up wait to see whether its record still needs them.
const HEAD_START: Duration = Duration::from_millis(300);

impl Reconciler<'_> {
    pub(super) async fn read(&mut self, need: &Need) -> Result<Fact> {
        let (engine, id) = (self.engine, &self.store.record.instance);
        let (cluster, cloud) = (&*engine.cluster, &*engine.cloud);
        Ok(match need {
            Need::RecordAndAccount { hook_group } => {
                self.hook_group.clone_from(hook_group);
                self.read_record_and_account().await;
                ().into()
            }
            Need::Node => {
                self.read_node().await;
                ().into()
            }
            Need::LivelierNode => self.find_livelier_node().await?.into(),
            Need::NodePods(cache) => {
                self.pod_watch.list(cluster, *cache, &mut self.seen).await?;
                ().into()
            }
            Need::PodChanges(until) => {
                let changes = self.pod_watch.await_change(engine, *until, &mut self.seen);
                let (changed, answers) = self.removals.while_waiting(changes).await;
                self.seen.note_removals(answers, engine.now());
                changed?.into()
            }
            Need::PodsOn { node, in_a_hurry: true } => {
                self.briefly(Api::Cluster, cluster.pods_on(node)).await?.items.into()
            }
            Need::PodsOn { node, in_a_hurry: false } => cluster.pods_on(node).await?.items.into(),
            Need::PodsIn(namespaces) => {
                let mut pods = Vec::new();
                for namespace in namespaces {
                    pods.extend(self.briefly(Api::Cluster, cluster.pods_in(namespace)).await?);
                }
                pods.into()
            }
            Need::PodsOnNodes(nodes) => workloads::pods_on(engine, nodes).await?.into(),
            Need::PodsOf { workloads, in_a_hurry } => {
                self.hurrying(*in_a_hurry, workloads::pods(engine, workloads)).await?.into()
            }
            Need::Owners { owners, in_a_hurry } => {
                self.hurrying(*in_a_hurry, workloads::owners(engine, owners)).await?.into()
            }
            Need::Nodes => Vec::clone(&*engine.reads.nodes().await?).into(),
            Need::NodesNamed { names, with_cordoned } => {
                self.briefly(Api::Cluster, workloads::nodes(engine, names, *with_cordoned)).await?.into()
            }
            Need::NodeNamed(name) => cluster.node(name).await?.into(),
            Need::NodeOf(instance) => {
                cluster.find_node(&instance.id, &instance.id.usual_node_names(Some(instance))).await?.into()
            }
            Need::NodesInZone(zone) => cluster.nodes(Some(zone)).await?.into(),
            Need::NodePools => cluster.node_pools().await?.into(),
            Need::NodesOf { instances, may_list } => {
                nodes::of_instances(engine, instances, *may_list).await?.into()
            }
            Need::HasUnprovenNode(id) => match cloud.instances(std::slice::from_ref(id)).await?.pop() {
                Some(instance) => nodes::unproven(cluster, &instance).await?.is_some().into(),
                None => false.into(),
            },
            Need::Volumes(claims) => cluster.volumes(claims).await?.into(),
            Need::AttachedVolumes { claims, node } => {
                let (mut volumes, attached) =
                    try_join!(cluster.volumes(claims), cluster.attached_volumes(node))?;
                volumes.retain(|volume| attached.contains(&volume.name));
                volumes.into()
            }
            Need::LocalClaims(asked) => match asked.limit {
                Some(limit) => {
                    engine.within(Api::Cluster, limit, self.read_local_claims(asked)).await?.into()
                }
                None => self.read_local_claims(asked).await?.into(),
            },
            Need::Deployment(name) => cluster.deployment(name).await?.into(),
            Need::IsAutoscaled(name) => cluster.is_autoscaled(name).await?.into(),
            Need::RecordOf(other) => self.briefly(Api::Cluster, engine.record(other)).await?.into(),
            Need::Records => engine.records().await?.into(),
            Need::Rolls(names) => {
                let rolls = engine.reads.rolls().await?;
                Vec::from_iter(rolls.iter().filter(|roll| names.contains(&roll.name)).cloned()).into()
            }
            Need::Pauses => Vec::clone(&*engine.reads.pauses().await?).into(),
            Need::Gates(signals) => {
                let limit = self.seen.until.duration_since(engine.now());
                engine.read_gates(signals.clone(), limit).await.into()
            }
            Need::FleetSummary => {
                let note = cluster.lease(FLEET_LEASE).await?.and_then(|lease| lease.note);
                FleetSummary::from_note(note.as_deref()).unwrap_or_default().into()
            }
            Need::TargetHealth { in_a_hurry } => engine.target_health(id, *in_a_hurry).await?.into(),
            Need::Member => engine.reads.member(id).await?.into(),
            Need::Group { name, members, not_before, in_a_hurry } => {
                if let Some(at) = not_before {
                    engine.clock.sleep_until(*at).await;
                }
                let read = self.read_group(name, *members);
                if *in_a_hurry { self.briefly(Api::Cloud, read).await } else { read.await }?.into()
            }
            Need::Hooks(group) => self.briefly(Api::Cloud, engine.reads.hooks(group)).await?.into(),
            Need::Activities(group) => cloud.activities(group).await?.into(),
            Need::Instances(ids) => cloud.instances(ids).await?.into(),
            Need::InstanceStatus => cloud.instance_statuses(Some(id)).await?.pop().into(),
            Need::Lock { group, with_records } => self.lock_group(group, *with_records).await?.into(),
        })
    }

    pub(super) async fn read_record_and_account(&mut self) {
        let record = self.store.read(self.seen.until).shared();
        let the_rest = async {
            // Many wake-ups have been overtaken, and AWS rations its calls.
            let mut group = self.hook_group.clone();
            if self.seen.caller == Caller::Worker
                && let Ok(Ok(Some(record))) = timeout(HEAD_START, record.clone()).await
            {
                if self.store.has_nothing_to_do_for(&record.status) {
                    return None;
                }
                group = record.status.group().map(str::to_owned);
            }
            Some(join!(
                self.briefly(Api::Cluster, self.engine.reads.policy()),
                self.read_account(group.as_deref())
            ))
        };
        let (stored, the_rest) = join!(record.clone(), the_rest);
        drop(record);
        if let Some((policy, account)) = the_rest {
            self.seen.set_account(policy, account);
        }
        self.store.adopt(stored, &mut self.seen);
    }

    /// AWS gets little time, because a spot drain can go ahead without it. The group that is expected is read beside
    /// the instance, and counts only if the instance then names it.
    async fn read_account(&self, expected_group: Option<&str>) -> Account {
        let (engine, id, status) = (self.engine, &self.store.record.instance, &self.store.record.status);
        let reads = &engine.reads;
        let is_pressing = self.seen.caller == Caller::Intake || status.is_interrupted();
        let limit =
            (self.seen.until.duration_since(engine.now()) / 8).min(seconds(if is_pressing { 2 } else { 6 }));
        let read_group = |name| engine.within(Api::Cloud, limit, reads.group(name));
        let (instance, member, expected, cluster_is_deleting) = join!(
            engine.within(Api::Cloud, limit, reads.instance(id)),
            engine.within(Api::Cloud, limit, reads.member(id)),
            OptionFuture::from(expected_group.map(read_group)),
            engine.within(Api::Cloud, limit, reads.cluster_is_deleting().map(Ok)),
        );
        let name = (member.as_ref().ok().and_then(Option::as_ref).map(|member| member.group.as_str()))
            .or(instance.as_ref().ok().and_then(Option::as_ref).and_then(Instance::group))
            .or(self.hook_group.as_deref())
            .or(status.causes().iter().find_map(|cause| Some(cause.hook.as_ref()?.group.as_str())));
        let group = match (name, expected.filter(|_| name == expected_group)) {
            (None, _) => instance.clone().and(member.clone()).map(|_| None),
            (_, Some(read)) => read,
            (Some(name), None) => engine.within(Api::Cloud, limit, reads.group(name)).await,
        };
        Account { instance, member, group, cluster_is_deleting: cluster_is_deleting.unwrap_or(false) }
    }

    pub(super) async fn read_group(&self, name: &str, members: Members) -> Result<Option<Group>> {
        let mut group = self.engine.cloud.groups(&[name.to_owned()], members).await?.pop();
        if let Some((group, node)) = group.as_mut().zip(self.seen.known_node()) {
            group.learn_node_group(node);
        }
        Ok(group)
    }

    /// Intake leaves a slow read to the worker, and a short notice cannot wait for one.
    async fn hurrying<T>(&self, in_a_hurry: bool, read: impl Future<Output = Result<T>>) -> Result<T> {
        match (self.seen.caller, in_a_hurry) {
            (Caller::Intake, _) => self.engine.within(Api::Cluster, seconds(3), read).await,
            (_, true) => self.engine.within(Api::Cluster, seconds(6), read).await,
            (_, false) => read.await,
        }
    }

    async fn read_local_claims(&mut self, asked: &LocalClaims) -> Result<Vec<ObjectName>> {
        let cluster = &self.engine.cluster;
        let mut host = Host {
            node: self.seen.known_node(),
            names: asked.node_names.clone(),
            claims: asked.in_use.clone(),
        };
        let volumes = match &asked.among {
            Some(claims) => Arc::new(cluster.volumes(claims).await?),
            None => self.engine.reads.pinned_volumes().await?,
        };
        let mut ephemeral = asked.ephemeral.clone();
        let may_be_here = |volume: &Volume| volume.follows_its_pod() || volume.is_pinned_to(&host);
        if let Some(node) = host.node.filter(|_| asked.among.is_none() && volumes.iter().any(may_be_here)) {
            let pods = cluster.pods_on(&node.name).await?.items;
            host.claims.extend(pods.iter().filter(|pod| !pod.belongs_to_node()).flat_map(Pod::claim_names));
            ephemeral.extend(pods.iter().flat_map(Pod::ephemeral_claim_names));
        }
        let volumes = Vec::from_iter(volumes.iter().filter(|it| !ephemeral.contains(&it.claim)).cloned());
        let pinned = || volumes.iter().filter(|volume| volume.is_pinned_to(&host));
        let may_be_shared = pinned().any(|volume| volume.may_be_shared_with(&host));
        let nodes = match may_be_shared || (asked.seeks_earlier_nodes && !volumes.is_empty()) {
            true => self.engine.reads.nodes().await,
            false => Ok(Arc::default()),
        };
        // The list could only add to claims that are known to be local already.
        let is_settled = !may_be_shared && pinned().next().is_some();
        let nodes = nodes.or_else(|error| if is_settled { Ok(Arc::default()) } else { Err(error) })?;
        host.add_names_of(&self.store.record.instance, &nodes);
        let local = host.local_claims(&volumes, &nodes);
        if asked.among.is_some() {
            self.seen.movable_claims.extend(
                volumes.iter().map(|volume| volume.claim.clone()).filter(|claim| !local.contains(claim)),
            );
        }
        Ok(local)
    }
}

//! Answers each of the planner's requests.

use std::slice::from_ref;

use futures::{future::join_all, join, try_join};
use offramp_core::{
    aws::{Group, HookResult},
    fleet::summary::{FLEET_LEASE, FleetSummary},
    retire::requests::{Answer, Ask, Request},
    seconds,
};

use super::{Reconciler, nodes, workloads};
use crate::{Api, Members, Result};

impl Reconciler<'_> {
    #[expect(clippy::unit_arg, reason = "a request that only acts has `()` for its answer")]
    pub(super) async fn answer(&mut self, request: &Request) -> Result<Answer> {
        let (engine, id) = (self.engine, &self.store.record.instance);
        let (cluster, cloud, reads) = (&*engine.cluster, &*engine.cloud, &engine.reads);
        Ok(match request {
            Request::ObserveInstance(it) => {
                self.hook_group.clone_from(&it.hook_group);
                it.answer(self.read_record_and_account().await)
            }
            Request::ObserveNode(it) => it.answer(self.read_node().await),
            Request::ObservePods(it) => {
                it.answer(self.pod_watch.list(cluster, it.cache, &mut self.seen).await?)
            }
            Request::AwaitPodChanges(it) => {
                let changes = self.pod_watch.await_change(engine, it.until, &mut self.seen);
                let (changed, answers) = self.removals.while_waiting(changes).await;
                self.seen.note_removals(answers, engine.now());
                it.answer(changed?)
            }

            Request::GetNode(it) => it.answer(cluster.node(&it.name).await?),
            Request::GetNodes(it) => it.answer(workloads::nodes(engine, &it.names).await?),
            Request::ListNodes(it) => it.answer(reads.nodes().await?),
            Request::ListCordonedNodes(it) => {
                let nodes = reads.cordoned_nodes().await?;
                if self.store.record.status.is_involuntary() {
                    self.seen.note_cordoned_nodes(&nodes);
                }
                it.answer(nodes)
            }
            Request::ListNodesInZone(it) => it.answer(cluster.nodes(Some(&it.zone)).await?),
            Request::FindNodeOf(it) => {
                let id = &it.instance.id;
                it.answer(cluster.find_node(id, &id.usual_node_names(Some(&it.instance))).await?)
            }
            Request::FindNodesOf(it) => {
                it.answer(nodes::of_instances(engine, &it.instances, it.may_list).await?)
            }
            Request::FindLivelierNode(it) => it.answer(self.find_livelier_node().await?),
            Request::FindUnprovenNode(it) => {
                it.answer(match cloud.instances(from_ref(&it.instance)).await?.pop() {
                    Some(instance) => nodes::unproven(cluster, &instance).await?.is_some(),
                    None => false,
                })
            }
            Request::ListNodePools(it) => it.answer(cluster.node_pools().await?),
            Request::GetNodeClaim(it) => it.answer(cluster.node_claim(&it.name).await?),

            Request::ListPodsOn(it) => {
                it.answer(workloads::pods_on(&it.nodes, |node| cluster.pods_on(node)).await?)
            }
            Request::ListCachedPodsOn(it) => {
                it.answer(workloads::pods_on(&it.nodes, |node| cluster.cached_pods_on(node)).await?)
            }
            Request::ListPodsIn(it) => {
                let mut pods = Vec::new();
                for namespace in &it.namespaces {
                    pods.extend(self.briefly(Api::Cluster, cluster.pods_in(namespace)).await?);
                }
                it.answer(pods)
            }
            Request::ListPodsOf(it) => it.answer(workloads::pods(&*engine.cluster, &it.workloads).await?),
            Request::GetOwners(it) => it.answer(workloads::owners(engine, &it.owners).await?),
            Request::GetDeployment(it) => it.answer(cluster.deployment(&it.name).await?),
            Request::FindAutoscaler(it) => it.answer(cluster.is_autoscaled(&it.deployment).await?),

            Request::GetVolumes(it) => it.answer(cluster.volumes(&it.claims).await?),
            Request::GetAttachedVolumes(it) => {
                let (mut volumes, attached) =
                    try_join!(cluster.volumes(&it.claims), cluster.attached_volumes(&it.node))?;
                volumes.retain(|volume| attached.contains(&volume.name));
                it.answer(volumes)
            }
            Request::ListPinnedVolumes(it) => it.answer(reads.pinned_volumes().await?),

            Request::GetRecord(it) => {
                it.answer(self.briefly(Api::Cluster, engine.record(&it.instance)).await?)
            }
            Request::GetRecords(it) => {
                let reads = it.instances.iter().map(|id| self.briefly(Api::Cluster, engine.record(id)));
                it.answer(join_all(reads).await.into_iter().flatten().flatten().collect())
            }
            Request::ListRecords(it) => it.answer(engine.records().await?),
            Request::ListRolls(it) => it.answer(reads.rolls().await?),
            Request::ListPauses(it) => it.answer(reads.pauses().await?),
            Request::GetFleetSummary(it) => {
                let note = cluster.lease(FLEET_LEASE).await?.and_then(|lease| lease.note);
                it.answer(FleetSummary::from_note(note.as_deref()).unwrap_or_default())
            }
            Request::ReadGates(it) => {
                let limit = self.seen.until.duration_since(engine.now());
                it.answer(engine.read_gates(it.signals.clone(), limit).await)
            }
            Request::ReadTargetHealth(it) => it.answer(engine.target_health(id, it.in_a_hurry).await?),

            Request::DescribeGroup(it) => {
                if let Some(at) = it.not_before {
                    engine.clock.sleep_until(at).await;
                }
                it.answer(self.read_group(&it.name, it.members).await?)
            }
            Request::DescribeHooks(it) => it.answer(self.briefly(Api::Cloud, reads.hooks(&it.group)).await?),
            Request::DescribeActivities(it) => it.answer(cloud.activities(&it.group).await?),
            Request::DescribeInstances(it) => it.answer(cloud.instances(&it.ids).await?),
            Request::DescribeInstanceStatus(it) => it.answer(cloud.instance_statuses(Some(id)).await?.pop()),

            Request::TakeLock(it) => it.answer(self.lock_pool(&it.pool, it.only_at).await?),
            Request::Unlock(it) => it.answer(self.unlock(it.store, it.keep_lease).await?),
            Request::StoreRecord(it) => it.answer(self.store.store(it.store, &mut self.seen).await?),
            Request::StoreOtherRecord(it) => {
                let lease = self.lease()?;
                lease.check()?;
                let stored = engine.store_record(it.record.clone()).await?;
                lease.surges().note(&stored);
                it.answer(lease.store_surges().await?)
            }
            Request::StoreBatch(it) => it.answer(self.store_batch(&it.records).await),
            Request::FlushWarnings(it) => {
                let warnings = self.store.events.extract_if(.., |event| event.warning).collect();
                join!(engine.write_events(warnings, engine.now() + seconds(1)), self.store.ask_sweeper());
                it.answer(())
            }

            Request::SendHeartbeat(it) => {
                it.answer(self.briefly(Api::Cloud, cloud.heartbeat(&it.hook)).await?)
            }
            Request::ReleaseHook(it) => {
                it.answer(self.briefly(Api::Cloud, cloud.complete(&it.hook, HookResult::Continue)).await?)
            }
            Request::PatchNode(it) => it.answer(self.patch_node(&it.node, &it.patch).await?),
            Request::DeleteNodeClaim(it) => it.answer(cluster.delete_node_claim(&it.claim).await?),
            Request::RemovePods(it) => {
                it.answer(self.removals.send(it.round.clone(), it.sending, &mut self.seen).await)
            }
            Request::SetDetached(it) => {
                let call = cluster.set_detached(&it.pod, it.detached.as_ref());
                it.answer(engine.within(Api::Cluster, seconds(4), call).await?)
            }
            Request::RestoreReplicas(it) => {
                it.answer(cluster.scale_deployment(&it.deployment, it.replicas, None).await?)
            }
            Request::WriteOnce(it) => it.answer(self.write_once(&it.call).await),
            Request::TerminateThroughEc2(it) => it.answer(cloud.terminate_instance(id).await?),
            Request::AwaitResize(it) => it.answer(self.await_resize(&it.group).await),
        })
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

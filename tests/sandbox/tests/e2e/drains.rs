//! Forced causes and lifecycle hooks, from the event to the answer.

use offramp_core::{
    CauseKind, Timestamp,
    aws::{
        HookResult, Transition,
        notice::Destination,
        ownership::{LAUNCH_HOOK, TERMINATE_HOOK},
    },
    kubernetes::node_changes::EXCLUDE_LABEL,
    record::{Outcome, blocker::Reason},
    seconds,
};
use offramp_sandbox::{
    identity::CLUSTER,
    kubernetes::{HOLD, READY_AFTER_MS, Request},
    sync::until,
    workloads::{App, is_stopping, name_of},
};
use offramp_sim::account::AccountState;
use offramp_sim::account::{Hook, Interruption, ScalingGroup};
use serde_json::json;

use crate::harness::{SWEEP_PAUSE, assert_names, blocker, scale_in, scenario};

#[test]
fn a_terminate_hook_is_continued_only_after_the_last_pod_is_gone() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        let web = s.deploy_on(id, App::new("web").annotated(READY_AFTER_MS, "200"), 3).await?;
        s.add_pdb(web.pdb(json!({"maxUnavailable": 1})), 3).await?;
        s.api.create(App::new("agent").daemon_set()).await?;
        s.ready_pods("agent", 2).await?;
        s.api
            .create(
                App::new("slow")
                    .plainly_evicted()
                    .annotated(HOLD, "")
                    .with_grace(600)
                    .pod("slow", &s.node_name(id)),
            )
            .await?;
        s.ready_pods("slow", 1).await?;

        scale_in(s, id)?;
        assert_eq!(s.stopping_pod("slow").await?["metadata"]["deletionGracePeriodSeconds"], 600);
        let left =
            until("only two pods", async || Ok(Some(s.pods_on(id).await?).filter(|pods| pods.len() == 2)))
                .await?;
        assert!(left.iter().any(|pod| name_of(pod).starts_with("agent") && !is_stopping(pod)));
        assert_eq!(s.node(id).await?["spec"]["unschedulable"], true);
        assert_eq!(s.hook_ending(id), None);

        let released_at = Timestamp::now();
        s.release("slow").await?;
        let (result, answered_at) = s.hook_answer(id).await?;
        assert_eq!(result, HookResult::Continue);
        assert!(answered_at > released_at);
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        s.ready_pods("web", 3).await?;

        // Each pod went by an eviction that its PDB allowed, under the shipped RBAC and an EKS token.
        let requests = s.audit.requests()?;
        assert_eq!(
            requests.iter().filter(|request| request.evicts().is_some() && request.code() == 201).count(),
            4
        );
        let is_fresh_list = |request: &&Request| {
            request.verb == "list"
                && request.uri.contains("/pods?")
                && !request.uri.contains("resourceVersion")
        };
        assert!(
            requests.iter().filter(is_fresh_list).any(|list| (released_at..answered_at).contains(&list.at))
        );
        for request in &requests {
            assert!(["intake", "worker"].contains(&request.user()), "{request:?}");
            assert!(request.code() != 403 && request.verb != "delete", "{request:?}");
        }
        Ok(())
    });
}

#[test]
fn a_spot_drain_outlives_a_killed_worker() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        s.api
            .create(App::new("slow").plainly_evicted().annotated(HOLD, "").pod("slow", &s.node_name(id)))
            .await?;
        s.ready_pods("slow", 1).await?;

        s.account.edit(|account| account.interrupt(id, Interruption::Spot));
        s.stopping_pod("slow").await?;
        until("a worker to be killed", async || {
            s.worker.kill();
            Ok((s.worker.usage().killed > 0).then_some(()))
        })
        .await?;
        s.release("slow").await?;
        let drained = |status: &offramp_core::record::RetirementStatus| {
            status.drain.as_ref().is_some_and(|drain| drain.drained_at.is_some())
        };
        assert_eq!(s.retirement_where(id, "drained", drained).await?.cause, Some(CauseKind::Spot));

        // The group finds the instance gone only later. Its hook is released, and the outcome stands.
        s.account.edit(|account| {
            account.timings.health_check = seconds(3600);
            account.terminate_instance(id)
        })?;
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        s.account.edit(|account| account.timings.health_check = seconds(0));
        assert_eq!(s.hook_answer(id).await?.0, HookResult::Continue);
        s.idle().await?;
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        Ok(())
    });
}

#[test]
fn a_launch_hook_waits_for_the_node_to_be_ready() {
    scenario(async |s| {
        let group = ScalingGroup::attached("workers", CLUSTER, 0)
            .with_hook(Hook::new(LAUNCH_HOOK, Transition::Launch));
        s.account.edit(|account| {
            account.add_group(group);
            account.groups.values_mut().for_each(|group| group.broken_image = true);
            account.set_desired("workers", 1)
        })?;
        let waiting =
            async || Ok(s.account.read(|account| account.actions().next().map(|a| a.instance.clone())));
        let id = &until("the launch hook", waiting).await?;
        blocker(s, id, Reason::NodeJoining).await?;
        assert_eq!(s.hook_ending(id), None);

        s.account.edit(|account| account.machines.values_mut().for_each(|machine| machine.joins = true));
        assert_eq!(s.hook_answer(id).await?.0, HookResult::Continue);
        assert_eq!(s.outcome(id).await?, Outcome::Joined);
        Ok(())
    });
}

#[test]
fn a_sweep_finds_a_hook_whose_event_was_lost() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        s.deploy_on(id, App::new("web"), 1).await?;
        let hook = Hook::new(TERMINATE_HOOK, Transition::Terminate);
        s.account.edit(|account| account.hold(id, hook, None, Destination::Ec2));

        s.keep_sweeping(SWEEP_PAUSE);
        assert_eq!(s.hook_answer(id).await?.0, HookResult::Continue);
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        assert_eq!(s.evictions()?.len(), 1);
        Ok(())
    });
}

#[test]
fn traffic_stops_before_evictions_and_the_target_leaves_before_the_instance() {
    drain_behind(AccountState::add_target_group);
}

#[test]
fn a_classic_load_balancer_is_waited_for_in_the_same_way() {
    drain_behind(AccountState::add_classic_load_balancer);
}

fn drain_behind(add_load_balancer: fn(&mut AccountState, &str, offramp_core::SignedDuration) -> String) {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 2).await?;
        let id = &ids[0];
        let targets = s.account.edit(|account| {
            let arn = add_load_balancer(account, "ingress", seconds(3));
            account
                .target_groups
                .values_mut()
                .for_each(|group| ids.iter().for_each(|id| group.add_healthy(id)));
            arn
        });
        s.deploy_on(id, App::new("ingress"), 1).await?;

        scale_in(s, id)?;
        blocker(s, id, Reason::TrafficStopping).await?;
        assert_eq!(s.node(id).await?["metadata"]["labels"][EXCLUDE_LABEL], "true");
        assert_eq!(s.evictions()?.len(), 0);

        // What a load balancer controller does about that label.
        let deregistered_at = Timestamp::now();
        s.account.edit(|account| account.deregister(&targets, id));
        let (result, answered_at) = s.hook_answer(id).await?;
        assert_eq!((result, s.evictions()?.len()), (HookResult::Continue, 1));
        assert!(answered_at >= deregistered_at + seconds(3));
        Ok(())
    });
}

#[test]
fn a_hook_waits_for_the_evicted_pods_volume_to_detach() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        let (node, size, modes) = (s.node_name(id), json!({"storage": "1Gi"}), json!(["ReadWriteOnce"]));
        let mut db = App::new("db");
        db.template["spec"]["volumes"] =
            json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
        for object in [
            json!({
                "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"},
                "spec": {"capacity": size, "accessModes": modes, "csi": {"driver": "ebs", "volumeHandle": "vol-1"}},
            }),
            json!({
                "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data", "namespace": "default"},
                "spec": {"volumeName": "disk", "accessModes": modes, "resources": {"requests": size}},
            }),
            json!({
                "apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": "disk"},
                "spec": {"attacher": "ebs", "nodeName": node, "source": {"persistentVolumeName": "disk"}},
            }),
            db.pod("db-0", &node),
        ] {
            s.api.create(object).await?;
        }

        scale_in(s, id)?;
        assert_names(&blocker(s, id, Reason::VolumeAttached).await?.problem(), &["disk", "default/data"]);
        assert_eq!((s.pods_on(id).await?.len(), s.hook_ending(id)), (0, None));
        s.api.delete("/apis/storage.k8s.io/v1/volumeattachments/disk").await?;
        assert_eq!(s.hook_answer(id).await?.0, HookResult::Continue);
        Ok(())
    });
}

#[test]
fn a_sweep_finds_a_lost_hook_on_the_way_to_a_warm_pool() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 2).await?;
        s.account.edit(|account| {
            let hook = Hook::new(TERMINATE_HOOK, Transition::Terminate);
            account.hold(&ids[0], hook, None, Destination::WarmPool);
            account.set_desired("workers", 1)
        })?;
        s.sweep().await?;
        let ending = until("the hook's end", async || {
            Ok(s.account
                .read(|account| account.ended_actions.first().map(|(_, ending)| format!("{ending:?}"))))
        });
        assert!(ending.await?.starts_with("Answered(Continue"));
        Ok(())
    });
}

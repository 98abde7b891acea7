//! Retirements that Offramp chooses: degraded hardware, repair and empty nodes.

use anyhow::Result;
use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    aws::{InstanceState, ownership::MANAGED_TAG},
    record::{Entry, Outcome, blocker::Reason},
};
use offramp_sandbox::{
    Sandbox,
    identity::CLUSTER,
    sync::until,
    workloads::{App, is_ready},
};
use offramp_sim::{
    account::{ScalingGroup, ZONES},
    labels,
};
use serde_json::json;

use crate::harness::{SWEEP_PAUSE, age, assert_names, blocker, scenario, schedule_event};

/// Waits until the cluster has exactly this many nodes, all Ready and none marked.
async fn whole_again(s: &Sandbox, count: usize) -> Result<()> {
    until(&format!("{count} unmarked Ready nodes"), async || {
        let nodes = s.api.list("/api/v1/nodes").await?;
        Ok((nodes.len() == count && nodes.iter().all(is_ready) && s.marked_nodes().await?.is_empty())
            .then_some(()))
    })
    .await
}

#[test]
fn degraded_hardware_is_replaced_now_and_nothing_is_evicted_before_the_new_node_is_ready() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 2).await?[0];
        s.deploy_on(id, App::new("web"), 2).await?;
        s.account.edit(|account| account.groups.values_mut().for_each(|group| group.broken_image = true));

        schedule_event(s, id, "instance-retirement");
        s.keep_sweeping(SWEEP_PAUSE);
        blocker(s, id, Reason::ReplacementJoining).await?;
        let booted =
            || s.account.read(|account| account.machines.values().filter(|machine| machine.booted).count());
        until("the replacement to boot", async || Ok((booted() == 3).then_some(()))).await?;
        s.sweep().await?;
        assert_eq!(s.capacity("workers"), (3, 4, 1));

        let joined_at = Timestamp::now();
        s.account.edit(|account| account.machines.values_mut().for_each(|machine| machine.joins = true));
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        let evictions = s.evictions()?;
        assert!(evictions.len() == 2 && evictions[0].at > joined_at, "{evictions:?}");
        whole_again(s, 2).await?;
        assert_eq!(s.capacity("workers"), (2, 4, 1));
        Ok(())
    });
}

#[test]
fn a_dead_kubelet_is_replaced_in_a_group_that_cannot_grow() {
    scenario(async |s| {
        s.set_policy(json!({"repair": {"mode": "Act", "after": "2s"}, "drain": {"deadNodeTimeout": "2s"}}))
            .await?;
        let id = &s.add_group(ScalingGroup::attached("workers", CLUSTER, 3).limited(3, 3)).await?[0];
        s.deploy_on(id, App::new("web"), 2).await?;

        s.nodes.kill_kubelet(id);
        s.keep_sweeping(SWEEP_PAUSE);
        assert!(s.outcome(id).await?.left());
        whole_again(s, 3).await?;
        s.ready_pods("web", 2).await?;
        assert_eq!(s.capacity("workers"), (3, 3, 1));
        Ok(())
    });
}

#[test]
fn an_instance_that_never_joined_is_replaced() {
    scenario(async |s| {
        s.set_policy(json!({"repair": {"mode": "Act"}})).await?;
        let id = &s.account.edit(|account| {
            let id = account.add_group(ScalingGroup::attached("workers", CLUSTER, 1)).remove(0);
            account.machines.values_mut().for_each(|machine| machine.joins = false);
            id
        });
        s.keep_sweeping(SWEEP_PAUSE);
        blocker(s, id, Reason::NotDue).await?;
        age(s, id, SignedDuration::from_mins(15)).await?;
        assert!(s.outcome(id).await?.left());
        whole_again(s, 1).await?;
        assert_eq!(s.capacity("workers"), (1, 2, 1));
        Ok(())
    });
}

#[test]
fn when_most_nodes_go_unready_nothing_is_terminated() {
    scenario(async |s| {
        s.set_policy(json!({"repair": {"mode": "Act", "after": "1s"}})).await?;
        let ids = s.add_attached_group("workers", 10).await?;
        ids[..6].iter().for_each(|id| s.nodes.kill_kubelet(id));
        s.nodes_settled().await?;

        s.keep_sweeping(SWEEP_PAUSE);
        for id in &ids[..6] {
            blocker(s, id, Reason::Brake).await?;
        }
        let summary = s.sweep().await?;
        assert_eq!(
            (&summary["unhealthyNodes"], &summary["brakes"][0]["kind"]),
            (&json!(6), &json!("TooManyUnhealthy"))
        );
        s.idle().await?;
        assert!(s.aws.calls().iter().all(|call| !call.is_write()), "{:?}", s.aws.calls());
        assert!(ids.iter().all(|id| s.is_running(id)));
        Ok(())
    });
}

#[test]
fn a_reboot_that_brings_the_kubelet_back_ends_the_repair() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 3).await?[0];
        s.set_policy(json!({"repair": {"mode": "Act", "actions": ["Reboot", "Replace"]}})).await?;
        s.nodes.kill_kubelet(id);
        s.nodes_settled().await?;
        let long_ago = Timestamp::now() - SignedDuration::from_mins(11);
        let silent = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": long_ago});
        s.api
            .patch(
                &format!("/api/v1/nodes/{}/status", s.node_name(id)),
                json!({"status": {"conditions": [silent]}}),
            )
            .await?;

        s.keep_sweeping(SWEEP_PAUSE);
        assert_eq!(s.outcome(id).await?, Outcome::Recovered);
        whole_again(s, 3).await?;
        assert_eq!((s.machine(id).boots, s.capacity("workers")), (2, (3, 6, 0)));
        Ok(())
    });
}

#[test]
fn an_instance_in_no_group_is_terminated_if_the_policy_says_so() {
    scenario(async |s| {
        s.set_policy(json!({"replace": {"terminateUngrouped": true}})).await?;
        s.add_attached_group("workers", 1).await?;
        let id = &InstanceId::numbered(0xa10e);
        let tags = labels(&[(MANAGED_TAG, CLUSTER), ("aws:eks:cluster-name", CLUSTER)]);
        s.account.edit(|account| account.add_instance(id, ZONES[0], tags).joins = true);
        s.nodes_settled().await?;
        s.deploy_on(id, App::new("web"), 1).await?;

        schedule_event(s, id, "instance-retirement");
        s.keep_sweeping(SWEEP_PAUSE);
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        assert!(!s.is_running(id));
        s.ready_pods("web", 1).await.map(drop)
    });
}

#[test]
fn a_managed_node_group_is_left_alone_while_eks_updates_it() {
    scenario(async |s| {
        let mut group = ScalingGroup::managed_by_eks("managed", CLUSTER, 2);
        group.updating = true;
        group.hooks.iter_mut().for_each(|hook| hook.answered_after = Some(SignedDuration::from_secs(1)));
        let id = &s.add_group(group).await?[0];

        schedule_event(s, id, "instance-retirement");
        s.keep_sweeping(SWEEP_PAUSE);
        blocker(s, id, Reason::GroupUpdating).await?;
        s.account.edit(|account| account.groups.values_mut().for_each(|group| group.updating = false));
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        whole_again(s, 2).await?;
        assert_eq!(s.capacity("managed"), (2, 4, 1));
        assert!(s.aws.calls().iter().all(|call| call.action != "autoscaling:CompleteLifecycleAction"));
        Ok(())
    });
}

#[test]
fn empty_nodes_go_down_to_the_minimum_and_busy_ones_stay() {
    scenario(async |s| {
        let ids = s.add_group(ScalingGroup::attached("workers", CLUSTER, 4).limited(2, 4)).await?;
        s.deploy_on(&ids[0], App::new("web"), 1).await?;
        s.api.create(App::new("agent").daemon_set()).await?;
        s.ready_pods("agent", 4).await?;
        let listed = s.offramp("empty").await?.stdout;
        assert!(
            listed.contains(&s.node_name(&ids[1])) && !listed.contains(&s.node_name(&ids[0])),
            "{listed}"
        );

        s.set_policy(json!({"empty": {"mode": "Act", "after": "1s", "minAge": "0s"}})).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        whole_again(s, 2).await?;
        let gone = |id: &&InstanceId| s.machine(id).instance.state == InstanceState::Terminated;
        for id in &ids[1..] {
            match gone(&id) {
                true => assert_eq!(s.outcome(id).await?, Outcome::Drained),
                false => drop(blocker(s, id, Reason::MinimumSize).await?),
            }
        }
        assert!(s.is_running(&ids[0]));
        assert_eq!((s.capacity("workers"), s.evictions()?.len()), ((2, 4, 0), 0));
        Ok(())
    });
}

#[test]
fn with_no_capacity_to_be_had_a_replacement_backs_out_and_says_why() {
    scenario(async |s| {
        s.set_policy(json!({"replace": {"joinTimeout": "5m"}})).await?;
        let mut group = ScalingGroup::attached("workers", CLUSTER, 2).limited(2, 2);
        group.launch_failure = Some("InsufficientInstanceCapacity".into());
        let id = &s.add_group(group).await?[0];
        s.deploy_on(id, App::new("web"), 1).await?;

        schedule_event(s, id, "instance-retirement");
        s.keep_sweeping(SWEEP_PAUSE);
        blocker(s, id, Reason::ReplacementJoining).await?;
        let has_failed = || s.account.read(|account| !account.groups["workers"].activities.is_empty());
        until("a launch to fail", async || Ok(has_failed().then_some(()))).await?;
        age(s, id, SignedDuration::from_mins(6)).await?;

        // The notice still stands, so the record goes back to the queue and only its timeline keeps the end.
        let gave_up = |entry: &&Entry| entry.outcome == Some(Outcome::GaveUp);
        let status =
            s.retirement_where(id, "the end", |status| status.timeline.iter().any(|e| gave_up(&e))).await?;
        assert_names(
            &status.timeline.iter().find(gave_up).unwrap().message,
            &["InsufficientInstanceCapacity"],
        );
        // It waits for another try, so the soft taint alone stays.
        until("only the mark of a node that waits", async || {
            Ok((s.node(id).await?["metadata"]["annotations"]["offramp/marks"] == "next").then_some(()))
        })
        .await?;
        assert_eq!((s.capacity("workers"), s.evictions()?.len()), ((2, 2, 0), 0));
        Ok(())
    });
}

#[test]
fn an_instance_that_fails_its_status_checks_is_replaced_and_one_with_an_impaired_volume_is_reported() {
    scenario(async |s| {
        s.set_policy(json!({"repair": {"mode": "Act"}})).await?;
        let ids = s.add_attached_group("workers", 2).await?;
        let id = &ids[0];
        s.account
            .edit(|it| it.machines.get_mut(&ids[1]).unwrap().reported_checks = vec!["attached-ebs-status"]);
        let since = Timestamp::now() - SignedDuration::from_mins(11);
        s.account.edit(|account| account.machines.get_mut(id).unwrap().impaired_since = Some(since));

        s.keep_sweeping(SWEEP_PAUSE);
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        whole_again(s, 2).await?;
        assert_eq!(s.capacity("workers"), (2, 4, 1));
        let warning = format!("{} fails attached-ebs-status", s.node_name(&ids[1]));
        assert_names(&s.offramp("status").await?.exiting(0)?, &[&warning]);
        assert!(s.is_running(&ids[1]));
        Ok(())
    });
}

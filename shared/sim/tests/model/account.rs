use offramp_core::{
    InstanceId, Timestamp,
    aws::{
        HookResult, InstanceState, Transition,
        notice::{self, Destination, Parsed},
        ownership::TERMINATE_HOOK,
    },
    minutes, seconds,
};
use offramp_engine::{Clock, Cloud, HookCall, HookState};
use offramp_sim::{
    Account, Journal,
    account::{Ending, Hook, Interruption, ScalingGroup, Stage},
};

use crate::wait;

fn account_with(group: ScalingGroup) -> (Account, Vec<InstanceId>) {
    let account = Account::new(Clock::starting_at(Timestamp::constant(1_772_445_600, 0)), Journal::default());
    let ids = account.edit(|account| account.add_group(group));
    (account, ids)
}

fn workers() -> ScalingGroup {
    ScalingGroup::attached("workers", "demo", 2)
}

fn our_hook(id: &InstanceId) -> HookCall {
    HookCall { instance: id.clone(), group: "workers".into(), name: TERMINATE_HOOK.into(), token: None }
}

fn view(account: &Account, id: &InstanceId) -> (InstanceState, Option<Stage>) {
    account.read(|account| (account.machines[id].instance.state, account.machines[id].stage()))
}

const HELD: (InstanceState, Option<Stage>) =
    (InstanceState::Running, Some(Stage::LeaveWait(Destination::Ec2)));

#[tokio::test(start_paused = true)]
async fn heartbeats_hold_an_instance_until_they_stop() {
    let (account, ids) = account_with(workers());
    account.terminate_member(&ids[0], true).await.unwrap();
    for _ in 0..3 {
        wait(290).await;
        assert_eq!(account.heartbeat(&our_hook(&ids[0])).await, Ok(HookState::Waiting));
    }
    assert_eq!(view(&account, &ids[0]), HELD);
    wait(330).await;
    assert_eq!(view(&account, &ids[0]), (InstanceState::Terminated, None));
    assert!(matches!(account.read(|account| account.ended_actions[0].1), Ending::TimedOut(_)));
    assert_eq!(account.heartbeat(&our_hook(&ids[0])).await, Ok(HookState::Over));
    assert_eq!(account.read(|account| account.groups["workers"].launches), 0);
}

#[tokio::test(start_paused = true)]
async fn continue_waits_for_another_hook_and_abandon_cuts_it_short() {
    let (account, ids) = account_with(workers().with_hook(Hook::new("theirs", Transition::Terminate)));
    for (id, result) in ids.iter().zip([HookResult::Continue, HookResult::Abandon]) {
        account.terminate_member(id, true).await.unwrap();
        account.complete(&our_hook(id), result).await.unwrap();
    }
    assert_eq!(view(&account, &ids[0]), HELD);
    assert_eq!(view(&account, &ids[1]).0, InstanceState::ShuttingDown);
}

#[tokio::test(start_paused = true)]
async fn a_retained_instance_runs_on_and_fires_its_hook_again() {
    let mut group = workers();
    group.group.retains_on_abandon = true;
    let (account, ids) = account_with(group);
    account.terminate_member(&ids[0], true).await.unwrap();
    account.complete(&our_hook(&ids[0]), HookResult::Abandon).await.unwrap();
    wait(600).await;
    assert_eq!(view(&account, &ids[0]), (InstanceState::Running, Some(Stage::Retained)));
    account.terminate_member(&ids[0], false).await.unwrap();
    assert_eq!(view(&account, &ids[0]), HELD);
}

#[tokio::test(start_paused = true)]
async fn a_reclaimed_instance_is_replaced() {
    let (account, ids) = account_with(workers());
    account.edit(|account| account.interrupt(&ids[0], Interruption::Spot));
    wait(119).await;
    assert_eq!(view(&account, &ids[0]).0, InstanceState::Running);
    wait(100).await;
    assert_eq!(view(&account, &ids[0]), (InstanceState::Terminated, HELD.1));
    assert_eq!(account.read(|account| account.groups["workers"].launches), 1);
}

#[tokio::test(start_paused = true)]
async fn a_warm_pool_gives_the_same_instance_back() {
    let mut group = ScalingGroup::plain("workers", 1);
    group.reuses_instances = true;
    let (account, ids) = account_with(group);
    account.edit(|account| account.set_desired("workers", 0)).unwrap();
    wait(60).await;
    assert_eq!(view(&account, &ids[0]), (InstanceState::Stopped, Some(Stage::Warmed)));
    account.edit(|account| account.set_desired("workers", 1)).unwrap();
    wait(60).await;
    assert_eq!(view(&account, &ids[0]), (InstanceState::Running, Some(Stage::InService)));
}

#[tokio::test(start_paused = true)]
async fn sizes_stay_within_the_limits_and_failed_launches_are_recorded() {
    let mut group = workers().limited(2, 3);
    group.launch_failure = Some("no capacity".into());
    let (account, ids) = account_with(group);
    assert!(
        account.terminate_member(&ids[0], true).await.unwrap_err().message.contains("min size constraint")
    );
    assert!(account.edit(|account| account.set_desired("workers", 4)).is_err());
    account.edit(|account| account.set_desired("workers", 3)).unwrap();
    wait(100).await;
    let failures =
        account.activities("workers").await.unwrap().into_iter().filter_map(|activity| activity.failure);
    assert_eq!(failures.collect::<Vec<_>>(), ["no capacity", "no capacity"]);
}

#[tokio::test(start_paused = true)]
async fn a_refresh_replaces_every_outdated_member() {
    let (account, ids) = account_with(ScalingGroup::plain("workers", 3));
    account.edit(|account| {
        account.publish_template_version("workers");
        account.groups.get_mut("workers").unwrap().refreshing = true;
    });
    wait(600).await;
    assert!(ids.iter().all(|id| view(&account, id).0 == InstanceState::Terminated));
    assert_eq!(account.is_refreshing("workers").await, Ok(false));
    assert_eq!(account.read(|account| account.members_of("workers").count()), 3);
}

#[tokio::test(start_paused = true)]
async fn a_group_leaves_its_load_balancer_before_the_hook_and_goes_after_its_members() {
    let (account, _) = account_with(ScalingGroup::plain("other", 0));
    let ids = account.edit(|account| {
        let mut group = workers();
        group.group.target_groups.push(account.add_target_group("web", seconds(100)));
        let ids = account.add_group(group);
        account.delete_group("workers");
        ids
    });
    wait(99).await;
    assert_eq!(view(&account, &ids[0]).1, Some(Stage::Leaving(Destination::Ec2)));
    wait(2).await;
    assert_eq!(view(&account, &ids[0]), HELD);
    wait(400).await;
    assert!(account.read(|account| !account.groups.contains_key("workers")));
}

#[tokio::test(start_paused = true)]
async fn every_event_that_it_emits_is_a_notice() {
    let (account, ids) = account_with(workers().with_hook(Hook::new("launch", Transition::Launch)));
    let now = account.edit(|account| {
        account.interrupt(&ids[0], Interruption::Spot);
        account.interrupt(&ids[1], Interruption::CapacityReservation);
        account.recommend_rebalance(&ids[0]);
        account.schedule_event(&ids, "system-reboot", account.now() + minutes(1));
        account.now()
    });
    wait(300).await;
    let events = account.take_events();
    assert_eq!(events.len(), 13);
    for event in events {
        let parsed = notice::parse(&event.to_string(), now + minutes(5));
        assert!(matches!(parsed, Ok(Parsed::Notices(notices)) if !notices.is_empty()), "{event}");
    }
}

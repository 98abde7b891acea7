//! Volumes whose only copy is on the machine.

use offramp_core::kubernetes::{NodePool, Operator, Requirement, Selector, Volume};

use crate::scene::*;

const CLAIM: &str = "shop/data-db-0";

fn affinity(key: &str, values: &[String]) -> Vec<Selector> {
    vec![Selector(vec![Requirement { key: key.into(), operator: Operator::In, values: values.into() }])]
}

impl Scene {
    /// Binds the claim of `db-0` to a disk of this instance's.
    fn bind_disk(&self, id: &InstanceId, change: impl FnOnce(&mut Volume)) {
        let node = self.node_name(id);
        self.cluster.edit(|cluster| {
            cluster.add_local_volume(shop("data-db-0"), &node);
            change(cluster.volumes.get_mut(&shop("data-db-0")).unwrap());
        });
    }

    /// Binds another claim, which no pod uses.
    fn bind_spare_disk(&self, id: &InstanceId) {
        let node = self.node_name(id);
        self.cluster.edit(|cluster| cluster.add_local_volume(shop("scratch"), &node));
    }

    /// Its volume is on no machine's own disk.
    fn add_database_on_network(&mut self, node_affinity: Vec<Selector>) {
        let volume =
            Volume { claim: shop("data-db-0"), name: "pv".into(), node_affinity, ..Volume::default() };
        self.cluster.edit(|cluster| cluster.volumes.insert(volume.claim.clone(), volume));
        self.put(Workload::stateful_set("shop", "db", 1));
    }

    fn add_database(&mut self, change: impl FnOnce(&mut Volume)) {
        self.bind_disk(&self.first, change);
        self.put(Workload::stateful_set("shop", "db", 1));
    }

    fn delete_claim(&self) {
        self.cluster.edit(|cluster| cluster.delete_claim(&shop("data-db-0")));
    }

    #[track_caller]
    fn assert_held(&self, what: &str) {
        assert!(self.is_up(&self.first), "{what}: the machine is gone");
        assert!(!self.is_cordoned(&self.first), "{what}: the node is cordoned");
        assert_eq!(
            (self.calls("evict"), self.calls("delete_pod"), self.launches()),
            (vec![], vec![], 0),
            "{what}"
        );
        let status = self.status();
        assert_eq!(
            (status.phase, self.reasons(&self.first)),
            (Phase::Queued, vec![Reason::LocalVolume]),
            "{what}"
        );
        assert!(
            status.message.contains(CLAIM) && !status.clone().edit(|status| status.holds_budget()),
            "{what}: {}",
            status.message
        );
    }
}

fn with_database() -> Scene {
    let mut scene = Scene::of(workers(3));
    scene.add_database(|_| {});
    scene
}

/// Every way in which a node that has pods is chosen. Repair must be switched on.
const CHOICES: [(&str, Change<Scene>); 9] = [
    ("rebalance advice", |scene| scene.advise_rebalance()),
    ("a Health notice", |scene| scene.schedule_retirement(DAY * 14)),
    ("an urgent Health notice", |scene| scene.schedule_retirement(minutes(50))),
    ("a request", |scene| scene.request(&scene.first)),
    ("an annotation", |scene| scene.annotate(&scene.first, "offramp/retire")),
    ("a bad condition", |scene| scene.set_condition("KernelDeadlock", "True")),
    ("a dead kubelet", |scene| scene.kill_kubelet(&scene.first)),
    ("failed status checks", |scene| {
        scene
            .account
            .edit(|account| account.machines.get_mut(&scene.first).unwrap().impaired_since = Some(START));
    }),
    ("a roll", |scene| {
        scene.ids[1..].iter().for_each(|id| scene.annotate(id, "offramp/do-not-disrupt"));
        scene.edit_roll("roll", |spec| spec.all = true);
    }),
];

fn policy(local_volumes: &str) -> serde_json::Value {
    json!({
        "repair": {"mode": "Act", "presets": ["NodeProblemDetector"]},
        "drain": {"localVolumes": local_volumes},
    })
}

#[tokio::test(start_paused = true)]
async fn no_choice_evicts_a_pod_from_its_only_copy_or_launches_anything() {
    for (what, choose) in CHOICES {
        let mut scene = with_database();
        scene.set_policy(policy("Hold"));
        choose(&mut scene);
        scene.run_for(minutes(30)).await;
        scene.assert_held(what);
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn a_bound_claim_holds_its_node_with_no_pod_until_it_is_deleted() {
    for (what, choose) in CHOICES {
        let mut scene = Scene::of(workers(3));
        scene.bind_disk(&scene.first, |_| {});
        scene.set_policy(policy("Hold"));
        choose(&mut scene);
        scene.run_for(minutes(30)).await;
        scene.assert_held(what);
        scene.delete_claim();
        scene.run_for(minutes(15)).await;
        assert!(!scene.is_up(&scene.first), "{what}");
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_with_nothing_but_a_bound_claim_is_not_removed_as_empty() {
    let mut scene = Scene::of(workers(3));
    scene.bind_disk(&scene.first, |_| {});
    scene.set_policy(json!({"empty": {"mode": "Act"}}));
    scene.run_for(minutes(30)).await;
    scene.assert_held("empty");
    assert_eq!(scene.still_up(), 1);
    scene.delete_claim();
    scene.finish().await;
    assert_eq!(scene.still_up(), 0);
}

#[tokio::test(start_paused = true)]
async fn host_paths_and_drivers_that_name_one_node_are_local_too() {
    let kinds: [(&str, Change<Volume>); 3] = [
        ("a hostPath with no affinity", |volume| volume.node_affinity.clear()),
        ("a driver that names the host", |volume| volume.on_host = false),
        ("a driver with a label of its own", |volume| {
            (volume.on_host, volume.node_affinity) = (false, affinity("openebs.io/nodeid", &["7".into()]));
        }),
    ];
    for (what, kind) in kinds {
        let mut scene = Scene::of(workers(3));
        scene
            .edit_node(&scene.first, |node| drop(node.labels.insert("openebs.io/nodeid".into(), "7".into())));
        scene.add_database(kind);
        scene.request(&scene.first);
        scene.run_for(minutes(20)).await;
        assert!(scene.is_up(&scene.first) && !scene.is_cordoned(&scene.first), "{what}");
        assert_eq!((scene.ways("db"), scene.launches()), (vec![], 0), "{what}");
        assert_eq!(scene.reasons(&scene.first), [Reason::LocalVolume], "{what}");
    }
}

#[tokio::test(start_paused = true)]
async fn zonal_and_replicated_volumes_and_a_neighbours_disk_hold_nothing() {
    let kinds: [Change<Scene>; 3] = [
        |scene| {
            let key = "topology.ebs.csi.aws.com/zone";
            let zone = affinity(key, &["eu-west-1a".into()]);
            for id in [&scene.ids[0], &scene.ids[3]] {
                scene.edit_node(id, |node| drop(node.labels.insert(key.into(), "eu-west-1a".into())));
            }
            scene.add_database_on_network(zone);
        },
        |scene| {
            let names: Vec<_> = scene.ids.iter().map(|id| scene.node_name(id)).collect();
            let hosts = affinity("kubernetes.io/hostname", &names);
            scene.add_database_on_network(hosts);
        },
        |scene| scene.bind_disk(&scene.ids[1], |_| {}),
    ];
    for kind in kinds {
        let mut scene = Scene::of(workers(6));
        kind(&mut scene);
        scene.request(&scene.first);
        scene.finish().await;
        assert_eq!((scene.is_up(&scene.first), scene.status().outcome), (false, Some(Outcome::Drained)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_node_is_announced_once_and_leaves_the_budget_to_others() {
    let mut scene = with_database();
    scene.request(&scene.first);
    scene.run_for(minutes(2)).await;
    scene.request(&scene.ids[1]);
    scene.run_for(minutes(50)).await;
    assert_eq!((scene.is_up(&scene.first), scene.is_up(&scene.ids[1]), scene.launches()), (true, false, 1));
    let told = scene.told(NotificationKind::Blocked);
    assert!(told.len() == 1 && told[0].contains(CLAIM), "{told:?}");
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_is_bound_after_admission_makes_the_retirement_back_out() {
    for phase in [Phase::Replacing, Phase::Draining] {
        let mut scene = Scene::running(web(1).with(|web| web.behaviour.stops_in = seconds(25)));
        scene.request(&scene.first);
        scene.run_to_phase(phase).await;
        scene.run_for(seconds(5)).await;
        scene.add_database(|_| {});
        scene.run_for(minutes(30)).await;
        assert!(scene.is_up(&scene.first) && !scene.is_cordoned(&scene.first), "{phase}");
        assert_eq!((scene.ways("db"), scene.size(), scene.launches()), (vec![], (3, 6), 1), "{phase}");
        assert_eq!(scene.reasons(&scene.first), [Reason::LocalVolume], "{phase}");
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_is_bound_to_a_cordoned_empty_node_saves_it() {
    let mut scene = Scene::of(workers(1));
    scene.set_policy(json!({"empty": {"mode": "Act"}}));
    let id = scene.first.clone();
    scene.run_until(minutes(20), |world| world.node(&id).unwrap().unschedulable).await;
    scene.run_for(seconds(2)).await;
    scene.bind_disk(&id, |_| {});
    scene.run_for(minutes(30)).await;
    assert!(scene.is_up(&id) && !scene.is_cordoned(&id));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn an_unused_replacement_that_has_got_data_is_kept() {
    let mut scene = Scene::pinned();
    scene.request(&scene.first);
    scene.run_to_phase(Phase::Draining).await;
    let replacement = scene.replacement();
    scene.bind_disk(&replacement, |_| {});
    scene.cancel(&scene.first);
    scene.run_for(minutes(30)).await;
    assert!(scene.is_up(&replacement) && !scene.is_cordoned(&replacement));
    assert_eq!(scene.reasons(&replacement), [Reason::LocalVolume]);
    scene.delete_claim();
    scene.finish().await;
    assert_eq!((scene.is_up(&replacement), scene.size()), (false, (3, 6)));
}

#[tokio::test(start_paused = true)]
async fn a_karpenter_node_with_data_is_not_deleted() {
    let mut scene = Scene::of(workers(1));
    scene.first = scene.add_node_pool(NodePool { name: "pool".into(), ..NodePool::default() }, 2).remove(0);
    scene.add_database(|_| {});
    scene.request(&scene.first);
    scene.run_for(minutes(20)).await;
    scene.assert_held("Karpenter");
    assert_eq!(scene.calls("delete_node"), []);
}

#[tokio::test(start_paused = true)]
async fn an_instance_whose_node_was_deleted_keeps_its_data() {
    let mut scene = Scene::of(workers(3));
    scene.bind_disk(&scene.first, |_| {});
    scene.set_policy(policy("Hold"));
    let name = scene.node_name(&scene.first);
    scene.account.edit(|account| account.machines.get_mut(&scene.first).unwrap().joins = false);
    scene.cluster.edit(|cluster| cluster.remove_node(&name));
    scene.run_for(minutes(40)).await;
    scene.assert_held("no Node");
}

#[tokio::test(start_paused = true)]
async fn a_repair_reboots_a_node_with_data_and_never_replaces_it() {
    let mut scene = with_database();
    scene.set_policy(json!({"repair": {"mode": "Act", "actions": ["Reboot", "Replace"]}}));
    scene.account.edit(|account| account.machines.get_mut(&scene.first).unwrap().joins = false);
    scene.kill_kubelet(&scene.first);
    scene.run_for(minutes(50)).await;
    assert_eq!((scene.calls("reboot").len(), scene.is_up(&scene.first), scene.launches()), (1, true, 0));
    assert!(scene.was_told(CLAIM));
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn a_roll_sets_a_node_with_data_aside_and_does_not_succeed() {
    let mut scene = with_database();
    scene.publish_and_roll();
    scene.run_for(minutes(90)).await;
    assert_eq!((scene.is_up(&scene.first), scene.still_up(), scene.ways("db")), (true, 1, vec![]));
    let roll = scene.roll("roll");
    let kept = roll.instances.iter().find(|instance| instance.id == scene.first).unwrap();
    assert_eq!((roll.phase, kept.state), (RollPhase::Incomplete, RollState::SetAside));
    assert!(kept.blocker.as_ref().unwrap().contains(CLAIM));
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_chosen_while_the_volumes_cannot_be_read() {
    for fault in [InjectedFault::Timeout, InjectedFault::Fail(ApiErrorKind::Refused)] {
        let mut scene = with_database();
        scene.inject(Rule::new(fault).calls(&["volumes", "pinned_volumes"]));
        scene.bind_spare_disk(&scene.ids[1]);
        scene.ids[..2].iter().for_each(|id| scene.request(id));
        scene.run_for(minutes(90)).await;
        assert_eq!((scene.still_up(), scene.ways("db")), (3, vec![]));
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn a_roll_ends_though_its_unused_replacement_has_taken_on_data() {
    let mut scene = Scene::pinned();
    scene.publish_and_roll();
    let unused = scene.run_to_new_node().await;
    scene.bind_spare_disk(&unused);
    scene.edit_roll("roll", |spec| spec.aborted = true);
    scene.run_for(minutes(75)).await;
    assert_eq!(
        (scene.roll("roll").phase, scene.reasons(&unused)),
        (RollPhase::Aborted, vec![Reason::LocalVolume])
    );
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn discard_lets_every_choice_go_and_names_the_claim() {
    for (what, choose) in CHOICES {
        let mut scene = Scene::of(workers(3));
        scene.bind_disk(&scene.first, |_| {});
        scene.set_policy(policy("Discard"));
        choose(&mut scene);
        scene.run_for(minutes(30)).await;
        assert!(!scene.is_up(&scene.first), "{what}");
        assert!(scene.status().outcome_reason.unwrap().contains(CLAIM) && scene.was_told(CLAIM), "{what}");
        scene.assert_safe();
    }
}

#[tokio::test(start_paused = true)]
async fn discard_for_one_group_leaves_the_others_held() {
    let mut scene = with_database();
    let cache = scene.add_group(ScalingGroup::attached("cache", CLUSTER, 2)).remove(0);
    scene.bind_spare_disk(&cache);
    scene.set_policy(json!({"overrides": [{"groups": ["cache"], "drain": {"localVolumes": "Discard"}}]}));
    [&scene.first, &cache].into_iter().for_each(|id| scene.request(id));
    scene.run_for(minutes(30)).await;
    scene.assert_held("the other group");
    assert_eq!((scene.is_up(&cache), scene.status_of(&cache).outcome), (false, Some(Outcome::Drained)));
    assert!(scene.was_told("shop/scratch"));
}

#[tokio::test(start_paused = true)]
async fn a_forced_retirement_goes_on_and_names_the_data_that_it_lost() {
    let forces: [Change<Scene>; 2] = [|scene| scene.scale_in(), |scene| scene.interrupt(&scene.first)];
    for (force, has_pod) in forces.into_iter().flat_map(|force| [(force, true), (force, false)]) {
        let mut scene = if has_pod { with_database() } else { Scene::of(workers(3)) };
        scene.bind_disk(&scene.first, |_| {});
        force(&mut scene);
        scene.run_for(minutes(5)).await;
        assert_eq!(
            (scene.is_up(&scene.first), scene.ways("db")),
            (false, vec![Way::Evicted; has_pod.into()])
        );
        scene.finish().await;
        scene.assert_harm(Outcome::Forced, &CLAIM);
        assert_eq!(scene.status().drain.unwrap().local_volumes, Some(vec![shop("data-db-0")]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_termination_through_ec2_names_the_data_that_it_lost() {
    let mut scene = with_database();
    scene.account.edit(|account| account.terminate_instance(&scene.first)).unwrap();
    scene.finish().await;
    assert_eq!(scene.ways("db")[0], Way::Killed);
    scene.assert_harm(Outcome::Undrained, &CLAIM);
}

#[tokio::test(start_paused = true)]
async fn lost_data_is_named_even_if_the_node_went_before_any_notice_came() {
    let mut scene = with_database();
    scene.courier = Box::new(|_| vec![]);
    scene.account.edit(|account| account.terminate_instance(&scene.first)).unwrap();
    let first = scene.first.clone();
    assert!(scene.run_until(minutes(1), |world| world.node(&first).is_none()).await);
    scene.courier = Box::new(|_| vec![seconds(0)]);
    scene.run_for(minutes(5)).await;
    scene.finish().await;
    scene.assert_harm(Outcome::Undrained, &CLAIM);
}

#[tokio::test(start_paused = true)]
async fn data_under_an_earlier_node_name_is_named_though_ec2_was_unreadable_at_first() {
    let mut scene = Scene::of(workers(3));
    scene.bind_disk(&scene.first, |_| {});
    scene.cluster.edit(|cluster| cluster.register_again(&scene.first, "renamed"));
    scene.run_for(minutes(1)).await;
    scene.inject(refusing("instances").lasting(seconds(30)));
    scene.interrupt(&scene.first);
    scene.run_for(minutes(5)).await;
    scene.finish().await;
    scene.assert_harm(Outcome::Forced, &CLAIM);
}

#[tokio::test(start_paused = true)]
async fn unreadable_volumes_do_not_hold_up_a_spot_drain() {
    let mut scene = with_database();
    scene.inject(Rule::new(InjectedFault::Timeout).calls(&["volumes", "pinned_volumes"]));
    scene.interrupt(&scene.first);
    scene.run_for(seconds(20)).await;
    assert_eq!(scene.ways("db"), [Way::Evicted]);
    scene.finish().await;
}

//! Which pods are evicted, in what order, and what each refusal means.

use crate::scene::*;

fn app(name: &str) -> Workload {
    plain(Workload::deployment("shop", name, 1))
}

#[tokio::test(start_paused = true)]
async fn a_successor_with_the_same_name_is_untouched() {
    let mut scene =
        Scene::running(Workload::stateful_set("shop", "db", 1).with(|db| db.behaviour.stops_in = seconds(0)));
    scene.inject(Rule::new(InjectedFault::Slow(seconds(2))).calls(&["evict"]));
    scene.scale_in();
    let id = scene.first.clone();
    scene.run_until(minutes(1), |world| world.node(&id).unwrap().unschedulable).await;
    scene.run_for(seconds(1)).await;
    scene.cluster.edit(|cluster| cluster.remove_pod(&shop("db-0"), seconds(1), Way::ByAnother));
    scene.finish().await;
    assert_eq!((scene.calls("evict").len(), scene.ways("db")), (1, vec![Way::ByAnother]));
}

#[tokio::test(start_paused = true)]
async fn each_refusal_gets_its_own_reason_and_other_pods_proceed() {
    let mut scene = Scene::running(app("free"));
    let refusals = [
        ("closing", Refusal::NamespaceTerminating),
        ("guarded", Refusal::Webhook("the webhook said no".into())),
        ("secret", Refusal::Forbidden("RBAC".into())),
    ];
    for (name, refusal) in refusals {
        scene.put(app(name).with(|app| app.behaviour.refusal = Some(refusal)));
    }
    for name in ["pinned", "twice"] {
        scene.put(app(name));
        scene.protect(name, 1);
    }
    scene.add_pdb(offramp_core::kubernetes::Pdb {
        name: shop("again"),
        ..pdb("shop", "twice", None, Some(Amount::Count(1)))
    });
    scene.scale_in();
    scene.run_for(minutes(1)).await;

    assert_eq!(scene.ways("free"), [Way::Evicted]);
    let expected = [
        Reason::PdbNeverAllows,
        Reason::PdbsOverlap,
        Reason::EvictionForbidden,
        Reason::WebhookRefuses,
        Reason::NamespaceTerminating,
    ];
    assert_eq!(scene.reasons(&scene.first), expected);
    let overlap = scene.status().blockers[1].problem();
    assert!(overlap.contains("PDB again") && overlap.contains("PDB twice"), "{overlap}");
    scene.assert_safe();
}

#[tokio::test(start_paused = true)]
async fn throttling_is_honoured_and_is_no_pdb_block() {
    let throttled = Refusal::Throttled { retry_after: Some(seconds(12)) };
    let mut scene = Scene::running(app("web").with(|web| web.behaviour.refusal = Some(throttled)));
    scene.scale_in();
    scene.run_for(seconds(49)).await;
    assert_eq!((scene.reasons(&scene.first), scene.status().blocked_since), (vec![Reason::Throttled], None));
    let calls = scene.calls("evict");
    assert!(
        calls.len() > 4 && calls.windows(2).all(|pair| pair[1].at >= pair[0].at + seconds(12)),
        "{calls:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_workload_that_tolerates_everything_is_evicted_a_few_times_and_then_named() {
    let mut scene = Scene::of(workers(1));
    scene.put(web(1).with(|web| web.template.placement.tolerations = vec![Toleration::default()]));
    scene.scale_in();
    scene.finish().await;
    let evictions = scene.ways("web").into_iter().filter(|way| *way == Way::Evicted).count();
    assert!((2..=8).contains(&evictions), "{evictions}");
    assert_eq!(scene.answer().0, HookResult::Continue);
    assert!(scene.entries(EntryKind::Warning).iter().any(|(_, it)| it.contains("Deployment web in shop")));
}

#[tokio::test(start_paused = true)]
async fn agents_outlive_the_app_and_critical_pods_go_last() {
    let mut scene = Scene::running(
        app("web").with(|web| (web.template.grace, web.behaviour.stops_in) = (seconds(150), seconds(120))),
    );
    scene.put(app("dns").with(|dns| dns.template.priority = 2_000_000_000));
    scene.add_workload(Workload::daemon_set("kube-system", "logs"), &[]);
    let node = Some(scene.node_name(&scene.first));
    let pod = |name: &str, phase| Pod { name: shop(name), node: node.clone(), phase, ..Pod::default() };
    let owner = |kind: &str| Some(Owner { kind: kind.into(), name: "other".into() });
    let stay = [
        Pod { tied_to_node: true, ready: true, ..pod("static", PodPhase::Running) },
        Pod { owner: owner("Job"), ..pod("job", PodPhase::Succeeded) },
        Pod { owner: owner("DaemonSet"), ..pod("failed-agent", PodPhase::Failed) },
    ];
    scene.cluster.edit(|cluster| stay.into_iter().for_each(|pod| cluster.add_pod(pod, Behaviour::default())));
    scene.set_policy(json!({"drain": {"flushDelay": "30s"}}));
    scene.scale_in();
    scene.finish().await;

    assert_eq!(scene.calls("evict").len(), 2);
    let dns_evicted_at = scene.removals("dns")[0].at;
    assert_near(dns_evicted_at, scene.removals("web")[0].at + seconds(120), seconds(16));
    assert_near(scene.answer().1, dns_evicted_at + seconds(35), seconds(3));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_lands_late_is_caught() {
    let mut scene = Scene::running(web(1).with(|web| web.behaviour.stops_in = seconds(15)));
    scene.scale_in();
    scene.run_for(seconds(8)).await;
    scene.put(app("late"));
    scene.finish().await;
    assert_eq!(scene.ways("late"), [Way::Evicted]);
}

fn with_job_marked(mark: &str) -> Scene {
    Scene::running(marked_job(minutes(10)).with(|job| job.template.do_not_disrupt = Some(mark.into())))
}

#[tokio::test(start_paused = true)]
async fn a_marked_job_defers_a_choice_holds_a_hook_and_yields_to_spot() {
    for mark in ["cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt"] {
        let mut chosen = with_job_marked(mark);
        chosen
            .cluster
            .edit(|cluster| cluster.edit_roll(GROUP, |spec| (spec.group, spec.all) = (GROUP.into(), true)));
        chosen.run_for(minutes(9)).await;
        assert_eq!(
            (chosen.reasons(&chosen.first), chosen.status().phase),
            (vec![Reason::DoNotDisrupt], Phase::Queued)
        );
        chosen.finish().await;
        assert!(!chosen.ways("report").contains(&Way::Evicted) && !chosen.is_up(&chosen.first));

        let mut hooked = with_job_marked(mark);
        hooked.scale_in();
        hooked.finish().await;
        assert_eq!((hooked.calls("evict").len(), hooked.answer().0), (0, HookResult::Continue));
        assert_near(hooked.answer().1, START + minutes(10), seconds(16));

        let mut interrupted = with_job_marked(mark);
        interrupted.interrupt(&interrupted.first);
        interrupted.run_for(seconds(3)).await;
        assert_eq!(interrupted.ways("report"), [Way::Evicted]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_spot_node_that_cannot_be_cordoned_still_loses_its_pods_once() {
    let mut scene = Scene::running(web(2));
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["change_node"]));
    scene.run_for(seconds(2)).await;
    scene.interrupt(&scene.first);
    scene.run_for(minutes(1)).await;
    assert!((2..=4).contains(&scene.calls("evict").len()));
    assert!(scene.entries(EntryKind::Warning)[0].1.contains("cannot be cordoned"));
}

#[tokio::test(start_paused = true)]
async fn pods_that_land_while_the_cordon_fails_are_not_left_behind() {
    let mut scene = Scene::of(workers(3));
    scene.inject(
        Rule::new(InjectedFault::Fail(ApiErrorKind::Unknown)).calls(&["change_node"]).lasting(minutes(3)),
    );
    scene.scale_in();
    scene.run_for(minutes(2)).await;
    scene.put(web(6));
    scene.protect("web", 5);
    scene.finish().await;
    assert_eq!(scene.ways("web"), [Way::Evicted; 6]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_deletion_holds_up_no_other_pod() {
    let mut scene = Scene::pinned();
    scene.put(app("free"));
    scene.set_policy(json!({"teardownUntil": START + minutes(60)}));
    scene.inject(Rule::new(InjectedFault::Fail(ApiErrorKind::Refused)).calls(&["delete_pod"]));
    scene.scale_in();
    scene.run_for(minutes(1)).await;
    assert_eq!(
        (scene.ways("free"), scene.reasons(&scene.first)),
        (vec![Way::Evicted], vec![Reason::EvictionForbidden])
    );
    assert!(scene.calls("delete_pod").len() < 15);
}

#[tokio::test(start_paused = true)]
async fn a_hook_is_answered_only_once_the_kubelet_has_removed_the_stopped_pod() {
    let mut scene = Scene::running(Workload::stateful_set("shop", "db", 1).with(|db| db.volumes = false));
    scene.account.edit(|account| account.timings.shutdown = SignedDuration::ZERO);
    scene.run_for(seconds(1)).await;
    scene.scale_in();
    scene.run_to_first_removal().await;
    scene.run_for(seconds(20)).await;
    assert_eq!((scene.ready("db"), scene.is_up(&scene.first)), (1, false));
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_killed_at_the_end_of_its_grace_period_is_named() {
    let mut scene = Scene::running(web(1).with(|web| web.behaviour.stops_in = minutes(5)));
    let pod = scene.pod_of("web");
    scene.scale_in();
    scene.finish().await;
    assert!(scene.was_told(&format!("pod {pod} did not stop within its grace period")));
}

use serde_json::{Value, json};

use super::*;

#[cfg(test)]
fn sample(name: &str) -> Value {
    serde_json::from_slice(&fs::read(Path::new(HERE).join(format!("../../../events/{name}.json"))).unwrap())
        .unwrap()
}

fn piped(options: &str, events: &Value) -> Run {
    run(&mut command(&format!("replay - -o json {options}")), events.to_string().as_bytes())
}

/// Each instance's outcome, or its phase if it has none.
fn ends(story: &Value) -> Vec<&str> {
    let instances = story["instances"].as_array().into_iter().flatten();
    instances.map(|it| it["outcome"].as_str().or(it["phase"].as_str()).unwrap_or("left alone")).collect()
}

#[test]
fn a_scale_in_is_told_from_its_event_to_the_end_of_the_instance() {
    offramp("replay scale-in").assert_prints("replay-scale-in.txt");
}

#[test]
fn a_spot_interruption_is_drained_before_its_deadline() {
    offramp("replay spot-interruption").assert_prints("replay-spot-interruption.txt");
}

#[test]
fn a_bad_replacement_is_caught_and_the_old_node_stays() {
    offramp("replay health-retirement --bad-image").assert_prints("replay-bad-image.txt");
    let story = offramp("replay health-retirement --bad-image -o json").json();
    let fewest = story["services"].as_array().unwrap().iter().map(|service| &service["fewestReady"]);
    assert_eq!(fewest.collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn a_service_that_a_bad_image_takes_down_is_named() {
    let policy = json!({
        "apiVersion": "offramp.internal/v1", "kind": "RetirementPolicy", "metadata": {"name": "default"},
        "spec": {"workloads": [
            {"name": "plain", "selector": {"matchLabels": {"app": "mailer"}}, "action": "Evict"},
            // Or these would go first, and show the fault.
            {"name": "later", "namespaces": ["shop"], "order": 1},
        ]},
    });
    let said =
        run(&mut command("replay health-retirement --bad-image --policy -"), policy.to_string().as_bytes());
    assert!(
        said.stdout.contains("Down for a time: Deployment shop/mailer."),
        "{}{}",
        said.stdout,
        said.stderr
    );
}

#[test]
fn a_later_event_arrives_in_the_middle_whatever_the_order_of_the_files() {
    offramp("replay health-closed health-retirement").assert_prints("replay-called-off.txt");
}

#[test]
fn a_snapshot_shows_the_pod_that_its_pdb_pins() {
    let mut replay = offramp("replay spot-interruption --snapshot snapshot.yaml");
    assert_eq!(
        std::mem::take(&mut replay.stderr),
        "warning: no operator or webhook runs here, and one may move bank/ledger-0 past its closed PDB\n"
    );
    replay.assert_prints("replay-snapshot.txt");
}

#[test]
fn a_hook_shows_its_own_verdicts_and_each_of_its_waits() {
    offramp("replay scale-in --snapshot shop.yaml --node node-a").assert_prints("replay-hook-waits.txt");
}

#[test]
fn the_table_of_verdicts_follows_the_cause() {
    // All of the StatefulSet is on the node, and each pod takes longer to serve than a spot notice lasts.
    let slow = include_str!("inputs/shop.yaml")
        .replace("nodeName: node-b", "nodeName: node-a")
        .replace("db, namespace: shop}\nspec: {", "db, namespace: shop}\nspec: {minReadySeconds: 300, ");
    for (sample, row) in [
        ("health-retirement", "Pod shop/debug 1 1 it has no controller, so it blocks a planned"),
        ("spot-interruption", "Pod shop/debug 1 0 it has no controller, so it is evicted for good"),
        ("scale-in", "StatefulSet shop/db 3 2 1 at a time Deployment"),
        ("spot-interruption", "StatefulSet shop/db 3 1 1 at a time; evicted when the wait runs out"),
        ("spot-hibernation", "Job shop/report 1 0 goes with the machine"),
        ("instance-terminated", "Deployment shop/web 3 0 goes with the machine"),
    ] {
        let line = format!("replay {sample} --snapshot - --node node-a");
        let said = run(&mut command(&line), slow.as_bytes());
        let words = Vec::from_iter(said.stdout.split_whitespace()).join(" ");
        assert!(words.contains(row), "{row}:\n{}{}", said.stdout, said.stderr);
    }
}

#[test]
fn junk_in_a_batch_is_set_aside_and_the_rest_is_handled() {
    let replay = offramp("replay batch.json");
    assert_eq!(replay.status, 1);
    replay.assert_prints("replay-batch.txt");
}

#[test]
fn every_sample_comes_to_its_end_within_80_columns_and_the_same_way_twice() {
    for listed in offramp("replay --list -o json").json().as_array().unwrap() {
        let name = listed["name"].as_str().unwrap();
        let expected: &[&str] = match name {
            "spot-hibernation" | "instance-stopping" | "instance-terminated" => &["Undrained"],
            "root-volume-swap" | "launch-into-warm-pool" => &["Survived"],
            "launch" | "launch-from-warm-pool" => &["Joined"],
            "health-closed" => &["Cancelled"],
            "health-several-instances" => &["Drained", "Drained", "Cancelled"],
            "direct-canary" | "malformed" => &[],
            _ if name.starts_with("ignored-") => &[],
            _ => &["Drained"],
        };
        let replay = offramp(&format!("replay {name} -o json"));
        assert_eq!(ends(&replay.json()), expected, "{name}");
        assert_eq!(replay.status, i32::from(name == "malformed"), "{name}");
        assert_eq!(offramp(&format!("replay {name} -o json")), replay, "{name}");
        let text = offramp(&format!("replay {name}")).stdout;
        assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
    }
}

#[test]
fn a_hook_plays_the_same_with_or_without_its_envelope_and_twice_is_once() {
    let story = |samples| offramp(&format!("replay {samples} -o json")).json();
    let wrapped = story("scale-in");
    assert_eq!(wrapped["instances"][0]["pods"], json!({"total": 3, "evicted": 3, "deleted": 0, "lost": 0}));
    assert_eq!(story("direct-scale-in")["timeline"], wrapped["timeline"]);
    assert_eq!(story("direct-scale-in-through-sns")["timeline"], wrapped["timeline"]);
    assert_eq!(story("scale-in direct-scale-in")["instances"], wrapped["instances"]);
}

#[test]
fn in_a_storm_each_instance_keeps_its_own_story() {
    let notice = |number: u32| {
        let mut event = sample("spot-interruption");
        event["detail"]["instance-id"] = json!(format!("i-0abc{number:013}"));
        event
    };
    let story = piped("", &(0..12).map(notice).collect()).json();
    assert_eq!(ends(&story), ["Drained"; 12]);
    assert!(story["instances"].as_array().unwrap().iter().all(|it| it["pods"]["evicted"] == 3), "{story}");
    let refused = piped("", &(0..201).map(notice).collect());
    assert!(refused.stderr.starts_with("error: the events name 201 instances, and the limit is 200"));
}

#[test]
fn a_policy_changes_the_end() {
    let story = offramp("replay health-retirement --policy policy.yaml -o json").json();
    assert_eq!(ends(&story), ["Queued"]);
    assert_eq!(story["instances"][0]["pods"]["evicted"], 0);
}

#[test]
fn events_years_apart_and_under_any_names_are_all_played() {
    let mut later = sample("scale-in");
    later["time"] = json!("2031-01-01T00:00:00Z");
    later["detail"]["EC2InstanceId"] = json!("i-0fedcba9876543210");
    later["detail"]["LifecycleHookName"] = json!("my-own-hook");
    later["detail"]["AutoScalingGroupName"] = json!("a\u{1b}[2J\nb");
    let events = json!([later, sample("spot-interruption")]);
    assert_eq!(ends(&piped("", &events).json()), ["Drained", "Drained"]);
    let text = run(command("replay -").env("CLICOLOR_FORCE", "1"), events.to_string().as_bytes()).stdout;
    assert!(
        text.contains(r"a\u{1b}[2J\nb") && text.contains("2031-01-01") && !text.contains("\u{1b}[2J"),
        "{text}"
    );
}

#[test]
fn ones_own_event_must_name_a_node_of_the_snapshot_or_be_aimed_at_one() {
    let refused = piped("--snapshot snapshot.yaml", &sample("spot-interruption"));
    let stderr =
        "error: the snapshot has no node of i-0a1b2c3d4e5f60001\n  fix: give --node one of node-a, node-b\n";
    assert_eq!((refused.status, refused.stderr.as_str()), (2, stderr));
    let story = piped("--snapshot snapshot.yaml --node node-a", &sample("spot-interruption")).json();
    assert_eq!((&story["instances"][0]["node"], ends(&story)), (&json!("node-a"), vec!["Drained"]));
}

#[test]
fn an_unknown_name_points_to_the_list() {
    let refused = offramp("replay spot");
    assert_eq!(refused.status, 2);
    assert!(refused.stderr.contains("spot is neither a file nor a built-in sample"));
    assert!(refused.stderr.contains("offramp replay --list"));
}

#[test]
fn a_local_volume_holds_a_rebalance_and_is_named_when_a_scale_in_loses_it() {
    for (sample, ending) in [("rebalance", "Still Queued"), ("scale-in", "Forced")] {
        let replay = offramp(&format!("replay {sample} --snapshot local-volumes.yaml --node node-a"));
        let summary = replay.stdout.rsplit_once(ending).map(|(_, summary)| summary);
        assert!(summary.is_some_and(|text| text.contains("shop/data-ledger-0")), "{}", replay.stdout);
    }
}

#[test]
fn a_karpenter_node_of_a_snapshot_is_in_no_auto_scaling_group() {
    let dump = std::fs::read_to_string(format!("{}/inputs/snapshot.yaml", super::HERE)).unwrap();
    let scales_up = |dump: &str| {
        let line = "replay health-retirement --snapshot - --node node-a -o json";
        let story = run(&mut command(line), dump.as_bytes()).json();
        let told = |kind: &str| story["timeline"].as_array().unwrap().iter().any(|it| it["kind"] == kind);
        assert!(told("Started"), "{story}");
        told("CapacityRaised")
    };
    assert!(scales_up(&dump.replace("eks.amazonaws.com/nodegroup", "kops.k8s.io/instancegroup")));
    assert!(!scales_up(&dump.replace("eks.amazonaws.com/nodegroup", "karpenter.sh/nodepool")));
}

#[test]
fn a_health_event_that_is_ignored_for_its_category_has_that_quoted() {
    let mut event = sample("health-retirement");
    event["detail"]["eventTypeCategory"] = json!("scheduledchange");
    let story = piped("", &event).stdout;
    assert!(story.contains(r#"of category \"scheduledchange\""#), "{story}");
}

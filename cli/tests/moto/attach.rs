use offramp_aws::AwsCloud;
use offramp_engine::Cloud;
use serde_json::{Value, json};

use crate::{OF_DEMO, Rig};

/// Every group's tags and hooks, and how many instances have Offramp's tag.
async fn state(rig: &Rig) -> Value {
    let account = &rig.moto.account;
    let tagged =
        AwsCloud::new(account.clone(), "demo").instances_tagged(&"offramp/managed".parse().unwrap()).await;
    let mut state = json!({"instances": tagged.unwrap().len()});
    for group in account.all_groups().await.unwrap() {
        let hooks = account.hook_details(&group.name).await.unwrap().into_iter();
        let hooks: Vec<_> =
            hooks.map(|h| json!([h.lifecycle_hook_name, h.heartbeat_timeout, h.default_result])).collect();
        state[&group.name] = json!({"tags": group.tags, "hooks": hooks});
    }
    state
}

#[tokio::test]
async fn groups_are_attached_only_when_safe_and_detached_without_a_trace() {
    let rig = Rig::start().await;
    rig.moto.add_group("workers", 2, &[OF_DEMO]).await;
    rig.moto
        .add_group("eks-apps-1", 1, &[("eks:nodegroup-name", "apps"), ("eks:cluster-name", "demo")])
        .await;
    rig.moto.add_group("prod", 1, &[("kubernetes.io/cluster/prod", "owned")]).await;
    rig.moto.add_group("database", 1, &[]).await;
    let before = state(&rig).await;

    for (args, code, phrase) in [
        ("attach --cluster demo --all --dry-run", 0, "Dry run: 2 groups would change."),
        ("attach --cluster demo", 2, "GROUP"),
        ("attach --cluster dmeo workers", 1, "EKS has no cluster named dmeo"),
        ("attach --cluster demo workers missing", 2, "has no group missing"),
        ("detach --cluster demo wrokers", 2, "the nearest name is workers"),
        ("attach --cluster demo prod --yes", 1, "name the cluster prod"),
        ("attach --cluster demo workers database", 2, "no tag shows that it belongs to demo"),
        ("attach --cluster demo workers --repair", 1, "nothing was changed"),
    ] {
        rig.offramp(args).await.ends(code, &[phrase]);
        assert_eq!(state(&rig).await, before, "{args}");
    }

    rig.offramp("attach --cluster demo --all")
        .await
        .ends(0, &["Changed 2 groups.", "no Offramp is deployed"]);
    let attached = state(&rig).await;
    assert_eq!(
        (&attached["instances"], &attached["workers"]["tags"]["offramp/managed"]),
        (&json!(3), &json!("demo"))
    );
    assert_eq!(attached["workers"]["hooks"], json!([["offramp-terminate", 300, "CONTINUE"]]));
    assert_eq!(attached["eks-apps-1"]["hooks"], json!([]));
    assert_eq!((&attached["prod"], &attached["database"]), (&before["prod"], &before["database"]));
    rig.offramp("attach --cluster demo --all").await.ends(0, &["Changed 0 groups."]);

    let ran = rig.offramp("attach --cluster demo apps --launch-hook --node-group-hook -o json").await;
    let changes = serde_json::from_str::<Value>(&ran.out).unwrap()["groups"][0]["changes"].take();
    assert_eq!([&changes[0]["hook"], &changes[1]["hook"]], ["offramp-terminate", "offramp-launch"]);

    rig.offramp("detach --cluster other workers").await.ends(1, &["name the cluster demo"]);
    rig.offramp("detach --cluster other --all").await.ends(1, &["no group was found"]);
    rig.offramp("detach --cluster demo --all").await.ends(2, &["could not be looked for", "--yes"]);
    rig.offramp("detach --cluster demo --all --yes").await.ends(0, &["Changed 2 groups."]);
    assert_eq!(state(&rig).await, before);
    rig.offramp("detach --cluster demo workers").await.ends(0, &["nothing to change"]);
}

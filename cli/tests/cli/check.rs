use crate::{command, offramp, run};

#[test]
fn a_pinned_pod_in_a_snapshot_fails_the_check_of_its_node_and_group() {
    let all = offramp("check --snapshot snapshot.yaml -o json");
    let finding = &all.json()["findings"][0];
    assert_eq!((all.status, &finding["reason"]), (1, &"PdbNeverAllows".into()));
    assert_eq!(finding["pods"], serde_json::json!([{"name": "ledger-0", "node": "node-b"}]));
    assert_eq!(offramp("check --snapshot snapshot.yaml --group general").status, 1);
    assert_eq!(offramp("check --snapshot snapshot.yaml i-0f00000000000000b").status, 1);
    let clear = offramp("check --snapshot snapshot.yaml node-a");
    assert_eq!(
        (clear.status, clear.stdout.as_str()),
        (
            0,
            "WORKLOAD             READY  FEWEST READY  HOW IT MOVES\nDeployment bank/api  2      1             1 at a time\n\nNothing would block a drain. Checked 1 pod on 1 node.\n"
        )
    );
}

#[test]
fn the_manual_shows_the_table_that_check_prints() {
    let said = offramp("check --snapshot shop.yaml node-a").stdout;
    let table = said.split("\n\n").find(|part| part.starts_with("WORKLOAD")).unwrap().trim_end();
    let manual = include_str!("../../../docs/reference/workloads.md");
    assert!(
        manual.contains(&format!("```\n{table}\n```")),
        "docs/reference/workloads.md should show:\n{table}"
    );
}

#[test]
fn a_check_that_would_look_at_nothing_is_misuse() {
    let unknown = offramp("check --snapshot snapshot.yaml --group genral");
    assert!(unknown.status == 2 && unknown.stderr.contains("the nearest name is general"), "{unknown:?}");
    let podless = run(&mut command("check --snapshot -"), br#"{"kind": "Node", "metadata": {"name": "a"}}"#);
    assert!(podless.status == 2 && podless.stderr.contains("no pods"), "{podless:?}");
}

#[test]
fn a_claim_on_a_local_volume_is_a_finding_with_or_without_a_pod() {
    let text = offramp("check --snapshot local-volumes.yaml");
    assert_eq!(text.status, 1);
    text.assert_prints("check-local-volumes.txt");
    let by_id = offramp("check --snapshot local-volumes.yaml i-0f00000000000000b -o json").json();
    let [finding] = &by_id["findings"].as_array().unwrap()[..] else { panic!("{by_id}") };
    let facts = [&finding["reason"], &finding["workload"]["name"], &finding["node"]];
    assert_eq!(facts, ["LocalVolume", "archive", "node-b"]);
    assert_eq!(offramp("check --snapshot local-volumes.yaml node-c").status, 0);
}

#[test]
fn a_local_volume_that_the_policy_discards_is_only_a_warning() {
    let policy = b"kind: RetirementPolicy\nmetadata: {name: default}\nspec: {drain: {localVolumes: Discard}}";
    let check = run(&mut command("check --snapshot local-volumes.yaml --snapshot - -o json"), policy);
    let report = check.json();
    let reasons: Vec<_> = report["warnings"].as_array().unwrap().iter().map(|it| &it["reason"]).collect();
    assert_eq!(check.status, 0);
    assert_eq!(reasons, ["LocalVolumeDiscarded"; 2]);
}

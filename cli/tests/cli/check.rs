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
        (0, "Nothing would block a drain. Checked 1 pod on 1 node.\n")
    );
}

#[test]
fn a_check_that_would_look_at_nothing_is_misuse() {
    let unknown = offramp("check --snapshot snapshot.yaml --group genral");
    assert!(unknown.status == 2 && unknown.stderr.contains("labels name general"), "{unknown:?}");
    let podless = run(&mut command("check --snapshot -"), br#"{"kind": "Node", "metadata": {"name": "a"}}"#);
    assert!(podless.status == 2 && podless.stderr.contains("no pods"), "{podless:?}");
}

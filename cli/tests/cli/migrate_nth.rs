use super::*;

#[test]
fn helm_values_become_a_policy_with_the_rest_as_its_comments() {
    offramp("migrate-nth nth-values.yaml --cluster demo --hook nth-terminate")
        .assert_prints("migrate-nth.txt");
}

#[test]
fn every_parameter_is_one_that_the_stack_has() {
    let template = fs::read_to_string(Path::new(HERE).join("../../../infra/sam/template.yaml")).unwrap();
    let migration = offramp("migrate-nth nth-values.yaml --cluster demo -o json").json();
    let parameters = migration["parameters"].as_object().unwrap();
    assert_eq!(parameters.len(), 6);
    for name in parameters.keys().map(String::as_str).chain(["Shadow", "WebhookUrlFrom", "NotifyTopicArn"]) {
        assert!(template.contains(&format!("\n  {name}:\n    Type: String")), "{name}");
    }
}

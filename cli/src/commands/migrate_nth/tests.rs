use offramp_core::policy::Policy;

use super::{translate::Status::*, *};
use crate::input::policy;

fn migrate(text: &str) -> Result<Migration, String> {
    let migration =
        Migration::of(&Input::from_bytes("f", text).unwrap(), &Args::default()).map_err(|p| p.cause)?;
    let mut page = Page::new(80);
    migration.draw(&mut page);
    let printed = policy::read(&Input::from_bytes("output", page.plain()).unwrap()).unwrap();
    assert_eq!(Ok(printed), Policy::from_spec(&migration.policy["spec"]));
    Ok(migration)
}

fn deployment(container: Value) -> Migration {
    let sidecar = json!({"env": [{"name": "LOG_LEVEL", "value": "trace"}]});
    let workload =
        json!({"kind": "Deployment", "spec": {"template": {"spec": {"containers": [sidecar, container]}}}});
    migrate(&json!({"kind": "List", "items": [{"kind": "Service"}, workload]}).to_string()).unwrap()
}

fn environment(pairs: &[(&str, &str)]) -> Value {
    let queue = [("ENABLE_SQS_TERMINATION_DRAINING", "true")];
    queue.iter().chain(pairs).map(|(name, value)| json!({"name": name, "value": value})).collect()
}

fn verdict<'a>(migration: &'a Migration, setting: &str) -> (Status, &'a str) {
    let verdict = migration.settings.iter().find(|verdict| verdict.setting == setting).unwrap();
    (verdict.status, &verdict.note)
}

#[test]
fn a_flag_beats_the_environment_and_a_new_name_beats_an_old_one() {
    let migration = deployment(json!({
        "env": environment(&[("MANAGED_TAG", "new"), ("HEARTBEAT_UNTIL", "600"), ("TAINT_NODE", "1"), ("WAIT", "45"), ("DRY_RUN", "")]),
        "args": ["--managed-asg-tag=old", "-heartbeat-until", "5400", "--taint-node=false", "--dry-run",
                 "--complete-lifecycle-action-delay-seconds=$(WAIT)", "--grace-period", "-1"],
    }));
    assert_eq!(migration.policy["spec"], json!({"drain": {"flushDelay": "45s", "hookDeadline": "1h30m"}}));
    assert_eq!(
        (&migration.parameters["ExtraTags"][..], &migration.parameters["Shadow"][..]),
        ("new", "true")
    );
    assert_eq!(verdict(&migration, "--managed-asg-tag"), (NotNeeded, "Overridden by MANAGED_TAG."));
    assert_eq!(verdict(&migration, "--grace-period").0, NotNeeded);
}

#[test]
fn old_names_count_when_they_stand_alone() {
    let tagged = migrate("enableSqsTerminationDraining: true\nmanagedAsgTag: old\ngracePeriod: 30").unwrap();
    assert_eq!(tagged.parameters["ExtraTags"], "old");
    assert_eq!(verdict(&tagged, "gracePeriod").0, NoEquivalent);
    let unchecked = migrate("enableSqsTerminationDraining: yes\ncheckASGTagBeforeDraining: false").unwrap();
    assert_eq!(unchecked.parameters.get("ExtraTags"), None);
    assert!(unchecked.to_do[0].contains("offramp attach"));
}

#[test]
fn values_are_found_wherever_helm_users_keep_them() {
    for text in [
        "USER-SUPPLIED VALUES:\nqueueURL: q\nheartbeatInterval: 60",
        "aws-node-termination-handler: {queueURL: q, heartbeatInterval: '60'}",
        "kind: HelmRelease\nspec: {values: {queueURL: q, heartbeatInterval: 60}}",
        "queueURL: q\nheartbeatInterval: -1\nextraEnv: [{name: HEARTBEAT_INTERVAL, value: '60'}]",
    ] {
        let migration = migrate(text).unwrap();
        assert_eq!(migration.policy["spec"], json!({"drain": {"hookDeadline": "2d"}}), "{text}");
        assert!(migration.settings.iter().all(|verdict| verdict.status != NoEquivalent), "{text}");
    }
}

#[test]
fn the_event_switches_count_only_without_a_queue() {
    let switches = "enableScheduledEventDraining: false\nenableRebalanceMonitoring: true";
    let spec = |text: &str| migrate(text).unwrap().policy["spec"].clone();
    assert_eq!(spec(switches), json!({"health": {"mode": "Ignore"}, "rebalance": {"mode": "Report"}}));
    assert_eq!(spec(&format!("{switches}\nenableSqsTerminationDraining: true")), json!({}));
}

#[test]
fn a_value_kept_elsewhere_is_never_taken_for_its_default() {
    let migration = deployment(json!({
        "env": [{"name": "QUEUE_URL", "value": "q"}, {"name": "MANAGED_TAG", "valueFrom": {"configMapKeyRef": {"name": "c"}}}],
        "envFrom": [{"secretRef": {"name": "s"}}],
    }));
    assert_eq!(migration.parameters.get("ExtraTags"), None);
    assert_eq!(verdict(&migration, "MANAGED_TAG").0, NoEquivalent);
    assert!(migration.to_do.iter().any(|step| step.contains("envFrom")));
}

#[test]
fn no_url_header_or_key_is_ever_printed() {
    for container in [
        json!({"env": environment(&[
            ("WEBHOOK_URL", "https://hooks.example/SECRET"), ("WEBHOOK_HEADERS", r#"{"X-SECRET": "Bearer SECRET2"}"#),
            ("WEBHOOK_TEMPLATE", r#"{"key": "SECRET2"}"#), ("WEBHOOK_PROXY", "http://u:SECRET@proxy.example"),
            ("AWS_SECRET_ACCESS_KEY", "SECRET"), ("OTHER", "SECRET"),
        ])}),
        json!({"args": ["--webhook-url", "https://hooks.example/SECRET", "--new=SECRET", "--newer", "SECRET",
                        "--webhook-headers SECRET", "--webhook-template=to https://hooks.example/SECRET"]}),
    ] {
        let printed = serde_json::to_string(&deployment(container)).unwrap();
        assert!(
            printed.contains("WebhookUrlFrom")
                && !printed.contains("SECRET2")
                && !printed.contains("example")
        );
        assert_eq!(printed.replace("AWS_SECRET_ACCESS_KEY", "").matches("SECRET").count(), 0, "{printed}");
    }
}

#[test]
fn outside_text_cannot_leave_its_comment() {
    let text = json!({"queueURL": "q", "webhookURL": "u", "webhookTemplate": "a\nspec: 7\u{2028}b: [", "x\nspec: 7": 1});
    assert_eq!(migrate(&text.to_string()).unwrap().parameters["WebhookFormat"], "template");
}

#[test]
fn what_nth_would_refuse_or_does_not_own_is_refused() {
    for (text, cause) in [
        ("taintNode: maybe", "f: taintNode must be true or false"),
        ("heartbeatUntil: 1h", "f: heartbeatUntil must be a whole number of seconds"),
        ("replicas: 2\nlogLevel: info", "f: it holds no setting of aws-node-termination-handler"),
        ("workers: 1\n---\nworkers: 2", "f: it sets NTH up more than once"),
    ] {
        assert_eq!(migrate(text).unwrap_err(), cause);
    }
}

#[test]
fn every_setting_that_is_left_to_a_rule_has_one() {
    for known in catalog::KNOWN {
        let value = match known.variable {
            "LOG_LEVEL" => "DEBUG",
            _ => "1",
        };
        let migration = deployment(json!({"env": environment(&[(known.variable, value)])}));
        assert_ne!(verdict(&migration, known.variable).1, "Switched off.", "{}", known.variable);
    }
}

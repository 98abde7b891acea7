use offramp_core::policy::Policy;

use super::{translate::SettingStatus::*, *};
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

fn verdict<'a>(migration: &'a Migration, setting: &str) -> (SettingStatus, &'a str) {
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
        ("replicaCount: 2\nlogLevel: info", "f: it holds no setting of aws-node-termination-handler"),
        ("taintNode: true\n---\nworkers: 2", "f: it sets NTH up more than once, in different ways"),
        (
            "resource \"helm_release\" \"nth\" {\n  a: b: c",
            "f: it is Terraform, whose values are known only once applied",
        ),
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

#[test]
fn each_installer_gives_what_its_values_alone_would() {
    let values = json!({"enableSqsTerminationDraining": true, "managedTag": "team/drain", "taintNode": true});
    let text = serde_saphyr::to_string(&values).unwrap();
    let parameters: Vec<_> = values
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value.to_string().trim_matches('"')}))
        .collect();
    let argo = |helm| json!({"kind": "Application", "spec": {"source": {"helm": helm}}});
    let other_chart = json!({"chart": "cert-manager", "helm": {"values": "logLevel: debug"}});
    let kops = json!({"managedASGTag": "team/drain", "taintNode": true, "cpuRequest": "10m"});
    for file in [
        argo(json!({"values": text})),
        argo(json!({"values": "dryRun: true", "valuesObject": values})),
        argo(json!({"values": "taintNode: false", "parameters": parameters})),
        json!({"kind": "ApplicationSet", "spec": {"template": {"spec": {"sources": [other_chart, {"helm": {"values": text}}]}}}}),
        json!({"kind": "HelmChart", "spec": {"valuesContent": text}}),
        json!({"kind": "HelmChart", "spec": {"set": values}}),
        json!({"kind": "Cluster", "spec": {"cloudProvider": "aws", "nodeTerminationHandler": kops}}),
        json!({"kind": "Kustomization", "helmCharts": [{"valuesInline": values}]}),
        json!({"releases": [{"values": [values]}]}),
        json!([
            {"kind": "HelmRelease", "spec": {"valuesFrom": [{"kind": "ConfigMap", "name": "nth"}]}},
            {"kind": "ConfigMap", "metadata": {"name": "nth"}, "data": {"values.yaml": text}},
        ]),
        json!({"kind": "Pod", "spec": {"containers": [{"command": ["/bin/sh", "-c",
            "exec /node-termination-handler --enable-sqs-termination-draining --managed-tag 'team/drain' --taint-node"]}]}}),
    ] {
        let migration = migrate(&file.to_string()).unwrap();
        assert_eq!(migration.policy["spec"], json!({"nthCompatibility": true}), "{file}");
        assert_eq!(
            (migration.parameters["ExtraTags"].as_str(), migration.parameters.get("Shadow")),
            ("team/drain", None),
            "{file}"
        );
        assert!(migration.settings.iter().all(|verdict| verdict.status != NoEquivalent), "{file}");
    }
}

#[test]
fn what_cannot_be_seen_or_is_assumed_is_listed() {
    for (text, words) in [
        ("resources: {limits: {cpu: 1}}", "the chart's defaults"),
        (
            "kind: HelmRelease\nspec: {chartRef: {name: aws-node-termination-handler}, valuesFrom: [{kind: Secret, name: s}]}",
            "valuesFrom (Secret s)",
        ),
        (
            "kind: Application\nspec: {source: {chart: aws-node-termination-handler, helm: {valueFiles: [a]}}}",
            "helm.valueFiles",
        ),
        (
            "kind: HelmChart\nspec: {chart: aws-node-termination-handler, valuesContent: 'a: b: c'}",
            "valuesContent",
        ),
        ("enableSqsTerminationDraining: ${QUEUE_MODE}", "assumes that it reads instance metadata"),
    ] {
        let migration = migrate(text).unwrap();
        assert_eq!(migration.policy["spec"]["rebalance"]["mode"], "Ignore", "{text}");
        assert!(migration.to_do.iter().any(|step| step.contains(words)), "{text}: {:?}", migration.to_do);
    }
    let unresolved = migrate("queueURL: q\nmanagedTag: ${cluster}/drain").unwrap();
    assert_eq!(
        (unresolved.parameters.get("ExtraTags"), verdict(&unresolved, "managedTag").0),
        (None, NoEquivalent)
    );
}

#[test]
fn two_daemon_sets_that_agree_are_one_installation() {
    let set = |extra| json!({"kind": "DaemonSet", "spec": {"template": {"spec": {"containers": [{"args": ["--taint-node", extra]}]}}}});
    let migration =
        migrate(&json!([set("--uptime-from-file=/proc/uptime"), set("--cordon-only")]).to_string()).unwrap();
    let names: Vec<_> = migration.settings.iter().map(|verdict| &verdict.setting).collect();
    assert_eq!(names, ["--taint-node", "--uptime-from-file", "--cordon-only"]);
}

#[test]
fn a_drain_that_may_take_over_an_hour_still_may() {
    let spec = |length| {
        migrate(&format!("queueURL: q\nnodeTerminationGracePeriod: {length}")).unwrap().policy["spec"].clone()
    };
    assert_eq!((spec(120), spec(5400)), (json!({}), json!({"drain": {"hookDeadline": "1h30m"}})));
}

#[test]
fn a_template_is_found_in_its_config_map_and_printed_on_one_line() {
    let config_map =
        json!({"kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"t": "It's\n{{ .NodeName }}"}});
    let pod = |mount, volume| {
        json!({"kind": "Pod", "spec": {
            "volumes": [{"name": "v", "configMap": volume}],
            "containers": [{"volumeMounts": [mount], "args": ["--webhook-url=https://a.example", "--webhook-template-file=/config/t"]}],
        }})
    };
    for holder in [
        pod(json!({"name": "v", "mountPath": "/config/"}), json!({"name": "c"})),
        pod(
            json!({"name": "v", "mountPath": "/config/t", "subPath": "p"}),
            json!({"name": "c", "items": [{"key": "t", "path": "p"}]}),
        ),
        json!({"webhookURL": "https://a.example", "webhookTemplateConfigMapName": "c", "webhookTemplateConfigMapKey": "t"}),
    ] {
        let migration = migrate(&json!([config_map, holder]).to_string()).unwrap();
        assert_eq!(migration.parameters["WebhookTemplate"], "It's\n{{ node }}");
        let mut page = Page::new(80);
        migration.draw(&mut page);
        assert!(page.plain().contains(r"WebhookTemplate=$'It\'s\n{{ node }}'"), "{}", page.plain());
    }
}

#[test]
fn a_taints_effect_is_lost_only_if_it_would_stop_pods() {
    for (effect, expected) in [("NoExecute", NoEquivalent), ("NoSchedule", NotNeeded)] {
        let migration = deployment(json!({"env": environment(&[("TAINT_EFFECT", effect)])}));
        let (status, note) = verdict(&migration, "TAINT_EFFECT");
        assert_eq!((status, note.contains("always PreferNoSchedule")), (expected, true));
    }
}

#[test]
fn a_chart_that_a_generator_names_is_known_by_that_generator() {
    let set = |chart: &str| {
        let source = json!({"chart": "{{ .addon }}", "helm": {"valueFiles": ["{{ .addon }}.yaml"]}});
        let generators = json!([{"list": {"elements": [{"addon": chart}]}}]);
        let spec = json!({"generators": generators, "template": {"spec": {"sources": [source]}}});
        migrate(&json!({"kind": "ApplicationSet", "spec": spec}).to_string())
    };
    assert!(
        set("aws-node-termination-handler").unwrap().to_do.iter().any(|it| it.contains("helm.valueFiles"))
    );
    assert!(set("cert-manager").unwrap_err().contains("holds no setting"));
}

#[test]
fn kops_always_has_nths_events() {
    let migration = migrate("kind: Cluster\nspec: {nodeTerminationHandler: {cpuRequest: 10m}}").unwrap();
    assert_eq!(migration.policy["spec"], json!({"nthCompatibility": true}));
}

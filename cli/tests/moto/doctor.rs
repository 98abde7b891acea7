use aws_sdk_eventbridge::types::Target;
use aws_sdk_sqs::types::QueueAttributeName::{Policy, RedrivePolicy};
use offramp_aws::preflight::{Check, PreflightReport, Role};
use serde_json::{Value, json};

use crate::{OF_DEMO, Rig};

fn arn(service: &str, resource: &str) -> String {
    format!("arn:aws:{service}:eu-west-1:123456789012:{resource}")
}

/// The parts of a stack that the doctor reads, with a rule for each kind of sample event.
async fn deploy(rig: &Rig) -> String {
    let sqs = rig.moto.account.sqs();
    let dead = sqs.create_queue().queue_name("dead").send().await.unwrap().queue_url.unwrap();
    let redrive = json!({"deadLetterTargetArn": arn("sqs", "dead"), "maxReceiveCount": 5});
    let policy =
        json!({"Statement": [{"Effect": "Allow", "Principal": {"Service": "events.amazonaws.com"}}]});
    for name in ["events", "wake"] {
        let queue = sqs.create_queue().queue_name(name).attributes(RedrivePolicy, redrive.to_string());
        queue.attributes(Policy, policy.to_string()).send().await.unwrap();
    }
    let samples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../events")).unwrap();
    let samples = samples
        .flat_map(|file| serde_json::from_slice::<Value>(&std::fs::read(file.unwrap().path()).unwrap()));
    let kinds: Vec<_> =
        samples.map(|mut event| event["detail-type"].take()).filter(Value::is_string).collect();
    let events = aws_sdk_eventbridge::Client::new(rig.moto.account.config());
    events
        .put_rule()
        .name("notices")
        .event_pattern(json!({"detail-type": kinds}).to_string())
        .send()
        .await
        .unwrap();
    for name in ["canary", "sweep"] {
        events.put_rule().name(name).schedule_expression("rate(1 day)").send().await.unwrap();
    }
    let (queue, sweeper) = (arn("sqs", "events"), arn("lambda", "function:sweeper"));
    for (rule, target) in [("notices", &queue), ("canary", &queue), ("sweep", &sweeper)] {
        let target = Target::builder().id("0").arn(target).build().unwrap();
        events.put_targets().rule(rule).targets(target).send().await.unwrap();
    }

    let function = |cluster: &str, role: &str| {
        let variables = json!({"OFFRAMP_CLUSTER": cluster, "OFFRAMP_FUNCTION": role, "OFFRAMP_WAKE_QUEUE_URL": "https://sqs/1/wake"});
        json!({"FunctionName": role, "FunctionArn": arn("lambda", &format!("function:{role}")), "Environment": {"Variables": variables}})
    };
    let mapping = |queue| json!({"EventSourceMappings": [{"EventSourceArn": arn("sqs", queue), "FunctionResponseTypes": ["ReportBatchItemFailures"]}]});
    let checks = vec![Check::passed("aws", "ec2 answers"), Check::passed("kubernetes", "in order")];
    *rig.lambda.lock().unwrap() = vec![
        ("FunctionName=intake", mapping("events")),
        ("FunctionName=worker", mapping("wake")),
        ("/recursion-config", json!({"RecursiveLoop": "Allow"})),
        ("/account-settings", json!({"AccountLimit": {"UnreservedConcurrentExecutions": 1_000}})),
        ("/invocations", json!(PreflightReport::new(Role::Worker, checks))),
        ("Marker=more", json!({"Functions": [function("demo", "worker"), function("demo", "sweeper")]})),
        (
            "/functions",
            json!({"Functions": [function("demo", "intake"), function("prod", "intake"), {}], "NextMarker": "more"}),
        ),
    ];
    dead
}

#[tokio::test]
async fn the_doctor_follows_an_installation_and_names_what_breaks() {
    let rig = Rig::start().await;
    rig.moto.add_group("workers", 2, &[OF_DEMO]).await;
    let doctor = async || rig.offramp("doctor --cluster demo").await;
    doctor().await.ends(0, &["not deployed", "make deploy CLUSTER=demo"]);

    let dead = deploy(&rig).await;
    doctor()
        .await
        .ends(1, &["does not look after 2 nodes of workers", "offramp attach --cluster demo workers"]);
    rig.offramp("attach --cluster demo workers").await.ends(0, &[]);
    doctor().await.ends(0, &["Offramp looks after 2 nodes", "(intake, worker, sweeper)", "0 faults"]);
    let invocations = rig.scripted.asked().into_iter().filter(|asked| asked.path.contains("/invocations"));
    assert_eq!(invocations.map(|asked| asked.body).collect::<Vec<_>>(), [r#"{"offramp":"preflight"}"#; 6]);

    let account = &rig.moto.account;
    account.sqs().send_message().queue_url(dead).message_body("junk").send().await.unwrap();
    aws_sdk_eventbridge::Client::new(account.config()).disable_rule().name("notices").send().await.unwrap();
    let hook = account.autoscaling().delete_lifecycle_hook().auto_scaling_group_name("workers");
    hook.lifecycle_hook_name("offramp-terminate").send().await.unwrap();
    let denied = Check::failed("kubernetes", "may not evict \u{1b}[2J", "apply the manifest");
    rig.lambda
        .lock()
        .unwrap()
        .insert(0, ("/worker/invocations", json!(PreflightReport::new(Role::Worker, vec![denied]))));
    rig.lambda.lock().unwrap().insert(0, ("/recursion-config", json!({"RecursiveLoop": "Terminate"})));
    let new_account = json!({"AccountLimit": {"UnreservedConcurrentExecutions": 10}});
    rig.lambda.lock().unwrap().insert(0, ("/account-settings", new_account));
    let found = [
        "only 10 functions at once",
        "dead holds 1 message",
        "notices is disabled",
        "no termination lifecycle hook",
        r"evict \u{1b}[2J (worker)",
        "after about 16",
    ];
    doctor().await.ends(1, &found);
    let report: Value =
        serde_json::from_str(&rig.offramp("doctor --cluster demo -o json").await.out).unwrap();
    assert_eq!(report["ok"], false);
    assert!(
        report["checks"].as_array().unwrap().iter().all(|c| (c["status"] == "passed") == c["fix"].is_null())
    );

    rig.lambda.lock().unwrap().clear();
    doctor().await.ends(1, &["not deployed, yet it is attached to workers"]);
}

#[tokio::test]
async fn the_doctor_asks_for_no_recursion_setting_in_a_partition_that_has_none() {
    let rig = Rig::start().await;
    deploy(&rig).await;
    for (_, answer) in rig.lambda.lock().unwrap().iter_mut() {
        let moved = answer.to_string().replace("arn:aws:lambda", "arn:aws-us-gov:lambda");
        *answer = moved.parse().unwrap();
    }
    let report = rig.offramp("doctor --cluster demo").await.out;
    assert!(
        report.contains("intake, worker and sweeper are deployed") && !report.contains("recursion"),
        "{report}"
    );
}

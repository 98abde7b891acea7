#[allow(dead_code)]
#[path = "../../../aws/tests/support/stub.rs"]
mod stub;

use aws_sdk_sns::config as sdk;
use offramp_aws::preflight::CheckStatus;
use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    kubernetes::ObjectName,
    minutes,
    record::{
        Outcome,
        blocker::{Blocker, PdbFacts, Reason},
        notification::NotificationKind,
    },
};
use serde_json::json;
use stub::{Asked, HANG, Stub};

use super::*;
use crate::logs::tests::Captured;

const TOPIC: (&str, &str) = ("OFFRAMP_NOTIFY_TOPIC_ARN", "arn:aws:sns:us-east-2:111122223333:nodes");
const PARAMETER: (&str, &str) =
    ("OFFRAMP_WEBHOOK_URL_FROM", "arn:aws:ssm:eu-west-1:111122223333:parameter/hook");
const SECRET: (&str, &str) =
    (PARAMETER.0, "arn:aws:secretsmanager:eu-west-1:111122223333:secret:hook-AbCdEf");
const FORMAT: &str = "OFFRAMP_WEBHOOK_FORMAT";
const MESSAGES: &str = "OFFRAMP_WEBHOOK_MESSAGES";
const TEMPLATE: &str = "OFFRAMP_WEBHOOK_TEMPLATE";
const HOSTILE: &str = "\"x\"\n\u{1b}[2J <!channel> @here & {{ 7 }}\\";

fn blocked(number: u64) -> Notification {
    let pdb = PdbFacts {
        name: "db".into(),
        rule: "minAvailable: 1".into(),
        expected: 1,
        healthy: 1,
        desired_healthy: 1,
        allowed: 0,
        sync_failed: false,
    };
    let pod = ObjectName { namespace: "shop".into(), name: "db-0".into() };
    Notification {
        kind: NotificationKind::Blocked,
        at: "2026-03-02T10:00:00Z".parse().unwrap(),
        message: HOSTILE.into(),
        instance: Some(InstanceId::numbered(number)),
        node: Some("node-a".into()),
        group: Some("workers".into()),
        cause: Some(CauseKind::Spot),
        deadline: "2026-03-02T10:02:00Z".parse().ok(),
        outcome: None,
        blockers: vec![Blocker { pod: Some(pod), pdbs: vec![pdb], ..Blocker::new(Reason::PdbNeverAllows) }],
        important: true,
        headline: None,
    }
}

struct Rig {
    notifier: Notifier,
    aws: Stub,
    hook: Stub,
}

impl Rig {
    /// The webhook answers with these statuses, and then with 200.
    async fn start(settings: &[(&str, &str)], statuses: &'static [u16]) -> Self {
        let hook =
            Stub::start(|asked, earlier| (*statuses.get(earlier).unwrap_or(&200), asked.path.clone())).await;
        let url = format!("{}/s3cret", hook.url);
        let aws = Stub::start(move |asked, _| match asked.header("x-amz-target") {
            "" => stub::query_answer(asked, ""),
            "AmazonSQS.SendMessage" => (200, "{}".to_owned()),
            _ if asked.body.contains("missing") => stub::error(asked, 400, "ParameterNotFound", "none"),
            _ => (
                200,
                json!({"Parameter": {"Value": url}, "SecretString": json!({"url": url, "headers": {"X-Key": "s3cret"}, "routing_key": "s3cret-key"}).to_string()})
                    .to_string(),
            ),
        })
        .await;
        let settings = NotifySettings::read(&settings.iter().copied().collect()).unwrap();
        Self {
            notifier: Notifier::new(settings, Account::new(&stub::config(&aws.url)).unwrap(), "demo", None),
            aws,
            hook,
        }
    }

    fn with_sweep_queue(mut self) -> Self {
        let cloud = AwsCloud::new(self.notifier.account.clone(), "demo");
        self.notifier.sweep_queue =
            Some(Arc::new(cloud.with_sweep_queue(Some(&format!("{}/1/sweep", self.aws.url)))));
        self
    }

    fn queued(&self) -> Vec<WakeUp> {
        let bodies =
            self.aws.asked().into_iter().filter_map(|asked| serde_json::from_str::<Value>(&asked.body).ok());
        bodies.filter_map(|body| WakeUp::decode(body["MessageBody"].as_str()?).ok()).collect()
    }

    async fn send(&self, notifications: &[Notification]) -> usize {
        self.notifier.send(notifications, InvocationDeadline(Timestamp::now() + minutes(5))).await
    }

    fn posted(&self) -> Vec<Value> {
        self.hook.asked().iter().map(|asked| serde_json::from_str(&asked.body).unwrap()).collect()
    }

    fn published(&self) -> Vec<Asked> {
        self.aws.asked().into_iter().filter(|asked| asked.field("Action") == "Publish").collect()
    }
}

#[tokio::test]
async fn both_channels_get_the_same_versioned_json() {
    let rig = Rig::start(&[TOPIC, PARAMETER], &[]).await;
    assert_eq!(rig.send(&[]).await, 0);
    assert_eq!(rig.aws.asked().len(), 0);
    assert_eq!(rig.send(&[blocked(1)]).await, 0);
    let [message] = &rig.posted()[..] else { panic!("not one message") };
    let fields = ["version", "cluster", "kind", "instance", "node", "cause", "deadline", "message"]
        .map(|name| &message[name]);
    assert_eq!(
        json!(fields),
        json!([
            1,
            "demo",
            "Blocked",
            "i-00000000000000001",
            "node-a",
            "Spot",
            "2026-03-02T10:02:00Z",
            HOSTILE
        ])
    );
    assert_eq!(message["blockers"][0]["pdbs"][0]["name"], "db");
    let text = message["text"].as_str().unwrap();
    assert!(
        ["shop/db-0", "minAvailable: 1", "10:02:00", "Fix: "].iter().all(|part| text.contains(part)),
        "{text}"
    );
    assert!(!text.contains('\u{1b}') && text.lines().nth(3) == Some("Cause: spot interruption"), "{text}");

    let [published] = &rig.published()[..] else { panic!("not one publication") };
    assert_eq!(published.field("Message"), message.to_string());
    assert_eq!(
        published.field("Subject"),
        "Offramp demo: spot interruption, and the drain is blocked on node-a (i-00000000000000001)"
    );
    assert!(published.header("authorization").contains("/us-east-2/sns/"));
}

#[tokio::test]
async fn slack_gets_no_markup_and_no_mention() {
    let rig = Rig::start(&[SECRET, (FORMAT, "slack")], &[]).await;
    assert_eq!(rig.send(&[blocked(1)]).await, 0);
    let message = rig.posted().remove(0);
    assert_eq!(message["blocks"][1]["text"]["type"], "plain_text");
    for text in [&message["text"], &message["blocks"][1]["text"]["text"]] {
        assert!(text.as_str().unwrap().contains("&lt;!channel&gt; @\u{200b}here &amp;"), "{text}");
    }
}

#[tokio::test]
async fn by_default_only_slack_is_spared_routine_messages() {
    let routine = Notification { kind: NotificationKind::Started, important: false, ..blocked(2) };
    for (settings, posted) in [
        (&[(FORMAT, "slack")][..], 1),
        (&[(FORMAT, "slack"), (MESSAGES, "all")], 2),
        (&[], 2),
        (&[(TEMPLATE, r#"{"look": {{ important | tojson }}}"#)], 2),
        (&[(MESSAGES, "important")], 1),
    ] {
        let rig = Rig::start(&[&[TOPIC, PARAMETER], settings].concat(), &[]).await;
        assert_eq!(rig.send(&[routine.clone(), blocked(1)]).await, 0);
        assert_eq!((rig.posted().len(), rig.published().len()), (posted, 2), "{settings:?}");
    }
}

#[tokio::test]
async fn chat_gets_one_message_for_one_node_and_each_fix_once() {
    let rig = Rig::start(&[PARAMETER, (FORMAT, "slack")], &[]).await;
    let held = Notification { message: blocked(1).blockers[0].to_string(), ..blocked(1) };
    let warning =
        Notification { kind: NotificationKind::Finding, message: "data is at risk".into(), ..blocked(1) };
    assert_eq!(rig.send(&[warning, held]).await, 0);
    let [message] = &rig.posted()[..] else { panic!("not one message") };
    let text = message["text"].as_str().unwrap();
    let counts =
        ["drain is blocked", "data is at risk", "is held by", "Fix: "].map(|it| text.matches(it).count());
    assert_eq!(counts, [1; 4], "{text}");
}

#[tokio::test]
async fn a_template_escapes_for_json_and_may_leave_a_kind_out() {
    let template = r#"{% if kind != "Started" %}{"a": "{{ message }}!{{ outcome }}", "b": {{ message | tojson }}, "n": {{ version }}}{% endif %}"#;
    let rig = Rig::start(&[PARAMETER, (TEMPLATE, template)], &[]).await;
    assert_eq!(
        rig.send(&[Notification { kind: NotificationKind::Started, ..blocked(1) }, blocked(1)]).await,
        0
    );
    assert_eq!(rig.posted(), [json!({"a": format!("{HOSTILE}!"), "b": HOSTILE, "n": 1})]);
    assert_eq!(rig.hook.asked()[0].header("content-type"), "application/json");
}

#[tokio::test]
async fn a_storm_becomes_one_digest_that_fits_and_leads_with_what_matters() {
    let rig = Rig::start(&[TOPIC, PARAMETER], &[]).await;
    let started = (0..2000).map(|number| Notification { kind: NotificationKind::Started, ..blocked(number) });
    assert_eq!(rig.send(&started.chain([blocked(7)]).collect::<Vec<_>>()).await, 0);
    let [digest] = &rig.posted()[..] else { panic!("not one message") };
    assert_eq!(
        (&digest["kind"], &digest["counts"]),
        (&json!("Digest"), &json!({"Started": 2000, "Blocked": 1}))
    );
    assert_eq!(digest["notifications"][0]["kind"], "Blocked");
    assert!(digest["text"].as_str().unwrap().ends_with("and 1986 more; `offramp status` lists them"));
    assert!(rig.published().len() == 1 && rig.published()[0].field("Message").len() < 256 * 1024);
}

fn ended(number: u64, outcome: Outcome) -> Notification {
    let message =
        format!("{} shop/ledger-{number} and the claim shop/data-{number}.", "It lost ".repeat(100));
    let (kind, outcome) = (NotificationKind::Finished, Some(outcome));
    Notification { kind, outcome, message, blockers: Vec::new(), ..blocked(number) }
}

#[tokio::test]
async fn harm_leads_the_subject_and_is_not_called_finished() {
    let rig = Rig::start(&[TOPIC], &[]).await;
    let endings = [Outcome::Forced, Outcome::Undrained, Outcome::Drained].map(|outcome| ended(1, outcome));
    assert_eq!(rig.send(&endings).await, 0);
    let subjects: Vec<_> = rig.published().iter().map(|asked| asked.field("Subject")).collect();
    assert_eq!(
        subjects,
        [
            "Offramp demo: pods or data came to harm on node-a (i-00000000000000001)",
            "Offramp demo: pods went down with node-a (i-00000000000000001)",
            "Offramp demo: drained and removed node-a (i-00000000000000001)",
        ]
    );
}

#[tokio::test]
async fn a_digest_keeps_the_names_of_harmed_pods_and_claims() {
    let rig = Rig::start(&[PARAMETER, (FORMAT, "slack")], &[]).await;
    let clean = (100..200).map(|number| ended(number, Outcome::Drained));
    let all: Vec<_> = clean.chain((0..20).map(|number| ended(number, Outcome::Forced))).collect();
    assert_eq!(rig.send(&all).await, 0);
    let message = rig.posted().remove(0);
    let blocks = message["blocks"].as_array().unwrap();
    let texts: Vec<_> = blocks.iter().map(|block| block["text"]["text"].as_str().unwrap()).collect();
    assert_eq!(texts[0], "demo: 120 notifications, 20 nodes not drained cleanly");
    assert!(texts[1].starts_with("20 not drained cleanly, 100 finished\n"));
    assert!(texts.iter().all(|text| text.chars().count() <= 3000));
    for number in 0..20 {
        assert!(texts.concat().contains(&format!("shop/ledger-{number} and the claim shop/data-{number}.")));
    }
}

#[tokio::test]
async fn the_topic_gets_everything_while_the_webhook_hangs_on_its_first_message() {
    let rig = Rig::start(&[TOPIC, PARAMETER], &[HANG; 10]).await;
    let notifications = [1, 2, 3].map(blocked);
    let published = async {
        while rig.published().len() < 3 || rig.posted().is_empty() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    tokio::select! {
        _ = rig.send(&notifications) => panic!("the topic waited for the webhook"),
        () = published => assert!(rig.posted().iter().all(|it| it["instance"] == "i-00000000000000001")),
    }
}

#[tokio::test]
async fn failures_are_retried_if_they_may_pass_and_never_show_the_url() {
    let log = Captured::start();
    let rig = Rig::start(&[TOPIC, PARAMETER], &[503, 200, 404, 302, HANG, 500]).await;
    assert_eq!(rig.send(&[1, 2, 3, 4].map(blocked)).await, 3);
    assert!(rig.hook.asked().len() == 6 && rig.hook.asked().iter().all(|asked| asked.path == "/s3cret"));
    assert_eq!(rig.published().len(), 4);
    let errors: Vec<_> = log
        .lines()
        .into_iter()
        .filter(|line| line["channel"] == "webhook")
        .map(|line| line["fault"].clone())
        .collect();
    assert_eq!(
        errors,
        ["HTTP 404 Not Found", "HTTP 302 Found; store the final URL", "HTTP 500 Internal Server Error"]
    );
    assert!(!json!(log.lines()).to_string().contains("s3cret"));
}

#[tokio::test]
async fn a_secret_gives_headers_and_the_templates_keys() {
    let template = r#"{"routing_key": "{{ secret.routing_key }}", "summary": "{{ title }}"}"#;
    let rig = Rig::start(&[SECRET, (TEMPLATE, template)], &[]).await;
    assert_eq!(rig.send(&[blocked(1)]).await, 0);
    assert_eq!(
        (rig.hook.asked()[0].header("x-key"), &rig.posted()[0]["routing_key"]),
        ("s3cret", &json!("s3cret-key"))
    );
}

#[tokio::test]
async fn what_may_pass_is_queued_in_order_and_tried_for_an_hour() {
    let log = Captured::start();
    let rig = Rig::start(&[SECRET], &[200, 503, 503, 503, 503, 503, 503]).await.with_sweep_queue();
    assert_eq!(rig.send(&[1, 2, 3].map(blocked)).await, 0);
    let queued = rig.queued();
    let [WakeUp::Undelivered { channel, since, messages }] = &queued[..] else { panic!("{queued:?}") };
    let deadline = InvocationDeadline(Timestamp::now() + minutes(5));
    let old =
        WakeUp::Undelivered { channel: *channel, since: *since - minutes(61), messages: messages.clone() };
    assert_eq!((rig.notifier.send_again(&[old], deadline).await, rig.queued().len()), (2, 1));
    assert_eq!(rig.notifier.send_again(&queued, deadline).await, 0);
    let last: Vec<_> = rig.posted()[7..].iter().map(|message| message["instance"].clone()).collect();
    assert_eq!(last, ["i-00000000000000002", "i-00000000000000003"]);
    assert!(!json!([log.lines(), vec![json!(queued)]]).to_string().contains("s3cret"));
}

#[tokio::test]
async fn a_dead_endpoint_is_left_at_the_deadline() {
    let rig = Rig::start(&[PARAMETER], &[HANG; 10]).await;
    let deadline = InvocationDeadline(Timestamp::now() + offramp_core::seconds(1));
    assert_eq!(rig.notifier.send(&[1, 2, 3].map(blocked), deadline).await, 3);
    assert!(rig.hook.asked().len() <= 3);
}

#[tokio::test]
async fn an_unreadable_url_fails_the_preflight_and_spares_the_topic() {
    let rig =
        Rig::start(&[TOPIC, (PARAMETER.0, "arn:aws:ssm:eu-west-1:111122223333:parameter/missing")], &[])
            .await;
    let check = rig.notifier.checks().await.remove(0);
    assert_eq!(
        (check.status, check.detail.as_str()),
        (CheckStatus::Failed, "ssm:GetParameter: ParameterNotFound: none")
    );
    assert_eq!((rig.send(&[blocked(1)]).await, rig.published().len()), (1, 1));
}

#[test]
fn a_bad_setting_is_named_and_its_value_is_not() {
    for (settings, name, fix) in [
        (&[(PARAMETER.0, "https://hooks.example/s3cret")][..], PARAMETER.0, "set this to its ARN"),
        (&[(TOPIC.0, "arn:aws:sns:eu-west-1:111122223333:a.fifo")], TOPIC.0, "standard SNS topic"),
        (&[(FORMAT, "xml")], FORMAT, "json, slack or template"),
        (&[(MESSAGES, "some")], MESSAGES, "important or all"),
        (&[(FORMAT, "template")], TEMPLATE, "is not set"),
        (&[(FORMAT, "json"), (TEMPLATE, "x")], TEMPLATE, "would not be used"),
        (&[(TEMPLATE, "s3cret {{ .Kind }}")], TEMPLATE, "syntax error"),
        (&[(TEMPLATE, "s3cret {{ nod }}")], TEMPLATE, "undefined value"),
        (&[(TEMPLATE, r#"{"s3cret": {{ text }}}"#)], TEMPLATE, "tojson"),
        (
            &[(TEMPLATE, "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}")],
            TEMPLATE,
            "fuel",
        ),
    ] {
        let error = NotifySettings::read(&settings.iter().copied().collect()).unwrap_err();
        assert!(
            error.name == name && error.problem.contains(fix) && !error.problem.contains("s3cret"),
            "{error}"
        );
    }
}

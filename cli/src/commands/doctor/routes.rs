//! The way from an event to a function: rules, queues, mappings and dead letters.

use std::collections::HashMap;

use aws_sdk_eventbridge::{operation::describe_rule::DescribeRuleOutput as Rule, types::RuleState};
use aws_sdk_lambda::types::{EventSourceMappingConfiguration as Mapping, FunctionResponseType};
use aws_sdk_sqs::types::QueueAttributeName as Attribute;
use futures::future::try_join_all;
use offramp_aws::{
    call::AwsCall,
    preflight::{Check, Role},
};
use offramp_core::text;
use offramp_engine::Result;
use serde_json::Value;

use super::checks::{REDEPLOY, or_passed, unread};
use crate::connection::{
    Site,
    installation::{Installation, InstalledFunction},
};

const EVENTS: [&str; 7] = [
    "EC2 Spot Instance Interruption Warning",
    "EC2 Capacity Reservation Instance Interruption Warning",
    "EC2 Instance Rebalance Recommendation",
    "EC2 Instance State-change Notification",
    "AWS Health Event",
    "EC2 Instance-terminate Lifecycle Action",
    "EC2 Instance-launch Lifecycle Action",
];
/// The longest safe visibility timeout in seconds. With more, a redelivered spot notice has little time left.
const LONGEST_VISIBILITY: u64 = 60;

#[derive(Debug, Clone, Default)]
struct Queue {
    arn: String,
    url: String,
    attributes: HashMap<Attribute, String>,
}

impl Queue {
    fn name(&self) -> &str {
        self.arn.rsplit(':').next().unwrap_or_default()
    }

    fn text(&self, attribute: &Attribute) -> &str {
        self.attributes.get(attribute).map_or("", String::as_str)
    }

    fn number(&self, attribute: &Attribute) -> u64 {
        self.text(attribute).parse().unwrap_or(0)
    }
}

/// A queue that a function reads.
#[derive(Debug, Clone)]
struct QueueFeed {
    mapping: Mapping,
    queue: Queue,
    dead_letters: Option<Queue>,
}

pub async fn check_routes(site: &Site, found: &Installation) -> Vec<Check> {
    let feeds_of = async |role| match found.function(role) {
        Some(function) => feeds(site, function).await,
        None => Ok(Vec::new()),
    };
    let (events, wake, requests) =
        match futures::try_join!(feeds_of(Role::Intake), feeds_of(Role::Worker), feeds_of(Role::Sweeper)) {
            Ok(feeds) => feeds,
            Err(error) => return vec![unread("queues", &error)],
        };
    let to_queues = try_join_all(events.iter().map(|feed| rules(site, &feed.queue.arn)));
    let to_sweeper = try_join_all(found.function(Role::Sweeper).map(|sweeper| rules(site, &sweeper.arn)));
    let rules = match futures::try_join!(to_queues, to_sweeper) {
        Ok((to_queues, to_sweeper)) => {
            let routes: Vec<_> = events.iter().map(|feed| &feed.queue).zip(to_queues).collect();
            judge_rules(found, &routes, &to_sweeper.concat())
        }
        Err(error) => vec![unread("rules", &error)],
    };
    [
        judge_queues(found, &events, &wake),
        judge_sweep_queue(found, &requests),
        rules,
        judge_dead_letters(events.iter().chain(&wake)),
    ]
    .concat()
}

async fn feeds(site: &Site, function: &InstalledFunction) -> Result<Vec<QueueFeed>> {
    let client = aws_sdk_lambda::Client::new(site.account.config());
    let request = client.list_event_source_mappings().function_name(&function.name);
    let mappings = AwsCall::patient("lambda:ListEventSourceMappings").pages(
        |marker| request.clone().set_marker(marker).send(),
        |page| (page.event_source_mappings.unwrap_or_default(), page.next_marker),
    );
    let mut feeds = Vec::new();
    for mapping in mappings.await? {
        let Some(source) = queue(site, mapping.event_source_arn().unwrap_or_default()).await? else {
            continue;
        };
        let redrive: Value = serde_json::from_str(source.text(&Attribute::RedrivePolicy)).unwrap_or_default();
        let dead_letters = queue(site, redrive["deadLetterTargetArn"].as_str().unwrap_or_default()).await?;
        feeds.push(QueueFeed { mapping, queue: source, dead_letters });
    }
    Ok(feeds)
}

/// Reads the queue that the ARN names, or returns `None` if there is none.
async fn queue(site: &Site, arn: &str) -> Result<Option<Queue>> {
    let ["arn", _, "sqs", _, owner, name] = *arn.split(':').collect::<Vec<_>>() else { return Ok(None) };
    let request = site.account.sqs().get_queue_url().queue_name(name).queue_owner_aws_account_id(owner);
    let url = match AwsCall::repeatable("sqs:GetQueueUrl").send(|| request.clone().send()).await {
        Err(failure)
            if failure.is("AWS.SimpleQueueService.NonExistentQueue") || failure.is("QueueDoesNotExist") =>
        {
            return Ok(None);
        }
        answer => answer?.queue_url.unwrap_or_default(),
    };
    let request = site.account.sqs().get_queue_attributes().queue_url(&url).attribute_names(Attribute::All);
    let answer = AwsCall::repeatable("sqs:GetQueueAttributes").send(|| request.clone().send()).await?;
    Ok(Some(Queue { arn: arn.to_owned(), url, attributes: answer.attributes.unwrap_or_default() }))
}

async fn rules(site: &Site, target: &str) -> Result<Vec<Rule>> {
    let client = aws_sdk_eventbridge::Client::new(site.account.config());
    let request = client.list_rule_names_by_target().target_arn(target);
    let names = AwsCall::patient("events:ListRuleNamesByTarget").pages(
        |token| request.clone().set_next_token(token).send(),
        |page| (page.rule_names.unwrap_or_default(), page.next_token),
    );
    let describe = async |name: String| {
        AwsCall::patient("events:DescribeRule").send(|| client.describe_rule().name(&name).send()).await
    };
    Ok(try_join_all(names.await?.into_iter().map(describe)).await?)
}

fn judge_queues(found: &Installation, events: &[QueueFeed], wake: &[QueueFeed]) -> Vec<Check> {
    let mut faults = Vec::new();
    if events.is_empty() {
        faults.push("the intake function reads no queue, so no event reaches Offramp".to_owned());
    }
    // In shadow mode nothing is sent to the wake queue, and nothing reads it.
    if !found.shadow
        && !wake.iter().any(|feed| found.wake_queue_url.rsplit('/').next() == Some(feed.queue.name()))
    {
        faults.push(
            "the worker function does not read the queue in OFFRAMP_WAKE_QUEUE_URL, so drains stall"
                .to_owned(),
        );
    }
    for QueueFeed { mapping, queue, dead_letters } in events.iter().chain(wake) {
        let mut fail =
            |is_so: bool, what: &str| faults.extend(is_so.then(|| format!("{}: {what}", queue.name())));
        let reports_alone =
            mapping.function_response_types().contains(&FunctionResponseType::ReportBatchItemFailures);
        fail(
            mapping.state().is_some_and(|state| state.starts_with("Disabl")),
            "its Lambda event source mapping is disabled",
        );
        fail(
            !reports_alone,
            "its Lambda event source mapping lacks ReportBatchItemFailures, so a message that fails is lost",
        );
        fail(
            mapping.maximum_batching_window_in_seconds > Some(0),
            "its batching window can delay a spot notice by 20 s",
        );
        fail(dead_letters.is_none(), "it has no dead-letter queue");
    }
    for QueueFeed { queue, .. } in events {
        let mut fail =
            |is_so: bool, what: &str| faults.extend(is_so.then(|| format!("{}: {what}", queue.name())));
        let is_slow = queue.number(&Attribute::VisibilityTimeout) > LONGEST_VISIBILITY;
        fail(is_slow, "its visibility timeout is so long that a spot notice gets no second try");
        fail(
            queue.text(&Attribute::KmsMasterKeyId) == "alias/aws/sqs",
            "EventBridge cannot send to it while its key is alias/aws/sqs",
        );
    }
    let findings = faults.into_iter().map(|error| Check::failed("queues", error, REDEPLOY)).collect();
    or_passed(
        findings,
        "queues",
        "each SQS queue feeds its function, and a message that fails is tried again",
    )
}

/// Checks that the sweeper reads the sweep queue, without which no notification is tried again.
fn judge_sweep_queue(found: &Installation, feeds: &[QueueFeed]) -> Vec<Check> {
    let url = found.function(Role::Worker).map_or("", |worker| worker.setting("OFFRAMP_SWEEP_QUEUE_URL"));
    let is_read = feeds.iter().any(|feed| {
        url.rsplit('/').next() == Some(feed.queue.name())
            && !feed.mapping.state().is_some_and(|it| it.starts_with("Disabl"))
    });
    let detail = "the sweeper function does not read the queue in OFFRAMP_SWEEP_QUEUE_URL, so commands wait up to a minute and a notification that fails is lost";
    Vec::from_iter(
        (!url.is_empty() && !found.shadow && !is_read).then(|| Check::failed("queues", detail, REDEPLOY)),
    )
}

fn judge_rules(found: &Installation, routes: &[(&Queue, Vec<Rule>)], to_sweeper: &[Rule]) -> Vec<Check> {
    const NAME: &str = "rules";
    let mut findings = Vec::new();
    let all = || routes.iter().flat_map(|(_, rules)| rules);
    for name in
        all().chain(to_sweeper).filter(|rule| rule.state == Some(RuleState::Disabled)).flat_map(Rule::name)
    {
        findings.push(Check::failed(
            NAME,
            format!("the EventBridge rule {name} is disabled"),
            format!("run `aws events enable-rule --name {name}`"),
        ));
    }
    let mut fail = |what: &str, items: Vec<&str>| {
        if !items.is_empty() {
            findings.push(Check::failed(NAME, format!("{what} {}", text::some_of(items)), REDEPLOY));
        }
    };
    for (queue, rules) in routes {
        let policy = serde_json::from_str(queue.text(&Attribute::Policy)).unwrap_or_default();
        let shut_out = rules.iter().filter(|rule| !admits(&policy, rule.arn().unwrap_or_default()));
        fail("the SQS queue's policy refuses events from the rule", shut_out.flat_map(Rule::name).collect());
    }
    let patterns: Vec<Value> = all().flat_map(Rule::event_pattern).flat_map(serde_json::from_str).collect();
    let matching =
        |event: &'static str| patterns.iter().filter(move |pattern| lists(&pattern["detail-type"], event));
    fail(
        "no EventBridge rule delivers",
        EVENTS.into_iter().filter(|event| matching(event).next().is_none()).collect(),
    );
    let hook_lists: Vec<_> =
        matching(EVENTS[5]).map(|pattern| &pattern["detail"]["LifecycleHookName"]).collect();
    let is_lost = |hook: &&str| {
        !hook_lists.is_empty() && !hook_lists.iter().any(|list| list.is_null() || lists(list, hook))
    };
    fail(
        "no EventBridge rule delivers the events of the lifecycle hook",
        found.scope.hooks.iter().map(String::as_str).filter(is_lost).collect(),
    );
    let is_scheduled = |rule: &Rule| rule.schedule_expression().is_some_and(|schedule| !schedule.is_empty());
    let schedules = [
        ("the test event every 5 minutes", all().any(is_scheduled)),
        ("the sweeper function", to_sweeper.iter().any(is_scheduled)),
    ];
    fail(
        "no EventBridge rule schedules",
        schedules.iter().filter(|(_, exists)| !exists).map(|(what, _)| *what).collect(),
    );
    or_passed(findings, NAME, "EventBridge has a rule for each event and schedule that Offramp needs")
}

/// Returns a list's items, or a single value as a list of one. Policies and patterns allow both forms.
fn each(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn lists(list: &Value, wanted: &str) -> bool {
    each(list).iter().any(|item| item == wanted)
}

/// Whether the queue's policy lets this rule send to it. Any wildcard is assumed to match; the canary tests that.
fn admits(policy: &Value, rule: &str) -> bool {
    each(&policy["Statement"]).iter().any(|statement| {
        let tests = statement["Condition"].as_object().into_iter().flat_map(|tests| tests.values());
        let mut sources = tests.map(|test| &test["aws:SourceArn"]).filter(|arns| !arns.is_null());
        statement["Effect"] == "Allow"
            && lists(&statement["Principal"]["Service"], "events.amazonaws.com")
            && sources.all(|arns| lists(arns, rule) || arns.to_string().contains('*'))
    })
}

fn judge_dead_letters<'a>(feeds: impl Iterator<Item = &'a QueueFeed>) -> Vec<Check> {
    const NAME: &str = "dead-letters";
    let mut queues: Vec<_> = feeds.flat_map(|feed| &feed.dead_letters).collect();
    queues.dedup_by_key(|queue| &queue.arn);
    let findings = queues.into_iter().filter_map(|queue| {
        let count = queue.number(&Attribute::ApproximateNumberOfMessages);
        let fix = format!(
            "read them with `aws sqs receive-message --queue-url {}`, and see docs/alarms.md on what to do next",
            queue.url
        );
        (count > 0).then(|| Check::failed(NAME, format!("the dead-letter queue {} holds {} that Offramp could not handle", queue.name(), text::count(count as usize, "message")), fix))
    });
    or_passed(findings.collect(), NAME, "the dead-letter queues are empty")
}

#[cfg(test)]
mod tests {
    use offramp_aws::preflight::CheckStatus::Failed;
    use serde_json::json;

    use super::*;
    use crate::{commands::doctor::checks::assert_findings, connection::installation::tests::installation};

    fn feed(name: &str) -> QueueFeed {
        let mapping =
            Mapping::builder().function_response_types(FunctionResponseType::ReportBatchItemFailures);
        let queue = Queue { arn: format!("arn:aws:sqs:eu-west-1:1:{name}"), ..Queue::default() };
        QueueFeed { mapping: mapping.state("Enabled").build(), queue, dead_letters: Some(Queue::default()) }
    }

    #[test]
    fn each_way_for_a_queue_to_lose_or_delay_a_notice_is_named() {
        let found = installation(&[("OFFRAMP_WAKE_QUEUE_URL", "https://sqs/1/wake")]);
        assert_findings(&judge_queues(&found, &[feed("events")], &[feed("wake")]), &[]);
        assert_findings(
            &judge_queues(&installation(&[("OFFRAMP_SHADOW", "true")]), &[feed("events")], &[]),
            &[],
        );
        let mut broken = QueueFeed { dead_letters: None, ..feed("events") };
        broken.mapping = Mapping::builder().state("Disabled").maximum_batching_window_in_seconds(1).build();
        broken.queue.attributes = [
            (Attribute::VisibilityTimeout, "120".into()),
            (Attribute::KmsMasterKeyId, "alias/aws/sqs".into()),
        ]
        .into();
        let wanted =
            ["does not read", "disabled", "is lost", "window", "no dead-letter", "second try", "its key"];
        assert_findings(
            &judge_queues(&found, &[broken], &[feed("other")]),
            &wanted.map(|words| (Failed, words)),
        );
    }

    #[test]
    fn a_sweep_queue_that_nothing_reads_is_named() {
        let found = installation(&[("OFFRAMP_SWEEP_QUEUE_URL", "https://sqs/1/sweep")]);
        assert_findings(&judge_sweep_queue(&found, &[feed("sweep")]), &[]);
        assert_findings(&judge_sweep_queue(&found, &[]), &[(Failed, "does not read")]);
        assert_findings(&judge_sweep_queue(&installation(&[]), &[]), &[]);
    }

    #[test]
    fn a_missing_disabled_or_shut_out_rule_is_named() {
        let rule = |name: &str| Rule::builder().name(name).arn(name);
        let pattern = |events: &[&str], hooks: &[&str]| {
            json!({"detail-type": events, "detail": {"LifecycleHookName": hooks}}).to_string()
        };
        let policy = json!({"Statement": {"Effect": "Allow", "Principal": {"Service": "events.amazonaws.com"},
                                          "Condition": {"ArnEquals": {"aws:SourceArn": ["all", "timer"]}}}});
        let queue =
            Queue { attributes: [(Attribute::Policy, policy.to_string())].into(), ..Queue::default() };
        let timer = rule("timer").schedule_expression("rate(1 minute)").build();
        let all =
            rule("all").event_pattern(pattern(&EVENTS, &["offramp-terminate", "offramp-launch"])).build();
        assert_findings(
            &judge_rules(&installation(&[]), &[(&queue, vec![all, timer.clone()])], &[timer]),
            &[],
        );

        let some =
            rule("some").state(RuleState::Disabled).event_pattern(pattern(&EVENTS[1..], &["offramp-launch"]));
        let wanted = [
            "enable-rule --name some",
            "the rule some",
            "Spot",
            "hook offramp-terminate",
            "5 minutes, the sweeper",
        ];
        let checks = judge_rules(&installation(&[]), &[(&queue, vec![some.build()])], &[]);
        assert_findings(&checks, &wanted.map(|words| (Failed, words)));
    }
}

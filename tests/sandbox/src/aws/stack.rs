//! The deployed stack's rules, queues and event source mappings, described from the definition that is shipped.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use offramp_core::aws::ownership::{Scope, split_list};
use serde_json::{Value, json};

use super::wire::{Answer, Refusal};
use crate::{
    identity::{CLUSTER, REGION, arn},
    lambda::{Function, Queue},
    sync::lock,
};

static DEFINITION: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../../../infra/cdk/lib/stack.json")).expect("stack.json is JSON")
});
/// The rule that starts the sweeper. The definition lists only those that send to the events queue.
const SWEEP_RULE: &str = "Sweep";
const DEAD_LETTERS: &str = "-dead-letters";

/// It is deployed, and whole, until a test says otherwise.
#[derive(Default)]
pub struct Stack {
    is_absent: AtomicBool,
    deleted_rules: Mutex<BTreeSet<String>>,
}

impl Stack {
    /// While it is not deployed, Lambda lists no function and no event is delivered.
    pub fn set_deployed(&self, is_deployed: bool) {
        self.is_absent.store(!is_deployed, Ordering::Relaxed);
    }

    pub fn is_deployed(&self) -> bool {
        !self.is_absent.load(Ordering::Relaxed)
    }

    /// Deletes a rule of `infra/stack.yaml`, such as `Lifecycle`.
    pub fn delete_rule(&self, name: &str) {
        lock(&self.deleted_rules).insert(name.into());
    }

    pub(crate) fn delivers(&self, event: &Value) -> bool {
        let is_its_rule = |name: &String| {
            let kinds = DEFINITION["rules"][name]["pattern"]["detail-type"].as_array();
            kinds.is_some_and(|kinds| kinds.contains(&event["detail-type"]))
        };
        self.is_deployed() && !lock(&self.deleted_rules).iter().any(is_its_rule)
    }

    pub(super) fn rule_names(&self, target: &str) -> Value {
        let mut names: Vec<&str> = match target.rsplit(':').next() {
            Some("offramp-sweeper") => vec![SWEEP_RULE],
            Some("offramp-events") => entries("rules").map(|(name, _)| name.as_str()).collect(),
            _ => Vec::new(),
        };
        names.retain(|name| !lock(&self.deleted_rules).contains(*name));
        json!({"RuleNames": names})
    }

    pub(super) fn describe_rule(&self, name: &str, functions: &[Arc<Function>]) -> Answer {
        let sweep = json!({"schedule": "rate(1 minute)"});
        let rule = DEFINITION["rules"].get(name).or((name == SWEEP_RULE).then_some(&sweep));
        let rule = rule.ok_or_else(|| Refusal::not_found(format!("Rule {name} does not exist")))?;
        let hooks = match functions.first().and_then(|function| function.variables().remove("OFFRAMP_HOOKS"))
        {
            Some(list) => json!(Vec::from_iter(split_list(&list))),
            None => json!(Scope::of(CLUSTER).hooks),
        };
        let pattern = rule.get("pattern").map(|pattern| {
            pattern
                .to_string()
                .replace("\"${Hooks[*]}\"", &hooks.to_string())
                .replace("${AWS::Region}", REGION)
        });
        Ok(json!({
            "Name": name,
            "Arn": arn("events", &format!("rule/{name}")),
            "State": "ENABLED",
            "EventPattern": pattern,
            "ScheduleExpression": rule["schedule"],
        }))
    }
}

fn entries(section: &str) -> impl Iterator<Item = (&'static String, &'static Value)> {
    DEFINITION[section].as_object().into_iter().flatten()
}

/// The sandbox's name for a queue or function of the definition.
fn deployed_name(key: &str) -> String {
    format!("offramp-{}", key.to_lowercase())
}

pub(super) fn mappings(function: &str) -> Value {
    let mappings = entries("functions").filter(|(key, _)| deployed_name(key) == function).map(|(_, it)| {
        json!({
            "EventSourceArn": arn("sqs", &deployed_name(it["queue"].as_str().unwrap_or_default())),
            "State": "Enabled",
            "FunctionResponseTypes": ["ReportBatchItemFailures"],
        })
    });
    json!({"EventSourceMappings": Value::from_iter(mappings)})
}

pub(super) fn queue_attributes(queues: &[Arc<Queue>], url: &str) -> Answer {
    let name = url.rsplit('/').next().unwrap_or_default();
    if let Some(source) = queues.iter().find(|queue| name.strip_suffix(DEAD_LETTERS) == Some(queue.name)) {
        let count = source.dead_letters().len().to_string();
        return Ok(json!({"Attributes": {"ApproximateNumberOfMessages": count}}));
    }
    let found = entries("queues").find(|(key, _)| deployed_name(key) == name);
    let (_, queue) = found.ok_or_else(|| Refusal::new("QueueDoesNotExist", "The queue does not exist"))?;
    let redrive = json!({"deadLetterTargetArn": arn("sqs", &format!("{name}{DEAD_LETTERS}"))});
    let policy = json!({"Statement": {"Effect": "Allow", "Principal": {"Service": "events.amazonaws.com"}}});
    Ok(json!({"Attributes": {
        "VisibilityTimeout": queue["visibilitySeconds"].to_string(),
        "RedrivePolicy": redrive.to_string(),
        "Policy": policy.to_string(),
    }}))
}

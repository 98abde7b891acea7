//! Turns the body of a queue message into notices.
//!
//! AWS's own samples leave fields out and change their types, so only what a notice cannot do without is
//! required, and the rest is not even looked at.

mod ec2;
mod fields;
mod health;
mod hook;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use serde_json::Value;

use super::Notice;
use fields::{EventFields, quoted};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Parsed {
    /// One or more notices.
    Notices(Vec<Notice>),
    /// `{"offramp":"canary"}`, which a schedule sends to show that the queues work.
    Canary,
    /// A valid message that needs no action, with the reason.
    Irrelevant(String),
}

/// Why a message body is not a valid event. A retry cannot help.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(String);

/// Reads one message. `received_at` stands in for a time that is missing, unreadable or in the future.
/// Every time returned lies between the years 2000 and 2200, so sums with it cannot overflow.
pub fn parse(body: &str, received_at: Timestamp) -> Result<Parsed, Malformed> {
    let received_at = received_at.clamp(fields::EARLIEST, fields::LATEST);
    let outer = json(body, "the body")?;
    let message = EventFields::of(&outer, "the body")?;
    match (message.text("Type"), message.text("Message")) {
        (Some("Notification"), Some(inner)) => {
            let name = "the SNS notification's Message";
            unwrapped(EventFields::of(&json(inner, name)?, name)?, received_at)
        }
        (Some("SubscriptionConfirmation" | "UnsubscribeConfirmation"), _) => {
            Ok(Parsed::Irrelevant("SNS is confirming a change of subscription".to_owned()))
        }
        _ => unwrapped(message, received_at),
    }
}

fn json(text: &str, name: &str) -> Result<Value, Malformed> {
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Malformed(format!("{name} is not JSON: {error}")))
}

fn unwrapped(message: EventFields, received_at: Timestamp) -> Result<Parsed, Malformed> {
    if let Some(detail_type) = message.text("detail-type").or(message.text("detail_type")) {
        from_eventbridge(message, detail_type, message.event_time("time", received_at))
    } else if message.text("offramp") == Some("canary") {
        Ok(Parsed::Canary)
    } else if message.has("LifecycleTransition") || message.has("LifecycleHookName") {
        hook::action(message, None, message.event_time("Time", received_at))
    } else if let Some(event) = message.text("Event").filter(|event| event.starts_with("autoscaling:")) {
        Ok(match event {
            hook::TEST_NOTIFICATION => hook::test(),
            _ => Parsed::Irrelevant(format!(
                "the Auto Scaling notification {} is not a lifecycle action",
                quoted(event)
            )),
        })
    } else {
        Err(Malformed(
            "the body is neither an EventBridge event (it has no detail-type) nor a lifecycle action (it \
             has no LifecycleTransition)"
                .to_owned(),
        ))
    }
}

fn from_eventbridge(event: EventFields, detail_type: &str, at: Timestamp) -> Result<Parsed, Malformed> {
    use super::Transition::{Launch, Terminate};

    // Anyone who may put events on a bus can choose a detail-type, but only AWS can use its own sources.
    let source = event.text("source");
    let from = |service| source.is_none_or(|source| source == service);
    let detail = || event.object("detail");
    match detail_type {
        "EC2 Spot Instance Interruption Warning" if from("aws.ec2") => ec2::spot(detail()?, at),
        "EC2 Capacity Reservation Instance Interruption Warning" if from("aws.ec2") => {
            ec2::capacity_reservation(detail()?, at)
        }
        "EC2 Instance Rebalance Recommendation" if from("aws.ec2") => ec2::rebalance(detail()?, at),
        "EC2 Instance State-change Notification" if from("aws.ec2") => ec2::state_change(detail()?, at),
        "AWS Health Event" if from("aws.health") => health::event(event, detail()?, at),
        "EC2 Instance-launch Lifecycle Action" if from("aws.autoscaling") => {
            hook::action(detail()?, Some(Launch), at)
        }
        "EC2 Instance-terminate Lifecycle Action" if from("aws.autoscaling") => {
            hook::action(detail()?, Some(Terminate), at)
        }
        _ => {
            let source = source.map(|source| format!(" from {}", quoted(source))).unwrap_or_default();
            Ok(Parsed::Irrelevant(format!("Offramp does not act on {}{source}", quoted(detail_type))))
        }
    }
}

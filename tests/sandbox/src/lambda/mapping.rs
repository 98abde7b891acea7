//! An event source mapping with partial batch responses and no batching window.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::task::JoinSet;

use offramp_sim::Message;

use super::{Function, Queue};
use crate::{
    identity::{REGION, arn},
    sync::Task,
};

const BATCH_SIZE: usize = 10;
/// Lambda starts with five batches at once and, under a backlog, adds 300 a minute.
const FIRST_CONCURRENCY: usize = 5;
const GROWTH: Duration = Duration::from_millis(200);

pub fn map(queue: Arc<Queue>, function: Arc<Function>, most_at_once: usize) -> Task {
    Task::spawn(async move {
        let mut running = JoinSet::new();
        let mut concurrency = FIRST_CONCURRENCY;
        let mut growth = tokio::time::interval(GROWTH);
        growth.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let has_room = running.len() < concurrency.min(most_at_once);
            tokio::select! {
                batch = queue.receive(BATCH_SIZE), if has_room => {
                    if running.is_empty() {
                        concurrency = FIRST_CONCURRENCY;
                        growth.reset();
                    }
                    running.spawn(deliver(queue.clone(), function.clone(), batch));
                }
                Some(_) = running.join_next() => {}
                _ = growth.tick(), if !has_room => concurrency += usize::from(queue.has_backlog()),
            }
        }
    })
}

async fn deliver(queue: Arc<Queue>, function: Arc<Function>, batch: Vec<Message>) {
    let record = |message: &Message| {
        json!({
            "messageId": message.id.to_string(),
            "receiptHandle": format!("{}/{}", message.id, message.receives),
            "body": message.body,
            "attributes": {
                "ApproximateReceiveCount": message.receives.to_string(),
                "SentTimestamp": message.sent_at.as_millisecond().to_string(),
            },
            "messageAttributes": {},
            "eventSource": "aws:sqs",
            "eventSourceARN": arn("sqs", queue.name),
            "awsRegion": REGION,
        })
    };
    let answer = function.invoke(&json!({"Records": batch.iter().map(record).collect::<Vec<_>>()})).await;
    let ids: Vec<_> = batch.iter().map(|message| message.id).collect();
    let failed = answer.ok().and_then(|answer| failures(&answer, &ids)).unwrap_or(ids);
    for message in &batch {
        if failed.contains(&message.id) { queue.fail(message) } else { queue.delete(message.id) }
    }
}

/// `None` if the answer names something that is not in the batch, which fails all of it.
fn failures(answer: &Value, ids: &[u64]) -> Option<Vec<u64>> {
    let named = answer["batchItemFailures"].as_array().into_iter().flatten();
    named
        .map(|failure| failure["itemIdentifier"].as_str()?.parse().ok().filter(|id| ids.contains(id)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_fails_the_messages_that_it_names_or_else_all() {
        let naming = |id: &str| json!({"batchItemFailures": [{"itemIdentifier": id}]});
        assert_eq!(failures(&Value::Null, &[1, 2]), Some(vec![]));
        assert_eq!(failures(&naming("2"), &[1, 2]), Some(vec![2]));
        assert_eq!(failures(&naming(""), &[1, 2]), None);
    }
}

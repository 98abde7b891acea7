//! Works through an SQS batch, all messages at once, and reports the failed ones alone.

use aws_lambda_events::sqs::{SqsEvent, SqsMessage};
use futures::future::join_all;
use lambda_runtime::Diagnostic;
use offramp_core::{InstanceId, SignedDuration, Timestamp, seconds, text};
use offramp_engine::{Disposition, Handled, MessageError};
use serde_json::{Value, json};
use tracing::Instrument;

use crate::runtime::{InvocationDeadline, failure};

/// The time kept for the engine to store its progress and pass the work on.
const WRAP_UP: SignedDuration = seconds(4);
/// The time kept for answering Lambda, which would otherwise deliver the whole batch again.
const ANSWER: SignedDuration = SignedDuration::from_millis(500);

/// Handles a batch and returns its failures. `take` gets a message's body and the time by which to be done.
pub async fn work(
    payload: Value,
    deadline: InvocationDeadline,
    take: impl AsyncFn(&str, Timestamp) -> Result<Handled, MessageError>,
) -> Result<Value, Diagnostic> {
    let is_batch = payload.get("Records").is_some();
    let batch = serde_json::from_value::<SqsEvent>(payload).ok().filter(|_| is_batch).ok_or_else(|| {
        failure(
            "BadPayload",
            r#"expected a batch from SQS or {"offramp":"preflight"}; send events to the queue"#,
        )
    })?;
    let (until, cut_off) = (deadline.less(WRAP_UP).0, deadline.less(ANSWER));
    let results = join_all(batch.records.iter().map(|message| {
        let taken = cut_off.limit(take(body(message), until));
        let span = tracing::info_span!("message", messageId = message.message_id);
        async move { is_done(message, taken.await) }.instrument(span)
    }))
    .await;
    let failed = batch.records.iter().zip(results).filter(|(_, done)| !done);
    let failures: Option<Vec<_>> = failed
        .map(|(message, _)| message.message_id.as_ref().filter(|id| !id.is_empty()))
        .map(|id| Some(json!({"itemIdentifier": id?})))
        .collect();
    let failures =
        failures.ok_or_else(|| failure("BadPayload", "a message that failed has no id to report"))?;
    Ok(json!({"batchItemFailures": failures}))
}

fn body(message: &SqsMessage) -> &str {
    message.body.as_deref().unwrap_or_default()
}

/// Logs what became of a message, and says whether it may be deleted.
fn is_done(message: &SqsMessage, taken: Option<Result<Handled, MessageError>>) -> bool {
    let receives =
        message.attributes.get("ApproximateReceiveCount").and_then(|count| count.parse::<u64>().ok());
    match &taken {
        Some(Ok(Handled::Irrelevant(reason))) => tracing::info!(reason, "ignored an event"),
        Some(Ok(Handled::Notices(notices))) => {
            notices.iter().for_each(|(instance, end)| log_notice(instance, end))
        }
        Some(Ok(Handled::Canary | Handled::Reconciled)) => {}
        Some(Err(MessageError::Malformed(reason))) => {
            let bytes = body(message).len();
            let reason = text::clip(reason, 500);
            tracing::error!(
                reason,
                bytes,
                receives,
                "cannot read a message; it will end in the dead-letter queue"
            );
        }
        Some(Err(MessageError::Retry(error))) => {
            tracing::warn!(fault = %error, receives, "a message failed and will be delivered again");
        }
        None => tracing::warn!(receives, "a message ran out of time and will be delivered again"),
    }
    matches!(taken, Some(Ok(_)))
}

fn log_notice(instance: &InstanceId, disposition: &Disposition) {
    match disposition {
        Disposition::Taken => tracing::debug!(%instance, "took a notice"),
        Disposition::Deferred(reason) => tracing::warn!(%instance, reason, "passed a notice on"),
        Disposition::Ignored(reason) => tracing::info!(%instance, reason, "ignored a notice"),
        Disposition::Unprotected(reason) => {
            tracing::warn!(%instance, reason, "an instance will NOT be drained")
        }
    }
}

#[cfg(test)]
mod tests {
    use offramp_engine::{ApiError, ApiErrorKind};
    use tokio::sync::Barrier;

    use super::*;
    use crate::logs::tests::Captured;

    fn batch(bodies: &[&str]) -> Value {
        let records =
            bodies.iter().enumerate().map(|(n, body)| json!({"messageId": format!("m{n}"), "body": body}));
        json!({"Records": records.collect::<Vec<_>>()})
    }

    fn deadline() -> InvocationDeadline {
        InvocationDeadline(Timestamp::now() + seconds(20))
    }

    async fn take(body: &str, _: Timestamp) -> Result<Handled, MessageError> {
        match body {
            "good" => Ok(Handled::Reconciled),
            "noise" => Ok(Handled::Irrelevant("another service".into())),
            "foreign" => {
                Ok(Handled::Notices(vec![(InstanceId::numbered(7), Disposition::Ignored("not ours".into()))]))
            }
            "refused" => {
                Err(MessageError::Retry(ApiError::cluster(ApiErrorKind::Refused, "patch: forbidden")))
            }
            "hangs" => std::future::pending().await,
            _ => Err(MessageError::Malformed("not JSON".into())),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_failed_and_unfinished_messages_are_reported() {
        let answer =
            work(batch(&["hangs", "good", "junk", "noise", "refused", "foreign"]), deadline(), take).await;
        let failed = ["m0", "m2", "m4"].map(|id| json!({"itemIdentifier": id}));
        assert_eq!(answer.unwrap(), json!({"batchItemFailures": failed}));
    }

    #[tokio::test(start_paused = true)]
    async fn no_message_waits_for_another() {
        let all_started = Barrier::new(10);
        let answer = work(batch(&["good"; 10]), deadline(), async |body, until| {
            all_started.wait().await;
            take(body, until).await
        });
        assert_eq!(answer.await.unwrap(), json!({"batchItemFailures": []}));
    }

    #[tokio::test]
    async fn an_irrelevant_or_foreign_event_is_logged_once() {
        let log = Captured::start();
        work(batch(&["noise", "good", "foreign"]), deadline(), take).await.unwrap();
        let lines: Vec<_> =
            log.lines().iter().map(|l| json!([l["messageId"], l["instance"], l["reason"]])).collect();
        assert_eq!(
            lines,
            [json!(["m0", null, "another service"]), json!(["m2", "i-00000000000000007", "not ours"])]
        );
    }

    #[tokio::test]
    async fn what_cannot_be_reported_alone_fails_the_invocation() {
        for payload in [json!({"Records": [{"body": "junk"}]}), json!({"source": "aws.ec2"}), json!("text")] {
            assert_eq!(work(payload, deadline(), take).await.unwrap_err().error_type, "BadPayload");
        }
    }
}

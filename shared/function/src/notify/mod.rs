//! Sends notifications. Only the sweeper does, and last, so that no endpoint can delay a drain.

mod format;
mod message;
mod settings;
#[cfg(test)]
mod tests;
mod webhook;

use std::sync::Arc;

use aws_sdk_sns::types::MessageAttributeValue;
use futures::future::join_all;
use offramp_aws::{Account, AwsCloud, call::AwsCall, preflight::Check};
use offramp_core::{
    SignedDuration, Timestamp, minutes,
    record::{
        notification::Notification,
        wake::{Channel, WakeUp},
    },
    seconds, text,
};
use offramp_engine::{ApiError, ApiErrorKind, Cloud};
use serde_json::Value;
use settings::Arn;
pub use settings::NotifySettings;
use webhook::Webhook;

use crate::runtime::InvocationDeadline;

const SUBJECT_LIMIT: usize = 99;
/// How long a message that a channel does not take is tried again.
const TRIED_FOR: SignedDuration = minutes(60);
/// The time kept for queueing the undelivered messages.
const QUEUEING: SignedDuration = seconds(2);

pub struct Notifier {
    account: Arc<Account>,
    cluster: String,
    topic: Option<Arn>,
    webhook: Option<Webhook>,
    only_important: bool,
    sweep_queue: Option<Arc<AwsCloud>>,
}

/// Why a message was not delivered.
#[derive(Clone)]
struct Failure {
    why: String,
    /// Whether the failure may be temporary.
    may_pass: bool,
}

impl Failure {
    fn lasting(why: impl Into<String>) -> Self {
        Self { why: why.into(), may_pass: false }
    }

    fn passing(why: impl Into<String>) -> Self {
        Self { why: why.into(), may_pass: true }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self { why: error.message, may_pass: error.kind != ApiErrorKind::Refused }
    }
}

impl Notifier {
    pub fn new(
        settings: NotifySettings,
        account: Arc<Account>,
        cluster: &str,
        sweep_queue: Option<Arc<AwsCloud>>,
    ) -> Self {
        let webhook =
            settings.webhook.map(|(source, format)| Webhook { account: account.clone(), source, format });
        let (topic, only_important) = (settings.topic, settings.only_important);
        Self { account, cluster: cluster.to_owned(), topic, webhook, only_important, sweep_queue }
    }

    /// Sends the notifications on each channel, and returns how many deliveries failed for good.
    pub async fn send(&self, notifications: &[Notification], deadline: InvocationDeadline) -> usize {
        let (all, now) = (message::messages(&self.cluster, notifications), Timestamp::now());
        let important =
            self.only_important.then(|| message::messages(&self.cluster, &message::important(notifications)));
        let sends = [(Channel::Sns, &all), (Channel::Webhook, important.as_ref().unwrap_or(&all))]
            .map(|(channel, messages)| self.send_on(channel, messages, now, deadline));
        join_all(sends).await.into_iter().sum()
    }

    /// Sends the messages that were queued after a failure, and returns how many deliveries failed for good.
    pub async fn send_again(&self, requests: &[WakeUp], deadline: InvocationDeadline) -> usize {
        let sends = requests.iter().filter_map(|request| match request {
            WakeUp::Undelivered { channel, since, messages } => {
                Some(self.send_on(*channel, messages, *since, deadline))
            }
            _ => None,
        });
        join_all(sends).await.into_iter().sum()
    }

    async fn send_on(
        &self,
        channel: Channel,
        messages: &[Value],
        since: Timestamp,
        deadline: InvocationDeadline,
    ) -> usize {
        match (channel, &self.topic, &self.webhook) {
            _ if messages.is_empty() => 0,
            (Channel::Sns, Some(topic), _) => {
                let client = aws_sdk_sns::Client::new(&topic.config(self.account.config()));
                self.deliver(channel, messages, since, deadline, async |message| {
                    publish(&client, topic, message).await
                })
                .await
            }
            (Channel::Webhook, _, Some(webhook)) => {
                let endpoint =
                    deadline.less(QUEUEING).limit(webhook.open()).await.unwrap_or_else(out_of_time);
                let post =
                    async |message: &Value| endpoint.as_ref().map_err(Failure::clone)?.post(message).await;
                self.deliver(channel, messages, since, deadline, post).await
            }
            _ => 0,
        }
    }

    /// Sends the messages in order, and returns how many failed for good. A temporary failure queues the rest, so that
    /// a node's start does not arrive after its end.
    async fn deliver(
        &self,
        channel: Channel,
        messages: &[Value],
        since: Timestamp,
        deadline: InvocationDeadline,
        send: impl AsyncFn(&Value) -> Result<(), Failure>,
    ) -> usize {
        let (mut failures, cut_off) = (0, deadline.less(QUEUEING));
        let name = if channel == Channel::Sns { "sns" } else { "webhook" };
        for (index, message) in messages.iter().enumerate() {
            let Err(Failure { why, may_pass }) =
                cut_off.limit(send(message)).await.unwrap_or_else(out_of_time)
            else {
                continue;
            };
            if may_pass && deadline.limit(self.queue(channel, &messages[index..], since)).await == Some(true)
            {
                tracing::warn!(
                    channel = name,
                    fault = why,
                    messages = messages.len() - index,
                    "notifications will be tried again"
                );
                break;
            }
            let [instance, title, text] = ["instance", "title", "text"].map(|field| message[field].as_str());
            tracing::error!(
                channel = name,
                instance,
                title,
                text,
                fault = why,
                "could not deliver a notification"
            );
            failures += 1;
        }
        failures
    }

    /// Queues the messages, and returns whether they will be tried again.
    async fn queue(&self, channel: Channel, messages: &[Value], since: Timestamp) -> bool {
        let age = Timestamp::now().duration_since(since);
        let Some(queue) = self.sweep_queue.as_ref().filter(|_| age < TRIED_FOR) else { return false };
        let undelivered = WakeUp::Undelivered { channel, since, messages: messages.to_vec() };
        queue.wake(&undelivered, seconds(age.as_secs()).clamp(seconds(10), minutes(10))).await.is_ok()
    }

    /// Checks that the webhook's URL can be read. It sends nothing.
    pub async fn checks(&self) -> Vec<Check> {
        let Some(webhook) = &self.webhook else { return Vec::new() };
        vec![match webhook.open().await {
            Ok(_) => Check::passed("webhook", "its URL can be read"),
            Err(Failure { why, .. }) => Check::failed(
                "webhook",
                why,
                "store an https URL where OFFRAMP_WEBHOOK_URL_FROM points, and let the sweeper's role read and \
                 decrypt it",
            ),
        }]
    }
}

fn out_of_time<T>() -> Result<T, Failure> {
    Err(Failure::passing("the sweeper ran out of time"))
}

async fn publish(client: &aws_sdk_sns::Client, topic: &Arn, message: &Value) -> Result<(), Failure> {
    let field = |name: &str| message[name].as_str().unwrap_or_default();
    let subject = text::printable(&format!("Offramp {}", field("title")));
    let subject: String = subject.chars().filter(char::is_ascii).take(SUBJECT_LIMIT).collect();
    let mut request = client.publish().topic_arn(&topic.text).subject(subject).message(message.to_string());
    for name in ["cluster", "kind"] {
        let attribute =
            MessageAttributeValue::builder().data_type("String").string_value(field(name)).build();
        request =
            request.message_attributes(name, attribute.map_err(|error| Failure::lasting(error.to_string()))?);
    }
    let answer = AwsCall::repeatable("sns:Publish").send(|| request.clone().send()).await;
    answer.map(drop).map_err(|failure| failure.error.into())
}

//! Sends a sweep's notifications. Only the sweeper does, and last, so that no endpoint can delay a drain.

mod format;
mod message;
mod settings;
#[cfg(test)]
mod tests;
mod webhook;

use std::sync::Arc;

use aws_sdk_sns::types::MessageAttributeValue;
use offramp_aws::{Account, call::Call, preflight::Check};
use offramp_core::{notification::Notification, text};
use serde_json::Value;
use settings::Arn;
pub use settings::NotifySettings;
use webhook::Webhook;

use crate::runtime::Deadline;

const SUBJECT_LIMIT: usize = 99;

pub struct Notifier {
    account: Arc<Account>,
    cluster: String,
    topic: Option<Arn>,
    webhook: Option<Webhook>,
}

impl Notifier {
    pub fn new(settings: NotifySettings, account: Arc<Account>, cluster: &str) -> Self {
        let webhook =
            settings.webhook.map(|(source, format)| Webhook { account: account.clone(), source, format });
        Self { account, cluster: cluster.to_owned(), topic: settings.topic, webhook }
    }

    /// Returns how many deliveries failed.
    pub async fn send(&self, notifications: &[Notification], deadline: Deadline) -> usize {
        let messages = message::messages(&self.cluster, notifications);
        if messages.is_empty() {
            return 0;
        }
        let to_topic = async {
            let Some(topic) = &self.topic else { return 0 };
            let client = aws_sdk_sns::Client::new(&topic.config(self.account.config()));
            deliver("sns", &messages, deadline, async |message| publish(&client, topic, message).await).await
        };
        let to_webhook = async {
            let Some(webhook) = &self.webhook else { return 0 };
            let endpoint = deadline.limit(webhook.open()).await.unwrap_or_else(out_of_time);
            deliver("webhook", &messages, deadline, async |message| endpoint.as_ref()?.post(message).await)
                .await
        };
        let (topic_failures, webhook_failures) = tokio::join!(to_topic, to_webhook);
        topic_failures + webhook_failures
    }

    /// Sends nothing.
    pub async fn checks(&self) -> Vec<Check> {
        let Some(webhook) = &self.webhook else { return Vec::new() };
        vec![match webhook.open().await {
            Ok(_) => Check::passed("webhook", "its URL can be read"),
            Err(why) => Check::failed(
                "webhook",
                why,
                "store an https URL where OFFRAMP_WEBHOOK_URL_FROM points, and let the sweeper's role read and \
                 decrypt it",
            ),
        }]
    }
}

/// In order, so that a node's start never arrives after its end.
async fn deliver(
    channel: &str,
    messages: &[Value],
    deadline: Deadline,
    send: impl AsyncFn(&Value) -> Result<(), String>,
) -> usize {
    let mut failures = 0;
    for message in messages {
        if let Err(error) = deadline.limit(send(message)).await.unwrap_or_else(out_of_time) {
            let (instance, title) = (message["instance"].as_str(), message["title"].as_str());
            let text = message["text"].as_str();
            tracing::error!(
                channel,
                instance,
                title,
                text,
                fault = error,
                "could not deliver a notification"
            );
            failures += 1;
        }
    }
    failures
}

fn out_of_time<T>() -> Result<T, String> {
    Err("the sweep ran out of time".into())
}

async fn publish(client: &aws_sdk_sns::Client, topic: &Arn, message: &Value) -> Result<(), String> {
    let field = |name: &str| message[name].as_str().unwrap_or_default();
    let subject = text::printable(&format!("Offramp {}", field("title")));
    let subject: String = subject.chars().filter(char::is_ascii).take(SUBJECT_LIMIT).collect();
    let mut request = client.publish().topic_arn(&topic.text).subject(subject).message(message.to_string());
    for name in ["cluster", "kind"] {
        let attribute =
            MessageAttributeValue::builder().data_type("String").string_value(field(name)).build();
        request = request.message_attributes(name, attribute.map_err(|error| error.to_string())?);
    }
    let answer = Call::repeatable("sns:Publish").send(|| request.clone().send()).await;
    answer.map(drop).map_err(|failure| failure.fault.message)
}

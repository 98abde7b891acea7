use aws_config::{Region, SdkConfig};

use super::format::{MessageFormat, Template};
use crate::settings::{BadSetting, Variables};

#[derive(Debug)]
pub struct NotifySettings {
    pub topic: Option<Arn>,
    pub webhook: Option<(UrlSource, MessageFormat)>,
    /// Whether the webhook gets only the important notifications.
    pub only_important: bool,
}

#[derive(Debug)]
pub enum UrlSource {
    Parameter(Arn),
    Secret(Arn),
}

#[derive(Debug)]
pub struct Arn {
    pub text: String,
    region: String,
}

impl Arn {
    fn read(text: &str, service: &str, resource_prefix: &str) -> Option<Self> {
        let ["arn", _, found, region, _, resource] = *text.splitn(6, ':').collect::<Vec<_>>() else {
            return None;
        };
        let is_named = resource.strip_prefix(resource_prefix).is_some_and(|name| !name.is_empty());
        (found == service && !region.is_empty() && is_named)
            .then(|| Self { text: text.into(), region: region.into() })
    }

    /// Returns the SDK's configuration for the resource's region, which may not be the function's.
    pub fn config(&self, base: &SdkConfig) -> SdkConfig {
        base.to_builder().region(Region::new(self.region.clone())).build()
    }
}

impl NotifySettings {
    pub fn read(variables: &Variables) -> Result<Self, BadSetting> {
        let topic = variables.optional("OFFRAMP_NOTIFY_TOPIC_ARN", |text| {
            let arn = Arn::read(text, "sns", "").filter(|_| !text.ends_with(".fifo"));
            arn.ok_or_else(|| "is not valid; set it to the ARN of a standard SNS topic".into())
        })?;
        let source = variables.optional("OFFRAMP_WEBHOOK_URL_FROM", |text| {
            let parameter = Arn::read(text, "ssm", "parameter/").map(UrlSource::Parameter);
            parameter.or(Arn::read(text, "secretsmanager", "secret:").map(UrlSource::Secret)).ok_or_else(
                || {
                    "is not valid; store the URL in an SSM parameter or a secret, and set this to its ARN"
                        .into()
                },
            )
        })?;
        let format = format(variables)?;
        let only_important = variables.optional("OFFRAMP_WEBHOOK_MESSAGES", |text| {
            match text.to_ascii_lowercase().as_str() {
                "important" => Ok(true),
                "all" => Ok(false),
                _ => Err("is not valid; set it to important or all".into()),
            }
        })?;
        let only_important = only_important.unwrap_or(matches!(format, MessageFormat::Slack));
        Ok(Self { topic, webhook: source.map(|source| (source, format)), only_important })
    }
}

fn format(variables: &Variables) -> Result<MessageFormat, BadSetting> {
    const FORMAT: &str = "OFFRAMP_WEBHOOK_FORMAT";
    const TEMPLATE: &str = "OFFRAMP_WEBHOOK_TEMPLATE";
    let bad = |name, problem: &str| Err(BadSetting { name, problem: problem.into() });
    let format = variables.optional(FORMAT, |text| Ok(text.to_ascii_lowercase()))?;
    match (format.as_deref(), variables.optional(TEMPLATE, Template::new)?) {
        (None | Some("json"), None) => Ok(MessageFormat::Json),
        (Some("slack"), None) => Ok(MessageFormat::Slack),
        (None | Some("template"), Some(template)) => Ok(MessageFormat::Template(template)),
        (Some("template"), None) => {
            bad(TEMPLATE, "is not set; set it, or choose another OFFRAMP_WEBHOOK_FORMAT")
        }
        (Some("json" | "slack"), Some(_)) => {
            bad(TEMPLATE, "would not be used; clear it, or set OFFRAMP_WEBHOOK_FORMAT to template")
        }
        _ => bad(FORMAT, "is not valid; set it to json, slack or template"),
    }
}

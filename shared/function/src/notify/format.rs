//! The body of a webhook's request.

use minijinja::{Environment, UndefinedBehavior, value::ValueKind};
use offramp_core::text;
use serde_json::{Value, json};

use super::message;

const NAME: &str = "template";
/// The most steps that a template may take, which ends a runaway loop. The largest digest takes a small part.
const FUEL: u64 = 500_000;
/// The most characters that Slack takes in one block.
const SLACK_SECTION: usize = 3000;

#[derive(Debug)]
pub enum MessageFormat {
    Json,
    Slack,
    Template(Template),
}

impl MessageFormat {
    pub fn body(&self, message: &Value, secrets: &Value) -> Result<String, String> {
        match self {
            Self::Json => Ok(message.to_string()),
            Self::Slack => Ok(slack(message).to_string()),
            Self::Template(template) => {
                template.render(message, secrets).map_err(|error| format!("the template {error}"))
            }
        }
    }
}

/// Returns a Slack message of plain-text blocks, without markup. `text` serves push messages and compatible services.
fn slack(message: &Value) -> Value {
    let field = |name: &str, limit| {
        let escaped = message[name].as_str().unwrap_or_default().replace('&', "&amp;");
        // The zero-width space keeps a name after @ from becoming a mention.
        text::clip(&escaped.replace('<', "&lt;").replace('>', "&gt;").replace('@', "@\u{200b}"), limit)
    };
    let (title, body) = (field("title", 150), field("text", usize::MAX));
    let mut sections: Vec<String> = Vec::new();
    for line in body.lines() {
        match sections.last_mut().filter(|last| last.len() + line.len() < SLACK_SECTION) {
            Some(last) => *last += &format!("\n{line}"),
            None => sections.push(text::clip(line, SLACK_SECTION)),
        }
    }
    let block =
        |kind, text| json!({"type": kind, "text": {"type": "plain_text", "text": text, "emoji": false}});
    let sections = sections.iter().map(|section| block("section", section));
    json!({
        "text": format!("{title}\n{}", text::clip(&body, SLACK_SECTION)),
        "mrkdwn": false,
        "unfurl_links": false,
        "blocks": std::iter::once(block("header", &title)).chain(sections).collect::<Vec<_>>(),
    })
}

#[derive(Debug)]
pub struct Template(Box<Environment<'static>>);

impl Template {
    /// Compiles a template and renders the samples with it, so that a mistake shows at deployment.
    pub fn new(source: &str) -> Result<Self, String> {
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_fuel(Some(FUEL));
        environment.set_formatter(|out, _, value| {
            let shown = match value.kind() {
                ValueKind::None | ValueKind::Undefined => String::new(),
                _ if value.is_safe() => value.to_string(),
                ValueKind::String => inside_json_string(&value.to_string()),
                _ => inside_json_string(&serde_json::to_string(value).unwrap_or_default()),
            };
            Ok(out.write_str(&shown)?)
        });
        environment
            .add_template_owned(NAME, source.to_owned())
            .map_err(|error| format!("is not valid: {error}"))?;
        let template = Self(Box::new(environment));
        // The secret is not known yet, so each key that the template could name has a stand-in.
        let keys = source
            .split("secret.")
            .skip(1)
            .filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next());
        let secrets: Value = keys.map(|key| (key, "x")).collect();
        for sample in message::samples() {
            let body = template.render(&sample, &secrets)?;
            if let (true, Err(error)) =
                (body.trim_start().starts_with('{'), serde_json::from_str::<Value>(&body))
            {
                return Err(format!(
                    "does not give valid JSON ({error}); write \"{{{{ text }}}}\" in quotes, or {{{{ text | tojson }}}}"
                ));
            }
        }
        Ok(template)
    }

    fn render(&self, message: &Value, secrets: &Value) -> Result<String, String> {
        let mut fields = message.as_object().cloned().unwrap_or_default();
        fields.insert("secret".into(), secrets.clone());
        self.0.get_template(NAME).and_then(|template| template.render(&fields)).map_err(|error| {
            let kind = message["kind"].as_str().unwrap_or_default();
            format!(
                "fails on a {kind} notification: {error}; docs/reference/notifications.md lists the fields"
            )
        })
    }
}

fn inside_json_string(text: &str) -> String {
    let quoted = json!(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

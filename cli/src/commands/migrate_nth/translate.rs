//! Decides what each of NTH's settings becomes. No value is repeated unless a rule here has checked it, so
//! that no URL, header or key can reach the output.

use std::collections::BTreeMap;

use offramp_core::{Period, aws::ownership::TagMatch, policy::Rules, seconds, text::clip};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    catalog::{self, SettingFate},
    source::{Setting, Source},
    template::{self, Rewritten},
};

const DEFAULT_TAG: &str = "aws-node-termination-handler/managed";
/// The longest that Auto Scaling holds a hook, and so NTH's default for `HEARTBEAT_UNTIL`.
const LONGEST_HOLD: i64 = 172_800;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum SettingStatus {
    Translated,
    /// Offramp will behave differently.
    NoEquivalent,
    /// It has no equivalent either, but nothing is lost.
    NotNeeded,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SettingVerdict {
    pub setting: String,
    pub status: SettingStatus,
    pub note: String,
}

#[derive(Default)]
pub struct Translation {
    pub spec: Value,
    pub parameters: BTreeMap<&'static str, String>,
    /// A verdict for each setting, in the file's order.
    pub verdicts: Vec<SettingVerdict>,
    pub to_do: Vec<String>,
}

/// Translates NTH's settings. Fails, with the reason, on a value that NTH would refuse too.
pub fn translate(source: &Source) -> Result<Translation, String> {
    let mut counting = BTreeMap::new();
    let mut ranked: Vec<_> = source.settings.iter().collect();
    ranked.sort_by_key(|setting| setting.rank);
    counting.extend(ranked.into_iter().filter_map(|setting| Some((setting.known?.variable, setting))));
    let out = Translation { spec: json!({}), ..Translation::default() };
    let mut work = Translator { counting, ruled: BTreeMap::new(), out };
    const QUEUE_MODE: &str = "ENABLE_SQS_TERMINATION_DRAINING";
    let has_queue = work.switch(QUEUE_MODE)?.unwrap_or(work.is_set("QUEUE_URL"));
    if work.is_hidden(QUEUE_MODE) {
        let mode = if has_queue { "a queue" } else { "instance metadata" };
        work.out.to_do.push(format!("The file does not show NTH's mode. This assumes that it reads {mode}."));
    }
    work.ownership(has_queue)?;
    work.kinds_of_event(has_queue)?;
    work.drain()?;
    work.marks()?;
    work.operation()?;
    work.webhook(source.template_file.as_deref());
    for setting in &source.settings {
        let (status, note) = work.verdict(setting)?;
        work.out.verdicts.push(SettingVerdict { setting: clip(&setting.name, 80), status, note });
    }
    if !source.has_own_setting() {
        work.out.to_do.push(
            "The file changes nothing that NTH does, so this is a translation of the chart's defaults."
                .into(),
        );
    }
    let unread = source.unread.iter().map(|place| clip(place, 200));
    work.out
        .to_do
        .extend(unread.map(|place| format!("Look for more settings in {place}, which was not read.")));
    Ok(work.out)
}

struct Translator<'a> {
    /// The setting that NTH would use, by variable.
    counting: BTreeMap<&'static str, &'a Setting>,
    ruled: BTreeMap<&'static str, (SettingStatus, String)>,
    out: Translation,
}

use SettingStatus::{NoEquivalent, NotNeeded, Translated};

impl<'a> Translator<'a> {
    fn ownership(&mut self, has_queue: bool) -> Result<(), String> {
        let tag = self.text("MANAGED_TAG").unwrap_or(DEFAULT_TAG);
        let is_usable = !tag.contains([',', '=']) && tag.len() <= 128 && tag.parse::<TagMatch>().is_ok();
        let checks = self.switch("CHECK_TAG_BEFORE_DRAINING")?.unwrap_or(true);
        let note = "Offramp touches only tagged groups and instances.";
        self.rule("CHECK_TAG_BEFORE_DRAINING", if checks { NotNeeded } else { NoEquivalent }, note);
        if !(has_queue && checks) {
            self.rule("MANAGED_TAG", NotNeeded, "NTH did not check it.");
        } else if !is_usable {
            self.rule(
                "MANAGED_TAG",
                NoEquivalent,
                "ExtraTags takes no key with a comma, = or a wildcard in it.",
            );
        } else if !self.is_hidden("MANAGED_TAG") {
            self.parameter("MANAGED_TAG", "ExtraTags", tag);
            return Ok(());
        }
        self.out
            .to_do
            .push("Tag the groups and give them a hook: offramp attach --cluster NAME --all".into());
        Ok(())
    }

    fn kinds_of_event(&mut self, has_queue: bool) -> Result<(), String> {
        const SPOT: &str = "ENABLE_SPOT_INTERRUPTION_DRAINING";
        const SCHEDULED: &str = "ENABLE_SCHEDULED_EVENT_DRAINING";
        const MONITOR: &str = "ENABLE_REBALANCE_MONITORING";
        const DRAIN: &str = "ENABLE_REBALANCE_DRAINING";
        if has_queue {
            for variable in [SPOT, SCHEDULED, MONITOR, DRAIN] {
                self.rule(variable, NotNeeded, "NTH itself ignores this when it reads a queue.");
            }
            return Ok(());
        }
        let drains_spot = self.switch(SPOT)?.unwrap_or(true);
        self.rule(
            SPOT,
            if drains_spot { NotNeeded } else { NoEquivalent },
            "A spot interruption always drains.",
        );
        let health = if self.switch(SCHEDULED)?.unwrap_or(true) { "Act" } else { "Ignore" };
        self.field(&[SCHEDULED], "health.mode", json!(health));
        let rebalance = match (self.switch(DRAIN)?, self.switch(MONITOR)?) {
            (Some(true), _) => "Act",
            (_, Some(true)) => "Report",
            _ => "Ignore",
        };
        self.field(&[DRAIN, MONITOR], "rebalance.mode", json!(rebalance));
        if rebalance == "Report" {
            self.rule(MONITOR, Translated, "rebalance.mode: Report, which does not cordon the node.");
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<(), String> {
        const DELAY: &str = "COMPLETE_LIFECYCLE_ACTION_DELAY_SECONDS";
        const DRAIN_TIME: &str = "NODE_TERMINATION_GRACE_PERIOD";
        const GRACE: &str = "POD_TERMINATION_GRACE_PERIOD";
        let period = |length: i64| json!(Period(seconds(length.min(LONGEST_HOLD))));
        if let Some(delay) = self.seconds(DELAY)?.filter(|delay| *delay > 0) {
            self.field(&[DELAY], "drain.flushDelay", period(delay));
        }
        let has_heartbeats = self.seconds("HEARTBEAT_INTERVAL")?.is_some_and(|interval| interval > 0);
        self.rule(
            "HEARTBEAT_INTERVAL",
            NotNeeded,
            "Heartbeats are always sent, paced by the hook's own timeout.",
        );
        let note =
            "A drain is not cut into attempts. It runs until the notice's deadline, or drain.hookDeadline.";
        self.rule(DRAIN_TIME, NoEquivalent, note);
        let usual = Rules::default().drain.hook_deadline.0.as_secs();
        let long_drain = self.seconds(DRAIN_TIME)?.filter(|length| *length > usual);
        match self.seconds("HEARTBEAT_UNTIL")?.filter(|until| *until > 0) {
            Some(until) => self.field(&["HEARTBEAT_UNTIL"], "drain.hookDeadline", period(until)),
            None if has_heartbeats && !self.is_hidden("HEARTBEAT_UNTIL") => {
                self.field(&["HEARTBEAT_INTERVAL"], "drain.hookDeadline", period(LONGEST_HOLD));
            }
            None => long_drain
                .into_iter()
                .for_each(|length| self.field(&[DRAIN_TIME], "drain.hookDeadline", period(length))),
        }
        let status = if self.seconds(GRACE)?.is_some() { NoEquivalent } else { NotNeeded };
        self.rule(GRACE, status, "Each pod gets its own grace period, cut only to fit a deadline.");
        Ok(())
    }

    fn marks(&mut self) -> Result<(), String> {
        for (variable, note) in [
            ("TAINT_NODE", "Offramp always sets a taint of its own."),
            ("EMIT_KUBERNETES_EVENTS", "Offramp always writes Events of its own."),
        ] {
            self.rule(variable, NotNeeded, note);
            if self.switch(variable)? == Some(true) {
                self.field(&[variable], "nthCompatibility", json!(true));
            }
        }
        // The cordon does what NoSchedule would.
        let (status, note) = match self.text("TAINT_EFFECT") {
            Some("NoExecute") => (
                NoEquivalent,
                "The effect is always PreferNoSchedule, so a DaemonSet's pods run until the machine goes.",
            ),
            _ => (NotNeeded, "The effect is always PreferNoSchedule, and the cordon keeps pods away."),
        };
        self.rule("TAINT_EFFECT", status, note);
        Ok(())
    }

    fn operation(&mut self) -> Result<(), String> {
        if self.switch("DRY_RUN")? == Some(true) {
            self.parameter("DRY_RUN", "Shadow", "true");
            self.rule("DRY_RUN", Translated, "Shadow=true. Unlike NTH's dry run, it answers no hook.");
        }
        if let Some(level) = self.text("LOG_LEVEL").map(str::to_lowercase) {
            if !["info", "debug", "error"].contains(&level.as_str()) {
                return Err(self.invalid("LOG_LEVEL", "info, debug or error"));
            }
            self.parameter("LOG_LEVEL", "LogLevel", &level);
        }
        Ok(())
    }

    fn webhook(&mut self, template_file: Option<&str>) {
        const URL: &str = "WEBHOOK_URL";
        const HEADERS: &str = "WEBHOOK_HEADERS";
        const TEMPLATE: &str = "WEBHOOK_TEMPLATE";
        const FILE: &str = "WEBHOOK_TEMPLATE_FILE";
        if !self.is_set(URL) || self.text(URL) == Some("") {
            for variable in [URL, HEADERS, TEMPLATE, FILE] {
                self.rule(variable, NotNeeded, "There is no webhook URL.");
            }
            return;
        }
        self.rule(URL, Translated, "WebhookUrlFrom, once you have stored the URL.");
        self.out.to_do.push(
            "Store the webhook's URL in SSM Parameter Store or Secrets Manager, and give that ARN as WebhookUrlFrom."
                .into(),
        );
        let headers =
            self.text(HEADERS).and_then(|json| serde_json::from_str::<BTreeMap<String, String>>(json).ok());
        let extra_headers = headers.as_ref().map(|headers| {
            let extra = headers.iter().filter(|(name, _)| !name.eq_ignore_ascii_case("content-type"));
            extra.map(|(_, value)| value.as_str()).collect::<Vec<_>>()
        });
        if extra_headers.as_ref().is_some_and(Vec::is_empty) {
            self.rule(HEADERS, NotNeeded, "Content-Type follows the body.");
        } else if self.is_set(HEADERS) {
            self.rule(HEADERS, Translated, "WebhookUrlFrom, once you have stored the headers.");
            self.out.to_do.push(
                r#"Store the headers beside the URL, as {"url": "...", "headers": {"NAME": "VALUE"}}."#
                    .into(),
            );
        }

        // The default of both is a JSON object whose `text` is the message.
        self.out.parameters.insert("WebhookFormat", "slack".into());
        let by_hand =
            "Slack's format stands in until you write a WebhookTemplate (docs/reference/notifications.md).";
        self.rule(FILE, NoEquivalent, &format!("The template is not in this file. {by_hand}"));
        self.rule(TEMPLATE, NotNeeded, "The template file overrides it.");
        let (variable, go) =
            if self.is_set(FILE) { (FILE, template_file) } else { (TEMPLATE, self.text(TEMPLATE)) };
        let Some(go) = go else { return };
        let mut secrets = extra_headers.into_iter().flatten().chain(self.text(URL));
        let has_secret =
            secrets.any(|secret| secret.split_whitespace().last().is_some_and(|s| go.contains(s)));
        let rewritten =
            if has_secret { Err("It repeats the URL or a header.") } else { template::rewrite(go) };
        match rewritten {
            Err(why) => self.rule(variable, NoEquivalent, &format!("{why} {by_hand}")),
            Ok(Rewritten { template, left_empty, was_escaped }) => {
                self.out
                    .parameters
                    .extend([("WebhookFormat", "template".into()), ("WebhookTemplate", template)]);
                let mut note = "WebhookTemplate".to_owned();
                if was_escaped {
                    note += ", with the line breaks in its JSON strings escaped";
                }
                if !left_empty.is_empty() {
                    note += &format!(
                        ", without {}, which notifications lack.",
                        clip(&left_empty.join(", "), 200)
                    );
                }
                self.rule(variable, Translated, &note);
            }
        }
    }

    fn verdict(&self, setting: &Setting) -> Result<(SettingStatus, String), String> {
        let Some(known) = setting.known else {
            return Ok(match catalog::is_about_the_pod(&setting.name) {
                true => (NotNeeded, catalog::NO_POD.into()),
                false => {
                    (NoEquivalent, "Not known as a setting of NTH. Check whether you rely on it.".into())
                }
            });
        };
        if let Some(winner) =
            self.counting.get(known.variable).filter(|winner| !std::ptr::eq(**winner, setting))
        {
            return Ok((NotNeeded, format!("Overridden by {}.", clip(&winner.name, 80))));
        }
        let needs_its_value =
            !matches!(known.variable, "WEBHOOK_URL" | "WEBHOOK_HEADERS" | "WEBHOOK_TEMPLATE_FILE");
        let (status, note) = match known.fate {
            SettingFate::Needless(note) => (NotNeeded, note),
            SettingFate::Lost(note) => (NoEquivalent, note),
            _ if setting.value.is_none() && needs_its_value => {
                (NoEquivalent, "Its value is not in this file. Write it in, and run this again.")
            }
            SettingFate::Fixed(position, note) if self.switch(known.variable)? == Some(position) => {
                (NotNeeded, note)
            }
            SettingFate::Fixed(_, note) => (NoEquivalent, note),
            SettingFate::Ruled | SettingFate::Renamed(_) => match self.ruled.get(known.variable) {
                Some((status, note)) => (*status, note.as_str()),
                None => (NotNeeded, "Switched off."),
            },
        };
        Ok((status, note.to_owned()))
    }

    fn rule(&mut self, variable: &'static str, status: SettingStatus, note: &str) {
        self.ruled.insert(variable, (status, note.to_owned()));
    }

    fn field(&mut self, variables: &[&'static str], path: &str, value: Value) {
        let note = format!("{path}: {}", value.to_string().trim_matches('"'));
        variables.iter().for_each(|variable| self.rule(variable, Translated, &note));
        *path.split('.').fold(&mut self.out.spec, |parent, key| &mut parent[key]) = value;
    }

    fn parameter(&mut self, variable: &'static str, name: &'static str, value: &str) {
        self.rule(variable, Translated, name);
        self.out.parameters.insert(name, value.to_owned());
    }

    fn is_set(&self, variable: &str) -> bool {
        self.counting.contains_key(variable)
    }

    fn is_hidden(&self, variable: &str) -> bool {
        self.is_set(variable) && self.text(variable).is_none()
    }

    fn text(&self, variable: &str) -> Option<&'a str> {
        self.counting.get(variable)?.value.as_deref()
    }

    /// Reads a boolean in any of Go's spellings, or those that Helm's YAML adds.
    fn switch(&self, variable: &str) -> Result<Option<bool>, String> {
        match self.text(variable).map(str::to_lowercase).as_deref() {
            None => Ok(None),
            Some("1" | "t" | "true" | "y" | "yes" | "on") => Ok(Some(true)),
            Some("0" | "f" | "false" | "n" | "no" | "off") => Ok(Some(false)),
            Some(_) => Err(self.invalid(variable, "true or false")),
        }
    }

    /// Reads a number of seconds. A negative number means unset.
    fn seconds(&self, variable: &str) -> Result<Option<i64>, String> {
        let Some(text) = self.text(variable) else { return Ok(None) };
        let number = text.strip_suffix(".0").unwrap_or(text).parse::<i64>();
        Ok(Some(number.map_err(|_| self.invalid(variable, "a whole number of seconds"))?).filter(|n| *n >= 0))
    }

    fn invalid(&self, variable: &str, expected: &str) -> String {
        format!(
            "{} must be {expected}",
            self.counting.get(variable).map_or(variable, |setting| &setting.name)
        )
    }
}

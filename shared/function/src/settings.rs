//! The environment variables that all three functions read.

use std::{collections::BTreeMap, ffi::OsString};

use offramp_core::aws::ownership::{Scope, split_list};
use tracing::Level;

/// A setting that stops the start. It never quotes the value, which may be a secret put in the wrong place.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} {problem}")]
pub struct BadSetting {
    pub name: &'static str,
    pub problem: String,
}

/// The process's variables. An empty one counts as unset, as a template cannot easily leave one out.
pub struct Variables(BTreeMap<OsString, OsString>);

impl<K: Into<OsString>, V: Into<OsString>> FromIterator<(K, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Variables {
    /// Reads an optional setting. An error from `read` says what is wrong, in words that follow the setting's name.
    pub fn optional<T>(
        &self,
        name: &'static str,
        read: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, BadSetting> {
        let Some(value) = self.0.get(&OsString::from(name)) else { return Ok(None) };
        let value = value.to_str().map(str::trim).ok_or_else(|| "is not UTF-8; type it again".to_owned());
        let read = value.and_then(|value| (!value.is_empty()).then(|| read(value)).transpose());
        read.map_err(|problem| BadSetting { name, problem })
    }

    fn required(
        &self,
        name: &'static str,
        wanted: &str,
        fits: fn(&str) -> bool,
    ) -> Result<String, BadSetting> {
        let read = |value: &str| {
            fits(value).then(|| value.to_owned()).ok_or(format!("is not valid; set it to {wanted}"))
        };
        self.optional(name, read)?
            .ok_or_else(|| BadSetting { name, problem: format!("is not set; set it to {wanted}") })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Settings {
    pub scope: Scope,
    pub wake_queue_url: String,
    /// The sweep queue. Without it, admissions and notifications wait for the next sweep, and none is tried again.
    pub sweep_queue_url: Option<String>,
    pub shadow: bool,
    pub log_level: Level,
}

impl Settings {
    pub fn read(variables: &Variables) -> Result<Self, BadSetting> {
        let cluster = variables.required(
            "OFFRAMP_CLUSTER",
            "the EKS cluster's name, not its ARN",
            Scope::is_cluster_name,
        )?;
        let mut scope = Scope::of(cluster);
        if let Some(tags) = variables.optional("OFFRAMP_EXTRA_TAGS", |list| {
            split_list(list)
                .map(str::parse)
                .collect::<Result<_, String>>()
                .map_err(|error| format!("is not valid: {error}"))
        })? {
            scope.extra_tags = tags;
        }
        if let Some(hooks) = variables.optional("OFFRAMP_HOOKS", hooks)? {
            scope.hooks = hooks;
        }
        scope.node_group_updates = variables.optional("OFFRAMP_NODE_GROUP_UPDATES", flag)?.unwrap_or(false);
        let wanted = "the URL of the wake queue, a standard SQS queue, not its ARN";
        Ok(Self {
            scope,
            wake_queue_url: variables.required("OFFRAMP_WAKE_QUEUE_URL", wanted, is_standard_queue_url)?,
            sweep_queue_url: variables.optional("OFFRAMP_SWEEP_QUEUE_URL", |url| {
                let problem = "is not valid; set it to the URL of the sweep queue, a standard SQS queue";
                is_standard_queue_url(url).then(|| url.to_owned()).ok_or_else(|| problem.into())
            })?,
            shadow: variables.optional("OFFRAMP_SHADOW", flag)?.unwrap_or(false),
            log_level: variables.optional("OFFRAMP_LOG_LEVEL", level)?.unwrap_or(Level::INFO),
        })
    }
}

fn is_name(text: &str, limit: usize, marks: &str) -> bool {
    (1..=limit).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

/// Whether this is the URL of a standard queue. A FIFO queue (`.fifo`) cannot delay a single message.
fn is_standard_queue_url(text: &str) -> bool {
    let path = text.strip_prefix("https://").or_else(|| text.strip_prefix("http://"));
    path.and_then(|path| path.rsplit_once('/')).is_some_and(|(_, name)| is_name(name, 80, "-_"))
}

fn hooks(list: &str) -> Result<Vec<String>, String> {
    let names: Vec<_> = split_list(list).map(str::to_owned).collect();
    if names.is_empty() || !names.iter().all(|name| is_name(name, 255, "-_/")) {
        return Err("is not valid; list hook names with commas, like offramp-terminate,offramp-launch".into());
    }
    Ok(names)
}

/// Parses `true` or `false` and refuses all else, so that a misspelt "true" cannot turn shadow mode off.
fn flag(text: &str) -> Result<bool, String> {
    text.to_ascii_lowercase().parse().map_err(|_| "is not valid; set it to true or false".into())
}

fn level(text: &str) -> Result<Level, String> {
    match text.to_ascii_lowercase().as_str() {
        "error" => Ok(Level::ERROR),
        "warn" => Ok(Level::WARN),
        "info" => Ok(Level::INFO),
        "debug" => Ok(Level::DEBUG),
        _ => Err("is not valid; set it to error, warn, info or debug".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUEUE: &str = "https://sqs.eu-west-1.amazonaws.com/111122223333/wake";

    fn read(changes: &[(&str, &str)]) -> Result<Settings, BadSetting> {
        let required = [("OFFRAMP_CLUSTER", "demo"), ("OFFRAMP_WAKE_QUEUE_URL", QUEUE)];
        Settings::read(&required.iter().chain(changes).copied().collect())
    }

    #[test]
    fn empty_settings_take_their_defaults() {
        let empty =
            ["OFFRAMP_EXTRA_TAGS", "OFFRAMP_HOOKS", "OFFRAMP_SHADOW", "OFFRAMP_LOG_LEVEL"].map(|n| (n, " "));
        let defaults = Settings {
            scope: Scope::of("demo"),
            wake_queue_url: QUEUE.into(),
            sweep_queue_url: None,
            shadow: false,
            log_level: Level::INFO,
        };
        assert_eq!(read(&empty), Ok(defaults));
    }

    #[test]
    fn lists_take_commas_and_spare_spaces() {
        let changes = [
            ("OFFRAMP_EXTRA_TAGS", "nth/managed, pool=a b,"),
            ("OFFRAMP_HOOKS", "a, b"),
            ("OFFRAMP_SHADOW", "True"),
        ];
        let settings = read(&changes).unwrap();
        let tags: Vec<_> = settings.scope.extra_tags.iter().map(ToString::to_string).collect();
        assert_eq!(tags, ["nth/managed", "pool=a b"]);
        assert_eq!(settings.scope.hooks, ["a", "b"]);
        assert!(settings.shadow);
    }

    #[test]
    fn a_bad_setting_is_named_with_its_fix() {
        for (name, value, fix) in [
            ("OFFRAMP_CLUSTER", "", "is not set; set it to the EKS cluster's name"),
            ("OFFRAMP_CLUSTER", "arn:aws:eks:eu-west-1:111122223333:cluster/demo", "not its ARN"),
            ("OFFRAMP_WAKE_QUEUE_URL", "", "is not set"),
            ("OFFRAMP_WAKE_QUEUE_URL", "arn:aws:sqs:eu-west-1:111122223333:wake", "not its ARN"),
            (
                "OFFRAMP_WAKE_QUEUE_URL",
                "https://sqs.eu-west-1.amazonaws.com/1/wake.fifo",
                "standard SQS queue",
            ),
            ("OFFRAMP_EXTRA_TAGS", "team=*", "without wildcards"),
            ("OFFRAMP_EXTRA_TAGS", "=x", "key=value"),
            ("OFFRAMP_HOOKS", "a b", "with commas"),
            ("OFFRAMP_HOOKS", ",", "with commas"),
            ("OFFRAMP_NODE_GROUP_UPDATES", "yes", "true or false"),
            ("OFFRAMP_SHADOW", "ture", "true or false"),
            ("OFFRAMP_LOG_LEVEL", "trace", "info or debug"),
        ] {
            let message = read(&[(name, value)]).unwrap_err().to_string();
            assert!(message.starts_with(name) && message.contains(fix), "{message}");
        }
    }
}

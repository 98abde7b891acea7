//! Lenient reads of an event's fields, with errors that name the field.

use jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimeParser};
use serde_json::{Map, Value};

use super::Malformed;
use crate::{InstanceId, minutes, text::clip};

/// The earliest time that is accepted: 2000-01-01.
pub const EARLIEST: Timestamp = Timestamp::constant(946_684_800, 0);
/// The latest time that is accepted: 2199-01-01, which leaves room for a deadline before 2200.
pub const LATEST: Timestamp = Timestamp::constant(7_226_582_400, 0);
/// How far the sender's clock may be ahead of ours.
const CLOCK_SKEW: SignedDuration = minutes(1);
/// The most bytes in a name, since records and wake-ups have size limits. The longest real one is a Health ARN.
const LONGEST_NAME: usize = 1600;

#[derive(Clone, Copy)]
pub struct EventFields<'a> {
    map: &'a Map<String, Value>,
    /// What an error calls this object.
    name: &'static str,
}

impl<'a> EventFields<'a> {
    pub fn of(value: &'a Value, name: &'static str) -> Result<Self, Malformed> {
        let map = value.as_object().ok_or_else(|| Malformed(format!("{name} is not a JSON object")))?;
        Ok(Self { map, name })
    }

    pub fn has(self, key: &str) -> bool {
        self.map.contains_key(key)
    }

    pub fn object(self, key: &'static str) -> Result<Self, Malformed> {
        Self::of(self.map.get(key).ok_or_else(|| self.missing(key))?, key)
    }

    /// Returns a string field. An empty string or another type counts as absent.
    pub fn text(self, key: &str) -> Option<&'a str> {
        self.map.get(key)?.as_str().filter(|text| !text.is_empty())
    }

    /// Returns a string field that a notice will store, or an error if it is too long.
    pub fn name(self, key: &str) -> Result<Option<&'a str>, Malformed> {
        match self.text(key) {
            Some(text) if text.len() > LONGEST_NAME => {
                Err(Malformed(format!("{key} is longer than {LONGEST_NAME} bytes")))
            }
            text => Ok(text),
        }
    }

    pub fn required(self, key: &str) -> Result<&'a str, Malformed> {
        self.name(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn instance(self, key: &str) -> Result<InstanceId, Malformed> {
        self.required(key)?.parse().map_err(|error| Malformed(format!("{key}: {error}")))
    }

    /// Whether the field is `true` or `"true"`. Health writes its booleans as strings.
    pub fn is_true(self, key: &str) -> bool {
        self.map.get(key).is_some_and(|value| *value == true || *value == "true")
    }

    /// Returns an array field. A single value counts as a list of one.
    pub fn list(self, key: &str) -> &'a [Value] {
        match self.map.get(key) {
            Some(Value::Array(items)) => items,
            Some(item) => std::slice::from_ref(item),
            None => &[],
        }
    }

    /// Parses a time in RFC 3339, or in Health's RFC 1123, whose weekday is sometimes wrong.
    pub fn time(self, key: &str) -> Option<Timestamp> {
        let text = self.text(key)?.trim();
        let rfc_1123 = || DateTimeParser::new().relaxed_weekday(true).parse_timestamp(text).ok();
        text.parse().ok().or_else(rfc_1123).filter(|time| (EARLIEST..=LATEST).contains(time))
    }

    /// Returns when the event happened, or `received_at` if that is unreadable or in the future.
    pub fn event_time(self, key: &str, received_at: Timestamp) -> Timestamp {
        self.time(key).filter(|time| *time <= received_at + CLOCK_SKEW).unwrap_or(received_at)
    }

    fn missing(self, key: &str) -> Malformed {
        let name = self.name;
        Malformed(match self.map.get(key) {
            None | Some(Value::Null) => format!("{name} has no {key}"),
            Some(Value::String(_)) => format!("{key} in {name} is empty"),
            Some(_) => format!("{key} in {name} is not a string"),
        })
    }
}

/// Quotes untrusted text for a message, shortened and with control characters escaped.
pub fn quoted(text: &str) -> String {
    format!("{:?}", clip(text, 80))
}

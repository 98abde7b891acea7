use std::{borrow::Cow, fmt, str::FromStr};

use jiff::{SignedDuration, Timestamp};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

pub const fn seconds(count: i64) -> SignedDuration {
    SignedDuration::from_secs(count)
}

pub const fn minutes(count: i64) -> SignedDuration {
    SignedDuration::from_mins(count)
}

pub(crate) fn whole_second(at: Timestamp) -> Timestamp {
    Timestamp::from_second(at.as_second()).unwrap_or(at)
}

const UNITS: [(char, i64); 4] = [('d', 86_400), ('h', 3_600), ('m', 60), ('s', 1)];

/// A length of time as people write it: `90s`, `10m`, `1h30m`, `14d`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Period(pub SignedDuration);

impl FromStr for Period {
    type Err = String;

    /// Accepts exactly what the schema's pattern does. Five digits keep every sum with a date in range.
    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not a length of time; write it like 90s, 10m, 1h30m or 14d");
        let (mut rest, mut total) = (text, 0);
        for (unit, unit_seconds) in UNITS {
            let Some((digits, after)) = rest.split_once(unit) else { continue };
            if digits.len() > 5 || !digits.bytes().all(|b| b.is_ascii_digit()) {
                return Err(invalid());
            }
            total += digits.parse::<i64>().map_err(|_| invalid())? * unit_seconds;
            rest = after;
        }
        if text.is_empty() || !rest.is_empty() { Err(invalid()) } else { Ok(Self(seconds(total))) }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.0.as_secs().max(0);
        let mut text = String::new();
        for (unit, unit_seconds) in UNITS {
            if rest >= unit_seconds {
                text += &format!("{}{unit}", rest / unit_seconds);
                rest %= unit_seconds;
            }
        }
        f.pad(if text.is_empty() { "0s" } else { &text })
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Period> for String {
    fn from(period: Period) -> Self {
        period.to_string()
    }
}

impl JsonSchema for Period {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Period".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "minLength": 2,
            "pattern": "^([0-9]{1,5}d)?([0-9]{1,5}h)?([0-9]{1,5}m)?([0-9]{1,5}s)?$",
        })
    }
}

/// Returns a duration that can be added to a date. Kubernetes accepts grace periods that no date could hold.
pub fn bounded(grace: SignedDuration) -> SignedDuration {
    grace.clamp(SignedDuration::ZERO, SignedDuration::from_hours(24 * 365))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_read_and_print_alike() {
        for (text, length) in [("0s", 0), ("10m", 600), ("1h30m", 5_400), ("14d", 1_209_600)] {
            assert_eq!(text.parse(), Ok(Period(seconds(length))));
            assert_eq!(Period(seconds(length)).to_string(), text);
        }
    }

    #[test]
    fn other_text_is_refused_with_an_example() {
        for text in ["", "10", "m", "-5m", "+5m", "5m1h", "1.5h", "999999d", "10 m"] {
            assert!(text.parse::<Period>().unwrap_err().contains("1h30m"), "{text}");
        }
    }
}

use jiff::{Timestamp, ToSpan, tz::TimeZone};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{CauseKind, Period};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// The days on which it opens. Empty: every day.
    #[serde(default)]
    pub days: Vec<Day>,
    /// The time of day at which it opens, such as `22:00`.
    #[schemars(with = "String", regex(pattern = "^([01][0-9]|2[0-3]):[0-5][0-9]$"))]
    pub start: jiff::civil::Time,
    /// An IANA name, such as `Europe/Berlin`. Unset: UTC.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "known_time_zone")]
    #[schemars(length(max = 64), regex(pattern = "^[A-Z][A-Za-z0-9_/+-]*$"))]
    pub time_zone: Option<String>,
    /// How long it stays open. Retirements that started inside it run to their end.
    pub duration: Period,
    /// The voluntary causes that wait for it.
    #[serde(default = "planned_causes")]
    pub causes: Vec<CauseKind>,
}

fn known_time_zone<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    match Option::<String>::deserialize(from)? {
        Some(name) if TimeZone::get(&name).is_err() => {
            Err(serde::de::Error::custom(format!("{name:?}: {}", Window::TIME_ZONE_IS_IANA)))
        }
        name => Ok(name),
    }
}

fn planned_causes() -> Vec<CauseKind> {
    vec![CauseKind::Health, CauseKind::Roll]
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Day {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

impl Window {
    pub const TIME_ZONE_IS_IANA: &str = "a time zone is an IANA name, such as Europe/Berlin";

    /// Returns `now` if the window is open, else its next opening. A start that daylight saving skips comes that much
    /// later, and one that it repeats counts the first time.
    pub fn next_open(&self, now: Timestamp) -> Option<Timestamp> {
        let zone = self.time_zone.as_deref().map_or(Ok(TimeZone::UTC), TimeZone::get).ok()?;
        let today = now.to_zoned(zone.clone()).date();
        let is_its_day = |date: &jiff::civil::Date| {
            let weekday = date.weekday().to_monday_zero_offset();
            self.days.is_empty() || self.days.iter().any(|day| *day as i8 == weekday)
        };
        (-7..=7)
            .filter_map(|days: i32| today.checked_add(days.days()).ok())
            .filter(is_its_day)
            .filter_map(|date| zone.to_timestamp(date.to_datetime(self.start)).ok())
            .find(|opening| now < *opening + self.duration.0)
            .map(|opening| opening.max(now))
    }

    /// Returns the earliest time at which a window that lists this cause is open. `None` if none lists it.
    pub fn next_for(windows: &[Self], cause: CauseKind, now: Timestamp) -> Option<Timestamp> {
        let listing = windows.iter().filter(|window| window.causes.contains(&cause));
        listing.filter_map(|window| window.next_open(now)).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_runs_past_midnight_and_reopens_next_week() {
        let window: Window =
            serde_json::from_str(r#"{"days": ["Mon"], "start": "22:00", "duration": "4h"}"#).unwrap();
        let at = |text: &str| text.parse::<Timestamp>().unwrap();
        assert_eq!(window.next_open(at("2026-03-03T01:59:00Z")), Some(at("2026-03-03T01:59:00Z")));
        assert_eq!(window.next_open(at("2026-03-03T02:00:00Z")), Some(at("2026-03-09T22:00:00Z")));
    }

    fn opening(days: &str, start: &str, zone: &str, now: &str) -> String {
        let window =
            format!(r#"{{"days": {days}, "start": "{start}", "duration": "2h", "timeZone": "{zone}"}}"#);
        serde_json::from_str::<Window>(&window).unwrap().next_open(now.parse().unwrap()).unwrap().to_string()
    }

    #[test]
    fn a_window_keeps_its_local_time_and_day_across_daylight_saving() {
        let berlin = |start, now| opening("[]", start, "Europe/Berlin", now);
        assert_eq!(berlin("22:00", "2026-03-28T12:00:00Z"), "2026-03-28T21:00:00Z");
        assert_eq!(berlin("22:00", "2026-03-29T12:00:00Z"), "2026-03-29T20:00:00Z");
        // 02:30 is skipped in March, and comes twice in October.
        assert_eq!(berlin("02:30", "2026-03-28T12:00:00Z"), "2026-03-29T01:30:00Z");
        assert_eq!(berlin("02:30", "2026-10-24T12:00:00Z"), "2026-10-25T00:30:00Z");
        assert_eq!(berlin("02:30", "2026-10-25T02:30:00Z"), "2026-10-26T01:30:00Z");
        // Monday there is still Sunday in UTC.
        assert_eq!(
            opening(r#"["Mon"]"#, "01:00", "Asia/Tokyo", "2026-03-01T00:00:00Z"),
            "2026-03-01T16:00:00Z"
        );
    }

    #[test]
    fn an_unknown_time_zone_is_refused() {
        let window = r#"{"start": "22:00", "duration": "2h", "timeZone": "Berlin"}"#;
        assert!(serde_json::from_str::<Window>(window).unwrap_err().to_string().contains("IANA name"));
    }
}

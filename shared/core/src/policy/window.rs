use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Period, minutes, record::CauseKind};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// The days on which it opens. Empty: every day.
    #[serde(default)]
    pub days: Vec<Day>,
    /// The time of day at which it opens, in UTC, such as `22:00`.
    #[schemars(with = "String", regex(pattern = "^([01][0-9]|2[0-3]):[0-5][0-9]$"))]
    pub start: jiff::civil::Time,
    /// How long it stays open. Retirements that started inside it run to their end.
    pub duration: Period,
    /// The voluntary causes that wait for it.
    #[serde(default = "planned_causes")]
    pub causes: Vec<CauseKind>,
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
    /// `now` if it is open, else its next opening.
    pub fn next_open(&self, now: Timestamp) -> Option<Timestamp> {
        const DAY: SignedDuration = minutes(24 * 60);
        let today =
            now.to_zoned(TimeZone::UTC).date().to_datetime(self.start).to_zoned(TimeZone::UTC).ok()?;
        let on_its_day = |opening: &Timestamp| {
            let weekday = opening.to_zoned(TimeZone::UTC).weekday().to_monday_zero_offset();
            self.days.is_empty() || self.days.iter().any(|day| *day as i8 == weekday)
        };
        (-7..=7)
            .map(|days| today.timestamp() + DAY * days)
            .filter(on_its_day)
            .find(|opening| now < *opening + self.duration.0)
            .map(|opening| opening.max(now))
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
}

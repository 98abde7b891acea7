//! Times and durations as people say them.

use jiff::{SignedDuration, Timestamp};

/// Formats a duration in its two largest units, without a sign: `45s`, `2m 5s`, `3h`, `2d 4h`.
pub fn duration(length: SignedDuration) -> String {
    let total = length.as_secs().unsigned_abs();
    let units = [(total / 86_400, 'd'), (total / 3600 % 24, 'h'), (total / 60 % 60, 'm'), (total % 60, 's')];
    let largest = units.iter().skip_while(|(amount, _)| *amount == 0).take(2);
    let parts: Vec<_> =
        largest.filter(|(amount, _)| *amount > 0).map(|(n, unit)| format!("{n}{unit}")).collect();
    if parts.is_empty() { "0s".to_owned() } else { parts.join(" ") }
}

/// Formats a time as `in 2m 5s`, `3h ago` or `now`.
pub fn relative(at: Timestamp, now: Timestamp) -> String {
    let ahead = at.duration_since(now);
    match ahead.as_secs() {
        0 => "now".to_owned(),
        1.. => format!("in {}", duration(ahead)),
        _ => format!("{} ago", duration(ahead)),
    }
}

/// Formats the time of day in UTC: `09:30:05`.
pub fn clock(at: Timestamp) -> String {
    at.strftime("%H:%M:%S").to_string()
}

#[cfg(test)]
mod tests {
    use offramp_core::seconds;

    use super::*;

    #[test]
    fn durations_keep_their_two_largest_units() {
        let words = [0, 45, 125, 3605, 3725, 187_200].map(|length| duration(seconds(length)));
        assert_eq!(words, ["0s", "45s", "2m 5s", "1h", "1h 2m", "2d 4h"]);
    }

    #[test]
    fn moments_are_told_from_now() {
        let now = Timestamp::UNIX_EPOCH;
        assert_eq!([90, 0, -5].map(|s| relative(now + seconds(s), now)), ["in 1m 30s", "now", "5s ago"]);
    }
}

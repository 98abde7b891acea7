//! Escapes untrusted text, and formats counts and times the same way everywhere.

use jiff::Timestamp;

/// Escapes every character that could move a cursor, start a new line or reorder what a reader sees.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// Escapes the characters that JSON allows but a terminal would act on. The JSON's value stays the same.
pub fn escape_controls(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    for c in json.chars() {
        if c < '\u{7f}' || printable(c.encode_utf8(&mut [0; 4])).starts_with(c) {
            out.push(c);
        } else {
            out.push_str(&format!("\\u{:04x}", u32::from(c)));
        }
    }
    out
}

/// Returns at most `limit` characters, ending in an ellipsis if the text was cut.
pub fn clip(text: &str, limit: usize) -> String {
    if text.chars().nth(limit).is_none() {
        return text.to_owned();
    }
    text.chars().take(limit.saturating_sub(1)).chain(['…']).collect()
}

/// Returns the user's name, or "an unknown user" if none was recorded.
pub fn user(name: Option<&str>) -> &str {
    name.unwrap_or("an unknown user")
}

/// Formats a count with its noun: `1 pod`, `2 pods`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Lists the first three items, then how many were left out.
pub fn some_of<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 3;
    let mut items = items.into_iter();
    let shown = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Formats a time to the second, in UTC.
pub fn moment(at: Timestamp) -> String {
    at.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_codes_and_line_breaks_are_spelled_out() {
        assert_eq!(printable("a\u{1b}[2J\n\"é\"\u{202e}"), "a\\u{1b}[2J\\n\"é\"\\u{202e}");
    }

    #[test]
    fn long_lists_and_texts_are_cut_with_a_sign() {
        assert_eq!(some_of(1..=5), "1, 2, 3 and 2 more");
        assert_eq!(clip("äöüß", 4), "äöüß");
        assert_eq!(clip("äöüßx", 4), "äöü…");
    }

    #[test]
    fn json_keeps_its_value_but_no_raw_control_character() {
        let text = "é\u{9b}2J\u{202e}\u{7f}";
        let json = escape_controls(&serde_json::to_string(text).unwrap());
        assert_eq!(json, r#""é\u009b2J\u202e\u007f""#);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}

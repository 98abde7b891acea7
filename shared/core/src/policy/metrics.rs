//! Finds the metrics that a PromQL query names. A misspelt one returns no series, as a healthy one does.

use std::collections::BTreeSet;

/// The words of PromQL and MetricsQL that are no metric, even with no parenthesis after them.
const KEYWORDS: &str = "and or unless atan2 bool offset inf nan group_left group_right default if ifnot limit \
                        keep_metric_names";
/// The words before a list of labels in parentheses.
const BEFORE_LABELS: [&str; 6] = ["by", "without", "on", "ignoring", "group_left", "group_right"];
/// The metrics that have no series while all is well.
const QUIET: [&str; 2] = ["ALERTS", "ALERTS_FOR_STATE"];

/// Returns the metrics that the server has to know. It only splits words, since servers differ in their grammar. A
/// name in braces, as in `{__name__="errors"}`, is left out.
pub fn named_in(query: &str) -> BTreeSet<&str> {
    let (mut names, mut rest) = (BTreeSet::new(), query);
    while let Some(first) = rest.chars().next() {
        let length =
            rest.find(|c: char| !c.is_ascii_alphanumeric() && !"_:.".contains(c)).unwrap_or(rest.len());
        let (word, after) = rest.split_at(length);
        let (next, lower) = (after.trim_start(), word.to_ascii_lowercase());
        rest = match first {
            '{' => past(rest, '}'),
            '[' => past(rest, ']'),
            '#' => rest.split_once('\n').unwrap_or_default().1,
            '"' | '\'' | '`' => past_string(rest, first),
            _ if word.is_empty() => &rest[first.len_utf8()..],
            _ if BEFORE_LABELS.contains(&lower.as_str()) && next.starts_with('(') => past(after, ')'),
            _ => {
                let is_call = next.starts_with('(') || starts_with_grouping(next);
                let is_number = first.is_ascii_digit() || first == '.';
                let is_keyword = KEYWORDS.split_whitespace().any(|it| it == lower);
                names.extend(
                    (!is_call && !is_number && !is_keyword && !QUIET.contains(&word)).then_some(word),
                );
                after
            }
        };
    }
    names
}

/// Whether `by` or `without` comes next, which makes the word before it an aggregation.
fn starts_with_grouping(text: &str) -> bool {
    let word = text.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
    word.eq_ignore_ascii_case("by") || word.eq_ignore_ascii_case("without")
}

/// Returns what follows the first `end` that is not in a string.
fn past(mut text: &str, end: char) -> &str {
    while let Some((at, found)) = text.char_indices().find(|(_, c)| *c == end || "\"'`".contains(*c)) {
        if found == end {
            return &text[at + 1..];
        }
        text = past_string(&text[at..], found);
    }
    ""
}

/// Returns what follows the string with which `text` begins.
fn past_string(text: &str, quote: char) -> &str {
    let mut rest = text[1..].chars();
    while let Some(next) = rest.next().filter(|next| *next != quote) {
        if next == '\\' && quote != '`' {
            rest.next();
        }
    }
    rest.as_str()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_metrics_are_found() {
        for (query, expected) in [
            (r#"ALERTS{alertstate="firing",severity=~"a|b}"}"#, ""),
            ("up == 0", "up"),
            (
                r#"sum by (job) (rate(errors_total{code=~"5..",x="\"}"}[5m:1m] offset 1h)) > 1e-3"#,
                "errors_total",
            ),
            ("SUM(a) WITHOUT(pod) / ON(job) GROUP_LEFT(team) job:b:rate5m > BOOL .5", "a job:b:rate5m"),
            ("a and on() group_left b unless c @ end() # or d\n or e < Inf", "a b c e"),
            (r#"label_replace({__name__="x"}, 'é', `\`, "src", "(.*)") or y"#, "y"),
            (r#"é cut{short="#, "cut"),
        ] {
            assert_eq!(Vec::from_iter(named_in(query)).join(" "), expected, "{query}");
        }
    }
}

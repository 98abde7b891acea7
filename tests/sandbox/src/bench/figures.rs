//! Printing measurements and holding them against targets.

use offramp_core::Timestamp;

pub const MIB: f64 = (1 << 20) as f64;

pub fn seconds_between(from: Timestamp, to: Timestamp) -> f64 {
    to.duration_since(from).as_secs_f64()
}

pub fn heading(text: &str) {
    println!("\n{text}");
}

/// Three significant digits, or all whole ones.
fn rounded(value: f64) -> String {
    let decimals = if value.fract() == 0.0 {
        0
    } else {
        [100.0, 10.0, 1.0].iter().filter(|step| value < **step).count()
    };
    format!("{value:.decimals$}")
}

/// Prints a measurement and returns its median.
pub fn show(what: &str, unit: &str, values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let (Some(lowest), Some(highest), count) = (values.first(), values.last(), values.len()) else {
        println!("  {what:48} not measured");
        return f64::NAN;
    };
    let median = f64::midpoint(values[(count - 1) / 2], values[count / 2]);
    let spread =
        (count > 1).then(|| format!("  ({} to {}, {count} runs)", rounded(*lowest), rounded(*highest)));
    println!("  {what:48} {:>7} {unit}{}", rounded(median), spread.unwrap_or_default());
    median
}

pub fn at_most(what: &str, value: f64, limit: f64) {
    verdict(what, value, "at most", limit, value <= limit);
}

pub fn at_least(what: &str, value: f64, limit: f64) {
    verdict(what, value, "at least", limit, value >= limit);
}

fn verdict(what: &str, value: f64, bound: &str, limit: f64, met: bool) {
    let word = if met { "met" } else { "MISSED" };
    println!("  {word:>6}: {what:40} {:>7}, target {bound} {limit}", rounded(value));
}

//! Resource quantities such as `500m`, `2Gi` and `1e3`.

use std::collections::BTreeMap;

use super::NumberOrText;
use crate::kubernetes::Resources;

pub(super) type Quantities = BTreeMap<String, NumberOrText>;

const KIBI: f64 = 1024.0;
const SUFFIXES: [(&str, f64, i32); 15] = [
    ("Ki", KIBI, 1),
    ("Mi", KIBI, 2),
    ("Gi", KIBI, 3),
    ("Ti", KIBI, 4),
    ("Pi", KIBI, 5),
    ("Ei", KIBI, 6),
    ("n", 1e3, -3),
    ("u", 1e3, -2),
    ("m", 1e3, -1),
    ("k", 1e3, 1),
    ("M", 1e3, 2),
    ("G", 1e3, 3),
    ("T", 1e3, 4),
    ("P", 1e3, 5),
    ("E", 1e3, 6),
];

/// Parses a quantity into thousandths of its unit. A value that is too large saturates.
pub(super) fn thousandths(text: &str) -> Option<i64> {
    let suffixed =
        |(suffix, base, power): &(&str, f64, i32)| Some((text.strip_suffix(suffix)?, base.powi(*power)));
    let (number, scale) = SUFFIXES.iter().find_map(suffixed).unwrap_or((text, 1.0));
    let number = number.parse::<f64>().ok().filter(|number| number.is_finite())?;
    Some((number * scale * 1e3).round() as i64)
}

/// Parses each quantity, using `unreadable` for an invalid one. Zeros are left out, since absent means the same.
pub(super) fn resources(quantities: Quantities, unreadable: i64) -> Resources {
    quantities
        .into_iter()
        .map(|(name, amount)| (name, thousandths(&amount.into_text()).unwrap_or(unreadable)))
        .filter(|(_, amount)| *amount > 0)
        .collect()
}

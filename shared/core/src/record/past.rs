//! The PastRetirement resource: a finished Retirement, moved to where no sweep has to list it.

use jiff::Timestamp;

use super::Retirement;

/// An archived Retirement. Its `spec` has the Retirement's name as `instance`, and its `status`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PastRetirement(pub Retirement);

impl PastRetirement {
    /// The label that says when it finished, in hours since 1970, which a label selector can compare.
    pub const HOUR_LABEL: &str = "offramp/finished-hour";

    pub fn hour_of(at: Timestamp) -> i64 {
        at.as_second().max(0) / 3_600
    }
}

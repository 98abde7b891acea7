//! Who has paused what, and until when.

use offramp_core::{
    Timestamp,
    policy::pause::{Pause, PauseSpec},
    text::moment,
};
use serde::Serialize;

use super::labels::toned_label;
use crate::terminal::{Page, Tone};

#[derive(Debug, PartialEq, Serialize)]
pub struct PauseView {
    pub name: String,
    #[serde(flatten)]
    pub spec: PauseSpec,
}

impl From<&Pause> for PauseView {
    fn from(pause: &Pause) -> Self {
        let reason = pause.unreadable.as_ref().map(|why| format!("it cannot be read: {why}"));
        Self {
            name: pause.name.clone(),
            spec: PauseSpec { reason: reason.or(pause.spec.reason.clone()), ..pause.spec.clone() },
        }
    }
}

impl PauseView {
    pub fn draw(&self, page: &mut Page, now: Timestamp) {
        let PauseSpec { reason, by, from, until, groups, causes } = &self.spec;
        let causes: Vec<_> = causes.iter().map(|cause| format!("{cause:?}")).collect();
        let parts = [
            Some(format!("{},", self.name)),
            by.as_ref().map(|by| format!("by {by},")),
            Some("holds back planned work".to_owned()),
            (!causes.is_empty()).then(|| format!("(only {})", causes.join(" and "))),
            (!groups.is_empty()).then(|| format!("in {}", groups.join(" and "))),
            from.filter(|from| now < *from).map(|from| format!("from {}", moment(from))),
            Some(until.map_or(format!("until `offramp resume {}`", self.name), |at| {
                format!("until {}", moment(at))
            })),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        let reason = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        page.hang(toned_label(Tone::Warning, "Pause"), parts.join(" ") + &reason);
    }
}

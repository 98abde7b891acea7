//! The headings and labels that the views share.

use offramp_core::InstanceId;

use crate::terminal::{Line, Tone};

/// Returns a heading: a node's name, then its instance and group.
pub fn title(name: &str, instance: Option<&InstanceId>, group: Option<&str>) -> Line {
    let asides = instance.map(InstanceId::as_str).filter(|id| *id != name).into_iter().chain(group);
    asides.fold(Line::toned(Tone::Strong, name), |line, aside| line.and(Tone::Faint, format!("  {aside}")))
}

pub fn label(text: &str) -> Line {
    toned_label(Tone::Faint, text)
}

pub fn toned_label(tone: Tone, text: &str) -> Line {
    Line::toned(tone, format!("  {text:<9}"))
}

//! How the drill marks what it makes, so that a later run can find it.

use offramp_core::kubernetes::Taint;

/// The key of its nodes' taint and label, its pods' label, and its group's tag. Offramp takes no node with a
/// taint under `offramp/` for a replacement.
pub const DRILL_KEY: &str = "offramp-drill";
/// The reason of the retirement that it asks for.
pub const REASON: &str = "offramp drill";

/// Returns the name of its Auto Scaling group and of its launch template.
pub fn copy_name(cluster: &str) -> String {
    format!("offramp-drill-{cluster}")
}

pub fn taint() -> Taint {
    Taint { key: DRILL_KEY.into(), value: Some("true".into()), effect: "NoSchedule".into(), time_added: None }
}

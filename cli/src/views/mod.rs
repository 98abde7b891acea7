//! How records, rolls and checks are shown, as text and as JSON.

mod harm;
pub mod labels;
pub mod pause;
pub mod record;
mod report;
pub mod roll;
pub mod unreadable;
pub mod workloads;

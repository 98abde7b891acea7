//! `offramp replay`.

pub mod events;
mod samples;

pub use events::Event;

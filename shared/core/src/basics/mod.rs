//! The basic types and helpers that all other layers use.

pub(crate) mod amount;
pub(crate) mod cause_kind;
pub mod error;
pub(crate) mod instance_id;
pub mod text;
pub(crate) mod time;

//! What Offramp reads from AWS, the notices that AWS sends, and which instances are ours.

mod account;
mod node_group;
pub mod notice;
pub mod ownership;

pub use account::*;
pub use node_group::*;

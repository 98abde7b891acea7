//! All that the engine needs from outside.
//!
//! Every implementation gives each call a time limit, follows every page, and returns `None` or an empty list
//! only when the API said so: unreadable is never absent.

mod cloud;
mod cluster;

pub use cloud::Cloud;
pub use cluster::{Change, Cluster, Feed, Listing};
use offramp_core::record::{Entry, Retirement};
pub use offramp_core::{
    aws::{HookCall, HookState, Members, Resize},
    error::{Api, ApiError, ApiErrorKind},
    kubernetes::Eviction,
};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// A receiver of each timeline entry once it is stored or, while records cannot be stored, once it is made.
pub trait Observer: Send + Sync {
    fn happened(&self, retirement: &Retirement, entry: &Entry);
}

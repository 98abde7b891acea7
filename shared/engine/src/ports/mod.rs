//! All that the engine needs from outside.
//!
//! Every implementation gives each call a time limit, follows every page, and returns `None` or an empty list
//! only when the API said so: unreadable is never absent.

mod cloud;
mod cluster;

pub use cloud::{Cloud, HookCall, HookState, Members, Resize};
pub use cluster::{Change, Cluster, Eviction, Feed, Listing};
use offramp_core::record::{Entry, Retirement};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// A call that failed. The message names the call and never holds a token.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub api: Api,
    pub kind: ApiErrorKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Cluster,
    Cloud,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ApiErrorKind {
    /// The object changed, appeared or went since it was read. Nothing was written.
    Conflict,
    /// Throttled, or told to come back later. Nothing was written.
    Busy,
    /// Not allowed, not valid, or the resource type is not installed. Nothing was written.
    Refused,
    /// A timeout, a broken connection or a server error. A write may have landed.
    Unknown,
}

impl ApiError {
    pub fn cluster(kind: ApiErrorKind, message: impl Into<String>) -> Self {
        Self { api: Api::Cluster, kind, message: message.into() }
    }

    pub fn cloud(kind: ApiErrorKind, message: impl Into<String>) -> Self {
        Self { api: Api::Cloud, kind, message: message.into() }
    }
}

/// Hears of each timeline entry once it is stored, or, while records cannot be stored, once it is made.
pub trait Observer: Send + Sync {
    fn happened(&self, retirement: &Retirement, entry: &Entry);
}

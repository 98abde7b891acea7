//! How a call to Kubernetes or AWS fails.

/// A call that failed. The message names the call and never holds a token.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub api: Api,
    pub kind: ApiErrorKind,
    /// The HTTP status, if the API server answered.
    pub status: Option<u16>,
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
    /// A timeout, a broken connection or a server error. A write may have been applied.
    Unknown,
}

pub type ApiResult<T> = Result<T, ApiError>;

impl ApiError {
    pub fn cluster(kind: ApiErrorKind, message: impl Into<String>) -> Self {
        Self { api: Api::Cluster, kind, status: None, message: message.into() }
    }

    pub fn cloud(kind: ApiErrorKind, message: impl Into<String>) -> Self {
        Self { api: Api::Cloud, kind, status: None, message: message.into() }
    }
}

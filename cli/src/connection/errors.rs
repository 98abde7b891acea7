//! What to do about an error of the API server.

use offramp_engine::{Api, ApiError, ApiErrorKind};

use crate::exit::Problem;

pub const BAD_REQUEST: Option<u16> = Some(400);
pub const FORBIDDEN: Option<u16> = Some(403);
const UNAUTHORIZED: Option<u16> = Some(401);

pub fn with_fix(error: anyhow::Error) -> anyhow::Error {
    let Some(cause) = error.downcast_ref::<ApiError>().filter(|cause| cause.api == Api::Cluster) else {
        return error;
    };
    let fix = match (cause.kind, cause.status) {
        (ApiErrorKind::Refused, UNAUTHORIZED) => "renew your credentials, for example with `aws sso login`",
        (ApiErrorKind::Refused, FORBIDDEN) => {
            "ask for the ClusterRole offramp-viewer, or offramp-requester to retire and roll"
        }
        (ApiErrorKind::Refused, _) => return error,
        (ApiErrorKind::Unknown, _) => "check that `kubectl get nodes` works, or choose another --context",
        (ApiErrorKind::Busy | ApiErrorKind::Conflict, _) => "try again",
    };
    Problem::failure(format!("{error:#}"), fix).into()
}

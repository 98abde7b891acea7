//! What to do about an error of the API server.

use offramp_engine::{Api, ApiError, ApiErrorKind};

use crate::exit::Problem;

pub fn with_fix(error: anyhow::Error) -> anyhow::Error {
    let Some(fault) = error.downcast_ref::<ApiError>().filter(|fault| fault.api == Api::Cluster) else {
        return error;
    };
    let says = |text| fault.message.contains(text);
    let fix = match fault.kind {
        ApiErrorKind::Refused if says("(401)") => "renew your credentials, for example with `aws sso login`",
        ApiErrorKind::Refused if says("(403)") && says("retirementpolicies") && !says("GET ") => {
            "ask for a role that may create and patch retirementpolicies"
        }
        ApiErrorKind::Refused if says("(403)") => {
            "ask for the ClusterRole offramp-viewer, or offramp-requester to retire and roll"
        }
        ApiErrorKind::Refused => return error,
        ApiErrorKind::Unknown => "check that `kubectl get nodes` works, or choose another --context",
        ApiErrorKind::Busy | ApiErrorKind::Conflict => "try again",
    };
    Problem::failure(format!("{error:#}"), fix).into()
}

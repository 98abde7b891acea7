//! What the parts of `doctor` share.

use offramp_aws::preflight::{Check, CheckStatus};
use offramp_engine::ApiError;

pub const REDEPLOY: &str = "deploy the stack again; if that changes nothing, look for drift in CloudFormation or with `terraform plan`";

/// Returns a failed check for something that could not be read.
pub fn unread(name: &str, error: &ApiError) -> Check {
    let fix = "run it again, as an identity that may make this call; docs/reference/doctor.md lists them all";
    Check::failed(name, format!("not checked: {error}"), fix)
}

/// Returns a warning for something that could not be read in the cluster, to which `doctor` needs no access.
pub fn unread_in_cluster(name: &str, error: &ApiError) -> Check {
    Check { status: CheckStatus::Warning, ..unread(name, error) }
}

/// Returns the findings, or one passed check if there are none.
pub fn or_passed(findings: Vec<Check>, name: &str, detail: impl Into<String>) -> Vec<Check> {
    if findings.is_empty() { vec![Check::passed(name, detail)] } else { findings }
}

/// Asserts that the checks which did not pass have these statuses and mention these words.
#[cfg(test)]
#[track_caller]
pub fn assert_findings(checks: &[Check], wanted: &[(CheckStatus, &str)]) {
    let findings: Vec<_> = checks.iter().filter(|check| check.status != CheckStatus::Passed).collect();
    let fits = |(check, (status, words)): (&&Check, &(CheckStatus, &str))| {
        check.status == *status && format!("{} {}", check.detail, check.fix.as_ref().unwrap()).contains(words)
    };
    assert!(findings.len() == wanted.len() && findings.iter().zip(wanted).all(fits), "{findings:#?}");
}

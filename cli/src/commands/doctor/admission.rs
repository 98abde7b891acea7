//! Whether the cluster keeps a requester from having a record deleted, or asking in another's name.

use offramp_aws::preflight::Check;
use offramp_engine::Result;
use serde_json::Value;

use crate::{
    connection::Site,
    manifest::admission::{API, NAME as POLICY},
};

const NAME: &str = "admission";

pub async fn check(site: &Site) -> Check {
    let cluster = site.cluster();
    let [policy, binding] = ["validatingadmissionpolicies", "validatingadmissionpolicybindings"]
        .map(|resource| cluster.object_at(format!("/apis/{API}/{resource}/{POLICY}")));
    judge(futures::try_join!(policy, binding))
}

/// Checks that the admission policy is in force. It only warns, as drains do not need it and Kubernetes 1.29 lacks it.
fn judge(found: Result<(Option<Value>, Option<Value>)>) -> Check {
    let denies = |binding: &Value| {
        binding["spec"]["validationActions"]
            .as_array()
            .is_some_and(|actions| actions.contains(&"Deny".into()))
    };
    match found {
        Ok((Some(_), Some(binding))) if denies(&binding) => Check::passed(
            NAME,
            "the role offramp-requester cannot get a Retirement deleted, or make a request in another user's name",
        ),
        Ok(_) => Check::warning(
            NAME,
            format!(
                "the ValidatingAdmissionPolicy {POLICY} is not in force, so the role offramp-requester can get Retirements deleted and make requests in any user's name"
            ),
            "run `offramp manifest | kubectl apply -f -`, which needs Kubernetes 1.30 for this",
        ),
        Err(error) => Check::warning(
            NAME,
            format!("not checked: {error}"),
            "run this as an identity that may get validatingadmissionpolicies and their bindings",
        ),
    }
}

#[cfg(test)]
mod tests {
    use offramp_aws::preflight::CheckStatus::Warning;
    use serde_json::json;

    use super::*;
    use crate::{commands::doctor::checks::assert_findings, manifest::admission::objects};

    #[test]
    fn the_policy_counts_only_with_a_binding_that_denies() {
        let [policy, binding] = objects().map(Some);
        assert_findings(&[judge(Ok((policy.clone(), binding.clone())))], &[]);
        let audits = Some(json!({"spec": {"validationActions": ["Audit"]}}));
        for found in [(None, binding), (policy.clone(), None), (policy, audits)] {
            assert_findings(&[judge(Ok(found))], &[(Warning, "offramp manifest")]);
        }
    }
}

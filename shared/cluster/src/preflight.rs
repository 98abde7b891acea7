//! Finds what would stop the functions from working in this cluster, before a drain does.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use http::{Method, StatusCode};
use offramp_core::{
    NAMESPACE, SCHEMA_CATEGORY, SCHEMA_REVISION,
    kubernetes::rbac::{self, Grant},
    policy::{PodAction, Policy, Rules},
    text::some_of,
};
use offramp_engine::{Cluster, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::answer::{INSTALL, OUTDATED};
use crate::{
    KubeCluster,
    paths::{self, PAST_RETIREMENTS, POLICIES, RETIREMENTS, ROLLS},
    transport::ApiCall,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PreflightFinding {
    pub problem: String,
    pub fix: String,
    /// Whether drains work despite the finding, which may be deliberate.
    pub is_optional: bool,
}

const REACH: &str = "let the functions reach the cluster's endpoint: for a private one, put them in the cluster's \
                     VPC and allow port 443 from their security group";

fn finding(problem: impl ToString, fix: impl Into<String>) -> PreflightFinding {
    PreflightFinding { problem: problem.to_string(), fix: fix.into(), is_optional: false }
}

/// Returns each verb of the grants that the functions use. In shadow mode they only read.
fn needed(grants: &[Grant], shadow: bool) -> impl Iterator<Item = (&Grant, &'static str)> {
    let all = grants.iter().flat_map(|grant| grant.verbs.iter().map(move |verb| (grant, *verb)));
    all.filter(move |(_, verb)| !shadow || rbac::READ.contains(verb))
}

/// Returns the schema revision of the oldest definition. One that names none counts as 1.
fn schema_revision(discovery: &Value) -> u32 {
    let revision = |resource: &Value| {
        let categories = resource["categories"].as_array()?;
        categories.iter().find_map(|it| it.as_str()?.strip_prefix(SCHEMA_CATEGORY)?.parse().ok())
    };
    let resources = discovery["resources"].as_array().into_iter().flatten();
    let whole = resources.filter(|it| {
        it["name"].as_str().is_some_and(|name| !name.contains('/') && name != PAST_RETIREMENTS.plural)
    });
    whole.map(|it| revision(it).unwrap_or(1)).min().unwrap_or(1)
}

impl KubeCluster {
    /// Checks the connection, the resources, the policy and each permission. Empty if all is well.
    pub async fn preflight(&self, shadow: bool) -> Vec<PreflightFinding> {
        self.inspect(shadow).await.unwrap_or_else(|error| vec![finding(error, REACH)])
    }

    async fn inspect(&self, shadow: bool) -> Result<Vec<PreflightFinding>> {
        let group = rbac::GROUP;
        let discovery = self.api.send(&ApiCall::get(paths::our_api())).await?;
        let served = match discovery.code {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                let fix = format!(
                    "give the functions' role an EKS access entry with the Kubernetes group `{group}`"
                );
                return Ok(vec![finding("the cluster does not accept the functions' role", fix)]);
            }
            StatusCode::NOT_FOUND => Value::Null,
            _ => discovery.parse()?,
        };
        let is_served = |plural| {
            served["resources"].as_array().is_some_and(|all| all.iter().any(|r| r["name"] == plural))
        };
        let missing: Vec<_> =
            [RETIREMENTS, ROLLS, POLICIES].iter().filter(|r| !is_served(r.plural)).map(|r| r.kind).collect();
        let mut findings = Vec::new();
        if !missing.is_empty() {
            findings
                .push(finding(format!("these resources are not installed: {}", missing.join(", ")), INSTALL));
        } else if schema_revision(&served) < SCHEMA_REVISION {
            findings.push(finding(OUTDATED, format!("{INSTALL}, or upgrade the chart")));
        }

        let mut denied = self.denied(rbac::CLUSTER_WIDE, None, shadow).await?;
        denied.extend(self.denied(rbac::IN_NAMESPACE, Some(NAMESPACE), shadow).await?);
        let verbs = needed(rbac::CLUSTER_WIDE, shadow).chain(needed(rbac::IN_NAMESPACE, shadow)).count();
        if denied.len() == verbs {
            let fix = format!("{INSTALL}, and give their access entry the Kubernetes group `{group}`");
            findings.push(finding("the functions have none of the permissions that they need", fix));
        } else {
            findings.extend(
                denied.iter().map(|action| finding(format!("the functions may not {action}"), INSTALL)),
            );
            findings.extend(self.lacking_owners().await?);
        }

        match self.policy().await {
            Ok(policy) if denied.len() < verbs => {
                findings.extend(self.lacking_options(&policy, shadow).await?)
            }
            Err(error) if denied.is_empty() => {
                findings.push(finding(error, "see `kubectl edit retirementpolicy default`"))
            }
            _ => {}
        }
        Ok(findings)
    }

    async fn lacking_owners(&self) -> Result<Option<PreflightFinding>> {
        let denied = self.denied(rbac::OWNERS, None, false).await?;
        let problem = format!(
            "the functions may not {}, so drains do not follow such an owner's update strategy or retries",
            some_of(BTreeSet::from_iter(&denied))
        );
        Ok((!denied.is_empty()).then(|| finding(problem, INSTALL)))
    }

    /// Returns a finding for each missing permission that an installation may leave out.
    async fn lacking_options(&self, policy: &Policy, shadow: bool) -> Result<Vec<PreflightFinding>> {
        let mut findings = Vec::new();
        if policy.all_rules().any(|rules| rules.remedies.extra_replica) {
            for action in self.denied(rbac::EXTRA_REPLICA, None, shadow).await? {
                let fix = "run `offramp manifest --extra-replica | kubectl apply -f -`";
                findings.push(finding(
                    format!("remedies.extraReplica is on, but the functions may not {action}"),
                    fix,
                ));
            }
        }
        let asks = |rules: Rules| rules.workloads.iter().any(|rule| rule.action == PodAction::StartNewFirst);
        let is_optional = !policy.all_rules().any(asks);
        for action in self.denied(rbac::START_NEW_FIRST, None, shadow).await? {
            let problem = match is_optional {
                true => format!(
                    "the functions may not {action}, so a single replica stops before its successor starts, and one that its PDB pins holds a drain"
                ),
                false => format!("a rule has the action StartNewFirst, but the functions may not {action}"),
            };
            let fix = format!("{INSTALL} without --no-start-new-first. The role needs Kubernetes 1.30");
            findings.push(PreflightFinding { problem, fix, is_optional });
        }
        findings.extend(self.lacking_node_claims(shadow).await?);
        Ok(findings)
    }

    /// A NodePool whose drift is held waits for someone else to replace its outdated nodes.
    async fn lacking_node_claims(&self, shadow: bool) -> Result<Option<PreflightFinding>> {
        // A denied list is a finding of its own.
        let pools = self.node_pools().await.unwrap_or_default();
        let Some(pool) = pools.iter().find(|pool| pool.holds_drift()) else { return Ok(None) };
        let denied = self.denied(rbac::NODE_POOLS, None, shadow).await?;
        let problem = format!(
            "Karpenter replaces no drifted node of NodePool {}, and nor can Offramp: the functions may not {}",
            pool.name,
            some_of(BTreeSet::from_iter(&denied))
        );
        let fix = "run `offramp manifest --node-pools | kubectl apply -f -`, with your other flags".into();
        Ok((!denied.is_empty()).then_some(PreflightFinding { problem, fix, is_optional: true }))
    }

    /// Returns each action that is not allowed, such as `create pods/eviction`.
    async fn denied(&self, grants: &[Grant], namespace: Option<&str>, shadow: bool) -> Result<Vec<String>> {
        let mut reviews = Vec::new();
        for (grant, verb) in needed(grants, shadow) {
            reviews.push(self.review(grant, verb, namespace));
        }
        Ok(try_join_all(reviews).await?.into_iter().flatten().collect())
    }

    async fn review(&self, grant: &Grant, verb: &str, namespace: Option<&str>) -> Result<Option<String>> {
        let (resource, subresource) = grant.resource.split_once('/').unwrap_or((grant.resource, ""));
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": {
                "group": grant.api_group, "resource": resource, "subresource": subresource,
                "verb": verb, "namespace": namespace,
            }},
        });
        let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews".to_owned();
        let answer: Value = self.write(Method::POST, path, review).await?.parse()?;
        Ok((answer["status"]["allowed"] != true).then(|| format!("{verb} {}", grant.resource)))
    }
}

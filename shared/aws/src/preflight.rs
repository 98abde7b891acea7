//! What a function finds when it tries its own permissions and routes, as `offramp doctor` reads it.

use std::collections::BTreeMap;

use futures::future::{BoxFuture, FutureExt, TryFutureExt, join_all};
use offramp_cluster::KubeCluster;
use offramp_core::{InstanceId, SignedDuration, aws::ownership::Scope, policy::signal::GateState};
use offramp_engine::{ApiErrorKind, Cloud, Cluster, Engine, Members, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{AwsCloud, call::AwsCall};

/// The payload that asks a function for its [`PreflightReport`].
pub const REQUEST: &str = r#"{"offramp":"preflight"}"#;
/// The version of the [`PreflightReport`] format.
pub const VERSION: u32 = 1;

pub fn is_request(payload: &Value) -> bool {
    payload["offramp"] == "preflight"
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    Intake,
    Worker,
    Sweeper,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Intake, Self::Worker, Self::Sweeper];

    pub fn name(self) -> &'static str {
        match self {
            Self::Intake => "intake",
            Self::Worker => "worker",
            Self::Sweeper => "sweeper",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PreflightReport {
    pub version: u32,
    pub function: Role,
    /// Offramp's own version.
    pub release: String,
    pub checks: Vec<Check>,
}

impl PreflightReport {
    pub fn new(function: Role, checks: Vec<Check>) -> Self {
        Self { version: VERSION, function, release: env!("CARGO_PKG_VERSION").to_owned(), checks }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    /// The check's name, which stays the same from release to release. Several checks may share one.
    pub name: String,
    pub status: CheckStatus,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CheckStatus {
    Passed,
    Warning,
    Failed,
}

impl Check {
    pub fn passed(name: &str, detail: impl Into<String>) -> Self {
        Self { name: name.to_owned(), status: CheckStatus::Passed, detail: detail.into(), fix: None }
    }

    pub fn warning(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: CheckStatus::Warning, fix: Some(fix.into()), ..Self::passed(name, detail) }
    }

    pub fn failed(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: CheckStatus::Failed, ..Self::warning(name, detail, fix) }
    }
}

/// Makes one harmless call to each service that this function uses.
pub async fn aws_checks(cloud: &AwsCloud, role: Role, shadow: bool) -> Vec<Check> {
    let (nobody, no_group) = ([InstanceId::numbered(0)], ["offramp-preflight".to_owned()]);
    let mut probes: Vec<(&str, BoxFuture<'_, Result<()>>)> = vec![
        ("eks", cloud.cluster_state().map_ok(drop).boxed()),
        ("ec2", cloud.instances(&nobody).map_ok(drop).boxed()),
        ("autoscaling", cloud.groups(&no_group, Members::Without).map_ok(drop).boxed()),
    ];
    if role != Role::Sweeper {
        probes.push(("elasticloadbalancing", one_target_group(cloud).boxed()));
    }
    if !shadow {
        probes.push(("sqs", cloud.enqueue(REQUEST, SignedDuration::ZERO).boxed()));
    }
    let region = cloud.account.region();
    join_all(probes.into_iter().map(|(service, probe)| probe.map(move |end| judge(service, region, end))))
        .await
}

/// Reads zonal shifts and each gate as a sweep does. Voluntary work waits for any that cannot be read.
pub async fn switch_checks(
    cloud: &AwsCloud,
    cluster: &KubeCluster,
    engine: &Engine,
    scope: &Scope,
) -> Vec<Check> {
    let (shifts, gates) = futures::join!(zonal_shift_check(cloud, scope), gate_checks(cluster, engine));
    shifts.into_iter().chain(gates).collect()
}

/// Returns a check if zonal shifts cannot be read. A failure of EKS or Auto Scaling is left to [`aws_checks`].
async fn zonal_shift_check(cloud: &AwsCloud, scope: &Scope) -> Option<Check> {
    cloud.cluster_state().await.ok()?;
    let mut names = Vec::new();
    for tag in scope.search_tags() {
        let groups = cloud.groups_tagged(&tag).await.ok()?.into_iter();
        names.extend(groups.filter(|group| group.zonal_shift_enabled).map(|group| group.name));
    }
    let error = cloud.zonal_shifts(&names).await.err()?;
    Some(judge("arc-zonal-shift", cloud.account.region(), Err(error)))
}

/// Checks that each gate can be read. Returns nothing if the policy is unreadable, which [`cluster_checks`] reports.
async fn gate_checks(cluster: &KubeCluster, engine: &Engine) -> Vec<Check> {
    const NAME: &str = "gates";
    const FIX: &str = "correct the gate in the policy, give the functions a route to its source, or wait for that to warm up; \
                       until then it stays closed";
    let Ok(policy) = cluster.policy().await else { return Vec::new() };
    let gates = policy.all_rules().flat_map(|rules| rules.gates);
    let gates: BTreeMap<_, _> = gates.filter_map(|gate| Some((gate.signal()?, gate.name))).collect();
    let states = engine.read_gates(gates.keys().cloned().collect(), SignedDuration::MAX).await;
    let check = |(signal, name)| match states.get(&signal) {
        Some(GateState::Unreadable(why)) => {
            Check::failed(NAME, format!("the gate {name} cannot be read: {why}"), FIX)
        }
        _ => Check::passed(NAME, format!("the gate {name} can be read")),
    };
    gates.into_iter().map(check).collect()
}

async fn one_target_group(cloud: &AwsCloud) -> Result<()> {
    let request = cloud.account.balancing().describe_target_groups().page_size(1);
    AwsCall::repeatable("elasticloadbalancing:DescribeTargetGroups").send(|| request.clone().send()).await?;
    Ok(())
}

fn judge(service: &str, region: &str, answer: Result<()>) -> Check {
    const NAME: &str = "aws";
    let Err(error) = answer else { return Check::passed(NAME, format!("{service} answers")) };
    match error.kind {
        ApiErrorKind::Busy => {
            Check::warning(NAME, error.message, "find what else in the account calls it so often")
        }
        ApiErrorKind::Unknown => Check::failed(
            NAME,
            error.message,
            format!(
                "give the functions' subnets a NAT gateway, or the VPC endpoint com.amazonaws.{region}.{service} \
                 with port 443 open to them"
            ),
        ),
        ApiErrorKind::Refused | ApiErrorKind::Conflict => Check::failed(
            NAME,
            error.message,
            "deploy the stack again to restore the function's role and settings, and look for a permissions \
             boundary, SCP or endpoint policy that denies the call",
        ),
    }
}

/// Checks the connection, the access entry, the resources, the policy and each RBAC verb.
pub async fn cluster_checks(cluster: &KubeCluster, shadow: bool) -> Vec<Check> {
    const NAME: &str = "kubernetes";
    let findings = cluster.preflight(shadow).await;
    if findings.is_empty() {
        return vec![Check::passed(
            NAME,
            "the cluster can be reached, and the access entry, CRDs, RetirementPolicy and RBAC are correct",
        )];
    }
    let check = |finding: offramp_cluster::PreflightFinding| match finding.is_optional {
        true => Check::warning(NAME, finding.problem, finding.fix),
        false => Check::failed(NAME, finding.problem, finding.fix),
    };
    findings.into_iter().map(check).collect()
}

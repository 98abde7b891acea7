//! The three functions, and what each finds from the inside.

use std::time::Duration;

use aws_sdk_lambda::{Client, primitives::Blob, types::RecursiveLoop};
use futures::future::join_all;
use offramp_aws::{
    call::AwsCall,
    preflight::{self, Check, CheckStatus, PreflightReport, Role},
};
use offramp_core::text;
use serde_json::Value;

use super::checks::{REDEPLOY, or_passed, unread};
use crate::connection::{
    Site,
    installation::{Installation, InstalledFunction},
};

const NAME: &str = "functions";
const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// The call that invokes a function. Its time limit is longer than any function may run.
const INVOKE: AwsCall = AwsCall::once("lambda:InvokeFunction").each_try_within(Duration::from_secs(70));
const SHARED_SETTINGS: [&str; 4] =
    ["OFFRAMP_WAKE_QUEUE_URL", "OFFRAMP_EXTRA_TAGS", "OFFRAMP_HOOKS", "OFFRAMP_SHADOW"];

pub async fn check(site: &Site, found: &Installation) -> Vec<Check> {
    let client = Client::new(site.account.config());
    let reports = join_all(found.functions.iter().map(async |function| {
        let request = client.invoke().function_name(&function.name).payload(Blob::new(preflight::REQUEST));
        let checks = match INVOKE.send(|| request.clone().send()).await {
            Ok(answer) => read_report(found, answer.payload().map(Blob::as_ref).unwrap_or_default()),
            Err(failure) => vec![unread("preflight", &failure.error)],
        };
        (function.role, checks)
    }));
    // Lambda detects loops only in the partition `aws`, and has no such setting elsewhere.
    let worker = found.function(Role::Worker).filter(|worker| worker.arn.starts_with("arn:aws:"));
    let recursion = join_all(worker.map(|worker| recursion(&client, worker)));
    let (reports, recursion, concurrency) = futures::join!(reports, recursion, concurrency(&client));
    [judge(found), recursion, vec![concurrency], merge(reports)].concat()
}

fn judge(found: &Installation) -> Vec<Check> {
    let mut findings = Vec::new();
    for role in Role::ALL {
        let names: Vec<_> = found.functions.iter().filter(|f| f.role == role).map(|f| &f.name).collect();
        match names.len() {
            0 => {
                findings.push(Check::failed(NAME, format!("there is no {} function", role.name()), REDEPLOY))
            }
            1 => {}
            _ => findings.push(Check::failed(
                NAME,
                format!(
                    "more than one {} function serves this cluster: {}",
                    role.name(),
                    text::some_of(names)
                ),
                "delete all stacks but one",
            )),
        }
    }
    for name in SHARED_SETTINGS {
        if found.functions.windows(2).any(|pair| pair[0].setting(name) != pair[1].setting(name)) {
            findings.push(Check::failed(NAME, format!("the Lambda functions disagree on {name}"), REDEPLOY));
        }
    }
    if found.shadow {
        let detail = "Offramp is in shadow mode: it logs what it would do, and drains nothing";
        findings.push(Check::warning(NAME, detail, "deploy with Shadow=false when you are ready"));
    }
    or_passed(findings, NAME, "intake, worker and sweeper are deployed on Lambda")
}

async fn recursion(client: &Client, worker: &InstalledFunction) -> Check {
    const NAME: &str = "recursion";
    let request = client.get_function_recursion_config().function_name(&worker.name);
    match AwsCall::repeatable("lambda:GetFunctionRecursionConfig").send(|| request.clone().send()).await {
        Ok(answer) if answer.recursive_loop == Some(RecursiveLoop::Allow) => {
            Check::passed(NAME, "Lambda's loop detection is off for the worker, as long drains need")
        }
        Ok(_) => Check::failed(
            NAME,
            "Lambda's loop detection is on for the worker, and will stop a long drain after about 16 invocations",
            format!(
                "run `aws lambda put-function-recursion-config --function-name {} --recursive-loop Allow`",
                worker.name
            ),
        ),
        Err(failure) => unread(NAME, &failure.error),
    }
}

async fn concurrency(client: &Client) -> Check {
    const NAME: &str = "concurrency";
    /// About how many invocations a burst of spot notices runs at once. A new account may be limited to 10.
    const ENOUGH: i32 = 50;
    let request = client.get_account_settings();
    let answer = AwsCall::repeatable("lambda:GetAccountSettings").send(|| request.clone().send()).await;
    match answer.map(|answer| answer.account_limit.and_then(|limit| limit.unreserved_concurrent_executions)) {
        Ok(Some(limit)) if limit < ENOUGH => Check::warning(
            NAME,
            format!(
                "the account runs only {limit} functions at once, so a spot notice may have to wait for other drains"
            ),
            "raise Lambda's quota \"Concurrent executions\" in Service Quotas",
        ),
        Ok(_) => Check::passed(NAME, "the account's Lambda concurrency leaves room for many drains at once"),
        Err(failure) => Check { status: CheckStatus::Warning, ..unread(NAME, &failure.error) },
    }
}

fn read_report(found: &Installation, payload: &[u8]) -> Vec<Check> {
    const NAME: &str = "preflight";
    const ALIGN: &str = "use the same release of the command and of the stack";
    let answer: Value = serde_json::from_slice(payload).unwrap_or_default();
    if let Some(message) = answer["errorMessage"].as_str() {
        let fix =
            format!("run `aws logs tail /offramp/{}`: a bad setting is named there", found.scope.cluster);
        return vec![Check::failed(
            NAME,
            format!("the function did not start: {}", text::clip(message, 300)),
            fix,
        )];
    }
    let report = serde_json::from_value::<PreflightReport>(answer).ok();
    let Some(PreflightReport { release, mut checks, .. }) =
        report.filter(|report| report.version == preflight::VERSION)
    else {
        return vec![Check::failed(NAME, "this command cannot read the function's answer", ALIGN)];
    };
    if release != RELEASE {
        checks.push(Check::warning(
            NAME,
            format!("the function is release {release}, and this command is {RELEASE}"),
            ALIGN,
        ));
    }
    checks
}

/// Merges equal checks into one that names their functions. The AWS services that answer share one line.
fn merge(reports: Vec<(Role, Vec<Check>)>) -> Vec<Check> {
    let mut merged: Vec<(Check, Vec<&str>)> = Vec::new();
    for (role, checks) in reports {
        let aws_is_fine =
            checks.iter().all(|check| check.name != "aws" || check.status == CheckStatus::Passed);
        for check in checks {
            let check = match check.status {
                CheckStatus::Passed if check.name == "aws" && !aws_is_fine => continue,
                CheckStatus::Passed if check.name == "aws" => {
                    Check::passed("aws", "every AWS service that Offramp needs answers")
                }
                _ => check,
            };
            match merged.iter_mut().find(|(known, _)| *known == check) {
                Some((_, roles)) if roles.contains(&role.name()) => {}
                Some((_, roles)) => roles.push(role.name()),
                None => merged.push((check, vec![role.name()])),
            }
        }
    }
    merged.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    let named = |(check, roles): (Check, Vec<&str>)| Check {
        detail: format!("{} ({})", check.detail, roles.join(", ")),
        ..check
    };
    merged.into_iter().map(named).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{commands::doctor::checks::assert_findings, connection::installation::tests::installation};

    #[test]
    fn missing_doubled_and_disagreeing_functions_are_named() {
        let mut found = installation(&[("OFFRAMP_SHADOW", "true")]);
        assert_findings(&judge(&found), &[(CheckStatus::Warning, "shadow mode")]);
        found.functions[2].role = Role::Worker;
        found.functions[2].variables.clear();
        let wanted = ["more than one worker", "no sweeper", "disagree on OFFRAMP_SHADOW"]
            .map(|words| (CheckStatus::Failed, words));
        assert_findings(&judge(&found)[..3], &wanted);
    }

    #[test]
    fn an_answer_that_is_no_report_is_a_fault() {
        let read = |answer: Value| read_report(&installation(&[]), answer.to_string().as_bytes());
        assert_findings(
            &read(json!({"errorMessage": "exit status 1"})),
            &[(CheckStatus::Failed, "/offramp/demo")],
        );
        assert_findings(&read(Value::Null), &[(CheckStatus::Failed, "same release")]);
        let report = PreflightReport::new(Role::Worker, Vec::new());
        assert_findings(
            &read(json!(PreflightReport { version: 2, ..report.clone() })),
            &[(CheckStatus::Failed, "same release")],
        );
        assert_findings(
            &read(json!(PreflightReport { release: "0.0.1".into(), ..report })),
            &[(CheckStatus::Warning, "0.0.1")],
        );
    }

    #[test]
    fn a_fault_is_said_once_with_the_functions_that_saw_it() {
        let (fine, denied) =
            (Check::passed("aws", "ec2 answers"), Check::failed("aws", "denied", "allow it"));
        let merged = merge(vec![
            (Role::Intake, vec![fine.clone(), denied.clone()]),
            (Role::Worker, vec![denied]),
            (Role::Sweeper, vec![fine, Check::passed("aws", "eks answers")]),
        ]);
        let details: Vec<_> = merged.iter().map(|check| &check.detail).collect();
        assert_eq!(
            details,
            ["denied (intake, worker)", "every AWS service that Offramp needs answers (sweeper)"]
        );
    }
}

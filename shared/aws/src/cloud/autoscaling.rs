use std::time::Duration;

use aws_sdk_autoscaling::types::{self, InstanceRefreshStatus, RetryStrategy, ScalingActivityStatusCode};
use offramp_core::{
    InstanceId,
    aws::{
        Activity, HookResult, Instance, Launch, LifecycleHook, Member, Transition, ownership::LAUNCH_HOOK,
    },
    seconds,
};
use offramp_engine::{ApiError, ApiErrorKind, HookCall, HookState, Members, Resize, Result};

use super::{
    ec2,
    group::{launch_source, lifecycle},
    in_batches, non_empty,
    oddities::{self, timestamp},
};
use crate::{
    Account,
    call::{AwsCall, CallFailure},
};

const IDS_IN_A_CALL: usize = 50;
const TOKEN_LENGTH: usize = 36;
/// Auto Scaling's one code for anything that is missing or wrong.
const INVALID: &str = "ValidationError";

pub async fn members(account: &Account, ids: &[InstanceId]) -> Result<Vec<Member>> {
    let call = AwsCall::repeatable("autoscaling:DescribeAutoScalingInstances");
    in_batches(ids, IDS_IN_A_CALL, |ids| async move {
        let asked_for = ids.len();
        let request = account.autoscaling().describe_auto_scaling_instances().set_instance_ids(Some(ids));
        let found = call.pages(
            |token| request.clone().set_next_token(token).send(),
            |page| (page.auto_scaling_instances.unwrap_or_default(), page.next_token),
        );
        let found = found.await?.into_iter().map(|found| member(call, found)).collect();
        let mut members = oddities::identified(call, found, asked_for)?;
        for member in members.iter_mut().filter(|member| member.group.is_empty()) {
            oddities::report(call, member.id.as_str(), "group name");
            let instance = ec2::instances(account, std::slice::from_ref(&member.id)).await?.pop();
            let tagged = instance.as_ref().and_then(Instance::group);
            member.group = tagged.ok_or_else(|| call.lacks("group name"))?.to_owned();
        }
        Ok(members)
    })
    .await
}

fn member(call: AwsCall, found: types::AutoScalingInstanceDetails) -> Option<Member> {
    let id = oddities::instance_id(call, found.instance_id.as_deref())?;
    Some(Member {
        lifecycle: lifecycle(call, &id, found.lifecycle_state),
        id,
        group: found.auto_scaling_group_name.unwrap_or_default(),
        protected_from_scale_in: found.protected_from_scale_in.unwrap_or(false),
        instance_type: found.instance_type.unwrap_or_default(),
        zone: found.availability_zone.unwrap_or_default(),
        launch: launch_source(found.launch_template, found.launch_configuration_name),
    })
}

/// Returns the answer, or `None` if the group is gone. The error's wording may change, so a second read confirms that.
async fn unless_gone<T>(account: &Account, group: &str, answer: Result<T, CallFailure>) -> Result<Option<T>> {
    match answer {
        Err(failure) if failure.is(INVALID) => {
            let is_gone = account.groups_named(&[group.to_owned()], Members::Without).await?.is_empty();
            if is_gone { Ok(None) } else { Err(failure.error) }
        }
        answer => Ok(Some(answer?)),
    }
}

const DESCRIBE_HOOKS: AwsCall = AwsCall::repeatable("autoscaling:DescribeLifecycleHooks");

impl Account {
    /// Returns a group's hooks with all their fields, or none if the group is gone.
    pub async fn hook_details(&self, group: &str) -> Result<Vec<types::LifecycleHook>> {
        let request = self.autoscaling().describe_lifecycle_hooks().auto_scaling_group_name(group);
        let answer = unless_gone(self, group, DESCRIBE_HOOKS.send(|| request.clone().send()).await).await?;
        Ok(answer.and_then(|answer| answer.lifecycle_hooks).unwrap_or_default())
    }
}

pub async fn hooks(account: &Account, group: &str) -> Result<Vec<LifecycleHook>> {
    Ok(account.hook_details(group).await?.into_iter().filter_map(|found| hook(group, found)).collect())
}

fn hook(group: &str, found: types::LifecycleHook) -> Option<LifecycleHook> {
    const LONGEST_HOLD: i64 = 48 * 3600;
    let odd = |field| oddities::report(DESCRIBE_HOOKS, group, field);
    let Some(name) = non_empty(found.lifecycle_hook_name) else {
        odd("hook name");
        return None;
    };
    let transition = match found.lifecycle_transition.as_deref() {
        Some(Transition::LAUNCHING) => Transition::Launch,
        Some(Transition::TERMINATING) => Transition::Terminate,
        Some(_) => return None,
        None => {
            odd("transition");
            if name == LAUNCH_HOOK { Transition::Launch } else { Transition::Terminate }
        }
    };
    // With the shortest timeout that AWS allows, no heartbeat comes too late.
    let heartbeat =
        found.heartbeat_timeout.map(i64::from).filter(|timeout| (1..=LONGEST_HOLD).contains(timeout));
    let heartbeat = oddities::or_else(heartbeat, 30, DESCRIBE_HOOKS, group, "heartbeat timeout");
    let global = found.global_timeout.map(i64::from).filter(|timeout| *timeout > 0);
    Some(LifecycleHook {
        name,
        transition,
        heartbeat_timeout: seconds(heartbeat),
        global_timeout: seconds(global.unwrap_or(100 * heartbeat).min(LONGEST_HOLD)),
    })
}

pub async fn activities(account: &Account, group: &str) -> Result<Vec<Activity>> {
    use ScalingActivityStatusCode::{Cancelled, Failed};
    let call = AwsCall::repeatable("autoscaling:DescribeScalingActivities");
    let request = account.autoscaling().describe_scaling_activities().auto_scaling_group_name(group);
    let answer = unless_gone(account, group, call.send(|| request.clone().send()).await).await?;
    let activity = |found: types::Activity| {
        let failed = found.status_code.filter(|status| matches!(status, Failed | Cancelled));
        Activity {
            started_at: oddities::or_else(
                timestamp(found.start_time),
                Default::default(),
                call,
                group,
                "start time",
            ),
            description: found.description.unwrap_or_default(),
            failure: failed.map(|status| non_empty(found.status_message).unwrap_or(status.to_string())),
        }
    };
    let found = answer.and_then(|answer| answer.activities).unwrap_or_default();
    let mut activities: Vec<_> = found.into_iter().map(activity).collect();
    // AWS lists those in progress first, whenever they began.
    activities.sort_by_key(|activity| std::cmp::Reverse(activity.started_at));
    Ok(activities)
}

/// Whether an instance refresh is under way. Only one runs at a time and the newest come first, so one page is enough.
pub async fn is_refreshing(account: &Account, group: &str) -> Result<bool> {
    use InstanceRefreshStatus::{Cancelled, Failed, RollbackFailed, RollbackSuccessful, Successful};
    let call = AwsCall::repeatable("autoscaling:DescribeInstanceRefreshes");
    let request = account.autoscaling().describe_instance_refreshes().auto_scaling_group_name(group);
    let answer = unless_gone(account, group, call.send(|| request.clone().send()).await).await?;
    Ok(answer.and_then(|answer| answer.instance_refreshes).into_iter().flatten().any(|refresh| {
        !matches!(refresh.status, Some(Successful | Failed | Cancelled | RollbackFailed | RollbackSuccessful))
    }))
}

/// Returns the token, or else the instance id. A malformed token would get the same error as an action that is over.
fn action_of(hook: &HookCall) -> (Option<String>, Option<String>) {
    match hook.token.clone().filter(|token| token.len() == TOKEN_LENGTH) {
        Some(token) => (Some(token), None),
        None => (None, Some(hook.instance.to_string())),
    }
}

fn hook_state<T>(answer: Result<T, CallFailure>) -> Result<HookState> {
    match answer {
        Ok(_) => Ok(HookState::Waiting),
        Err(failure) if failure.is(INVALID) => Ok(HookState::Over),
        Err(failure) => Err(failure.error),
    }
}

pub async fn heartbeat(account: &Account, hook: &HookCall) -> Result<HookState> {
    let (token, instance) = action_of(hook);
    let request = account
        .autoscaling()
        .record_lifecycle_action_heartbeat()
        .auto_scaling_group_name(&hook.group)
        .lifecycle_hook_name(&hook.name)
        .set_lifecycle_action_token(token)
        .set_instance_id(instance);
    let call = AwsCall::repeatable("autoscaling:RecordLifecycleActionHeartbeat");
    hook_state(call.send(|| request.clone().send()).await)
}

pub async fn complete(account: &Account, hook: &HookCall, result: HookResult) -> Result<HookState> {
    let (token, instance) = action_of(hook);
    let request = account
        .autoscaling()
        .complete_lifecycle_action()
        .auto_scaling_group_name(&hook.group)
        .lifecycle_hook_name(&hook.name)
        .set_lifecycle_action_token(token)
        .set_instance_id(instance)
        .lifecycle_action_result(match result {
            HookResult::Continue => "CONTINUE",
            HookResult::Abandon => "ABANDON",
        });
    hook_state(
        AwsCall::repeatable("autoscaling:CompleteLifecycleAction").send(|| request.clone().send()).await,
    )
}

pub async fn resize(account: &Account, group: &str, size: Resize) -> Result<()> {
    if account.unsized_groups.contains(group) {
        return Err(ApiError::cloud(
            ApiErrorKind::Refused,
            format!("group {group} has no valid size to change"),
        ));
    }
    let fit = |size: Option<u32>| {
        let too_large =
            |_| ApiError::cloud(ApiErrorKind::Refused, format!("group {group} cannot be that large"));
        size.map(i32::try_from).transpose().map_err(too_large)
    };
    // An update may be checked against the launch template's permissions, which this call is not.
    if size.max.is_none() {
        let request = account
            .autoscaling()
            .set_desired_capacity()
            .auto_scaling_group_name(group)
            .set_desired_capacity(fit(size.desired)?);
        AwsCall::once("autoscaling:SetDesiredCapacity").send(|| request.clone().send()).await?;
        return Ok(());
    }
    let request = account
        .autoscaling()
        .update_auto_scaling_group()
        .auto_scaling_group_name(group)
        .set_desired_capacity(fit(size.desired)?)
        .set_max_size(fit(size.max)?);
    AwsCall::once("autoscaling:UpdateAutoScalingGroup").send(|| request.clone().send()).await?;
    Ok(())
}

/// The name of the call. It begins the message of each refusal, which the timeline keeps.
pub const LAUNCH_INSTANCES: &str = "autoscaling:LaunchInstances";

pub async fn launch(account: &Account, group: &str, zone: &str, client_token: &str) -> Result<Launch> {
    // The call waits for EC2. The token makes a repeat harmless, and the whole must end while the Lease is held.
    let call = AwsCall::repeatable(LAUNCH_INSTANCES).each_try_within(Duration::from_secs(12));
    let request = account
        .autoscaling()
        .launch_instances()
        .auto_scaling_group_name(group)
        .requested_capacity(1)
        .availability_zones(zone)
        .client_token(client_token)
        .retry_strategy(RetryStrategy::None);
    let answer = call.send(|| request.clone().send()).await?;
    let launched = answer.instances().iter().flat_map(|instances| instances.instance_ids()).next();
    match (launched, answer.errors().first()) {
        (Some(id), _) => Ok(Launch::Started(id.parse().map_err(|_| call.lacks("instance id"))?)),
        (None, Some(error)) => {
            let parts: Vec<_> = [error.error_code(), error.error_message()].into_iter().flatten().collect();
            let why = offramp_core::text::clip(&parts.join(": "), 600);
            if answer.errors().iter().all(|error| error.error_code().is_some_and(is_denial)) {
                return Err(ApiError::cloud(ApiErrorKind::Refused, format!("{LAUNCH_INSTANCES}: {why}")));
            }
            Ok(Launch::Failed(why))
        }
        (None, None) => Err(call.lacks("instance or error")),
    }
}

/// Whether the code denies this role a permission, so that the group may still launch by itself. Any other error, such
/// as a missing image, would stop the group too, and must not lead to a drain that counts on it.
fn is_denial(code: &str) -> bool {
    ["Unauthorized", "AccessDenied", "AuthFailure"].iter().any(|denial| code.contains(denial))
}

pub async fn terminate(account: &Account, instance: &InstanceId, decrement: bool) -> Result<()> {
    let request = account
        .autoscaling()
        .terminate_instance_in_auto_scaling_group()
        .instance_id(instance.as_str())
        .should_decrement_desired_capacity(decrement);
    AwsCall::once("autoscaling:TerminateInstanceInAutoScalingGroup").send(|| request.clone().send()).await?;
    Ok(())
}

pub async fn terminate_several(account: &Account, group: &str, instances: &[InstanceId]) -> Result<()> {
    let request = account
        .autoscaling()
        .terminate_instance_in_auto_scaling_group()
        .auto_scaling_group_name(group)
        .set_instance_ids(Some(instances.iter().map(ToString::to_string).collect()))
        .should_decrement_desired_capacity(true);
    AwsCall::once("autoscaling:TerminateInstanceInAutoScalingGroup").send(|| request.clone().send()).await?;
    Ok(())
}

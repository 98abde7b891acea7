use offramp_core::{
    aws::{Group, HookResult, Launch, LaunchSource, Member, Transition},
    seconds,
};
use offramp_engine::{HookCall, HookState, Members, Resize};
use offramp_sim::{
    Account,
    account::{AccountState, Hook, Machine, ScalingGroup},
};
use serde_json::{Value, json};

use super::{
    SUBNET,
    wire::{Answer, Form, Refusal, instance_id, passes},
};
use crate::identity::arn;

const GROUP: &str = "AutoScalingGroupName";
const LAUNCHING: &str = "autoscaling:EC2_INSTANCE_LAUNCHING";
const TERMINATING: &str = "autoscaling:EC2_INSTANCE_TERMINATING";

pub fn answer(account: &Account, action: &str, form: &Form) -> Answer {
    let read = |describe: fn(&AccountState, &Form) -> Answer| account.read(|state| describe(state, form));
    match action {
        "DescribeAutoScalingGroups" => read(describe_groups),
        "DescribeAutoScalingInstances" => read(describe_members),
        "DescribeInstanceRefreshes" => read(describe_refreshes),
        "DescribeLifecycleHooks" => read(describe_hooks),
        "DescribeScalingActivities" => read(describe_activities),
        "DescribeTags" => read(describe_tags),
        "LaunchInstances" => account.edit(|state| launch_instances(state, form)),
        _ => account.edit(|state| change(state, action, form)).map(|()| json!({})),
    }
}

fn missing(name: &str) -> Refusal {
    Refusal::invalid(format!("Group {name} not found"))
}

fn named<'a>(state: &'a AccountState, form: &Form) -> Result<&'a ScalingGroup, Refusal> {
    let name = form.need(GROUP)?;
    state.groups.get(name).ok_or_else(|| missing(name))
}

fn named_mut<'a>(state: &'a mut AccountState, name: &str) -> Result<&'a mut ScalingGroup, Refusal> {
    state.groups.get_mut(name).ok_or_else(|| missing(name))
}

fn describe_groups(state: &AccountState, form: &Form) -> Answer {
    let names = form.list("AutoScalingGroupNames.member", 100)?;
    let filters = form.filters("Filters.member", "Values.member")?;
    let members =
        if form.get("IncludeInstances") == Some("false") { Members::Without } else { Members::With };
    let wanted = state.groups.values().map(|group| &group.group).filter(|group| {
        (names.is_empty() || names.contains(&group.name))
            && filters.iter().all(|filter| passes(&group.tags, filter) == Some(true))
    });
    let (page, next) = form.page(wanted, "MaxRecords", 50, 100)?;
    let groups: Vec<_> =
        page.iter().filter_map(|g| state.describe_group(&g.name, members)).map(group).collect();
    Ok(json!({"AutoScalingGroups": groups, "NextToken": next}))
}

fn group(group: Group) -> Value {
    let on_abandon = if group.retains_on_abandon { "retain" } else { "terminate" };
    let mut described = json!({
        GROUP: group.name,
        "AutoScalingGroupARN": arn("autoscaling", &format!("autoScalingGroup:0:autoScalingGroupName/{}", group.name)),
        "MinSize": group.min,
        "MaxSize": group.max,
        "DesiredCapacity": group.desired,
        "Status": group.deleting.then_some("Delete in progress"),
        "CapacityRebalance": group.capacity_rebalancing,
        "InstanceLifecyclePolicy": {"RetentionTriggers": {"TerminateHookAbandon": on_abandon}},
        "SuspendedProcesses": Value::from_iter(group.suspended.iter().map(|name| json!({"ProcessName": name}))),
        "AvailabilityZones": group.zones,
        "WarmPoolConfiguration": group.has_warm_pool.then(|| json!({"MinSize": 0})),
        "TargetGroupARNs": group.target_groups,
        "Tags": Value::from_iter(tags(&group)),
    });
    described["Instances"] = group.members.iter().map(member).collect();
    described["VPCZoneIdentifier"] =
        Vec::from_iter(group.zones.iter().map(|zone| format!("{SUBNET}{zone}"))).join(",").into();
    let strategy =
        if group.fills_reservations_first { "reservations-then-balanced" } else { "balanced-best-effort" };
    described["AvailabilityZoneDistribution"] = json!({"CapacityDistributionStrategy": strategy});
    described["Operator"] = json!(group.operator.as_ref().map(|principal| json!({"Principal": principal})));
    described["DesiredCapacityType"] = json!(group.weighted.then_some("vcpu"));
    described["AvailabilityZoneImpairmentPolicy"] = json!({"ZonalShiftEnabled": group.zonal_shift_enabled});
    let with_template = group
        .launch_overrides
        .iter()
        .map(|(kind, source)| json!({"InstanceType": kind, "LaunchTemplateSpecification": template(source)}));
    let with_image =
        group.image_overrides.iter().map(|(kind, image)| json!({"InstanceType": kind, "ImageId": image}));
    match Vec::from_iter(with_template.chain(with_image)) {
        overrides if overrides.is_empty() && !group.has_mixed_policy => {
            add_launch(&mut described, group.launch.as_ref())
        }
        overrides => {
            let base = group.launch.as_ref().and_then(template);
            described["MixedInstancesPolicy"] =
                json!({"LaunchTemplate": {"LaunchTemplateSpecification": base, "Overrides": overrides}});
        }
    }
    described
}

fn template(source: &LaunchSource) -> Option<Value> {
    let LaunchSource::Template { id, name, version } = source else { return None };
    Some(json!({"LaunchTemplateId": id, "LaunchTemplateName": name, "Version": version}))
}

fn tags(group: &Group) -> impl Iterator<Item = Value> {
    let tag = |(key, value)| json!({"Key": key, "Value": value, "ResourceId": group.name, "PropagateAtLaunch": true});
    group.tags.iter().map(tag)
}

fn describe_tags(state: &AccountState, form: &Form) -> Answer {
    let filters = form.filters("Filters.member", "Values.member")?;
    let wanted = state.groups.values().flat_map(|group| tags(&group.group)).filter(|tag| {
        filters.iter().all(|(name, values)| {
            let field = match &**name {
                "key" => "Key",
                "value" => "Value",
                _ => "ResourceId",
            };
            values.iter().any(|value| tag[field] == **value)
        })
    });
    let (page, next) = form.page(wanted, "MaxRecords", 50, 100)?;
    Ok(json!({"Tags": page, "NextToken": next}))
}

fn member(member: &Member) -> Value {
    let mut described = json!({
        "InstanceId": member.id,
        GROUP: member.group,
        "LifecycleState": member.lifecycle.0,
        "HealthStatus": "Healthy",
        "InstanceType": member.instance_type,
        "AvailabilityZone": member.zone,
        "ProtectedFromScaleIn": member.protected_from_scale_in,
    });
    add_launch(&mut described, member.launch.as_ref());
    described
}

fn add_launch(described: &mut Value, launch: Option<&LaunchSource>) {
    match launch {
        Some(LaunchSource::Configuration(name)) => described["LaunchConfigurationName"] = json!(name),
        Some(source) => described["LaunchTemplate"] = json!(template(source)),
        None => {}
    }
}

fn describe_members(state: &AccountState, form: &Form) -> Answer {
    let ids = form.list("InstanceIds.member", 50)?;
    let wanted =
        |machine: &&Machine| ids.is_empty() || ids.iter().any(|id| id == machine.instance.id.as_str());
    let (page, next) =
        form.page(state.listed().filter(wanted).filter_map(Machine::member), "MaxRecords", 50, 50)?;
    Ok(json!({"AutoScalingInstances": Value::from_iter(page.iter().map(member)), "NextToken": next}))
}

fn describe_refreshes(state: &AccountState, form: &Form) -> Answer {
    let refresh =
        named(state, form)?.refreshing.then(|| json!({"InstanceRefreshId": "1", "Status": "InProgress"}));
    Ok(json!({"InstanceRefreshes": Value::from_iter(refresh)}))
}

fn describe_hooks(state: &AccountState, form: &Form) -> Answer {
    let group = named(state, form)?;
    let names = form.list("LifecycleHookNames.member", 50)?;
    let hooks = group.hooks.iter().filter(|hook| names.is_empty() || names.contains(&hook.name)).map(|hook| {
        json!({
            "LifecycleHookName": hook.name,
            GROUP: group.group.name,
            "LifecycleTransition": if hook.transition == Transition::Launch { LAUNCHING } else { TERMINATING },
            "HeartbeatTimeout": hook.heartbeat_timeout.as_secs(),
            "GlobalTimeout": hook.global_timeout().as_secs(),
            "DefaultResult": hook.default_result,
        })
    });
    Ok(json!({"LifecycleHooks": Value::from_iter(hooks)}))
}

fn describe_activities(state: &AccountState, form: &Form) -> Answer {
    let (page, next) = form.page(named(state, form)?.activities.iter().rev(), "MaxRecords", 100, 100)?;
    let activities = page.iter().map(|activity| {
        json!({
            "StartTime": activity.started_at,
            "Description": activity.description,
            "StatusCode": if activity.failure.is_some() { "Failed" } else { "Successful" },
            "StatusMessage": activity.failure,
        })
    });
    Ok(json!({"Activities": Value::from_iter(activities), "NextToken": next}))
}

fn launch_instances(state: &mut AccountState, form: &Form) -> Answer {
    let (zones, token) = (form.list("AvailabilityZones.member", 1)?, form.need("ClientToken")?);
    let is_token = token.len() <= 64 && token.chars().all(|c| c.is_ascii_alphanumeric() || "-_/".contains(c));
    let Some(zone) = zones.first().filter(|_| is_token && form.get("RequestedCapacity") == Some("1")) else {
        return Err(Refusal::invalid("The sandbox launches one instance into one zone, with a valid token"));
    };
    Ok(match state.launch_instances(form.need(GROUP)?, zone, token)? {
        Launch::Started(id) => json!({"Instances": [{"AvailabilityZone": zone, "InstanceIds": [id]}]}),
        Launch::Failed(code) => json!({"Errors": [{"AvailabilityZone": zone, "ErrorCode": code}]}),
    })
}

/// A launch template by itself replaces a mixed instances policy.
fn set_version(group: &mut Group, form: &Form) -> Result<(), Refusal> {
    let mixed = "MixedInstancesPolicy.LaunchTemplate.LaunchTemplateSpecification";
    for place in ["LaunchTemplate", mixed] {
        let Some(wanted) = form.get(&format!("{place}.Version")) else { continue };
        match &mut group.launch {
            Some(LaunchSource::Template { id, version, .. })
                if id == form.need(&format!("{place}.LaunchTemplateId"))? =>
            {
                (*version, group.has_mixed_policy) = (wanted.into(), place == mixed);
            }
            _ => return Err(Refusal::invalid("The specified launch template does not exist")),
        }
    }
    Ok(())
}

fn change(state: &mut AccountState, action: &str, form: &Form) -> Result<(), Refusal> {
    match action {
        "CompleteLifecycleAction" => {
            let result = hook_result(form.need("LifecycleActionResult")?)?;
            reach_action(state, form, |state, call| state.complete(call, result))?;
        }
        "RecordLifecycleActionHeartbeat" => reach_action(state, form, AccountState::heartbeat)?,
        "UpdateAutoScalingGroup" | "SetDesiredCapacity" => {
            let size = Resize { desired: form.number("DesiredCapacity")?, max: form.number("MaxSize")? };
            state.resize(form.need(GROUP)?, size)?;
            set_version(&mut named_mut(state, form.need(GROUP)?)?.group, form)?;
        }
        "TerminateInstanceInAutoScalingGroup" if form.get("InstanceId").is_none() => {
            let decrement = form.need("ShouldDecrementDesiredCapacity")? == "true";
            let named = (1..).map_while(|place| form.get(&format!("InstanceIds.member.{place}")));
            let ids = named.map(instance_id).collect::<Result<Vec<_>, _>>()?;
            state.validate_terminations(form.need(GROUP)?, &ids)?;
            ids.iter().try_for_each(|id| state.terminate_member(id, decrement))?;
        }
        "TerminateInstanceInAutoScalingGroup" => {
            let decrement = form.need("ShouldDecrementDesiredCapacity")? == "true";
            state.terminate_member(&instance_id(form.need("InstanceId")?)?, decrement)?;
        }
        "CreateAutoScalingGroup" => create_group(state, form)?,
        "DeleteAutoScalingGroup" => {
            let name = named(state, form)?.group.name.clone();
            if form.get("ForceDelete") != Some("true") && state.members_of(&name).next().is_some() {
                return Err(Refusal::new("ResourceInUse", "There are instances still in the group"));
            }
            // A forced deletion ends the lifecycle actions too.
            for action in Vec::from_iter(state.actions().filter(|action| action.group == name).cloned()) {
                let (instance, group, token) = (action.instance, action.group, Some(action.token));
                state.complete(
                    &HookCall { instance, group, name: action.hook.name, token },
                    HookResult::Continue,
                );
            }
            state.delete_group(&name);
        }
        // Accepted and never run, as no sandbox lasts until one is due.
        "PutScheduledUpdateGroupAction" => named(state, form).and(form.need("StartTime")).map(drop)?,
        "PutLifecycleHook" => put_hook(named_mut(state, form.need(GROUP)?)?, form)?,
        "DeleteLifecycleHook" => {
            let (hooks, name) =
                (&mut named_mut(state, form.need(GROUP)?)?.hooks, form.need("LifecycleHookName")?);
            let place = hooks.iter().position(|hook| hook.name == name);
            hooks
                .remove(place.ok_or_else(|| {
                    Refusal::invalid(format!("No Lifecycle Hook found with name '{name}'"))
                })?);
        }
        "CreateOrUpdateTags" | "DeleteTags" => {
            for tag in form.structures("Tags.member") {
                let (tags, key) =
                    (&mut named_mut(state, tag.need("ResourceId")?)?.group.tags, tag.need("Key")?);
                match action {
                    "DeleteTags" => tags.remove(key),
                    _ => tags.insert(key.into(), tag.get("Value").unwrap_or_default().into()),
                };
            }
        }
        _ => return Err(Refusal::unknown(action)),
    }
    Ok(())
}

fn create_group(state: &mut AccountState, form: &Form) -> Result<(), Refusal> {
    let name = form.need(GROUP)?;
    if state.groups.contains_key(name) {
        return Err(Refusal::new("AlreadyExists", format!("A group by the name {name} already exists")));
    }
    let template = state.templates.get(form.need("LaunchTemplate.LaunchTemplateId")?);
    let template =
        template.ok_or_else(|| Refusal::invalid("The specified launch template does not exist"))?;
    let size = |name: &str| form.number(name).map(Option::unwrap_or_default);
    let mut group = ScalingGroup::plain(name, 0).limited(size("MinSize")?, size("MaxSize")?);
    group.group.launch = Some(LaunchSource::Template {
        id: template.id.clone(),
        name: template.name.clone(),
        version: form.need("LaunchTemplate.Version")?.into(),
    });
    let subnets = form.need("VPCZoneIdentifier")?.split(',');
    group.zones = subnets.map(|subnet| subnet.trim_start_matches(SUBNET).into()).collect();
    for tag in form.structures("Tags.member") {
        group = group.tagged(tag.need("Key")?, tag.get("Value").unwrap_or_default());
    }
    for hook in form.structures("LifecycleHookSpecificationList.member") {
        put_hook(&mut group, &hook)?;
    }
    state.add_group(group);
    Ok(state.set_desired(name, size("DesiredCapacity")?)?)
}

fn hook_result(text: &str) -> Result<HookResult, Refusal> {
    serde_json::from_value(json!(text))
        .map_err(|_| Refusal::invalid("The result must be CONTINUE or ABANDON"))
}

/// Finds the lifecycle action that a request names by token or by instance.
fn reach_action(
    state: &mut AccountState,
    form: &Form,
    act: impl FnOnce(&mut AccountState, &HookCall) -> HookState,
) -> Result<(), Refusal> {
    let token = form.get("LifecycleActionToken");
    let (instance, naming) = match token {
        Some(token) if token.len() != 36 => {
            return Err(Refusal::invalid("The token must have 36 characters"));
        }
        Some(token) => {
            let action = state.actions().find(|action| action.token == token);
            (action.map(|action| action.instance.clone()), format!("token {token}"))
        }
        None => {
            let id = instance_id(form.need("InstanceId")?)?;
            (Some(id.clone()), format!("instance ID {id}"))
        }
    };
    let (group, name) = (form.need(GROUP)?.into(), form.need("LifecycleHookName")?.into());
    let call = instance.map(|instance| HookCall { instance, group, name, token: token.map(Into::into) });
    match call.map(|call| act(state, &call)) {
        Some(HookState::Waiting) => Ok(()),
        _ => Err(Refusal::invalid(format!("No active Lifecycle Action found with {naming}"))),
    }
}

fn put_hook(group: &mut ScalingGroup, form: &Form) -> Result<(), Refusal> {
    let transition = match form.need("LifecycleTransition")? {
        LAUNCHING => Transition::Launch,
        TERMINATING => Transition::Terminate,
        other => return Err(Refusal::invalid(format!("{other} is not a lifecycle transition"))),
    };
    let hook = Hook {
        heartbeat_timeout: seconds(form.number("HeartbeatTimeout")?.unwrap_or(3600).into()),
        default_result: hook_result(form.get("DefaultResult").unwrap_or("ABANDON"))?,
        ..Hook::new(form.need("LifecycleHookName")?, transition)
    };
    *group = std::mem::take(group).with_hook(hook);
    Ok(())
}

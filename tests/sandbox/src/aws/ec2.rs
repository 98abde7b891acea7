use offramp_core::{InstanceId, aws::Instance};
use offramp_sim::{
    Account,
    account::{AccountState, Machine},
};
use serde_json::{Value, json};

use super::{
    SUBNET, templates,
    wire::{Answer, Form, Refusal, instance_id, passes},
};
use crate::real_size;

pub fn answer(account: &Account, action: &str, form: &Form, has_real_sizes: bool) -> Answer {
    match action {
        "DescribeInstances" => account.read(|state| describe_instances(state, form, has_real_sizes)),
        "DescribeInstanceStatus" => account.read(|state| describe_statuses(state, form)),
        "DescribeLaunchTemplates" => account.read(|state| templates::describe(state, form)),
        "DescribeLaunchTemplateVersions" => account.read(|state| templates::describe_versions(state, form)),
        "CreateLaunchTemplate" => account.edit(|state| templates::create(state, form)),
        "DeleteLaunchTemplate" => account.edit(|state| templates::delete(state, form)),
        "DescribeSubnets" => describe_subnets(form),
        "RunInstances" => account.edit(|state| run_instance(state, form)),
        _ => account.edit(|state| change(state, action, form)).map(|()| json!({"return": true})),
    }
}

/// One id that does not exist fails the whole call.
fn existing(state: &AccountState, form: &Form, prefix: &str) -> Result<Vec<InstanceId>, Refusal> {
    let check = |text: &String| match instance_id(text)? {
        id if state.machines.contains_key(&id) => Ok(id),
        id => {
            Err(Refusal::new("InvalidInstanceID.NotFound", format!("The instance ID '{id}' does not exist")))
        }
    };
    form.list(prefix, 1000)?.iter().map(check).collect()
}

fn select<'a>(state: &'a AccountState, form: &Form) -> Result<(Vec<&'a Machine>, Option<String>), Refusal> {
    let ids = existing(state, form, "InstanceId")?;
    if !ids.is_empty() && form.get("MaxResults").is_some() {
        let message = "The parameter instancesSet cannot be used with the parameter maxResults";
        return Err(Refusal::new("InvalidParameterCombination", message));
    }
    let mut machines: Vec<_> =
        state.listed().filter(|m| ids.is_empty() || ids.contains(&m.instance.id)).collect();
    for filter @ (name, values) in &form.filters("Filter", "Value")? {
        match &**name {
            "instance-id" => machines.retain(|m| values.iter().any(|id| id == m.instance.id.as_str())),
            "instance-state-name" => {
                machines.retain(|m| values.iter().any(|v| json!(m.instance.state) == **v))
            }
            "event.code" => machines.retain(|m| m.scheduled.iter().any(|event| values.contains(&event.code))),
            // The region has no performance check.
            "system-status.status" | "instance-status.status" | "attached-ebs-status.status" => machines
                .retain(|m| values.iter().any(|v| v == status_of(m, name.trim_end_matches(".status")))),
            _ if name.starts_with("tag") => {
                machines.retain(|m| passes(&m.instance.tags, filter) == Some(true))
            }
            _ => {
                return Err(Refusal::new("InvalidParameterValue", format!("The filter '{name}' is invalid")));
            }
        }
    }
    form.page(machines.into_iter(), "MaxResults", 1000, 1000)
}

fn describe_instances(state: &AccountState, form: &Form, has_real_sizes: bool) -> Answer {
    let (page, next) = select(state, form)?;
    let reservations = page.iter().map(|machine| reservation(&machine.instance, has_real_sizes));
    Ok(Value::from_iter([("reservationSet", reservations.collect()), ("nextToken", json!(next))]))
}

pub fn reservation(instance: &Instance, has_real_size: bool) -> Value {
    let tags = instance.tags.iter().map(|(key, value)| json!({"key": key, "value": value}));
    let mut described = json!({
        "instanceId": instance.id,
        "instanceState": {"name": instance.state},
        "instanceType": "m7i.large",
        "imageId": instance.image,
        "launchTime": instance.launched_at,
        "placement": {"availabilityZone": instance.zone},
        "privateDnsName": instance.private_dns_name.as_deref().filter(|_| instance.state.is_up()).unwrap_or_default(),
        "metadataOptions": {"instanceMetadataTags": if instance.tags_in_metadata { "enabled" } else { "disabled" }},
        "operator": {"managed": instance.operated_by_aws},
        "tagSet": Value::from_iter(tags),
    });
    if has_real_size {
        real_size::fill_instance(&mut described, instance);
    }
    Value::from_iter([("instancesSet", vec![described])])
}

fn status_of(machine: &Machine, check: &str) -> &'static str {
    let is_impaired = match check {
        "instance-status" => machine.impaired_since.is_some(),
        _ => machine.reported_checks.contains(&check),
    };
    if is_impaired { "impaired" } else { "ok" }
}

fn describe_statuses(state: &AccountState, form: &Form) -> Answer {
    let (page, next) = select(state, form)?;
    let statuses = page.iter().filter(|machine| machine.instance.state.is_up()).map(|machine| {
        let events = machine.scheduled.iter().map(|event| {
            json!({"instanceEventId": event.id, "code": event.code, "notBefore": event.not_before, "description": "Scheduled"})
        });
        let check = machine.impaired_since.map_or(json!({"status": "ok"}), |since| {
            json!({"status": "impaired", "details": [{"name": "reachability", "status": "failed", "impairedSince": since}]})
        });
        json!({
            "instanceId": machine.instance.id,
            "eventsSet": Value::from_iter(events),
            "systemStatus": {"status": "ok"},
            "instanceStatus": check,
            "attachedEbsStatus": {"status": status_of(machine, "attached-ebs-status")},
        })
    });
    Ok(Value::from_iter([("instanceStatusSet", statuses.collect()), ("nextToken", json!(next))]))
}

/// Each zone has one subnet, named after it.
fn describe_subnets(form: &Form) -> Answer {
    let subnet = |id: &String| json!({"subnetId": id, "availabilityZone": id.trim_start_matches(SUBNET), "availableIpAddressCount": 200});
    Ok(json!({"subnetSet": Value::from_iter(form.list("SubnetId", 200)?.iter().map(subnet))}))
}

fn run_instance(state: &mut AccountState, form: &Form) -> Answer {
    let (image, zone) = (form.need("ImageId")?, form.need("Placement.AvailabilityZone")?);
    let tag = |tag: &Form| Ok((tag.need("Key")?.into(), tag.get("Value").unwrap_or_default().into()));
    let tags = form.structures("TagSpecification.1.Tag").iter().map(tag).collect::<Result<_, Refusal>>()?;
    let id = state.unused_id();
    state.run_instance(&id, zone, tags);
    state.machines.entry(id.clone()).and_modify(|machine| machine.instance.image = Some(image.into()));
    Ok(
        json!({"instancesSet": [{"instanceId": id, "imageId": image, "placement": {"availabilityZone": zone}}]}),
    )
}

fn change(state: &mut AccountState, action: &str, form: &Form) -> Result<(), Refusal> {
    let instances = existing(state, form, "InstanceId")?;
    match action {
        "TerminateInstances" => instances.iter().try_for_each(|id| state.terminate_instance(id))?,
        "RebootInstances" => instances.iter().try_for_each(|id| state.reboot(id))?,
        "CreateTags" | "DeleteTags" => {
            let ids = existing(state, form, "ResourceId")?;
            for tag in form.structures("Tag") {
                let (key, value) = (tag.need("Key")?, tag.get("Value"));
                for (_, machine) in state.machines.iter_mut().filter(|(id, _)| ids.contains(id)) {
                    let tags = &mut machine.instance.tags;
                    if action == "CreateTags" {
                        tags.insert(key.into(), value.unwrap_or_default().into());
                    } else {
                        tags.retain(|k, v| k != key || value.is_some_and(|value| value != v));
                    }
                }
            }
        }
        _ => return Err(Refusal::unknown(action)),
    }
    Ok(())
}

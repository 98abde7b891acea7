use std::collections::BTreeMap;

use aws_sdk_ec2::types::{
    self, EventCode, Filter, InstanceMetadataTagsState, InstanceStateName, SummaryStatus,
};
use futures::future::try_join_all;
use offramp_core::{
    InstanceId, Timestamp,
    aws::{Instance, InstanceState, InstanceStatus, ScheduledEvent, ownership::TagMatch},
};
use offramp_engine::{ApiErrorKind, Result};

use super::{
    in_batches, non_empty,
    oddities::{self, instance_id, timestamp},
    tag_filter,
};
use crate::{Account, call::AwsCall};

pub const VALUES_IN_A_FILTER: usize = 200;
const PAGE: i32 = 1000;
/// A request for more instances than this may take a while to answer.
const FEW: usize = 20;

/// Describes instances through a filter, since one unknown id in `InstanceIds` would fail the whole call.
pub async fn instances(account: &Account, ids: &[InstanceId]) -> Result<Vec<Instance>> {
    in_batches(ids, VALUES_IN_A_FILTER, |ids| {
        let patience = if ids.len() <= FEW { AwsCall::repeatable } else { AwsCall::patient };
        let asked_for = ids.len();
        describe(
            account,
            patience,
            Filter::builder().name("instance-id").set_values(Some(ids)).build(),
            asked_for,
        )
    })
    .await
}

pub async fn instances_tagged(account: &Account, tag: &TagMatch) -> Result<Vec<Instance>> {
    let (name, value) = tag_filter(tag);
    let mut found =
        describe(account, AwsCall::patient, Filter::builder().name(name).values(value).build(), 0).await?;
    // EC2 reads `*` and `?` in a filter as wildcards.
    found.retain(|instance| tag.matches(&instance.tags));
    Ok(found)
}

async fn describe(
    account: &Account,
    patience: fn(&'static str) -> AwsCall,
    filter: Filter,
    asked_for: usize,
) -> Result<Vec<Instance>> {
    let call = patience("ec2:DescribeInstances");
    let request = account.ec2().describe_instances().filters(filter).max_results(PAGE);
    let found = call.pages(
        |token| request.clone().set_next_token(token).send(),
        |page| {
            let all = page.reservations.into_iter().flatten().flat_map(|r| r.instances.unwrap_or_default());
            (all.map(|found| instance(call, found)).collect(), page.next_token)
        },
    );
    oddities::identified(call, found.await?, asked_for)
}

/// Converts an instance. With no state or launch time it reads as just starting: neither gone nor overdue.
fn instance(call: AwsCall, found: types::Instance) -> Option<Instance> {
    let id = instance_id(call, found.instance_id.as_deref())?;
    let state = match found.state.and_then(|state| state.name) {
        Some(InstanceStateName::Pending) => InstanceState::Pending,
        Some(InstanceStateName::Running) => InstanceState::Running,
        Some(InstanceStateName::Stopping) => InstanceState::Stopping,
        Some(InstanceStateName::Stopped) => InstanceState::Stopped,
        Some(InstanceStateName::ShuttingDown) => InstanceState::ShuttingDown,
        Some(InstanceStateName::Terminated) => InstanceState::Terminated,
        _ => {
            oddities::report(call, id.as_str(), "instance state");
            InstanceState::Pending
        }
    };
    let tags = found.tags.into_iter().flatten();
    Some(Instance {
        launched_at: oddities::or_else(
            timestamp(found.launch_time),
            Timestamp::now(),
            call,
            id.as_str(),
            "launch time",
        ),
        id,
        state,
        zone: found.placement.and_then(|placement| placement.availability_zone).unwrap_or_default(),
        private_dns_name: non_empty(found.private_dns_name),
        tags: tags.filter_map(|tag| Some((tag.key?, tag.value.unwrap_or_default()))).collect(),
        image: found.image_id,
        tags_in_metadata: found.metadata_options.and_then(|it| it.instance_metadata_tags)
            == Some(InstanceMetadataTagsState::Enabled),
        operated_by_aws: found.operator.and_then(|operator| operator.managed).unwrap_or(false),
    })
}

/// Returns one instance's status, or all that are impaired or have an event. Filters intersect, so each has a call.
pub async fn instance_statuses(account: &Account, only: Option<&InstanceId>) -> Result<Vec<InstanceStatus>> {
    if only.is_some() {
        return describe_statuses(account, only, None).await;
    }
    let impaired = |check| Filter::builder().name(format!("{check}.status")).values("impaired").build();
    let codes = EventCode::values().iter().map(ToString::to_string).collect();
    let scheduled = Filter::builder().name("event.code").set_values(Some(codes)).build();
    let needed = [scheduled, impaired("system-status"), impaired("instance-status")].map(|it| (it, false));
    let optional = InstanceStatus::REPORTED_CHECKS.map(|check| (impaired(check), true));
    let read = |(filter, is_optional): (Filter, bool)| async move {
        match describe_statuses(account, None, Some(filter)).await {
            // A region may not have the check yet.
            Err(error) if is_optional && error.kind == ApiErrorKind::Refused => Ok(Vec::new()),
            statuses => statuses,
        }
    };
    let reads: Vec<_> = needed.into_iter().chain(optional).map(read).collect();
    let found = try_join_all(reads).await?.into_iter().flatten();
    Ok(found.map(|status| (status.id.clone(), status)).collect::<BTreeMap<_, _>>().into_values().collect())
}

async fn describe_statuses(
    account: &Account,
    only: Option<&InstanceId>,
    filter: Option<Filter>,
) -> Result<Vec<InstanceStatus>> {
    const ACTION: &str = "ec2:DescribeInstanceStatus";
    let request = account.ec2().describe_instance_status().set_filters(filter.map(|filter| vec![filter]));
    // This call has no filter for ids, and takes either ids or a page size.
    let (call, request) = match only {
        Some(id) => (AwsCall::repeatable(ACTION), request.instance_ids(id.as_str())),
        None => (AwsCall::patient(ACTION), request.max_results(PAGE)),
    };
    let found = call.pages(
        |token| request.clone().set_next_token(token).send(),
        |page| {
            let statuses = page.instance_statuses.into_iter().flatten();
            (statuses.filter_map(|status| instance_status(call, status)).collect(), page.next_token)
        },
    );
    match found.await {
        Err(failure) if only.is_some() && failure.is("InvalidInstanceID.NotFound") => Ok(Vec::new()),
        found => Ok(found?),
    }
}

fn instance_status(call: AwsCall, status: types::InstanceStatus) -> Option<InstanceStatus> {
    let failing: Vec<_> = [status.system_status, status.instance_status]
        .into_iter()
        .flatten()
        .filter(|check| check.status == Some(SummaryStatus::Impaired))
        .collect();
    let events: Vec<_> = status.events.into_iter().flatten().filter_map(scheduled_event).collect();
    let impaired = !failing.is_empty();
    let details = failing.iter().flat_map(|check| check.details());
    let impaired_since = details.filter_map(|detail| timestamp(detail.impaired_since)).min();
    let others = [
        status.attached_ebs_status.and_then(|check| check.status),
        status.performance_status.and_then(|check| check.status),
    ];
    let reported_checks: Vec<_> = (InstanceStatus::REPORTED_CHECKS.into_iter().zip(others))
        .filter_map(|(name, status)| (status == Some(SummaryStatus::Impaired)).then_some(name))
        .collect();
    if !impaired && events.is_empty() && reported_checks.is_empty() {
        return None;
    }
    Some(InstanceStatus {
        id: instance_id(call, status.instance_id.as_deref())?,
        events,
        impaired,
        impaired_since,
        reported_checks,
    })
}

/// Converts an event, unless it is over. A finished one stays listed for up to a week, marked only in its description.
fn scheduled_event(event: types::InstanceStatusEvent) -> Option<ScheduledEvent> {
    let description = event.description().unwrap_or_default().trim_start().to_ascii_lowercase();
    if description.starts_with("[completed]") || description.starts_with("[cancel") {
        return None;
    }
    let code = event.code?.as_str().to_owned();
    let id = non_empty(event.instance_event_id).unwrap_or_else(|| code.clone());
    Some(ScheduledEvent { id, code, not_before: timestamp(event.not_before) })
}

pub async fn terminate(account: &Account, instance: &InstanceId) -> Result<()> {
    let request = account.ec2().terminate_instances().instance_ids(instance.as_str());
    AwsCall::repeatable("ec2:TerminateInstances").send(|| request.clone().send()).await?;
    Ok(())
}

pub async fn reboot(account: &Account, instance: &InstanceId) -> Result<()> {
    let request = account.ec2().reboot_instances().instance_ids(instance.as_str());
    AwsCall::once("ec2:RebootInstances").send(|| request.clone().send()).await?;
    Ok(())
}

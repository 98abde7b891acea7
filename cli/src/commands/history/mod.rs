//! `offramp history`: what Offramp did, to which pods, and why.

mod drawing;
mod rows;
mod summary;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use anyhow::Result;
use futures::future::OptionFuture;
use jiff::{Zoned, civil, tz::TimeZone};
use offramp_core::{Period, Timestamp, kubernetes::ObjectName, minutes, record::Retirement};
use offramp_engine::Cluster;
use rows::{ANY_NAMESPACE, Filter, HistoryTable, is_meant};
use summary::Summary;

use crate::{
    connection::{Connection, Session, known_pools, sweeps::last_sweep},
    exit::{Exit, Problem},
    input::names::{full_node_name, names_of},
    terminal::Terminal,
    views::unreadable::Unreadable,
};

const NAMESPACES_ASKED: usize = 20;

#[derive(clap::Args)]
#[command(
    after_help = "A TIME is an age (12h, 7d), a time of day (03:12), a date, or a date and time. It is in UTC unless it \
has an offset, as 2026-05-12T03:12+02:00 has.

Examples:
  offramp history --pod shop/web-7c9d-x2k4p
  offramp history --workload shop/web --since 03:00 --until 03:30
  offramp history --summary"
)]
pub struct Args {
    /// Only this pod, or the pods that it replaced
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = object_name)]
    pod: Option<ObjectName>,

    /// Only the pods of this Deployment, StatefulSet or other controller
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = object_name, conflicts_with = "pod")]
    workload: Option<ObjectName>,

    /// Only this node, by name or instance id
    #[arg(long, value_name = "NAME")]
    node: Option<String>,

    /// Only this group or NodePool
    #[arg(long, value_name = "NAME", value_parser = crate::input::names::bare_pool_name)]
    group: Option<String>,

    /// From this time [default: 7d, or all that is kept for a pod, workload or node]
    #[arg(long, value_name = "TIME", value_parser = |text: &str| moment(text, Timestamp::now()))]
    since: Option<Timestamp>,

    /// Up to this time [default: now]
    #[arg(long, value_name = "TIME", value_parser = |text: &str| moment(text, Timestamp::now()))]
    until: Option<Timestamp>,

    /// Show only the counts by cause and outcome, and the workloads that blocked longest
    #[arg(long)]
    summary: bool,

    #[command(flatten)]
    connection: Connection,
}

fn object_name(text: &str) -> Result<ObjectName, &'static str> {
    match text.trim().split('/').collect::<Vec<_>>()[..] {
        [namespace, name] if !namespace.is_empty() && !name.is_empty() => {
            Ok(ObjectName::new(namespace, name))
        }
        [name] if !name.is_empty() => Ok(ObjectName::new(ANY_NAMESPACE, name)),
        _ => Err("write it as NAME or NAMESPACE/NAME, such as shop/web"),
    }
}

fn moment(text: &str, now: Timestamp) -> Result<Timestamp, &'static str> {
    let text = text.trim();
    let in_utc = |at: civil::DateTime| TimeZone::UTC.to_timestamp(at).ok();
    let latest = |time: civil::Time| {
        let today = in_utc(TimeZone::UTC.to_datetime(now).date().to_datetime(time))?;
        Some(if today > now { today - minutes(24 * 60) } else { today })
    };
    let age = text.parse::<Period>().ok().and_then(|age| now.checked_sub(age.0).ok());
    age.or(text.parse().ok())
        .or(text.parse::<Zoned>().ok().map(|at| at.timestamp()))
        .or(text.parse().ok().and_then(in_utc))
        .or(text.parse().ok().filter(|_| text.contains(':')).and_then(latest))
        .ok_or("write it like 12h, 03:12, 2026-05-12 or 2026-05-12T03:12+02:00")
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let now = Timestamp::now();
    let Args { pod, workload, node, group, .. } = args;
    let names_pods = pod.is_some() || workload.is_some() || node.is_some();
    let until = args.until.unwrap_or(now);
    let a_week_before = until.checked_sub(minutes(7 * 24 * 60)).ok().filter(|_| !names_pods);
    let since = args.since.or(a_week_before).unwrap_or_default();
    if since > until {
        return Err(Problem::misuse("--since is later than --until", "swap them, or give each a date").into());
    }
    let session = args.connection.open().await?;
    session.require_installed().await?;
    // A record that is moved meanwhile is then seen twice, and never missed.
    let mut records = session.cluster.retirements().await?;
    records.extend(session.cluster.past_retirements(since).await?.into_iter().map(|past| past.0));
    records.iter().filter_map(Unreadable::retirement).for_each(|it| terminal.warn(it.warning()));

    let node = OptionFuture::from(node.as_deref().map(|name| recorded_node(&session, &records, name)))
        .await
        .transpose()?;
    let group =
        OptionFuture::from(group.map(|name| recorded_group(&session, &records, name))).await.transpose()?;
    let filter = Filter { pod, workload, node, group, since, until };
    let mut history = HistoryTable::of(&records, &filter, now);
    if history.pods.is_empty()
        && let Some(of_workload) = predecessors(&session, &records, &filter, now).await
    {
        terminal.warn("no record names that pod, so these are the earlier pods of its workload");
        history = of_workload;
    }
    if names_pods {
        let unmeasured =
            history.pods.iter().filter(|row| row.recovery_seconds.is_none() && row.workload.is_some());
        let namespaces: BTreeSet<_> = unmeasured.map(|row| row.pod.namespace.clone()).collect();
        for namespace in namespaces.iter().take(NAMESPACES_ASKED) {
            history.add_recovery_from(&session.cluster.pods_in(namespace).await.unwrap_or_default());
        }
    }
    let kept_for = session.visible_policy(terminal).await?.unwrap_or_default().history.kept_for();
    let summary = Summary::of(&history.retirements, &history.pods);
    terminal.show(&HistoryReport { history: &history, summary }, |page| {
        match (args.summary, names_pods) {
            (true, _) => drawing::summary(&history, kept_for, page),
            (_, true) => drawing::pods(&history, kept_for, page),
            _ => drawing::retirements(&history, kept_for, page),
        }
    })?;
    Ok(Exit::Fine)
}

/// Returns the node's name as records have it, and fails if neither a record nor the cluster knows it.
async fn recorded_node(session: &Session, records: &[Retirement], name: &str) -> Result<String> {
    let nodes = session.cluster.nodes(None).await?;
    let recorded =
        records.iter().flat_map(|it| it.status.node.as_deref().into_iter().chain([it.instance.as_str()]));
    Ok(full_node_name(name, recorded.chain(nodes.iter().flat_map(names_of)))?.to_owned())
}

/// The same for a group. Records have a managed node group under its Auto Scaling group's name.
async fn recorded_group(session: &Session, records: &[Retirement], name: String) -> Result<String> {
    if records.iter().any(|record| record.status.group.as_ref() == Some(&name)) {
        return Ok(name);
    }
    known_pools::require_bare_name(session, &name).await?;
    let mut groups = last_sweep(&session.cluster).await?.into_iter().flat_map(|fleet| fleet.groups);
    Ok(groups.find(|group| group.node_group.as_ref() == Some(&name)).map_or(name, |group| group.name))
}

#[derive(serde::Serialize)]
struct HistoryReport<'a> {
    #[serde(flatten)]
    history: &'a HistoryTable,
    summary: Summary,
}

/// Returns the history of the filtered pod's workload, since a Deployment's new pod has another name than the old one.
async fn predecessors(
    session: &Session,
    records: &[Retirement],
    filter: &Filter,
    now: Timestamp,
) -> Option<HistoryTable> {
    let name = filter.pod.as_ref()?;
    let pods = match name.namespace.as_str() {
        ANY_NAMESPACE => session.cluster.all_pods().await,
        namespace => session.cluster.pods_in(namespace).await,
    };
    let pod = pods.ok()?.into_iter().find(|pod| is_meant(name, &pod.name.namespace, &pod.name.name))?;
    let workload = Some(ObjectName::new(&pod.name.namespace, pod.owner?.name));
    Some(HistoryTable::of(records, &Filter { pod: None, workload, ..filter.clone() }, now))
        .filter(|it| !it.pods.is_empty())
}

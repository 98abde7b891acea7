//! What happens inside a trial's bed.

use std::{
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    record::{Entry, RetirementStatus},
};
use offramp_sandbox::{
    Pace, Sandbox,
    hosts::{Hosts, is_in_bed},
    identity::{CLUSTER, arn},
    kubernetes::{ControlPlane, Controllers},
    sync::{PATIENCE, until},
    traffic::{Cause, Census, Client, Drainer, Findings, RETIRING_GROUP, Service, Tally, Trial, Workload},
};
use offramp_sim::account::{Interruption, ScalingGroup};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::bench::{
    nth::{Nth, Settings},
    roll::ROLLS,
};

/// As the stack's schedule has it.
const SWEEP_PAUSE: Duration = Duration::from_secs(60);
/// A soak is judged more often, to keep its trial short.
const SWEEP_PAUSE_IN_SOAK: Duration = Duration::from_secs(10);
/// Requests go on for this long after the last change.
const AFTERMATH: Duration = Duration::from_secs(3);
/// A bad image is watched for at least this long, so that pods that have moved get to crash.
const TIME_TO_CRASH: Duration = Duration::from_secs(60);
/// A voluntary retirement has this long to back out of a bad image.
const TIME_TO_BACK_OUT: Duration = Duration::from_secs(480);

pub async fn run(trial: Trial) -> Result<()> {
    let findings = if is_in_bed() {
        let plane = Arc::new(ControlPlane::start(Controllers::ForRealHosts).await?);
        let s = &Sandbox::start(plane, Pace::Real).await?;
        measure(s, &trial).await.inspect_err(|_| eprintln!("{}", s.report()))?
    } else {
        tokio::task::spawn_blocking(move || trial.run()).await??
    };
    println!("{}", serde_json::to_string(&findings)?);
    Ok(())
}

async fn measure(s: &Sandbox, trial: &Trial) -> Result<Findings> {
    s.switch_intake(matches!(trial.drainer, Drainer::Offramp(_)));
    s.skip_root_certificates();
    if has_soak(trial) {
        s.sweeper.set("OFFRAMP_NOTIFY_TOPIC_ARN", &arn("sns", "operators"));
    }
    let (_, (old, services)) = tokio::try_join!(s.install(""), set_up(s, &trial.workloads))?;
    let _nth = match &trial.drainer {
        Drainer::Nth(_, program) => Some(Nth::start(s, program, Settings::Defaults).await?),
        _ => None,
    };
    let census = Census::start(s.api.clone()).await?;
    let clients: Vec<_> = services.into_iter().map(Client::start).collect();
    let start = Instant::now();
    retire_and_watch(s, trial, &old, &census).await?;
    let seconds = start.elapsed().as_secs_f64();
    sleep(AFTERMATH).await;

    let (node, old_node_runs) = (s.node_name(&old), s.is_running(&old));
    let service = |&workload| Service {
        workload,
        requests: Tally::default(),
        fewest_ready: census.fewest_ready(workload),
        has_crashed: census.has_crashed(workload),
        stayed: if old_node_runs { census.stayed_on(workload, &node) } else { 0 },
        on_old_node: if old_node_runs { census.serving_on(workload, &node) } else { 0 },
    };
    let mut services: Vec<_> = trial.workloads.iter().map(service).collect();
    let record = s.retirement(&old).await?.unwrap_or_default();
    let tallies = try_join_all(clients.into_iter().map(Client::finish)).await?;
    let mut timeline = census.changes();
    timeline
        .extend(record.timeline.iter().map(|entry| format!("{} {}", entry.at.strftime("%T"), entry.message)));
    for (service, (tally, failures)) in services.iter_mut().zip(tallies) {
        service.requests = tally;
        timeline
            .extend(failures.iter().map(|failure| format!("{failure}, from {}", service.workload.name())));
    }
    timeline.sort();
    Ok(Findings {
        services,
        seconds,
        old_node_runs,
        outcome: ending(&record).and_then(|entry| entry.outcome),
        message: ending(&record).map_or(&record.message, |entry| &entry.message).clone(),
        roll_phase: roll_phase(s).await?,
        group_size: s.account.read(|account| {
            let running = account.members_of(RETIRING_GROUP).filter(|it| it.instance.state.is_up());
            (account.groups[RETIRING_GROUP].group.desired, running.count())
        }),
        notifications: s.aws.published(),
        timeline: timeline.join("\n"),
        report: s.report(),
    })
}

/// A cause that has been given up goes back to the queue, so only the timeline keeps that outcome.
fn ending(record: &RetirementStatus) -> Option<&Entry> {
    record.timeline.iter().find(|entry| entry.outcome.is_some())
}

fn has_soak(trial: &Trial) -> bool {
    trial.workloads.contains(&Workload::CrashInSoak)
}

async fn roll_phase(s: &Sandbox) -> Result<Option<String>> {
    Ok(s.api.list(ROLLS).await?.first().and_then(|roll| roll["status"]["phase"].as_str()).map(Into::into))
}

fn hosts(s: &Sandbox) -> Result<&Hosts> {
    s.nodes.hosts.as_ref().context("the sandbox has no real hosts")
}

/// Starts a node that stays and one that will go. Returns the second, and the address of each workload's Service.
async fn set_up(s: &Sandbox, workloads: &[Workload]) -> Result<(InstanceId, Vec<Ipv4Addr>)> {
    let [staying, old] = ["staying", RETIRING_GROUP].map(|name| {
        s.account.edit(|account| account.add_group(ScalingGroup::attached(name, CLUSTER, 1)).remove(0))
    });
    s.nodes_settled().await?;
    let (staying_node, old_node) = (s.node_name(&staying), s.node_name(&old));
    hosts(s)?.route_services_through(&staying_node).await?;

    // Cordons place the pods, so that no rule in their templates holds them there later.
    cordon(s, &old_node, true).await?;
    let mut services = Vec::new();
    for workload in workloads {
        let service = s.api.create(workload.service()).await?;
        services.push(service["spec"]["clusterIP"].as_str().context("no cluster IP")?.parse()?);
        s.api.create(workload.owner(&old_node)).await?;
    }
    let elsewhere: usize = workloads.iter().map(|workload| workload.replicas_elsewhere()).sum();
    until("the pods of the node that stays", async || {
        Ok((s.pods_on(&staying).await?.len() == elsewhere).then_some(()))
    })
    .await?;
    cordon(s, &staying_node, true).await?;
    cordon(s, &old_node, false).await?;
    for workload in workloads {
        s.api.patch(&workload.owner_path(), json!({"spec": {"replicas": workload.replicas()}})).await?;
    }
    for workload in workloads {
        s.ready_pods(&workload.name(), workload.replicas()).await?;
        if let Some(pdb) = workload.pdb() {
            s.add_pdb(pdb, workload.replicas()).await?;
        }
    }
    ensure!(s.pods_on(&staying).await?.len() == elsewhere, "a pod began on the wrong node");
    cordon(s, &staying_node, false).await?;
    try_join_all(services.iter().copied().map(Client::warm_up)).await?;
    Ok((old, services))
}

/// Returns once the node controller's taint has followed.
async fn cordon(s: &Sandbox, node: &str, cordoned: bool) -> Result<()> {
    let path = format!("/api/v1/nodes/{node}");
    s.api.patch(&path, json!({"spec": {"unschedulable": cordoned}})).await?;
    until(&format!("the taints of {node}"), async || {
        Ok((s.api.get(&path).await?["spec"]["taints"].is_array() == cordoned).then_some(()))
    })
    .await
}

/// Sound workloads are watched until they have moved. On a bad image a drain may rightly never end, so the watch does.
async fn retire_and_watch(s: &Sandbox, trial: &Trial, old: &InstanceId, census: &Census) -> Result<()> {
    let node = s.node_name(old);
    let is_over = async || match trial.drainer {
        _ if has_soak(trial) => Ok(matches!(roll_phase(s).await?.as_deref(), Some("Halted" | "Succeeded"))),
        Drainer::Offramp(_) => {
            anyhow::Ok(s.retirement(old).await?.is_some_and(|record| ending(&record).is_some()))
        }
        // NTH only drains, and leaves the instance to AWS.
        Drainer::Nth(Cause::Health, _) => Ok(s.pods_on(old).await?.is_empty()),
        _ => Ok(!s.is_running(old)),
    };
    let is_sound = trial.workloads.iter().all(|workload| workload.crashes_after().is_none());
    let retirement = async {
        retire(s, trial, old).await?;
        loop {
            hosts(s)?.running()?;
            let is_at_rest = |it: &Workload| match is_sound {
                true => census.has_left(*it, &node),
                false => !s.is_running(old) || census.serving_on(*it, &node) == it.replicas(),
            };
            if is_over().await? && trial.workloads.iter().all(is_at_rest) {
                return anyhow::Ok(());
            }
            sleep(Duration::from_millis(500)).await;
        }
    };
    if is_sound {
        return timeout(PATIENCE * 2, retirement).await.context("the workloads did not move in time")?;
    }
    let can_back_out = matches!(trial.drainer, Drainer::Offramp(cause) if cause.is_voluntary());
    let limit = if can_back_out { TIME_TO_BACK_OUT } else { TIME_TO_CRASH };
    tokio::join!(timeout(limit, retirement), sleep(TIME_TO_CRASH)).0.unwrap_or(Ok(()))
}

async fn retire(s: &Sandbox, trial: &Trial, old: &InstanceId) -> Result<()> {
    let drainer = &trial.drainer;
    let (Drainer::Offramp(cause) | Drainer::Nth(cause, _)) = drainer else {
        s.kubectl(&format!("drain {} --ignore-daemonsets", s.node_name(old))).await?.exiting(0)?;
        return Ok(s.account.edit(|account| account.terminate_instance(old))?);
    };
    match cause {
        Cause::Hook => s.account.edit(|account| account.terminate_member(old, true))?,
        Cause::Spot => s.account.edit(|account| account.interrupt(old, Interruption::Spot)),
        Cause::Health => {
            let (ids, at) = ([old.clone()], Timestamp::now() + SignedDuration::from_hours(14 * 24));
            s.account.edit(|account| account.schedule_event(&ids, "instance-retirement", at));
        }
        Cause::Roll => {
            s.account.edit(|account| account.publish_template_version(RETIRING_GROUP));
            let stage = if has_soak(trial) { " --stage 1,soak=30m" } else { "" };
            s.offramp(&format!("roll {RETIRING_GROUP}{stage} --yes --no-wait")).await?.exiting(0)?;
        }
    }
    if matches!(drainer, Drainer::Offramp(_)) {
        s.keep_sweeping(if has_soak(trial) { SWEEP_PAUSE_IN_SOAK } else { SWEEP_PAUSE });
    }
    Ok(())
}

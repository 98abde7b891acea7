//! Sweeps of a large cluster: plain, with a long history, and with a Roll for every group.

use std::time::{Duration, Instant};

use anyhow::Result;
use offramp_core::{InstanceId, Timestamp, record::PastRetirement};
use offramp_sandbox::Sandbox;
use serde_json::json;

use super::{
    create_all,
    figures::{MIB, at_most, heading, show},
    fleet::Fleet,
    profile::{Meter, show_calls},
    roll::{ROLLS, roll_of},
};

const GROUP_SIZE: usize = 25;

pub async fn run(s: &Sandbox, runs: usize, shrink: usize) -> Result<()> {
    let mut fleet = Fleet::new(s, GROUP_SIZE, 0..10);
    fleet.grow_to(500 / shrink).await?;
    let (small_seconds, small_memory) = plain(&fleet, runs).await?;
    with_history(s, runs, 20_000 / shrink, small_seconds).await?;
    fleet.grow_to(5000 / shrink).await?;
    let (seconds, memory) = plain(&fleet, runs).await?;
    at_most("seconds", seconds, 8.0);
    at_most("peak MiB resident", memory, 100.0);
    at_most("time, for ten times the nodes", seconds / small_seconds, 10.0);
    at_most("memory, for ten times the nodes", memory / small_memory, 10.0);
    fleet.first_eviction(None, runs).await?;
    with_rolls(&fleet).await
}

async fn timed_sweep(s: &Sandbox) -> Result<f64> {
    let start = Instant::now();
    s.sweep().await?;
    Ok(start.elapsed().as_secs_f64())
}

/// Returns the median time and the peak memory of a sweep that reads every pod.
async fn plain(fleet: &Fleet<'_>, runs: usize) -> Result<(f64, f64)> {
    let (s, nodes) = (fleet.s, fleet.busy.len());
    heading(&format!("sweep: {nodes} nodes and {} pods", nodes * fleet.pods.len()));
    let mut figures = (0.0, 0.0);
    for (mode, what) in [("Ignore", "by default"), ("Report", "looking for empty nodes")] {
        s.set_policy(json!({"empty": {"mode": mode}})).await?;
        s.sweeper.go_cold();
        let (mut times, mut counts, meter) = (Vec::new(), Vec::new(), Meter::start(s));
        for _ in 0..runs {
            let (audit, calls) = (s.plane.audit(), s.aws.calls().len());
            times.push(timed_sweep(s).await?);
            let requests = audit.requests()?;
            let for_pods = requests.iter().filter(|request| request.uri.contains("/pods"));
            let writes =
                requests.iter().filter(|request| request.is_write() && !request.uri.contains("/leases"));
            counts.push(format!(
                "{} requests to Kubernetes ({} for pods, {} writes beside its lease), {} to AWS",
                requests.len(),
                for_pods.count(),
                writes.count(),
                s.aws.calls().len() - calls
            ));
        }
        figures = (show(what, "s", times), s.sweeper.usage().latest_memory as f64 / MIB);
        println!("    {:.1} MiB", figures.1);
        println!("    processor seconds of the {runs} sweeps: {}", meter.processor_seconds(s));
        for (index, counts) in counts.iter().enumerate() {
            println!("    the process's sweep {}: {counts}", index + 1);
        }
    }
    Ok(figures)
}

async fn with_history(s: &Sandbox, runs: usize, records: usize, seconds_without: f64) -> Result<()> {
    heading(&format!("sweep: the same, with {records} past retirements"));
    let now = Timestamp::now();
    let record = |number| {
        let labels = json!({PastRetirement::HOUR_LABEL: PastRetirement::hour_of(now).to_string()});
        json!({
            "apiVersion": "offramp.internal/v1", "kind": "PastRetirement",
            "metadata": {"name": format!("past-{number}"), "labels": labels},
            "spec": {"instance": InstanceId::numbered(1), "status": {"outcome": "Drained", "finishedAt": now}},
        })
    };
    create_all(s, (0..records).map(record)).await?;
    s.sweeper.go_cold();
    let mut times = Vec::new();
    for _ in 0..runs {
        times.push(timed_sweep(s).await?);
    }
    at_most(
        "times the sweep without them",
        show("looking for empty nodes", "s", times) / seconds_without,
        1.2,
    );
    Ok(())
}

async fn with_rolls(fleet: &Fleet<'_>) -> Result<()> {
    let (s, groups) = (fleet.s, fleet.groups);
    heading(&format!("sweep: {groups} groups, each with a new Roll, and 100 ms added to each AWS call"));
    let names: Vec<_> = (1..=groups).map(|number| format!("group-{number}")).collect();
    s.account.edit(|account| names.iter().for_each(|name| account.publish_template_version(name)));
    create_all(s, names.iter().map(|name| roll_of(name))).await?;
    s.set_policy(json!({"empty": {"mode": "Ignore"}})).await?;
    s.aws.delay(Duration::from_millis(100));
    s.sweeper.go_cold();

    let (meter, audit, calls) = (Meter::start(s), s.plane.audit(), s.aws.calls().len());
    let seconds = timed_sweep(s).await?;
    let memory = s.sweeper.usage().latest_memory as f64 / MIB;
    meter.show(s, "with the work that it started", &audit.requests()?);
    show_calls(&s.aws.calls()[calls..]);
    let rolls = s.api.list(ROLLS).await?;
    at_most(
        "Rolls left to the next sweep",
        rolls.iter().filter(|roll| roll["status"]["total"].is_null()).count() as f64,
        0.0,
    );
    at_most("seconds", seconds, 15.0);
    at_most("peak MiB resident", memory, 100.0);
    Ok(())
}

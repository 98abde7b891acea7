//! Sweeps of a large cluster: plain, with a day's finished records, and with a Roll for every group.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use offramp_core::InstanceId;
use offramp_sandbox::Sandbox;
use serde_json::json;

use super::{
    copies::create_alike,
    create_all,
    figures::{MIB, at_most, heading, show},
    objects,
    profile::{Meter, show_calls},
    roll::{ROLLS, roll_of},
};

const PODS_A_RECORD: usize = 100;
/// Pods are listed only when something needs them, as `empty.mode` does.
const KINDS: [(&str, &str); 2] = [("Ignore", "by default"), ("Report", "listing every pod")];

/// The median seconds of each of [`KINDS`].
pub struct Times([f64; 2]);

pub async fn plain(s: &Sandbox, runs: usize) -> Result<Times> {
    let share = s.sweeper.share().context("the sweeper has a whole core")?;
    heading(&format!("sweep: with {} MB, and so {:.2} of a core", share.memory_mb, share.cores()));
    let times = each_kind(s, runs).await?;
    at_most("seconds", times.0[1], 20.0);
    at_most(
        "peak MiB resident",
        s.sweeper.usage().peak_memory as f64 / MIB,
        f64::from(share.memory_mb) / 2.0,
    );
    Ok(times)
}

pub async fn add_records(s: &Sandbox, count: usize) -> Result<()> {
    heading(&format!("From here on, there are {count} finished Retirements of {PODS_A_RECORD} pods each"));
    let gone = (1_000_000..).take(count).map(|number| [InstanceId::numbered(number).to_string()]);
    let size = create_alike(s, gone, |[id]| objects::finished_retirement(id, PODS_A_RECORD)).await?;
    println!("    In kB: Retirement {:.1}", size as f64 / 1000.0);
    Ok(())
}

pub async fn with_records(s: &Sandbox, runs: usize, without: &Times) -> Result<()> {
    heading("sweep: with those records");
    let with = each_kind(s, runs).await?;
    for (index, (_, what)) in KINDS.into_iter().enumerate() {
        at_most(&format!("times one with none, {what}"), with.0[index] / without.0[index], 1.5);
    }
    Ok(())
}

async fn timed_sweep(s: &Sandbox) -> Result<f64> {
    let start = Instant::now();
    s.sweep().await?;
    Ok(start.elapsed().as_secs_f64())
}

async fn each_kind(s: &Sandbox, runs: usize) -> Result<Times> {
    let mut medians = [0.0; 2];
    for (median, (mode, what)) in medians.iter_mut().zip(KINDS) {
        s.set_policy(json!({"empty": {"mode": mode}})).await?;
        s.sweeper.go_cold();
        let (mut times, meter, audit) = (Vec::new(), Meter::start(s), s.plane.audit());
        let (calls, logged) = (s.aws.calls().len(), s.sweeper.log().len());
        for _ in 0..runs {
            times.push(timed_sweep(s).await?);
        }
        // A sweep that gives up on a read would look fast.
        let complaint = s.sweeper.log().split_off(logged).into_iter().find(|line| line.contains("\"fault\""));
        *median = show(what, "s", times);
        if let Some(complaint) = complaint {
            println!("    It was not whole, and counts as never ending: {complaint}");
            *median = f64::INFINITY;
        }
        show(&format!("{what}, peak resident"), "MiB", [s.sweeper.usage().latest_memory as f64 / MIB]);
        meter.show(s, &format!("{runs} sweeps"), &audit.requests()?);
        show_calls(&s.aws.calls()[calls..]);
    }
    s.set_policy(json!({"empty": null})).await?;
    Ok(Times(medians))
}

/// It starts replacements, so it comes last on its cluster.
pub async fn with_rolls(s: &Sandbox) -> Result<()> {
    let names: Vec<_> = s.account.read(|account| account.groups.keys().cloned().collect());
    heading(&format!(
        "sweep: {} groups, each with a new Roll, and 100 ms added to each AWS call",
        names.len()
    ));
    s.account.edit(|account| names.iter().for_each(|name| account.publish_template_version(name)));
    create_all(s, names.iter().map(|name| roll_of(name))).await?;
    s.aws.delay(Duration::from_millis(100));
    s.sweeper.go_cold();

    let (meter, audit, calls) = (Meter::start(s), s.plane.audit(), s.aws.calls().len());
    show("one sweep", "s", [timed_sweep(s).await?]);
    show("peak resident", "MiB", [s.sweeper.usage().latest_memory as f64 / MIB]);
    meter.show(s, "with the work that it started", &audit.requests()?);
    show_calls(&s.aws.calls()[calls..]);
    let unstarted = s.api.list(ROLLS).await?.iter().filter(|roll| roll["status"]["total"].is_null()).count();
    at_most("Rolls left to the next sweep", unstarted as f64, 0.0);
    Ok(())
}

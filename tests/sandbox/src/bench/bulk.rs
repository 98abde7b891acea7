//! Work on hundreds of instances at once, counted in calls to AWS.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use offramp_core::{Timestamp, minutes};
use offramp_sandbox::{RETIREMENTS, aws::Call, kubernetes::Request, sync::until};
use serde_json::{Value, json};

use super::{
    figures::{at_most, heading, show},
    fleet::Fleet,
    profile::{Meter, show_calls, show_requests},
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const CALLS_A_SECOND: u32 = 20;
const CALLS_A_NODE: f64 = 7.5;
/// The calls to EC2 and Auto Scaling that one node cannot do without. Under throttling they set the floor.
const LEAST_CALLS_A_NODE: f64 = 4.0;

fn last_answered(requests: &[Request], verb: &str) -> Option<Timestamp> {
    let of_records = requests.iter().filter(|it| it.verb == verb && it.uri.contains("/retirements"));
    of_records.map(|it| it.answered_at).max()
}

pub async fn health_event(fleet: &Fleet<'_>, count: usize) -> Result<()> {
    let s = fleet.s;
    heading(&format!("health: one event that names {count} instances"));
    // What follows the notice is a replacement's work, and is measured elsewhere.
    s.set_policy(json!({"paused": true})).await?;
    let (ids, calls, start) = (&fleet.busy[..count], s.aws.calls().len(), Instant::now());
    let (events, audit, sent_at) = (s.events.sent(), s.plane.audit(), Timestamp::now());
    let due = Timestamp::now() + minutes(14 * 24 * 60);
    s.account.edit(|account| account.schedule_event(ids, "instance-retirement", due));
    until("the event", async || Ok((s.events.sent() > events).then_some(()))).await?;
    s.idle().await?;
    let (until_idle, requests) = (start.elapsed(), audit.requests()?);
    let last_created = last_answered(&requests, "create").context("no Retirement was created")?;
    show("until each has its Retirement", "s", [last_created.duration_since(sent_at).as_secs_f64()]);
    show("until the queues are empty", "s", [until_idle.as_secs_f64()]);
    show_requests("Offramp", &requests);
    let calls = s.aws.calls().split_off(calls);
    show_calls(&calls);
    at_most("instances with no record", (count - s.api.list(RETIREMENTS).await?.len()) as f64, 0.0);
    at_most("calls to AWS an instance", calls.len() as f64 / count as f64, 0.1);

    // Whatever the event has left to the next sweep is part of its cost.
    s.sweep().await?;
    s.idle().await?;
    let requests = audit.requests()?;
    let last_stored = last_answered(&requests, "update").context("no Retirement was stored")?;
    show("until each says why it waits", "s", [last_stored.duration_since(sent_at).as_secs_f64()]);
    show_requests("with the next sweep", &requests);
    let says_why = |record: &&Value| record["status"]["blockers"][0]["reason"] == "Paused";
    let explained = s.api.list(RETIREMENTS).await?.iter().filter(says_why).count();
    at_most("records that do not say why they wait", (count - explained) as f64, 0.0);
    s.account.edit(|account| account.machines.values_mut().for_each(|machine| machine.scheduled.clear()));
    s.api.delete(RETIREMENTS).await?;
    s.set_policy(json!({"paused": false})).await
}

pub async fn empty_nodes(fleet: &mut Fleet<'_>, count: usize) -> Result<()> {
    let s = fleet.s;
    heading(&format!("empty: {count} empty nodes among {}, under throttling", fleet.busy.len() + count));
    let empty = fleet.add(count, 0..1).await?;
    s.set_policy(json!({"empty": {"mode": "Act", "after": "0s", "minAge": "0s", "maxPerSweep": 500}}))
        .await?;
    s.aws.throttle("autoscaling", 40, CALLS_A_SECOND);
    s.aws.throttle("ec2", 100, CALLS_A_SECOND);

    let (start, calls) = (Instant::now(), s.aws.calls().len());
    let (meter, audit) = (Meter::start(s), s.plane.audit());
    let left = || {
        s.account
            .read(|account| empty.iter().filter(|id| account.machines[*id].instance.state.is_up()).count())
    };
    for sweep in 1..=12 {
        if let Err(error) = s.sweep().await {
            println!("    {error:#}");
        }
        let next = start + SWEEP_INTERVAL * sweep;
        until("the next sweep", async || Ok((left() == 0 || Instant::now() >= next).then_some(()))).await?;
        println!("    after sweep {sweep}, at {} s: {} left", start.elapsed().as_secs(), left());
        if left() == 0 {
            break;
        }
    }
    let seconds = show("until all are gone", "s", [start.elapsed().as_secs_f64()]);
    s.set_policy(json!({"empty": {"mode": "Ignore"}})).await?;
    s.idle().await?;
    meter.show(s, "until the queues are empty", &audit.requests()?);
    let calls = s.aws.calls().split_off(calls);
    show_calls(&calls);
    let is_limited =
        |call: &&Call| call.action.starts_with("ec2:") || call.action.starts_with("autoscaling:");
    show(
        "of them to EC2 and Auto Scaling",
        "calls a node",
        [calls.iter().filter(is_limited).count() as f64 / count as f64],
    );
    at_most("calls to AWS a node", calls.len() as f64 / count as f64, CALLS_A_NODE);
    at_most(
        "times the floor that 4 calls a node set",
        seconds / (count as f64 * LEAST_CALLS_A_NODE / f64::from(CALLS_A_SECOND)),
        1.5,
    );
    at_most("empty nodes left", left() as f64, 0.0);
    at_most("busy nodes lost", fleet.busy.iter().filter(|id| !s.is_running(id)).count() as f64, 0.0);

    // So that the next measurement does not pay for this one.
    for service in ["autoscaling", "ec2"] {
        s.aws.throttle(service, u32::MAX, u32::MAX);
    }
    for id in &empty {
        fleet.delete_pods(id).await?;
    }
    s.api.delete(RETIREMENTS).await
}

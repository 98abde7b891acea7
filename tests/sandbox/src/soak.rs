//! Many retirements of mixed causes, while functions are killed and the API server restarts.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use fastrand::Rng;
use offramp_core::{
    InstanceId, SignedDuration, Timestamp, aws::HookResult, kubernetes::annotations::RETIRE_ANNOTATION,
};
use offramp_sandbox::{
    Pace, RETIREMENTS, Sandbox,
    identity::CLUSTER,
    kubernetes::{ControlPlane, Controllers, READY_AFTER_MS, STOP_AFTER_MS},
    sync::{until, until_within},
    workloads::App,
};
use offramp_sim::account::{Ending, Interruption, ScalingGroup};
use serde_json::json;
use tokio::time::sleep;

const GROUPS: [&str; 4] = ["a", "b", "c", "d"];
/// How long the faults go on after the last cause.
const AFTERMATH: Duration = Duration::from_secs(60);
const LIMIT: Duration = Duration::from_secs(900);

#[derive(clap::Args)]
pub struct Options {
    /// How many nodes to retire
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(4..=2000))]
    retirements: u32,
    /// Fixes the causes and the pauses between faults, but not how the processes interleave
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

pub async fn run(options: Options) -> Result<()> {
    let s = &Sandbox::start(Arc::new(ControlPlane::start(Controllers::On).await?), Pace::Quick).await?;
    // Quick queues would otherwise spend a message's tries fifteen times as fast as SQS does.
    s.events.set_max_receives(30 * 15);
    s.wake_ups.set_max_receives(13 * 15);
    let result = soak(s, &options).await;
    if result.is_err() {
        println!("{}", s.report());
        for record in
            s.api.list(RETIREMENTS).await?.iter().filter(|record| record["status"]["outcome"] != "Drained")
        {
            println!("--- {}\n{}", record["metadata"]["name"], record["status"]);
        }
    }
    result
}

async fn soak(s: &Sandbox, options: &Options) -> Result<()> {
    let size = options.retirements.div_ceil(GROUPS.len() as u32);
    let mut ids = populate(s, size).await?;
    let (mut random, start) = (Rng::with_seed(options.seed), Timestamp::now());
    random.shuffle(&mut ids);
    s.keep_sweeping(Duration::from_secs(3));

    let (killer, restarter) = (random.fork(), random.fork());
    let mut restarts = 0;
    let work = async {
        for id in &ids {
            retire(s, id, &mut random).await?;
            sleep(Duration::from_millis(random.u64(..1200))).await;
        }
        sleep(AFTERMATH).await;
        anyhow::Ok(())
    };
    tokio::select! {
        result = work => result?,
        result = restart_api_server(s, restarter, &mut restarts) => result?,
        () = kill_functions(s, killer) => {}
    }
    // The last restart may have been cut short.
    s.plane.stop_api_server()?;
    s.plane.start_api_server().await?;

    let running = || ids.iter().filter(|id| s.is_running(id)).count();
    println!("The faults have stopped, with {} instances still to go.", running());
    until_within(LIMIT, "every instance to go", async || Ok((running() == 0).then_some(()))).await?;
    until_within(LIMIT, "every retirement to finish", async || {
        let records = s.api.list(RETIREMENTS).await?;
        Ok(records.iter().all(|record| record["status"]["phase"] == "Finished").then_some(()))
    })
    .await?;
    s.idle().await?;
    s.sweep().await?;
    let kills: usize = s.functions().iter().map(|function| function.usage().killed).sum();
    println!(
        "{} retirements in {} s with seed {}: {kills} invocations killed, {restarts} API server restarts.",
        ids.len(),
        Timestamp::now().duration_since(start).as_secs(),
        options.seed
    );
    ensure!(kills > 0 && restarts > 0, "the run was too short for its faults");
    check(s, size).await
}

async fn populate(s: &Sandbox, size: u32) -> Result<Vec<InstanceId>> {
    s.install("").await?;
    s.set_policy(json!({"budget": {"nodes": "50%", "maxNodes": 30}, "drain": {"settleTime": "2s"}})).await?;
    let (mut ids, replicas) = (Vec::new(), size as usize * 2);
    for name in GROUPS {
        // Half of the groups are at their maximum, which a replacement must lift and lower again.
        ids.extend(
            s.add_group(ScalingGroup::attached(name, CLUSTER, size).limited(1, maximum(name, size))).await?,
        );
        let app =
            App::new(name).only_in(name).annotated(READY_AFTER_MS, "300").annotated(STOP_AFTER_MS, "700");
        s.api.create(app.deployment(replicas)).await?;
        s.add_pdb(app.pdb(json!({"maxUnavailable": "20%"})), replicas).await?;
    }
    Ok(ids)
}

fn maximum(group: &str, size: u32) -> u32 {
    if GROUPS[..2].contains(&group) { size } else { size * 2 }
}

async fn retire(s: &Sandbox, id: &InstanceId, random: &mut Rng) -> Result<()> {
    match random.u8(..4) {
        0 => s.account.edit(|account| account.terminate_member(id, false))?,
        1 => s.account.edit(|account| account.interrupt(id, Interruption::Spot)),
        2 => {
            let (ids, at) = ([id.clone()], Timestamp::now() + SignedDuration::from_hours(14 * 24));
            s.account.edit(|account| account.schedule_event(&ids, "instance-retirement", at));
        }
        _ => {
            let path = format!("/api/v1/nodes/{}", s.node_name(id));
            let patch = json!({"metadata": {"annotations": {RETIRE_ANNOTATION: "soak"}}});
            until("the API server", async || Ok(s.api.patch(&path, patch.clone()).await.ok())).await?;
        }
    }
    Ok(())
}

async fn kill_functions(s: &Sandbox, mut random: Rng) {
    loop {
        sleep(Duration::from_millis(random.u64(..5000))).await;
        s.functions()[random.usize(..3)].kill();
    }
}

async fn restart_api_server(s: &Sandbox, mut random: Rng, restarts: &mut u32) -> Result<()> {
    loop {
        sleep(Duration::from_secs(random.u64(20..60))).await;
        s.plane.stop_api_server()?;
        *restarts += 1;
        s.plane.start_api_server().await?;
    }
}

async fn check(s: &Sandbox, size: u32) -> Result<()> {
    let endings = s.account.read(|account| account.ended_actions.clone());
    let unanswered =
        endings.iter().filter(|(_, end)| !matches!(end, Ending::Answered(HookResult::Continue, _)));
    let waiting =
        s.account.read(|account| account.actions().map(|action| action.instance.to_string()).collect());
    let resized = GROUPS.into_iter().filter_map(|name| {
        let (desired, max, launches) = s.capacity(name);
        ((desired, max, launches) != (size, maximum(name, size), size as usize)).then(|| {
            format!("{name}: desired {desired}, maximum {max}, {launches} launches for {size} retirements")
        })
    });
    let marked =
        s.marked_nodes().await?.into_iter().map(|node| format!("{} {}", node["metadata"], node["spec"]));
    let findings: [(&str, Vec<String>); 6] = [
        ("pods that went down with their machine", s.kubelet.casualties().into_iter().collect()),
        (
            "hooks that ended without CONTINUE",
            unanswered.map(|(a, end)| format!("{}: {end:?}", a.instance)).collect(),
        ),
        ("hooks that still wait", waiting),
        ("dead letters", [s.events.dead_letters(), s.wake_ups.dead_letters()].concat()),
        ("nodes left cordoned, tainted or marked", marked.collect()),
        ("groups that are not as they were", resized.collect()),
    ];
    println!("{} hooks fired.", endings.len());
    for (what, found) in &findings {
        println!("{:4} {what}", found.len());
        found.iter().for_each(|finding| println!("       {finding}"));
    }
    ensure!(findings.iter().all(|(_, found)| found.is_empty()), "the soak failed");
    Ok(())
}

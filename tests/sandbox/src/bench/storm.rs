//! Spot notices for half of a cluster at once.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use offramp_core::InstanceId;
use offramp_sandbox::{Sandbox, kubernetes::Request};

use super::{
    drainers::{Drainer, Notice, Race},
    drains::show_memory,
    figures::{at_most, heading, seconds_between, show},
    production::{self, PODS_TO_MOVE},
    profile::{Meter, show_requests},
};

/// In seconds from the notices, but for the count of pods.
struct Round {
    all_cordoned: f64,
    half_moving: f64,
    all_moving: f64,
    last_pod_gone: f64,
    pods_left: f64,
}

pub async fn storms(runs: usize, shrink: usize) -> Result<()> {
    heading("storm: spot notices at once for half of the nodes, with no successor for any pod");
    let mut rounds = Vec::new();
    for _ in 0..runs {
        let (s, ids) = &production::start(400 / shrink).await?;
        rounds.push(round(s, &ids[..ids.len() / 2]).await.inspect_err(|_| println!("{}", s.report()))?);
    }
    let of_each = |figure: fn(&Round) -> f64| rounds.iter().map(figure);
    let cordoned = show("every node is cordoned", "s", of_each(|round| round.all_cordoned));
    show("half are moving a pod", "s", of_each(|round| round.half_moving));
    let moving = show("every node is moving a pod", "s", of_each(|round| round.all_moving));
    show("the last pod is gone, after its PDB held it", "s", of_each(|round| round.last_pod_gone));
    at_most("seconds until all are cordoned and moving", cordoned.max(moving), 10.0);
    at_most("pods that outlived their deadline", of_each(|round| round.pods_left).sum(), 0.0);
    Ok(())
}

async fn round(s: &Sandbox, ids: &[InstanceId]) -> Result<Round> {
    let _kubelet = s.kubelet.run();
    let mut node_of_pod = BTreeMap::new();
    for pod in s.api.list("/api/v1/pods?resourceVersion=0").await? {
        let text = |pointer| pod.pointer(pointer).and_then(|it| it.as_str()).unwrap_or_default().to_owned();
        node_of_pod.insert(text("/metadata/name"), text("/spec/nodeName"));
    }
    let (race, meter) = (Race::new(s, Notice::Spot)?, Meter::start(s));
    let run = race.run(Drainer::Offramp, ids, ids.len() * PODS_TO_MOVE).await?;
    meter.show(s, "until the last pod is gone", &run.requests);
    show_memory(s);
    ensure!(
        s.events.dead_letters().is_empty() && s.wake_ups.dead_letters().is_empty(),
        "a message was dead-lettered"
    );

    // By node, when the first such request had succeeded, from the soonest to the latest.
    let firsts = |node_of: &dyn Fn(&Request) -> Option<String>| {
        let mut first = BTreeMap::new();
        for request in run.requests.iter().filter(|request| request.code() < 300) {
            if let Some(node) = node_of(request) {
                first.entry(node).or_insert(seconds_between(run.started_at, request.answered_at));
            }
        }
        let mut times =
            Vec::from_iter(ids.iter().map(|id| *first.get(&s.node_name(id)).unwrap_or(&f64::INFINITY)));
        times.sort_by(f64::total_cmp);
        times
    };
    let cordons =
        firsts(&|it| Some(it.uri.strip_prefix("/api/v1/nodes/").filter(|_| it.is_write())?.to_owned()));
    // A pod is moving once it is evicted, or detached so that its successor starts.
    let moves = firsts(&|it| {
        let (_, pod) = it.uri.split_once("/pods/").filter(|_| it.is_write())?;
        node_of_pod.get(pod.split(['/', '?']).next()?).cloned()
    });
    let (last, all_moving) = (ids.len() - 1, moves[ids.len() - 1]);
    let until_then = run.requests.partition_point(|it| seconds_between(run.started_at, it.at) <= all_moving);
    show_requests("until all are moving", &run.requests[..until_then]);
    Ok(Round {
        all_cordoned: cordons[last],
        half_moving: moves[last / 2],
        all_moving,
        last_pod_gone: run.seconds,
        pods_left: run.pods_left as f64,
    })
}

//! How fast nodes drain.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use offramp_core::InstanceId;
use offramp_sandbox::{
    Sandbox,
    kubernetes::{HOLD, READY_AFTER_MS},
    workloads::{App, DEPLOYMENTS, PDBS},
};
use serde_json::json;

use super::{
    create_all,
    drainers::{Drainer, Notice, Race, Run},
    figures::{MIB, at_least, at_most, heading, seconds_between, show},
    nth::Settings,
    profile::show_requests,
};

/// Lets the controllers finish with the set-up, so that it is not charged to whoever drains next.
pub async fn calm_down() {
    tokio::time::sleep(Duration::from_millis(500)).await;
}

/// A new group whose nodes each hold this many Ready pods with no controller, which all allow their eviction.
pub async fn fill(s: &Sandbox, app: &App, nodes: usize, pods: usize) -> Result<Vec<InstanceId>> {
    let ids = s.add_attached_group(app.name(), nodes.try_into()?).await?;
    let app = &app.clone().plainly_evicted();
    let pods_of = |id| (0..pods).map(move |index| app.pod(&format!("{id}-{index}"), &s.node_name(id)));
    create_all(s, ids.iter().flat_map(pods_of)).await?;
    s.ready_pods(app.name(), nodes * pods).await?;
    Ok(ids)
}

/// Who Offramp and the tight loop are compared with.
#[derive(Clone, Copy)]
pub enum Peers<'a> {
    KubectlAnd { nth: Option<&'a Path> },
    None,
}

struct Results<'a>(Vec<(Drainer<'a>, Vec<Run>)>);

/// The drainers take turns, after a round that warms up. A rate limit sets the time of kubectl and of NTH with its
/// defaults, so they run once.
async fn compare<'a>(
    s: &Sandbox,
    peers: Peers<'a>,
    runs: usize,
    pods: usize,
    set_up: impl AsyncFn(&str) -> Result<InstanceId>,
) -> Result<Results<'a>> {
    let drainers = match peers {
        Peers::KubectlAnd { nth } => [Drainer::offramp_and_floor(nth), vec![Drainer::Kubectl]].concat(),
        Peers::None => Drainer::offramp_and_floor(None),
    };
    let race = Race::new(s, Notice::TerminateHook)?;
    let mut results: Vec<_> = drainers.into_iter().map(|drainer| (drainer, Vec::new())).collect();
    for round in 0..=runs {
        for (place, (drainer, results)) in results.iter_mut().enumerate() {
            let takes_part = match drainer {
                Drainer::Kubectl | Drainer::Nth(_, Settings::Defaults) => round == runs,
                Drainer::Nth(_, Settings::Tuned) => round > 0,
                Drainer::Offramp | Drainer::TightLoop => true,
            };
            if !takes_part {
                continue;
            }
            let id = set_up(&format!("run-{round}-{place}")).await?;
            let _running = race.ready(*drainer).await?;
            calm_down().await;
            let run = race.run(*drainer, std::slice::from_ref(&id), pods).await?;
            ensure!(run.pods_left == 0, "{} left {} pods", drainer.name(), run.pods_left);
            results.extend((round > 0).then_some(run));
            if *drainer == Drainer::Offramp {
                s.hook_answer(&id).await?;
            } else if drainer.reads_events() {
                // NTH goes on asking after each pod, which is not measured.
                s.account.edit(|account| account.terminate_instance(&id))?;
            }
        }
    }
    Ok(Results(results))
}

impl Results<'_> {
    /// Returns Offramp's requests as a multiple of kubectl's, if that ran.
    fn show(&self, most_times_floor: f64, least_times_kubectl: f64) -> Option<f64> {
        let column = |unit: &str, of: fn(&Run) -> f64| -> Vec<_> {
            self.0
                .iter()
                .map(|(drainer, runs)| (*drainer, show(drainer.name(), unit, runs.iter().map(of))))
                .collect()
        };
        let (seconds, requests) =
            (column("s", |run| run.seconds), column("requests", |run| run.requests.len() as f64));
        column("ms to the first eviction", |run| {
            let first = run.requests.iter().filter(|it| it.evicts().is_some()).map(|it| it.at).min();
            first.map_or(f64::NAN, |at| seconds_between(run.started_at, at) * 1000.0)
        });
        let of = |column: &[(Drainer, f64)], is_it: fn(Drainer) -> bool| {
            column.iter().find(|it| is_it(it.0)).map(|it| it.1)
        };
        let (offramp, (_, runs)) = (seconds.first()?.1, self.0.first()?);
        show_requests("Offramp", &runs.last()?.requests);
        at_most("times the floor", offramp / of(&seconds, |it| it == Drainer::TightLoop)?, most_times_floor);
        if let Some(tuned) = of(&seconds, |it| it.is_tuned_nth()) {
            at_least("times faster than tuned NTH", tuned / offramp, 1.0);
        }
        at_least(
            "times faster than kubectl drain",
            of(&seconds, |it| it == Drainer::Kubectl)? / offramp,
            least_times_kubectl,
        );
        Some(requests.first()?.1 / of(&requests, |it| it == Drainer::Kubectl)?)
    }
}

pub async fn many_pods(s: &Sandbox, peers: Peers<'_>, runs: usize) -> Result<()> {
    heading("pods: 110 pods, no PDB");
    let set_up = async |name: &str| Ok(fill(s, &App::new(name), 1, 110).await?.remove(0));
    compare(s, peers, runs, 110, set_up).await?.show(1.3, 8.0);
    show_memory(s);
    Ok(())
}

pub async fn under_pdb(s: &Sandbox, peers: Peers<'_>, runs: usize) -> Result<()> {
    heading("pdb: 5 pods under maxUnavailable: 1, replacements Ready after 1 s");
    s.add_attached_group("spare", 1).await?;
    let set_up = async |name: &str| {
        s.api.delete(DEPLOYMENTS).await?;
        s.api.delete(PDBS).await?;
        let id = s.add_attached_group(&format!("pdb-{name}"), 1).await?.remove(0);
        let app =
            s.deploy_on(&id, App::new(&format!("pdb-{name}")).annotated(READY_AFTER_MS, "1000"), 5).await?;
        s.add_pdb(app.pdb(json!({"maxUnavailable": 1})), 5).await?;
        Ok(id)
    };
    if let Some(times_kubectls_requests) = compare(s, peers, runs, 5, set_up).await?.show(1.15, 4.0) {
        at_most("times kubectl's requests", times_kubectls_requests, 2.0);
    }
    Ok(())
}

pub async fn last_pod_to_continue(s: &Sandbox, runs: usize) -> Result<()> {
    heading("continue: from the last pod's end to CONTINUE");
    let mut waits = Vec::new();
    for id in &fill(s, &App::new("held").annotated(HOLD, ""), runs + 1, 1).await? {
        let pod = format!("{id}-0");
        s.account.edit(|account| account.terminate_member(id, true))?;
        s.stopping_pod(&pod).await?;
        calm_down().await;
        s.release(&pod).await?;
        let (_, answered_at) = s.hook_answer(id).await?;
        let node = s.node_name(id);
        let gone =
            s.kubelet.departures().into_iter().find(|pod| pod.node == node).context("the pod is not gone")?;
        waits.push(seconds_between(gone.gone_at, answered_at) * 1000.0);
    }
    at_most("milliseconds", show("Offramp", "ms", waits.split_off(1)), 250.0);
    Ok(())
}

pub fn show_memory(s: &Sandbox) {
    for function in [&s.intake, &s.worker] {
        at_most(
            &format!("{}, peak MiB resident", function.name()),
            function.usage().peak_memory as f64 / MIB,
            40.0,
        );
    }
}

//! The commands that only read, and the exporter, on a large cluster.

use std::{collections::BTreeSet, time::Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use offramp_sandbox::{
    Sandbox, free_port,
    kubernetes::{Request, User},
    sync::until,
};

use super::{
    figures::{at_most, heading, show},
    profile::{Meter, show_requests},
};

const SCRAPES: usize = 30;

async fn seconds_of<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    let start = Instant::now();
    work.await?;
    Ok(start.elapsed().as_secs_f64())
}

pub async fn exporter(s: &Sandbox, runs: usize) -> Result<()> {
    heading(&format!("exporter: {SCRAPES} scrapes at once"));
    let address = format!("127.0.0.1:{}", free_port()?);
    let _exporter = s.start_offramp(User::Administrator, &format!("exporter --listen {address}"))?;
    let client = reqwest::Client::builder().no_proxy().build()?;
    let get = async |path: &str| {
        anyhow::Ok(
            client.get(format!("http://{address}/{path}")).send().await?.error_for_status()?.text().await?,
        )
    };
    until("the exporter", async || Ok(get("healthz").await.ok())).await?;
    ensure!(get("metrics").await?.contains("offramp_unreadable_objects 0"), "a record cannot be read");
    let (mut one, mut all) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        one.push(seconds_of(get("metrics")).await?);
        all.push(seconds_of(try_join_all((0..SCRAPES).map(|_| get("metrics")))).await?);
    }
    let one = show("one", "s", one);
    at_most("times one scrape", show("all", "s", all) / one, 2.0);
    Ok(())
}

pub async fn commands(s: &Sandbox, node: &str, runs: usize) -> Result<()> {
    heading("reads: each command, beside a plain `kubectl get` of each collection that it lists");
    for command in ["check", "status", "history", &format!("explain {node}"), "roll group-1 --all --dry-run"]
    {
        let name = command.split(' ').next().unwrap_or_default();
        let (mut own, mut kubectl) = (Vec::new(), Vec::new());
        for run in 0..runs {
            let (meter, audit) = (Meter::start(s), s.plane.audit());
            own.push(seconds_of(async { s.offramp(command).await?.exiting(0) }).await?);
            let requests = audit.requests()?;
            if run == 0 {
                println!("    {name}, others' processor seconds: {}", meter.processor_seconds(s));
                show_requests(name, &requests);
            }
            let mut seconds = 0.0;
            for list in BTreeSet::from_iter(requests.iter().filter_map(same_list_by_kubectl)) {
                seconds += seconds_of(async { s.kubectl(&list).await?.exiting(0) }).await?;
            }
            kubectl.push(seconds);
        }
        let ratio = show(name, "s", own) / show("kubectl", "s", kubectl);
        at_most(&format!("{name}, times kubectl"), ratio, 2.0);
    }
    Ok(())
}

/// Returns kubectl's arguments for the list that this request is a page of.
fn same_list_by_kubectl(request: &Request) -> Option<String> {
    let (path, query) =
        request.uri.split_once('?').filter(|_| request.verb == "list" && request.code() == 200)?;
    let scope = match path.rsplit('/').collect::<Vec<_>>()[..] {
        [resource, namespace, "namespaces", ..] => format!("{resource} --namespace={namespace}"),
        [resource, ..] => format!("{resource} --all-namespaces"),
        [] => return None,
    };
    let flags = form_urlencoded::parse(query.as_bytes()).filter_map(|(name, value)| match &*name {
        "fieldSelector" => Some(format!(" --field-selector={value}")),
        "labelSelector" => Some(format!(" --selector={value}")),
        _ => None,
    });
    Some(format!("get {scope}{}", String::from_iter(flags)))
}

//! `offramp exporter`: Prometheus metrics. It keeps nothing, so a restart changes no value.

mod metrics;

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use metrics::Reading;
use offramp_core::Timestamp;
use offramp_engine::Cluster;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::Mutex,
};

use crate::{
    connection::{Connection, Session, sweeps::last_sweep},
    exit::{Exit, Problem},
    terminal::Terminal,
};

#[derive(clap::Args)]
#[command(after_help = "Needs only the role offramp-exporter. In a pod it uses its service account.")]
pub struct Args {
    /// Where to serve /metrics, such as :9090 for every interface
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9090", value_parser = address)]
    listen: Addresses,

    #[command(flatten)]
    connection: Connection,
}

/// The addresses to listen on. The first that can be bound is used.
#[derive(Clone)]
struct Addresses(Vec<SocketAddr>);

fn address(text: &str) -> Result<Addresses, &'static str> {
    let candidates = match text.rsplit_once(':') {
        // The first takes IPv4 too, and fails only on a host without IPv6.
        Some(("", port)) => vec![format!("[::]:{port}"), format!("0.0.0.0:{port}")],
        Some(("localhost", port)) => vec![format!("127.0.0.1:{port}")],
        _ => vec![text.to_owned()],
    };
    let parsed: Result<_, _> = candidates.iter().map(|it| it.parse()).collect();
    parsed.map(Addresses).map_err(|_| "write it like 127.0.0.1:9090 or :9090")
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    let listener = TcpListener::bind(&args.listen.0[..]).await.map_err(|error| {
        Problem::failure(
            format!("cannot listen on {}: {error}", args.listen.0[0]),
            "choose another address with --listen",
        )
    })?;
    terminal.note(terminal.notes().text(format!("Serving http://{}/metrics", listener.local_addr()?)));
    let routes = Router::new().route("/metrics", get(scrape)).route("/healthz", get(|| async { "ok\n" }));
    // As a container's first process, it would otherwise ignore the signal.
    let mut stop = signal(SignalKind::terminate())?;
    axum::serve(listener, routes.with_state(Arc::new(Mutex::new(session))))
        .with_graceful_shutdown(async move { _ = stop.recv().await })
        .await
        .context("cannot serve")?;
    Ok(Exit::Fine)
}

/// Answers a scrape, one at a time so that they cannot pile up on the API server. A failed read fails the scrape, since
/// zeros would look healthy.
async fn scrape(State(session): State<Arc<Mutex<Session>>>) -> Response {
    let text = async { anyhow::Ok(read(&*session.lock().await).await?.encode()?) };
    match text.await {
        Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(error) => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("cannot read the cluster: {error:#}\n")).into_response()
        }
    }
}

async fn read(session: &Session) -> offramp_engine::Result<Reading> {
    let cluster = &session.cluster;
    // The totals come before the records, which add whatever is newer.
    let fleet = last_sweep(&session.cluster).await?;
    let (records, rolls, pauses, policy) =
        futures::try_join!(cluster.retirements(), cluster.rolls(), cluster.pauses(), cluster.policy())?;
    Ok(Reading { fleet, records, rolls, pauses, policy, now: Timestamp::now() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_port_is_every_interface_of_both_families() {
        let read = |text| address(text).map(|it| Vec::from_iter(it.0.iter().map(ToString::to_string)));
        assert_eq!(read(":9090").unwrap(), ["[::]:9090", "0.0.0.0:9090"]);
        assert_eq!(read("[::1]:9090").unwrap(), ["[::1]:9090"]);
        assert_eq!(read("localhost:9090").unwrap(), ["127.0.0.1:9090"]);
        assert!(read(":metrics").is_err());
    }
}

//! `offramp exporter`: Prometheus metrics. It keeps nothing, so a restart changes no value.

mod metrics;

use std::{net::SocketAddr, sync::Arc, time::Instant};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use futures::TryFutureExt;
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
    axum::serve(listener, routes.with_state(Arc::new((session, Scrapes::default()))))
        .with_graceful_shutdown(async move { _ = stop.recv().await })
        .await
        .context("cannot serve")?;
    Ok(Exit::Fine)
}

/// The metrics as text, or why the cluster could not be read.
type Scrape = Result<String, String>;

/// The last answer, and when it was ready. It is locked during a read, so scrapes cannot pile up on the API server.
#[derive(Default)]
struct Scrapes(Mutex<Option<(Instant, Scrape)>>);

impl Scrapes {
    /// Returns the answer of the read that is under way, or else of `read`.
    async fn share(&self, read: impl Future<Output = Scrape>) -> Scrape {
        let (asked_at, mut last) = (Instant::now(), self.0.lock().await);
        match &*last {
            Some((ready_at, answer)) if *ready_at > asked_at => answer.clone(),
            _ => {
                let answer = read.await;
                *last = Some((Instant::now(), answer.clone()));
                answer
            }
        }
    }
}

/// Answers a scrape. A failed read fails it, since zeros would look healthy.
async fn scrape(State(state): State<Arc<(Session, Scrapes)>>) -> Response {
    let (session, scrapes) = &*state;
    let text = async { anyhow::Ok(read(session).await?.encode()?) };
    match scrapes.share(text.map_err(|error| format!("cannot read the cluster: {error:#}\n"))).await {
        Ok(text) => ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why).into_response(),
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

    #[tokio::test]
    async fn scrapes_at_once_share_a_read_and_a_later_one_reads_again() {
        let scrapes = &Scrapes::default();
        let scrape = |number: usize| {
            scrapes.share(async move {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
                if number == 0 { Err("down".to_owned()) } else { Ok(number.to_string()) }
            })
        };
        assert_eq!(futures::future::join_all((0..30).map(scrape)).await, vec![Err("down".to_owned()); 30]);
        assert_eq!(futures::future::join_all((1..31).map(scrape)).await, vec![Ok("1".to_owned()); 30]);
    }

    #[test]
    fn a_bare_port_is_every_interface_of_both_families() {
        let read = |text| address(text).map(|it| Vec::from_iter(it.0.iter().map(ToString::to_string)));
        assert_eq!(read(":9090").unwrap(), ["[::]:9090", "0.0.0.0:9090"]);
        assert_eq!(read("[::1]:9090").unwrap(), ["[::1]:9090"]);
        assert_eq!(read("localhost:9090").unwrap(), ["127.0.0.1:9090"]);
        assert!(read(":metrics").is_err());
    }
}

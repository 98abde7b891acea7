//! Sends requests to a Service at a steady rate, each on a new connection, and counts those that fail.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    ops::Range,
    time::Duration,
};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpSocket,
    sync::oneshot,
    task::{JoinHandle, JoinSet},
    time::{Instant, MissedTickBehavior, interval, timeout},
};

use crate::{hosts::CLIENT, sync::until};

const PAUSE: Duration = Duration::from_millis(50);
/// Long, so that a busy machine fails no request. A connection stays with the pod that it was first sent to, so
/// waiting saves none.
const TIME_TO_ANSWER: Duration = Duration::from_secs(20);
/// Each is used once for a Service. conntrack would send a second use to the same pod, even if that is gone.
const PORTS: Range<u16> = 33_000..65_000;
const WARM_UP_PORTS: Range<u16> = 2_000..14_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub sent: usize,
    pub failed: usize,
    /// In seconds: the longest time in which every request failed.
    pub longest_gap: f64,
}

impl Tally {
    /// From the second at which each request was sent and whether it was answered, in order.
    fn of(requests: &[(f64, bool)], end: f64) -> Self {
        let (mut tally, mut failing_since) = (Self { sent: requests.len(), ..Self::default() }, None);
        for &(at, answered) in requests.iter().chain(&[(end, true)]) {
            if !answered {
                tally.failed += 1;
                failing_since.get_or_insert(at);
            } else if let Some(since) = failing_since.take() {
                tally.longest_gap = tally.longest_gap.max(at - since);
            }
        }
        tally
    }
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |sum, next| Self {
            sent: sum.sent + next.sent,
            failed: sum.failed + next.failed,
            longest_gap: sum.longest_gap.max(next.longest_gap),
        })
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gap = if self.failed > 0 { format!(", {:.1} s", self.longest_gap) } else { String::new() };
        f.pad(&format!("{}/{}{gap}", self.failed, self.sent))
    }
}

pub struct Client {
    stop: oneshot::Sender<()>,
    tally: JoinHandle<(Tally, Vec<String>)>,
}

impl Client {
    /// Waits until the Service answers many requests in a row, and so kube-proxy and each pod are ready.
    pub async fn warm_up(service: Ipv4Addr) -> Result<()> {
        let mut ports = WARM_UP_PORTS;
        until(&format!("answers from the Service at {service}"), async || {
            for port in ports.by_ref().take(30) {
                if request(service, port).await.is_err() {
                    return Ok(None);
                }
            }
            Ok(Some(()))
        })
        .await
    }

    pub fn start(service: Ipv4Addr) -> Self {
        let (stop, mut stopped) = oneshot::channel();
        let tally = tokio::spawn(async move {
            let (start, mut ticks, mut requests) = (Instant::now(), interval(PAUSE), JoinSet::new());
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            for port in PORTS {
                tokio::select! {
                    _ = ticks.tick() => {}
                    _ = &mut stopped => break,
                }
                let at = start.elapsed().as_secs_f64();
                requests.spawn(async move { (at, Timestamp::now(), request(service, port).await) });
            }
            let end = start.elapsed().as_secs_f64();
            let mut requests = requests.join_all().await;
            requests.sort_by(|a, b| a.0.total_cmp(&b.0));
            let failure = |(_, at, result): &(_, Timestamp, Result<()>)| {
                Some(format!("{} {}", at.strftime("%T"), result.as_ref().err()?))
            };
            let mut failures: Vec<_> = requests.iter().filter_map(failure).collect();
            failures.dedup();
            let answers: Vec<_> = requests.iter().map(|(at, _, result)| (*at, result.is_ok())).collect();
            (Tally::of(&answers, end), failures)
        });
        Self { stop, tally }
    }

    /// Stops sending at once. The result waits for the open requests, and lists when and how requests failed.
    pub fn finish(self) -> impl Future<Output = Result<(Tally, Vec<String>)>> {
        drop(self.stop);
        async { Ok(self.tally.await?) }
    }
}

async fn request(service: Ipv4Addr, port: u16) -> Result<()> {
    timeout(TIME_TO_ANSWER, exchange(service, port)).await?
}

async fn exchange(service: Ipv4Addr, port: u16) -> Result<()> {
    let socket = TcpSocket::new_v4()?;
    // The clients of other Services use the same ports.
    socket.set_reuseaddr(true)?;
    socket.bind(SocketAddr::from((CLIENT, port)))?;
    let mut stream = socket.connect(SocketAddr::from((service, 80))).await?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).await?;
    ensure!(answer.starts_with(b"HTTP/1.0 200"), "no answer");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_lasts_from_a_failure_to_the_next_answer_or_the_end() {
        let requests = [(0.0, true), (9.0, true), (10.0, false), (11.0, false), (12.0, true), (13.0, false)];
        assert_eq!(Tally::of(&requests[..2], 10.0), Tally { sent: 2, failed: 0, longest_gap: 0.0 });
        assert_eq!(Tally::of(&requests, 14.0), Tally { sent: 6, failed: 3, longest_gap: 2.0 });
        assert_eq!(Tally::of(&requests, 18.0).longest_gap, 5.0);
    }
}

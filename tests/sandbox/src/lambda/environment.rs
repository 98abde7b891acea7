//! One execution environment: a process, and the Runtime API that it talks to.

use std::{process::Stdio, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail};
use axum::{
    Router,
    extract::State,
    http::StatusCode,
    response::IntoResponse,
    routing::{get, post},
};
use jiff::Timestamp;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader},
    process::{Child, Command},
    sync::{Mutex, mpsc},
};

use crate::{
    identity::arn,
    sync::{Task, lock, serve},
};

pub type Log = Arc<std::sync::Mutex<Vec<String>>>;

struct Invocation {
    payload: String,
    deadline: Timestamp,
}

/// What the process tells the Runtime API.
enum Report {
    Waiting,
    Response(String),
    Error(String),
}

struct Runtime {
    function_arn: String,
    invocations: Mutex<mpsc::UnboundedReceiver<Invocation>>,
    reports: mpsc::UnboundedSender<Report>,
}

pub struct Environment {
    process: Child,
    invocations: mpsc::UnboundedSender<Invocation>,
    reports: mpsc::UnboundedReceiver<Report>,
    readers: Vec<tokio::task::JoinHandle<()>>,
    _server: Task,
}

impl Environment {
    /// Returns once the process asks for its first invocation.
    pub async fn start(name: &str, mut command: Command, log: &Log) -> Result<Self> {
        let (invocations, inbox) = mpsc::unbounded_channel();
        let (outbox, reports) = mpsc::unbounded_channel();
        let function_arn = arn("lambda", &format!("function:{name}"));
        let router = Router::new()
            .route("/2018-06-01/runtime/invocation/next", get(next))
            .route("/2018-06-01/runtime/invocation/{id}/response", post(response))
            .route("/2018-06-01/runtime/invocation/{id}/error", post(error))
            .route("/2018-06-01/runtime/init/error", post(error))
            .with_state(Arc::new(Runtime { function_arn, invocations: inbox.into(), reports: outbox }));
        let (address, server) = serve(router).await?;
        command.env("AWS_LAMBDA_RUNTIME_API", address.to_string());
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
        let readers = [
            process.stdout.take().map(|output| tokio::spawn(keep_lines(output, log.clone()))),
            process.stderr.take().map(|output| tokio::spawn(keep_lines(output, log.clone()))),
        ];
        let readers = readers.into_iter().flatten().collect();
        let mut environment = Self { process, invocations, reports, readers, _server: server };
        match environment.next_report().await? {
            Report::Waiting => Ok(environment),
            Report::Response(text) | Report::Error(text) => bail!("it did not start: {text}"),
        }
    }

    /// The outer error means that the environment is lost; the inner one is the handler's.
    pub async fn invoke(&mut self, payload: String, timeout: Duration) -> Result<Result<String>> {
        let _ = self.invocations.send(Invocation { payload, deadline: Timestamp::now() + timeout });
        let answer = async {
            loop {
                match self.next_report().await? {
                    Report::Waiting => {}
                    Report::Response(text) => return Ok(Ok(text)),
                    Report::Error(text) => return Ok(Err(anyhow!("{text}"))),
                }
            }
        };
        tokio::time::timeout(timeout, answer).await.map_err(|_| anyhow!("it timed out after {timeout:?}"))?
    }

    async fn next_report(&mut self) -> Result<Report> {
        tokio::select! {
            biased;
            Some(report) = self.reports.recv() => Ok(report),
            status = self.process.wait() => {
                // Its last words say why.
                futures::future::join_all(self.readers.drain(..)).await;
                bail!("it ended with {}", status?)
            }
        }
    }

    pub fn process_id(&self) -> Option<u32> {
        self.process.id()
    }

    /// The most memory that the process has had resident, in bytes. Only Linux tells.
    pub fn peak_memory(&self) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()?)).ok()?;
        let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(kibibytes.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    }
}

async fn keep_lines(output: impl AsyncRead + Unpin, log: Log) {
    let mut lines = BufReader::new(output).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        lock(&log).push(line);
    }
}

async fn next(State(runtime): State<Arc<Runtime>>) -> Result<impl IntoResponse, StatusCode> {
    let _ = runtime.reports.send(Report::Waiting);
    let invocation = runtime.invocations.lock().await.recv().await.ok_or(StatusCode::GONE)?;
    let headers = [
        ("lambda-runtime-aws-request-id", format!("{:032x}", fastrand::u128(..))),
        ("lambda-runtime-deadline-ms", invocation.deadline.as_millisecond().to_string()),
        ("lambda-runtime-invoked-function-arn", runtime.function_arn.clone()),
        ("content-type", "application/json".into()),
    ];
    Ok((headers, invocation.payload))
}

async fn response(State(runtime): State<Arc<Runtime>>, body: String) -> StatusCode {
    let _ = runtime.reports.send(Report::Response(body));
    StatusCode::ACCEPTED
}

async fn error(State(runtime): State<Arc<Runtime>>, body: String) -> StatusCode {
    let _ = runtime.reports.send(Report::Error(body));
    StatusCode::ACCEPTED
}

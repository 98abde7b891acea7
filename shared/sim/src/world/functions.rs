//! Lambda: the real engine as intake, worker and sweeper, in processes that stay warm and can die.

use std::{fmt, sync::Arc};

use futures::future::join_all;
use offramp_core::{
    SignedDuration, Timestamp,
    record::{Entry, Retirement, notification::Notification, wake::WakeUp},
    seconds,
};
use offramp_engine::{ApiError, Clock, Engine, Handled, MessageError, Observer, Sweep};
use tokio::sync::Notify;

use crate::{Actor, Journal, Line, Message};

/// How long before Lambda's time limit the engine is told to be done.
const MARGIN: SignedDuration = seconds(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Function {
    Intake,
    Worker,
    Sweeper,
}

impl Function {
    pub fn time_limit(self) -> SignedDuration {
        match self {
            Self::Intake => seconds(20),
            Self::Worker => seconds(60),
            Self::Sweeper => seconds(55),
        }
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Intake => "intake",
            Self::Worker => "worker",
            Self::Sweeper => "sweeper",
        })
    }
}

/// One execution environment. It runs one invocation at a time.
#[derive(Debug)]
pub struct Process {
    pub function: Function,
    pub name: String,
    killed: Notify,
}

impl Process {
    pub(super) fn new(function: Function, serial: usize) -> Self {
        Self { function, name: format!("{function}-{serial}"), killed: Notify::new() }
    }

    /// Drops its invocation where it stands. Its messages come back after their visibility timeout.
    pub fn kill(&self) {
        self.killed.notify_one();
    }
}

pub(super) struct Environment {
    pub(super) process: Arc<Process>,
    pub(super) engine: Engine,
    pub(super) skew: SignedDuration,
}

/// What became of one delivery of one message.
#[derive(Debug)]
pub struct Receipt {
    pub at: Timestamp,
    pub function: Function,
    pub message: Message,
    pub result: Result<Handled, MessageError>,
}

pub(super) enum Output {
    Batch(Vec<Receipt>),
    Sweep(Result<Box<Sweep>, ApiError>),
    Requests(Vec<Message>, Vec<Notification>),
    Killed,
    TimedOut,
}

pub(super) struct Invocation {
    pub(super) environment: Environment,
    pub(super) took: SignedDuration,
    pub(super) output: Output,
}

impl Environment {
    pub(super) async fn invoke(self, batch: Vec<Message>, clock: Clock) -> Invocation {
        let started_at = clock.now();
        let limit = started_at + self.process.function.time_limit();
        let output = tokio::select! {
            biased;
            () = self.process.killed.notified() => Output::Killed,
            output = self.work(batch, limit + self.skew - MARGIN, clock) => output,
            () = clock.sleep_until(limit) => Output::TimedOut,
        };
        Invocation { environment: self, took: clock.now().duration_since(started_at), output }
    }

    async fn work(&self, batch: Vec<Message>, until: Timestamp, clock: Clock) -> Output {
        let function = self.process.function;
        if batch.is_empty() {
            return Output::Sweep(self.engine.sweep(until).await.map(Box::new));
        }
        if function == Function::Sweeper {
            let requests: Vec<_> =
                batch.iter().filter_map(|message| WakeUp::decode(&message.body).ok()).collect();
            return Output::Requests(batch, self.engine.take_requests(&requests, until).await);
        }
        let take = |message: Message| async move {
            let result = match function {
                Function::Intake => self.engine.take_event(&message.body, until).await,
                _ => self.engine.take_wake_up(&message.body, until).await,
            };
            Receipt { at: clock.now(), function, message, result }
        };
        Output::Batch(join_all(batch.into_iter().map(take)).await)
    }
}

/// Copies the timelines' entries into the journal.
pub(super) struct Scribe {
    pub(super) journal: Journal,
    pub(super) clock: Clock,
}

impl Observer for Scribe {
    fn happened(&self, retirement: &Retirement, entry: &Entry) {
        self.journal.push(|| Line {
            at: self.clock.now(),
            actor: Actor::Offramp,
            instance: Some(retirement.instance.clone()),
            entry: Some(entry.kind),
            effect: None,
            text: entry.message.clone(),
        });
    }
}

//! The loop that moves a world: it delivers events, starts invocations, and sleeps until something is due.

use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use offramp_core::{SignedDuration, Timestamp, minutes};
use offramp_engine::{Clock, Disposition, Engine, Handled, MessageError, Parts};

use super::{
    Function, Process, Receipt, World,
    functions::{Environment, Invocation, Output, Scribe},
};
use crate::{Actor, Message, Queue, account::AccountState};

fn queue_of(account: &mut AccountState, function: Function) -> &mut Queue {
    match function {
        Function::Intake => &mut account.event_queue,
        Function::Worker => &mut account.wake_queue,
        Function::Sweeper => &mut account.sweep_queue,
    }
}

impl World {
    pub async fn run_for(&mut self, duration: SignedDuration) {
        self.run_until(duration, |_| false).await;
    }

    /// Runs until the test holds, which is tried whenever something has changed. False if the limit came first.
    pub async fn run_until(&mut self, limit: SignedDuration, mut done: impl FnMut(&Self) -> bool) -> bool {
        let end = self.now() + limit;
        loop {
            self.sync();
            self.deliver_events();
            if done(self) {
                return true;
            }
            if self.now() >= end {
                return false;
            }
            let due = [
                self.feed(Function::Intake),
                self.feed(Function::Worker),
                self.schedule_sweep(),
                self.feed(Function::Sweeper),
            ];
            let finished = tokio::select! {
                biased;
                Some(invocation) = self.running.next() => Some(invocation),
                () = self.account.changed() => None,
                () = self.cluster.changed() => None,
                () = self.clock.sleep_until(due.into_iter().flatten().fold(end, Timestamp::min)) => None,
            };
            if let Some(invocation) = finished {
                self.conclude(invocation);
            }
        }
    }

    fn deliver_events(&mut self) {
        let now = self.now();
        for event in self.account.take_events() {
            for delay in (self.courier)(&event) {
                self.account.edit_aside(|account| account.event_queue.send(event.to_string(), delay, now));
            }
        }
    }

    /// Starts as many batches as there are messages and room for, and says when to look again.
    fn feed(&mut self, function: Function) -> Option<Timestamp> {
        let (now, most) = (self.now(), self.batch_size);
        // The stack limits the sweep queue's mapping to two.
        let concurrency =
            if function == Function::Sweeper { self.concurrency.min(2) } else { self.concurrency };
        while self.busy.iter().filter(|process| process.function == function).count() < concurrency {
            let (batch, next) = self.account.edit_aside(|account| {
                let queue = queue_of(account, function);
                (queue.receive(most, now), queue.next_visible())
            });
            if batch.is_empty() {
                return next;
            }
            self.start(function, batch);
        }
        None
    }

    fn schedule_sweep(&mut self) -> Option<Timestamp> {
        if self.next_sweep? <= self.now() {
            self.next_sweep = Some(self.now() + minutes(1));
            self.start(Function::Sweeper, Vec::new());
        }
        self.next_sweep
    }

    fn start(&mut self, function: Function, batch: Vec<Message>) {
        let warm = self.warm.iter().rposition(|environment| environment.process.function == function);
        let environment = match warm {
            Some(index) => self.warm.remove(index),
            None => self.cold_start(function),
        };
        self.busy.push(environment.process.clone());
        self.running.push(environment.invoke(batch, self.clock).boxed_local());
    }

    fn cold_start(&mut self, function: Function) -> Environment {
        self.started += 1;
        let process = Arc::new(Process::new(function, self.started));
        let (cluster, cloud) = (self.wiring)(&process);
        let skew = (self.skew)(&process);
        let engine = Engine::new(Parts {
            cluster,
            cloud,
            observer: Arc::new(Scribe { journal: self.journal.clone(), clock: self.clock }),
            scope: self.scope.clone(),
            clock: match self.clock {
                Clock::Virtual { date, origin } => Clock::Virtual { date: date + skew, origin },
                Clock::System => Clock::System,
            },
            identity: process.name.clone(),
        });
        Environment { process, engine, skew }
    }

    fn conclude(&mut self, Invocation { environment, took, output }: Invocation) {
        let process = environment.process.clone();
        self.busy.retain(|other| other.name != process.name);
        *self.billed.entry(process.function).or_default() += took;
        match output {
            Output::Killed => return self.remark(format_args!("{} is killed", process.name)),
            Output::TimedOut => {
                self.timeouts += 1;
                return self.remark(format_args!("{} runs out of time", process.name));
            }
            Output::Batch(receipts) => receipts.into_iter().for_each(|receipt| self.acknowledge(receipt)),
            Output::Requests(batch, notifications) => {
                self.account
                    .edit_aside(|account| batch.iter().for_each(|it| account.sweep_queue.delete(it.id)));
                self.notifications.extend(notifications);
            }
            Output::Sweep(Ok(sweep)) => {
                self.summary = Some(sweep.summary);
                self.notifications.extend(sweep.notifications);
            }
            Output::Sweep(Err(fault)) => self.remark(format_args!("the sweep fails: {fault}")),
        }
        self.warm.push(environment);
    }

    fn acknowledge(&mut self, receipt: Receipt) {
        let Receipt { function, message, result, .. } = &receipt;
        if result.is_ok() {
            self.account.edit_aside(|account| queue_of(account, *function).delete(message.id));
        }
        match result {
            Ok(Handled::Irrelevant(why)) => self.remark(format_args!("{function} skips a message: {why}")),
            Ok(Handled::Notices(notices)) => {
                for (instance, disposition) in notices {
                    let (verb, why) = match disposition {
                        Disposition::Taken => continue,
                        Disposition::Deferred(why) => ("passes on", why),
                        Disposition::Ignored(why) | Disposition::Unprotected(why) => ("ignores", why),
                    };
                    let text = format_args!("{function} {verb} a notice: {why}");
                    self.journal.note(self.now(), Actor::Lambda, Some(instance), text);
                }
            }
            Ok(_) => {}
            Err(MessageError::Malformed(why)) => {
                self.remark(format_args!("{function} refuses a message: {why}"))
            }
            Err(MessageError::Retry(fault)) => {
                self.remark(format_args!("{function} fails a message: {fault}"))
            }
        }
        self.receipts.push(receipt);
    }

    fn remark(&self, text: std::fmt::Arguments) {
        self.journal.note(self.now(), Actor::Lambda, None, text);
    }
}

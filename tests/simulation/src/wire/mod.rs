//! What lies between one process and the world. It delays calls, puts faults into them, and shows each write to
//! the referee at the instant before it takes effect.

mod digest;
mod ports;
mod served;
mod served_pod;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

pub(crate) use digest::{Digest, hash};
use offramp_core::{SignedDuration, Timestamp, kubernetes::Pod, minutes, seconds};
use offramp_engine::{Api, ApiError, ApiErrorKind, Clock, Listing, Result};
use offramp_sim::{Account, Actor, Journal, Kube, cluster::Behaviour, world::Process};

use self::served::Served;
use crate::{
    Call, InjectedFault, Rule,
    faults::Request,
    referee::{Referee, Truth, Write},
};

const CALL_TIME_LIMIT: SignedDuration = seconds(5);

/// What all wires of one simulation share.
pub(crate) struct Exchange {
    pub clock: Clock,
    pub journal: Journal,
    pub account: Arc<Account>,
    pub cluster: Arc<Kube>,
    pub state: Mutex<ExchangeState>,
}

pub(crate) struct ExchangeState {
    pub rules: Vec<Rule>,
    pub seed: u64,
    /// How often each call was made, by the hash of its name and subject.
    pub counts: BTreeMap<u64, u64>,
    pub digest: Digest,
    pub referee: Referee,
    /// Kept only along with the journal.
    pub log: Vec<Call>,
    pub calls: usize,
    pub writes: usize,
    pub faults: usize,
    /// Copies of the account, each with its revision and the time from which it was true.
    pub past: VecDeque<(Timestamp, u64, Arc<Account>)>,
    /// By node, what the API server's cache last held.
    pub cached_pods: BTreeMap<String, Listing<Pod>>,
}

impl Exchange {
    pub fn state(&self) -> MutexGuard<'_, ExchangeState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn with_truth<T>(&self, look: impl FnOnce(&mut Referee, &Truth) -> T) -> T {
        self.account.read(|account| {
            self.cluster.read(|cluster| look(&mut self.state().referee, &Truth { account, cluster }))
        })
    }

    /// Keeps a copy of the account as it is, if any read may be stale.
    pub fn remember(&self) {
        let (state, now, revision) = (&mut *self.state(), self.clock.now(), self.account.revision());
        let wanted = state.rules.iter().any(|rule| matches!(rule.fault, InjectedFault::Stale(_)));
        if wanted && state.past.back().is_none_or(|(_, last, _)| *last != revision) {
            state.past.push_back((now, revision, Arc::new(self.account.frozen())));
            while state.past.get(1).is_some_and(|(since, ..)| *since < now - minutes(1)) {
                state.past.pop_front();
            }
        }
    }

    fn account_at(&self, at: Timestamp) -> Arc<Account> {
        let past = &self.state().past;
        let then = past.iter().rfind(|(since, ..)| *since <= at).or(past.front());
        then.map_or_else(|| self.account.clone(), |(.., account)| account.clone())
    }
}

pub(crate) struct Wire {
    exchange: Arc<Exchange>,
    process: Arc<Process>,
    /// Calls that run beside the one that crashed must not get through either.
    dead: AtomicBool,
}

/// A call that waits for a webhook. The caller may drop it at any time.
struct InFlight<'a>(&'a Exchange, &'a Pod);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.state().referee.note_webhook(self.1, false);
    }
}

impl Wire {
    pub fn new(exchange: Arc<Exchange>, process: Arc<Process>) -> Self {
        Self { exchange, process, dead: AtomicBool::new(false) }
    }

    /// Decides the call's fate, and how long it takes to reach the server.
    fn draw(&self, request: Request) -> (Option<InjectedFault>, Duration) {
        let (state, at) = (&mut *self.exchange.state(), self.exchange.clock.now());
        let Request { api, name, subject, is_write, .. } = request;
        // Each call has a draw of its own, so that one more read shifts no other call's fate.
        let key = hash(state.seed, &[name.as_bytes(), subject.as_bytes()]);
        let count = state.counts.entry(key).and_modify(|count| *count += 1).or_default();
        let mut random = fastrand::Rng::with_seed(hash(key, &[&count.to_le_bytes()]));
        let (waits, latency) = (is_write || random.u8(..8) == 0, random.u64(1..30));
        let strike = |rule: &mut Rule| rule.strikes(request, at, &mut random.fork()).then_some(rule.fault);
        let fault = state.rules.iter_mut().find_map(strike);
        state.calls += 1;
        state.referee.count_call(at);
        if name == "policy" {
            state.referee.saw_policy_read(&self.process.name, at);
        }
        state.writes += usize::from(is_write);
        if self.exchange.journal.is_recording() {
            state.log.push(Call { at, api, name, subject: subject.into(), is_write, fault });
        }
        if let Some(fault) = fault {
            state.faults += 1;

            self.note(format_args!("{name} {subject} meets {fault:?}"));
        }
        let delay = match fault {
            Some(InjectedFault::Slow(delay)) => delay.unsigned_abs(),
            Some(InjectedFault::Timeout) => CALL_TIME_LIMIT.unsigned_abs(),
            // Waiting is most of what a simulated call costs, and a race needs only the write to be late.
            _ => Duration::from_millis(if waits { latency } else { 0 }),
        };
        (fault, delay)
    }

    fn note(&self, text: std::fmt::Arguments) {
        let Exchange { journal, clock, .. } = &*self.exchange;
        if journal.is_recording() {
            journal.note(clock.now(), Actor::Call, None, format_args!("{}: {text}", self.process.name));
        }
    }

    async fn admits(&self, pod: &Pod, takes: fn(&Behaviour) -> SignedDuration) -> bool {
        let exchange = &*self.exchange;
        if exchange
            .cluster
            .read(|cluster| cluster.resident(&pod.name).is_none_or(|it| takes(&it.behaviour).is_zero()))
        {
            return true;
        }
        exchange.state().referee.note_webhook(pod, true);
        let _in_flight = InFlight(exchange, pod);
        exchange.with_truth(Referee::watch_neighbours);
        let admitted = exchange.cluster.admits(pod, takes).await;
        exchange.with_truth(Referee::watch_neighbours);
        admitted
    }

    fn show_list(&self, node: &str, pods: &Listing<Pod>, is_consistent: bool) {
        let process = &self.process.name;
        self.exchange
            .with_truth(|referee, truth| referee.saw_list(process, node, &pods.items, is_consistent, truth));
    }

    /// The write is about to take effect.
    fn show(&self, write: Write<'_>) {
        self.exchange.state().digest.add(write);
        self.exchange.with_truth(|referee, truth| referee.judge(write, &self.process.name, truth));
        if !matches!(write, Write::StoreLease(_) | Write::RecordEvent(_)) {
            self.note(format_args!("{write}"));
        }
    }

    async fn die_if(&self, dies: bool) {
        if dies || self.dead.load(Ordering::Relaxed) {
            self.dead.store(true, Ordering::Relaxed);
            self.process.kill();
            std::future::pending::<()>().await;
        }
    }

    async fn pass<T, F>(
        &self,
        request: Request<'_>,
        call: impl FnOnce(Option<InjectedFault>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.die_if(false).await;
        let (fault, delay) = self.draw(request);
        if let Some(fault) = fault.filter(|it| it.is_failure() || matches!(it, InjectedFault::Slow(_))) {
            self.exchange
                .with_truth(|referee, truth| referee.saw_fault(request, fault, self.process.function, truth));
        }
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        self.die_if(fault == Some(InjectedFault::CrashBefore)).await;
        let error = |kind, what| ApiError {
            api: request.api,
            kind,
            status: None,
            message: format!("{}: {what}", request.name),
        };
        match fault {
            Some(InjectedFault::Fail(kind)) => return Err(error(kind, "an injected failure")),
            Some(InjectedFault::Timeout) => return Err(error(ApiErrorKind::Unknown, "timed out")),
            _ => {}
        }
        let result = call(fault).await;
        self.die_if(fault == Some(InjectedFault::CrashAfter)).await;
        if fault == Some(InjectedFault::LostReply) {
            Err(error(ApiErrorKind::Unknown, "the connection broke"))
        } else {
            result
        }
    }

    /// A run that is written down reads each object through the real decoders. The others, which are many, are
    /// handed the objects as they are, and a test holds the two to the same history.
    fn decodes(&self) -> bool {
        self.exchange.journal.is_recording()
    }

    fn hand_over<T: Served>(&self, answer: Result<T>) -> Result<T> {
        if self.decodes() { answer.map(T::served) } else { answer }
    }

    async fn read_cluster<T: Served>(
        &self,
        name: &'static str,
        subject: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let request = Request { api: Api::Cluster, name, subject, batch: &[], is_write: false };
        self.hand_over(self.pass(request, |_| call).await)
    }

    async fn read_cloud<T, F>(
        &self,
        name: &'static str,
        subject: &str,
        call: impl FnOnce(Arc<Account>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.read_account(Request { api: Api::Cloud, name, subject, batch: &[], is_write: false }, call).await
    }

    async fn read_account<T, F>(
        &self,
        request: Request<'_>,
        call: impl FnOnce(Arc<Account>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let account = |fault| match fault {
            Some(InjectedFault::Stale(age)) => self.exchange.account_at(self.exchange.clock.now() - age),
            _ => self.exchange.account.clone(),
        };
        self.pass(request, |fault| call(account(fault))).await
    }

    async fn write<T, F>(&self, write: Write<'_>, call: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.write_after(write, async { true }, |_| call()).await
    }

    /// A write that first waits for an admission webhook, which says whether it answered.
    async fn write_after<T, F>(
        &self,
        write: Write<'_>,
        webhook: impl Future<Output = bool>,
        call: impl Fn(bool) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let request = write.request();
        let judged = |fault| async move {
            if !webhook.await {
                self.note(format_args!("{write} hangs"));
                return call(false).await;
            }
            let call = || call(true);
            self.show(write);
            if fault == Some(InjectedFault::Duplicate) {
                call().await?;
            }
            let result = call().await;
            if let Err(error) = &result {
                self.note(format_args!("{} is refused: {error}", request.name));
            }
            self.exchange.remember();
            result
        };
        self.pass(request, judged).await
    }
}

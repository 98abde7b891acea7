//! A world whose functions reach it over faulty wires, under the referee's eye.

use std::{
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex},
};

use offramp_core::{SignedDuration, minutes};
use offramp_sim::{Journal, World, world::START};

use crate::{
    Call, Coverage, Rule, Violation,
    referee::Referee,
    wire::{Exchange, ExchangeState, Wire},
};

/// How long nothing must be written before a world counts as settled. Sweeps go on meanwhile.
const QUIET: SignedDuration = minutes(4);
const PEOPLE_ACT_AFTER: SignedDuration = minutes(3 * 60);
const SETTLE_LIMIT: SignedDuration = minutes(6 * 60);

/// Dereferences to its [`World`]. A test that panics while it holds one prints the journal.
pub struct Simulation {
    world: World,
    exchange: Arc<Exchange>,
    receipts_judged: usize,
}

impl Default for Simulation {
    fn default() -> Self {
        Self::new(0, Journal::recording())
    }
}

impl Simulation {
    /// The seed decides how long each call takes, and which ones a rule with a chance strikes.
    pub fn new(seed: u64, journal: Journal) -> Self {
        let mut world = World::new(START, journal.clone());
        let state = ExchangeState {
            rules: Vec::new(),
            seed,
            counts: Default::default(),
            digest: Default::default(),
            referee: Referee::new(world.scope.clone(), journal.clone(), START),
            log: Vec::new(),
            calls: 0,
            writes: 0,
            faults: 0,
            past: Default::default(),
            cached_pods: Default::default(),
        };
        let (account, cluster) = (world.account.clone(), world.cluster.clone());
        let exchange =
            Arc::new(Exchange { clock: world.clock, journal, account, cluster, state: Mutex::new(state) });
        let shared = exchange.clone();
        world.wiring = Box::new(move |process| {
            let wire = Arc::new(Wire::new(shared.clone(), process.clone()));
            (wire.clone(), wire)
        });
        Self { world, exchange, receipts_judged: 0 }
    }

    /// Of the rules that match a call, the first one injected applies.
    pub fn inject(&self, mut rule: Rule) {
        rule.since = self.now();
        self.exchange.state().rules.push(rule);
        self.exchange.remember();
    }

    /// Kills every process that is in an invocation.
    pub fn kill_processes(&self) {
        for process in self.busy() {
            process.kill();
            self.exchange.state().referee.saw_kill(process.function, self.now());
        }
    }

    /// A hash of the writes that others can see, in order for each subject and without their times.
    pub fn digest(&self) -> u64 {
        self.exchange.state().digest.value()
    }

    pub fn clear_faults(&self) {
        self.exchange.state().rules.clear();
    }

    /// The engine's calls of one method, failed ones included. They are kept only along with the journal.
    pub fn calls(&self, name: &str) -> Vec<Call> {
        self.exchange.state().log.iter().filter(|call| call.name == name).cloned().collect()
    }

    pub fn all_calls(&self) -> Vec<Call> {
        self.exchange.state().log.clone()
    }

    /// How many calls there were, how many of them writes, and how many met a fault.
    pub(crate) fn totals(&self) -> (usize, usize, usize) {
        let state = self.exchange.state();
        (state.calls, state.writes, state.faults)
    }

    pub(crate) fn show_referee(&self) {
        self.exchange.with_truth(|referee, truth| referee.observe(truth, true));
    }

    pub(crate) fn require_end(&self, obstacle: Option<String>) {
        self.exchange.state().referee.require_end(obstacle);
    }

    /// How often each check has judged and excused.
    pub fn coverage(&self) -> Coverage {
        self.exchange.state().referee.coverage.clone()
    }

    pub fn violations(&self) -> Vec<Violation> {
        self.exchange.state().referee.violations.clone()
    }

    /// Another party changed a group's size just as the engine did, which Auto Scaling cannot rule out.
    pub fn raced(&self) -> bool {
        self.exchange.state().referee.has_raced()
    }

    pub async fn run_for(&mut self, duration: SignedDuration) {
        self.run_until(duration, |_| false).await;
    }

    /// As [`World::run_until`], with the rules checked after every change.
    pub async fn run_until(&mut self, limit: SignedDuration, mut done: impl FnMut(&World) -> bool) -> bool {
        let Self { world, exchange, receipts_judged } = self;
        exchange.state().referee.scope = world.scope.clone();
        let mut seen = None;
        let look = |world: &World| {
            let revisions = Some((world.account.revision(), world.cluster.revision()));
            let changed = std::mem::replace(&mut seen, revisions) != revisions;
            exchange.remember();
            exchange.with_truth(|referee, truth| {
                referee.observe(truth, changed);
                if world.next_sweep.is_some() {
                    referee.watch_sweeps(world.summary.as_ref(), truth);
                }
                let fresh = &world.receipts[std::mem::replace(receipts_judged, world.receipts.len())..];
                fresh.iter().for_each(|receipt| referee.judge_receipt(receipt, truth));
            });
            done(world)
        };
        world.run_until(limit, look).await
    }

    /// Stops the faults, runs until every retirement has ended and nothing more is written, and looks for what
    /// was left behind.
    pub async fn settle(&mut self) {
        self.settle_with(|_| {}).await;
    }

    /// As [`Self::settle`]. If the world is not at rest after a while, `people` get one turn.
    pub(crate) async fn settle_with(&mut self, people: impl FnOnce(&World)) {
        self.clear_faults();
        let (exchange, since) = (self.exchange.clone(), self.now());
        let unsettled = || exchange.with_truth(|referee, truth| referee.unsettled(truth));
        let over = |world: &World| {
            let referee_says =
                |referee: &Referee| (referee.written_at.max(since), referee.violations.is_empty());
            let (written_at, clean) = referee_says(&exchange.state().referee);
            !clean || (world.now() >= written_at + QUIET && world.is_idle() && unsettled().is_none())
        };
        let settled = self.run_until(PEOPLE_ACT_AFTER, over).await || {
            people(self);
            self.run_until(SETTLE_LIMIT - PEOPLE_ACT_AFTER, over).await
        };
        let what = unsettled().unwrap_or_else(|| "writes or messages go on".into());
        self.require_end((!settled).then(|| format!("six calm hours later, {what}")));
        if self.violations().is_empty() {
            exchange.with_truth(Referee::inspect_leftovers);
        }
    }

    /// Panics if any safety rule was broken so far.
    #[track_caller]
    pub fn assert_safe(&self) {
        let broken: Vec<_> = self.violations().iter().map(ToString::to_string).collect();
        assert!(broken.is_empty(), "{}", broken.join("\n"));
    }
}

impl Deref for Simulation {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for Simulation {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

impl Drop for Simulation {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.journal);
        }
    }
}

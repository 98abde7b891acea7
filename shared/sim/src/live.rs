//! State that moves with a clock. It is brought up to date whenever it is looked at, and costs nothing between
//! the moments at which something is due.

use std::{
    cell::Cell,
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use offramp_core::Timestamp;
use offramp_engine::Clock;
use tokio::sync::Notify;

/// How often each method of a trait was called, by name.
pub type Calls = BTreeMap<&'static str, usize>;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The present, and the earliest later moment that anything has asked about.
#[derive(Debug, Clone, Default)]
pub struct Timer {
    pub(crate) now: Timestamp,
    next: Cell<Option<Timestamp>>,
    revision: u64,
}

impl Timer {
    /// Whether the moment has come. If not, the state is looked at again when it does.
    pub(crate) fn reached(&self, at: Timestamp) -> bool {
        if at > self.now && self.next.get().is_none_or(|next| at < next) {
            self.next.set(Some(at));
        }
        at <= self.now
    }
}

pub trait Evolving {
    fn timer(&mut self) -> &mut Timer;

    /// Takes the steps that are due, and says whether there were any.
    fn step(&mut self) -> bool;
}

fn settle(state: &mut impl Evolving) {
    state.timer().revision += 1;
    loop {
        state.timer().next.set(None);
        if !state.step() {
            return;
        }
    }
}

#[derive(Debug)]
pub struct Live<S> {
    clock: Clock,
    state: Mutex<S>,
    calls: Mutex<Calls>,
    edited: Notify,
}

impl<S: Evolving> Live<S> {
    pub(crate) fn around(clock: Clock, mut state: S) -> Self {
        state.timer().now = clock.now();
        Self { clock, ..Self::stopped(state) }
    }

    pub(crate) fn stopped(state: S) -> Self {
        let clock = Clock::starting_at(Timestamp::MIN);
        Self { clock, state: Mutex::new(state), calls: Mutex::default(), edited: Notify::new() }
    }

    fn current(&self) -> MutexGuard<'_, S> {
        let mut state = lock(&self.state);
        let now = self.clock.now().max(state.timer().now);
        while let Some(due) = state.timer().next.get().filter(|due| *due <= now) {
            state.timer().now = due;
            settle(&mut *state);
            self.announce();
        }
        state.timer().now = now;
        state
    }

    pub fn read<T>(&self, look: impl FnOnce(&S) -> T) -> T {
        look(&self.current())
    }

    /// Changes the state, and lets it react.
    pub fn edit<T>(&self, change: impl FnOnce(&mut S) -> T) -> T {
        self.edit_aside(|state| {
            let result = change(state);
            settle(state);
            self.announce();
            result
        })
    }

    /// Changes the state without letting it react.
    pub(crate) fn edit_aside<T>(&self, change: impl FnOnce(&mut S) -> T) -> T {
        change(&mut self.current())
    }

    /// Returns a counter that rises whenever the state may have changed in a way that something reacts to.
    pub fn revision(&self) -> u64 {
        self.current().timer().revision
    }

    pub(crate) fn announce(&self) {
        self.edited.notify_one();
    }

    /// Catches up with the clock, and says when something is next due.
    pub fn tick(&self) -> Option<Timestamp> {
        self.current().timer().next.get()
    }

    /// Returns after an edit, or once something is due. Meant for one driver.
    pub async fn changed(&self) {
        let due = lock(&self.state).timer().next.get();
        tokio::select! {
            biased;
            () = self.edited.notified() => {}
            () = sleep_until(self.clock, due) => {}
        }
    }

    pub fn calls(&self) -> Calls {
        lock(&self.calls).clone()
    }

    pub(crate) fn called(&self, name: &'static str) -> &Self {
        *lock(&self.calls).entry(name).or_default() += 1;
        self
    }
}

pub(crate) async fn sleep_until(clock: Clock, at: Option<Timestamp>) {
    match at {
        Some(at) => clock.sleep_until(at).await,
        None => std::future::pending().await,
    }
}

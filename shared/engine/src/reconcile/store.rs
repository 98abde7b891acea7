//! Keeps the record in memory and the stored one in step: versions, conflicts, tokens and the wake-up's copy.

use jiff::Timestamp;
use offramp_core::{
    InstanceId,
    aws::notice::Notice,
    kubernetes::Event,
    record::{Cause, Entry, Record, Status, Token, wake::WakeUp},
    retire::{Observation, Store},
};

use crate::{Api, ApiErrorKind, Engine, Result};

pub(super) struct RecordStore<'e> {
    engine: &'e Engine,
    pub record: Record,
    /// Kubernetes Events that have yet to be written.
    pub events: Vec<Event>,
    /// Since the sweeper was last asked, there is work for an admission, or harm has been stored.
    calls_for_admission: bool,
    stored_harm: bool,
    /// The status as the API server last had it.
    stored: Status,
    /// The token of the wake-up that this invocation serves. Intake has none.
    token: Option<Token>,
    /// Notices that `record` has and the stored one may not.
    unstored: Vec<Notice>,
    /// The number of the last timeline entry that was reported to the observer.
    reported: u32,
}

impl<'e> RecordStore<'e> {
    pub fn new(engine: &'e Engine, instance: InstanceId) -> Self {
        let (events, calls_for_admission, stored_harm, stored, token, unstored, reported) =
            Default::default();
        Self {
            engine,
            record: Record::blank(instance),
            events,
            calls_for_admission,
            stored_harm,
            stored,
            token,
            unstored,
            reported,
        }
    }

    pub fn with_wake_up(mut self, token: Token, copy: Option<Status>, unstored: Vec<Notice>) -> Self {
        self.record.status = copy.unwrap_or_default();
        Self { token: Some(token), unstored, reported: self.record.status.last_entry(), ..self }
    }

    /// Moves the record out for the planner, which returns it in its plan.
    pub fn lend(&mut self) -> Record {
        let blank = Record::blank(self.record.instance.clone());
        std::mem::replace(&mut self.record, blank)
    }

    pub fn has_work(&self) -> bool {
        self.record.status.is_active() && !self.is_superseded_in(&self.stored)
    }

    pub fn has_unstored_notices(&self) -> bool {
        !self.unstored.is_empty()
    }

    /// Whether the stored record is inactive, or another wake-up has taken it over.
    pub fn has_nothing_to_do_for(&self, stored: &Status) -> bool {
        self.is_superseded_in(stored) || (!stored.is_active() && self.unstored.is_empty())
    }

    /// Whether another wake-up has taken the chain over, and this one brings nothing new.
    fn is_superseded_in(&self, stored: &Status) -> bool {
        self.token.as_ref().is_some_and(|token| !token.may_follow(stored.token())) && self.unstored.is_empty()
    }

    pub async fn read(&self, until: Timestamp) -> Result<Option<Record>> {
        self.engine.briefly(Api::Cluster, until, self.engine.record(&self.record.instance)).await
    }

    /// Adopts the record that was read, keeping from memory only what the stored one cannot have yet.
    pub fn adopt(&mut self, read: Result<Option<Record>>, seen: &mut Observation) {
        let record = match read {
            Ok(record) => record,
            Err(error) => return seen.storage = Err(error),
        };
        let (copy, was_deleted) = (self.record.status.copy(), record.is_none() && self.unstored.is_empty());
        self.set_stored(record.unwrap_or_else(|| Record::blank(self.record.instance.clone())), seen);
        (self.reported, seen.storage) = (self.stored.last_entry(), Ok(()));
        seen.previous_reconcile = seen.previous_reconcile.or(self.stored.reconciled_at());
        // The wake-up that the record names may have ended while records could not be read, and whoever stored the same
        // notice may have crashed before sending one. So a wake-up that brings a notice takes the chain over.
        if self.has_unstored_notices()
            && self.token.as_ref().is_some_and(|it| !it.may_follow(self.stored.token()))
        {
            self.token = Some(self.next_token());
        }
        if let Some(copy) = copy {
            self.record.status.catch_up_with(copy, &self.unstored, was_deleted, self.engine.now());
            if self.record.status.causes() == self.stored.causes() {
                self.unstored.clear();
            }
        }
    }

    fn set_stored(&mut self, record: Record, seen: &mut Observation) {
        (self.stored, seen.stored_claims) = (record.status.clone(), record.status.claim_count());
        self.record = record;
    }

    /// Reads the record again after a conflict.
    pub async fn reload(&mut self, seen: &mut Observation) -> Result<()> {
        let read = self.read(seen.until).await;
        let (lost, reported) = (self.record.status.clone(), self.reported);
        self.adopt(read, seen);
        if seen.storage.is_ok() && self.record.status.is_active() {
            self.record.status.keep_actions(&lost, reported);
        }
        seen.storage.clone()
    }

    /// Adds the cause, and returns whether the notice is new. An involuntary one is stored with its first action.
    pub async fn add(&mut self, notice: &Notice, cause: &Cause, seen: &mut Observation) -> Result<bool> {
        while self.record.status.take_notice(notice, cause, self.engine.now()) {
            if !cause.kind.is_voluntary() {
                self.unstored.push(notice.clone());
                return Ok(true);
            }
            match self.store(Store::Required, seen).await {
                Err(error) if error.kind == ApiErrorKind::Conflict => self.reload(seen).await?,
                stored => return stored.map(|()| true),
            }
        }
        Ok(false)
    }

    pub async fn store(&mut self, store: Store, seen: &mut Observation) -> Result<()> {
        if store == Store::Always {
            self.record.status.note_reconciled(self.engine.now());
        }
        match self.commit(store == Store::Always, seen).await {
            Err(error) if store == Store::BestEffort && error.kind != ApiErrorKind::Conflict => {
                tracing::warn!(fault = %error, "could not store the record");
                seen.storage = Err(error);
                self.prepare(seen);
                self.report(seen);
                Ok(())
            }
            stored => stored,
        }
    }

    async fn commit(&mut self, even_if_unchanged: bool, seen: &mut Observation) -> Result<()> {
        seen.storage.clone()?;
        self.prepare(seen);
        if self.record.status == self.stored && !even_if_unchanged {
            return Ok(());
        }
        let stored = match self.write(seen.until).await {
            Err(error) if error.kind == ApiErrorKind::Conflict && self.rebase(seen.until).await => {
                self.write(seen.until).await
            }
            stored => stored,
        };
        let stored = stored?;
        self.calls_for_admission |= stored.status.calls_for_admission(&self.stored);
        self.stored_harm |= stored.status.entries_after(self.stored.last_entry()).any(Entry::is_harm);
        self.set_stored(stored, seen);
        self.unstored.clear();
        self.report(seen);
        Ok(())
    }

    async fn write(&self, until: Timestamp) -> Result<Record> {
        self.engine.briefly(Api::Cluster, until, self.engine.store_record(self.record.clone())).await
    }

    /// Adopts the stored version if a sweep has only claimed notifications, which no plan depends on. Returns whether
    /// it did.
    async fn rebase(&mut self, until: Timestamp) -> bool {
        let Ok(Some(fresh)) = self.read(until).await else { return false };
        let is_rebased = fresh.spec == self.record.spec
            && self.stored.rebase_on_notified(&fresh.status, &mut self.record.status);
        if is_rebased {
            self.record.version = fresh.version;
        }
        is_rebased
    }

    fn prepare(&mut self, seen: &Observation) {
        let (status, now) = (&mut self.record.status, self.engine.now());
        status.identify(seen.instance(), seen.known_node());
        if let Some(token) = &self.token {
            status.take_token(token, now);
        }
        status.summarise(now);
    }

    fn report(&mut self, seen: &Observation) {
        self.events.extend(self.engine.report(
            &self.record,
            self.reported,
            seen.known_node(),
            seen.dialect(),
        ));
        self.reported = self.record.status.last_entry();
    }

    pub async fn ask_sweeper(&mut self) {
        if std::mem::take(&mut self.stored_harm) {
            self.engine.ask_sweeper(WakeUp::Notify).await;
        }
        if std::mem::take(&mut self.calls_for_admission) {
            self.engine.ask_sweeper(WakeUp::Admit { at: self.engine.now() }).await;
        }
    }

    fn next_token(&self) -> Token {
        let known = [self.token.as_ref(), self.stored.token()].into_iter().flatten();
        self.engine.token_after(known.max_by_key(|token| token.sequence))
    }

    /// Sends the next wake-up. The current message is acknowledged only after that.
    pub async fn requeue(&self, at: Timestamp, seen: &Observation) -> Result<()> {
        if !self.has_work() || !self.record.status.needs_wake_up(seen.storage.is_ok(), self.engine.now()) {
            return Ok(());
        }
        self.engine
            .wake_at(&WakeUp::reconcile(&self.record, self.next_token(), self.unstored.clone()), at)
            .await
    }
}

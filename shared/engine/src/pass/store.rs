//! Keeps the pass's record and the stored one in step.

use offramp_core::{
    minutes,
    record::{Retirement, RetirementStatus},
};

use super::Pass;
use crate::{Api, ApiErrorKind, Result, events::Dialect};

impl Pass<'_> {
    /// Reads the record again, keeping only what the stored one cannot know yet.
    pub async fn reload(&mut self) -> Result<()> {
        let read = self.limited(Api::Cluster, self.engine.retirement(self.id())).await;
        let (ours, reported) = (self.status().clone(), self.reported);
        self.adopt(read);
        if self.records.is_ok() && self.status().is_active() {
            self.status_mut().keep_deeds(&ours, reported);
        }
        self.records.clone()
    }

    pub(super) fn adopt(&mut self, read: Result<Option<Retirement>>) {
        let now = self.now();
        let record = match read {
            Ok(record) => record,
            Err(fault) => return self.records = Err(fault),
        };
        let copy = self.status().copy();
        let was_deleted = record.is_none() && self.unstored.is_empty();
        self.record = record.unwrap_or_else(|| Retirement::new(self.id().clone()));
        self.stored = self.record.status.clone();
        self.reported = self.stored.last_entry();
        self.records = Ok(());
        let Some(copy) = copy else { return };

        // What was done to pods while the record could not be stored is known only from the copy.
        let harm = copy.drain.clone().filter(|drain| !drain.is_clean());
        let is_recent = copy.looked_at.is_some_and(|at| now < at + minutes(60));
        let unstored: Vec<_> = self.unstored.iter().map(|notice| notice.cause()).collect();
        let mut is_behind = false;
        for cause in copy.causes {
            // Deleting a record does not stop the machine from going.
            let is_missing =
                (was_deleted && is_recent) || unstored.iter().any(|notice| notice.is_same(&cause));
            let is_over = cause.hook.is_some() && cause.open_hook().is_none();
            if is_missing && !is_over {
                is_behind |= self.record.status.add_cause(cause, now);
            }
        }
        if is_behind && self.record.status.drain.is_none() && self.record.status.is_involuntary() {
            self.record.status.drain = copy.drain;
        }
        if let Some(harm) = harm.filter(|_| is_behind || self.record.status.started_at == copy.started_at) {
            self.record.status.drain.get_or_insert_with(|| harm.clone()).keep_harm(&harm);
        }
        if self.record.status.causes == self.stored.causes {
            self.unstored.clear();
        }
    }

    /// Another wake-up has taken the chain over, and this one brings nothing new.
    pub(super) fn is_superseded(&self) -> bool {
        self.is_superseded_in(&self.stored)
    }

    fn is_superseded_in(&self, stored: &RetirementStatus) -> bool {
        let has_lost = self.token.as_ref().is_some_and(|token| !token.may_follow(stored.token.as_ref()));
        has_lost && self.unstored.is_empty()
    }

    /// The stored record is at rest, or in another wake-up's care.
    pub(super) fn has_nothing_to_do_for(&self, stored: &RetirementStatus) -> bool {
        self.is_superseded_in(stored) || (!stored.is_active() && self.unstored.is_empty())
    }

    /// Stores the record if it has changed. Nothing that depends on it may follow an error.
    pub async fn commit(&mut self) -> Result<()> {
        self.records.clone()?;
        self.prepare();
        if self.record.status == self.stored {
            return Ok(());
        }
        let stored = match self.store().await {
            Err(fault) if fault.kind == ApiErrorKind::Conflict && self.was_only_told().await => {
                self.store().await
            }
            stored => stored,
        };
        self.record = stored?;
        self.stored = self.record.status.clone();
        self.unstored.clear();
        self.report();
        Ok(())
    }

    async fn store(&mut self) -> Result<Retirement> {
        let asked_at = self.now();
        let stored = self.limited(Api::Cluster, self.engine.cluster.store_retirement(&self.record)).await;
        if self.record.version.is_some() {
            self.note_latency(asked_at);
        }
        stored
    }

    /// A sweep that claims notifications changes nothing that a plan rests on, so the plan stands.
    async fn was_only_told(&mut self) -> bool {
        let read = self.limited(Api::Cluster, self.engine.retirement(self.id())).await;
        let Ok(Some(Retirement { version, spec, status, .. })) = read else { return false };
        let (notified, looked_at) = (status.notified, status.looked_at);
        let is_same = spec == self.record.spec
            && status == RetirementStatus { notified, looked_at, ..self.stored.clone() };
        if is_same {
            (self.record.version, self.record.status.notified) = (version, notified);
        }
        is_same
    }

    /// Like `commit`, but forced work goes on without a record. A conflict is still an error.
    pub(super) async fn save(&mut self) -> Result<()> {
        match self.commit().await {
            Err(fault) if fault.kind != ApiErrorKind::Conflict => {
                tracing::warn!(%fault, "could not store the record");
                self.records = Err(fault);
                self.prepare();
                self.report();
                Ok(())
            }
            stored => stored,
        }
    }

    /// Stores before an act that cannot be taken back, even if nothing has changed. The conflict tells us of
    /// a cancellation or a new cause that came after our last read.
    pub(super) async fn confirm(&mut self) -> Result<()> {
        let now = self.now();
        self.status_mut().looked_at = Some(now);
        self.stored.looked_at = None;
        self.commit().await
    }

    fn prepare(&mut self) {
        let now = self.now();
        let status = &mut self.record.status;
        let instance = self.account.instance.as_ref().ok().and_then(Option::as_ref);
        status.identify(instance, self.node.as_ref().ok().and_then(Option::as_ref));
        if let Some(token) = self.token.as_ref().filter(|token| token.may_follow(status.token.as_ref())) {
            if status.token.as_ref() != Some(token)
                || status.looked_at.is_none_or(|at| now > at + minutes(1) / 2)
            {
                status.looked_at = Some(now);
            }
            status.token = Some(token.clone());
        }
        status.summarise(now);
    }

    fn report(&mut self) {
        let dialect = self.dialect();
        for entry in self.record.status.timeline.iter().filter(|entry| entry.number > self.reported) {
            self.engine.observer.happened(&self.record, entry);
            if let Ok(Some(node)) = &self.node {
                self.events.extend(dialect.on_node(node, entry));
            }
        }
        self.reported = self.record.status.last_entry();
    }

    pub(super) fn dialect(&self) -> Dialect {
        self.policy.as_ref().map_or(Dialect::Offramp, Dialect::of)
    }
}

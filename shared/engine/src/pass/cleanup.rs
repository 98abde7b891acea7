//! Undoes what a retirement has changed. Each undo is tried in every pass, whatever becomes of the others.

use offramp_core::{
    blocker::{Blocker, Step},
    record::{EntryKind, FailingCall, Outcome, Phase},
    seconds,
    text::some_of,
};

use super::{LOOK_EVERY, Pass, Wait, blocker_for};
use crate::{ApiErrorKind, Result, removals::Removals};

impl Pass<'_> {
    /// Only once all is undone, or has been tried for long enough, is the retirement finished.
    pub(super) async fn wind_up(&mut self) -> Result<Wait> {
        self.records.clone()?;
        if self.status().open_hooks().next().is_some() {
            // Whatever ended it, a hook that still waits must be seen to.
            (self.status_mut().outcome, self.status_mut().outcome_reason) = (None, None);
            return Ok(Wait::Until(self.now() + seconds(1)));
        }
        // An eviction that is still in flight must not land on a node that is back in service.
        self.removals = Removals::new(self.engine);
        // Stored first, so that a cause that has arrived meanwhile stops the undoing.
        self.commit().await?;
        let returned = self.return_extra_replicas(&[]).await;
        let mut blockers = Vec::from_iter(self.keep_trying(FailingCall::ScaleDownDeployment, returned));
        if self.status().outcome.is_some_and(Outcome::stays) {
            self.status_mut().phase = Phase::Undoing;
            let unmarked = self.unmark_node().await;
            blockers.extend(self.keep_trying(FailingCall::RestoreNode, unmarked));
        }
        let unmarked = self.unmark_replacement().await;
        blockers.extend(self.keep_trying(FailingCall::RestoreReplacementNode, unmarked));
        let wait = match self.give_capacity_back().await {
            Err(fault) if fault.kind != ApiErrorKind::Conflict => Some(self.wait_out(&fault)),
            wait => wait?,
        };
        let now = self.now();
        if blockers.is_empty() {
            if wait.is_none() {
                self.status_mut().finish(now);
            }
            return Ok(wait.unwrap_or(Wait::Again));
        }
        if matches!(wait, Some(Wait::Until(_))) {
            blockers.extend(self.status().blockers.clone());
        }
        self.status_mut().set_blockers(blockers, now);
        let lasted = self.status().failing.iter().map(|failing| now.duration_since(failing.since)).min();
        Ok(wait.unwrap_or(Wait::Until(now + lasted.unwrap_or_default().clamp(seconds(2), LOOK_EVERY))))
    }

    /// The blocker of an undo that has failed, until its time is up.
    fn keep_trying(&mut self, call: FailingCall, result: Result<()>) -> Option<Blocker> {
        let Err(fault) = result else {
            self.status_mut().stop_failing(call);
            return None;
        };
        let now = self.now();
        let limit = self.status_mut().fail(call, now);
        if now < limit {
            return Some(blocker_for(&fault).then(Step::GoOn, limit));
        }
        let what = match call {
            FailingCall::ScaleDownDeployment if self.status().extra_replicas.is_empty() => return None,
            FailingCall::ScaleDownDeployment => {
                format!(
                    "Deployment {} may keep an extra replica",
                    some_of(std::mem::take(&mut self.status_mut().extra_replicas))
                )
            }
            _ => {
                "a node keeps Offramp's cordon, taints or annotation until a sweep can remove them".to_owned()
            }
        };
        self.note(EntryKind::Warning, format!("{what}: {fault}"));
        None
    }
}

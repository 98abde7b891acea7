//! Work that the other functions and commands ask of the sweeper, so that it need not wait for the next sweep. That
//! sweep does it too, so a request that is lost or fails costs only time.

use jiff::{SignedDuration, Timestamp};
use offramp_core::{
    fleet::Reach,
    record::{notification::Notification, wake::WakeUp},
    roll::RollPhase,
    seconds,
};

use super::SWEEP_LEASE;
use crate::{Api, Engine, Result, lease::Urgency};

/// How long an admission waits for a sweep, or another admission, to end.
const PATIENCE: SignedDuration = seconds(15);
/// The delay of a request to notify, so that one message names several nodes when many drain at once.
const HARM_GATHERED_FOR: SignedDuration = seconds(1);

impl Engine {
    pub(crate) async fn ask_sweeper(&self, request: WakeUp) {
        let delay = if request == WakeUp::Notify { HARM_GATHERED_FOR } else { SignedDuration::ZERO };
        if let Err(error) = self.within(Api::Cloud, seconds(1), self.cloud.wake(&request, delay)).await {
            tracing::warn!(fault = %error, "could not reach the sweep queue, so the next sweep does the work");
        }
    }

    /// Answers a batch from the sweep queue. The notifications are for the caller to send.
    pub async fn take_requests(&self, requests: &[WakeUp], until: Timestamp) -> Vec<Notification> {
        if requests.contains(&WakeUp::Sweep) {
            return self.sweep_for_command(until).await;
        }
        let asked_at = requests
            .iter()
            .filter_map(|it| if let WakeUp::Admit { at } = it { Some(*at) } else { None })
            .max();
        let admits = asked_at > *self.admitted_at.lock();
        let notifies = requests.contains(&WakeUp::Notify);
        let mut notifications = Vec::new();
        let work = async {
            let mut records = if admits || notifies { self.records().await? } else { Vec::new() };
            let admits = admits && records.iter().any(|record| record.status.is_worth_an_admission());
            records.retain(|record| notifies && record.status.has_untold_harm());
            notifications = self.claim_notifications(records, until - seconds(5)).await;
            if admits {
                notifications.extend(self.admit(until).await?);
            }
            Ok(())
        };
        let done: Result<()> = work.await;
        done.unwrap_or_else(|error| tracing::warn!(fault = %error, "a request is left to the next sweep"));
        notifications
    }

    /// Sweeps, which covers every other request. It then wakes the retirements that were under way, as they read
    /// pauses and their Roll for themselves.
    async fn sweep_for_command(&self, until: Timestamp) -> Vec<Notification> {
        let (began_at, mut notifications) = (self.now(), Vec::new());
        let work = async {
            notifications = self.sweep(until).await?.notifications;
            let (records, rolls) = futures::try_join!(self.records(), self.cluster.rolls())?;
            self.wake_records(records.iter().filter(|it| it.status.can_be_steered_since(began_at))).await;
            // A Roll with nothing to undo ends at the second look, for which no retirement would ask.
            if rolls.iter().any(|roll| roll.status.phase == RollPhase::Stopping) {
                notifications.extend(self.admit(until).await?);
            }
            Ok(())
        };
        let done: Result<()> = work.await;
        done.unwrap_or_else(|error| tracing::warn!(fault = %error, "a command is left to the next sweep"));
        notifications
    }

    async fn admit(&self, until: Timestamp) -> Result<Vec<Notification>> {
        let Some(lease) = self.await_lease(SWEEP_LEASE, self.now() + PATIENCE, Urgency::Sweep).await? else {
            return Ok(Vec::new());
        };
        *self.admitted_at.lock() = Some(self.now());
        let admitted = self.look_over_fleet(Reach::Admission, until).await;
        lease.release(None).await;
        Ok(admitted?.notifications)
    }
}

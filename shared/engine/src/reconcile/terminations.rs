//! Terminates the empty nodes that share a lock in one call for each group.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use offramp_core::InstanceId;
use tokio::sync::{Mutex, oneshot};

use crate::{ApiError, ApiErrorKind, Engine, Result};

/// How long the first node waits for the others.
const GATHER_FOR: Duration = Duration::from_millis(200);
const MOST_IN_A_CALL: usize = 100;

#[derive(Default)]
pub(super) struct Terminations {
    /// By group.
    waiting: Mutex<BTreeMap<String, Vec<Waiting>>>,
    /// Held for each call, since Auto Scaling refuses a change to a group while another is pending. It says whether
    /// a call's outcome is unknown.
    line: Mutex<bool>,
}

struct Waiting {
    instance: InstanceId,
    /// After this, the Lease or what was read of the node is too old.
    not_after: Timestamp,
    answer: oneshot::Sender<Result<()>>,
}

impl Terminations {
    /// Whoever comes first in line sends the call for all who wait by then.
    pub async fn terminate(
        &self,
        engine: &Engine,
        group: &str,
        instance: &InstanceId,
        not_after: Timestamp,
    ) -> Result<()> {
        let (answer, mut answered) = oneshot::channel();
        let waiting = Waiting { instance: instance.clone(), not_after, answer };
        self.waiting.lock().await.entry(group.to_owned()).or_default().push(waiting);
        let mut has_unknown_outcome = self.line.lock().await;
        loop {
            match answered.try_recv() {
                Ok(answer) => return answer,
                Err(oneshot::error::TryRecvError::Closed) => {
                    return Err(ApiError::cloud(ApiErrorKind::Unknown, "the termination was cut off"));
                }
                Err(oneshot::error::TryRecvError::Empty) => tokio::time::sleep(GATHER_FOR).await,
            }
            let mut all = self.waiting.lock().await;
            let waiting = all.entry(group.to_owned()).or_default();
            let batch = waiting.drain(..waiting.len().min(MOST_IN_A_CALL)).collect();
            drop(all);
            let Some(refused) = send(engine, group, batch, &mut has_unknown_outcome).await else { continue };
            // One instance that has left, or one too many for the minimum, has all of them refused.
            for single in refused {
                send(engine, group, vec![single], &mut has_unknown_outcome).await;
            }
        }
    }

    pub async fn has_unknown_outcome(&self) -> bool {
        *self.line.lock().await
    }
}

/// Answers each, or returns them if several were refused together.
async fn send(
    engine: &Engine,
    group: &str,
    mut batch: Vec<Waiting>,
    has_unknown_outcome: &mut bool,
) -> Option<Vec<Waiting>> {
    let must_wait =
        |it: &mut Waiting| *has_unknown_outcome || it.answer.is_closed() || engine.now() > it.not_after;
    for Waiting { answer, .. } in batch.extract_if(.., must_wait) {
        let _ = answer
            .send(Err(ApiError::cluster(ApiErrorKind::Busy, "the group's other terminations came first")));
    }
    let instances: Vec<_> = batch.iter().map(|it| it.instance.clone()).collect();
    // In case the reconcile is cut off in the middle of the call.
    let had_unknown_outcome = std::mem::replace(has_unknown_outcome, true);
    let result = match &instances[..] {
        [] => Ok(()),
        [only] => engine.cloud.terminate_member(only, true).await,
        several => engine.cloud.terminate_members(group, several).await,
    };
    let kind = result.as_ref().err().map(|error| error.kind);
    *has_unknown_outcome = had_unknown_outcome || kind == Some(ApiErrorKind::Unknown);
    if batch.len() > 1 && matches!(kind, Some(ApiErrorKind::Refused | ApiErrorKind::Conflict)) {
        return Some(batch);
    }
    batch.into_iter().for_each(|it| _ = it.answer.send(result.clone()));
    None
}

//! Whether the functions are running, going by the last sweep's summary.

use anyhow::Result;
use offramp_core::{
    SignedDuration, Timestamp,
    fleet::summary::{FLEET_LEASE, FleetSummary},
    minutes,
};
use offramp_engine::Cluster;

use super::session::Session;
use crate::terminal::{Terminal, words::relative};

/// The age from which the last sweep is overdue. Sweeps run each minute.
const SWEEP_OVERDUE: SignedDuration = minutes(3);

pub async fn last_sweep(cluster: &impl Cluster) -> offramp_engine::Result<Option<FleetSummary>> {
    let note = cluster.lease(FLEET_LEASE).await?.and_then(|lease| lease.note);
    Ok(FleetSummary::from_note(note.as_deref()))
}

pub async fn warn_of_silence(session: &Session, terminal: &Terminal) -> Result<()> {
    if let Some(silence) = silence(last_sweep(&session.cluster).await?.as_ref(), Timestamp::now()) {
        terminal.warn(silence);
    }
    Ok(())
}

/// Returns a warning if the functions do not seem to be running.
pub fn silence(fleet: Option<&FleetSummary>, now: Timestamp) -> Option<String> {
    let problem = match fleet {
        None => "no sweep has run yet".to_owned(),
        Some(fleet) if now.duration_since(fleet.swept_at) > SWEEP_OVERDUE => {
            format!("the last sweep was {}", relative(fleet.swept_at, now))
        }
        Some(_) => return None,
    };
    Some(format!(
        "{problem}, so the functions may not be reaching this cluster; run `offramp doctor --cluster NAME`"
    ))
}

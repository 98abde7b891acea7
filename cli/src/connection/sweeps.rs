//! Whether the functions are running, going by the last sweep's summary, and how a command asks them for a sweep.

use anyhow::Result;
use offramp_aws::{Account, AwsCloud};
use offramp_core::{
    SignedDuration, Timestamp,
    fleet::summary::{FLEET_LEASE, FleetSummary, SweepQueue},
    minutes,
    record::wake::WakeUp,
};
use offramp_engine::{Cloud, Cluster};

use super::session::Session;
use crate::terminal::{Line, Terminal, Tone, words::relative};

/// The age from which the last sweep is overdue. Sweeps run each minute.
const SWEEP_OVERDUE: SignedDuration = minutes(3);

/// What a command has changed, which decides how soon it takes effect without a sweep.
#[derive(Clone, Copy)]
pub enum CommandEffect {
    /// A sweep has to see it.
    NeedsSweep,
    /// Each retirement sees it for itself.
    StopsWork,
}

pub async fn last_sweep(cluster: &impl Cluster) -> offramp_engine::Result<Option<FleetSummary>> {
    let note = cluster.lease(FLEET_LEASE).await?.and_then(|lease| lease.note);
    Ok(FleetSummary::from_note(note.as_deref()))
}

/// Has the functions act at once on what a command has stored. If that cannot be asked, it says when they will.
pub async fn act_now(session: &Session, effect: CommandEffect, terminal: &Terminal) {
    let fleet = last_sweep(&session.cluster).await;
    let mut advice = String::new();
    if let Ok(Some(FleetSummary { sweep_queue: Some(queue), .. })) = &fleet {
        let refusal = match session.account().await {
            Ok((account, _)) => match send(&account, queue).await {
                Ok(()) => return,
                Err(error) => format!(" Yours got: {error}"),
            },
            Err(_) => String::new(),
        };
        advice = format!(
            " For it to act at once, sign in to AWS with credentials that allow sqs:SendMessage on {}.{refusal}",
            queue.url
        );
    }
    let is_silent = fleet.is_ok_and(|fleet| silence(fleet.as_ref(), Timestamp::now()).is_some());
    let when = match effect {
        CommandEffect::StopsWork => {
            "Offramp starts nothing more, and work under way notices within 15 seconds."
        }
        CommandEffect::NeedsSweep if is_silent => {
            "Offramp will act on this once its functions reach the cluster."
        }
        CommandEffect::NeedsSweep => "Offramp will act on this within a minute.",
    };
    terminal.note(terminal.notes().hang(Line::toned(Tone::Accent, "note: "), format!("{when}{advice}")));
}

async fn send(account: &Account, queue: &SweepQueue) -> offramp_engine::Result<()> {
    // A kubeconfig need not say which region its cluster is in.
    let config = account.config().to_builder().region(aws_config::Region::new(queue.region.clone())).build();
    let cloud = AwsCloud::new(Account::new(&config)?, "").with_sweep_queue(Some(&queue.url));
    cloud.wake(&WakeUp::Sweep, SignedDuration::ZERO).await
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
        None => "have not checked this cluster yet".to_owned(),
        Some(fleet) if now.duration_since(fleet.swept_at) > SWEEP_OVERDUE => {
            format!("last checked this cluster {}", relative(fleet.swept_at, now))
        }
        Some(_) => return None,
    };
    Some(format!(
        "Offramp's functions {problem}. They normally do so each minute. Run `offramp doctor --cluster NAME`"
    ))
}

//! The history as text.

use offramp_core::{
    CauseKind, Period, SignedDuration,
    record::{Outcome, PodEnd, blocker::Reason},
    seconds,
    text::{count, moment},
};

use super::{
    rows::{HistoryTable, PodRow, RetirementRow},
    summary::Summary,
};
use crate::{
    input::names::first_part,
    terminal::{Line, Page, Tone, words::duration},
    views::labels::{label, title},
};

const SHOWN: usize = 30;

pub fn pods(history: &HistoryTable, kept_for: SignedDuration, page: &mut Page) {
    if history.pods.is_empty() {
        page.text("Offramp has no record of stopping such a pod.");
        return retirements(history, kept_for, page);
    }
    for row in history.pods.iter().take(SHOWN) {
        let workload = row.workload.as_ref().map(ToString::to_string);
        page.gap().text(title(&row.pod.to_string(), None, workload.as_deref()));
        page.hang(label("Stopped"), how(row));
        page.hang(label("Cause"), &row.why);
        let node = title(
            row.node.as_deref().unwrap_or(row.instance.as_str()),
            Some(&row.instance),
            row.group.as_deref(),
        );
        page.hang(label("Node"), node.join("  ").join(outcome(row.outcome)));
        if let Some(reason) = row.held_by {
            page.hang(
                label("Waited"),
                format!("{} for {}", duration(seconds(row.held_seconds)), waited_for(reason)),
            );
        }
        if row.workload.is_some() && !matches!(row.how, None | Some(PodEnd::Stayed)) {
            page.hang(label("Recovery"), recovery(row));
        }
    }
    left_out(history.pods.len(), page);
}

fn how(row: &PodRow) -> Line {
    let (tone, words) = match row.how {
        None => return "not yet; it is still on the node".into(),
        Some(PodEnd::Evicted) => (Tone::Plain, "evicted"),
        Some(PodEnd::DeletedPastPdb) => (Tone::Warning, "deleted gracefully, past its PDB,"),
        Some(PodEnd::Left) => (Tone::Plain, "ended during the drain, and not by Offramp,"),
        Some(PodEnd::Lost) => (Tone::Bad, "went down with the machine"),
        Some(PodEnd::Stayed) => (Tone::Plain, "no; the retirement ended without it"),
    };
    Line::toned(tone, words).join(row.at.map(|at| format!(" at {}", moment(at))).unwrap_or_default())
}

/// Says in a few words what a pod waited for. The record keeps only the reason, and not the blocker's details.
fn waited_for(reason: Reason) -> &'static str {
    match reason {
        Reason::PdbProgressing => "its PDB",
        Reason::PdbNeverAllows => "a PDB that allows no eviction",
        Reason::PdbsOverlap => "overlapping PDBs",
        Reason::PdbHeldByUnreadyPods => "unready pods under its PDB",
        Reason::ReplacementUnschedulable | Reason::NoRoom | Reason::NoNodeInZone => "room on another node",
        Reason::WebhookRefuses | Reason::EvictionUnanswered => "an admission webhook",
        Reason::EvictionForbidden | Reason::StartNewFirstRefused | Reason::CallRefused => {
            "a missing permission"
        }
        Reason::EvictionFailed | Reason::Throttled => "the API server",
        Reason::Finalizer => "a finalizer",
        Reason::KubeletDead => "a dead kubelet",
        Reason::DoNotDisrupt => "its do-not-disrupt annotation",
        Reason::LastReadyPod | Reason::ReplicaStarting => "other replicas to be Ready",
        Reason::CriticalGoesLast | Reason::LowerOrderFirst | Reason::NewNodeUnproven => {
            "other pods to move first"
        }
        Reason::NotRunAgain | Reason::PodCompleting => "its work to finish",
        Reason::OperatorMoving => "its operator",
        Reason::PodStopping | Reason::NamespaceTerminating => "its containers to stop",
        _ => "the drain",
    }
}

fn recovery(row: &PodRow) -> String {
    match row.recovery_seconds.map(|length| duration(seconds(length))) {
        Some(length) if row.recovery_is_estimated => {
            format!("after about {length}, going by the pod that runs now")
        }
        Some(length) => format!("its workload was Ready again after {length}"),
        None => "its workload was not seen to recover".to_owned(),
    }
}

pub fn retirements(history: &HistoryTable, kept_for: SignedDuration, page: &mut Page) {
    let row = |row: &RetirementRow| {
        let took = row.finished_at.map(|at| duration(at.duration_since(row.started_at))).unwrap_or_default();
        let node = row.node.as_deref().map_or(row.instance.as_str(), first_part);
        vec![
            row.finished_at.map(|at| at.strftime("%m-%d %H:%M").to_string()).unwrap_or_default().into(),
            node.into(),
            took.into(),
            outcome(row.outcome),
            row.why.as_str().into(),
        ]
    };
    if !history.retirements.is_empty() {
        page.gap().table(
            &["ENDED (UTC)", "NODE", "TOOK", "OUTCOME", "CAUSE"],
            history.retirements.iter().take(SHOWN).map(row),
        );
        left_out(history.retirements.len(), page);
    }
    summary(history, kept_for, page);
}

pub fn summary(history: &HistoryTable, kept_for: SignedDuration, page: &mut Page) {
    let summary = Summary::of(&history.retirements, &history.pods);
    let finished: u64 = summary.outcomes.iter().map(|total| total.count).sum();
    let since = if history.since.as_second() > 0 {
        format!(" since {}", moment(history.since))
    } else {
        String::new()
    };
    page.heading(format!("{} finished{since}", count(finished as usize, "retirement")));
    let rows = summary
        .outcomes
        .iter()
        .map(|it| vec![format!("{:>5}", it.count).into(), outcome(Some(it.outcome)), cause(it.cause)]);
    page.table(&[], rows);
    if !summary.blocked_longest.is_empty() {
        let rows = summary.blocked_longest.iter().map(|it| {
            let workload = format!("{} {}/{}", it.workload.kind, it.namespace, it.workload.name);
            let reason = it.held_by.map(waited_for).unwrap_or_default().to_owned();
            [workload, duration(seconds(it.seconds)), it.nodes.to_string(), reason].map(Line::from).into()
        });
        page.gap().table(&["SLOWEST TO MOVE", "WAITED", "NODES", "FOR"], rows);
    }
    if history.until.duration_since(history.since) > kept_for {
        let note =
            format!("Records are kept for {}; history.keepFor in the policy sets that.", Period(kept_for));
        page.gap().text(Line::toned(Tone::Faint, note));
    }
}

fn cause(cause: Option<CauseKind>) -> Line {
    cause.map(|cause| cause.to_string()).unwrap_or_default().into()
}

fn outcome(outcome: Option<Outcome>) -> Line {
    match outcome {
        None => Line::toned(Tone::Accent, "under way"),
        Some(outcome) => {
            Line::toned(if outcome.is_harmful() { Tone::Bad } else { Tone::Plain }, outcome.to_string())
        }
    }
}

fn left_out(all: usize, page: &mut Page) {
    if all > SHOWN {
        page.gap().text(Line::toned(Tone::Faint, format!("and {} more; `-o json` lists all", all - SHOWN)));
    }
}

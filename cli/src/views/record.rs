//! A retirement as the commands show it.

use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    record::{
        Cause, Entry, EntryKind, Outcome, Phase, Retirement,
        blocker::{Blocker, Reason},
    },
    text::count,
};
use serde::Serialize;

use super::{
    harm::Harm,
    labels::{label, toned_label},
};
use crate::terminal::{
    Line, Page, Tone,
    words::{clock, duration, relative},
};

/// A retirement without the functions' bookkeeping, whose format may change.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RecordView {
    pub instance: InstanceId,
    pub node: Option<String>,
    pub group: Option<String>,
    pub phase: Phase,
    pub cause: Option<CauseKind>,
    /// Each cause in words.
    pub causes: Vec<String>,
    /// Who made the manual request, if there is one and that is known.
    pub requested_by: Option<String>,
    pub pods: Option<PodCounts>,
    pub blockers: Vec<BlockerView>,
    pub deadline: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub outcome: Option<Outcome>,
    pub outcome_reason: Option<String>,
    pub harm: Harm,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct PodCounts {
    pub total: u32,
    pub remaining: u32,
    pub forced: u32,
}

impl PodCounts {
    fn bar(self) -> Line {
        Line::progress(self.total.saturating_sub(self.remaining) as usize, self.total as usize).join(" pods")
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct BlockerView {
    #[serde(flatten)]
    pub blocker: Blocker,
    pub problem: String,
    pub fix: Option<String>,
}

impl From<&Blocker> for BlockerView {
    fn from(blocker: &Blocker) -> Self {
        Self { blocker: blocker.clone(), problem: blocker.problem(), fix: blocker.fix() }
    }
}

/// Returns one clause for blockers that follow one another.
pub fn waits(blockers: &[Blocker], now: Timestamp) -> String {
    let clause = |blocker: &Blocker| match blocker.next {
        Some(next) => {
            format!("{} (for another {})", blocker.problem(), duration(next.at.duration_since(now)))
        }
        None => blocker.problem(),
    };
    blockers.iter().map(clause).collect::<Vec<_>>().join("; after that, ")
}

/// Whether the record has a manual request that no sweep has seen yet.
pub fn has_new_request(record: &Retirement) -> bool {
    record.spec.requested_at.is_some() && record.spec.requested_at != record.status.observed_spec.requested_at
}

impl From<&Retirement> for RecordView {
    fn from(record: &Retirement) -> Self {
        let earlier = &record.status;
        // A new request would otherwise show as the end of the attempt before it.
        let fresh = has_new_request(record) && (earlier.is_finished() || earlier.causes.is_empty());
        let status = if fresh { &Default::default() } else { earlier };
        let request = fresh.then(|| Cause {
            by: record.spec.requester().map(Into::into),
            ..Cause::new(CauseKind::Manual, "", Timestamp::UNIX_EPOCH)
        });
        let causes = || status.causes.iter().chain(&request);
        Self {
            instance: record.instance.clone(),
            node: earlier.node.clone(),
            group: earlier.group.clone(),
            phase: status.phase,
            cause: status.cause.or(fresh.then_some(CauseKind::Manual)),
            causes: causes().map(Cause::to_string).collect(),
            requested_by: causes().find_map(|cause| cause.by.clone()),
            pods: status.drain.as_ref().map(|d| PodCounts {
                total: d.pods,
                remaining: d.remaining,
                forced: d.forced,
            }),
            blockers: status.blockers.iter().map(BlockerView::from).collect(),
            deadline: status.deadline,
            started_at: status.started_at,
            finished_at: status.finished_at,
            outcome: status.outcome,
            outcome_reason: status.outcome_reason.clone(),
            harm: Harm::of(status),
        }
    }
}

impl RecordView {
    pub fn name(&self) -> &str {
        self.node.as_deref().unwrap_or(self.instance.as_str())
    }

    pub fn is_blocked(&self) -> bool {
        self.blockers.iter().any(|view| view.blocker.reason.needs_attention())
    }

    pub fn main_cause(&self) -> String {
        match (self.cause, &self.requested_by) {
            (Some(cause @ CauseKind::Manual), Some(user)) => format!("{cause} by {user}"),
            (Some(cause), _) => cause.to_string(),
            (None, _) => "no cause".to_owned(),
        }
    }

    /// Returns a line such as `Draining  ████░░░░░░ 2/5 pods  spot interruption, deadline in 1m 30s`.
    pub fn progress(&self, now: Timestamp) -> Line {
        let tone = if self.is_blocked() { Tone::Bad } else { Tone::Accent };
        let mut line = Line::toned(tone, format!("{}  ", self.phase));
        if let Some(pods) = self.pods.filter(|pods| pods.total > 0) {
            line = line.join(pods.bar()).join("  ");
        }
        let time = match (self.deadline, self.started_at) {
            (Some(deadline), _) => format!(", deadline {}", relative(deadline, now)),
            (None, Some(started)) => format!(", began {}", relative(started, now)),
            (None, None) => String::new(),
        };
        line.join(self.main_cause() + &time)
    }

    pub fn result(&self) -> Line {
        let tone = match self.outcome {
            Some(Outcome::Undrained | Outcome::Unrecovered | Outcome::GaveUp | Outcome::NeverJoined) => {
                Tone::Bad
            }
            Some(Outcome::Forced | Outcome::LeftCordoned) => Tone::Warning,
            _ => Tone::Good,
        };
        Line::toned(tone, self.outcome.map_or_else(|| self.phase.to_string(), |outcome| outcome.to_string()))
    }

    /// Draws the first few blockers. Pods of one owner that are held alike count as one.
    pub fn draw_blockers(&self, page: &mut Page, limit: usize, now: Timestamp) {
        let mut distinct: Vec<(&Blocker, usize)> = Vec::new();
        for BlockerView { blocker, .. } in &self.blockers {
            let alike = |other: &Blocker| {
                blocker.owner.is_some()
                    && (other.reason, &other.owner, &other.pdbs)
                        == (blocker.reason, &blocker.owner, &blocker.pdbs)
            };
            match distinct.iter_mut().find(|(other, _)| alike(other)) {
                Some((_, others)) => *others += 1,
                None => distinct.push((blocker, 0)),
            }
        }
        for (blocker, others) in distinct.iter().take(limit) {
            draw_blocker(page, blocker, *others, now);
        }
        if distinct.len() > limit {
            let more =
                format!("and {} more; see `offramp explain {}`", distinct.len() - limit, self.instance);
            page.hang(label(""), Line::toned(Tone::Faint, more));
        }
    }
}

pub fn draw_blocker(page: &mut Page, blocker: &Blocker, others: usize, now: Timestamp) {
    let heading =
        if blocker.reason.needs_attention() { toned_label(Tone::Bad, "Blocked") } else { label("Waiting") };
    let also = if others == 0 { String::new() } else { format!(" (and {} like it)", count(others, "pod")) };
    page.hang(heading, blocker.problem() + &also);
    if let Some(next) = blocker.next {
        let when = if next.at > now {
            format!("{}, at {} UTC", relative(next.at, now), clock(next.at))
        } else {
            "shortly".to_owned()
        };
        page.hang(label("Next"), format!("{} {when}", blocker.next_step().unwrap_or_default()));
    }
    if let Some(fix) = blocker.fix() {
        page.hang(label("Fix"), Line::toned(Tone::Accent, fix));
    }
}

/// A retirement's progress as last shown. Only changes are printed, so that it reads well in a pipeline's log.
pub struct Commentary {
    last_entry: u32,
    pods: Option<PodCounts>,
    waits_for: Option<Reason>,
}

impl Commentary {
    pub fn after(record: &Retirement) -> Self {
        Self { last_entry: record.status.last_entry(), pods: None, waits_for: None }
    }

    pub fn draw_news(&mut self, page: &mut Page, record: &Retirement) {
        const INDENT: &str = "             ";
        let mut told_of_blocker = false;
        for entry in record.status.timeline.iter().filter(|entry| entry.number > self.last_entry) {
            told_of_blocker |= matches!(entry.kind, EntryKind::Blocked | EntryKind::Waiting);
            draw_entry(page, entry);
        }
        self.last_entry = record.status.last_entry();
        let view = RecordView::from(record);
        if let Some(pods) = view.pods.filter(|pods| pods.remaining > 0 && self.pods != Some(*pods)) {
            page.hang(INDENT, pods.bar());
        }
        let first = view.blockers.first();
        let waits_for = first.map(|first| first.blocker.reason);
        if let Some(first) = first.filter(|_| waits_for != self.waits_for && !told_of_blocker) {
            page.hang(INDENT, Line::toned(Tone::Faint, first.blocker.to_string()));
        }
        (self.pods, self.waits_for) = (view.pods, waits_for);
    }
}

pub fn draw_entry(page: &mut Page, entry: &Entry) {
    let (mark, tone) = match entry.kind {
        EntryKind::Blocked => ("✗", Tone::Bad),
        EntryKind::Forced | EntryKind::Warning | EntryKind::Finding | EntryKind::Remedy => {
            ("!", Tone::Warning)
        }
        EntryKind::Drained | EntryKind::ReplacementReady | EntryKind::WorkloadsReady => ("✓", Tone::Good),
        EntryKind::Finished => ("■", Tone::Strong),
        EntryKind::Waiting => ("○", Tone::Faint),
        _ => ("●", Tone::Accent),
    };
    page.hang(
        Line::toned(Tone::Faint, format!("  {} ", clock(entry.at))).and(tone, format!("{mark} ")),
        &entry.message,
    );
}

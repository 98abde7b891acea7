//! A roll's progress.

use std::collections::BTreeMap;

use offramp_core::{
    InstanceId, SignedDuration, Timestamp, minutes,
    pool::{PoolId, PoolKind, PoolRef},
    roll::{Roll, RollInstance, RollPhase, RollState},
    text::{count, user},
};
use serde::Serialize;

use super::labels::{label, toned_label};
use crate::terminal::{
    Line, Page, Tone,
    words::{clock, duration},
};

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RollView {
    pub name: String,
    /// The group or NodePool whose nodes it replaces.
    pub group: String,
    pub kind: PoolKind,
    /// Where a move takes them.
    pub to: Option<PoolRef>,
    pub requested_by: Option<String>,
    pub for_drift: bool,
    /// Who approved each approved stage, by the stage's number.
    pub approved_by: BTreeMap<u32, Option<String>>,
    pub phase: RollPhase,
    pub message: String,
    pub target: String,
    pub total: u32,
    pub replaced: u32,
    pub set_aside: u32,
    pub instances: Vec<RollInstance>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

impl From<&Roll> for RollView {
    fn from(roll: &Roll) -> Self {
        let status = roll.status.clone();
        // What was just asked for shows at once, not a sweep later.
        let phase = match status.phase {
            _ if roll.is_to_resume() => RollPhase::Running,
            phase if roll.is_finished() => phase,
            _ if roll.spec.aborted => RollPhase::Stopping,
            RollPhase::Running | RollPhase::Pending if roll.spec.paused => RollPhase::Paused,
            RollPhase::Paused if !roll.spec.paused => RollPhase::Running,
            RollPhase::AwaitingApproval if roll.spec.approved >= roll.stage().map(|(number, _)| number) => {
                RollPhase::Running
            }
            phase => phase,
        };
        // The stored message would then ask for what has just been done.
        let message = match status.started_at {
            Some(_) if phase != status.phase => {
                format!("{} of {} replaced", status.replaced, count(status.total as usize, "instance"))
            }
            _ => status.message,
        };
        let spec = &roll.spec;
        let approved = (1..=spec.approved.unwrap_or(0)).zip(&spec.stages).filter(|(_, stage)| stage.approve);
        Self {
            requested_by: spec.requested_by.clone(),
            for_drift: spec.for_drift,
            approved_by: approved
                .map(|(number, _)| (number, spec.approved_by.get(&number.to_string()).cloned()))
                .collect(),
            name: roll.name.clone(),
            group: spec.pool().name.into_owned(),
            kind: spec.pool().kind,
            to: spec.to.clone(),
            phase,
            message,
            target: status.target,
            total: status.total,
            replaced: status.replaced,
            set_aside: status.set_aside,
            instances: status.instances,
            started_at: status.started_at,
            finished_at: status.finished_at.filter(|_| !roll.is_to_resume()),
        }
    }
}

/// Returns a Roll's pools as commands take them, such as `blue to nodepool/apps`.
pub fn subject(pool: &PoolId<'_>, to: Option<&PoolRef>) -> String {
    pool.argument() + &to.map(|to| format!(" to {}", to.id().argument())).unwrap_or_default()
}

impl RollView {
    pub fn subject(&self) -> String {
        subject(&PoolId { name: self.group.as_str().into(), kind: self.kind }, self.to.as_ref())
    }

    pub fn draw(&self, page: &mut Page, now: Timestamp) {
        let origin = match self.requested_by.as_deref() {
            None if self.for_drift => "started by drift.mode".to_owned(),
            name => format!("by {}", user(name)),
        };
        page.text(
            Line::toned(Tone::Strong, format!("Roll of {}", self.subject()))
                .and(Tone::Faint, format!("  {}, {origin}", self.name)),
        );
        page.hang("  ", self.progress(now));
        if !self.message.is_empty() {
            page.hang("  ", &self.message);
        }
        for (number, name) in &self.approved_by {
            page.hang(label("Approved"), format!("stage {number} by {}", user(name.as_deref())));
        }
        for instance in self.instances.iter().filter(|instance| instance.state == RollState::SetAside) {
            let why = instance.blocker.as_deref().unwrap_or("no reason is recorded");
            page.hang(toned_label(Tone::Bad, "Skipped"), format!("{}: {why}", instance.id));
        }
        for RollInstance { id, harm, .. } in &self.instances {
            if let Some(harm) = harm {
                page.hang(toned_label(Tone::Bad, "Harmed"), format!("{id}: {harm}"));
            }
        }
    }

    pub fn state(&self) -> Line {
        let tone = match self.phase {
            RollPhase::Pending | RollPhase::Running | RollPhase::Soaking => Tone::Accent,
            RollPhase::Succeeded => Tone::Good,
            RollPhase::Paused | RollPhase::Stopping | RollPhase::Aborted | RollPhase::AwaitingApproval => {
                Tone::Warning
            }
            RollPhase::Incomplete | RollPhase::Halted | RollPhase::Refused => Tone::Bad,
        };
        Line::toned(tone, format!("{:?}", self.phase))
    }

    fn progress(&self, now: Timestamp) -> Line {
        let line = self.state().join("  ");
        let Some(started) = self.started_at else {
            return if self.finished_at.is_some() || !self.message.is_empty() {
                line
            } else {
                line.join("about to start")
            };
        };
        let time = match (self.finished_at, self.time_left(now)) {
            (Some(finished), _) => format!(", took {}", duration(finished.duration_since(started))),
            (None, Some(left)) => format!(", about {} left", duration(left)),
            (None, None) => String::new(),
        };
        line.join(Line::progress(self.replaced as usize, self.total as usize)).join(time)
    }

    /// Returns the time left at the pace so far, in whole minutes.
    fn time_left(&self, now: Timestamp) -> Option<SignedDuration> {
        let done = i64::from(self.replaced) + i64::from(self.set_aside);
        let left = i64::from(self.total) - done;
        let elapsed = now.duration_since(self.started_at?).as_secs();
        (self.phase == RollPhase::Running && done > 0 && left > 0)
            .then(|| minutes((elapsed.saturating_mul(left) / done / 60).max(1)))
    }
}

/// The rolls' progress as last shown. Only changes are printed, so that it reads well in a pipeline's log.
#[derive(Default)]
pub struct RollCommentary {
    states: BTreeMap<InstanceId, RollState>,
    scores: BTreeMap<String, (RollPhase, String)>,
}

impl RollCommentary {
    pub fn draw_news(&mut self, page: &mut Page, roll: &RollView, now: Timestamp) {
        let label = || Line::toned(Tone::Faint, format!("{} ", clock(now)));
        let score = (roll.phase, roll.message.clone());
        let before = self.scores.insert(roll.name.clone(), score.clone());
        for RollInstance { id, state, blocker, harm, .. } in &roll.instances {
            let was = self.states.insert(id.clone(), *state).unwrap_or(RollState::Waiting);
            let news = match state {
                _ if was == *state => continue,
                RollState::Replaced if harm.is_some() => {
                    Line::toned(Tone::Bad, "is replaced without a clean drain: ")
                        .join(harm.as_deref().unwrap_or_default())
                }
                // Instances that were replaced before following began appear only in the totals.
                RollState::Replaced if before.is_none() => continue,
                RollState::Waiting => Line::from("waits again"),
                RollState::Retiring => Line::toned(Tone::Accent, "is being replaced"),
                RollState::Replaced => Line::toned(Tone::Good, "is replaced"),
                RollState::SetAside => {
                    Line::toned(Tone::Bad, "is skipped: ").join(blocker.as_deref().unwrap_or_default())
                }
            };
            page.hang(label(), Line::from(format!("{id} ")).join(news));
        }
        if before != Some(score) {
            let line = Line::toned(Tone::Strong, format!("{}  ", roll.subject())).join(roll.progress(now));
            page.hang(label(), line);
            if !roll.message.is_empty() {
                page.hang(Line::default().padded(label().width()), Line::toned(Tone::Faint, &roll.message));
            }
        }
    }
}

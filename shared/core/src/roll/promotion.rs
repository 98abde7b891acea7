//! Hands on the AMI of a roll that has succeeded, through an SSM parameter.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Roll, RollPhase};
use crate::text::{clip, printable};

/// The write of a roll's AMI to an SSM parameter.
#[skip_serializing_none]
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Promotion {
    pub parameter: String,
    pub image: String,
    /// Absent until the parameter is written.
    pub written_at: Option<Timestamp>,
    /// Why the last write was refused.
    pub refusal: Option<String>,
}

impl Roll {
    /// Returns its promotion if that has yet to be written. It never overwrites that of a later roll.
    pub fn due_promotion(&self, rolls: &[Self]) -> Option<&Promotion> {
        let due = self.status.promotion.as_ref().filter(|it| it.written_at.is_none())?;
        let is_later = |other: &Self| {
            other.status.promotion.as_ref().is_some_and(|it| it.parameter == due.parameter)
                && (other.status.finished_at, &other.name) > (self.status.finished_at, &self.name)
        };
        (self.status.phase == RollPhase::Succeeded && !rolls.iter().any(is_later)).then_some(due)
    }

    /// Records that the parameter is written, or why that was refused.
    pub fn note_promotion(&mut self, refusal: Option<&str>, now: Timestamp) {
        let Some(promotion) = &mut self.status.promotion else { return };
        promotion.written_at = refusal.is_none().then_some(now);
        promotion.refusal = refusal.map(|why| printable(&clip(why, 400)));
        let score = self.status.message.split(". ").next().unwrap_or_default();
        self.status.message = format!("{score}. {promotion}");
        self.set_conditions(false, now);
    }
}

impl std::fmt::Display for Promotion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { parameter, image, written_at, refusal } = self;
        match (written_at, refusal) {
            (Some(_), _) => write!(f, "The parameter {parameter} is set to {image}"),
            (None, None) => write!(f, "Offramp is about to set the parameter {parameter} to {image}"),
            (None, Some(why)) => write!(
                f,
                "The parameter {parameter} cannot be set to {image}: {why}. Fix: name it in the stack's PromoteParameters"
            ),
        }
    }
}

//! Retirements and Rolls that are stored in a form that cannot be decoded.

use offramp_core::{record::Retirement, roll::Roll};
use serde::Serialize;

use super::labels::{label, toned_label};
use crate::{
    exit::Problem,
    terminal::{Line, Page, Tone},
};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Unreadable {
    pub kind: &'static str,
    pub name: String,
    pub problem: String,
    pub fix: String,
}

impl Unreadable {
    pub fn retirement(record: &Retirement) -> Option<Self> {
        let why = record.unreadable.as_ref()?;
        Some(Self::new("Retirement", record.instance.as_str(), why))
    }

    pub fn roll(roll: &Roll) -> Option<Self> {
        Some(Self::new("Roll", &roll.name, roll.unreadable.as_ref()?))
    }

    pub fn among(records: &[Retirement], rolls: &[Roll]) -> Vec<Self> {
        records.iter().filter_map(Self::retirement).chain(rolls.iter().filter_map(Self::roll)).collect()
    }

    fn new(kind: &'static str, name: &str, why: &str) -> Self {
        let object = format!("{} {name}", kind.to_lowercase());
        let fix = format!(
            "correct it with `kubectl edit {object} --subresource=status`, or remove it with \
             `kubectl delete {object}`"
        );
        Self { kind, name: name.to_owned(), problem: why.to_owned(), fix }
    }

    pub fn summary(&self) -> String {
        format!("{} {} cannot be read: {}", self.kind, self.name, self.problem)
    }

    pub fn warning(&self) -> String {
        format!("{}; {}", self.summary(), self.fix)
    }

    pub fn draw(&self, page: &mut Page) {
        page.hang(toned_label(Tone::Bad, "Damaged"), self.summary());
        page.hang(label("Fix"), Line::toned(Tone::Accent, &self.fix));
    }
}

impl From<Unreadable> for Problem {
    fn from(object: Unreadable) -> Self {
        Self::failure(object.summary(), object.fix)
    }
}

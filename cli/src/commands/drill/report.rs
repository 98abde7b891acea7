//! What a drill found, in a form that can be shared.

use offramp_core::SignedDuration;
use serde::{Serialize, Serializer};

use crate::terminal::{Line, Page, Tone, words::duration};

/// Text with no account id, ARN, address, user name or key in it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Shareable(String);

impl<T: AsRef<str>> From<T> for Shareable {
    fn from(text: T) -> Self {
        let is_edge = |c: char| c.is_whitespace() || "\"'`(),;".contains(c);
        let mut is_encoded = false;
        let hide = |piece: &str| {
            let word = piece.trim_end_matches(is_edge);
            let is_key = word.len() >= 20 && (word.starts_with("AKIA") || word.starts_with("ASIA"));
            // EC2 ends a refusal with "Encoded authorization failure message:" and the whole request.
            let is_private =
                is_encoded || is_key || ["arn:", "://", "@"].iter().any(|mark| word.contains(mark));
            is_encoded = word == "message:";
            if is_private { piece.replacen(word, "HIDDEN", 1) } else { without_account_ids(piece) }
        };
        Self(text.as_ref().split_inclusive(is_edge).map(hide).collect())
    }
}

fn without_account_ids(word: &str) -> String {
    let hide = |piece: &str| match piece.trim_end_matches(|c: char| !c.is_ascii_alphanumeric()) {
        id if id.len() == 12 && id.bytes().all(|it| it.is_ascii_digit()) => piece.replacen(id, "HIDDEN", 1),
        _ => piece.to_owned(),
    };
    word.split_inclusive(|c: char| !c.is_ascii_alphanumeric()).map(hide).collect()
}

#[derive(Debug, Clone, Serialize)]
pub struct Hop {
    pub name: &'static str,
    pub description: &'static str,
    #[serde(rename = "seconds", serialize_with = "in_seconds")]
    pub took: SignedDuration,
}

fn in_seconds<S: Serializer>(took: &SignedDuration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(took.as_millis() as f64 / 1000.0)
}

impl Hop {
    fn draw(&self, page: &mut Page) {
        let took = match self.took.as_secs() {
            ..10 => format!("{:.1}s", self.took.as_secs_f64()),
            _ => duration(self.took),
        };
        page.hang(Line::toned(Tone::Good, "ok  ").and(Tone::Plain, format!("{took:>8}  ")), self.description);
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Setback {
    /// The name of the hop that did not happen.
    pub hop: &'static str,
    #[serde(skip)]
    pub description: &'static str,
    pub cause: Shareable,
    pub fix: Option<Shareable>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Proof {
    Held,
    DidNotHold,
    NotTested,
}

#[derive(Debug, Clone, Serialize)]
pub struct AwsAssumption {
    pub name: &'static str,
    pub description: &'static str,
    pub result: Proof,
    pub detail: Option<Shareable>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DrillReport {
    pub release: &'static str,
    pub region: String,
    pub group: Shareable,
    pub instance_type: String,
    pub ok: bool,
    pub hops: Vec<Hop>,
    pub failure: Option<Setback>,
    pub assumptions: Vec<AwsAssumption>,
    /// Why something could not be removed.
    pub left_behind: Option<Shareable>,
}

impl DrillReport {
    pub fn draw(&self, page: &mut Page) {
        page.heading(format!(
            "Drill of {} ({}, {}), Offramp {}",
            self.group.0, self.instance_type, self.region, self.release
        ));
        page.gap();
        for hop in &self.hops {
            hop.draw(page);
        }
        if let Some(Setback { description, cause, fix, .. }) = &self.failure {
            page.hang(Line::toned(Tone::Bad, "FAIL").padded(14), description);
            page.hang(Line::toned(Tone::Strong, "       cause: "), &cause.0);
            if let Some(fix) = fix {
                page.hang(Line::toned(Tone::Strong, "         fix: "), &fix.0);
            }
        }
        page.heading("What Offramp assumes about AWS").gap();
        for AwsAssumption { description, result, detail, .. } in &self.assumptions {
            let label = match result {
                Proof::Held => Line::toned(Tone::Good, "held"),
                Proof::DidNotHold => Line::toned(Tone::Bad, "DID NOT HOLD"),
                Proof::NotTested => Line::toned(Tone::Faint, "not tested"),
            };
            let detail = detail.as_ref().map(|detail| format!(" {}", detail.0)).unwrap_or_default();
            page.hang(label.padded(14), format!("{description}.{detail}"));
        }
        let verdict = match &self.failure {
            Some(_) => "The drill did not pass.",
            None if self.assumptions.iter().any(|it| it.result == Proof::DidNotHold) => {
                "Both nodes left safely, but not every assumption held."
            }
            None => "The drill passed.",
        };
        match &self.left_behind {
            None => page.gap().text(format!("{verdict} It left nothing behind.")),
            Some(why) => page.gap().text(format!(
                "{verdict} Not everything could be removed: {}. Run `offramp drill --clean-up` with the same --cluster.",
                why.0
            )),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_names_an_account_or_a_person_is_hidden_and_the_cause_stays() {
        for (said, shared) in [
            (
                "User: arn:aws:sts::444455556666:assumed-role/admin/kim@example.com is not authorized to perform: ec2:RunInstances",
                "User: HIDDEN is not authorized to perform: ec2:RunInstances",
            ),
            (
                "Encoded authorization failure message: Zm9v-YmFy. Fix: allow it",
                "Encoded authorization failure message: HIDDEN Fix: allow it",
            ),
            (
                "User \"kim@example.com\" cannot get (https://abc.eks.example/api)",
                "User \"HIDDEN\" cannot get (HIDDEN)",
            ),
            (
                "444455556666.dkr.ecr.eu-west-1.amazonaws.com/pause, prod-444455556666.",
                "HIDDEN.dkr.ecr.eu-west-1.amazonaws.com/pause, prod-HIDDEN.",
            ),
            ("key ASIAMADEUPMADEUP0000 of i-00000000000000012", "key HIDDEN of i-00000000000000012"),
        ] {
            assert_eq!(Shareable::from(said).0, shared);
        }
    }
}

//! One step of a Roll, as a Roll or the policy for drift gives it.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Amount, Period};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RollStage {
    /// How many instances are replaced by its end, earlier stages included: a count or a percentage.
    pub up_to: Amount,
    /// How long to watch the new nodes and their workloads afterwards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soak: Option<Period>,
    /// A person must then approve.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub approve: bool,
    /// Keep the stage's old nodes, drained and cordoned, until its soak ends. Unset: only a first stage with a soak does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep_old: Option<bool>,
}

impl RollStage {
    /// Whether its old nodes stay through its soak, as the stage of this number, from 1.
    pub fn keeps_old(&self, number: u32) -> bool {
        self.keep_old.unwrap_or(number == 1 && self.soak.is_some())
    }
}

/// Parses `UP_TO[,soak=DURATION][,approve][,keep-old=BOOL]`.
impl FromStr for RollStage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',').map(str::trim);
        let up_to: Amount = parts.next().unwrap_or_default().parse()?;
        if up_to.rounded_up(1) == 0 {
            return Err("a stage replaces at least one instance".into());
        }
        parts.try_fold(Self { up_to, soak: None, approve: false, keep_old: None }, |stage, part| match part.split_once('=') {
            Some(("soak", time)) => Ok(Self { soak: Some(time.parse()?), ..stage }),
            None if part == "approve" => Ok(Self { approve: true, ..stage }),
            None if part == "keep-old" => Ok(Self { keep_old: Some(true), ..stage }),
            Some(("keep-old", word @ ("true" | "false"))) => Ok(Self { keep_old: Some(word == "true"), ..stage }),
            _ => Err(format!(
                "{part:?} is not soak=DURATION, approve or keep-old[=false]; give --stage once for each stage"
            )),
        })
    }
}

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
}

/// Parses `UP_TO[,soak=DURATION][,approve]`.
impl FromStr for RollStage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',').map(str::trim);
        let up_to: Amount = parts.next().unwrap_or_default().parse()?;
        if up_to.rounded_up(1) == 0 {
            return Err("a stage replaces at least one instance".into());
        }
        parts.try_fold(Self { up_to, soak: None, approve: false }, |stage, part| match part.split_once('=') {
            Some(("soak", time)) => Ok(Self { soak: Some(time.parse()?), ..stage }),
            None if part == "approve" => Ok(Self { approve: true, ..stage }),
            _ => Err(format!(
                "{part:?} is neither soak=DURATION nor approve; give --stage once for each stage"
            )),
        })
    }
}

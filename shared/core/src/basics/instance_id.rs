use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An EC2 instance id. It is checked on the way in, since it becomes an object's name and an API filter.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline)]
pub struct InstanceId(String);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an EC2 instance id, which looks like i-0123456789abcdef0")]
pub struct InvalidInstanceId(String);

impl InstanceId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the instance that a Node's `spec.providerID` names. Fargate and hybrid nodes have none.
    pub fn from_provider_id(provider_id: &str) -> Option<Self> {
        if provider_id.contains("://") && !provider_id.starts_with("aws://") {
            return None;
        }
        provider_id.trim_end_matches('/').rsplit('/').next()?.parse().ok()
    }

    /// Returns a made-up id for simulations.
    pub fn numbered(number: u64) -> Self {
        Self(format!("i-{number:017x}"))
    }
}

impl FromStr for InstanceId {
    type Err = InvalidInstanceId;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_id = text.strip_prefix("i-").is_some_and(|digits| {
            (8..=32).contains(&digits.len()) && digits.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
        });
        if is_id { Ok(Self(text.to_owned())) } else { Err(InvalidInstanceId(crate::text::clip(text, 64))) }
    }
}

impl TryFrom<String> for InstanceId {
    type Error = InvalidInstanceId;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn provider_ids_reduce_to_the_instance() {
        for form in
            ["aws:///eu-west-1a/i-0aaaa1111bbbb2222", "aws:////i-0aaaa1111bbbb2222", "i-0aaaa1111bbbb2222"]
        {
            assert_eq!(InstanceId::from_provider_id(form).unwrap().as_str(), "i-0aaaa1111bbbb2222");
        }
        for form in ["", "aws:///eu-west-1a/x/fargate-ip-10-0-0-1", "eks-hybrid:///r/c/i-0aaaa1111bbbb2222"] {
            assert_eq!(InstanceId::from_provider_id(form), None);
        }
    }

    #[test]
    fn wildcards_and_paths_are_not_ids() {
        for text in ["i-*", "i-0aaaa111/../x", "i-", "I-0AAAA1111BBBB2222"] {
            assert!(text.parse::<InstanceId>().is_err(), "{text}");
        }
    }
}

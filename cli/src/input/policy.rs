//! A policy from a file: the RetirementPolicy resource, or only its `spec`.

use offramp_core::policy::{POLICY_NAME, Policy};
use serde_json::Value;

use super::{Input, objects};
use crate::{exit::Problem, manifest::validation};

const FIX: &str = "docs/reference/policy.md lists the fields and their values";

pub fn read(input: &Input) -> Result<Policy, Problem> {
    let problem = |cause: &str, fix: &str| Problem::misuse(format!("{}: {cause}", input.name()), fix);
    let documents: Vec<Value> = input.documents()?;
    let policies: Vec<_> =
        objects(&documents).filter(|object| object["kind"] == "RetirementPolicy").collect();
    let counts =
        |policy: &&&Value| policy["metadata"]["name"].as_str().is_none_or(|name| name == POLICY_NAME);
    let spec = match (policies.iter().rfind(counts), &documents[..]) {
        (Some(policy), _) => &policy["spec"],
        (None, _) if !policies.is_empty() => {
            return Err(problem(
                "a cluster would ignore this RetirementPolicy",
                "set metadata.name to default",
            ));
        }
        (None, [only]) if only.is_object() && only.get("kind").is_none() => only.get("spec").unwrap_or(only),
        (None, _) => {
            return Err(problem("there is no RetirementPolicy in it", "give that resource, or its spec"));
        }
    };
    if !(spec.is_object() || spec.is_null()) {
        return Err(problem("spec is not a set of fields", FIX));
    }
    validation::policy(spec).map_err(|error| problem(&error, FIX))
}

//! A policy from a file: the RetirementPolicy resource, or only its `spec`.

use offramp_core::policy::{POLICY_NAME, Policy, Rules};
use serde_json::Value;

use super::{Input, objects};
use crate::exit::Problem;

const FIX: &str = "docs/policy.md lists the fields and their values";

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
    let policy = Policy::from_spec(spec).map_err(|error| problem(&error, FIX))?;
    match unknown_field(spec, &policy) {
        Some(path) => Err(problem(&format!("spec{path} is not a field of the policy"), FIX)),
        None => Ok(policy),
    }
}

/// kubectl refuses a misspelt field. Ignoring it here would rehearse a policy other than the one meant.
fn unknown_field(spec: &Value, policy: &Policy) -> Option<String> {
    lost(spec, &serde_json::to_value(policy).ok()?).or_else(|| {
        policy.overrides.iter().enumerate().find_map(|(index, changed)| {
            let written = Value::Object(changed.changes.clone());
            let rules: Rules = serde_json::from_value(written.clone()).ok()?;
            Some(format!(".overrides[{index}]{}", lost(&written, &serde_json::to_value(rules).ok()?)?))
        })
    })
}

/// The path of the first field that was written but not understood.
fn lost(written: &Value, understood: &Value) -> Option<String> {
    match written {
        Value::Object(fields) => fields.iter().find_map(|(key, value)| {
            let below = understood.get(key).map_or(Some(String::new()), |known| lost(value, known))?;
            Some(format!(".{key}{below}"))
        }),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| Some(format!("[{index}]{}", lost(item, understood.get(index)?)?))),
        _ => None,
    }
}

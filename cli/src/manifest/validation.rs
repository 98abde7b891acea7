//! Refuses a policy as the API server would, from the schema in its CustomResourceDefinition.

use std::collections::BTreeSet;

use jsonschema::{ValidationError, error::ValidationErrorKind};
use offramp_core::{policy::Policy, text::clip};
use serde_json::{Value, json};

use super::{resources, schema};

/// Validates a policy's spec. The schema's CEL rules cannot run here, so `Policy::from_spec` and this repeat them.
pub fn policy(spec: &Value) -> Result<Policy, String> {
    let spec = without_nulls(if spec.is_null() { json!({}) } else { spec.clone() });
    let policy = Policy::from_spec(&spec)?;
    let mut schema = resources::policy_spec();
    // kubectl asks for strict field validation.
    schema::each(&mut schema, &|fields| {
        if fields.contains_key("properties") {
            fields.insert("additionalProperties".into(), json!(false));
        }
    });
    let validator = jsonschema::draft4::new(&schema).map_err(|error| error.to_string())?;
    validator.validate(&spec).map_err(|error| explained(&error))?;
    let mut overrides = spec["overrides"].as_array().into_iter().flatten();
    if let Some(index) = overrides.position(|it| it.get("groups").is_none() && it.get("tags").is_none()) {
        return Err(format!("spec.overrides[{index}]: {}", resources::OVERRIDE_NEEDS_GROUPS));
    }
    repeated_name(&schema, &spec).map_or(Ok(policy), |path| Err(format!("spec{path} repeats a name")))
}

/// Removes null fields, as the API server does before it validates.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, it)| !it.is_null())
            .map(|(key, it)| (key, without_nulls(it)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn explained(error: &ValidationError<'_>) -> String {
    let step =
        |step: &str| step.parse::<usize>().map_or_else(|_| format!(".{step}"), |index| format!("[{index}]"));
    let path: String = error.instance_path().as_str().split('/').skip(1).map(step).collect();
    let sentence = match error.kind() {
        ValidationErrorKind::AdditionalProperties { unexpected } => {
            format!(
                "spec{path}.{} is not a field of the policy",
                unexpected.first().map_or("", String::as_str)
            )
        }
        ValidationErrorKind::Pattern { pattern } if pattern == resources::TIME => {
            format!("spec{path} is not a time as Kubernetes writes one, such as 2027-01-31T18:00:00Z")
        }
        // A gate's URL may hold a password.
        _ => format!("spec{path}: {}", error.masked_with("its value")),
    };
    clip(&sentence, 400)
}

/// Returns the path of the first item whose key another item of its list has.
fn repeated_name(schema: &Value, value: &Value) -> Option<String> {
    match value {
        Value::Object(fields) => fields.iter().find_map(|(key, field)| {
            Some(format!(".{key}{}", repeated_name(schema["properties"].get(key)?, field)?))
        }),
        Value::Array(items) => {
            let (key, mut seen) = (schema["x-kubernetes-list-map-keys"][0].as_str(), BTreeSet::new());
            items.iter().enumerate().find_map(|(index, item)| match key {
                Some(key) if !seen.insert(item[key].as_str()) => Some(format!("[{index}]")),
                _ => Some(format!("[{index}]{}", repeated_name(&schema["items"], item)?)),
            })
        }
        _ => None,
    }
}

//! Reads a Kubernetes object's fields as the API server does.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// Deserializes an object. Only after a failure does it drop nulls and track the field's path, as both cost time.
pub fn read<T: DeserializeOwned>(object: &Value) -> Result<T, String> {
    T::deserialize(object)
        .or_else(|_| serde_path_to_error::deserialize(without_nulls(object)))
        .map_err(|error| error.to_string())
}

fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .iter()
            .filter(|(_, it)| !it.is_null())
            .map(|(key, it)| (key.clone(), without_nulls(it)))
            .collect(),
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}

//! The fields that every object of the manifest has.

use serde_json::{Value, json};

use super::schema;

pub fn object(api_version: &str, kind: &str, name: &str, rest: Value) -> Value {
    let metadata = json!({"name": name, "labels": {"app.kubernetes.io/name": "offramp"}});
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
    schema::add(&mut object, rest);
    object
}

//! From a type's JSON Schema to the structural kind that Kubernetes takes.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Map, Value, json};

type SchemaFields = Map<String, Value>;

pub fn of<T: JsonSchema>() -> Value {
    let generator =
        SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator();
    let mut schema = generator.into_root_schema_for::<T>().to_value();
    each(&mut schema, &make_structural);
    schema
}

/// Visits a schema, and then those of its fields and items.
pub fn each(schema: &mut Value, visit: &dyn Fn(&mut SchemaFields)) {
    let Value::Object(fields) = schema else { return };
    visit(fields);
    for (key, inner) in fields {
        match (key.as_str(), inner) {
            ("properties", Value::Object(properties)) => properties.values_mut().for_each(|p| each(p, visit)),
            ("items" | "additionalProperties", inner) => each(inner, visit),
            _ => {}
        }
    }
}

pub fn without_defaults(mut schema: Value) -> Value {
    each(&mut schema, &|fields| drop(fields.shift_remove("default")));
    schema
}

/// Sets the fields of `more` on `object`.
pub fn add(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

fn make_structural(fields: &mut SchemaFields) {
    fields.retain(|key, value| !(key == "$schema" || key == "title" || value.is_null()));
    // The API server drops a null before it validates, so an optional value needs only its own type.
    for key in ["anyOf", "allOf"] {
        if let Some(Value::Array(choices)) = fields.shift_remove(key) {
            let real = choices.iter().filter(|choice| choice["type"] != "null").filter_map(Value::as_object);
            for (key, value) in real.flatten() {
                fields.entry(key).or_insert_with(|| value.clone());
            }
        }
    }
    // Variants that have doc comments come as a choice of constants.
    if let Some(Value::Array(choices)) = fields.shift_remove("oneOf") {
        let names =
            |choice: &Value| choice["enum"].as_array().cloned().unwrap_or(vec![choice["const"].clone()]);
        fields.insert("type".into(), json!("string"));
        fields.insert("enum".into(), choices.iter().flat_map(names).collect());
    }
    if let Some(Value::Array(names)) = fields.get_mut("enum") {
        names.retain(|name| !name.is_null());
    }
    if let Some(kind @ Value::Array(_)) = fields.get_mut("type") {
        *kind = kind[0].take();
    }
    if let Some(Value::String(text)) = fields.get_mut("description") {
        *text = text.replace('\n', " ");
    }
    // An empty object lets each field take its own default.
    if let Some(Value::Object(default)) = fields.get_mut("default") {
        default.clear();
    }
    if fields.get("type").is_some_and(|kind| kind == "integer") {
        fields.insert("format".into(), json!("int64"));
    }
}

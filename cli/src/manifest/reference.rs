//! The policy reference, written from the schema.

use serde_json::Value;

pub const MARKER: &str = "<!-- Generated from the schema by the tests of `offramp manifest`. -->";

/// Returns a table of the plain fields, then one for each part of the policy.
pub fn markdown(spec: &Value) -> String {
    let (parts, plain): (Vec<_>, Vec<_>) =
        fields(spec).partition(|(_, field)| fields(field).next().is_some());
    let mut text = table(plain.into_iter().flat_map(|(name, field)| rows(name, field)));
    for (name, part) in parts {
        // An override repeats every part.
        let own =
            fields(part).filter(|(field, _)| name != "overrides" || spec["properties"].get(field).is_none());
        let table = table(own.flat_map(|(field, schema)| rows(&path(name, part, field), schema)));
        text += &format!("\n### {name}\n\n{}\n{table}", description(part));
    }
    text
}

fn table(rows: impl Iterator<Item = String>) -> String {
    format!("\n| Field | Value | Default | Meaning |\n|---|---|---|---|\n{}", rows.collect::<String>())
}

/// Returns the fields of an object, or of a list's items.
fn fields(schema: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let properties = schema.get("items").unwrap_or(schema)["properties"].as_object();
    properties.into_iter().flatten().map(|(name, field)| (name.as_str(), field))
}

fn path(parent: &str, schema: &Value, field: &str) -> String {
    format!("{parent}{}.{field}", if schema["type"] == "array" { "[]" } else { "" })
}

fn rows(name: &str, schema: &Value) -> Vec<String> {
    let default = match &schema["default"] {
        Value::Null => String::new(),
        value => format!("`{}`", value.to_string().replace('"', "").replace(',', ", ")),
    };
    let row = format!("| `{name}` | {} | {default} | {} |\n", value(schema), description(schema));
    [row]
        .into_iter()
        .chain(fields(schema).flat_map(|(field, inner)| rows(&path(name, schema, field), inner)))
        .collect()
}

fn description(schema: &Value) -> &str {
    schema["description"].as_str().expect("every field of the policy has a doc comment")
}

fn value(schema: &Value) -> String {
    if let Some(names) = schema["enum"].as_array() {
        return names
            .iter()
            .filter_map(Value::as_str)
            .map(|name| format!("`{name}`"))
            .collect::<Vec<_>>()
            .join(", ");
    }
    let is_period = schema["pattern"].as_str().is_some_and(|pattern| pattern.ends_with("s)?$"));
    match schema["type"].as_str() {
        Some("array") if schema["items"].get("enum").is_some() => {
            return format!("list of {}", value(&schema["items"]));
        }
        Some("array") => "list",
        Some("object") => "map",
        Some("boolean") => "true or false",
        Some("integer") => "count",
        Some(_) if is_period => "duration",
        Some(_) if schema["format"] == "date-time" => "time",
        Some(_) => "text",
        None => "count or percentage",
    }
    .to_owned()
}

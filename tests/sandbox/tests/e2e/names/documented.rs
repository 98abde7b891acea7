//! The names that users are given, from the resources' schemas, the command's definition and the docs.

use std::{collections::BTreeMap, fs, process::Command, sync::LazyLock};

use anyhow::{Context, Result, ensure};
use offramp_sandbox::programs;
use serde_json::Value;

/// The resources that people write, and their plurals.
pub const KINDS: [(&str, &str); 4] = [
    ("RetirementPolicy", "retirementpolicies"),
    ("Roll", "rolls"),
    ("Pause", "pauses"),
    ("Retirement", "retirements"),
];

/// Each choice of a field is a name too, unless it is the default or the field treats all alike, as these do.
const ALIKE: [&str; 2] = ["days", "causes"];
/// These pages are about the sandbox, whose names are not the product's.
const OF_THE_SANDBOX: [&str; 2] = ["playground.md", "performance.md"];
/// These look like keys.
const NO_KEYS: [&str; 2] = ["offramp/demo", "terraform-aws-modules/eks"];
/// Keys that go on with a name of the user's choice.
const OPEN_KEYS: [&str; 2] = ["hold.offramp/", "kubernetes.io/cluster/"];

/// Each name, with its default if it is a field that has one.
pub static NAMES: LazyLock<BTreeMap<String, Value>> = LazyLock::new(|| {
    let mut names = fields().expect("the schemas");
    let others = flags().expect("the flags").into_iter().chain(keys_and_settings().expect("the docs"));
    names.extend(others.map(|name| (name, Value::Null)));
    names
});

fn printed_by(arguments: &str) -> Result<String> {
    let output = Command::new(programs::built("offramp")?).args(arguments.split(' ')).env_clear().output()?;
    ensure!(output.status.success(), "offramp {arguments} failed");
    Ok(String::from_utf8(output.stdout)?)
}

/// Such as `Roll stages[].soak`. An override's field is the same name as the policy's own.
pub fn field_name(kind: &str, path: &str) -> String {
    let shared = path.strip_prefix("overrides[].").filter(|rest| !["groups", "tags"].contains(rest));
    format!("{kind} {}", shared.unwrap_or(path))
}

/// Such as `RetirementPolicy repair.actions=Reboot`, for one value or for each of a list.
pub fn choice_names(field: &str, value: &Value) -> Vec<String> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().filter_map(Value::as_str).map(|choice| format!("{field}={choice}")).collect()
}

fn fields() -> Result<BTreeMap<String, Value>> {
    fn walk(kind: &str, path: &str, schema: &Value, found: &mut BTreeMap<String, Value>) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            if field["properties"].is_object() {
                walk(kind, &format!("{path}{name}."), field, found);
            } else if field["items"]["properties"].is_object() {
                walk(kind, &format!("{path}{name}[]."), &field["items"], found);
            } else {
                let whole = field_name(kind, &format!("{path}{name}"));
                let default = found.entry(whole.clone()).or_default();
                *default = field.get("default").unwrap_or(default).clone();
                let choices =
                    field.get("items").unwrap_or(field).get("enum").filter(|_| !ALIKE.contains(&&**name));
                found.extend(
                    choices.into_iter().flat_map(|it| choice_names(&whole, it)).map(|it| (it, Value::Null)),
                );
            }
        }
    }
    let (manifest, mut found): (Value, _) = (printed_by("manifest -o json")?.parse()?, BTreeMap::new());
    for (kind, _) in KINDS {
        let mut objects = manifest["items"].as_array().into_iter().flatten();
        let definition = objects.find(|object| object["spec"]["names"]["kind"] == kind).context(kind)?;
        let schema = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        walk(kind, "", &schema["properties"]["spec"], &mut found);
    }
    let defaults: Vec<_> = found.iter().flat_map(|(field, default)| choice_names(field, default)).collect();
    found.retain(|name, _| !defaults.contains(name));
    Ok(found)
}

/// Such as `offramp roll --all`. A flag that every command has counts once, as `offramp --output`.
fn flags() -> Result<Vec<String>> {
    // The script has a line for each flag of each command.
    let script = printed_by("completions fish")?;
    let word_after =
        |line: &str, text| Some(line.split_once(text)?.1.split([' ', '"', ';']).next()?.to_owned());
    let flags = script
        .lines()
        .filter(|line| line.starts_with("complete "))
        .filter_map(|line| Some((word_after(line, "_using_subcommand "), word_after(line, " -l ")?)));
    let (global, own): (Vec<_>, Vec<_>) = flags.partition(|(command, _)| command.is_none());
    let own = own.iter().filter(|(_, flag)| global.iter().all(|(_, other)| other != flag));
    let name = |(command, flag): &(Option<String>, String)| match command {
        Some(command) => format!("offramp {command} --{flag}"),
        None => format!("offramp --{flag}"),
    };
    Ok(global.iter().chain(own).map(name).collect())
}

pub fn key_name(key: &str) -> String {
    OPEN_KEYS
        .iter()
        .find(|start| key.starts_with(**start))
        .map_or(key.to_owned(), |start| format!("{start}NAME"))
}

/// Whether a word of the docs is the key of an annotation, a label, a taint or a tag.
fn is_key(word: &str) -> bool {
    let is_lower_case = |text: &str| text.chars().all(|c| c.is_ascii_lowercase() || "-:".contains(c));
    match word.split_once('/') {
        Some((prefix, name)) => {
            let is_domain = prefix.starts_with(char::is_alphabetic) && prefix.contains(['.', '-']);
            let is_path_or_version = name.contains('.') || name.starts_with("v1") || name.is_empty();
            (is_domain || prefix == "offramp") && !is_path_or_version && !NO_KEYS.contains(&word)
        }
        None => ["aws:", "eks:"].iter().any(|start| word.starts_with(start)) && is_lower_case(word),
    }
}

/// The text of each page that users read.
pub fn pages() -> Result<Vec<String>> {
    let mut paths = vec![programs::repository().join("README.md")];
    for folder in ["docs", "docs/reference"] {
        for page in fs::read_dir(programs::repository().join(folder))? {
            paths.push(page?.path());
        }
    }
    paths.retain(|path| {
        path.extension().is_some_and(|it| it == "md")
            && !OF_THE_SANDBOX.iter().any(|name| path.ends_with(name))
    });
    Ok(paths.iter().map(fs::read_to_string).collect::<Result<_, _>>()?)
}

fn keys_and_settings() -> Result<Vec<String>> {
    let mut found = Vec::new();
    for text in pages()? {
        for word in text.split(|c: char| !c.is_ascii_alphanumeric() && !"._-:/".contains(c)) {
            // A taint's effect follows a colon.
            let word = if word.contains('/') { word.split(':').next().unwrap_or(word) } else { word };
            let word = word.trim_end_matches(['.', ':']);
            found.extend((is_key(word) || word.starts_with("OFFRAMP_")).then(|| key_name(word)));
        }
    }
    Ok(found)
}

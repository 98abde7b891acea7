//! Collects NTH's settings from its Helm values, or from its Deployment or DaemonSet.

use serde_json::{Map, Value};

use super::catalog::{self, Fate, KNOWN, Known};
use crate::{
    exit::Problem,
    input::{Input, objects},
};

const CHART: &str = "aws-node-termination-handler";

/// A setting that the file gives.
pub struct Setting {
    /// As the file spells it.
    pub name: String,
    /// What it is, under its current name.
    pub known: Option<&'static Known>,
    /// Absent if it is kept elsewhere, such as in a Secret.
    pub value: Option<String>,
    /// Of two that are the same setting, the higher one counts, and then the later one.
    pub rank: u8,
}

#[derive(Default)]
pub struct Source {
    pub settings: Vec<Setting>,
    /// Places that may hold further settings.
    pub unread: Vec<&'static str>,
}

pub fn read(input: &Input) -> Result<Source, Problem> {
    let problem = |cause, fix| Problem::misuse(format!("{}: {cause}", input.name()), fix);
    let documents: Vec<Value> = input.documents()?;
    let mut sources: Vec<Source> =
        objects(&documents).flat_map(sources_in).filter(Source::is_of_nth).collect();
    match (sources.pop(), sources.len()) {
        (Some(source), 0) => Ok(source),
        (Some(_), _) => Err(problem("it sets NTH up more than once", "give one installation at a time")),
        (None, _) => Err(problem(
            "it holds no setting of aws-node-termination-handler",
            "give the output of `helm get values RELEASE --all` or of `kubectl get deployment NAME -o yaml`",
        )),
    }
}

fn sources_in(object: &Value) -> Vec<Source> {
    let values = match object["kind"].as_str() {
        Some("HelmRelease") => &object["spec"]["values"],
        Some("Pod") => return list(&object["spec"]["containers"]).iter().map(container).collect(),
        Some(_) => {
            return list(&object["spec"]["template"]["spec"]["containers"]).iter().map(container).collect();
        }
        None => object.get(CHART).unwrap_or(object),
    };
    values.as_object().map(helm).into_iter().collect()
}

fn helm(values: &Map<String, Value>) -> Source {
    let mut source = Source::default();
    // `helm get values` starts with a title, which YAML reads as a key with no value.
    for (key, value) in values.iter().filter(|(key, value)| *key != "extraEnv" && !is_blank(value)) {
        let known = KNOWN.iter().find(|known| known.helm.contains(&key.as_str()));
        let is_reference = key.ends_with("SecretName") || key.ends_with("ConfigMapName");
        source.add(key, known, (!is_reference).then(|| scalar(value)), false);
    }
    // The chart puts these last, so they win.
    values.get("extraEnv").into_iter().for_each(|variables| source.environment(variables));
    source
}

fn container(container: &Value) -> Source {
    let mut source = Source::default();
    source.environment(&container["env"]);
    let words: Vec<_> =
        list(&container["command"]).iter().chain(list(&container["args"])).map(scalar).collect();
    source.flags(&words);
    if !is_blank(&container["envFrom"]) {
        source.unread.push("envFrom");
    }
    if words.iter().any(|word| !word.starts_with('-') && word.contains(" -")) {
        source.unread.push("a shell command");
    }
    source
}

impl Source {
    fn environment(&mut self, variables: &Value) {
        for variable in list(variables) {
            let Some(name) = variable["name"].as_str() else { continue };
            let value = Some(&variable["value"]).filter(|value| !is_blank(value)).map(scalar);
            if value.is_some() || !is_blank(&variable["valueFrom"]) {
                self.add(name, catalog::by_variable(name), value, false);
            }
        }
    }

    /// As Go reads them: one dash or two, and a switch takes a value only after `=`.
    fn flags(&mut self, words: &[String]) {
        let mut words = words.iter().peekable();
        while let Some(word) = words.next() {
            let Some(flag) = word.strip_prefix('-').map(|flag| flag.trim_start_matches('-')) else {
                continue;
            };
            let (flag, joined) =
                flag.split_once(['=', ' ']).map_or((flag, None), |(f, value)| (f, Some(value)));
            let known = catalog::by_variable(&flag.to_uppercase().replace('-', "_"));
            let value = match (joined, known) {
                (Some(value), _) => Some(value),
                (None, Some(known)) if known.is_switch => Some("true"),
                (None, Some(_)) => words.next().map(String::as_str),
                (None, None) => words.next_if(|word| !word.starts_with('-')).map(String::as_str),
            };
            if !flag.is_empty() {
                self.add(&format!("--{flag}"), known, Some(value.unwrap_or_default().to_owned()), true);
            }
        }
    }

    fn add(&mut self, name: &str, known: Option<&'static Known>, value: Option<String>, is_flag: bool) {
        let renamed = known.and_then(|known| match known.fate {
            Fate::Renamed(current) => catalog::by_variable(current),
            _ => None,
        });
        // Kubernetes fills in `$(NAME)` from the environment.
        let value = match value.as_deref().and_then(|value| value.strip_prefix("$(")?.strip_suffix(')')) {
            Some(name) => {
                self.settings.iter().rev().take(1000).find(|s| s.name == name).and_then(|s| s.value.clone())
            }
            None => value,
        };
        let rank = 2 * u8::from(renamed.is_none()) + u8::from(is_flag);
        self.settings.push(Setting { name: name.to_owned(), known: renamed.or(known), value, rank });
    }

    /// Sidecars and other charts have a log level or a region too.
    fn is_of_nth(&self) -> bool {
        const COMMON: [&str; 8] =
            ["AWS_", "LOG_", "JSON_", "NODE_NAME", "POD_NAME", "NAMESPACE", "KUBE_", "KUBERNETES_S"];
        let mut known = self.settings.iter().filter_map(|setting| setting.known);
        known.any(|known| !COMMON.iter().any(|start| known.variable.starts_with(start)))
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// NTH takes an empty value as unset.
fn is_blank(value: &Value) -> bool {
    value.is_null()
        || value == ""
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

fn scalar(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

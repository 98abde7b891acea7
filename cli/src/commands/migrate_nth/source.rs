//! Collects NTH's settings from a release's Helm values, or from its Deployment or DaemonSet.

use std::path::Path;

use serde_json::{Map, Value};

use super::{
    catalog::{self, KNOWN, Known, SettingFate},
    releases::{CHART, ConfigMaps, Release, list, releases_in},
};
use crate::{
    exit::Problem,
    input::{Input, objects},
};

/// A setting that the file gives.
pub struct Setting {
    /// The name as the file spells it.
    pub name: String,
    /// Its entry in the catalog, under its current name.
    pub known: Option<&'static Known>,
    /// The value. Absent if it is kept elsewhere, such as in a Secret.
    pub value: Option<String>,
    /// Its precedence. If a setting is given twice, the higher rank counts, and then the later one.
    pub rank: u8,
}

#[derive(Default)]
pub struct Source {
    pub settings: Vec<Setting>,
    /// Places that may hold further settings.
    pub unread: Vec<String>,
    /// What the file that `WEBHOOK_TEMPLATE_FILE` names holds, if its ConfigMap was given too.
    pub template_file: Option<String>,
    /// A chart's or an image's name shows that it is NTH.
    is_named: bool,
}

/// Returns one source for each installation or DaemonSet, and at least one.
pub fn read(input: &Input) -> Result<Vec<Source>, Problem> {
    const FIX: &str =
        "give the output of `helm get values RELEASE --all` or of `kubectl get deployment NAME -o yaml`";
    let documents: Vec<Value> =
        input.documents().map_err(|problem| match input.text().contains("\"helm_release\"") {
            true => Problem::misuse(
                format!("{}: it is Terraform, whose values are known only once applied", input.name()),
                FIX,
            ),
            false => problem,
        })?;
    let config_maps = ConfigMaps::among(&documents);
    let mut sources: Vec<_> =
        objects(&documents).flat_map(|object| sources_in(object, &config_maps)).collect();
    let is_values_file =
        matches!((&documents[..], &sources[..]), ([only], [_]) if only.get("kind").is_none());
    sources.retain(|source| {
        source.is_named || source.has_own_setting() || (is_values_file && source.fits_the_chart())
    });
    if sources.is_empty() {
        return Err(Problem::misuse(format!("{}: it holds no setting of {CHART}", input.name()), FIX));
    }
    Ok(sources)
}

fn sources_in(object: &Value, config_maps: &ConfigMaps<'_>) -> Vec<Source> {
    let pod = if object["kind"] == "Pod" { &object["spec"] } else { &object["spec"]["template"]["spec"] };
    let containers = list(&pod["containers"]).iter().map(|it| container(it, pod, config_maps));
    containers.chain(releases_in(object, config_maps).into_iter().map(|it| helm(it, config_maps))).collect()
}

fn helm(Release { values, is_named, unread }: Release, config_maps: &ConfigMaps<'_>) -> Source {
    let mut source = Source { is_named, unread, ..Source::default() };
    // `helm get values` starts with a title, which YAML reads as a key with no value.
    for (key, value) in values.iter().filter(|(key, value)| *key != "extraEnv" && !is_blank(value)) {
        let known = KNOWN.iter().find(|known| known.helm.contains(&key.as_str()));
        let is_reference = key.ends_with("SecretName") || key.ends_with("ConfigMapName");
        source.add(key, known, (!is_reference).then(|| scalar(value)), false);
    }
    let template = values.get("webhookTemplateConfigMapName").zip(values.get("webhookTemplateConfigMapKey"));
    source.template_file =
        template.and_then(|(name, key)| config_maps.get(name, key.as_str()?)).map(str::to_owned);
    // The chart puts these last, so they win.
    values.get("extraEnv").into_iter().for_each(|variables| source.environment(variables, config_maps));
    source
}

fn container(container: &Value, pod: &Value, config_maps: &ConfigMaps<'_>) -> Source {
    let is_named = container["image"].as_str().is_some_and(|image| image.contains(CHART));
    let mut source = Source { is_named, ..Source::default() };
    for from in list(&container["envFrom"]) {
        match config_maps.data(&from["configMapRef"]["name"]) {
            Some(data) => data.iter().filter(|(_, value)| !is_blank(value)).for_each(|(key, value)| {
                let name = format!("{}{key}", from["prefix"].as_str().unwrap_or_default());
                source.add(&name, catalog::by_variable(&name), Some(scalar(value)), false);
            }),
            None => source.unread.push("envFrom".into()),
        }
    }
    source.environment(&container["env"], config_maps);
    let words: Vec<_> =
        list(&container["command"]).iter().chain(list(&container["args"])).map(scalar).collect();
    match &words[..] {
        [shell, options, script, ..]
            if shell.ends_with("sh") && options.starts_with('-') && options.ends_with('c') =>
        {
            let words = shlex::split(script).unwrap_or_default();
            let own = words.iter().skip_while(|word| !word.ends_with("node-termination-handler"));
            source.flags(
                &own.take_while(|word| !["&&", "||", "|", ";"].contains(&word.as_str()))
                    .cloned()
                    .collect::<Vec<_>>(),
            );
            source.unread.push("what the shell command does besides passing flags".into());
        }
        words => source.flags(words),
    }
    let is_file =
        |setting: &&Setting| setting.known.is_some_and(|known| known.variable == "WEBHOOK_TEMPLATE_FILE");
    let path = source.settings.iter().rfind(is_file).and_then(|setting| setting.value.as_deref());
    source.template_file = path.and_then(|path| mounted_file(Path::new(path), container, pod, config_maps));
    source
}

fn mounted_file(path: &Path, container: &Value, pod: &Value, config_maps: &ConfigMaps<'_>) -> Option<String> {
    list(&container["volumeMounts"]).iter().find_map(|mount| {
        let below = path.strip_prefix(mount["mountPath"].as_str()?).ok()?.to_str()?;
        let file = mount["subPath"].as_str().filter(|_| below.is_empty()).unwrap_or(below);
        let volume =
            &list(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"])?["configMap"];
        let item = list(&volume["items"]).iter().find(|item| item["path"] == file);
        config_maps
            .get(&volume["name"], item.and_then(|item| item["key"].as_str()).unwrap_or(file))
            .map(str::to_owned)
    })
}

impl Source {
    fn environment(&mut self, variables: &Value, config_maps: &ConfigMaps<'_>) {
        for variable in list(variables) {
            let Some(name) = variable["name"].as_str() else { continue };
            let from = &variable["valueFrom"]["configMapKeyRef"];
            let kept =
                from["key"].as_str().and_then(|key| config_maps.get(&from["name"], key)).map(str::to_owned);
            let value = Some(&variable["value"]).filter(|value| !is_blank(value)).map(scalar).or(kept);
            if value.is_some() || !is_blank(&variable["valueFrom"]) {
                self.add(name, catalog::by_variable(name), value, false);
            }
        }
    }

    /// Adds the flags as Go reads them: one dash or two, and a switch takes a value only after `=`.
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
            SettingFate::Renamed(current) => catalog::by_variable(current),
            _ => None,
        });
        // Kubernetes fills in `$(NAME)` from the environment.
        let value = match value.as_deref().and_then(|value| value.strip_prefix("$(")?.strip_suffix(')')) {
            Some(name) => {
                self.settings.iter().rev().take(1000).find(|s| s.name == name).and_then(|s| s.value.clone())
            }
            None => value,
        };
        // What Flux, Terraform, a shell or a generator would fill in is not known here.
        let is_template = known.is_some_and(|known| known.variable == "WEBHOOK_TEMPLATE");
        let is_placeholder = |value: &String| {
            value.contains("${") || (!is_template && (value.contains("{{") || value.starts_with('$')))
        };
        let value = value.filter(|value| !is_placeholder(value));
        let rank = 2 * u8::from(renamed.is_none()) + u8::from(is_flag);
        self.settings.push(Setting { name: name.to_owned(), known: renamed.or(known), value, rank });
    }

    fn fits_the_chart(&self) -> bool {
        !self.settings.is_empty()
            && self.settings.iter().all(|it| it.known.is_some() || catalog::is_about_the_pod(&it.name))
    }

    /// Whether it has a setting specific to NTH. Sidecars and other charts have a log level or a region too.
    pub fn has_own_setting(&self) -> bool {
        const COMMON: [&str; 8] =
            ["AWS_", "LOG_", "JSON_", "NODE_NAME", "POD_NAME", "NAMESPACE", "KUBE_", "KUBERNETES_S"];
        let mut known = self.settings.iter().filter_map(|setting| setting.known);
        known.any(|known| !COMMON.iter().any(|start| known.variable.starts_with(start)))
    }
}

/// Whether the value is null or empty, which NTH takes as unset.
fn is_blank(value: &Value) -> bool {
    value.is_null()
        || value == ""
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

fn scalar(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

//! Finds a Helm release's values in the resources of the tools that install one.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::input::{Input, objects};

pub const CHART: &str = "aws-node-termination-handler";

/// The data of a file's ConfigMaps, by name.
pub struct ConfigMaps<'a>(BTreeMap<&'a str, &'a Value>);

impl<'a> ConfigMaps<'a> {
    pub fn among(documents: &'a [Value]) -> Self {
        let config_maps = objects(documents).filter(|object| object["kind"] == "ConfigMap");
        Self(config_maps.filter_map(|it| Some((it["metadata"]["name"].as_str()?, &it["data"]))).collect())
    }

    pub fn get(&self, name: &Value, key: &str) -> Option<&str> {
        self.data(name)?.get(key)?.as_str()
    }

    pub fn data(&self, name: &Value) -> Option<&Map<String, Value>> {
        self.0.get(name.as_str()?)?.as_object()
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[derive(Default)]
pub struct Release {
    pub values: Map<String, Value>,
    /// Whether something other than its values shows that the release is NTH.
    pub is_named: bool,
    /// Places that may hold further values.
    pub unread: Vec<String>,
}

pub fn releases_in(object: &Value, config_maps: &ConfigMaps<'_>) -> Vec<Release> {
    let spec = &object["spec"];
    match object["kind"].as_str() {
        Some("HelmRelease") => vec![flux(spec, config_maps)],
        Some("Application") => argo_cd(spec, &Value::Null),
        Some("ApplicationSet") => argo_cd(&spec["template"]["spec"], &spec["generators"]),
        Some("HelmChart" | "HelmChartConfig") => vec![k3s(spec)],
        Some("Cluster") => kops(spec).into_iter().collect(),
        _ if object["helmCharts"].is_array() => list(&object["helmCharts"]).iter().map(kustomize).collect(),
        None if object["releases"].is_array() => list(&object["releases"]).iter().map(helmfile).collect(),
        None if object.is_object() => {
            let mut release = Release::default();
            release.merge(object);
            vec![release]
        }
        _ => Vec::new(),
    }
}

fn flux(spec: &Value, config_maps: &ConfigMaps<'_>) -> Release {
    let mut release = Release::of_chart(&json!([spec["chart"], spec["chartRef"]]));
    release.cannot_read("valuesFiles", &spec["chart"]["spec"]["valuesFiles"]);
    for from in list(&spec["valuesFrom"]) {
        let key = from["valuesKey"].as_str().unwrap_or("values.yaml");
        let found = config_maps.get(&from["name"], key).filter(|_| from["kind"] == "ConfigMap");
        match (found, from["targetPath"].as_str()) {
            (Some(text), Some(path)) => release.set(path, &json!(text)),
            (Some(text), None) => release.merge_text("valuesFrom", &json!(text)),
            (None, _) => {
                let [kind, name] = ["kind", "name"].map(|field| from[field].as_str().unwrap_or_default());
                release.unread.push(format!("valuesFrom ({kind} {name})"));
            }
        }
    }
    release.merge(&spec["values"]);
    release.cannot_read("postRenderers", &spec["postRenderers"]);
    release
}

fn argo_cd(spec: &Value, generators: &Value) -> Vec<Release> {
    let release = |source: &Value| {
        let (chart, helm) = (json!([source["chart"], source["path"]]), &source["helm"]);
        let is_placeholder = chart.to_string().contains("{{");
        let mut release = Release::of_chart(&json!([chart, is_placeholder.then_some(generators)]));
        release.cannot_read("helm.valueFiles", &helm["valueFiles"]);
        // Argo CD takes one of the two, and does not merge them.
        match &helm["valuesObject"] {
            Value::Null => release.merge_text("helm.values", &helm["values"]),
            values => release.merge(values),
        }
        release.set_each(&helm["parameters"]);
        release.cannot_read("helm.fileParameters", &helm["fileParameters"]);
        release
    };
    list(&spec["sources"]).iter().chain(spec.get("source")).map(release).collect()
}

fn k3s(spec: &Value) -> Release {
    let mut release = Release::of_chart(&spec["chart"]);
    release.merge_text("valuesContent", &spec["valuesContent"]);
    release.merge(&spec["values"]);
    release.cannot_read("valuesSecrets", &spec["valuesSecrets"]);
    spec["set"].as_object().into_iter().flatten().for_each(|(path, value)| release.set(path, value));
    release
}

/// Returns NTH's settings in a kOps spec. kOps reads a queue by default, and always turns Kubernetes Events on.
fn kops(spec: &Value) -> Option<Release> {
    const FIELD: &str = "nodeTerminationHandler";
    let settings =
        spec.get(FIELD).or(spec["cloudProvider"]["aws"].get(FIELD)).filter(|it| it["enabled"] != false)?;
    let mut release = Release { is_named: true, ..Release::default() };
    release.merge(&json!({"enableSQSTerminationDraining": true, "emitKubernetesEvents": true}));
    release.merge(settings);
    Some(release)
}

fn kustomize(chart: &Value) -> Release {
    let mut release = Release::of_chart(&chart["name"]);
    release.cannot_read("valuesFile", &chart["valuesFile"]);
    release.cannot_read("additionalValuesFiles", &chart["additionalValuesFiles"]);
    release.merge(&chart["valuesInline"]);
    release
}

fn helmfile(entry: &Value) -> Release {
    let mut release = Release::of_chart(&entry["chart"]);
    for values in list(&entry["values"]) {
        match values.as_str() {
            Some(file) => release.unread.push(format!("the file {file}")),
            None => release.merge(values),
        }
    }
    release.cannot_read("secrets", &entry["secrets"]);
    release.set_each(&entry["set"]);
    release
}

impl Release {
    fn of_chart(chart: &Value) -> Self {
        Self { is_named: chart.to_string().contains(CHART), ..Self::default() }
    }

    /// Merges in values, whose settings are top-level keys or, in an umbrella chart, below the chart's name.
    fn merge(&mut self, values: &Value) {
        self.is_named |= values.get(CHART).is_some();
        self.values.extend(values.get(CHART).unwrap_or(values).as_object().cloned().unwrap_or_default());
    }

    fn merge_text(&mut self, field: &str, text: &Value) {
        let Some(text) = text.as_str() else { return };
        match Input::from_bytes(field, text).and_then(|input| input.documents::<Value>()) {
            Ok(documents) => documents.iter().for_each(|values| self.merge(values)),
            Err(problem) => self.unread.push(format!("{field} ({})", problem.cause)),
        }
    }

    fn set_each(&mut self, parameters: &Value) {
        list(parameters)
            .iter()
            .for_each(|it| self.set(it["name"].as_str().unwrap_or_default(), &it["value"]));
    }

    /// Sets one value, as `helm --set` does.
    fn set(&mut self, path: &str, value: &Value) {
        let path = path.strip_prefix(CHART).and_then(|below| below.strip_prefix('.')).unwrap_or(path);
        match path.split(['.', '[']).next().unwrap_or_default() {
            "extraEnv" => self.unread.push(format!("the parameter {path}")),
            key => _ = self.values.insert(key.to_owned(), value.clone()),
        }
    }

    fn cannot_read(&mut self, field: &str, value: &Value) {
        if value.is_string() || !list(value).is_empty() {
            self.unread.push(field.to_owned());
        }
    }
}

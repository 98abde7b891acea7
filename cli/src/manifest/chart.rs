//! The parts of the Helm chart that come from the manifest.

use offramp_core::NAMESPACE;
use serde_json::{Value, json};

use super::{access, admission, node_claims, object::object, resources, schema};

const HEADER: &str = "{{- /* Generated from the source of `offramp manifest`. */}}\n";
const NODE_POOLS_NEED_POLICIES: &str = r#"{{- if and .Values.nodePools (not .Values.admissionPolicy) }}
{{- fail "nodePools needs admissionPolicy, without which its role could launch any machine" }}
{{- end }}
"#;

fn documents(objects: impl IntoIterator<Item = Value>) -> String {
    objects.into_iter().map(|object| format!("---\n{}", serde_saphyr::to_string(&object).unwrap())).collect()
}

fn only_if(condition: &str, objects: impl IntoIterator<Item = Value>) -> String {
    format!("{{{{- if {condition} }}}}\n{}{{{{- end }}}}\n", documents(objects))
}

/// Tells Helm and Argo CD never to delete the object. A definition would take its records, the namespace its Lease.
fn kept(mut object: Value) -> Value {
    object["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false,Delete=false"});
    object
}

fn is_of_policy(definition: &Value) -> bool {
    definition["spec"]["names"]["kind"] == "RetirementPolicy"
}

/// Returns the definitions other than the policy's, as templates, since Helm never upgrades what is in `crds/`.
pub fn definitions() -> String {
    HEADER.to_owned()
        + &documents(resources::definitions().into_iter().filter(|it| !is_of_policy(it)).map(kept))
}

/// Returns the policy's definition for `crds/`, marked with the docs' release name so that `policy-definition.yaml` can
/// adopt it.
pub fn policy_definition() -> String {
    let mut definition = kept(resources::definitions().into_iter().find(is_of_policy).unwrap());
    let metadata = &mut definition["metadata"];
    metadata["labels"]["app.kubernetes.io/managed-by"] = json!("Helm");
    metadata["annotations"]["meta.helm.sh/release-name"] = json!("offramp");
    metadata["annotations"]["meta.helm.sh/release-namespace"] = json!("kube-system");
    super::yaml(&[definition]).unwrap()
}

/// Returns a template of the functions' roles under a condition. With the value `shadow` they only read.
fn roles_if(condition: &str, roles: impl Into<Vec<Value>>) -> String {
    let roles = roles.into();
    only_if(&format!("and {condition} .Values.shadow"), access::for_shadow_mode(roles.clone()))
        + &only_if(&format!("and {condition} (not .Values.shadow)"), roles)
}

pub fn access() -> String {
    let gate = documents(access::prometheus_service(&"xnamespace/xname:xport".parse().unwrap()))
        .replace("xnamespace", "{{ dir . | quote }}")
        .replace("offramp-gate-xname-xport", r#"offramp-gate-{{ base . | replace ":" "-" }}"#)
        .replace("xname:xport", "{{ base . }}");
    [
        HEADER.to_owned(),
        only_if(
            &format!("ne .Release.Namespace {NAMESPACE:?}"),
            [kept(object("v1", "Namespace", NAMESPACE, json!({})))],
        ),
        roles_if("true", access::of_functions()),
        documents(access::unbound()),
        only_if(".Values.admissionPolicy", admission::objects()),
        roles_if(".Values.extraReplica", access::extra_replica()),
        only_if("and .Values.extraReplica .Values.admissionPolicy", admission::extra_replica()),
        only_if("and .Values.startNewFirst .Values.admissionPolicy", admission::start_new_first()),
        roles_if(".Values.startNewFirst .Values.admissionPolicy", access::start_new_first()),
        NODE_POOLS_NEED_POLICIES.to_owned(),
        only_if(".Values.nodePools", node_claims::policies()),
        roles_if(".Values.nodePools", access::node_pools()),
        format!("{{{{- range .Values.prometheusServices }}}}\n{gate}{{{{- end }}}}\n"),
    ]
    .concat()
}

pub fn values_schema() -> String {
    let (flag, text, free) =
        (json!({"type": "boolean"}), json!({"type": "string"}), json!({"type": "object"}));
    let labels = json!({"type": "object", "additionalProperties": text});
    let fields = |properties| json!({"type": "object", "properties": properties});
    let optional = fields(json!({"enabled": flag, "labels": labels}));
    let mut root = fields(json!({
        "global": free,
        "enabled": flag,
        "shadow": flag,
        "admissionPolicy": flag,
        "extraReplica": flag,
        "startNewFirst": flag,
        "nodePools": flag,
        "docsUrl": text,
        "prometheusServices": {"type": "array", "items": {"type": "string", "pattern": "^[a-z0-9-]+/[a-z0-9-]+:[a-z0-9-]+$"}},
        "policy": schema::without_defaults(resources::policy_spec()),
        "exporter": fields(json!({
            "enabled": flag,
            "image": fields(json!({"repository": text, "tag": text})),
            "imagePullSecrets": {"type": "array", "items": free},
            "resources": free,
            "nodeSelector": labels,
            "tolerations": {"type": "array", "items": free},
            "podAnnotations": labels,
            "serviceMonitor": optional,
            "prometheusRule": optional,
            "grafanaDashboard": optional,
        })),
    }));
    schema::each(&mut root, &|fields| {
        if fields.contains_key("x-kubernetes-int-or-string") {
            fields.insert("type".into(), json!(["integer", "string"]));
        }
        if fields.contains_key("properties") {
            fields.insert("additionalProperties".into(), json!(false));
        }
        fields.retain(|key, _| !key.starts_with("x-kubernetes-") && key != "format" && key != "description");
    });
    serde_json::to_string_pretty(&root).unwrap() + "\n"
}

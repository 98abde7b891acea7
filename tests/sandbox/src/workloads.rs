//! Things to run in the cluster, as JSON that a test may adjust before it creates them.

use anyhow::{Result, ensure};
use offramp_core::InstanceId;
use serde_json::{Value, json};

use crate::{Sandbox, kubernetes::GROUP_LABEL};

pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
pub const PDBS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";

/// What the pods of one application look like. They have the label `app`.
#[derive(Clone)]
pub struct App {
    name: String,
    namespace: String,
    pub template: Value,
}

impl App {
    pub fn new(name: &str) -> Self {
        let template = json!({
            "metadata": {"labels": {"app": name}},
            "spec": {"containers": [{"name": "main", "image": "app"}]},
        });
        Self { name: name.into(), namespace: "default".into(), template }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    #[must_use]
    pub fn in_namespace(self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    #[must_use]
    pub fn annotated(mut self, key: &str, value: &str) -> Self {
        self.template["metadata"]["annotations"][key] = value.into();
        self
    }

    /// Its pods are evicted as they are: none gets a successor first, and one with no controller may be lost.
    #[must_use]
    pub fn plainly_evicted(self) -> Self {
        self.annotated("offramp/action", "Evict")
    }

    #[must_use]
    pub fn with_grace(mut self, seconds: u32) -> Self {
        self.template["spec"]["terminationGracePeriodSeconds"] = seconds.into();
        self
    }

    #[must_use]
    pub fn only_in(mut self, group: &str) -> Self {
        self.template["spec"]["nodeSelector"] = json!({GROUP_LABEL: group});
        self
    }

    /// Its pods go to the nodes with this label for as long as those take them.
    #[must_use]
    pub(crate) fn preferring(mut self, label: &str, value: &str) -> Self {
        let term = json!({"key": label, "operator": "In", "values": [value]});
        self.template["spec"]["affinity"] = json!({"nodeAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": {"matchExpressions": [term]}}],
        }});
        // The default constraints would spread the pods whatever they prefer.
        self.template["spec"]["topologySpreadConstraints"] = json!([{
            "maxSkew": 1, "topologyKey": "kubernetes.io/os", "whenUnsatisfiable": "ScheduleAnyway",
        }]);
        self
    }

    fn object(&self, version: &str, kind: &str, mut spec: Value) -> Value {
        spec["selector"] = json!({"matchLabels": {"app": self.name}});
        let metadata = json!({"name": self.name, "namespace": self.namespace});
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
    }

    /// One pod with no controller, already bound.
    pub fn pod(&self, name: &str, node: &str) -> Value {
        let mut pod = self.template.clone();
        (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
        (pod["metadata"]["name"], pod["metadata"]["namespace"]) = (name.into(), json!(self.namespace));
        pod["spec"]["nodeName"] = node.into();
        pod
    }

    pub fn deployment(&self, replicas: usize) -> Value {
        self.object("apps/v1", "Deployment", json!({"replicas": replicas, "template": self.template}))
    }

    pub fn daemon_set(&self) -> Value {
        self.object("apps/v1", "DaemonSet", json!({"template": self.template}))
    }

    pub fn job(&self, retries: u32) -> Value {
        let mut template = self.template.clone();
        template["spec"]["restartPolicy"] = "Never".into();
        let metadata = json!({"name": self.name, "namespace": self.namespace});
        let spec = json!({"backoffLimit": retries, "template": template});
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
    }

    pub fn stateful_set(&self) -> Value {
        self.object("apps/v1", "StatefulSet", json!({"serviceName": self.name, "template": self.template}))
    }

    /// `rule` is such as `{"minAvailable": 1}`.
    pub fn pdb(&self, rule: Value) -> Value {
        self.object("policy/v1", "PodDisruptionBudget", rule)
    }
}

impl Sandbox {
    /// A claim of the default namespace, bound to a disk of this instance.
    pub async fn add_local_claim(&self, id: &InstanceId, name: &str) -> Result<()> {
        let here = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [self.node_name(id)]});
        self.add_claim(name, json!({"local": {"path": "/mnt/disk"}}), here).await
    }

    /// The same with an EBS volume in this zone.
    pub async fn add_zonal_claim(&self, zone: &str, name: &str) -> Result<()> {
        let there = json!({"key": "topology.kubernetes.io/zone", "operator": "In", "values": [zone]});
        self.add_claim(name, json!({"csi": {"driver": "ebs.csi.aws.com", "volumeHandle": name}}), there).await
    }

    async fn add_claim(&self, name: &str, mut spec: Value, place: Value) -> Result<()> {
        let (size, modes) = (json!({"storage": "1Gi"}), ["ReadWriteOnce"]);
        (spec["capacity"], spec["accessModes"]) = (size.clone(), json!(modes));
        spec["claimRef"] = json!({"namespace": "default", "name": name});
        spec["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [place]}]}});
        let volume =
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec});
        // No volume controller runs, so the binding is written out.
        let claim = json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "metadata": {"name": name, "namespace": "default", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
            "spec": {"volumeName": name, "accessModes": modes, "resources": {"requests": size}},
        });
        for (object, path) in
            [(volume, "persistentvolumes"), (claim, "namespaces/default/persistentvolumeclaims")]
        {
            self.api.create(object).await?;
            self.api
                .patch(&format!("/api/v1/{path}/{name}/status"), json!({"status": {"phase": "Bound"}}))
                .await?;
        }
        Ok(())
    }

    /// Runs a Deployment whose pods all start on this instance, and move elsewhere when they must.
    pub async fn deploy_on(&self, id: &InstanceId, app: App, replicas: usize) -> Result<App> {
        let node = self.node_name(id);
        // The scheduler may not have heard of the node yet, and would then settle for another.
        let mut scout = App::new("scout").pod("scout", "");
        scout["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node});
        self.api.create(scout).await?;
        self.ready_pods("scout", 1).await?;
        self.api.delete_with(&format!("{PODS}/scout"), json!({"gracePeriodSeconds": 0})).await?;

        let app = app.preferring("kubernetes.io/hostname", &node);
        self.api.create(app.deployment(replicas)).await?;
        let pods = self.ready_pods(&app.name, replicas).await?;
        ensure!(
            pods.iter().all(|pod| pod["spec"]["nodeName"] == node),
            "a pod of {} is not on {node}",
            app.name
        );
        Ok(app)
    }
}

pub fn is_ready(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

pub fn is_stopping(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_string()
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

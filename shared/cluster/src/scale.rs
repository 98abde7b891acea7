//! The desired size of a workload of any kind, from its scale subresource.

use http::StatusCode;
use offramp_core::objects::WorkloadRef;
use offramp_engine::Result;
use serde::Deserialize;

use crate::{
    paths::{self, named},
    transport::{Call, Transport},
};

#[derive(Deserialize)]
struct Discovery {
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    name: String,
    kind: String,
}

#[derive(Deserialize)]
struct Scale {
    spec: ScaleSpec,
}

#[derive(Deserialize)]
struct ScaleSpec {
    /// Left out if it is 0.
    #[serde(default)]
    replicas: u32,
}

impl Transport {
    pub async fn desired_replicas(&self, workload: &WorkloadRef) -> Result<Option<u32>> {
        let Some(api) = paths::api(&workload.api_version).filter(|_| paths::is_name(&workload.name)) else {
            return Ok(None);
        };
        let Some(plural) = self.scalable_resource(&api, &workload.kind).await? else { return Ok(None) };
        let path = named(&paths::namespaced(&api, &workload.namespace, &plural), &workload.name);
        let answer = self.send(&Call::get(format!("{path}/scale"))).await?;
        Ok(Some(if answer.is_absent() { 0 } else { answer.parse::<Scale>()?.spec.replicas }))
    }

    async fn scalable_resource(&self, api: &str, kind: &str) -> Result<Option<String>> {
        if api == "/apis/apps/v1" && ["Deployment", "StatefulSet", "ReplicaSet"].contains(&kind) {
            return Ok(Some(format!("{}s", kind.to_lowercase())));
        }
        let answer = self.send(&Call::get(api)).await?;
        if answer.code == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let resources = answer.parse::<Discovery>()?.resources;
        let has_scale = |name: &String| resources.iter().any(|other| other.name == format!("{name}/scale"));
        Ok(resources.iter().find(|it| it.kind == kind && has_scale(&it.name)).map(|it| it.name.clone()))
    }
}

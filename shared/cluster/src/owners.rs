//! A pod's owner: whole where the role allows that, and else its size from the scale subresource.

use http::StatusCode;
use offramp_core::kubernetes::{OwnerSpec, WorkloadRef, rbac};
use offramp_engine::Result;
use serde::Deserialize;

use crate::{
    paths::{self, named},
    transport::{ApiCall, Transport},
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
    /// The number of replicas, which the API server leaves out if it is 0.
    #[serde(default)]
    replicas: u32,
}

impl Transport {
    pub async fn owner(&self, owner: &WorkloadRef) -> Result<OwnerSpec> {
        let Some(api) = paths::api(&owner.api_version).filter(|_| paths::is_name(&owner.name)) else {
            return Ok(OwnerSpec::default());
        };
        let path = |plural: &str| named(&paths::namespaced(&api, &owner.namespace, plural), &owner.name);
        let (group, plural) = (owner.api_version.split('/').next(), paths::plural(&owner.kind));
        if rbac::OWNERS.iter().any(|grant| Some(grant.api_group) == group && grant.resource == plural) {
            match self.send(&ApiCall::get(path(&plural))).await? {
                answer if answer.is_absent() => return Ok(OwnerSpec::gone()),
                answer if answer.code == StatusCode::FORBIDDEN || answer.is_not_installed() => {}
                answer => return answer.object(),
            }
        }
        let Some(plural) = self.scalable_resource(&api, &owner.kind).await? else {
            return Ok(OwnerSpec::default());
        };
        let replicas = match self.send(&ApiCall::get(format!("{}/scale", path(&plural)))).await? {
            answer if answer.is_absent() => Some(0),
            answer if answer.code == StatusCode::FORBIDDEN || answer.lacks_replicas_field() => None,
            answer => Some(answer.parse::<Scale>()?.spec.replicas),
        };
        Ok(OwnerSpec { replicas, ..OwnerSpec::default() })
    }

    async fn scalable_resource(&self, api: &str, kind: &str) -> Result<Option<String>> {
        if api == "/apis/apps/v1" && ["Deployment", "StatefulSet", "ReplicaSet"].contains(&kind) {
            return Ok(Some(paths::plural(kind)));
        }
        let answer = self.send(&ApiCall::get(api)).await?;
        if answer.code == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let resources = answer.parse::<Discovery>()?.resources;
        let has_scale = |name: &String| resources.iter().any(|other| other.name == format!("{name}/scale"));
        Ok(resources.iter().find(|it| it.kind == kind && has_scale(&it.name)).map(|it| it.name.clone()))
    }
}

//! What people do through the command. They write only a `spec`; the functions act on it.

use http::{Method, StatusCode};
use offramp_core::{
    InstanceId, Timestamp,
    objects::Pod,
    policy::{POLICY_NAME, Policy},
    record::Retirement,
    roll::{Roll, RollSpec},
};
use offramp_engine::Result;
use serde_json::{Value, json};

use crate::{
    KubeCluster,
    adapter::retirement_in,
    answer::Answer,
    bodies,
    lists::UNFINISHED,
    paths::{self, Custom, POLICIES, RETIREMENTS, ROLLS},
    transport::Call,
};

/// Enough for that many commands that run side by side.
const OVERRIDE_TRIES: usize = 20;

impl KubeCluster {
    /// Whether the cluster serves Offramp's resources.
    pub async fn is_installed(&self) -> Result<bool> {
        let answer = self.api.send(&Call::get(paths::our_api())).await?;
        if answer.code == StatusCode::NOT_FOUND { Ok(false) } else { answer.succeeded().map(|()| true) }
    }

    /// Any object as it is stored. `None` if it, or its kind, does not exist.
    pub async fn object_at(&self, path: String) -> Result<Option<Value>> {
        let answer = self.api.send(&Call::get(path)).await?;
        if answer.code == StatusCode::NOT_FOUND { Ok(None) } else { answer.parse().map(Some) }
    }

    pub async fn unfinished_pods(&self) -> Result<Vec<Pod>> {
        Ok(self.api.list(Call::get(paths::PODS).with("fieldSelector", UNFINISHED)).await?.items)
    }

    pub async fn request_retirement(
        &self,
        instance: &InstanceId,
        reason: Option<&str>,
        at: Timestamp,
    ) -> Result<Retirement> {
        let spec = json!({"requestedAt": at, "reason": reason, "cancelledAt": null});
        retirement_in(&self.set_spec(RETIREMENTS, instance.as_str(), spec).await?)
    }

    pub async fn cancel_retirement(&self, instance: &InstanceId, at: Timestamp) -> Result<Retirement> {
        let patch = json!({"spec": {"cancelledAt": at, "requestedAt": null, "reason": null}});
        retirement_in(&self.write(Method::PATCH, RETIREMENTS.one(instance.as_str()), patch).await?)
    }

    /// Names it after its group, with a random ending.
    pub async fn create_roll(&self, spec: &RollSpec) -> Result<Roll> {
        let group = spec.group.to_ascii_lowercase();
        let words = group.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let stem: String = words.flat_map(|word| word.chars().chain(['-'])).take(48).collect();
        let stem = if stem.is_empty() { "roll" } else { stem.trim_end_matches('-') };
        let body = bodies::custom(ROLLS, json!({"generateName": format!("{stem}-")}), "spec", json!(spec));
        self.write(Method::POST, ROLLS.all(), body).await?.object()
    }

    pub async fn pause_roll(&self, name: &str, paused: bool) -> Result<Roll> {
        self.write(Method::PATCH, ROLLS.one(name), json!({"spec": {"paused": paused}})).await?.object()
    }

    pub async fn abort_roll(&self, name: &str) -> Result<Roll> {
        self.write(Method::PATCH, ROLLS.one(name), json!({"spec": {"aborted": true}})).await?.object()
    }

    /// Merges `changes` into the policy's `spec`, creating the policy if there is none. `null` unsets a field.
    pub async fn change_policy(&self, changes: Value) -> Result<Policy> {
        self.set_spec(POLICIES, POLICY_NAME, changes).await?.object()
    }

    /// The list can only be written whole, so the write holds only if the policy is still as it was read.
    pub async fn change_overrides(&self, change: impl Fn(&Policy) -> Vec<Value>) -> Result<()> {
        let (path, mut tries) = (POLICIES.one(POLICY_NAME), 1);
        loop {
            let read = self.api.send(&Call::get(&path)).await?;
            let written = if read.is_absent() {
                self.create(POLICIES, POLICY_NAME, json!({"overrides": change(&Policy::default())})).await?
            } else {
                let metadata =
                    json!({"resourceVersion": read.parse::<Value>()?["metadata"]["resourceVersion"]});
                let patch = json!({"metadata": metadata, "spec": {"overrides": change(&read.object()?)}});
                self.write(Method::PATCH, path.clone(), patch).await?
            };
            if written.code != StatusCode::CONFLICT || tries == OVERRIDE_TRIES {
                return written.succeeded();
            }
            tries += 1;
        }
    }

    async fn set_spec(&self, resource: Custom, name: &str, mut spec: Value) -> Result<Answer> {
        let patch = Call::write(Method::PATCH, resource.one(name), &json!({"spec": spec}));
        let patched = self.api.send(&patch).await?;
        if !patched.is_absent() {
            return Ok(patched);
        }
        if let Value::Object(fields) = &mut spec {
            fields.retain(|_, value| !value.is_null());
        }
        let created = self.create(resource, name, spec).await?;
        if created.code == StatusCode::CONFLICT { self.api.send(&patch).await } else { Ok(created) }
    }
}

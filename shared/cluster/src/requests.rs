//! What people do through the command. They write only a `spec`; the functions act on it.

use http::{Method, StatusCode};
use offramp_core::{
    InstanceId, Timestamp,
    kubernetes::{Node, Pod, Volume, json::PersistentVolume},
    policy::{
        POLICY_NAME, Policy,
        pause::{Pause, PauseSpec},
    },
    record::{PastRetirement, Requester, Retirement},
    roll::Roll,
};
use offramp_engine::{Cluster, Result};
use serde_json::{Value, json};

use crate::{
    KubeCluster,
    adapter::retirement_in,
    answer::ApiAnswer,
    bodies,
    paths::{self, Custom, PAST_RETIREMENTS, PAUSES, POLICIES, RETIREMENTS, ROLLS},
    transport::ApiCall,
};

/// How often a change of `repairGroups` is tried. It is enough for as many concurrent commands.
const LIST_TRIES: usize = 20;

impl KubeCluster {
    /// Whether the cluster serves Offramp's resources.
    pub async fn is_installed(&self) -> Result<bool> {
        let answer = self.api.send(&ApiCall::get(paths::our_api())).await?;
        if answer.code == StatusCode::NOT_FOUND { Ok(false) } else { answer.succeeded().map(|()| true) }
    }

    pub(crate) async fn serves(&self, resource: Custom) -> Result<bool> {
        let api = self.object_at(paths::our_api()).await?.unwrap_or_default();
        Ok(api["resources"].as_array().is_some_and(|all| all.iter().any(|it| it["name"] == resource.plural)))
    }

    /// Whether Offramp is installed without the role for starting a successor. `false` if the caller may not see that.
    pub async fn lacks_start_new_first(&self) -> Result<bool> {
        let binding =
            |name| self.object_at(format!("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/{name}"));
        match futures::try_join!(binding("offramp"), binding("offramp-start-new-first")) {
            Err(error) if error.status == Some(StatusCode::FORBIDDEN.as_u16()) => Ok(false),
            bindings => Ok(matches!(bindings?, (Some(_), None))),
        }
    }

    /// Returns the Pauses, or none if the caller may not list them. Blockers still name them.
    pub async fn visible_pauses(&self) -> Result<Vec<Pause>> {
        match self.pauses().await {
            Err(error) if error.status == Some(StatusCode::FORBIDDEN.as_u16()) => Ok(Vec::new()),
            pauses => pauses,
        }
    }

    /// Returns the caller's user name, if the cluster tells it.
    pub async fn user_name(&self) -> Option<String> {
        let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
        let path = "/apis/authentication.k8s.io/v1/selfsubjectreviews".to_owned();
        let review: Value = self.write(Method::POST, path, review).await.ok()?.parse().ok()?;
        review["status"]["userInfo"]["username"].as_str().map(str::to_owned)
    }

    /// Creates a Pause. Fails with a conflict if there is one of that name.
    pub async fn create_pause(&self, name: &str, spec: &PauseSpec) -> Result<()> {
        self.create(PAUSES, name, json!(spec)).await?.succeeded()
    }

    pub async fn delete_pause(&self, name: &str) -> Result<()> {
        self.api
            .send(&ApiCall::write(Method::DELETE, PAUSES.one(name), &bodies::deletion(json!({}))))
            .await?
            .deleted()
    }

    /// Merges `changes` into the Roll's `spec`.
    pub async fn change_roll(&self, name: &str, changes: Value) -> Result<Roll> {
        self.write(Method::PATCH, ROLLS.one(name), json!({"spec": changes})).await?.object()
    }

    /// Returns any object as it is stored, or `None` if it or its kind does not exist.
    pub async fn object_at(&self, path: String) -> Result<Option<Value>> {
        let answer = self.api.send(&ApiCall::get(path)).await?;
        if answer.code == StatusCode::NOT_FOUND { Ok(None) } else { answer.parse().map(Some) }
    }

    pub async fn create_object(&self, collection: String, object: Value) -> Result<()> {
        self.write(Method::POST, collection, object).await?.succeeded()
    }

    /// Applies a JSON merge patch to any object.
    pub async fn patch_object(&self, path: String, patch: Value) -> Result<()> {
        self.write(Method::PATCH, path, patch).await?.succeeded()
    }

    /// Deletes any object. It succeeds if there is none.
    pub async fn delete_object(&self, path: String) -> Result<()> {
        self.write(Method::DELETE, path, bodies::deletion(json!({}))).await?.deleted()
    }

    /// Lists the nodes that match a label selector, written as for kubectl.
    pub async fn nodes_matching(&self, selector: &str) -> Result<Vec<Node>> {
        Ok(self.api.list(ApiCall::get(paths::NODES).with("labelSelector", selector)).await?.items)
    }

    /// Returns the value that an EC2NodeClass gives this tag of new instances.
    pub async fn node_class_tag(&self, class: &str, key: &str) -> Result<Option<String>> {
        let class = self.object_at(paths::named(paths::NODE_CLASSES, class)).await?.unwrap_or_default();
        Ok(class["spec"]["tags"][key].as_str().map(str::to_owned))
    }

    /// Lists all pods, including finished ones, which a PDB may still count.
    pub async fn all_pods(&self) -> Result<Vec<Pod>> {
        Ok(self.api.list(ApiCall::get(paths::PODS)).await?.items)
    }

    pub async fn bound_volumes(&self) -> Result<Vec<Volume>> {
        Ok(self.api.list_some(ApiCall::get(paths::VOLUMES), PersistentVolume::bound).await?.items)
    }

    /// Lists the PastRetirements that finished in the hour of `since` or later, or none if the type is not installed.
    pub async fn past_retirements(&self, since: Timestamp) -> Result<Vec<PastRetirement>> {
        if !self.serves(PAST_RETIREMENTS).await? {
            return Ok(Vec::new());
        }
        let selector =
            format!("{}>{}", PastRetirement::HOUR_LABEL, (PastRetirement::hour_of(since) - 1).max(0));
        Ok(self.api.list(ApiCall::get(PAST_RETIREMENTS.all()).with("labelSelector", selector)).await?.items)
    }

    pub async fn request_retirement(
        &self,
        instance: &InstanceId,
        reason: Option<&str>,
        at: Timestamp,
    ) -> Result<Retirement> {
        let by = self.user_name().await.map(|user| Requester { user, at });
        let spec = json!({"requestedAt": at, "requestedBy": by, "reason": reason, "cancelledAt": null});
        retirement_in(&self.set_spec(RETIREMENTS, instance.as_str(), spec).await?)
    }

    pub async fn cancel_retirement(&self, instance: &InstanceId, at: Timestamp) -> Result<Retirement> {
        let patch =
            json!({"spec": {"cancelledAt": at, "requestedAt": null, "requestedBy": null, "reason": null}});
        retirement_in(&self.write(Method::PATCH, RETIREMENTS.one(instance.as_str()), patch).await?)
    }

    /// Merges `changes` into the policy's `spec`, creating the policy if there is none. `null` unsets a field.
    pub async fn change_policy(&self, changes: Value) -> Result<Policy> {
        self.set_spec(POLICIES, POLICY_NAME, changes).await?.object()
    }

    /// Adds a group to the policy's `repairGroups`, or removes it. The list is written whole, so it is read again if the
    /// policy has changed.
    pub async fn switch_repair(&self, group: &str, is_on: bool) -> Result<()> {
        let change = |policy: &Policy| {
            let others = policy.repair_groups.iter().map(String::as_str).filter(|other| *other != group);
            json!({"repairGroups": Vec::from_iter(others.chain(is_on.then_some(group)))})
        };
        let (path, mut tries) = (POLICIES.one(POLICY_NAME), 1);
        loop {
            let read = self.api.send(&ApiCall::get(&path)).await?;
            let written = if read.is_absent() {
                self.create(POLICIES, POLICY_NAME, change(&Policy::default())).await?
            } else {
                let metadata =
                    json!({"resourceVersion": read.parse::<Value>()?["metadata"]["resourceVersion"]});
                let patch = json!({"metadata": metadata, "spec": change(&read.object()?)});
                self.write(Method::PATCH, path.clone(), patch).await?
            };
            if written.code != StatusCode::CONFLICT || tries == LIST_TRIES {
                return written.succeeded();
            }
            tries += 1;
        }
    }

    async fn set_spec(&self, resource: Custom, name: &str, mut spec: Value) -> Result<ApiAnswer> {
        let patch = ApiCall::write(Method::PATCH, resource.one(name), &json!({"spec": spec}));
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

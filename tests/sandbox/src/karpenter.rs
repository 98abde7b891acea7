//! Karpenter's real controllers, with the provider of tests/karpenter, which launches in the sandbox's account.

use anyhow::Result;
use offramp_core::{InstanceId, Timestamp, kubernetes::KARPENTER_POOL};
use serde_json::{Value, json};

use crate::{
    Sandbox,
    identity::{CLUSTER, Principal},
    kubernetes::User,
    programs,
    sync::until,
};

pub const NODE_POOLS: &str = "/apis/karpenter.sh/v1/nodepools";
pub const NODE_CLAIMS: &str = "/apis/karpenter.sh/v1/nodeclaims";
const NODE_CLASSES: &str = "/apis/karpenter.k8s.aws/v1/ec2nodeclasses";
/// The tag that names an instance's NodeClaim.
pub const CLAIM_TAG: &str = "karpenter.sh/nodeclaim";
pub(crate) const PROGRAM: &str = "karpenter";

/// A NodePool whose class has the same name. It leaves drift to Offramp, and consolidates as soon as it can.
pub fn node_pool(name: &str) -> Value {
    json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}, "spec": {
        "disruption": {
            "consolidationPolicy": "WhenEmptyOrUnderutilized",
            "consolidateAfter": "0s",
            "budgets": [{"nodes": "0", "reasons": ["Drifted"]}, {"nodes": "100%"}],
        },
        "template": {"spec": {
            "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": name},
            "requirements": [{"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]}],
        }},
    }})
}

impl Sandbox {
    /// Installs its definitions, and runs it for as long as the control plane lasts. The first call builds it.
    pub async fn start_karpenter(&self) -> Result<()> {
        let folder = programs::installed(PROGRAM)?;
        for command in ["create", "wait --for=condition=Established --timeout=300s"] {
            self.kubectl(&format!("{command} -f {}", folder.join("definitions").display()))
                .await?
                .exiting(0)?;
        }
        // It ends at once if discovery does not list its kinds yet.
        until("discovery", async || {
            let listed = self.kubectl("api-resources -o name").await?.stdout;
            Ok(["nodepools.", "nodeclaims.", "ec2nodeclasses."]
                .iter()
                .all(|it| listed.contains(it))
                .then_some(()))
        })
        .await?;
        let mut command = self.plane.janitor.command(folder.join("bin").join(PROGRAM));
        command.envs(Principal::Karpenter.environment(&self.endpoint));
        command.env("KUBECONFIG", self.plane.kubeconfig(User::System)).env("CLUSTER_NAME", CLUSTER);
        self.plane.run(PROGRAM, command)
    }

    /// Creates a NodePool and its class, whose instances are Offramp's. Returns the pool once Karpenter has taken it up.
    pub async fn add_node_pool(&self, pool: Value, image: &str) -> Result<Value> {
        let name = crate::workloads::name_of(&pool).to_owned();
        let class = json!({
            "apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass",
            "metadata": {"name": name}, "spec": {"tags": {"offramp/managed": CLUSTER}},
        });
        self.api.post(NODE_CLASSES, &class).await?;
        self.select_image(&name, image).await?;
        self.api.create(pool).await?;
        until(&format!("NodePool {name} to be Ready"), async || {
            self.plane.check()?;
            let pool = self.api.get(&format!("{NODE_POOLS}/{name}")).await?;
            let is_hashed = pool["metadata"]["annotations"]["karpenter.sh/nodepool-hash"].is_string();
            Ok((is_hashed && crate::workloads::is_ready(&pool)).then_some(pool))
        })
        .await
    }

    /// Has a node class resolve to this AMI.
    pub async fn select_image(&self, class: &str, image: &str) -> Result<()> {
        let ready = json!({"type": "Ready", "status": "True", "reason": "Ready", "lastTransitionTime": Timestamp::now()});
        let status = json!({"status": {"amis": [{"id": image}], "conditions": [ready]}});
        self.api.patch(&format!("{NODE_CLASSES}/{class}/status"), status).await.map(drop)
    }

    /// Every instance that the pool has had, in the order of their launch.
    pub fn launched_by(&self, pool: &str) -> Vec<InstanceId> {
        self.account.read(|account| {
            let instances = account.machines.values().map(|machine| &machine.instance);
            let its = instances.filter(|it| it.tags.get(KARPENTER_POOL).is_some_and(|name| name == pool));
            its.map(|it| it.id.clone()).collect()
        })
    }
}

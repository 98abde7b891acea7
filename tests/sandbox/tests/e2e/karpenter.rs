//! NodePools, under Karpenter's real controllers with consolidation on. They need Go, so `make test-karpenter` runs them.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use kube::api::WatchEvent;
use offramp_core::{
    InstanceId,
    aws::InstanceState,
    minutes,
    record::{Outcome, blocker::Reason},
    seconds,
};
use offramp_sandbox::{
    Output, Sandbox,
    identity::CLUSTER,
    karpenter::{CLAIM_TAG, NODE_CLAIMS, NODE_POOLS, node_pool},
    kubernetes::READY_ONLY_ON,
    sync::until,
    workloads::{App, DEPLOYMENTS, PODS, is_ready, is_stopping, name_of},
};
use offramp_sim::account::{ScalingGroup, ZONES};
use serde_json::{Value, json};

use crate::{
    cases::{create, is_cordoned, running_on},
    harness::{
        ROLLS, SWEEP_PAUSE, age_object, annotate, assert_names, blocker, request_retirement,
        spoiling_scenario,
    },
};

const OLD: &str = "ami-0a0a0a0a0a0a0a0a0";
const NEW: &str = "ami-0b0b0b0b0b0b0b0b0";
const NO_DISRUPTION: &str = "karpenter.sh/do-not-disrupt";

/// Offramp has the default roles.
fn beside_karpenter(test: impl AsyncFnOnce(&Sandbox) -> Result<()>) {
    spoiling_scenario(async |s| {
        // Long enough for a drain that did not wait for its replacement to show.
        s.account.edit(|account| account.timings.boot = seconds(3));
        s.start_karpenter().await?;
        test(s).await?;
        s.plane.check()
    });
}

/// Runs `kubectl` as the functions, on a file with this object.
async fn as_functions(s: &Sandbox, command: &str, object: &Value) -> Result<Output> {
    std::fs::write(s.plane.janitor.folder().join("claim.json"), object.to_string())?;
    s.kubectl(&format!("{command} -f claim.json --as=function --as-group=offramp")).await
}

async fn try_to_create(s: &Sandbox, claim: &Value) -> Result<Output> {
    as_functions(s, "create --dry-run=server --validate=false", claim).await
}

/// The least that the policies ask of a claim in this pool.
fn claim_in(pool: &Value) -> Value {
    let (name, template) = (name_of(pool), &pool["spec"]["template"]);
    let mut metadata = template["metadata"].clone();
    metadata["name"] = json!("by-offramp");
    metadata["labels"]["karpenter.sh/nodepool"] = json!(name);
    metadata["labels"]["offramp/replaces"] = json!(InstanceId::numbered(900));
    metadata["annotations"][NO_DISRUPTION] = json!("true");
    metadata["ownerReferences"] = json!([{"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "name": name, "uid": pool["metadata"]["uid"]}]);
    json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": metadata, "spec": template["spec"]})
}

/// Returns a copy with a field set, or with `null` removed.
fn with(object: &Value, part: &str, field: &str, value: Value) -> Result<Value> {
    let mut object = object.clone();
    let fields = object.pointer_mut(part).and_then(Value::as_object_mut).context(part.to_owned())?;
    match value {
        Value::Null => fields.remove(field),
        value => fields.insert(field.into(), value),
    };
    Ok(object)
}

/// Installs the role, and waits until both of its policies are in force for this pool.
async fn allow_claims(s: &Sandbox, pool: &Value) -> Result<()> {
    s.install("--node-pools").await?;
    let claim = claim_in(pool);
    for (wrong, refusal) in [
        (with(&claim, "/metadata/labels", "offramp/replaces", Value::Null)?, "with the label"),
        (with(&claim, "/spec", "expireAfter", json!("7s"))?, "the expireAfter of"),
    ] {
        until(refusal, async || Ok(try_to_create(s, &wrong).await?.stderr.contains(refusal).then_some(())))
            .await?;
    }
    try_to_create(s, &claim).await?.exiting(0).map(drop)
}

/// A pool whose template has each thing that a claim must carry.
fn apps() -> Value {
    let mut pool = node_pool("apps");
    let template = &mut pool["spec"]["template"];
    template["metadata"] = json!({"labels": {"tier": "web"}, "annotations": {"example.com/owner": "shop"}});
    template["spec"]["taints"] = json!([{"key": "apps", "effect": "NoSchedule"}]);
    template["spec"]["expireAfter"] = json!("Never");
    template["spec"]["requirements"] = json!([
        {"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]},
        {"key": "team", "operator": "In", "values": ["shop", "search"]},
        {"key": "rack", "operator": "In", "values": ["3", "4", "5"]},
        {"key": "rack", "operator": "Gte", "values": ["4"]},
    ]);
    pool
}

async fn add_apps(s: &Sandbox) -> Result<Value> {
    let pool = s.add_node_pool(apps(), OLD).await?;
    allow_claims(s, &pool).await.map(|()| pool)
}

/// It tolerates the taint of [`apps`]. A node has 64 processors.
fn app(name: &str, processors: u32) -> App {
    let mut app = App::new(name);
    app.template["spec"]["tolerations"] = json!([{"key": "apps", "operator": "Exists"}]);
    app.template["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": processors.to_string()}});
    app
}

fn in_pool(pool: &str, mut app: App) -> App {
    app.template["spec"]["nodeSelector"] = json!({"karpenter.sh/nodepool": pool});
    app
}

/// Two pods in different zones are never consolidated onto one node.
fn in_zone(zone: &str, mut app: App) -> App {
    app.template["spec"]["nodeSelector"]["topology.kubernetes.io/zone"] = json!(zone);
    app
}

async fn deploy(s: &Sandbox, app: &App, replicas: usize) -> Result<()> {
    s.api.create(app.deployment(replicas)).await?;
    s.ready_pods(app.name(), replicas).await.map(drop)
}

fn running_in(s: &Sandbox, pool: &str) -> Vec<InstanceId> {
    s.launched_by(pool).into_iter().filter(|id| s.is_running(id)).collect()
}

/// Waits until Karpenter has terminated the instance, and let go of its Node and its claim.
async fn until_gone(s: &Sandbox, id: &InstanceId) -> Result<()> {
    let claim = format!("{NODE_CLAIMS}/{}", s.machine(id).instance.tags[CLAIM_TAG]);
    until(&format!("{id} to go"), async || Ok(s.api.find(&claim).await?.is_none().then_some(()))).await?;
    ensure!(s.machine(id).instance.state == InstanceState::Terminated, "{id} outlives its claim");
    Ok(())
}

/// Gives the pool another AMI, and waits until Karpenter calls each of its nodes drifted.
async fn drift(s: &Sandbox, pool: &str) -> Result<()> {
    s.select_image(pool, NEW).await?;
    until("drift", async || {
        let claims =
            s.api.list(&format!("{NODE_CLAIMS}?labelSelector=karpenter.sh/nodepool%3D{pool}")).await?;
        Ok(claims
            .iter()
            .all(|claim| claim["status"]["conditions"].to_string().contains("AMIDrift"))
            .then_some(()))
    })
    .await
}

/// Waits until the Roll is in this phase, and returns its status. Any other end is an error.
async fn roll_in(s: &Sandbox, name: &str, phase: &str) -> Result<Value> {
    until(&format!("the roll {name} to be {phase}"), async || {
        let status = s.api.get(&format!("{ROLLS}/{name}")).await?["status"].take();
        ensure!(status["phase"] == phase || status["finishedAt"].is_null(), "{name} has ended: {status}");
        Ok((status["phase"] == phase).then_some(status))
    })
    .await
}

/// From now on, counts the fewest pods of the application that serve at one time.
async fn fewest_serving(s: &Sandbox, app: &str) -> Result<Arc<AtomicUsize>> {
    let (api, path) = (s.api.clone(), format!("{PODS}?labelSelector=app%3D{app}"));
    let serves = |pod: &Value| is_ready(pod) && !is_stopping(pod);
    let list = api.get(&path).await?;
    let mut version = list["metadata"]["resourceVersion"].as_str().context("no version")?.to_owned();
    let pods = list["items"].as_array().into_iter().flatten();
    let mut serving = BTreeMap::from_iter(pods.map(|pod| (name_of(pod).to_owned(), serves(pod))));
    let fewest = Arc::new(AtomicUsize::new(serving.values().filter(|it| **it).count()));
    let counted = fewest.clone();
    s.in_background(async move {
        while let Ok(changes) = api.watch::<Value>(&path, &version).await {
            let mut changes = pin!(changes);
            while let Some(change) = changes.next().await {
                let (pod, is_serving) = match &change {
                    WatchEvent::Added(pod) | WatchEvent::Modified(pod) => (pod, serves(pod)),
                    WatchEvent::Deleted(pod) => (pod, false),
                    _ => continue,
                };
                pod["metadata"]["resourceVersion"].as_str().unwrap_or_default().clone_into(&mut version);
                serving.insert(name_of(pod).to_owned(), is_serving);
                counted.fetch_min(serving.values().filter(|it| **it).count(), Ordering::Relaxed);
            }
        }
        // A count that was cut short proves nothing.
        counted.store(0, Ordering::Relaxed);
    });
    Ok(fewest)
}

/// The names of each instance's pods.
async fn pods_by_instance(s: &Sandbox, ids: &[InstanceId]) -> Result<BTreeMap<InstanceId, Vec<String>>> {
    let mut found = BTreeMap::new();
    for id in ids {
        found.insert(id.clone(), s.pods_on(id).await?.iter().map(|pod| name_of(pod).to_owned()).collect());
    }
    Ok(found)
}

/// Returns the instance of the claim that Offramp made for `old`, which must have booted before any of these pods was
/// touched.
async fn replacement_that_came_first(s: &Sandbox, old: &InstanceId, pods: &[String]) -> Result<InstanceId> {
    let status = s.retirement(old).await?.context("no record")?;
    let new = status.capacity.and_then(|capacity| capacity.replacement).context("no replacement")?;
    let instance = s.machine(&new).instance;
    assert_names(&instance.tags[CLAIM_TAG], &[old.as_str()]);
    let requests = s.audit.requests()?;
    let first = requests.iter().find(|it| it.is_write() && pods.iter().any(|pod| it.uri.contains(pod)));
    let (touched_at, boot) = (first.context("no pod was moved")?.at, s.account.read(|it| it.timings.boot));
    ensure!(instance.launched_at + boot < touched_at, "{old} was drained before {new} had booted");
    Ok(new)
}

async fn until_unmarked(s: &Sandbox) -> Result<()> {
    until("no marks", async || {
        let is_marked = |node: &Value| {
            let annotations = &node["metadata"]["annotations"];
            annotations["offramp/marks"].is_string() || annotations[NO_DISRUPTION].is_string()
        };
        Ok((!s.api.list("/api/v1/nodes").await?.iter().any(is_marked)).then_some(()))
    })
    .await
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_roll_is_refused_without_the_role_or_the_drift_budget_and_says_what_to_add() {
    beside_karpenter(async |s| {
        let pool = s.add_node_pool(apps(), OLD).await?;
        deploy(s, &app("web", 1), 1).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        let refusal = async |name: &str| -> Result<String> {
            create(s, "Roll", name, json!({"nodePool": "apps", "all": true})).await?;
            Ok(roll_in(s, name, "Refused").await?["message"].as_str().context("no message")?.to_owned())
        };
        let doctor = format!("doctor --cluster {CLUSTER} -o json");
        assert_names(&refusal("no-role").await?, &["manifest --node-pools"]);
        assert_names(&s.offramp(&doctor).await?.stdout, &["NodePool apps", "manifest --node-pools"]);

        allow_claims(s, &pool).await?;
        assert!(!s.offramp(&doctor).await?.stdout.contains("--node-pools"));
        let budgets = json!({"spec": {"disruption": {"budgets": [{"nodes": "10%"}]}}});
        s.api.patch(&format!("{NODE_POOLS}/apps"), budgets).await?;
        assert_names(
            &refusal("no-budget").await?,
            &[r#"{nodes: "0", reasons: [Drifted]}"#, "spec.disruption.budgets"],
        );
        assert_eq!((s.launched_by("apps").len(), s.marked_nodes().await?.len()), (1, 0));
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_drifted_pool_is_rolled_in_stages_and_its_canary_outlasts_consolidation() {
    beside_karpenter(async |s| {
        add_apps(s).await?;
        s.add_node_pool(node_pool("spare"), OLD).await?;
        let names = ["cart", "search", "web"];
        for (name, zone) in names.into_iter().zip(ZONES) {
            s.api.create(in_zone(zone, in_pool("apps", app(name, 40))).deployment(1)).await?;
        }
        deploy(s, &in_pool("spare", app("control", 1)), 1).await?;
        let mut serving = BTreeMap::new();
        for name in names {
            s.ready_pods(name, 1).await?;
            serving.insert(name, fewest_serving(s, name).await?);
        }
        let old = running_in(s, "apps");
        let pods = pods_by_instance(s, &old).await?;
        drift(s, "apps").await?;

        let stages = json!([{"upTo": 1, "soak": "1h", "keepOld": false}]);
        create(s, "Roll", "apps", json!({"nodePool": "apps", "stages": stages})).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        let status = roll_in(s, "apps", "Soaking").await?;
        assert_eq!((&status["total"], &status["replaced"]), (&json!(3), &json!(1)));
        let canary = s.launched_by("apps").pop().context("no canary")?;
        assert_eq!((old.len(), s.launched_by("apps").len()), (3, 4));

        // The canary is emptied first, so Karpenter would take it no later than the other pool's node.
        let tried = running_on(s, &canary).await?.pop().context("the canary has no pod")?;
        assert_eq!(serving.remove(&*tried).map(|fewest| fewest.load(Ordering::Relaxed)), Some(1));
        for name in [&*tried, "control"] {
            s.api.patch(&format!("{DEPLOYMENTS}/{name}"), json!({"spec": {"replicas": 0}})).await?;
            s.ready_pods(name, 0).await?;
        }
        until_gone(s, &s.launched_by("spare")[0]).await?;
        let spared = running_in(s, "apps");
        assert!(spared.len() == 3 && spared.contains(&canary));
        for id in &spared {
            assert_eq!(s.node(id).await?["metadata"]["annotations"][NO_DISRUPTION], "true");
        }

        // After its soak the canary is Karpenter's to remove, which is no failure of the Roll.
        let hold = async |value| -> Result<()> {
            for id in spared.iter().filter(|id| **id != canary) {
                annotate(s, id, "hold.offramp/test", value).await?;
            }
            Ok(())
        };
        hold(Some("drain")).await?;
        age_object(s, &format!("{ROLLS}/apps"), minutes(61)).await?;
        until_gone(s, &canary).await?;
        hold(None).await?;
        assert_eq!(roll_in(s, "apps", "Succeeded").await?["replaced"], 3);
        for id in &old {
            until_gone(s, id).await?;
            let new = replacement_that_came_first(s, id, &pods[id]).await?;
            assert_eq!(s.machine(&new).instance.image.as_deref(), Some(NEW));
        }
        assert!(serving.values().all(|fewest| fewest.load(Ordering::Relaxed) == 1), "{serving:?}");

        until_unmarked(s).await?;
        assert_eq!((running_in(s, "apps").len(), s.launched_by("apps").len()), (2, 6));
        let claims = Value::from(s.api.list(NODE_CLAIMS).await?).to_string();
        assert!(!claims.contains("Drifted"), "{claims}");
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_changed_template_rolls_by_itself_and_the_kept_node_gets_its_pods_back_after_an_abort() {
    beside_karpenter(async |s| {
        add_apps(s).await?;
        s.add_node_pool(node_pool("spare"), OLD).await?;
        let mut agent = app("agent", 1);
        agent.template["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        s.api.create(agent.daemon_set()).await?;
        s.api.create(in_pool("spare", app("control", 1)).deployment(1)).await?;
        deploy(s, &in_pool("apps", app("web", 10)), 2).await?;
        s.ready_pods("control", 1).await?;
        let (old, fewest) = (running_in(s, "apps").remove(0), fewest_serving(s, "web").await?);

        s.set_policy(json!({"drift": {"mode": "Act", "stages": [{"upTo": 1, "soak": "1h"}]}})).await?;
        let template = json!({"spec": {"template": {"metadata": {"labels": {"kernel": "new"}}}}});
        s.api.patch(&format!("{NODE_POOLS}/apps"), template).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        blocker(s, &old, Reason::KeptForSoak).await?;
        let canary = s.launched_by("apps").pop().context("no canary")?;
        assert_eq!(s.node(&canary).await?["metadata"]["labels"]["kernel"], "new");

        // The old node is empty already, so Karpenter would take it no later than the other pool's.
        s.api.delete(&format!("{DEPLOYMENTS}/control")).await?;
        until_gone(s, &s.launched_by("spare")[0]).await?;
        assert!(s.is_running(&old) && running_on(s, &old).await? == ["agent"]);

        let roll = name_of(&s.api.list(ROLLS).await?[0]).to_owned();
        s.api.patch(&format!("{ROLLS}/{roll}"), json!({"spec": {"aborted": true}})).await?;
        roll_in(s, &roll, "Aborted").await?;
        until_gone(s, &canary).await?;
        assert_eq!(running_on(s, &old).await?, ["agent", "web", "web"]);
        assert!(fewest.load(Ordering::Relaxed) >= 1);
        until_unmarked(s).await?;
        assert_eq!(s.launched_by("apps"), [old, canary]);
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_full_pool_gets_no_claim_and_one_that_cannot_launch_halts_the_roll() {
    beside_karpenter(async |s| {
        add_apps(s).await?;
        deploy(s, &app("web", 10), 2).await?;
        let (old, fewest) = (running_in(s, "apps").remove(0), fewest_serving(s, "web").await?);
        let pool = format!("{NODE_POOLS}/apps");
        s.api.patch(&pool, json!({"spec": {"limits": {"cpu": "100"}}})).await?;
        until("Karpenter to count the node", async || {
            Ok((s.api.get(&pool).await?["status"]["resources"]["cpu"] == "64").then_some(()))
        })
        .await?;
        s.keep_sweeping(SWEEP_PAUSE);
        request_retirement(s, &old).await?;
        blocker(s, &old, Reason::NoRoom).await?;
        assert_eq!(s.api.list(NODE_CLAIMS).await?.len(), 1);
        s.offramp(&format!("cancel {old}")).await?.exiting(0)?;
        assert_eq!(s.outcome(&old).await?, Outcome::Cancelled);

        // The provider has no such type.
        let mut requirements = apps()["spec"]["template"]["spec"]["requirements"].take();
        requirements[0] =
            json!({"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["x9.huge"]});
        s.api
            .patch(
                &pool,
                json!({"spec": {"limits": null, "template": {"spec": {"requirements": requirements}}}}),
            )
            .await?;
        create(s, "Roll", "apps", json!({"nodePool": "apps", "all": true})).await?;
        assert_names(
            &roll_in(s, "apps", "Halted").await?["message"].to_string(),
            &["NodeClaim", "no capacity"],
        );
        until_unmarked(s).await?;
        assert!(!is_cordoned(s, &old).await? && fewest.load(Ordering::Relaxed) == 2);
        assert_eq!(s.launched_by("apps"), [old]);
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_bad_image_halts_the_roll_after_one_node_with_the_service_up() {
    beside_karpenter(async |s| {
        add_apps(s).await?;
        // Only a pod that runs can tell the nodes' names, so a placeholder has them launched.
        let mut placeholder = app("placeholder", 0);
        placeholder.template["spec"]["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "placeholder"}}},
        ]}});
        deploy(s, &placeholder, 2).await?;
        let old = running_in(s, "apps");
        let good_nodes = Vec::from_iter(old.iter().map(|id| s.node_name(id))).join(",");
        deploy(s, &app("web", 30).annotated(READY_ONLY_ON, &good_nodes), 4).await?;
        s.api.delete(&format!("{DEPLOYMENTS}/placeholder")).await?;
        s.ready_pods("placeholder", 0).await?;
        let fewest = fewest_serving(s, "web").await?;
        drift(s, "apps").await?;

        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp("roll nodepool/apps --yes --no-wait").await?.exiting(0)?;
        let status = roll_in(s, name_of(&s.api.list(ROLLS).await?[0]), "Halted").await?;
        assert_eq!(status["replaced"], 0);
        assert_names(&status["message"].to_string(), &["web", "EC2NodeClass"]);
        let launched = s.launched_by("apps");
        assert_eq!((old.len(), launched.len()), (2, 3));
        until_gone(s, &launched[2]).await?;
        s.ready_pods("web", 4).await?;
        for id in &old {
            assert_eq!(running_on(s, id).await?, ["web", "web"]);
            assert!(!is_cordoned(s, id).await?);
        }
        assert!(fewest.load(Ordering::Relaxed) >= 3, "{fewest:?}");
        until_unmarked(s).await?;
        assert_eq!(s.launched_by("apps"), launched);
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_retired_node_gets_its_replacement_first_once_the_role_is_there() {
    beside_karpenter(async |s| {
        let pool = s.add_node_pool(apps(), OLD).await?;
        let mut web = in_zone(ZONES[2], app("web", 10));
        web.template["spec"]["nodeSelector"]["team"] = json!("search");
        deploy(s, &web, 2).await?;
        let (first, fewest) = (running_in(s, "apps").remove(0), fewest_serving(s, "web").await?);
        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp(&format!("retire {first} --yes")).await?.exiting(0)?;
        until_gone(s, &first).await?;
        s.ready_pods("web", 2).await?;
        let old = running_in(s, "apps").remove(0);
        assert_eq!(s.node(&old).await?["metadata"]["labels"]["offramp/replaces"], Value::Null);

        allow_claims(s, &pool).await?;
        let pods = pods_by_instance(s, std::slice::from_ref(&old)).await?;
        s.offramp(&format!("retire {old} --yes")).await?.exiting(0)?;
        assert_eq!(s.outcome(&old).await?, Outcome::Drained);
        until_gone(s, &old).await?;
        let new = replacement_that_came_first(s, &old, &pods[&old]).await?;
        assert_eq!(running_on(s, &new).await?, ["web", "web"]);
        assert!(fewest.load(Ordering::Relaxed) >= 1);
        let node = s.node(&new).await?;
        assert_eq!(node["metadata"]["labels"]["offramp/replaces"], old.as_str());
        assert_eq!(node["spec"]["taints"], json!([{"key": "apps", "effect": "NoSchedule"}]));
        until_unmarked(s).await?;
        assert_eq!(s.launched_by("apps"), [first, old, new]);
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn a_group_moves_to_a_node_pool_and_back() {
    beside_karpenter(async |s| {
        let old = s.add_group(ScalingGroup::attached("workers", CLUSTER, 2).limited(0, 2)).await?;
        let (names, mut serving) = (["cart", "web"], Vec::new());
        for (name, id) in names.into_iter().zip(&old) {
            deploy(s, &in_zone(&s.machine(id).instance.zone, app(name, 40)), 1).await?;
            serving.push(fewest_serving(s, name).await?);
        }
        add_apps(s).await?;
        let pods = pods_by_instance(s, &old).await?;

        create(s, "Roll", "move", json!({"group": "workers", "to": {"nodePool": "apps"}})).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        assert_eq!(roll_in(s, "move", "Succeeded").await?["replaced"], 2);
        for (name, id) in names.into_iter().zip(&old) {
            let new = replacement_that_came_first(s, id, &pods[id]).await?;
            assert!(!s.is_running(id) && running_on(s, &new).await? == [name]);
        }
        until_unmarked(s).await?;
        assert_eq!((s.capacity("workers"), s.launched_by("apps").len()), ((0, 2, 0), 2));

        create(s, "Roll", "back", json!({"nodePool": "apps", "to": {"group": "workers"}})).await?;
        assert_eq!(roll_in(s, "back", "Succeeded").await?["replaced"], 2);
        for id in s.launched_by("apps") {
            until_gone(s, &id).await?;
        }
        assert!(serving.iter().all(|fewest| fewest.load(Ordering::Relaxed) == 1), "{serving:?}");
        assert_eq!((s.capacity("workers"), s.launched_by("apps").len()), ((2, 2, 2), 2));
        Ok(())
    });
}

#[test]
#[ignore = "needs Go: make test-karpenter"]
fn the_policies_refuse_a_claim_that_departs_from_its_pools_template() {
    beside_karpenter(async |s| {
        let (pool, other) = (add_apps(s).await?, s.add_node_pool(node_pool("other"), OLD).await?);
        let claim = claim_in(&pool);
        let (labels, owner) = ("/metadata/labels", "/metadata/ownerReferences/0");
        let taints = json!([{"key": "other", "effect": "NoSchedule"}]);
        for (part, field, value, refusal) in [
            ("/spec/nodeClassRef", "name", json!("other"), "the nodeClassRef of"),
            ("/spec", "taints", Value::Null, "the taints of"),
            ("/spec", "taints", taints.clone(), "the taints of"),
            ("/spec", "startupTaints", taints, "the startupTaints of"),
            ("/spec", "expireAfter", Value::Null, "the expireAfter of"),
            ("/spec", "terminationGracePeriod", json!("1s"), "the terminationGracePeriod of"),
            ("/spec", "requirements", json!([]), "the requirements of"),
            ("/spec/requirements/0", "values", json!(["on-demand", "spot"]), "the requirements of"),
            ("/spec/requirements/0", "operator", json!("NotIn"), "the requirements of"),
            (labels, "tier", Value::Null, "the labels of"),
            (labels, "tier", json!("database"), "the labels of"),
            (labels, "unlisted", json!("yes"), "the labels of"),
            (labels, "team", json!("payments"), "the labels of"),
            (labels, "rack", json!("3"), "the labels of"),
            (labels, "karpenter.k8s.aws/ec2nodeclass", json!("other"), "the labels of"),
            ("/metadata/annotations", "example.com/owner", Value::Null, "the annotations of"),
            ("/metadata/annotations", "unlisted", json!("yes"), "the annotations of"),
            (labels, "karpenter.sh/nodepool", Value::Null, "one owner"),
            (labels, "karpenter.sh/nodepool", json!("other"), "one owner"),
            ("/metadata", "ownerReferences", Value::Null, "one owner"),
            (owner, "kind", json!("Node"), "one owner"),
            (owner, "uid", other["metadata"]["uid"].clone(), "the name and the UID"),
            ("/metadata", "finalizers", json!(["example.com/keep"]), "metadata"),
        ] {
            let said = try_to_create(s, &with(&claim, part, field, value)?).await?;
            assert_names(&format!("{part}/{field}: {}", said.stderr), &["Offramp may only", refusal]);
        }
        for (field, value) in [("team", "search"), ("rack", "4"), ("rack", "5")] {
            try_to_create(s, &with(&claim, labels, field, json!(value))?).await?.exiting(0)?;
        }
        try_to_create(s, &claim_in(&other)).await?.exiting(0)?;

        // Karpenter's own claims pass, and are not Offramp's to delete.
        deploy(s, &in_pool("apps", app("web", 1)), 1).await?;
        let karpenters = s.api.list(NODE_CLAIMS).await?.remove(0);
        let said = as_functions(s, "delete --wait=false", &karpenters).await?;
        assert_names(&said.stderr, &["Offramp may only", "offramp/replaces"]);
        as_functions(s, "create --validate=false", &claim).await?.exiting(0)?;
        as_functions(s, "delete --wait=false", &claim).await?.exiting(0)?;

        // No policy can tell that a pool does not exist, but its claims do not last.
        let mut stray = claim_in(&with(&pool, "/metadata", "name", json!("missing"))?);
        stray["metadata"]["name"] = json!("stray");
        assert_names(&try_to_create(s, &stray).await?.stderr, &["the name and the UID"]);
        let stray = with(&stray, owner, "uid", json!("5b1e0c2d-0000-4000-8000-000000000000"))?;
        as_functions(s, "create --validate=false", &stray).await?.exiting(0)?;
        let path = format!("{NODE_CLAIMS}/stray");
        until("the stray claim to go", async || Ok(s.api.find(&path).await?.is_none().then_some(()))).await
    });
}

//! A sandbox with Karpenter, its NodePools and workloads, and ways to watch them.

use super::*;

pub const OLD: &str = "ami-0a0a0a0a0a0a0a0a0";
pub const NEW: &str = "ami-0b0b0b0b0b0b0b0b0";
pub const NO_DISRUPTION: &str = "karpenter.sh/do-not-disrupt";

/// Offramp has the default roles.
pub fn beside_karpenter(test: impl AsyncFnOnce(&Sandbox) -> Result<()>) {
    spoiling_scenario(async |s| {
        // Long enough for a drain that did not wait for its replacement to show.
        s.account.edit(|account| account.timings.boot = seconds(3));
        s.start_karpenter().await?;
        test(s).await?;
        s.plane.check()
    });
}

/// Runs `kubectl` as the functions, on a file with this object.
pub async fn as_functions(s: &Sandbox, command: &str, object: &Value) -> Result<Output> {
    std::fs::write(s.plane.janitor.folder().join("claim.json"), object.to_string())?;
    s.kubectl(&format!("{command} -f claim.json --as=function --as-group=offramp")).await
}

pub async fn try_to_create(s: &Sandbox, claim: &Value) -> Result<Output> {
    as_functions(s, "create --dry-run=server --validate=false", claim).await
}

/// The least that the policies ask of a claim in this pool.
pub fn claim_in(pool: &Value) -> Value {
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
pub fn with(object: &Value, part: &str, field: &str, value: Value) -> Result<Value> {
    let mut object = object.clone();
    let fields = object.pointer_mut(part).and_then(Value::as_object_mut).context(part.to_owned())?;
    match value {
        Value::Null => fields.remove(field),
        value => fields.insert(field.into(), value),
    };
    Ok(object)
}

/// Installs the role, and waits until both of its policies are in force for this pool.
pub async fn allow_claims(s: &Sandbox, pool: &Value) -> Result<()> {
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
pub fn apps() -> Value {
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

pub async fn add_apps(s: &Sandbox) -> Result<Value> {
    let pool = s.add_node_pool(apps(), OLD).await?;
    allow_claims(s, &pool).await.map(|()| pool)
}

/// It tolerates the taint of [`apps`]. A node has 64 processors.
pub fn app(name: &str, processors: u32) -> App {
    let mut app = App::new(name);
    app.template["spec"]["tolerations"] = json!([{"key": "apps", "operator": "Exists"}]);
    app.template["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": processors.to_string()}});
    app
}

pub fn in_pool(pool: &str, mut app: App) -> App {
    app.template["spec"]["nodeSelector"] = json!({"karpenter.sh/nodepool": pool});
    app
}

/// Two pods in different zones are never consolidated onto one node.
pub fn in_zone(zone: &str, mut app: App) -> App {
    app.template["spec"]["nodeSelector"]["topology.kubernetes.io/zone"] = json!(zone);
    app
}

pub async fn deploy(s: &Sandbox, app: &App, replicas: usize) -> Result<()> {
    s.api.create(app.deployment(replicas)).await?;
    s.ready_pods(app.name(), replicas).await.map(drop)
}

pub fn running_in(s: &Sandbox, pool: &str) -> Vec<InstanceId> {
    s.launched_by(pool).into_iter().filter(|id| s.is_running(id)).collect()
}

/// Waits until Karpenter has terminated the instance, and let go of its Node and its claim.
pub async fn until_gone(s: &Sandbox, id: &InstanceId) -> Result<()> {
    let claim = format!("{NODE_CLAIMS}/{}", s.machine(id).instance.tags[CLAIM_TAG]);
    until(&format!("{id} to go"), async || Ok(s.api.find(&claim).await?.is_none().then_some(()))).await?;
    ensure!(s.machine(id).instance.state == InstanceState::Terminated, "{id} outlives its claim");
    Ok(())
}

/// Gives the pool another AMI, and waits until Karpenter calls each of its nodes drifted.
pub async fn drift(s: &Sandbox, pool: &str) -> Result<()> {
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
pub async fn roll_in(s: &Sandbox, name: &str, phase: &str) -> Result<Value> {
    until(&format!("the roll {name} to be {phase}"), async || {
        let status = s.api.get(&format!("{ROLLS}/{name}")).await?["status"].take();
        ensure!(status["phase"] == phase || status["finishedAt"].is_null(), "{name} has ended: {status}");
        Ok((status["phase"] == phase).then_some(status))
    })
    .await
}

/// From now on, counts the fewest pods of the application that serve at one time.
pub async fn fewest_serving(s: &Sandbox, app: &str) -> Result<Arc<AtomicUsize>> {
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
pub async fn pods_by_instance(s: &Sandbox, ids: &[InstanceId]) -> Result<BTreeMap<InstanceId, Vec<String>>> {
    let mut found = BTreeMap::new();
    for id in ids {
        found.insert(id.clone(), s.pods_on(id).await?.iter().map(|pod| name_of(pod).to_owned()).collect());
    }
    Ok(found)
}

/// Returns the instance of the claim that Offramp made for `old`, which must have booted before any of these pods was
/// touched.
pub async fn replacement_that_came_first(
    s: &Sandbox,
    old: &InstanceId,
    pods: &[String],
) -> Result<InstanceId> {
    let instance = s.account.read(|account| {
        let mut instances = account.machines.values().map(|machine| &machine.instance);
        instances.find(|it| it.tags.get(CLAIM_TAG).is_some_and(|claim| claim.contains(old.as_str()))).cloned()
    });
    let instance = instance.context("no replacement")?;
    let new = instance.id;
    let requests = s.audit.requests()?;
    let first = requests.iter().find(|it| it.is_write() && pods.iter().any(|pod| it.uri.contains(pod)));
    let (touched_at, boot) = (first.context("no pod was moved")?.at, s.account.read(|it| it.timings.boot));
    ensure!(instance.launched_at + boot < touched_at, "{old} was drained before {new} had booted");
    Ok(new)
}

pub async fn until_unmarked(s: &Sandbox) -> Result<()> {
    until("no marks", async || {
        let is_marked = |node: &Value| {
            let annotations = &node["metadata"]["annotations"];
            annotations["offramp/marks"].is_string() || annotations[NO_DISRUPTION].is_string()
        };
        Ok((!s.api.list("/api/v1/nodes").await?.iter().any(is_marked)).then_some(()))
    })
    .await
}

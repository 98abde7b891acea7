//! `offramp attach` and `offramp detach`.

mod calls;
mod node_pools;
mod plan;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
pub use calls::propagating_groups;
use node_pools::NodePoolState;
use offramp_cluster::KubeCluster;
use offramp_core::{
    aws::{ClusterState, Group, ownership::Scope},
    policy::Policy,
    pool::PoolId,
    record::Retirement,
    text,
};
use offramp_engine::{Cloud, Cluster};
pub use plan::HEARTBEAT_TIMEOUT;
use plan::{AttachPlan, GroupChange, Wanted};
use serde_json::json;

use crate::{
    connection::{
        Site, SiteArgs,
        fleet::{self, GroupState},
        installation::Installation,
        known_pools,
    },
    exit::{Exit, Problem},
    input::names::pool_name,
    terminal::{Line, Page, Terminal, Tone},
};

#[derive(clap::Args)]
struct Selection {
    /// Auto Scaling groups, managed node groups, or nodepool/NAME
    #[arg(value_name = "GROUP", required_unless_present = "all", conflicts_with = "all", value_parser = pool_name)]
    groups: Vec<PoolId<'static>>,
    /// Every group of the cluster
    #[arg(long)]
    all: bool,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct AttachArgs {
    #[command(flatten)]
    target: SiteArgs,
    #[command(flatten)]
    selection: Selection,
    /// Also add a launch hook, which keeps each new instance out of service until its node is Ready
    #[arg(long)]
    launch_hook: bool,
    /// Add the termination hook to managed node groups too, which EKS drains for only 15 minutes
    #[arg(long)]
    node_group_hook: bool,
    /// Replace these groups' unhealthy nodes, which otherwise are only reported
    #[arg(long)]
    repair: bool,
}

#[derive(clap::Args)]
pub struct DetachArgs {
    #[command(flatten)]
    target: SiteArgs,
    #[command(flatten)]
    selection: Selection,
}

pub async fn attach(args: AttachArgs, terminal: &Terminal) -> Result<Exit> {
    let site = args.target.open().await?;
    site.describe().await?;
    let (scope, cluster) = (Scope::of(&site.name), site.cluster());
    let states = args.selection.read(&site).await?;
    let node_pools = read_node_pools(&site, &cluster, args.selection.node_pools()).await?;
    if states.is_empty() && node_pools.is_empty() {
        let cause = format!("no Auto Scaling group, and no instance of one, has a tag of {}", site.name);
        return Err(Problem::failure(cause, "name the groups in place of --all").into());
    }
    let policy = if args.repair { Some(policy_to_change(&cluster).await?) } else { None };
    let wanted = Wanted {
        launch_hook: args.launch_hook,
        node_group_hook: args.node_group_hook,
        repair: policy.as_ref(),
    };
    let propagating = calls::propagating_groups(&site).await?;
    let plan =
        |state: &GroupState| plan::attach(state, propagating.contains(&state.group.name), &scope, wanted);
    let mut plans: Vec<_> = states.iter().map(plan).collect();
    if args.repair {
        let nodes = cluster
            .nodes(None)
            .await
            .context("nothing was changed, as --repair needs the cluster's nodes")?;
        for (plan, state) in plans.iter_mut().zip(&states) {
            plan.doubt = plan.doubt.take().or(plan::doubt_about_repair(&state.group, &nodes));
            plan.notes.extend(fleet::second_repairer(&site, &state.group).await);
        }
    }
    for state in &node_pools {
        let mut plan = state.attach(&scope);
        if let Some(policy) = &policy {
            let name = plan.group.clone();
            plan.switch_repair_on(policy, |policy| match state.instances.first() {
                Some(instance) => policy.rules_of(Some(instance), None),
                None => policy.rules_for(&[&name], &[]),
            });
        }
        plan.notes.extend(args.launch_hook.then(|| "a NodePool has no lifecycle hooks".to_owned()));
        plans.push(plan);
    }
    warn_of_unanswered_hooks(&site, &plans, terminal).await;
    args.selection.carry_out(&site, &cluster, plans, terminal).await
}

/// Runs `offramp detach`. It removes the hooks even if the cluster is gone or unreachable.
pub async fn detach(args: DetachArgs, terminal: &Terminal) -> Result<Exit> {
    let site = args.target.open().await?;
    let (scope, cluster) = (Scope::of(&site.name), site.cluster());
    let states = args.selection.read(&site).await?;
    let names =
        if args.selection.all { node_pools::attached(&site).await? } else { args.selection.node_pools() };
    let node_pools = read_node_pools(&site, &cluster, names).await?;
    if states.is_empty() && node_pools.is_empty() {
        // A mistyped name or region must not pass for a cluster with nothing left to detach.
        site.describe().await.context("no group was found")?;
    }
    let read = records(&cluster).await;
    let unread = read
        .as_ref()
        .err()
        .map(|error| format!("retirements that are under way could not be looked for: {error}"));
    let (policy, retirements) = read.unwrap_or_default();
    let mut plans: Vec<_> =
        states.iter().map(|state| plan::detach(state, &scope, &policy, &retirements)).collect();
    for state in &node_pools {
        let mut plan = state.detach(&scope);
        plan.switch_repair_off(&policy);
        plan.doubt_while_retiring(&retirements);
        plans.push(plan);
    }
    if let Some(unread) = unread
        && site.cloud().cluster_state().await != Ok(ClusterState::Gone)
    {
        for plan in plans.iter_mut().filter(|plan| !plan.changes.is_empty()) {
            plan.doubt.get_or_insert(unread.clone());
        }
    }
    args.selection.carry_out(&site, &cluster, plans, terminal).await
}

async fn read_node_pools(
    site: &Site,
    cluster: &KubeCluster,
    names: BTreeSet<String>,
) -> Result<Vec<NodePoolState>> {
    let mut states = Vec::new();
    for name in names {
        states.push(NodePoolState::read(site, cluster, &name).await?);
    }
    Ok(states)
}

async fn records(cluster: &KubeCluster) -> offramp_engine::Result<(Policy, Vec<Retirement>)> {
    if !cluster.is_installed().await? {
        return Ok(Default::default());
    }
    futures::try_join!(cluster.policy(), cluster.retirements())
}

async fn policy_to_change(cluster: &KubeCluster) -> Result<Policy> {
    const CONTEXT: &str = "nothing was changed, as --repair needs the cluster's policy";
    let unreadable = |error: offramp_engine::ApiError| {
        Problem::failure(
            error.message,
            "use an AWS identity that has access to the cluster, or leave out --repair",
        )
    };
    if !cluster.is_installed().await.map_err(unreadable).context(CONTEXT)? {
        let fix = "run `offramp manifest | kubectl apply -f -` first";
        return Err(Problem::failure("Offramp's resources are not installed", fix)).context(CONTEXT);
    }
    cluster.policy().await.map_err(unreadable).context(CONTEXT)
}

async fn warn_of_unanswered_hooks(site: &Site, plans: &[AttachPlan], terminal: &Terminal) {
    let changes = plans.iter().flat_map(|plan| &plan.changes);
    let hooks: Vec<_> = changes
        .filter_map(|c| if let GroupChange::PutHook { hook, .. } = c { Some(*hook) } else { None })
        .collect();
    if hooks.is_empty() {
        return;
    }
    let why = match Installation::find(site).await {
        Ok(None) => "no Offramp is deployed for this cluster".to_owned(),
        Ok(Some(found)) if found.shadow => "Offramp runs in shadow mode".to_owned(),
        Ok(Some(found)) => match hooks.iter().find(|hook| !found.scope.owns_hook(hook)) {
            Some(hook) => format!("the stack's Hooks does not list {hook}"),
            None => return,
        },
        // Attaching needs no Lambda permission.
        Err(_) => return,
    };
    terminal.warn(format!(
        "{why}; until that changes, the hook holds each instance for {HEARTBEAT_TIMEOUT} s unanswered"
    ));
}

impl Selection {
    fn node_pools(&self) -> BTreeSet<String> {
        self.groups.iter().filter_map(PoolId::node_pool).map(str::to_owned).collect()
    }

    /// Reads the selected groups. A name that is not found fails here, before anything changes.
    async fn read(&self, site: &Site) -> Result<Vec<GroupState>> {
        let mut groups: Vec<Group> = Vec::new();
        if self.all {
            groups = fleet::survey(site, &Scope::of(&site.name), &[]).await?.0;
        }
        for name in self.groups.iter().filter_map(PoolId::group) {
            let group = known_pools::group_at(site, name).await?;
            if groups.iter().all(|known| known.name != group.name) {
                groups.push(group);
            }
        }
        Ok(fleet::states(site, groups).await?)
    }

    async fn carry_out(
        &self,
        site: &Site,
        cluster: &KubeCluster,
        mut plans: Vec<AttachPlan>,
        terminal: &Terminal,
    ) -> Result<Exit> {
        if !self.dry_run {
            let doubts: Vec<_> =
                plans.iter().filter_map(|plan| Some((&plan.group, plan.doubt.as_ref()?))).collect();
            for (group, doubt) in &doubts {
                terminal.warn(format!("{group}: {doubt}"));
            }
            terminal.confirm("Go ahead anyway?", self.yes || doubts.is_empty())?;
            for plan in &mut plans {
                for change in std::mem::take(&mut plan.changes) {
                    if let Err(error) = calls::apply(site, cluster, &plan.group, &change).await {
                        plan.error = Some(format!(
                            "could not {change}: {error}. Run the command again to do the rest"
                        ));
                        break;
                    }
                    plan.changes.push(change);
                }
            }
        }
        let result = json!({"cluster": site.name, "dryRun": self.dry_run, "groups": plans});
        terminal.show(&result, |page| draw(page, &plans, self.dry_run))?;
        Ok(if plans.iter().any(|plan| plan.error.is_some()) { Exit::Finding } else { Exit::Fine })
    }
}

fn draw(page: &mut Page, plans: &[AttachPlan], dry_run: bool) {
    let label = |tone, word: &str| Line::toned(tone, format!("  {word:<7}"));
    for plan in plans {
        page.heading(PoolId { name: plan.group.as_str().into(), kind: plan.kind }.argument());
        for change in &plan.changes {
            page.hang(
                if dry_run { label(Tone::Accent, "would") } else { label(Tone::Good, "done") },
                change.to_string(),
            );
        }
        for note in plan.notes.iter().chain(plan.doubt.iter().filter(|_| dry_run)) {
            page.hang(label(Tone::Warning, "note"), note);
        }
        if let Some(error) = &plan.error {
            page.hang(label(Tone::Bad, "error"), error);
        } else if plan.changes.is_empty() {
            page.hang(label(Tone::Good, "ok"), "nothing to change");
        }
        if !plan.node_class_lines.is_empty() {
            plan.node_class_lines.iter().fold(page.gap(), |page, line| page.line(line));
        }
    }
    let changed = text::count(plans.iter().filter(|plan| !plan.changes.is_empty()).count(), "group");
    page.gap().text(if dry_run {
        format!("Dry run: {changed} would change.")
    } else {
        format!("Changed {changed}.")
    });
}

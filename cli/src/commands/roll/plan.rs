//! Which instances a roll would replace, and why.

use std::collections::BTreeMap;

use anyhow::Result;
use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    kubernetes::{Node, live_nodes},
    policy::{Policy, Rules, Window},
    roll::RollSpec,
    text::count,
};
use offramp_engine::Cluster;
use serde::Serialize;

use super::schedule::{RollWork, Schedule};
use crate::{
    check::{GroupInventory, Report},
    connection::{Session, live_check},
    terminal::{Line, Page, Terminal, Tone},
};

#[derive(Serialize)]
pub struct RollPlan {
    pub cluster: String,
    pub groups: Vec<GroupPlan>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupPlan {
    #[serde(flatten)]
    pub spec: RollSpec,
    /// What AWS shows of the group. Absent if AWS could not be asked.
    #[serde(flatten)]
    pub preview: Option<GroupPreview>,
    /// Why the policy does not let the roll start yet.
    pub waits_for: Option<&'static str>,
    #[serde(flatten)]
    pub schedule: Schedule,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupPreview {
    pub target: String,
    pub size: usize,
    pub at_once: usize,
    /// The group's maximum, if the roll has to raise it.
    #[serde(rename = "liftsMaximum")]
    pub raises_maximum: Option<u32>,
    /// Whether the group picks the zones itself: it has several, and `LaunchInstances` does not support it.
    #[serde(rename = "choosesZones")]
    pub chooses_zones: bool,
    pub instances: Vec<Outdated>,
    pub check: Report,
    #[serde(skip)]
    pub zones: BTreeMap<String, usize>,
    #[serde(skip)]
    pub rules: Rules,
    #[serde(skip)]
    pub inventory: GroupInventory,
}

#[derive(Serialize)]
pub struct Outdated {
    pub id: InstanceId,
    pub node: Option<String>,
    pub reason: String,
}

pub async fn make(session: &Session, specs: Vec<RollSpec>, terminal: &Terminal) -> Result<RollPlan> {
    let cluster = &session.cluster;
    let (policy, nodes, pauses) =
        futures::try_join!(cluster.policy(), cluster.nodes(None), session.pauses_or_none(terminal))?;
    let by_instance = live_nodes(&nodes);
    let mut plans = Vec::new();
    for spec in specs {
        let mut preview = ask_aws(session, &spec, &policy, &nodes, terminal).await?;
        if let Some(preview) = &mut preview {
            let mut leaving = Vec::new();
            for instance in &mut preview.instances {
                let node = by_instance.get(&instance.id).copied();
                instance.node = node.map(|node| node.name.clone());
                leaving.extend(node);
            }
            preview.check = live_check::report(session, &leaving, &policy, &preview.inventory).await?;
        }
        let rules =
            preview.as_ref().map_or_else(|| policy.rules_for(&[&spec.group], &[]), |it| it.rules.clone());
        let now = Timestamp::now();
        let schedule = Schedule::of(&spec, preview.as_ref().map(GroupPreview::work), &rules, &pauses, now);
        plans.push(GroupPlan { waits_for: waits_for(&policy, &rules, now), spec, preview, schedule });
    }
    Ok(RollPlan { cluster: session.name.clone(), groups: plans })
}

fn waits_for(policy: &Policy, rules: &Rules, now: Timestamp) -> Option<&'static str> {
    let is_closed = Window::next_for(&rules.windows, CauseKind::Roll, now).is_some_and(|at| now < at);
    let waits = [
        (policy.paused, "`offramp resume`"),
        (policy.in_teardown(now), "the end of teardown"),
        (is_closed, "a maintenance window"),
    ];
    waits.into_iter().find_map(|(holds, what)| holds.then_some(what))
}

/// Returns a preview of the group's roll, or `None` without AWS access, which a roll does not need.
async fn ask_aws(
    session: &Session,
    spec: &RollSpec,
    policy: &Policy,
    nodes: &[Node],
    terminal: &Terminal,
) -> Result<Option<GroupPreview>> {
    use offramp_core::{
        aws::ownership::MANAGED_TAG,
        policy::Strategy,
        pool::{Arrival, Launcher, Pool},
    };
    use offramp_engine::{Cloud, Members};

    use crate::exit::Problem;

    let name = &spec.group;
    let read = async {
        let (account, cluster) = session.account().await?;
        let cloud = offramp_aws::AwsCloud::new(account.clone(), cluster.unwrap_or_default());
        let group = match cloud.groups(std::slice::from_ref(name), Members::With).await?.pop() {
            Some(group) => group,
            None => account.find_group(name, cluster).await?,
        };
        let ids: Vec<_> = group.members.iter().map(|member| member.id.clone()).collect();
        let details = futures::try_join!(
            cloud.is_refreshing(&group.name),
            cloud.launch_templates(&group),
            cloud.instances(&ids)
        )?;
        Ok::<_, offramp_engine::ApiError>((cluster, group, details))
    };
    // These credentials may be for another account than the kubeconfig's, so the functions decide.
    let (cluster, mut group, (refreshing, templates, instances)) = match read.await {
        Ok(read) => read,
        Err(error) => {
            terminal.warn(format!("cannot ask AWS about {name}: {error}"));
            return Ok(None);
        }
    };
    for node in nodes.iter().filter(|node| instances.iter().any(|it| node.instance.as_ref() == Some(&it.id)))
    {
        group.learn_node_group(node);
    }
    let (pool, launcher) = (Pool::of_group(&group), Launcher::Group(&group, &templates));
    if let Some(refusal) = launcher.why_no_roll(refreshing) {
        anyhow::bail!(refusal);
    }
    if let Some((ours, theirs)) =
        cluster.zip(group.tags.get(MANAGED_TAG)).filter(|(ours, theirs)| ours != theirs)
    {
        let cause = format!("{name} is attached to the cluster {theirs}, not to {ours}");
        return Err(Problem::failure(cause, "choose its cluster with --context or --cluster").into());
    }
    if group.is_foreign_to(nodes) {
        terminal.warn(format!("no instance of {name} in this AWS account is a node of {}", session.name));
        return Ok(None);
    }
    let outdated = spec.select(launcher.members(&instances), Timestamp::now());
    if let Some(why) = launcher.unknown_image() {
        terminal.warn(why);
        return Ok(None);
    }
    let mut zones = BTreeMap::new();
    for member in group.members.iter().filter(|member| outdated.iter().any(|it| it.id == member.id)) {
        *zones.entry(member.zone.clone()).or_default() += 1;
    }
    let rules = policy.rules_of(None, Some(&group));
    let size = group.counted_members().count();
    let at_once = rules.budget.of(size);
    let adds_first = rules.replace.strategy == Strategy::ReplaceFirst && pool.arrival() == Arrival::BySurge;
    Ok(Some(GroupPreview {
        target: launcher.target(),
        size,
        at_once,
        raises_maximum: (adds_first
            && group.desired as usize + at_once.min(outdated.len()) > group.max as usize)
            .then_some(group.max),
        chooses_zones: adds_first && group.zones.len() > 1 && !group.can_launch_in_zone,
        instances: outdated
            .into_iter()
            .map(|found| Outdated { id: found.id, node: None, reason: found.reason })
            .collect(),
        check: Report::default(),
        zones,
        rules,
        inventory: GroupInventory::new(instances, vec![group]),
    }))
}

impl GroupPlan {
    pub fn has_work(&self) -> bool {
        self.preview.as_ref().is_none_or(|preview| !preview.instances.is_empty())
    }
}

impl RollPlan {
    pub fn draw(&self, page: &mut Page) {
        for plan in &self.groups {
            let name = Line::toned(Tone::Strong, &plan.spec.group).join("  ");
            match &plan.preview {
                Some(preview) => preview.draw(page.gap(), name),
                None => {
                    let which = match (plan.spec.all, plan.spec.older_than) {
                        (true, _) => "every instance".to_owned(),
                        (_, Some(age)) => format!("the instances that are outdated or older than {age}"),
                        _ => "the instances that differ from what it now launches".to_owned(),
                    };
                    page.gap().text(name.join(format!("replace {which}")));
                    page.hang(
                        "  ",
                        "Without AWS access they cannot be listed here. The functions pick them.",
                    );
                }
            }
            if plan.has_work() {
                plan.schedule.draw(page, &plan.spec, Timestamp::now());
            }
            if let Some(what) = plan.waits_for.filter(|_| plan.has_work()) {
                page.gap().text(Line::toned(Tone::Warning, format!("It will wait for {what}.")));
            }
        }
    }
}

impl GroupPreview {
    pub fn work(&self) -> RollWork<'_> {
        RollWork { instances: self.instances.len(), at_once: self.at_once, zones: &self.zones }
    }

    fn draw(&self, page: &mut Page, name: Line) {
        let size = count(self.size, "instance");
        if self.instances.is_empty() {
            page.text(name.join(format!("nothing to replace among {size} on {}", self.target)));
            return;
        }
        let first = if self.at_once > 1 { "one first and then " } else { "" };
        page.text(name.join(format!(
            "replace {} of {size}, {first}up to {} at a time",
            self.instances.len(),
            self.at_once
        )));
        if let Some(max) = self.raises_maximum {
            page.hang(
                "  ",
                format!("Its MaxSize of {max} is raised for each replacement, and lowered again."),
            );
        }
        if self.chooses_zones {
            page.hang("  ", "LaunchInstances does not support it, so it chooses each replacement's zone.");
        }
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for instance in &self.instances {
            by_reason.entry(&instance.reason).or_default().push(instance);
        }
        for (reason, instances) in by_reason {
            page.gap().hang(Line::toned(Tone::Faint, "  Why   "), reason);
            for Outdated { id, node, .. } in instances {
                page.line(format!("        {id}  {}", node.as_deref().unwrap_or("no node of this cluster")));
            }
        }
        self.check.draw_details(page);
    }
}

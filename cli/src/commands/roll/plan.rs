//! Which instances a roll would replace, and why.

use std::collections::BTreeMap;

use anyhow::Result;
use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    aws::ownership::MANAGED_TAG,
    kubernetes::{Node, live_nodes},
    policy::{Policy, Rules, Window, pause::Pause},
    pool::{self, Launcher, Pool, PoolId, PoolRef},
    roll::RollSpec,
    text::count,
};
use offramp_engine::Cluster;
use serde::Serialize;

use super::{
    moves,
    schedule::{RollWork, Schedule, extra_instances, steps},
    update::UpdatePlan,
};
use crate::{
    check::{GroupInventory, Report},
    connection::{
        Session,
        live_check::NodeSurroundings,
        pools::{PoolReading, UnreadPool, nodes_of},
    },
    terminal::{Line, Page, Terminal, Tone},
    views::roll::subject,
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RollPlan {
    pub cluster: String,
    pub groups: Vec<GroupPlan>,
    /// The nodes that a plan for all groups cannot reach, and why.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupPlan {
    #[serde(flatten)]
    pub spec: RollSpec,
    /// What AWS and the cluster show of the pool. Absent if they could not be asked.
    #[serde(flatten)]
    pub preview: Option<GroupPreview>,
    /// Set, in place of `preview`, if EKS is to update it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub update: Option<UpdatePlan>,
    /// Why no Roll of it can begin.
    pub refusal: Option<String>,
    pub notes: Vec<String>,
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
    /// The most instances that run beyond the pool's size.
    pub extra_instances: usize,
    /// The most replacements that run beside their old nodes, without those of kept nodes.
    #[serde(skip)]
    pub replacing: usize,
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
}

#[derive(Serialize)]
pub struct Outdated {
    pub id: InstanceId,
    pub node: Option<String>,
    pub reason: String,
}

/// What the plans of all pools go by.
struct Planning<'a> {
    session: &'a Session,
    terminal: &'a Terminal,
    policy: Policy,
    nodes: &'a [Node],
    pauses: Vec<Pause>,
}

pub async fn make(session: &Session, specs: Vec<RollSpec>, terminal: &Terminal) -> Result<RollPlan> {
    let mut plan = RollPlan { cluster: session.name.clone(), ..RollPlan::default() };
    if specs.is_empty() {
        return Ok(plan);
    }
    let cluster = &session.cluster;
    let (policy, nodes, pauses) =
        futures::try_join!(cluster.policy(), session.nodes(), session.pauses_or_none(terminal))?;
    let planning = Planning { session, terminal, policy, nodes, pauses };
    for spec in specs {
        plan.groups.push(planning.plan(spec).await?);
    }
    Ok(plan)
}

impl Planning<'_> {
    async fn plan(&self, spec: RollSpec) -> Result<GroupPlan> {
        let (pool, to) = (spec.pool(), spec.to.as_ref().map(PoolRef::id));
        let mut plan = GroupPlan { spec: spec.clone(), ..GroupPlan::default() };
        let source = self.read(&pool, &mut plan).await;
        let other = match &to {
            Some(to) => self.read(to, &mut plan).await,
            None => None,
        };
        let (source, destination) = (source.as_ref(), if to.is_some() { &other } else { &source }.as_ref());
        let (instance, group) =
            (source.and_then(|it| it.instances.first()), source.and_then(PoolReading::group));
        let (rules, mut names) = match source {
            Some(_) => (
                self.policy.rules_of(instance.filter(|_| group.is_none()), group),
                Pool::names_of(instance, group),
            ),
            None => (self.policy.rules_for(&[&pool.name], &[]), Vec::new()),
        };
        names.push(&pool.name);
        if let Some(Launcher::NodePool(claimed)) = source.map(PoolReading::launcher).filter(|_| to.is_some())
            && let Some(why) = claimed.pool.why_no_move_from()
        {
            return Ok(GroupPlan { refusal: Some(why), ..plan });
        }
        plan.update = UpdatePlan::of(self.session, &spec, source, (self.nodes, &rules), self.terminal).await;
        if let Some(update) = &plan.update {
            plan.refusal = plan.refusal.or(update.refusal.clone());
        } else if let Some((source, destination)) = source.zip(destination) {
            plan.refusal = refusal(&spec, source, destination);
            match source.launcher().unknown_image().filter(|_| to.is_none()) {
                Some(why) => self.terminal.warn(why),
                None => plan.preview = Some(GroupPreview::of(&spec, source, destination.launcher(), &rules)),
            }
            plan.notes.extend(self.untagged_launches(destination).await);
        }
        if !plan.has_work() {
            return Ok(plan);
        }

        let (live, mut leaving) = (live_nodes(self.nodes), Vec::new());
        for instance in plan.preview.iter_mut().flat_map(|preview| &mut preview.instances) {
            let node = live.get(&instance.id).copied();
            instance.node = node.map(|node| node.name.clone());
            leaving.extend(node);
        }
        if to.is_some() {
            leaving = nodes_of(&pool, source, self.nodes);
        }
        if !leaving.is_empty() {
            let around = NodeSurroundings::read(self.session, &leaving).await?;
            if let Some((preview, source)) = plan.preview.as_mut().zip(source) {
                let inventory = GroupInventory::new(source.instances.clone(), Vec::from_iter(group.cloned()));
                preview.check = around.report(&leaving, &self.policy, &inventory);
            }
            if let Some(to) = &to {
                let new = moves::new_nodes(self.session, source, (to, destination), self.nodes).await;
                plan.refusal = new
                    .as_ref()
                    .and_then(|new| moves::why_pods_cannot_move(around.pods(), &leaving, new, to));
                plan.notes.push(moves::basis(new.as_ref(), to));
            }
        }
        let now = Timestamp::now();
        let pauses = self.pauses.iter().filter(|pause| pause.holds(CauseKind::Roll, &names, now));
        plan.schedule = Schedule::of(&spec, plan.preview.as_ref().map(GroupPreview::work), &rules, pauses);
        plan.waits_for = waits_for(&self.policy, &rules, now);
        Ok(plan)
    }

    /// Reads a pool if it can. A Roll needs no access of the caller's, so a lack of it is only a warning.
    async fn read(&self, id: &PoolId<'_>, plan: &mut GroupPlan) -> Option<PoolReading> {
        match PoolReading::read(self.session, id, self.nodes).await {
            Ok(reading) => return Some(reading),
            Err(UnreadPool::Unseen(why)) => self.terminal.warn(why),
            Err(UnreadPool::Unusable(why)) => plan.refusal = Some(why),
        }
        None
    }

    /// Returns a note if a NodePool's new instances would lack Offramp's tag, and nothing seems to stand for it.
    async fn untagged_launches(&self, destination: &PoolReading) -> Option<String> {
        let Launcher::NodePool(claimed) = destination.launcher() else { return None };
        let (class, instances) = (&claimed.pool.template.spec.node_class_ref.name, &destination.instances);
        let goes_by_tag =
            instances.is_empty() || instances.iter().any(|it| it.tags.contains_key(MANAGED_TAG));
        let is_untagged =
            goes_by_tag && self.session.cluster.node_class_tag(class, MANAGED_TAG).await == Ok(None);
        is_untagged.then(|| {
            format!(
                "EC2NodeClass {class} does not give new instances the tag {MANAGED_TAG}, so Offramp can watch them \
                 only if the stack's ExtraTags covers them. `offramp attach nodepool/{}` prints the lines to add.",
                claimed.pool.name
            )
        })
    }
}

fn refusal(spec: &RollSpec, source: &PoolReading, destination: &PoolReading) -> Option<String> {
    if spec.to.is_none() {
        return source.launcher().why_no_roll(source.is_refreshing);
    }
    let from = source.launcher().pool();
    let members = from.members(&source.instances);
    let zones = Vec::from_iter(members.iter().map(|member| member.zone.as_str()));
    pool::why_no_move(from, &zones, destination.launcher())
}

fn waits_for(policy: &Policy, rules: &Rules, now: Timestamp) -> Option<&'static str> {
    let is_closed = Window::next_for(&rules.windows, CauseKind::Roll, now).is_some_and(|at| now < at);
    let waits = [
        (policy.is_paused(now), "`offramp resume`"),
        (policy.in_teardown(now), "the end of teardown"),
        (is_closed, "a maintenance window"),
    ];
    waits.into_iter().find_map(|(holds, what)| holds.then_some(what))
}

impl GroupPlan {
    /// Whether it has instances to replace, or may have.
    pub fn is_outdated(&self) -> bool {
        self.preview.as_ref().is_none_or(|preview| !preview.instances.is_empty())
            && self.update.as_ref().is_none_or(|update| !update.is_up_to_date)
    }

    pub fn has_work(&self) -> bool {
        self.refusal.is_none() && self.is_outdated()
    }
}

impl RollPlan {
    pub fn require_no_refusal(&self) -> Result<()> {
        let refusal = self.groups.iter().find_map(|group| group.refusal.clone());
        refusal.map_or(Ok(()), |why| Err(anyhow::Error::msg(why)))
    }

    /// Has each Roll wait for the one before it in this order. Until the Rolls have names, `after` shows their pools.
    pub fn chain(&mut self, order: &[PoolId<'_>]) {
        let mut before = Vec::new();
        for pool in order {
            match self.groups.iter_mut().find(|it| it.spec.pool() == *pool) {
                Some(planned) if !planned.has_work() => continue,
                Some(planned) => planned.spec.after = std::mem::take(&mut before),
                // It is under way, and waits for none of the others.
                None => {}
            }
            before.push(pool.argument());
        }
    }

    pub fn draw(&self, page: &mut Page) {
        if self.groups.is_empty() {
            page.text(format!("Offramp manages no group or NodePool with nodes in {}.", self.cluster));
        }
        for plan in &self.groups {
            let name =
                Line::toned(Tone::Strong, subject(&plan.spec.pool(), plan.spec.to.as_ref())).join("  ");
            if let Some(why) = plan.refusal.as_ref().filter(|_| plan.is_outdated()) {
                page.gap().text(name.and(Tone::Bad, "cannot be rolled")).hang("  ", why);
                continue;
            }
            match &plan.preview {
                Some(preview) => preview.draw(page.gap(), name, plan.spec.to.is_some()),
                None if let Some(update) = &plan.update => update.draw(page.gap(), name),
                None => {
                    let which = match (plan.spec.all, plan.spec.older_than) {
                        _ if plan.spec.to.is_some() => "every instance".to_owned(),
                        (true, _) => "every instance".to_owned(),
                        (_, Some(age)) => format!("the instances that are outdated or older than {age}"),
                        _ => "the instances that differ from what it now launches".to_owned(),
                    };
                    page.gap().text(name.join(format!("replace {which}")));
                    page.hang("  ", "Your access does not allow listing them here. Offramp picks them when the roll starts.");
                }
            }
            if plan.has_work() {
                for note in &plan.notes {
                    page.gap().hang("  ", note);
                }
                plan.schedule.draw(page, &plan.spec, Timestamp::now());
            }
            if let Some(what) = plan.waits_for.filter(|_| plan.has_work()) {
                page.gap().text(Line::toned(Tone::Warning, format!("It will wait for {what}.")));
            }
        }
        if !self.left_out.is_empty() {
            page.heading("Left out");
        }
        for why in &self.left_out {
            page.hang("  ", why);
        }
    }
}

impl GroupPreview {
    fn of(spec: &RollSpec, source: &PoolReading, destination: Launcher<'_>, rules: &Rules) -> Self {
        let members = source.launcher().members(&source.instances);
        let (size, is_move) = (members.len(), spec.to.is_some());
        let (outdated, at_once) = (spec.select(members, Timestamp::now()), rules.budget.of(size));
        let mut zones = BTreeMap::new();
        outdated
            .iter()
            .filter_map(|it| it.zone.clone())
            .for_each(|zone| *zones.entry(zone).or_default() += 1);
        let adds_first = is_move || rules.replace.adds_first(destination.pool().arrival());
        let surging = destination.pool().group().filter(|_| adds_first);
        let replacing = match adds_first {
            true => (at_once + rules.replace.ahead(at_once))
                .min(steps(spec, outdated.len(), &zones).into_iter().max().unwrap_or(0)),
            false => 0,
        };
        let extra = if adds_first { extra_instances(&spec.stages, outdated.len(), replacing) } else { 0 };
        Self {
            target: destination.target(),
            size,
            at_once,
            extra_instances: extra,
            replacing,
            raises_maximum: surging
                .filter(|group| !is_move && group.desired as usize + extra > group.max as usize)
                .map(|group| group.max),
            chooses_zones: surging.is_some_and(|group| group.zones.len() > 1 && !group.can_launch_in_zone),
            instances: outdated
                .into_iter()
                .map(|found| Outdated { id: found.id, node: None, reason: found.reason })
                .collect(),
            check: Report::default(),
            zones,
        }
    }

    pub fn work(&self) -> RollWork<'_> {
        RollWork {
            instances: self.instances.len(),
            at_once: self.at_once,
            under_way: self.replacing.max(self.at_once),
            zones: &self.zones,
        }
    }

    fn draw(&self, page: &mut Page, name: Line, is_move: bool) {
        let size = count(self.size, "instance");
        if self.instances.is_empty() {
            let nothing = format!("nothing to replace among {size} on {}", self.target);
            page.text(name.join(if is_move { "nothing to move" } else { &nothing }));
            return;
        }
        let first = if self.at_once > 1 { "one first and then " } else { "" };
        page.text(name.join(format!(
            "{} {} of {size}, {first}up to {} at a time",
            if is_move { "move" } else { "replace" },
            self.instances.len(),
            self.at_once
        )));
        if self.extra_instances > 0 {
            let kept = if self.extra_instances > self.replacing { ", kept nodes included" } else { "" };
            let ahead = if self.replacing > self.at_once {
                ", since replacements boot ahead. To run fewer, set replace.ahead"
            } else {
                ""
            };
            page.hang(
                "  ",
                format!("It runs up to {}{kept}{ahead}.", count(self.extra_instances, "extra instance")),
            );
        }
        if let Some(max) = self.raises_maximum {
            page.hang(
                "  ",
                format!("Its MaxSize of {max} is raised for each replacement, and lowered again."),
            );
        }
        if self.chooses_zones {
            page.hang("  ", "Auto Scaling chooses each replacement's zone, as LaunchInstances does not support this group.");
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

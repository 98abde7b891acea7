//! `offramp retire`.

use std::collections::BTreeSet;

use anyhow::Result;
use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    fleet::{Machine, Preview, Prospect},
    kubernetes::Node,
    policy::Strategy,
    pool::{
        Departure,
        zones::{ReplacementZone, ZoneNeed},
    },
    record::{Outcome, Retirement, RetirementStatus},
    retire::{Forecast, forecast},
    text::{clip, count, some_of},
};
use offramp_engine::Cluster;
use serde::Serialize;
use serde_json::{Value, json};

use super::consent::Consent;
use crate::{
    check::Report,
    connection::{
        BAD_REQUEST, Connection, NamedInstance, Session, follow,
        live_check::NodeSurroundings,
        request_time,
        sweeps::{self, CommandEffect},
    },
    exit::{Exit, Problem},
    terminal::{Line, Page, Terminal},
    views::{
        labels::title,
        record::{Commentary, RecordView, has_new_request, waits},
        unreadable::Unreadable,
    },
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  offramp retire ip-10-0-0-11 --reason 'slow disk'
  offramp retire -l topology.kubernetes.io/zone=eu-west-1a --dry-run

Ctrl-C only stops the output, and the same command shows the progress again.
Exits 0 if every node was drained cleanly, and otherwise 1.")]
pub struct Args {
    /// Nodes' names, the parts of them before the first dot, or instance ids
    #[arg(value_name = "NODE|INSTANCE", required_unless_present = "selector")]
    targets: Vec<String>,

    /// The nodes with these labels, written as for kubectl
    #[arg(short = 'l', long, value_name = "SELECTOR", conflicts_with = "targets")]
    selector: Option<String>,

    /// Why; `offramp explain` and `offramp history` show it
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// Make the request and exit, without showing the progress
    #[arg(long)]
    no_wait: bool,

    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
pub struct RetirePlan {
    pub cluster: String,
    pub instance: InstanceId,
    pub node: Option<String>,
    pub group: Option<String>,
    pub steps: Vec<String>,
    pub check: Report,
}

impl Args {
    /// Returns the JSON for these results. That of one named node stands alone.
    fn as_json(&self, key: &str, results: &[impl Serialize]) -> Value {
        match results {
            [only] if self.targets.len() == 1 => json!(only),
            _ => json!({key: results}),
        }
    }

    /// Finds each instance once. One that cannot be retired fails here, before anything changes.
    async fn find(&self, session: &Session) -> Result<Vec<(InstanceId, NamedInstance)>> {
        let mut names = self.targets.clone();
        if let Some(selector) = &self.selector {
            // An unset shell variable must not select every node.
            if selector.trim().is_empty() {
                return Err(Problem::misuse("the selector is empty", "write one such as tier=batch").into());
            }
            let matching =
                session.cluster.nodes_matching(selector).await.map_err(|error| match error.status {
                    BAD_REQUEST => {
                        let fix =
                            "write it as for kubectl, such as tier=batch,zone!=a or 'tier in (batch, web)'";
                        Problem::misuse(format!("{selector} is not a valid label selector"), fix).into()
                    }
                    _ => anyhow::Error::from(error),
                })?;
            names.extend(matching.into_iter().map(|node| node.name));
            if names.is_empty() {
                let fix = "compare it with `kubectl get nodes --show-labels`";
                return Err(Problem::misuse(format!("no node matches {selector}"), fix).into());
            }
        }
        let (mut seen, mut targets) = (BTreeSet::new(), Vec::new());
        for name in &names {
            let target = session.readable_target(name).await?;
            // Of several, one may have gone while the others are still followed.
            if has_left(&target) && names.len() == 1 {
                let (name, fix) = (target.name(), format!("see `offramp explain {}`", target.name()));
                return Err(Problem::failure(format!("{name} has already left"), fix).into());
            }
            let instance = retirable(&target)?;
            // Only AWS knows an instance that has never joined.
            if !target.is_known()
                && session.inventory(std::slice::from_ref(&instance)).await.get(&instance).is_none()
            {
                session.require_known(&target).await?;
            }
            targets.extend(seen.insert(instance.clone()).then_some((instance, target)));
        }
        Ok(targets)
    }
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    let (asked_for, new): (Vec<_>, Vec<_>) = args
        .find(&session)
        .await?
        .into_iter()
        .partition(|(_, it)| has_left(it) || it.record.as_ref().is_some_and(is_asked_for));
    sweeps::warn_of_silence(&session, terminal).await?;
    if !new.is_empty() {
        let plans = plans(&session, &new).await?;
        let question = format!("Retire {}?", some_of(new.iter().map(|(_, target)| target.name())));
        let draw = |page: &mut Page| plans.iter().for_each(|plan| plan.draw(page.gap()));
        if !args.consent.agrees(terminal, &args.as_json("plans", &plans), draw, &question)? {
            return Ok(Exit::Fine);
        }
    }
    let mut records = Vec::from_iter(asked_for.iter().filter_map(|(_, target)| target.record.clone()));
    let reason = args.reason.as_deref().map(|reason| clip(reason, 1000));
    for (instance, _) in &new {
        records.push(session.cluster.request_retirement(instance, reason.as_deref(), request_time()?).await?);
    }
    if !new.is_empty() {
        sweeps::act_now(&session, CommandEffect::NeedsSweep, terminal).await;
    }
    let sentence = |(targets, state): (&Vec<(InstanceId, NamedInstance)>, &str)| {
        let (names, verb) =
            (targets.iter().map(|(_, it)| it.name()), if targets.len() == 1 { "is" } else { "are" });
        (!targets.is_empty()).then(|| format!("{} {verb} {state}.", some_of(names)))
    };
    let states = [(&asked_for, "already being retired"), (&new, "queued for retirement")];
    let news = Vec::from_iter(states.into_iter().filter_map(sentence)).join(" ");
    let (show, cancel) = match &records[..] {
        [only] => (format!("explain {}", only.instance), format!("cancel {}` cancels it", only.instance)),
        _ => ("status".to_owned(), "cancel NODE` cancels one".to_owned()),
    };
    if args.no_wait || args.consent.dry_run {
        let views = Vec::from_iter(records.iter().map(RecordView::from));
        args.consent.report(terminal, &args.as_json("retirements", &views), |page| {
            page.text(format!("{news} Follow it with `offramp {show}`."));
        })?;
        return Ok(Exit::Fine);
    }
    if !terminal.wants_json() {
        terminal.print(
            terminal.page().text(format!("{news} Ctrl-C only stops the output; `offramp {cancel}.")).gap(),
        )?;
    }
    let records = follow_to_end(&session, records, terminal).await?;
    let views = Vec::from_iter(records.iter().map(RecordView::from));
    terminal.show(&args.as_json("retirements", &views), |page| draw_ends(page, &views))?;
    for record in &records {
        let is_left = record.status.outcome == Some(Outcome::LeftCordoned);
        if !ended_cleanly(&record.status, is_left && keeps_if_ungrouped(&session, &record.instance).await?) {
            return Ok(Exit::Finding);
        }
    }
    Ok(Exit::Fine)
}

fn is_asked_for(record: &Retirement) -> bool {
    let status = &record.status;
    let is_being_cancelled = record.spec.cancelled_at.is_some() && record.spec != status.observed_spec;
    has_new_request(record)
        || (status.outcome.is_none() && status.has(CauseKind::Manual) && !is_being_cancelled)
}

fn draw_ends(page: &mut Page, views: &[RecordView]) {
    for view in views {
        if views.len() > 1 {
            page.gap().text(title(view.name(), None, None).join("  ").join(view.result()));
        }
        view.harm.draw(page);
    }
}

fn has_left(target: &NamedInstance) -> bool {
    let status = target.record.as_ref().map(|record| &record.status);
    target.node.is_none()
        && status.is_some_and(|it| it.is_finished() && it.outcome.is_some_and(Outcome::left))
}

fn retirable(target: &NamedInstance) -> Result<InstanceId, Problem> {
    let name = target.name();
    match &target.instance {
        Some(instance) if !target.node.as_ref().is_some_and(Node::is_out_of_scope) => Ok(instance.clone()),
        _ => Err(Problem::failure(
            format!("{name} is an Auto Mode, Fargate or hybrid node, or names no EC2 instance"),
            "drain it with kubectl, and remove it through whatever made it",
        )),
    }
}

async fn plans(session: &Session, targets: &[(InstanceId, NamedInstance)]) -> Result<Vec<RetirePlan>> {
    let (policy, pauses) = futures::try_join!(session.cluster.policy(), session.cluster.pauses())?;
    let ids = Vec::from_iter(targets.iter().map(|(instance, _)| instance.clone()));
    let records = targets.iter().filter_map(|(_, target)| target.record.as_ref());
    let inventory = session.inventory(&ids).await.with_records(records);
    let nodes = Vec::from_iter(targets.iter().filter_map(|(_, target)| target.node.as_ref()));
    let around = NodeSurroundings::read(session, &nodes).await?;
    let mut preview = around.preview(&policy, &pauses);
    let plan = |(instance, target): &(InstanceId, NamedInstance)| {
        let (node, has_read_aws) = (target.node.as_ref(), inventory.get(instance).is_some());
        let mut check = around.report(node.as_slice(), &policy, &inventory);
        if !has_read_aws {
            check
                .unchecked
                .push(format!("the instance and its group could not be read: {}", inventory.why_unread));
        }
        RetirePlan {
            cluster: session.name.clone(),
            instance: instance.clone(),
            node: target.node_name().map(str::to_owned),
            group: target.group().map(str::to_owned),
            steps: target.record.as_ref().and_then(|it| steps_under_way(&it.status)).unwrap_or_else(|| {
                inventory.with_machine(&policy, instance, node, |machine| {
                    steps(&mut preview, &machine, has_read_aws, &check)
                })
            }),
            check,
        }
    };
    Ok(targets.iter().map(plan).collect())
}

/// Returns the steps for a node that is being retired for another cause, which a request does not begin again.
pub fn steps_under_way(status: &RetirementStatus) -> Option<Vec<String>> {
    let cause = status.cause.filter(|_| status.is_active() && status.outcome.is_none())?;
    let now = status.blockers.first().map(|it| format!(" Now: {}.", it.problem())).unwrap_or_default();
    Some(vec![
        format!("Let the retirement that is under way ({cause}) go on.{now}"),
        "If that ends and the node is still there, retire it for this request.".to_owned(),
    ])
}

pub fn steps(
    preview: &mut Preview<'_>,
    machine: &Machine<'_>,
    has_read_aws: bool,
    check: &Report,
) -> Vec<String> {
    let wait = wait_step(&preview.request(machine), preview.now);
    let drain = format!(
        "Take it out of its load balancers, cordon it, and move {}, each as its PDB or its own rollout allows.",
        count(check.pods, "pod")
    );
    let forecast = has_read_aws.then(|| forecast(machine, CauseKind::Manual, preview.now));
    let scale_up = scale_up_step(machine, check);
    let surge = match forecast {
        Some(Forecast { surges: false, depends_on_room: true, .. }) => Some(
            "Its managed node group is at its maximum, so it is scaled up first only if room has come free by then.",
        ),
        Some(Forecast { departure: Some(Departure::DeleteNode), .. }) => {
            (machine.rules.replace.strategy == Strategy::ReplaceFirst).then_some(scale_up.as_str())
        }
        Some(forecast) => forecast.surges.then_some(scale_up.as_str()),
        None => Some("Unknown without AWS access: whether its group is scaled up first."),
    };
    let drains = forecast.map_or(machine.node.is_some(), |forecast| forecast.drains);
    let drain = if drains { &drain } else { "Drain nothing: it is no node of this cluster." };
    let end = match forecast.map(|forecast| forecast.departure) {
        Some(Some(Departure::Member { decrement: true })) => {
            "Terminate the instance, and scale its group down by one."
        }
        Some(Some(Departure::Member { decrement: false })) => {
            "Terminate the instance, so that its group replaces it."
        }
        Some(Some(Departure::DeleteNode)) => "Delete the Node, so that Karpenter terminates the instance.",
        Some(Some(Departure::Instance)) => {
            "Terminate the instance. It is in no group, so nothing replaces it."
        }
        Some(None) => "Leave the instance running, as it is in no group.",
        None => "Unknown without AWS access: whether the instance is terminated, and how.",
    };
    let timeout = machine.rules.drain.recovery_timeout;
    let awaits_recovery = drains && check.pods > 0 && !timeout.0.is_zero();
    let recovery = format!("Wait up to {timeout} for its workloads to serve again");
    let goes_first = forecast.is_some_and(|it| it.departure == Some(Departure::Member { decrement: false }));
    let ending = match (awaits_recovery, goes_first) {
        (false, _) => vec![end.to_owned()],
        (true, false) => {
            vec![format!("{recovery}. If they do not, keep the node and move them back."), end.to_owned()]
        }
        (true, true) => vec![end.to_owned(), format!("{recovery}. If they do not, report it.")],
    };
    [wait.as_str()].into_iter().chain(surge).chain([drain]).map(str::to_owned).chain(ending).collect()
}

fn wait_step(Prospect { blockers, gates, .. }: &Prospect, now: Timestamp) -> String {
    let gates = gates.iter().map(|gate| format!("gate {gate} is open and ")).collect::<String>();
    let start = format!("once {gates}the policy's budget allows another retirement");
    let Some(last) = blockers.last() else { return format!("Start {start}.") };
    let fix = last.fix().map(|fix| format!(" To end that: {fix}.")).unwrap_or_default();
    format!("Wait, as {}.{fix} Then start {start}.", waits(blockers, now))
}

fn scale_up_step(Machine { instance, group, .. }: &Machine<'_>, check: &Report) -> String {
    if let Some(pool) = instance.karpenter_pool().filter(|_| group.is_none()) {
        return format!(
            "Create a NodeClaim in {pool} and wait until its node is Ready, if Offramp has the role for that and the \
             NodePool has room."
        );
    }
    let need = if check.has_claims { ZoneNeed::Volume } else { ZoneNeed::None };
    let placed = group.map(|group| (group.replacement_zone(&instance.id, need, &[]), &instance.zone));
    let aside = match placed {
        Some((ReplacementZone::Same, zone)) => format!(" It is launched into {zone}."),
        Some((ReplacementZone::Uncertain, zone)) => format!(
            " Auto Scaling chooses its zone, which may not be {zone}. If a volume then has no other node there, the \
             drain comes first."
        ),
        _ => String::new(),
    };
    format!("Scale its group up by one, and wait until the new node is Ready.{aside}")
}

impl RetirePlan {
    pub fn draw(&self, page: &mut Page) {
        let name = self.node.as_deref().unwrap_or(self.instance.as_str());
        page.text(title(name, Some(&self.instance), self.group.as_deref()));
        page.heading(format!("Plan, in {}", self.cluster));
        for (index, step) in self.steps.iter().enumerate() {
            page.hang(format!("  {}. ", index + 1), step);
        }
        self.check.draw_details(page);
    }
}

/// Prints each retirement's news, and returns the records as they ended.
async fn follow_to_end(
    session: &Session,
    records: Vec<Retirement>,
    terminal: &Terminal,
) -> Result<Vec<Retirement>> {
    let mut followed = Vec::from_iter(records.into_iter().map(|record| (Commentary::after(&record), record)));
    let (has_several, mut last_named) = (followed.len() > 1, None);
    loop {
        let mut page = terminal.page();
        for (commentary, record) in &mut followed {
            let mut news = terminal.page();
            commentary.draw_news(&mut news, record);
            if has_several
                && !news.is_empty()
                && last_named.replace(record.instance.clone()).as_ref() != Some(&record.instance)
            {
                page.text(title(RecordView::from(&*record).name(), Some(&record.instance), None));
            }
            page.nest(&Line::default(), news);
        }
        if !terminal.wants_json() {
            terminal.print(&page)?;
        }
        if let Some(unreadable) = followed.iter().find_map(|(_, record)| Unreadable::retirement(record)) {
            return Err(Problem::from(unreadable).into());
        }
        let open =
            Vec::from_iter(followed.iter_mut().map(|(_, record)| record).filter(|it| ending(it).is_none()));
        let latest = match &open[..] {
            [] => return Ok(followed.into_iter().map(|(_, record)| record).collect()),
            [only] => {
                Vec::from_iter(follow::next(terminal, async || session.record(&only.instance).await).await?)
            }
            _ => follow::next(terminal, async || session.cluster.retirements().await).await?,
        };
        for record in open {
            let deleted =
                || Problem::failure(format!("the record of {} was deleted", record.instance), "run it again");
            *record = latest.iter().find(|it| it.instance == record.instance).ok_or_else(deleted)?.clone();
        }
    }
}

/// Whether `replace.terminateUngrouped` is certain to be off for an instance.
async fn keeps_if_ungrouped(session: &Session, instance: &InstanceId) -> Result<bool> {
    let (policy, node) =
        futures::try_join!(session.cluster.policy(), session.cluster.find_node(instance, &[]))?;
    let Some(node) = node else { return Ok(false) };
    let inventory = session.inventory_for_overrides(&policy, &[&node]).await;
    let turns_it_on = |index: usize| {
        policy.overrides[index].changes.get("replace").is_some_and(|it| it["terminateUngrouped"] == true)
    };
    Ok(!inventory.rules(&policy, &node).replace.terminate_ungrouped
        && !inventory.undecided(&policy, &node).into_iter().any(turns_it_on))
}

/// Whether the retirement ended as intended. Only an ungrouped instance may be left running, if the policy says so.
pub fn ended_cleanly(status: &RetirementStatus, keeps_ungrouped: bool) -> bool {
    match status.outcome {
        Some(Outcome::Drained) => true,
        Some(Outcome::LeftCordoned) => {
            let is_drained = status.conditions.iter().any(|it| it.kind == "Drained" && it.status == "True");
            is_drained && status.group.is_none() && keeps_ungrouped
        }
        _ => false,
    }
}

/// Returns how the request ended, even if another cause has since begun a new attempt.
pub fn ending(record: &Retirement) -> Option<Outcome> {
    let status = &record.status;
    match status.outcome {
        _ if has_new_request(record) => None,
        Some(outcome) => status.is_finished().then_some(outcome),
        None if status.has(CauseKind::Manual) || status.is_active() => None,
        None => Some(Outcome::Cancelled),
    }
}

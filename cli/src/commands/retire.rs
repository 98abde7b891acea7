//! `offramp retire`.

use anyhow::Result;
use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    fleet::{Machine, Preview, Prospect},
    kubernetes::Node,
    pool::{
        Departure,
        zones::{ReplacementZone, ZoneNeed},
    },
    record::{Outcome, Retirement, RetirementStatus},
    retire::{Forecast, forecast},
    text::{clip, count},
};
use offramp_engine::Cluster;
use serde::Serialize;

use super::consent::Consent;
use crate::{
    check::Report,
    connection::{
        Connection, NamedInstance, Session, follow, live_check::NodeSurroundings, request_time, sweeps,
    },
    exit::{Exit, Problem},
    terminal::{Page, Terminal},
    views::{
        labels::title,
        record::{Commentary, RecordView, has_new_request, waits},
        unreadable::Unreadable,
    },
};

#[derive(clap::Args)]
#[command(
    after_help = "Exits 0 after a clean drain, and 1 if pods were forced or lost, or if it ends otherwise. Run it again to follow on."
)]
pub struct Args {
    /// A node's name or an instance id
    #[arg(value_name = "NODE|INSTANCE")]
    target: String,

    /// Why, for the timeline
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// Return once it is requested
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

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    let target = session.readable_target(&args.target).await?;
    let instance = retirable(&target)?;
    sweeps::warn_of_silence(&session, terminal).await?;
    let is_asked_for = |record: &&Retirement| {
        let status = &record.status;
        let is_being_cancelled = record.spec.cancelled_at.is_some() && record.spec != status.observed_spec;
        has_new_request(record)
            || (status.outcome.is_none() && status.has(CauseKind::Manual) && !is_being_cancelled)
    };
    let (record, news) = match target.record.as_ref().filter(is_asked_for) {
        Some(record) => (record.clone(), "is already being retired"),
        None => {
            let plan = plan(&session, &target, &instance).await?;
            let question = format!("Retire {}?", target.name());
            if !args.consent.agrees(terminal, &plan, |page| plan.draw(page), &question)? {
                return Ok(Exit::Fine);
            }
            let reason = args.reason.as_deref().map(|reason| clip(reason, 1000));
            (
                session.cluster.request_retirement(&instance, reason.as_deref(), request_time()?).await?,
                "is queued for retirement",
            )
        }
    };
    let news = format!("{} {news}.", target.name());
    if args.no_wait || args.consent.dry_run {
        args.consent.report(terminal, &RecordView::from(&record), |page| {
            page.text(format!("{news} Follow it with `offramp explain {instance}`."));
        })?;
        return Ok(Exit::Fine);
    }
    if !terminal.wants_json() {
        let leaving = format!("{news} Ctrl-C only stops following; `offramp cancel {instance}` cancels it.");
        terminal.print(terminal.page().text(leaving).gap())?;
    }
    follow_to_end(&session, record, terminal).await
}

fn retirable(target: &NamedInstance) -> Result<InstanceId, Problem> {
    let name = target.name();
    let has_left = target.record.as_ref().is_some_and(|record| {
        target.node.is_none()
            && record.status.is_finished()
            && record.status.outcome.is_some_and(Outcome::left)
    });
    match &target.instance {
        _ if has_left => {
            Err(Problem::failure(format!("{name} has already left"), format!("see `offramp explain {name}`")))
        }
        Some(instance) if !target.node.as_ref().is_some_and(Node::is_out_of_scope) => Ok(instance.clone()),
        _ => Err(Problem::failure(
            format!("{name} is an Auto Mode, Fargate or hybrid node, or names no EC2 instance"),
            "drain it with kubectl, and remove it through whatever made it",
        )),
    }
}

async fn plan(session: &Session, target: &NamedInstance, instance: &InstanceId) -> Result<RetirePlan> {
    let (policy, pauses) = futures::try_join!(session.cluster.policy(), session.cluster.pauses())?;
    let inventory = session.inventory(std::slice::from_ref(instance)).await.with_records(&target.record);
    let node = target.node.as_ref();
    let around = NodeSurroundings::read(session, node.as_slice()).await?;
    let (mut check, has_read_aws) =
        (around.report(node.as_slice(), &policy, &inventory), inventory.get(instance).is_some());
    if !has_read_aws {
        check
            .unchecked
            .push(format!("the instance and its group could not be read: {}", inventory.why_unread));
    }
    Ok(RetirePlan {
        cluster: session.name.clone(),
        instance: instance.clone(),
        node: target.node_name().map(str::to_owned),
        group: target.group().map(str::to_owned),
        steps: inventory.with_machine(&policy, instance, node, |machine| {
            steps(&mut around.preview(&policy, &pauses), &machine, has_read_aws, &check)
        }),
        check,
    })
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
        (true, false) => vec![format!("{recovery}, or else back out."), end.to_owned()],
        (true, true) => vec![end.to_owned(), format!("{recovery}, or else report it.")],
    };
    [wait.as_str()].into_iter().chain(surge).chain([drain]).map(str::to_owned).chain(ending).collect()
}

fn wait_step(Prospect { blockers, gates, .. }: &Prospect, now: Timestamp) -> String {
    let gates = gates.iter().map(|gate| format!("gate {gate} to be open and ")).collect::<String>();
    let Some(last) = blockers.last() else { return format!("Wait for {gates}a place in the budget.") };
    let fix = last.fix().map(|fix| format!(" To end that: {fix}.")).unwrap_or_default();
    format!("Wait, as {}.{fix} Then wait for {gates}a place in the budget.", waits(blockers, now))
}

fn scale_up_step(Machine { instance, group, .. }: &Machine<'_>, check: &Report) -> String {
    let need = if check.has_claims { ZoneNeed::Volume } else { ZoneNeed::None };
    let placed = group.map(|group| (group.replacement_zone(&instance.id, need, &[]), &instance.zone));
    let aside = match placed {
        Some((ReplacementZone::Same, zone)) => format!(" It is launched into {zone}."),
        Some((ReplacementZone::Uncertain, zone)) => format!(
            " LaunchInstances does not support the group, so it may not go to {zone}. If a volume has no other node \
             there, the drain comes first."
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

async fn follow_to_end(session: &Session, mut record: Retirement, terminal: &Terminal) -> Result<Exit> {
    let instance = record.instance.clone();
    let mut commentary = Commentary::after(&record);
    loop {
        let mut page = terminal.page();
        commentary.draw_news(&mut page, &record);
        if !terminal.wants_json() {
            terminal.print(&page)?;
        }
        if let Some(unreadable) = Unreadable::retirement(&record) {
            return Err(Problem::from(unreadable).into());
        }
        if ending(&record).is_some() {
            let view = RecordView::from(&record);
            terminal.show(&view, |page| view.harm.draw(page))?;
            let is_left = view.outcome == Some(Outcome::LeftCordoned);
            let keeps_ungrouped = is_left && keeps_if_ungrouped(session, &instance).await?;
            return Ok(if ended_cleanly(&record.status, keeps_ungrouped) {
                Exit::Fine
            } else {
                Exit::Finding
            });
        }
        let latest = follow::next(terminal, async || session.record(&instance).await).await?;
        record = latest.ok_or_else(|| {
            Problem::failure(format!("the record of {instance} was deleted"), "run it again")
        })?;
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

//! `offramp empty`: each empty node, and when it goes or why it stays.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    fleet::Preview,
    kubernetes::{Node, PodBrief, live_nodes},
    policy::{Mode, Policy},
    record::{Phase, Retirement, blocker::Reason},
    text::count,
};
use offramp_engine::Cluster;
use serde::Serialize;

use crate::{
    check::GroupInventory,
    connection::{Connection, live_check, sweeps},
    exit::Exit,
    terminal::{
        Line, Page, Terminal, Tone,
        words::{duration, relative},
    },
    views::{record::BlockerView, unreadable::Unreadable},
};

#[derive(clap::Args)]
#[command(
    after_help = "A node is empty if it holds only DaemonSet, mirror and finished pods. This changes nothing, \
                        and works before Offramp is installed."
)]
pub struct Args {
    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Empties {
    pub nodes: usize,
    pub empty: Vec<EmptyNode>,
    /// What keeps Offramp from removing them, each with its remedy.
    pub switches_off: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EmptyNode {
    node: String,
    instance: Option<InstanceId>,
    created_at: Timestamp,
    /// When a sweep first saw the node empty. Kubernetes keeps no such time.
    since: Option<Timestamp>,
    /// The phase of its retirement, if it has one.
    phase: Option<Phase>,
    blockers: Vec<BlockerView>,
}

pub struct EmptyCheck<'a> {
    pub nodes: &'a [Node],
    pub occupied: &'a BTreeSet<String>,
    pub preview: Preview<'a>,
    /// The Retirements. Absent if Offramp is not installed.
    pub records: Option<&'a [Retirement]>,
    pub policy: &'a Policy,
    pub inventory: &'a GroupInventory,
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    let cluster = &session.cluster;
    let (mut occupied, mut agents) = (BTreeSet::new(), Vec::new());
    let mut visit = |pod: PodBrief| match pod.belongs_to_node {
        true => agents.push(pod),
        false => _ = occupied.insert(pod.node),
    };
    let (nodes, (), pending, volumes, pauses, installed) = futures::try_join!(
        cluster.nodes(None),
        cluster.survey_pods(&mut visit),
        cluster.pending_pods(),
        live_check::bound_volumes(&session),
        session.pauses_or_none(terminal),
        cluster.is_installed()
    )?;
    let policy = session.visible_policy(terminal).await?.unwrap_or_default();
    let mut records = None;
    if installed {
        records = Some(cluster.retirements().await?);
        sweeps::warn_of_silence(&session, terminal).await?;
    }
    for unreadable in records.iter().flatten().filter_map(Unreadable::retirement) {
        terminal.warn(unreadable.warning());
    }
    if volumes.is_none() {
        terminal.warn(live_check::VOLUMES_UNCHECKED);
    }
    let unoccupied: Vec<_> = nodes.iter().filter(|node| !occupied.contains(&node.name)).collect();
    let inventory =
        session.inventory_for_overrides(&policy, &unoccupied).await.with_records(records.iter().flatten());
    inventory.unmatched(&policy, &unoccupied).into_iter().for_each(|gap| terminal.warn(gap));
    let now = Timestamp::now();
    let preview = Preview::new(now, &policy, &nodes, &pending, &volumes.unwrap_or_default(), &pauses);
    let check = EmptyCheck {
        nodes: &nodes,
        occupied: &occupied,
        preview: preview.with_pods(agents),
        records: records.as_deref(),
        policy: &policy,
        inventory: &inventory,
    };
    let empties = check.empties();
    terminal.show(&empties, |page| empties.draw(page, now))?;
    Ok(Exit::Fine)
}

impl EmptyCheck<'_> {
    pub fn empties(mut self) -> Empties {
        let records = self.records.into_iter().flatten().filter(|record| record.unreadable.is_none());
        let records: BTreeMap<_, _> = records.map(|record| (&record.instance, record)).collect();
        let open = |id| records.get(id).map(|record| &record.status).filter(|status| !status.is_finished());
        let since = |id| Some(open(id)?.cause_of(CauseKind::Empty)?.at);
        let mut nodes = Vec::from_iter(live_nodes(self.nodes));
        nodes.retain(|(_, node)| !node.is_out_of_scope() && !self.occupied.contains(&node.name));
        nodes.sort_by_key(|(id, node)| (since(*id).unwrap_or(Timestamp::MAX), node.created_at));
        let describe = |(id, node): (_, &Node)| {
            let record = records.get(id).map(|record| Retirement::clone(record).convert());
            let blockers = (self.inventory).with_machine(self.policy, id, Some(node), |machine| {
                self.preview.while_empty(&machine, record)
            });
            EmptyNode {
                node: node.name.clone(),
                instance: node.instance.clone(),
                created_at: node.created_at,
                since: since(id),
                phase: open(id).filter(|status| status.is_active()).map(|status| status.phase),
                blockers: blockers.iter().map(BlockerView::from).collect(),
            }
        };
        let empty: Vec<_> = nodes.into_iter().map(describe).collect();
        Empties { nodes: self.nodes.len(), switches_off: self.switches_off(&empty), empty }
    }

    fn switches_off(&self, empty: &[EmptyNode]) -> Vec<String> {
        let mode = self.policy.rules.empty.mode;
        let mut blockers = empty.iter().flat_map(|node| &node.blockers);
        let mode_holds = blockers.any(|view| view.blocker.reason.comes_from_mode());
        let switches = [
            (self.records.is_none(), "Offramp is not installed here: deploy its stack, apply `offramp manifest`, and run `offramp attach`.".to_owned()),
            (mode != Mode::Act && mode_holds, format!("empty.mode is {mode:?}: set `spec.empty.mode: Act` in the RetirementPolicy named default.")),
            (mode == Mode::Act && mode_holds, "An override in the RetirementPolicy keeps empty.mode from Act for some groups.".to_owned()),
            (self.policy.is_paused(self.preview.now), "Offramp is paused: run `offramp resume`.".to_owned()),
            (self.policy.in_teardown(self.preview.now), "Teardown is on: run `offramp teardown --end`.".to_owned()),
        ];
        switches.into_iter().filter_map(|(off, text)| off.then_some(text)).collect()
    }
}

impl Empties {
    pub fn draw(&self, page: &mut Page, now: Timestamp) {
        let verb = if self.empty.len() == 1 { "is" } else { "are" };
        page.heading(format!("{} of {} {verb} empty", self.empty.len(), count(self.nodes, "node")));
        if self.empty.is_empty() {
            return;
        }
        // Hundreds may stay for one reason, so each reason is given once.
        let mut by_fate = BTreeMap::<_, Vec<_>>::new();
        for node in &self.empty {
            by_fate.entry(node.fate()).or_default().push(node);
        }
        for (fate, nodes) in by_fate {
            page.gap().text(match &fate {
                EmptyNodeFate::Leaves => Line::toned(Tone::Good, "Leaving now"),
                EmptyNodeFate::Due => Line::toned(Tone::Good, "To be removed, if still empty"),
                EmptyNodeFate::Stays(why) => Line::toned(Tone::Warning, "Staying: ").join(why),
            });
            page.table(&[], nodes.iter().map(|node| node.row(&fate, now)));
        }
        if self.empty.iter().any(|node| node.since.is_none()) {
            let note = "Offramp has not yet seen the node empty. It checks the attached groups each minute, unless \
                        empty.mode is Ignore.";
            page.gap().hang("? ", Line::toned(Tone::Faint, note));
        }
        if !self.switches_off.is_empty() {
            page.heading("Before Offramp can remove them");
            for switch in &self.switches_off {
                page.hang("  - ", switch);
            }
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum EmptyNodeFate {
    Leaves,
    Due,
    Stays(String),
}

impl EmptyNode {
    fn fate(&self) -> EmptyNodeFate {
        let why = |view: &BlockerView| match view.blocker.reason {
            Reason::SwitchedOff => "empty.mode is Ignore".to_owned(),
            Reason::ReportOnly => "empty.mode is Report".to_owned(),
            _ => view.problem.clone(),
        };
        let lasting: Vec<_> =
            self.blockers.iter().filter(|view| view.blocker.next.is_none()).map(why).collect();
        match self.phase {
            Some(Phase::Kept) => EmptyNodeFate::Stays("a roll keeps it until its soak ends".into()),
            Some(_) => EmptyNodeFate::Leaves,
            None if lasting.is_empty() => EmptyNodeFate::Due,
            None => EmptyNodeFate::Stays(lasting.join("; ")),
        }
    }

    fn row(&self, fate: &EmptyNodeFate, now: Timestamp) -> Vec<Line> {
        let empty_for = self.since.map_or("?".to_owned(), |since| duration(now.duration_since(since)));
        let due = self.blockers.iter().filter_map(|view| view.blocker.next).map(|next| next.at).max();
        let last = match (fate, due.filter(|due| *due > now)) {
            (EmptyNodeFate::Due, Some(due)) => format!("goes {}", relative(due, now)),
            (EmptyNodeFate::Due, None) => "due now".to_owned(),
            _ => format!("{} old", duration(now.duration_since(self.created_at))),
        };
        vec![format!("  {}", self.node).into(), format!("empty for {empty_for}, {last}").into()]
    }
}

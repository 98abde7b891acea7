//! `offramp explain`: one node's timeline, and what it waits for or why it stays.

use anyhow::Result;
use offramp_core::{
    CauseKind, InstanceId, Timestamp,
    fleet::Prospect,
    kubernetes::{Node, node_changes},
    record::{Entry, Outcome, Retirement},
    text::count,
};
use offramp_engine::Cluster;
use serde::Serialize;

use crate::{
    check::Report,
    connection::{Connection, live_check::NodeSurroundings, sweeps},
    exit::Exit,
    terminal::{Line, Page, Terminal, Tone, words::relative},
    views::{
        labels::{label, title},
        record::{RecordView, draw_entry, waits},
        unreadable::Unreadable,
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// A node's name, the part of it before the first dot, or an instance id
    #[arg(value_name = "NODE|INSTANCE")]
    target: String,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub node: Option<String>,
    pub instance: Option<InstanceId>,
    pub group: Option<String>,
    pub retirement: Option<RecordView>,
    pub timeline: Vec<Entry>,
    /// Why the node stays, if it is not being retired.
    pub stays_because: Vec<String>,
    /// What a drain of such a node would meet.
    pub check: Option<Report>,
    /// The node's Retirement if it is unreadable, and every unreadable Roll, since any may be its group's.
    pub unreadable: Vec<Unreadable>,
}

pub async fn run(args: Args, terminal: &Terminal) -> Result<Exit> {
    let session = args.connection.open().await?;
    let target = session.target(&args.target).await?;
    session.require_known(&target).await?;
    let readable = target.record.as_ref().filter(|record| record.unreadable.is_none());
    let mut explanation = Explanation {
        unreadable: Unreadable::among(target.record.as_slice(), &session.cluster.rolls().await?),
        node: target.node_name().map(str::to_owned),
        instance: target.instance.clone(),
        group: target.group().map(str::to_owned),
        retirement: readable.map(RecordView::from),
        timeline: target.record.iter().flat_map(|record| record.status.timeline.clone()).collect(),
        ..Explanation::default()
    };
    let view = explanation.retirement.as_ref();
    let stays =
        view.is_none_or(|view| view.finished_at.is_some() && view.outcome.is_some_and(Outcome::stays));
    if let Some(node) = target.node.as_ref().filter(|_| stays) {
        let (policy, pauses) = futures::try_join!(session.cluster.policy(), session.cluster.pauses())?;
        let inventory = session.inventory_for_overrides(&policy, &[node]).await.with_records(&target.record);
        let around = NodeSurroundings::read(&session, &[node]).await?;
        let check = around.report(&[node], &policy, &inventory);
        explanation.stays_because = match node.instance.as_ref().filter(|_| !node.is_out_of_scope()) {
            None => vec![
                "Offramp leaves it alone: it is an Auto Mode, Fargate or hybrid node, or names no EC2 instance.".into(),
            ],
            Some(_) if target.record.is_some() && readable.is_none() => {
                vec!["Offramp will not replace it while its Retirement cannot be read.".into()]
            }
            Some(id) => inventory.with_machine(&policy, id, Some(node), |machine| {
                let mut preview = around.preview(&policy, &pauses);
                let findings = preview.findings(&machine, readable.cloned().map(Retirement::convert));
                reasons_to_stay(node, &findings, check.pods, preview.now)
            }),
        };
        explanation.check = Some(check);
    }
    sweeps::warn_of_silence(&session, terminal).await?;
    terminal.show(&explanation, |page| explanation.draw(page, Timestamp::now()))?;
    Ok(Exit::Fine)
}

pub fn reasons_to_stay(node: &Node, findings: &[Prospect], pods: usize, now: Timestamp) -> Vec<String> {
    let sentence = |Prospect { cause, blockers, .. }: &Prospect| {
        let found = match cause.kind {
            CauseKind::Manual => format!("It is annotated {}", cause.key),
            CauseKind::Repair => {
                format!("It is unhealthy ({})", cause.detail.as_deref().unwrap_or(&cause.key))
            }
            CauseKind::Empty => "It is empty".to_owned(),
            _ => format!("It is due to be retired ({cause})"),
        };
        let but = if blockers.is_empty() { String::new() } else { format!(", but {}", waits(blockers, now)) };
        let then = match blockers.last().is_none_or(|last| last.next.is_some()) {
            true => " Offramp then acts on it, if its group is attached (see `offramp doctor`).",
            false => "",
        };
        format!("{found}{but}.{then}")
    };
    let mut reasons: Vec<_> = findings.iter().map(sentence).collect();
    if findings.iter().all(|found| found.cause.kind == CauseKind::Empty) {
        let health = if node.is_ready() { "It is Ready" } else { "It is not Ready yet" };
        reasons.insert(0, format!("{health}, and Offramp has no open notice or request for it."));
    }
    if pods > 0 {
        reasons.push(format!("It runs {}, so it is not empty.", count(pods, "pod")));
    }
    if node_changes::cordoned_by_another(node) {
        reasons.push("Someone else has cordoned it. Offramp leaves that cordon alone.".to_owned());
    }
    reasons
}

impl Explanation {
    pub fn draw(&self, page: &mut Page, now: Timestamp) {
        let name =
            self.node.as_deref().or(self.instance.as_ref().map(InstanceId::as_str)).unwrap_or_default();
        page.text(title(name, self.instance.as_ref(), self.group.as_deref()));
        let open = self.retirement.as_ref().filter(|record| record.finished_at.is_none());
        match (&self.retirement, open) {
            (_, Some(record)) => drop(page.hang("  ", record.progress(now))),
            (Some(record), None) => {
                let when = relative(record.finished_at.unwrap_or(now), now);
                page.hang("  ", record.result().join(format!("  {}, {when}", record.main_cause())));
            }
            (None, _) => {}
        }
        self.retirement.iter().for_each(|record| record.harm.draw(page));
        self.unreadable.iter().for_each(|object| object.draw(page));

        let date = |entry: &Entry| entry.at.strftime("%Y-%m-%d").to_string();
        for day in self.timeline.chunk_by(|a, b| date(a) == date(b)) {
            page.gap().text(
                Line::toned(Tone::Strong, "Timeline").and(Tone::Faint, format!("  {} UTC", date(&day[0]))),
            );
            day.iter().for_each(|entry| draw_entry(page, entry));
        }

        if let Some(record) = open {
            page.heading("Now");
            if record.causes.len() > 1 {
                page.hang(label("Causes"), record.causes.join("; "));
            }
            record.draw_blockers(page, usize::MAX, now);
            if record.blockers.is_empty() {
                let next = if record.started_at.is_some() {
                    "Nothing holds it up."
                } else {
                    "It starts within a minute."
                };
                page.hang("  ", next);
            }
        }
        if !self.stays_because.is_empty() {
            page.heading("Why it stays");
            for reason in &self.stays_because {
                page.hang("  - ", reason);
            }
        }
        if let Some(check) = &self.check {
            page.heading("If it were drained now");
            check.draw_details(page);
            if check.findings.is_empty() && check.unchecked.is_empty() {
                page.hang("  ", Line::toned(Tone::Good, "Nothing would block the drain."));
            }
        }
    }
}

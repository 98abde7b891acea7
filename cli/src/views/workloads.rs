//! The workloads that a drain would touch, as a table.

use std::cmp::Reverse;

use offramp_core::{policy::PodAction, text::count};

use crate::{
    check::WorkloadForecast,
    terminal::{Line, Page, Tone},
};

const ROWS: usize = 15;

pub fn draw(workloads: &[WorkloadForecast], page: &mut Page) {
    let mut notable = Vec::from_iter(workloads);
    if notable.is_empty() {
        return;
    }
    notable.sort_by_key(|it| {
        (
            Reverse((it.refusal.is_some() || it.pods_without_room > 0, it.lowest_ready < it.ready)),
            it.lowest_ready,
        )
    });
    let row = |it: &&WorkloadForecast| {
        let tone = if it.lowest_ready == 0 && it.ready > 0 { Tone::Warning } else { Tone::Faint };
        vec![
            Line::from(format!("{} {}/{}", it.workload.kind, it.namespace, it.workload.name)),
            Line::from(it.ready.to_string()),
            Line::toned(tone, it.lowest_ready.to_string()),
            Line::from(notes(it).join("; ")),
        ]
    };
    page.gap().table(&["WORKLOAD", "READY", "DIPS TO", "MOVES"], notable.iter().take(ROWS).map(row));
    if notable.len() > ROWS {
        page.text(format!("and {} more; `-o json` lists all", notable.len() - ROWS));
    }
}

fn notes(workload: &WorkloadForecast) -> Vec<String> {
    let WorkloadForecast { rule, action, order, pods_without_room, refusal, .. } = workload;
    let order = order.map(|order| format!(", order {order}")).unwrap_or_default();
    let treatment = match rule {
        Some(rule) => Some(format!("rule {rule}: {action:?}{order}")),
        None => (*action != PodAction::Auto).then(|| format!("annotated {action:?}")),
    };
    let room = (*pods_without_room > 0)
        .then(|| format!("no room on the other nodes for {}", count(*pods_without_room, "pod")));
    [Some(verdict_in_words(workload)), treatment, refusal.clone(), room].into_iter().flatten().collect()
}

fn verdict_in_words(
    WorkloadForecast { verdict, max_down, why, lowest_ready, refusal, .. }: &WorkloadForecast,
) -> String {
    match (*verdict, max_down, why.filter(|_| refusal.is_none())) {
        ("Skip", ..) => "goes with the machine".into(),
        ("Evict", ..) => "evicted".into(),
        ("WaitForCompletion", ..) => "is waited for".into(),
        ("StartNewFirst", ..) => "new pod first".into(),
        ("NotRunAgain", _, why) => format!("not by choice: {}", why.unwrap_or("it would not be run again")),
        (_, _, Some(why)) if *lowest_ready == 0 => format!("stops first: {why}"),
        (_, Some(down), _) => format!("{down} at a time"),
        (_, None, _) => "as its PDB allows".into(),
    }
}

//! The workloads that a drain would touch, as a table.

use std::cmp::Reverse;

use offramp_core::{policy::PodAction, text::count};

use crate::{
    check::WorkloadForecast,
    terminal::{Line, Page, Tone},
};

const ROWS: usize = 15;

pub fn draw(workloads: &[WorkloadForecast], page: &mut Page) {
    let mut notable: Vec<_> =
        workloads.iter().filter(|it| it.lowest_ready < it.ready || !notes(it).is_empty()).collect();
    if notable.is_empty() {
        return;
    }
    notable.sort_by_key(|it| (Reverse(it.refusal.is_some() || it.pods_without_room > 0), it.lowest_ready));
    let row = |it: &&WorkloadForecast| {
        let tone = if it.lowest_ready == 0 && it.ready > 0 { Tone::Warning } else { Tone::Faint };
        vec![
            Line::from(format!("{} {}/{}", it.workload.kind, it.namespace, it.workload.name)),
            Line::from(it.ready.to_string()),
            Line::toned(tone, it.lowest_ready.to_string()),
            Line::from(notes(it).join("; ")),
        ]
    };
    page.gap().table(&["WORKLOAD", "READY", "DIPS TO", ""], notable.iter().take(ROWS).map(row));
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
    [treatment, refusal.clone(), room].into_iter().flatten().collect()
}

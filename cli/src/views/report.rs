//! A check's findings as text.

use std::collections::BTreeSet;

use offramp_core::text::{count, some_of};

use crate::{
    check::{Finding, Kind, Report, Risk},
    terminal::{Line, Page, Tone},
};

/// The most warnings of one kind that are shown. Many workloads have an emptyDir, and must not bury the findings.
const WARNINGS_OF_A_KIND: usize = 5;

impl Report {
    pub fn draw(&self, page: &mut Page) {
        self.draw_details(page);
        let checked = format!("{} on {}", count(self.pods, "pod"), count(self.nodes, "node"));
        let verdict = match self.findings.len() {
            0 if self.partial => {
                Line::toned(Tone::Bad, "Part of the cluster is unseen, so the check does not pass.")
            }
            0 if !self.unchecked.is_empty() => {
                Line::toned(Tone::Warning, "Nothing that could be checked would block a drain.")
            }
            0 => Line::toned(Tone::Good, "Nothing would block a drain."),
            blockers => {
                Line::toned(Tone::Bad, format!("{} would block a drain.", count(blockers, "finding")))
            }
        };
        page.gap().text(verdict.join(format!(" Checked {checked}.")));
    }

    pub fn draw_details(&self, page: &mut Page) {
        for finding in &self.findings {
            page.gap().hang(Line::toned(Tone::Bad, "BLOCKS  "), Line::toned(Tone::Strong, finding.subject()));
            page.hang(label("Why"), &finding.problem);
            let nodes: BTreeSet<_> = finding.pods.iter().map(|pod| &pod.node).collect();
            if !nodes.is_empty() {
                page.hang(
                    label("Where"),
                    format!("{} on {}", count(finding.pods.len(), "pod"), some_of(nodes)),
                );
            } else if let Some(node) = &finding.node {
                page.hang(label("Where"), format!("on {node}, with no pod"));
            }
            page.hang(label("Next"), &finding.next);
            draw_fix(page, finding);
        }
        for alike in self.warnings.chunk_by(|a, b| a.reason == b.reason && a.fix == b.fix) {
            let first = &alike[0];
            let varies = matches!(first.reason, Kind::Risk(Risk::SlowToStop | Risk::OutlastsHook));
            let problem = if varies { "a long grace period" } else { &first.problem };
            let subjects = match first.reason {
                Kind::Risk(Risk::LocalVolumeDiscarded) => "Claims",
                Kind::Risk(Risk::PdbSelectsNothing) => "PDBs",
                _ => "Pods",
            };
            let title = format!("{subjects} with {problem}: {}", first.next);
            page.gap().hang(Line::toned(Tone::Warning, "WARNS   "), Line::toned(Tone::Strong, title));
            for warning in alike.iter().take(WARNINGS_OF_A_KIND) {
                let aside = if varies { format!(", with {}", warning.problem) } else { String::new() };
                page.hang(label(""), warning.subject() + &aside);
            }
            if alike.len() > WARNINGS_OF_A_KIND {
                page.hang(
                    label(""),
                    format!(
                        "and {} more; `offramp check -o json` lists all",
                        alike.len() - WARNINGS_OF_A_KIND
                    ),
                );
            }
            draw_fix(page, first);
        }
        super::workloads::draw(&self.workloads, page);
        if let Some(assumed) = &self.assumed {
            page.gap().hang(Line::toned(Tone::Faint, "ASSUMES "), assumed);
        }
        for gap in &self.unchecked {
            page.gap().hang(Line::toned(Tone::Warning, "UNSEEN  "), gap);
        }
    }
}

fn draw_fix(page: &mut Page, finding: &Finding) {
    if let Some(fix) = &finding.fix {
        page.hang(label("Fix"), Line::toned(Tone::Accent, fix));
    }
}

fn label(text: &str) -> Line {
    Line::toned(Tone::Faint, format!("  {text:<6}"))
}

impl Finding {
    fn subject(&self) -> String {
        let namespace = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        format!("{} {namespace}{}", self.workload.kind, self.workload.name)
    }
}

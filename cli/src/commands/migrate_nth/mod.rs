//! `offramp migrate-nth`: from aws-node-termination-handler's settings to a policy and stack parameters.

mod catalog;
mod releases;
mod source;
mod template;
#[cfg(test)]
mod tests;
mod translate;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use offramp_core::{
    API_GROUP, API_VERSION,
    aws::ownership::{LAUNCH_HOOK, TERMINATE_HOOK},
    policy::POLICY_NAME,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    exit::{Exit, Problem},
    input::{Input, USUAL_MIB},
    terminal::{Line, Page, Terminal, Tone},
};
use translate::{SettingStatus, SettingVerdict, Translation};

#[derive(clap::Args, Default)]
pub struct Args {
    /// NTH's Helm values, the resource that holds them, or its Deployment or DaemonSet; - for standard input
    file: PathBuf,

    /// The EKS cluster's name, for the ClusterName parameter
    #[arg(long, value_name = "NAME", value_parser = crate::input::names::cluster_name)]
    cluster: Option<String>,

    /// A lifecycle hook that NTH answers today and Offramp is to answer (can be repeated)
    #[arg(long = "hook", value_name = "NAME", value_delimiter = ',', value_parser = hook_name)]
    hooks: Vec<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Migration {
    pub policy: Value,
    parameters: BTreeMap<&'static str, String>,
    settings: Vec<SettingVerdict>,
    to_do: Vec<String>,
}

pub fn run(args: &Args, terminal: &Terminal) -> Result<Exit> {
    let migration = Migration::of(&Input::read(&args.file, USUAL_MIB)?, args)?;
    terminal.show(&migration, |page| migration.draw(page))?;
    Ok(Exit::Fine)
}

fn hook_name(name: &str) -> Result<String, &'static str> {
    let is_valid = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-/".contains(c));
    is_valid.then(|| name.to_owned()).ok_or("a hook's name has only letters, digits, _, - and /")
}

/// Translates the input. Sources that agree count as one, as the chart has a DaemonSet each for Linux and Windows.
fn translated(input: &Input) -> Result<Translation, Problem> {
    let problem = |cause: &str, fix| Problem::misuse(format!("{}: {cause}", input.name()), fix);
    let each = source::read(input)?.iter().map(translate::translate).collect::<Result<Vec<_>, _>>();
    let mut each = each.map_err(|cause| problem(&cause, "correct that setting"))?.into_iter();
    let mut first = each.next().unwrap_or_default();
    for other in each {
        if (&other.spec, &other.parameters) != (&first.spec, &first.parameters) {
            return Err(problem(
                "it sets NTH up more than once, in different ways",
                "give one installation at a time",
            ));
        }
        add_new(&mut first.verdicts, other.verdicts);
        add_new(&mut first.to_do, other.to_do);
    }
    Ok(first)
}

fn add_new<T: PartialEq>(known: &mut Vec<T>, mut more: Vec<T>) {
    more.retain(|item| !known.contains(item));
    known.append(&mut more);
}

/// Returns the value on one line, quoted so that bash and zsh restore its line breaks and tabs.
fn on_one_line(value: &str) -> String {
    if !value.contains(['\n', '\t']) {
        return value.to_owned();
    }
    format!(
        "$'{}'",
        value.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n").replace('\t', r"\t")
    )
}

impl Migration {
    pub fn of(input: &Input, args: &Args) -> Result<Self, Problem> {
        let translation = translated(input)?;
        let (mut parameters, mut to_do) = (translation.parameters, translation.to_do);
        match &args.cluster {
            Some(cluster) => drop(parameters.insert("ClusterName", cluster.clone())),
            None => to_do.push("Give the cluster's name as ClusterName (--cluster adds it here).".into()),
        }
        if args.hooks.is_empty() {
            to_do.push(
                "To keep your lifecycle hooks, add their names to Hooks (--hook adds them here).".into(),
            );
        }
        let hooks =
            args.hooks.iter().map(String::as_str).filter(|h| ![TERMINATE_HOOK, LAUNCH_HOOK].contains(h));
        parameters.insert(
            "Hooks",
            [TERMINATE_HOOK, LAUNCH_HOOK].into_iter().chain(hooks).collect::<Vec<_>>().join(","),
        );
        to_do.extend([
            "Decide on last call: just before a deadline Offramp deletes the pods that a PDB still holds, which \
             NTH never does. remedies.lastCall: false turns it off."
                .into(),
            "Deploy with Shadow=true while NTH still runs. docs/nth.md has the steps.".into(),
        ]);
        let policy = json!({
            "apiVersion": format!("{API_GROUP}/{API_VERSION}"),
            "kind": "RetirementPolicy",
            "metadata": {"name": POLICY_NAME},
            "spec": translation.spec,
        });
        Ok(Self { policy, parameters, settings: translation.verdicts, to_do })
    }

    /// Draws the policy as YAML, and all else as its comments, so that the output can go to `kubectl apply`.
    pub fn draw(&self, page: &mut Page) {
        serde_saphyr::to_string(&self.policy).unwrap_or_default().lines().for_each(|line| {
            page.line(line);
        });
        let mut notes = Page::new(page.width() - 2);
        notes.heading("Stack parameters");
        for (name, value) in &self.parameters {
            notes.line(format!("  {name}={}", on_one_line(value)));
        }
        for (status, title, tone) in [
            (SettingStatus::Translated, "Carried over", Tone::Good),
            (SettingStatus::NoEquivalent, "No equivalent: Offramp behaves differently", Tone::Warning),
            (SettingStatus::NotNeeded, "No equivalent, and none needed", Tone::Accent),
        ] {
            let mut by_note: Vec<(&str, Vec<&str>)> = Vec::new();
            for verdict in self.settings.iter().filter(|verdict| verdict.status == status) {
                match by_note.iter_mut().find(|(note, _)| *note == verdict.note) {
                    Some((_, names)) => names.push(&verdict.setting),
                    None => by_note.push((&verdict.note, vec![&verdict.setting])),
                }
            }
            if !by_note.is_empty() {
                notes.heading(title);
            }
            for (note, names) in by_note {
                let names = Line::toned(tone, names.join(", "));
                match status {
                    SettingStatus::Translated => notes.hang("  ", names.and(Tone::Faint, " → ").join(note)),
                    _ => notes.hang("  ", names).hang("      ", note),
                };
            }
        }
        notes.heading("Left to you");
        for step in &self.to_do {
            notes.hang("  - ", step);
        }
        page.gap().nest(&Line::toned(Tone::Faint, "# "), notes);
    }
}

//! The manual's links lead somewhere, and its tutorial works as typed.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use offramp_core::record::Outcome;
use offramp_sandbox::{
    Sandbox,
    playground::{Playground, Start, write_settings},
    programs,
    sync::until,
};

use crate::harness::scenario;

fn pages() -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for folder in [".", "docs", "docs/reference", "docs/development"] {
        for entry in fs::read_dir(programs::repository().join(folder))? {
            paths.push(entry?.path());
        }
    }
    paths.retain(|path| path.extension().is_some_and(|it| it == "md"));
    Ok(paths)
}

/// A page without its blocks of code.
fn prose(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

/// The anchor that GitHub gives a heading.
fn anchor_of(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    Some(title.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect())
}

#[test]
fn each_relative_link_leads_to_a_file_and_a_heading() -> Result<()> {
    let (mut followed, mut broken) = (0, Vec::new());
    for page in pages()? {
        let text = prose(&fs::read_to_string(&page)?);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = |text: String| prose(&text).lines().filter_map(anchor_of).any(|it| it == anchor);
            let leads_there = match anchor {
                "" => target.exists(),
                _ => fs::read_to_string(&target).is_ok_and(has_anchor),
            };
            followed += 1;
            broken.extend((!leads_there).then(|| format!("{}: {link}", page.display())));
        }
    }
    assert!(followed > 100 && broken.is_empty(), "of {followed} links, these are broken: {broken:#?}");
    Ok(())
}

/// The commands of the tutorial for a user of the playground, each with the language of its block.
fn tutorial() -> Result<Vec<(String, String)>> {
    let page = fs::read_to_string(programs::repository().join("docs/first-hour.md"))?;
    let paragraphs = page.split("\n\n").filter(|paragraph| !paragraph.starts_with("> **On AWS only."));
    let (mut commands, mut block) = (Vec::new(), None);
    for line in paragraphs.flat_map(str::lines).map(|line| line.trim_start_matches(['>', ' '])) {
        match (line.strip_prefix("```"), block) {
            (Some(language), None) => block = Some(language),
            (Some(_), Some(_)) => block = None,
            (None, Some(language)) => commands.push((language.to_owned(), line.to_owned())),
            (None, None) => {}
        }
    }
    Ok(commands)
}

/// Follows the tutorial's commands in order, so that none goes unchecked.
struct Reader<'a> {
    sandbox: &'a Sandbox,
    playground: Playground<'a>,
    commands: std::vec::IntoIter<(String, String)>,
    /// What the second shell has run before its first command.
    profile: String,
}

impl Reader<'_> {
    /// Runs the next command, which must have these words and succeed. Returns all that it printed.
    async fn next(&mut self, words: &str) -> Result<String> {
        let (language, command) =
            self.commands.next().with_context(|| format!("the page lacks `{words}`"))?;
        ensure!(command.contains(words), "the page has `{command}` in place of `{words}`");
        if language == "text" {
            return self.playground.obey(&command).await;
        }
        let script = format!("{}\n{command} 2>&1\n", self.profile);
        if command.starts_with("export ") {
            self.profile.clone_from(&script);
        }
        self.sandbox.shell(&script).await?.exiting(0).context(command)
    }

    async fn next_prints(&mut self, words: &str, wanted: &str) -> Result<()> {
        let printed = self.next(words).await?;
        ensure!(printed.contains(wanted), "`{words}` did not print `{wanted}`:\n{printed}");
        Ok(())
    }
}

#[test]
fn the_first_hour_works_as_typed() {
    scenario(async |s| {
        let mut commands = tutorial()?.into_iter();
        assert_eq!(commands.next().context("no command")?.1, "make sandbox ARGS=--fresh");
        let playground = Playground::furnish(s, Start::Fresh).await?;
        let profile = format!(". {}", write_settings(s)?);
        let mut reader = Reader { sandbox: s, playground, commands, profile };
        let members = |group: &str| {
            s.account.read(|it| Vec::from_iter(it.members_of(group).map(|it| it.instance.id.clone())))
        };
        let may_evict = async || {
            let question = "auth can-i create pods --subresource=eviction --as=function --as-group=offramp";
            anyhow::Ok(s.kubectl(question).await?.code == Some(0))
        };
        let first = members("workers");
        reader.next("export").await?;

        reader.next_prints("offramp check", "Deployment default/web").await?;
        reader.next_prints("offramp replay", "Drained").await?;

        reader.next("manifest --shadow").await?;
        until("roles that only read", async || Ok((!may_evict().await?).then_some(()))).await?;
        reader.next("deploy shadow").await?;
        reader.next_prints("offramp attach", "shadow mode").await?;
        reader.next_prints("offramp doctor", "shadow mode").await?;

        reader.next_prints("degrade", first[0].as_str()).await?;
        until("the plan", async || Ok(s.intake.log().into_iter().find(|line| line.contains("withheld"))))
            .await?;
        reader.next_prints("log", "withheld").await?;
        assert!(!reader.next("kubectl get nodes").await?.contains("SchedulingDisabled"));
        assert_eq!(members("workers"), first);

        reader.next("offramp manifest |").await?;
        until("roles that write", async || Ok(may_evict().await?.then_some(()))).await?;
        reader.next("deploy").await?;
        assert!(!reader.next("offramp doctor").await?.contains("shadow mode"));
        reader.next_prints("offramp status", "workers").await?;
        assert_eq!(s.outcome(&first[0]).await?, Outcome::Drained);

        let before = members("workers");
        assert!(before.len() == 4 && !before.contains(&first[0]));
        reader.next("--dry-run").await?;
        reader.next_prints("offramp drill", "The drill passed").await?;
        assert_eq!((members("workers"), s.account.read(|it| it.groups.len())), (before, 1));
        reader.next_prints("offramp history", "ip-10-0-0-11").await?;
        assert_eq!(reader.commands.next(), None, "the page has a command that this test does not check");
        Ok(())
    });
}

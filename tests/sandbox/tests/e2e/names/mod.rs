//! Every name that users are given has a test that sets it.
//!
//! `proofs.txt` says which test proves which names. The test here holds it against the names' own sources and the
//! list of tests, and the harness fails each of those tests unless its sandbox saw the names set.

mod documented;
mod witness;

use std::{collections::BTreeSet, process::Command};

use anyhow::{Result, ensure};
use documented::NAMES;
pub use witness::Witness;

use crate::harness::scenario_with_no_policy;

/// Each test of `proofs.txt`, with one of its patterns.
fn proofs() -> Vec<(&'static str, &'static str)> {
    let (mut proofs, mut test) = (Vec::new(), "");
    for line in include_str!("proofs.txt").lines().filter(|line| !line.starts_with('#')) {
        match line.strip_prefix(' ') {
            Some(patterns) => proofs.extend(patterns.split(',').map(|pattern| (test, pattern.trim()))),
            None => test = line,
        }
    }
    proofs
}

/// The documented names that fit a pattern, in which one `*` stands for any text.
pub fn matching(pattern: &str) -> impl Iterator<Item = &'static String> {
    NAMES.keys().filter(move |name| match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => *name == pattern,
    })
}

fn listed_tests(flags: &[&str]) -> Result<BTreeSet<String>> {
    let list = Command::new(std::env::current_exe()?).arg("--list").args(flags).output()?;
    ensure!(list.status.success(), "cannot list the tests");
    let list = String::from_utf8(list.stdout)?;
    Ok(list.lines().filter_map(|line| line.strip_suffix(": test").map(Into::into)).collect())
}

#[test]
fn every_documented_name_has_a_test_that_runs() -> Result<()> {
    // `make test-karpenter` runs those that it skips.
    let tests = &listed_tests(&[])? - &listed_tests(&["--ignored", "--skip", "karpenter::"])?;
    let mut unproved = BTreeSet::from_iter(NAMES.keys());
    for (test, pattern) in proofs() {
        assert!(tests.contains(test), "proofs.txt names {test}, which is no test that runs");
        assert!(matching(pattern).next().is_some(), "proofs.txt names {pattern}, which is not documented");
        unproved = &unproved - &matching(pattern).collect();
    }
    assert!(
        unproved.is_empty(),
        "write a test that sets each of these and sees the world change, and list it in proofs.txt: {unproved:#?}"
    );
    Ok(())
}

#[test]
fn the_api_server_takes_each_resource_that_the_docs_show() {
    scenario_with_no_policy(async |s| {
        let pages = documented::pages()?.concat();
        let blocks = pages.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next());
        let policy = "apiVersion: offramp.internal/v1\nkind: RetirementPolicy\nmetadata: {name: default}\n";
        let examples = Vec::from_iter(blocks.filter_map(|block| match block.starts_with("spec:") {
            true => Some(format!("{policy}{block}")),
            false => block.starts_with("apiVersion: offramp.internal").then(|| block.to_owned()),
        }));
        assert!(examples.len() > 5);
        std::fs::write(s.plane.janitor.folder().join("examples.yaml"), examples.join("---\n"))?;
        s.kubectl("create --dry-run=server --validate=strict -f examples.yaml").await?.exiting(0).map(drop)
    });
}

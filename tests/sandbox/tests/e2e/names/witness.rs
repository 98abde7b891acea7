//! Sees which names a test sets: in what the API server stores, the account's tags, the functions' settings and
//! the commands that run.

use std::{
    collections::BTreeSet,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::StreamExt;
use kube::api::WatchEvent;
use offramp_sandbox::{
    Sandbox,
    kubernetes::Api,
    sync::{lock, until, until_within},
};
use serde_json::{Value, json};

use super::{
    documented::{KINDS, NAMES, choice_names, field_name, key_name},
    matching, proofs,
};

/// How far a watch may be behind when the test ends.
const WATCH_LAG: Duration = Duration::from_secs(30);

type Seen = Arc<Mutex<BTreeSet<String>>>;

pub struct Witness {
    claimed: BTreeSet<&'static String>,
    seen: Seen,
}

impl Witness {
    /// Watches nothing for a test that `proofs.txt` does not list.
    pub async fn start(s: &Sandbox, test: &str) -> Result<Self> {
        let patterns = proofs().into_iter().filter(|(listed, _)| *listed == test);
        let witness =
            Self { claimed: patterns.flat_map(|(_, it)| matching(it)).collect(), seen: Seen::default() };
        let resources = KINDS.iter().map(|(_, plural)| format!("/apis/offramp.internal/v1/{plural}"));
        let paths = resources.chain(["/api/v1/nodes".into(), "/api/v1/pods".into()]);
        for path in paths.filter(|_| !witness.claimed.is_empty()) {
            let version = version_of(&s.api.get(&path).await?);
            s.in_background(follow(s.api.clone(), path, version, witness.seen.clone()));
        }
        Ok(witness)
    }

    /// The names that the test is listed for and has not set so far.
    fn unset(&self, s: &Sandbox) -> Vec<&'static str> {
        let mut seen = lock(&self.seen);
        seen.extend(tags(s).into_iter().chain(settings(s)).chain(flags(s)));
        self.claimed.iter().filter(|name| !seen.contains(**name)).map(|name| name.as_str()).collect()
    }

    /// Fails unless each name that the test is listed for was set.
    pub async fn confirm(&self, s: &Sandbox) -> Result<()> {
        let all_set =
            until_within(WATCH_LAG, "names", async || Ok(self.unset(s).is_empty().then_some(()))).await;
        all_set.with_context(|| {
            format!(
                "proofs.txt lists this test for {:?}, which it leaves unset or at the default",
                self.unset(s)
            )
        })
    }
}

fn version_of(object: &Value) -> String {
    object["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned()
}

async fn follow(api: Api, path: String, mut version: String, seen: Seen) {
    loop {
        if let Ok(changes) = api.watch::<Value>(&path, &version).await {
            let mut changes = pin!(changes);
            while let Some(change) = changes.next().await {
                if let WatchEvent::Added(object) | WatchEvent::Modified(object) = change {
                    version = version_of(&object);
                    note_object(&object, &mut lock(&seen));
                }
            }
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

fn note_object(object: &Value, seen: &mut BTreeSet<String>) {
    let maps = ["annotations", "labels"].iter().filter_map(|part| object["metadata"][part].as_object());
    let taints =
        object["spec"]["taints"].as_array().into_iter().flatten().filter_map(|it| it["key"].as_str());
    seen.extend(maps.flat_map(|map| map.keys().map(String::as_str)).chain(taints).map(key_name));
    if let Some((kind, _)) = KINDS.iter().find(|(kind, _)| object["kind"] == *kind) {
        note_fields(kind, "", &object["spec"], seen);
    }
}

/// The API server fills in defaults, so only another value counts.
fn note_fields(kind: &str, path: &str, fields: &Value, seen: &mut BTreeSet<String>) {
    for (field, value) in fields.as_object().into_iter().flatten() {
        let name = field_name(kind, &format!("{path}{field}"));
        match (NAMES.get(&name), value.as_array()) {
            (Some(default), _) if value == default => {}
            (Some(_), _) => seen.extend(choice_names(&name, value).into_iter().chain([name])),
            (None, Some(items)) => {
                items.iter().for_each(|it| note_fields(kind, &format!("{path}{field}[]."), it, seen))
            }
            (None, None) => note_fields(kind, &format!("{path}{field}."), value, seen),
        }
    }
}

fn tags(s: &Sandbox) -> Vec<String> {
    s.account.read(|account| {
        let of_instances = account.machines.values().map(|machine| &machine.instance.tags);
        let all = account.groups.values().map(|group| &group.group.tags).chain(of_instances);
        all.flat_map(|tags| tags.keys().map(|key| key_name(key))).collect()
    })
}

fn settings(s: &Sandbox) -> Vec<String> {
    let variables = s.functions().into_iter().flat_map(|function| function.variables());
    variables.filter(|(_, value)| !value.is_empty()).map(|(name, _)| name).collect()
}

fn flags(s: &Sandbox) -> Vec<String> {
    let mut flags = Vec::new();
    for line in s.command_lines().iter().filter_map(|line| line.strip_prefix("offramp ")) {
        let command = line.split_whitespace().next().unwrap_or_default();
        for flag in line.split_whitespace().filter(|word| word.starts_with("--")) {
            flags.extend([format!("offramp {command} {flag}"), format!("offramp {flag}")]);
        }
    }
    flags
}

#[test]
fn a_field_that_is_misspelt_or_has_its_default_does_not_count_as_set() {
    crate::harness::scenario(async |s| {
        let witness =
            Witness::start(s, "admission::a_budget_limits_how_many_nodes_are_replaced_at_once").await?;
        let overrides = json!([{"groups": ["web"], "budget": {"nodes": "10%", "maxNode": 1}}]);
        s.set_policy(json!({"overrides": overrides})).await?;
        let is_seen =
            async || Ok((!witness.unset(s).contains(&"RetirementPolicy overrides[].groups")).then_some(()));
        until("the policy", is_seen).await?;
        let budget = ["RetirementPolicy budget.maxNodes", "RetirementPolicy budget.nodes"];
        assert_eq!(witness.unset(s), [budget, ["offramp/next", "offramp/retire"]].concat());
        Ok(())
    });
}

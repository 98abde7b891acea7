//! Where a measurement's time went: to which programs, and on which requests.

use std::collections::BTreeMap;

use offramp_sandbox::{Sandbox, aws::Call, kubernetes::Request};

pub struct Meter(BTreeMap<String, f64>);

impl Meter {
    pub fn start(s: &Sandbox) -> Self {
        Self(s.plane.janitor.processor_seconds())
    }

    /// What each program has used since the start.
    pub fn processor_seconds(&self, s: &Sandbox) -> String {
        let since_start = |(name, seconds): (String, f64)| {
            let used = seconds - self.0.get(&name).unwrap_or(&0.0);
            // Lambda runs every function under this name.
            (if name == "bootstrap" { "functions".into() } else { name }, used)
        };
        largest_first(s.plane.janitor.processor_seconds().into_iter().map(since_start), 1)
    }

    /// Prints what was used since the start.
    pub fn show(&self, s: &Sandbox, who: &str, requests: &[Request]) {
        println!("    {who}, processor seconds: {}", self.processor_seconds(s));
        let [intake, worker] = [&s.intake, &s.worker].map(|function| function.usage().starts.len());
        println!("    {who}, processes so far: intake {intake}, worker {worker}");
        show_requests(who, requests);
    }
}

pub fn show_requests(who: &str, requests: &[Request]) {
    println!("    {who}, requests: {}", counted(requests.iter().map(kind_of)));
}

pub fn show_calls(calls: &[Call]) {
    let kind = |call: &Call| format!("{} {}", call.by.name(), call.refused.unwrap_or(&call.action));
    println!("    calls to AWS: {}", counted(calls.iter().map(kind)));
}

fn counted(kinds: impl Iterator<Item = String>) -> String {
    let mut counts = BTreeMap::new();
    kinds.for_each(|kind| *counts.entry(kind).or_default() += 1.0);
    largest_first(counts.into_iter(), 0)
}

/// Such as `create eviction` or `list pods`.
fn kind_of(request: &Request) -> String {
    let path = request.uri.split('?').next().unwrap_or_default();
    let is_of_one = !matches!(&*request.verb, "list" | "watch" | "create");
    let mut parts = path.trim_end_matches("/status").rsplit('/');
    format!("{} {}", request.verb, parts.nth(is_of_one.into()).unwrap_or_default())
}

fn largest_first(amounts: impl Iterator<Item = (String, f64)>, decimals: usize) -> String {
    let mut amounts: Vec<_> = amounts.filter(|(_, amount)| *amount >= 0.1).collect();
    amounts.sort_by(|a, b| b.1.total_cmp(&a.1));
    amounts.iter().map(|(name, amount)| format!("{name} {amount:.decimals$}")).collect::<Vec<_>>().join(", ")
}

//! Trials: one real node is retired while requests flow to each of its workloads.

mod census;
mod client;
mod workload;

use std::{fmt, path::PathBuf};

use anyhow::{Context, Result};
pub use census::Census;
use clap::ValueEnum;
pub use client::{Client, Tally};
use offramp_core::record::Outcome;
use serde::{Deserialize, Serialize};
pub use workload::{RETIRING_GROUP, Workload};

use crate::{hosts::run_in_bed, programs};

/// A bed mostly waits, so two cores carry this many.
pub const BEDS_AT_ONCE: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Cause {
    /// A scale-in, which fires the terminate hook
    Hook,
    /// A spot notice, with the power cut two minutes later
    Spot,
    /// A Health notice of a retirement in two weeks
    Health,
    /// A Roll onto a new launch template version
    Roll,
}

impl Cause {
    pub fn is_voluntary(self) -> bool {
        matches!(self, Self::Health | Self::Roll)
    }

    /// The workloads that share a node, for each of its trials. A bad image holds the node back, so it is kept
    /// apart. By choice, each crash has a trial to itself, or the first would hide the second.
    pub fn workload_sets(self) -> Vec<&'static [Workload]> {
        let crashing = Workload::CRASHING.chunks(if self.is_voluntary() { 1 } else { 2 });
        [Workload::SOUND].into_iter().chain(crashing).collect()
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hook => "hook",
            Self::Spot => "spot notice",
            Self::Health => "Health notice",
            Self::Roll => "Roll",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Drainer {
    /// With no policy and the default manifest.
    Offramp(Cause),
    /// The binary of aws-node-termination-handler, in queue mode with its defaults.
    Nth(Cause, PathBuf),
    /// `kubectl drain`, and then the instance's termination.
    Kubectl,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    pub drainer: Drainer,
    pub workloads: Vec<Workload>,
}

/// What the world looked like, from the cause until the trial's end.
#[derive(Debug, Serialize, Deserialize)]
pub struct Findings {
    pub services: Vec<Service>,
    pub seconds: f64,
    pub old_node_runs: bool,
    /// How Offramp's first attempt ended, by its record, which also gives the message.
    pub outcome: Option<Outcome>,
    pub message: String,
    /// The phase of the Roll, if there is one.
    pub roll_phase: Option<String>,
    /// The group's desired capacity, and how many of its instances run.
    pub group_size: (u32, usize),
    /// What went to SNS.
    pub notifications: Vec<String>,
    /// The record's entries, the pods' changes and the failed requests, in order.
    pub timeline: String,
    /// The logs, for when something has gone wrong.
    pub report: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Service {
    pub workload: Workload,
    pub requests: Tally,
    /// The fewest pods that were Ready and not stopping, at any moment.
    pub fewest_ready: usize,
    /// How many of the pods that began on the old node still serve there at the end.
    pub stayed: usize,
    /// How many serve there at the end, new ones included.
    pub on_old_node: usize,
    /// A container of one of its pods has crashed.
    pub has_crashed: bool,
}

impl Trial {
    /// Runs it in a bed of its own.
    pub fn run(&self) -> Result<Findings> {
        let printed =
            run_in_bed(&programs::built("offramp-sandbox")?, &["trial", &serde_json::to_string(self)?]);
        Ok(serde_json::from_str(&printed.with_context(|| format!("{self:?}"))?)?)
    }
}

impl Findings {
    pub fn of(&self, workload: Workload) -> Option<&Service> {
        self.services.iter().find(|service| service.workload == workload)
    }
}

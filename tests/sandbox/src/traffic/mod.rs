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
use tokio::sync::{Semaphore, SemaphorePermit};
pub use workload::{RETIRING_GROUP, Workload};

use crate::{hosts::run_in_bed, programs};

/// Two cores carry this many beds that mostly wait. Beyond that, servers fail requests for want of a processor.
pub const BEDS_AT_ONCE: usize = 4;
/// A bed with more workloads than this keeps most of a core busy, and counts twice.
const FEW_WORKLOADS: usize = 2;

/// Blocks until the machine has room for a bed with this many workloads.
pub fn room_for_bed(workloads: usize) -> Result<SemaphorePermit<'static>> {
    static BEDS: Semaphore = Semaphore::const_new(BEDS_AT_ONCE);
    let room = BEDS.acquire_many(if workloads > FEW_WORKLOADS { 2 } else { 1 });
    Ok(tokio::runtime::Builder::new_current_thread().build()?.block_on(room)?)
}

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
    /// Runs it in a bed of its own, and blocks until that has ended.
    pub fn run(&self) -> Result<Findings> {
        let _room = room_for_bed(self.workloads.len())?;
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

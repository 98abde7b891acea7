//! The real binaries against a real control plane. Each test waits for states, never for a length of time.

mod access;
mod account;
mod chart;
mod commands;
mod drains;
mod exporter;
mod harm;
mod harness;
mod history;
#[cfg(target_os = "linux")]
mod installer;
mod isolation;
mod messages;
mod pdbs;
mod refusals;
mod rehearsals;
mod replacement;
mod requesters;
mod rolls;
mod teardown;
mod upgrades;
mod visibility;
mod workloads;

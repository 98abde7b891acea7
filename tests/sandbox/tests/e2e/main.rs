//! The real binaries against a real control plane. Each test waits for states, never for a length of time.

mod access;
mod account;
mod commands;
mod drains;
mod harm;
mod harness;
#[cfg(target_os = "linux")]
mod installer;
mod isolation;
mod messages;
mod pdbs;
mod refusals;
mod replacement;
mod requesters;
mod rolls;
mod teardown;
mod upgrades;
mod visibility;
mod workloads;

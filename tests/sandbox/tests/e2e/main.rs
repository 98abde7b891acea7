//! The real binaries against a real control plane. Each test waits for states, never for a length of time.

mod access;
mod account;
mod adapters;
mod admission;
mod cases;
mod causes;
mod chart;
mod commands;
mod drains;
mod exporter;
mod flags;
mod harm;
mod harness;
mod history;
mod holds;
#[cfg(target_os = "linux")]
mod installer;
mod isolation;
mod limits;
mod messages;
mod names;
mod neighbours;
mod pdbs;
mod refusals;
mod rehearsals;
mod replacement;
mod requesters;
mod roll_fields;
mod rolls;
mod rules;
mod settings;
mod stopping;
mod teardown;
mod upgrades;
mod visibility;
mod workloads;

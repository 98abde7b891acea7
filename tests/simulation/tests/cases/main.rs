//! Situations in which drainers have failed, each played out on the real engine with the safety rules checked.
#![allow(clippy::unwrap_used)]

mod damaged_records;
mod empty_nodes;
mod evictions;
mod hanging_calls;
mod health;
mod history;
mod holds;
mod hooks;
mod idle_sweeps;
mod latecomers;
mod local_volumes;
mod neighbours;
mod notices;
mod outcomes;
mod promptness;
mod recovery;
mod refused_calls;
mod remedies;
mod repair;
mod replacement;
mod rolls;
mod scene;
mod storms;
mod teardown;
mod traffic;
mod two_nodes;
mod upgrades;
mod vanished_records;
mod visibility;
mod volumes;
mod workload_rules;
mod zones;

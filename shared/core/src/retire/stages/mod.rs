//! The stages of a route. Each returns `Ok` when its work is done.

mod agents;
mod assignments;
mod blockers;
mod capacity_lock;
mod cleanup;
mod cordon;
mod drain;
mod empty;
mod evict;
mod extra_replica;
mod foresight;
mod holds;
mod involuntary;
mod join;
mod local_volumes;
mod pace;
mod recovery;
mod release_surge;
mod removals;
mod repair;
mod replacement;
mod start_new_first;
mod surge;
mod survey;
mod switches;
mod terminate;
mod verdicts;
mod voluntary;
mod waits;
mod zones;

pub(super) use capacity_lock::READ_LAG;
pub(super) use drain::DrainProgress;

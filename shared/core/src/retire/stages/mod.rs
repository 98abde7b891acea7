//! The stages of a route. Each returns `Ok` when its work is done.

mod assignments;
mod blockers;
mod capacity_lock;
mod cleanup;
mod cordon;
mod drain;
mod empty;
mod evict;
mod extra_replica;
mod involuntary;
mod join;
mod local_volumes;
mod release_surge;
mod repair;
mod surge;
mod terminate;
mod voluntary;
mod waits;

pub(super) use capacity_lock::READ_LAG;
pub(super) use drain::{DrainProgress, Purpose};

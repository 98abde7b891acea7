//! The adapter against a scripted API server, for answers that a real one gives only under stress.
//! The end-to-end tests cover it against a real one.

#![allow(clippy::unwrap_used)]

mod errors;
mod evictions;
mod lists;
mod owners;
mod preflight;
mod server;
mod writes;

//! The deployed system on loopback: a real Kubernetes control plane, the real function binaries behind the
//! Lambda Runtime API, and the real SDKs talking to an account in memory.

pub mod aws;
pub mod hosts;
pub mod identity;
pub mod karpenter;
pub mod kubernetes;
pub mod lambda;
pub mod playground;
pub mod programs;
pub mod prometheus;
pub mod real_size;
pub mod sync;
pub mod traffic;
pub mod workloads;

mod commands;
mod janitor;
mod observing;
mod sandbox;

pub use commands::Output;
pub use janitor::free_port;
pub use observing::RETIREMENTS;
pub use sandbox::{Pace, Sandbox};

//! The real engine in a simulated world, with faults on the wires and a referee who knows the truth.

pub mod history;

mod faults;
mod referee;
mod simulation;
mod wire;

pub use faults::{Call, InjectedFault, Rule};
pub use referee::{Allowance, Check, Count, Coverage, Safety, Violation};
pub use simulation::Simulation;

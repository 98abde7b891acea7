//! The planner for one retirement.
//!
//! # Flow
//!
//! [`plan`] is given what has been observed, the record and the time. It returns the record as it is to be, and the
//! one thing to do next: a request, or to requeue. The engine does that, adds the answer to the observation and
//! asks again. One such series is a *reconcile*. [`route`] has the stages that a reconcile goes through.
//!
//! # Guarantees
//!
//! - A stage is run again from its start after each answer, and then finds the answers to all that it has asked.
//! - Answers are forgotten when the stage ends, and the capacity lock is released.
//!
//! # Assumptions
//!
//! - Whatever a stage changes in the record before it is done is safe to repeat.
//! - Any request may be the invocation's last.

mod accept;
mod calls;
mod causes;
mod cursor;
mod effects;
mod forecast;
mod hooks;
mod limits;
mod node_pods;
mod observation;
mod planner;
mod reconcile;
pub mod requests;
pub mod route;
mod sending;
mod stages;
mod terms;
#[cfg(test)]
pub(crate) mod tests;

pub use accept::{Acceptance, accept};
pub use calls::{Call, Sent, Store};
pub use forecast::{Forecast, HoldForecast, Holds, Remedy, forecast, forecast_hold};
pub use node_pods::{Cache, NodePods};
pub use observation::{AwsView, Caller, NodeLookup, Observation};
pub use planner::{Move, Plan, RESERVE, brief_share};
pub use reconcile::{Requeue, plan};
pub use sending::Sending;

//! The cluster: a real control plane, EKS authentication in front of it, and simulated machines behind it.

mod api;
mod audit;
mod authenticator;
mod certificates;
mod control_plane;
mod distance;
mod kubelet;
mod nodes;

pub use api::{Api, items};
pub use audit::{Audit, Request};
pub use control_plane::{ControlPlane, Controllers, User};
pub use kubelet::{CRASH_LOOP, HOLD, Kubelet, READY_AFTER_MS, READY_ONLY_ON, STOP_AFTER_MS};
pub use nodes::{GROUP_LABEL, Nodes, node_name};

//! The cluster: a real control plane, EKS authentication in front of it, and simulated machines behind it.

mod api;
mod audit;
mod authenticator;
mod certificates;
mod containers;
mod control_plane;
mod distance;
mod eks_updates;
mod kubelet;
mod nodes;

pub use api::{Api, collection_of, items};
pub use audit::{Audit, Request};
pub use containers::{
    CRASH_AFTER_MS, CRASH_LOOP, CRASH_ON_IMAGE, HOLD, READY_AFTER_MS, READY_ONLY_ON, STOP_AFTER_MS,
    UNREADY_AFTER_MS,
};
pub use control_plane::{ControlPlane, Controllers, User};
pub(crate) use eks_updates::serve_updates;
pub use kubelet::{Delays, Kubelet};
pub use nodes::{GROUP_LABEL, Nodes, node_name};

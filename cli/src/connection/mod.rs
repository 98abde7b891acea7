//! Reading from a cluster and its AWS account.

mod errors;
pub mod fleet;
pub mod follow;
pub mod installation;
pub mod known_pools;
pub mod live_check;
pub mod pools;
mod session;
mod site;
pub mod sweeps;

pub use errors::{BAD_REQUEST, FORBIDDEN, with_fix};
pub use session::{Connection, NamedInstance, Session, request_time};
pub use site::{Credentials, Site, SiteArgs};

//! The cloud, through the AWS SDKs, and the way into an EKS cluster.

pub mod call;
pub mod preflight;

mod account;
mod cloud;
mod eks;
mod find_group;
mod sign_in;
#[cfg(test)]
mod tests;

pub use account::Account;
pub use cloud::{AwsCloud, LAUNCH_INSTANCES};
pub use eks::EksConnector;
pub use sign_in::SignInError;

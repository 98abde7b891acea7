//! The cloud, through the AWS SDKs, and the way into an EKS cluster.

pub mod call;

mod account;
mod cloud;
mod eks;
mod groups;

pub use account::Account;
pub use cloud::AwsCloud;
pub use eks::EksConnector;

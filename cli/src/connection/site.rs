//! An EKS cluster and its AWS account, for commands that need no kubeconfig.

use std::sync::Arc;

use anyhow::Result;
use offramp_aws::{Account, AwsCloud, EksConnector};
use offramp_cluster::KubeCluster;

use crate::{exit::Problem, input::names::cluster_name};

#[derive(clap::Args)]
pub struct SiteArgs {
    /// The EKS cluster
    #[arg(long, value_name = "NAME", value_parser = cluster_name)]
    cluster: String,
    #[command(flatten)]
    credentials: Credentials,
}

#[derive(clap::Args)]
pub struct Credentials {
    /// The AWS region, in place of AWS_REGION or the profile's
    #[arg(long)]
    region: Option<String>,
    /// The AWS profile, in place of AWS_PROFILE
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
}

impl SiteArgs {
    pub async fn open(self) -> Result<Site> {
        Site::open(self.cluster, self.credentials).await
    }
}

/// One cluster and its account, reached as the user's own AWS identity.
pub struct Site {
    pub name: String,
    pub account: Arc<Account>,
}

impl Site {
    pub async fn open(name: String, credentials: Credentials) -> Result<Self> {
        let account = Account::sign_in(credentials.region, credentials.profile).await;
        let account = account.map_err(|error| match error {
            offramp_aws::SignInError::NoCredentials { cause, fix } => Problem::failure(cause, fix),
            offramp_aws::SignInError::NoRegion(_) => {
                Problem::misuse("no AWS region is set", "add --region, or set AWS_REGION")
            }
        })?;
        Ok(Self { name, account })
    }

    pub fn cloud(&self) -> AwsCloud {
        AwsCloud::new(self.account.clone(), &self.name)
    }

    /// Connects to the cluster through EKS, never through a kubeconfig, whose context could be another cluster.
    pub fn cluster(&self) -> KubeCluster {
        KubeCluster::new(Arc::new(EksConnector::new(self.account.clone(), &self.name)))
    }

    /// Returns EKS's description of the cluster, or fails if there is none.
    pub async fn describe(&self) -> Result<aws_sdk_eks::types::Cluster, Problem> {
        let found = self.account.cluster(&self.name).await.map_err(|error| {
            Problem::failure(error.message, "check your AWS credentials, their permissions and the network")
        })?;
        found.ok_or_else(|| {
            let cause = format!("EKS has no cluster named {} in {}", self.name, self.account.region());
            Problem::failure(cause, "check --cluster, --region and --profile")
        })
    }
}

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use aws_config::{SdkConfig, retry::RetryConfig, timeout::TimeoutConfig};
use offramp_engine::{ApiError, ApiErrorKind, Result};

use std::{
    collections::BTreeSet,
    sync::{Mutex, PoisonError},
};

/// The time limit for connecting. A missing route or VPC endpoint shows as a connection that never opens.
const CONNECT_LIMIT: Duration = Duration::from_secs(2);

/// Region prefixes of the partitions that are not under `amazonaws.com`.
const DOMAINS: [(&str, &str); 6] = [
    ("cn-", "amazonaws.com.cn"),
    ("eusc-", "amazonaws.eu"),
    ("eu-isoe-", "cloud.adc-e.uk"),
    ("us-iso-", "c2s.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov"),
    ("us-isof-", "csp.hci.ic.gov"),
];

pub(crate) fn domain_of(region: &str) -> &'static str {
    DOMAINS
        .iter()
        .find(|(prefix, _)| region.starts_with(prefix))
        .map_or("amazonaws.com", |(_, domain)| domain)
}

/// One account and region. A client is built on first use, since each sets up TLS for itself.
///
/// The clients never retry. Send their requests through [`crate::call`], which knows what may be repeated.
pub struct Account {
    config: SdkConfig,
    region: String,
    autoscaling: OnceLock<aws_sdk_autoscaling::Client>,
    balancing: OnceLock<aws_sdk_elasticloadbalancingv2::Client>,
    classic_balancing: OnceLock<aws_sdk_elasticloadbalancing::Client>,
    ec2: OnceLock<aws_sdk_ec2::Client>,
    eks: OnceLock<aws_sdk_eks::Client>,
    sqs: OnceLock<aws_sdk_sqs::Client>,
    http: OnceLock<reqwest::Result<reqwest::Client>>,
    pub(crate) unsized_groups: UnsizedGroups,
}

impl Account {
    /// Returns the account of a function, whose credentials are in its environment.
    pub async fn from_environment() -> Result<Arc<Self>> {
        Self::new(&aws_config::load_from_env().await)
    }

    pub fn new(config: &SdkConfig) -> Result<Arc<Self>> {
        let region = config.region().map(ToString::to_string).filter(|region| !region.is_empty());
        let region = region.ok_or_else(|| {
            ApiError::cloud(
                ApiErrorKind::Refused,
                "no AWS region is set; set AWS_REGION, or a region in the profile",
            )
        })?;
        let config = config
            .to_builder()
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::builder().connect_timeout(CONNECT_LIMIT).build())
            .build();
        Ok(Arc::new(Self {
            config,
            region,
            autoscaling: OnceLock::new(),
            balancing: OnceLock::new(),
            classic_balancing: OnceLock::new(),
            ec2: OnceLock::new(),
            eks: OnceLock::new(),
            sqs: OnceLock::new(),
            http: OnceLock::new(),
            unsized_groups: UnsizedGroups::default(),
        }))
    }

    /// Returns the SDK's configuration, for the clients of other services.
    pub fn config(&self) -> &SdkConfig {
        &self.config
    }

    pub fn region(&self) -> &str {
        &self.region
    }

    pub fn autoscaling(&self) -> &aws_sdk_autoscaling::Client {
        self.autoscaling.get_or_init(|| aws_sdk_autoscaling::Client::new(&self.config))
    }

    pub fn ec2(&self) -> &aws_sdk_ec2::Client {
        self.ec2.get_or_init(|| aws_sdk_ec2::Client::new(&self.config))
    }

    pub fn eks(&self) -> &aws_sdk_eks::Client {
        self.eks.get_or_init(|| aws_sdk_eks::Client::new(&self.config))
    }

    pub fn sqs(&self) -> &aws_sdk_sqs::Client {
        self.sqs.get_or_init(|| aws_sdk_sqs::Client::new(&self.config))
    }

    /// Returns the client for services without an SDK. It keeps no idle connection, as one could die during a freeze.
    pub(crate) fn http(&self) -> Result<&reqwest::Client, &reqwest::Error> {
        let client = || reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        self.http.get_or_init(|| client().pool_max_idle_per_host(0).build()).as_ref()
    }

    pub(crate) fn classic_balancing(&self) -> &aws_sdk_elasticloadbalancing::Client {
        self.classic_balancing.get_or_init(|| aws_sdk_elasticloadbalancing::Client::new(&self.config))
    }

    pub(crate) fn balancing(&self) -> &aws_sdk_elasticloadbalancingv2::Client {
        self.balancing.get_or_init(|| aws_sdk_elasticloadbalancingv2::Client::new(&self.config))
    }
}

/// The groups whose sizes were invalid when last read. No new size may be computed from their placeholders.
#[derive(Default)]
pub(crate) struct UnsizedGroups(Mutex<BTreeSet<String>>);

impl UnsizedGroups {
    pub(crate) fn set(&self, group: &str, is_unsized: bool) {
        let mut groups = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if is_unsized {
            groups.insert(group.to_owned());
        } else {
            groups.remove(group);
        }
    }

    pub(crate) fn contains(&self, group: &str) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).contains(group)
    }
}

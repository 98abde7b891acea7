//! The made-up names and keys of the one account and cluster.

pub use offramp_sim::account::{ACCOUNT_ID, REGION};

pub const CLUSTER: &str = "sandbox";

/// Who holds an access key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Principal {
    Intake,
    Worker,
    Sweeper,
    /// A person at the CLI, who administers the cluster.
    Operator,
    /// Karpenter's controller, which has its own way into the cluster.
    Karpenter,
    /// A valid key with no access entry.
    Stranger,
}

impl Principal {
    const ALL: [Self; 6] =
        [Self::Intake, Self::Worker, Self::Sweeper, Self::Operator, Self::Karpenter, Self::Stranger];

    pub fn name(self) -> &'static str {
        match self {
            Self::Intake => "intake",
            Self::Worker => "worker",
            Self::Sweeper => "sweeper",
            Self::Operator => "operator",
            Self::Karpenter => "karpenter",
            Self::Stranger => "stranger",
        }
    }

    pub fn is_function(self) -> bool {
        matches!(self, Self::Intake | Self::Worker | Self::Sweeper)
    }

    pub fn access_key(self) -> String {
        format!("SANDBOX{}", self.name().to_uppercase())
    }

    pub fn secret_key(self) -> String {
        format!("made-up-secret-of-{}", self.name())
    }

    pub fn with_access_key(key: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|principal| principal.access_key() == key)
    }

    /// The group that its access entry names.
    pub fn kubernetes_group(self) -> Option<&'static str> {
        match self {
            Self::Operator => Some("administrators"),
            Self::Karpenter | Self::Stranger => None,
            _ => Some("offramp"),
        }
    }

    /// The variables that point an AWS SDK at `endpoint` and nowhere else.
    pub fn environment(self, endpoint: &str) -> Vec<(String, String)> {
        [
            ("AWS_ENDPOINT_URL", endpoint),
            ("AWS_REGION", REGION),
            ("AWS_ACCESS_KEY_ID", &self.access_key()),
            ("AWS_SECRET_ACCESS_KEY", &self.secret_key()),
            ("AWS_SESSION_TOKEN", "made/up+session=="),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ]
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .into()
    }
}

pub fn arn(service: &str, resource: &str) -> String {
    format!("arn:aws:{service}:{REGION}:{ACCOUNT_ID}:{resource}")
}

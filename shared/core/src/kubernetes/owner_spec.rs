//! What a pod's owner says about how its pods may be replaced.

use jiff::SignedDuration;

use crate::{Amount, Labels};

/// The parts of an owner that affect a drain. The default stands for an owner that cannot be read.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct OwnerSpec {
    /// How many pods it wants. An owner that is gone wants none.
    pub replicas: Option<u32>,
    /// Its `minReadySeconds`.
    pub min_ready: SignedDuration,
    /// Its update strategy, if it is a Deployment.
    pub strategy: Option<UpdateStrategy>,
    /// The `matchLabels` of its selector.
    pub selector: Labels,
    /// Why it can make no further pod, as when a ResourceQuota is used up.
    pub creation_failure: Option<String>,
    /// How many pods of a Job can be evicted without failing it.
    pub spare_retries: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UpdateStrategy {
    Recreate,
    RollingUpdate { max_unavailable: Amount, max_surge: Amount },
}

impl Default for UpdateStrategy {
    fn default() -> Self {
        Self::RollingUpdate { max_unavailable: Amount::Percent(25), max_surge: Amount::Percent(25) }
    }
}

impl OwnerSpec {
    pub fn gone() -> Self {
        Self { replicas: Some(0), ..Self::default() }
    }

    /// Returns how many pods its own rollout runs beyond `replicas`.
    pub fn max_surge(&self) -> u32 {
        match self.strategy {
            Some(UpdateStrategy::RollingUpdate { max_surge, .. }) => {
                max_surge.rounded_up(self.replicas.unwrap_or(1) as usize) as u32
            }
            _ => 0,
        }
    }
}

//! The files in events/, built in so that an installed binary has them too.

use serde::Serialize;

#[derive(Serialize)]
pub struct Sample {
    pub name: &'static str,
    pub description: &'static str,
    #[serde(skip)]
    pub body: &'static str,
}

macro_rules! samples {
    ($($name:literal: $description:literal,)*) => {
        &[$(Sample {
            name: $name,
            description: $description,
            body: include_str!(concat!("../../../events/", $name, ".json")),
        }),*]
    };
}

pub const SAMPLES: &[Sample] = samples! {
    "scale-in": "A group's terminate hook holds an instance",
    "scale-in-to-warm-pool": "The instance returns to a warm pool",
    "root-volume-swap": "The instance gets a new root volume",
    "spot-interruption": "A spot instance has two minutes left",
    "spot-hibernation": "A spot instance hibernates at once",
    "rebalance": "A spot instance is likely to be interrupted",
    "capacity-reservation": "A capacity reservation is taken back",
    "capacity-block": "A Capacity Block ends",
    "instance-stopping": "An instance is being stopped",
    "instance-terminated": "An instance is gone",
    "health-retirement": "AWS will retire an instance in two weeks",
    "health-closed": "That retirement is called off",
    "health-several-instances": "One page of a notice of reboots",
    "health-degraded-drive": "An instance store drive is failing",
    "launch": "A launch hook waits for the node to be Ready",
    "launch-into-warm-pool": "A new instance goes to a warm pool",
    "launch-from-warm-pool": "A warm instance enters service",
    "direct-scale-in": "A terminate hook that sends straight to SQS",
    "direct-scale-in-through-sns": "A terminate hook that sends through SNS",
    "direct-canary": "Offramp's own test of its queues",
    "ignored-test-notification": "Auto Scaling tests a hook's target",
    "ignored-instance-running": "An instance has started",
    "ignored-health-other-service": "A Health event that is not about EC2",
    "ignored-capacity-block-expiry": "An early warning that names no instance",
    "ignored-zonal-shift": "A zonal shift, which EKS handles itself",
    "malformed": "A spot warning without an instance id",
};

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_file_in_events_is_built_in() {
        let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../events")).unwrap();
        let files: BTreeSet<_> = files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
        let files: BTreeSet<_> = files.iter().filter_map(|file| file.strip_suffix(".json")).collect();
        assert_eq!(files, SAMPLES.iter().map(|sample| sample.name).collect());
    }
}

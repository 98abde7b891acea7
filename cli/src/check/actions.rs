//! What a drain would do to a pod, where the action that is asked for may be refused.

use std::collections::HashMap;

use offramp_core::{
    drain::second_copy_objection,
    objects::{ACTION_ANNOTATION, Deployment, ObjectName, Pod, Volume},
    policy::{PodAction, Rules},
};

pub struct Actions<'a> {
    deployments: HashMap<&'a ObjectName, &'a Deployment>,
    /// By claim.
    volumes: HashMap<&'a ObjectName, &'a Volume>,
}

impl<'a> Actions<'a> {
    pub fn of(deployments: &'a [Deployment], volumes: &'a [Volume]) -> Self {
        Self {
            deployments: deployments.iter().map(|it| (&it.name, it)).collect(),
            volumes: volumes.iter().map(|it| (&it.claim, it)).collect(),
        }
    }

    /// What is done, and why that is not what was asked for.
    pub fn for_pod(&self, pod: &Pod, rules: &Rules) -> (PodAction, Option<String>) {
        let treatment = rules.treatment(pod);
        let refusal = match (treatment.action, &pod.action) {
            (PodAction::StartNewFirst, _) => {
                let deployment = pod.deployment().and_then(|name| self.deployments.get(&name).copied());
                let volumes = pod.claim_names().filter_map(|claim| self.volumes.get(&claim).copied());
                second_copy_objection(
                    pod,
                    deployment.is_some_and(|it| it.recreate),
                    &Vec::from_iter(volumes.cloned()),
                )
                .map(|why| format!("StartNewFirst is refused: {why}"))
            }
            (_, Some(text)) if treatment.rule.is_none() && PodAction::named(text).is_none() => Some(format!(
                "{ACTION_ANNOTATION} is {text:?}, and must be Evict, WaitForCompletion, Skip or StartNewFirst"
            )),
            _ => None,
        };
        (if refusal.is_some() { PodAction::Evict } else { treatment.action }, refusal)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::fixtures::pod;

    #[test]
    fn a_second_copy_is_refused_only_for_the_pods_own_single_writer_volume() {
        let pod = Pod { action: Some("StartNewFirst".into()), claims: vec!["data".into()], ..pod("web", 1) };
        for (namespace, expected) in [("shop", PodAction::Evict), ("other", PodAction::StartNewFirst)] {
            let claim = ObjectName::new(namespace, "data");
            let volumes = [Volume { claim, single_writer: true, ..Volume::default() }];
            let actions = Actions::of(&[], &volumes);
            let (action, refusal) = actions.for_pod(&pod, &Rules::default());
            assert_eq!((action, refusal.is_some()), (expected, expected == PodAction::Evict));
        }
    }
}

//! What the rules and a pod's annotation say is to be done with the pod.

use super::{PodAction, Rules, Treatment};
use crate::{
    Labels,
    kubernetes::{Pod, PodBrief},
};

impl Rules {
    pub fn treatment(&self, pod: &Pod) -> Treatment<'_> {
        let treatment = self.treat(&pod.name.namespace, &pod.labels, pod.action.as_deref());
        // Do-not-disrupt wins over `Skip`, since it keeps the pod alive.
        let is_overruled = treatment.action == PodAction::Skip && pod.do_not_disrupt.is_some();
        if is_overruled { Treatment { action: PodAction::Auto, ..treatment } } else { treatment }
    }

    pub(crate) fn treatment_of_brief(&self, pod: &PodBrief) -> Treatment<'_> {
        self.treat(&pod.name.namespace, &pod.labels, pod.action.as_deref())
    }

    fn treat(&self, namespace: &str, labels: &Labels, annotation: Option<&str>) -> Treatment<'_> {
        let rule = self.workloads.iter().find(|rule| rule.selects(namespace, labels));
        Treatment {
            rule: rule.map(|rule| rule.name.as_str()),
            action: rule
                .map(|rule| rule.action)
                .or(annotation.and_then(PodAction::named))
                .unwrap_or_default(),
            order: rule.and_then(|rule| rule.order),
            max_wait: rule.and_then(|rule| rule.max_wait).unwrap_or(self.drain.give_up_after).0,
            last_call: rule.and_then(|rule| rule.last_call).unwrap_or(self.remedies.last_call),
        }
    }
}

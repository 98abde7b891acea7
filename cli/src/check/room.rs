//! The limits of what is known about room.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{kubernetes::Pod, text::some_of};

use super::verdicts::Elsewhere;

/// Names the scheduling constraints of these pods that neither `check` nor `replay` follows.
pub fn unmodelled_constraints<'a>(pods: impl Iterator<Item = &'a Pod>) -> Option<String> {
    let named = |pod: &Pod| {
        let field = pod.placement.neighbours.as_ref()?.unmodelled?;
        Some(format!(
            "{field} of {}/{}",
            pod.name.namespace,
            pod.owner.as_ref().map_or(&pod.name.name, |it| &it.name)
        ))
    };
    let fields: BTreeSet<_> = pods.filter(|pod| pod.must_leave()).filter_map(named).collect();
    (!fields.is_empty()).then(|| {
        format!("pods may find less room than shown, as these are not followed: {}", some_of(fields))
    })
}

impl Elsewhere<'_> {
    /// Names the nodes whose CSINodes may not let them attach the volumes that the leaving pods of one node bring.
    pub fn attachment_limits<'a>(
        &self,
        all: &'a [Pod],
        leaving: impl Iterator<Item = &'a Pod>,
    ) -> Option<String> {
        let limits = self.owners.map(|owners| &owners.attachment_limits).filter(|it| !it.is_empty())?;
        let (attached, moving) =
            (claims_by_node(all.iter()), claims_by_node(leaving.filter(|it| it.must_leave())));
        let is_tight = |(node, limit): &(&String, &u64)| {
            let most =
                moving.iter().filter(|(from, _)| **from != node.as_str()).map(|(_, count)| *count).max();
            most.is_some_and(|most| attached.get(node.as_str()).unwrap_or(&0) + most > **limit)
        };
        let tight = some_of(limits.iter().filter(is_tight).map(|(node, _)| node));
        (!tight.is_empty()).then(|| {
            format!(
                "pods with volumes may find less room than shown, as {tight} may reach the limit of attached \
                 volumes; see `kubectl describe csinodes`"
            )
        })
    }
}

fn claims_by_node<'a>(pods: impl Iterator<Item = &'a Pod>) -> BTreeMap<&'a str, u64> {
    let mut counts = BTreeMap::new();
    for pod in pods.filter(|pod| !pod.is_finished() && !pod.claims.is_empty()) {
        *counts.entry(pod.node.as_deref().unwrap_or_default()).or_default() += pod.claims.len() as u64;
    }
    counts
}

//! The limits of what is known about room.

use std::collections::BTreeSet;

use offramp_core::{objects::Pod, text::some_of};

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

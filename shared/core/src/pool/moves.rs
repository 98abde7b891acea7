//! Whether one pool's nodes can move to another.

use super::{Launcher, Pool};
use crate::{aws::Group, kubernetes::NodePool, text::count};

impl Group {
    /// Returns why Offramp may not change the group now.
    fn why_no_change(&self, is_refreshing: bool) -> Option<String> {
        let name = &self.name;
        Some(match &self.operator {
            Some(operator) => format!("{name} is operated by {operator}, which alone may change it"),
            _ if is_refreshing => {
                format!("an instance refresh is under way in {name}: wait for it, or cancel it")
            }
            _ if self.is_torn_down() => format!("{name} is being deleted or has a maximum size of 0"),
            _ => return None,
        })
    }

    pub(super) fn why_no_launch(&self, is_refreshing: bool) -> Option<String> {
        let suspended = || format!("{} cannot launch replacements: resume its Launch process", self.name);
        self.why_no_change(is_refreshing).or_else(|| self.suspends("Launch").then(suspended))
    }
}

impl NodePool {
    /// Returns why a move out of it would never end.
    pub fn why_no_move_from(&self) -> Option<String> {
        self.replicas.filter(|replicas| *replicas > 0).map(|_| {
            format!(
                "NodePool {} has a fixed number of nodes, so Karpenter would replace each that leaves. Fix: grow the \
                 new pool, and then lower spec.replicas",
                self.name
            )
        })
    }
}

/// Returns why the nodes of `from`, which are in these zones, cannot all move to `to`.
pub fn why_no_move(from: Pool<'_>, zones: &[&str], to: Launcher<'_>) -> Option<String> {
    if from.id() == to.pool().id() {
        return Some(format!("{} cannot move to itself: leave the destination out", from.id()));
    }
    from.group().and_then(why_no_move_from).or_else(|| match to {
        Launcher::Group(group, _) => why_no_move_into(group, zones),
        Launcher::NodePool(claimed) => {
            let pool = &claimed.pool;
            let lacking = zones.iter().find(|zone| !pool.admits(crate::kubernetes::ZONE_LABEL, zone));
            match pool.replicas {
                _ if pool.is_of_auto_mode() => Some(to.pool().id().auto_mode_refusal()),
                Some(_) => {
                    Some(format!("NodePool {} has a fixed number of nodes, so none can be added", pool.name))
                }
                None => Some(format!("NodePool {} does not allow the zone {}: add it", pool.name, lacking?)),
            }
        }
    })
}

fn why_no_move_from(group: &Group) -> Option<String> {
    let Group { name, min, .. } = group;
    match group.why_no_change(false) {
        None if group.weighted => {
            Some(format!("{name} counts its capacity in weights, and not in instances"))
        }
        None if *min > 0 => {
            Some(format!("{name} has a minimum size of {min}: set it to 0, so that all can leave"))
        }
        why => why,
    }
}

fn why_no_move_into(group: &Group, zones: &[&str]) -> Option<String> {
    let (name, needed) = (&group.name, group.desired as usize + zones.len());
    let lacking = zones.iter().find(|zone| !group.zones.iter().any(|own| own == *zone));
    Some(match group.why_no_launch(false) {
        Some(why) => why,
        None if group.weighted => format!("{name} counts its capacity in weights, and not in instances"),
        None if group.has_warm_pool => {
            format!("{name} has a warm pool, whose instances may be outdated: remove it")
        }
        None if needed > group.max as usize => format!(
            "{name} has a maximum size of {}: raise it to {needed}, so that it can take {}",
            group.max,
            count(zones.len(), "more instance")
        ),
        None => format!("{name} has no subnet in {}: add one", lacking?),
    })
}

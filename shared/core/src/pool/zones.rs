//! Which zone a replacement goes to.
//!
//! Auto Scaling launches into a zone with the fewest instances. Once two zones differ by two, it replaces an
//! instance of its own choice, outside any budget.

use std::collections::BTreeMap;

use crate::{InstanceId, aws::Group};

/// What the old node's pods need of its zone.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ZoneNeed {
    #[default]
    None,
    /// A pod has a volume there.
    Volume,
    /// A pod has a volume there, and no other node could run it.
    OnlyNode,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReplacementZone {
    /// Raising the desired capacity will do, wherever the group then launches.
    Any,
    /// `LaunchInstances` puts it in the old node's zone.
    Same,
    /// It belongs in the old node's zone, but the group will choose.
    Uncertain,
    /// Only the old instance's termination makes the group launch in its zone.
    AfterDrain,
}

impl Group {
    /// Returns how many members each of its zones has, apart from `except`. The members must have been read.
    pub fn zone_sizes(&self, except: &[&InstanceId]) -> BTreeMap<&str, usize> {
        let mut sizes: BTreeMap<_, _> = self.zones.iter().map(|zone| (zone.as_str(), 0)).collect();
        for member in self.counted_members().filter(|it| !except.contains(&&it.id)) {
            sizes.entry(&member.zone).and_modify(|size| *size += 1);
        }
        sizes
    }

    /// Returns the zones with the fewest members, among which the group picks when it launches.
    fn emptiest_zones(&self, except: &[&InstanceId]) -> Vec<&str> {
        let sizes = self.zone_sizes(except);
        let fewest = sizes.values().min().copied();
        sizes.into_iter().filter(|(_, size)| Some(*size) == fewest).map(|(zone, _)| zone).collect()
    }

    fn zone_of(&self, id: &InstanceId) -> Option<&str> {
        self.members.iter().find(|member| member.id == *id).map(|member| member.zone.as_str())
    }

    /// Whether this member's successor will be launched in its zone.
    pub fn refills_zone_of(&self, id: &InstanceId) -> bool {
        self.zone_of(id).is_some_and(|zone| self.surely_launches_in(zone, &[id]))
    }

    fn surely_launches_in(&self, zone: &str, except: &[&InstanceId]) -> bool {
        self.emptiest_zones(except) == [zone] && (!self.fills_reservations_first || self.zones.len() == 1)
    }

    /// Decides where this member's replacement is launched. `replaced` are the members that have one already.
    pub fn replacement_zone(
        &self,
        id: &InstanceId,
        need: ZoneNeed,
        replaced: &[&InstanceId],
    ) -> ReplacementZone {
        let zone = self.zone_of(id).filter(|zone| self.zones.iter().any(|own| own == zone));
        let Some(zone) = zone.filter(|_| self.zones.len() > 1) else { return ReplacementZone::Any };
        let keeps_balance = [&[], replaced].iter().any(|except| self.emptiest_zones(except).contains(&zone));
        match need {
            // A launch that the group has yet to make will change which zone is the emptiest.
            _ if self.can_launch_in_zone && self.desired as usize > self.counted_members().count() => {
                ReplacementZone::Same
            }
            ZoneNeed::None if !keeps_balance => ReplacementZone::Any,
            // Even into the emptiest zone, which the next retirement's launch may fill before the group acts.
            _ if self.can_launch_in_zone => ReplacementZone::Same,
            _ if self.surely_launches_in(zone, &[]) => ReplacementZone::Any,
            ZoneNeed::OnlyNode if self.refills_zone_of(id) => ReplacementZone::AfterDrain,
            _ => ReplacementZone::Uncertain,
        }
    }
}

#[cfg(test)]
mod tests {
    use ReplacementZone::{AfterDrain, Any, Same, Uncertain};
    use ZoneNeed::{OnlyNode, Volume};

    use super::*;
    use crate::aws::{Lifecycle, Member};

    /// Each letter is a member in that zone. The first is replaced.
    fn place(members: &str, need: ZoneNeed, can_launch_in_zone: bool) -> ReplacementZone {
        let member = |(zone, number): (char, u64)| Member {
            id: InstanceId::numbered(number),
            group: String::new(),
            lifecycle: Lifecycle("InService".into()),
            protected_from_scale_in: false,
            instance_type: String::new(),
            zone: zone.into(),
            launch: None,
        };
        let group = Group {
            zones: ["a", "b", "c"].map(Into::into).into(),
            members: members.chars().zip(0..).map(member).collect(),
            can_launch_in_zone,
            ..Group::default()
        };
        group.replacement_zone(&InstanceId::numbered(0), need, &[])
    }

    #[test]
    fn a_replacement_stays_in_its_zone_for_a_volume_or_for_balance() {
        assert_eq!(place("aabbcc", ZoneNeed::None, true), Same);
        assert_eq!(place("aabc", ZoneNeed::None, true), Any);
        assert_eq!(place("abbcc", ZoneNeed::None, true), Same);
        assert_eq!(place("aabc", Volume, true), Same);
    }

    #[test]
    fn without_launch_instances_a_zones_only_node_is_drained_first_if_the_group_will_refill_the_zone() {
        assert_eq!(place("abc", OnlyNode, false), AfterDrain);
        assert_eq!(place("abbcc", OnlyNode, false), Any);
        assert_eq!(place("ab", OnlyNode, false), Uncertain);
        assert_eq!(place("aabbcc", Volume, false), Uncertain);
    }
}

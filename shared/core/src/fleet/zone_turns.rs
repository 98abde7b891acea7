//! A roll takes the zones in turn, the fullest first, so that Auto Scaling finds nothing to rebalance.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{Machine, Machines, Records};
use crate::pool::PoolId;

/// The number of retirements and of instances in each zone of each group.
#[derive(Default)]
pub(super) struct ZoneTurns<'a>(BTreeMap<(Option<PoolId<'a>>, &'a str), Zone>);

#[derive(Default)]
struct Zone {
    /// The retirements that are under way, or ahead in the queue.
    turns: usize,
    instances: usize,
}

impl<'a> ZoneTurns<'a> {
    pub fn of(machines: &'a Machines<'_>, records: &Records) -> Self {
        let mut turns = Self::default();
        for (id, machine) in machines {
            let zone = turns.zone_of(machine);
            zone.turns +=
                usize::from(records.status(id).is_some_and(|it| it.is_under_way() && !it.awaits_place()));
            zone.instances += usize::from(machine.in_service());
        }
        turns
    }

    /// Returns the machine's place in the queue.
    pub fn take(&mut self, machine: &'a Machine<'_>) -> (usize, Reverse<usize>) {
        let zone = self.zone_of(machine);
        zone.turns += 1;
        (zone.turns, Reverse(zone.instances))
    }

    fn zone_of(&mut self, machine: &'a Machine<'_>) -> &mut Zone {
        self.0.entry((machine.pool_id(), &machine.instance.zone)).or_default()
    }
}

//! What goes first: among rolls, and among one roll's instances.

use std::collections::{BTreeMap, BTreeSet};

use super::{Roll, RollInstance, RollPhase, RollSpec};
use crate::pool::PoolId;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Precedence {
    Clear,
    /// An earlier roll is under way.
    Waits(String),
    /// Only a person can end the wait.
    Stalled(String),
}

/// Returns whether the rolls in `spec.after` let this one begin, and if not, why.
pub fn precedence(roll: &Roll, rolls: &[Roll]) -> Precedence {
    let mut result = Precedence::Clear;
    let (mut seen, mut open) = (BTreeSet::new(), Vec::from_iter(&roll.spec.after));
    while let Some(name) = open.pop().filter(|_| !roll.spec.aborted) {
        let why = match rolls.iter().find(|other| other.name == *name) {
            _ if *name == roll.name => {
                "itself, through a circle in spec.after. Fix: break the circle".to_owned()
            }
            _ if !seen.insert(name) => continue,
            None => format!("roll {name}, which does not exist. Fix: create it, or correct spec.after"),
            Some(other) if other.status.phase == RollPhase::Succeeded => continue,
            Some(other) if other.is_finished() && !other.is_to_resume() => format!(
                "roll {name}, which is {:?}. Fix: resume that, or take it out of spec.after",
                other.status.phase
            ),
            Some(other) => {
                if result == Precedence::Clear {
                    result = Precedence::Waits(format!("waits for roll {name}"));
                }
                open.extend(other.spec.after.iter().filter(|_| other.status.started_at.is_none()));
                continue;
            }
        };
        return Precedence::Stalled(format!("waits for {why}"));
    }
    result
}

/// Puts the instances, which come oldest first, into the order in which stages and zones take them. What a halted
/// roll has launched goes first. Stages and moves take the zones in turn, so that they stay in balance.
pub fn arrange(instances: &mut [RollInstance], spec: &RollSpec, pool: &PoolId<'_>, rolls: &[Roll]) {
    let halted = rolls.iter().filter(|other| other.destination() == *pool && other.status.halted.is_some());
    let suspects: BTreeSet<_> = halted.flat_map(|other| &other.status.new_instances).collect();
    let (mut taken, mut turns, mut suspect_zones) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
    for instance in instances.iter_mut() {
        let zone = instance.zone.take();
        instance.suspect = suspects.contains(&instance.id);
        instance.zone = zone.clone().filter(|_| spec.by_zone);
        suspect_zones.extend(instance.suspect.then(|| instance.zone.clone()));
        let turn: &mut usize = taken.entry(zone).or_default();
        *turn += usize::from(!spec.stages.is_empty() || spec.to.is_some());
        turns.insert(instance.id.clone(), *turn);
    }
    instances.sort_by_cached_key(|it| {
        (!suspect_zones.contains(&it.zone), it.zone.clone(), !it.suspect, turns.get(&it.id).copied())
    });
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    fn roll(name: &str, after: &[&str], phase: RollPhase) -> Roll {
        let mut roll = Roll { name: name.into(), ..Roll::default() };
        roll.spec.after = after.iter().map(|name| (*name).to_owned()).collect();
        roll.set_phase(phase, String::new(), Timestamp::UNIX_EPOCH);
        roll
    }

    #[test]
    fn a_roll_waits_for_success_and_stalls_on_anything_that_needs_a_person() {
        use RollPhase::{Halted, Pending, Running, Succeeded};
        let last = roll("c", &["b"], Pending);
        for (others, expected) in [
            (vec![roll("b", &["gone"], Succeeded)], "Clear"),
            (vec![roll("b", &[], Running)], "Waits(\"waits for roll b"),
            (vec![], "Stalled(\"waits for roll b, which does not exist"),
            (
                vec![roll("b", &["a"], Pending), roll("a", &[], Halted)],
                "Stalled(\"waits for roll a, which is Halted",
            ),
            (vec![roll("b", &["c"], Pending)], "Stalled(\"waits for itself"),
            // The others' circle is theirs to report.
            (vec![roll("b", &["a"], Pending), roll("a", &["b"], Pending)], "Waits"),
        ] {
            let found = format!("{:?}", precedence(&last, &others));
            assert!(found.starts_with(expected), "{found}");
        }
    }
}

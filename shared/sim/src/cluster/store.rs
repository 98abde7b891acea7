//! Offramp's own resources, under optimistic concurrency.

use offramp_core::{
    InstanceId,
    kubernetes::Lease,
    record::{Retirement, RetirementSpec},
    roll::{Roll, RollSpec},
};
use offramp_engine::{ApiError, ApiErrorKind, Result};

use super::KubeState;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Damaged {
    /// A Retirement. `is_lost` is true if it was deleted or made unreadable.
    Retirement {
        instance: InstanceId,
        is_lost: bool,
    },
    /// A Roll, by its name.
    Roll(String),
    Lease,
}

/// Fails with a conflict unless the writer knows the stored version, or that there is none.
pub(super) fn require_version(stored: Option<&String>, known: Option<&String>, what: &str) -> Result<()> {
    if stored == known {
        return Ok(());
    }
    Err(ApiError::cluster(ApiErrorKind::Conflict, format!("the {what} has changed since it was read")))
}

impl KubeState {
    pub fn retirements(&self) -> impl Iterator<Item = &Retirement> {
        self.retirements.values()
    }

    pub fn retirement(&self, instance: &InstanceId) -> Option<&Retirement> {
        self.retirements.get(instance)
    }

    pub fn rolls(&self) -> impl Iterator<Item = &Roll> {
        self.rolls.values()
    }

    pub fn lease(&self, name: &str) -> Option<&Lease> {
        self.leases.get(name)
    }

    /// Changes a Retirement's spec as a person would, creating it if need be.
    pub fn edit_retirement(&mut self, instance: &InstanceId, change: impl FnOnce(&mut RetirementSpec)) {
        let (version, created_at) = (self.next_version(), Some(self.stamp()));
        let fresh = || Retirement { created_at, ..Retirement::new(instance.clone()) };
        let record = self.retirements.entry(instance.clone()).or_insert_with(fresh);
        change(&mut record.spec);
        record.version = Some(version.to_string());
    }

    /// Changes a stored record as a manual edit or a restore would. Setting `unreadable` also empties the status.
    pub fn damage_retirement(&mut self, instance: &InstanceId, change: impl FnOnce(&mut Retirement)) {
        self.edit_retirement(instance, |_| {});
        if let Some(record) = self.retirements.get_mut(instance) {
            change(record);
            if record.unreadable.is_some() {
                record.status = Default::default();
            }
            let damaged =
                Damaged::Retirement { instance: instance.clone(), is_lost: record.unreadable.is_some() };
            self.damages.push((self.timer.now, damaged));
        }
    }

    /// Changes a Roll as a manual edit would. Setting `unreadable` also empties the spec and the status.
    pub fn damage_roll(&mut self, name: &str, change: impl FnOnce(&mut Roll)) {
        self.edit_roll(name, |_| {});
        self.damages.push((self.now(), Damaged::Roll(name.into())));
        if let Some(roll) = self.rolls.get_mut(name) {
            change(roll);
            if roll.unreadable.is_some() {
                (roll.spec, roll.status) = Default::default();
            }
        }
    }

    /// Creates the Lease if need be, and changes it.
    pub fn damage_lease(&mut self, name: &str, change: impl FnOnce(&mut Lease)) {
        let version = self.next_version();
        let lease =
            self.leases.entry(name.into()).or_insert_with(|| Lease { name: name.into(), ..Lease::default() });
        change(lease);
        lease.version = Some(version.to_string());
        self.damages.push((self.now(), Damaged::Lease));
    }

    pub fn remove_lease(&mut self, name: &str) {
        self.leases.remove(name);
        self.damages.push((self.now(), Damaged::Lease));
    }

    /// Deletes a Retirement as someone other than Offramp would.
    pub fn remove_retirement(&mut self, instance: &InstanceId) {
        self.drop_retirement(instance);
        self.damages.push((self.now(), Damaged::Retirement { instance: instance.clone(), is_lost: true }));
    }

    pub(super) fn drop_retirement(&mut self, instance: &InstanceId) {
        self.retirements.remove(instance);
    }

    /// Creates the Roll if need be, and changes its spec.
    pub fn edit_roll(&mut self, name: &str, change: impl FnOnce(&mut RollSpec)) {
        let (version, created_at) = (self.next_version(), self.stamp());
        let fresh = || Roll { name: name.into(), created_at, ..Roll::default() };
        let roll = self.rolls.entry(name.into()).or_insert_with(fresh);
        change(&mut roll.spec);
        roll.generation += 1;
        roll.version = Some(version.to_string());
    }

    pub(super) fn create_roll(&mut self, spec: &RollSpec) -> Result<Roll> {
        let name = format!("{}-{}", spec.pool().name, self.next_version());
        self.edit_roll(&name, |new| *new = spec.clone());
        Ok(self.rolls[&name].clone())
    }

    pub fn remove_roll(&mut self, name: &str) {
        self.rolls.remove(name);
    }

    pub(super) fn store_retirement(&mut self, given: &Retirement) -> Result<Retirement> {
        let stored = self.retirements.get(&given.instance).and_then(|stored| stored.version.as_ref());
        require_version(stored, given.version.as_ref(), "Retirement")?;
        let (version, created_at) = (Some(self.next_version().to_string()), Some(self.stamp()));
        let fresh = || Retirement { version: version.clone(), created_at, ..given.clone() };
        let record = self.retirements.entry(given.instance.clone()).or_insert_with(fresh);
        // A write that changes nothing keeps the version.
        if record.status != given.status {
            (record.status, record.version, record.unreadable) = (given.status.clone(), version, None);
        }
        Ok(record.clone())
    }

    pub(super) fn store_roll(&mut self, given: &Roll) -> Result<Roll> {
        let stored = self.rolls.get(&given.name).and_then(|stored| stored.version.as_ref());
        require_version(stored, given.version.as_ref(), "Roll")?;
        let version = Some(self.next_version().to_string());
        let fresh = || Roll { version: version.clone(), ..given.clone() };
        let roll = self.rolls.entry(given.name.clone()).or_insert_with(fresh);
        if roll.status != given.status {
            (roll.status, roll.version) = (given.status.clone(), version);
        }
        Ok(roll.clone())
    }

    pub(super) fn store_lease(&mut self, given: &Lease) -> Result<Lease> {
        let stored = self.leases.get(&given.name).and_then(|stored| stored.version.as_ref());
        require_version(stored, given.version.as_ref(), "Lease")?;
        let lease = Lease { version: Some(self.next_version().to_string()), ..given.clone() };
        self.leases.insert(lease.name.clone(), lease.clone());
        Ok(lease)
    }
}

//! Which Rolls a name on the command line means. A managed node group has two names, and a Roll may have either.

use offramp_core::{pool::PoolId, roll::Roll};

use crate::connection::Session;

pub struct NamedPool {
    pub id: PoolId<'static>,
    other_names: Vec<String>,
}

impl NamedPool {
    pub fn of(id: PoolId<'_>) -> Self {
        Self { id: id.into_owned(), other_names: Vec::new() }
    }

    /// Asks AWS for the other name only if one of these Rolls could have it.
    pub async fn find(session: &Session, id: &PoolId<'_>, rolls: &[Roll]) -> Self {
        let mut named = Self::of(id.clone());
        if let Some(name) = id.group()
            && rolls.iter().any(|roll| !named.is_source_of(roll) && !named.is_destination_of(roll))
            && let Ok((account, cluster)) = session.account().await
            && let Ok(group) = account.find_group(name, cluster).await
        {
            named.other_names.extend(group.node_group().into_iter().chain([&*group.name]).map(str::to_owned));
        }
        named
    }

    fn is(&self, id: &PoolId<'_>) -> bool {
        self.id == *id || id.group().is_some_and(|name| self.other_names.iter().any(|own| own == name))
    }

    pub fn is_source_of(&self, roll: &Roll) -> bool {
        self.is(&roll.spec.pool()) || self.is(&roll.pool())
    }

    /// Whether the Roll is a move into it.
    pub fn is_destination_of(&self, roll: &Roll) -> bool {
        roll.spec.to.as_ref().is_some_and(|to| self.is(&to.id()) || self.is(&roll.destination()))
    }

    pub fn is_changed_by(&self, roll: &Roll) -> bool {
        self.is_source_of(roll) || self.is_destination_of(roll)
    }
}

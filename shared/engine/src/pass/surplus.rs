//! An instance that is left over and may have pods: it takes the group's debt on, and is retired in its turn.

use offramp_core::{
    InstanceId,
    account::Group,
    objects::Node,
    record::{Capacity, Cause, CauseKind, EntryKind, Lift, Raise, Retirement},
    seconds,
};

use super::{Pass, claims::Claims, turn::Turn};
use crate::Result;

impl Pass<'_> {
    /// A replacement that has joined may have pods by now, so it gets a retirement of its own, and the debt.
    pub(super) async fn hand_over(
        &mut self,
        turn: &Turn,
        heir: &InstanceId,
        capacity: &Capacity,
    ) -> Result<()> {
        let now = self.now();
        let key = format!("{}/{}", self.id(), capacity.changed_at.as_millisecond());
        let cause =
            Cause::new(CauseKind::Surplus, key, now).with_detail(&format!("launched for {}", self.id()));
        let stored = self.engine.retirement(heir).await?;
        let mut record = stored.unwrap_or_else(|| Retirement::new(heir.clone()));
        let has_it = record.status.causes.iter().any(|c| c.is_same(&cause))
            || record.status.closed(cause.kind, &cause.key).is_some();
        if !has_it {
            if record.status.is_active() || record.status.owes_capacity() {
                self.change_capacity(|capacity| capacity.handed_to = None);
                return Ok(());
            }
            record.status.add_cause(cause, now);
            record.status.group = Some(capacity.group.clone());
            record.status.capacity = Some(Capacity {
                replacement: None,
                replacement_node: None,
                handed_to: None,
                ..capacity.clone()
            });
            record.status.summarise(now);
            turn.lease.check()?;
            let stored = self.engine.cluster.store_retirement(&record).await?;
            turn.lease.surges().note(&stored);
        }
        self.change_capacity(|capacity| (capacity.raise, capacity.lift) = (Raise::Returned, Lift::None));
        self.note(EntryKind::Undone, format!("the unused replacement {heir} will be retired in its turn"));
        Ok(())
    }

    /// Another retirement has used up our launch, and left over an instance that was there before our raise.
    pub(super) async fn youngest_unclaimed(
        &self,
        turn: &Turn,
        group: &Group,
        claims: &Claims<'_>,
    ) -> Result<Option<(InstanceId, Option<Node>)>> {
        let records = turn.others.iter().chain([&self.record]);
        let episodes = records.flat_map(|record| record.status.attempts());
        let first_raise = episodes
            .filter(|episode| episode.admitted_for.is_some())
            .filter_map(|episode| episode.started_at)
            .min();
        let unclaimed = group
            .members
            .iter()
            .filter(|member| member.lifecycle.is_capacity() && !claims.is_claimed(&member.id));
        let ids: Vec<_> = unclaimed.map(|member| member.id.clone()).collect();
        let mut instances = self.engine.cloud.instances(&ids).await?;
        instances.retain(|instance| first_raise.is_some_and(|at| instance.launched_at + seconds(2) >= at));
        let youngest =
            instances.iter().max_by_key(|instance| (claims.is_free(&instance.id), instance.launched_at));
        let Some(instance) = youngest else { return Ok(None) };
        let names = instance.id.usual_node_names(Some(instance));
        Ok(Some((instance.id.clone(), self.engine.cluster.find_node(&instance.id, &names).await?)))
    }

    /// The debt then outlives this episode, and the next one pays it with this instance.
    pub(super) fn become_surplus(&mut self) {
        let now = self.now();
        let cause = Cause::new(CauseKind::Surplus, now.as_millisecond().to_string(), now);
        self.status_mut().add_cause(cause.with_detail("launched for another instance"), now);
        self.change_capacity(|capacity| (capacity.replacement, capacity.replacement_node) = (None, None));
    }
}

//! Finding the node that a raise has brought.

use std::collections::BTreeSet;

use offramp_core::{
    InstanceId,
    account::Group,
    blocker::{Blocker, Reason, Step},
    marks::Mark,
    objects::{Node, Resources},
    policy::Rules,
    record::{Capacity, EntryKind},
    seconds,
};

use super::{Pass, Wait, claims::Claims, node::change_marks};
use crate::{Members, Result};

impl Pass<'_> {
    pub(super) async fn await_replacement(
        &mut self,
        capacity: &Capacity,
        rules: &Rules,
    ) -> Result<Option<Wait>> {
        let old = self.node()?.cloned();
        if let Some(name) = &capacity.replacement_node {
            let node = self.engine.cluster.node(name).await?;
            match node.filter(|node| {
                node.instance == capacity.replacement && node.is_initialized_like(old.as_ref())
            }) {
                Some(node) => {
                    change_marks(&*self.engine.cluster, node, |marks| marks.extend([Mark::NoScaleDown]))
                        .await?;
                    return Ok(None);
                }
                None => {
                    self.unmark_replacement().await?;
                    self.change_capacity(|capacity| {
                        (capacity.replacement, capacity.replacement_node) = (None, None)
                    });
                    return Ok(Some(Wait::Again));
                }
            }
        }
        let Some(group) = self.read_group(&capacity.group, Members::With).await? else {
            return Ok(Some(Wait::Again));
        };
        let limit = capacity.changed_at + rules.replace.join_timeout.0;
        let may_list = self.is_first_look_this_minute() || self.now() >= limit;
        let mut ready = self.new_members(&group, capacity, may_list).await?;
        let has_launched = !ready.is_empty();
        ready.retain(|(id, node)| {
            let in_service =
                group.members.iter().any(|member| member.id == *id && member.lifecycle.in_service());
            in_service && node.as_ref().is_some_and(|node| node.is_initialized_like(old.as_ref()))
        });
        let wanted = if ready.is_empty() { Resources::new() } else { self.extended_requests().await? };
        let lacking = ready.iter().find_map(|(_, node)| node.as_ref()?.lacks(&wanted));
        ready.retain(|(_, node)| node.as_ref().is_some_and(|node| node.lacks(&wanted).is_none()));
        if !ready.is_empty() {
            let turn = match self.take_turn(&capacity.group).await? {
                Ok(turn) => turn,
                Err(wait) => return Ok(Some(wait)),
            };
            let claims = Claims::against(capacity, None, &turn.others);
            let free = ready
                .into_iter()
                .find(|(id, _)| claims.is_free(id))
                .and_then(|(id, node)| Some((id, node?.name)));
            if let Some((id, name)) = &free {
                self.change_capacity(|c| {
                    (c.replacement, c.replacement_node) = (Some(id.clone()), Some(name.clone()))
                });
                self.note(EntryKind::ReplacementReady, format!("the replacement {name} ({id}) is Ready"));
            }
            if self.end_turn(turn, Ok(free.is_some())).await? {
                return Ok(Some(Wait::Again));
            }
        }
        let state = match lacking {
            Some(resource) => format!("the new node does not offer {resource}"),
            None if has_launched => "an instance has launched, but is no Ready, schedulable node".to_owned(),
            None => "no instance has launched".to_owned(),
        };
        if self.now() < limit {
            return Ok(Some(self.wait_for_in(
                Blocker::new(Reason::ReplacementJoining).about(state).then(Step::GiveUp, limit),
                seconds(5).max(self.now().duration_since(capacity.changed_at) / 4).min(seconds(15)),
            )));
        }
        let activities = self.engine.cloud.activities(&capacity.group).await.unwrap_or_default();
        let failure = activities
            .into_iter()
            .filter(|a| a.started_at + seconds(60) >= capacity.changed_at)
            .find_map(|a| a.failure);
        let because = failure.map(|failure| format!(" ({failure})")).unwrap_or_default();
        self.status_mut().join_failed = true;
        Ok(Some(
            self.give_up(&format!("no replacement within {}: {state}{because}", rules.replace.join_timeout)),
        ))
    }

    /// The most of each extended resource that one of this node's pods asks for.
    async fn extended_requests(&self) -> Result<Resources> {
        let Some(node) = self.node()?.filter(|node| node.extended_resources().next().is_some()) else {
            return Ok(Resources::new());
        };
        let pods = self.engine.cluster.pods_on(&node.name).await?.items;
        let most = |name: &String| {
            let requests =
                pods.iter().filter(|pod| pod.must_leave()).filter_map(|pod| pod.placement.requests.get(name));
            Some((name.clone(), *requests.max()?))
        };
        Ok(node.extended_resources().filter_map(most).collect())
    }

    /// The members that came after the raise, each with its node. Without `may_list`, a node that has an
    /// unusual name is missed.
    pub(super) async fn new_members(
        &self,
        group: &Group,
        capacity: &Capacity,
        may_list: bool,
    ) -> Result<Vec<(InstanceId, Option<Node>)>> {
        let known: BTreeSet<_> = capacity.known.iter().chain([self.id()]).collect();
        let new = group
            .members
            .iter()
            .filter(|member| member.lifecycle.is_capacity() && !known.contains(&member.id));
        let ids: Vec<_> = new.map(|member| member.id.clone()).collect();
        let instances = self.engine.cloud.instances(&ids).await?;
        let mut members = Vec::new();
        for id in ids {
            let names = id.usual_node_names(instances.iter().find(|instance| instance.id == id));
            let node = self.node_by_name(&id, &names).await?;
            members.push((id, node));
        }
        if may_list && members.iter().any(|(_, node)| !node.as_ref().is_some_and(Node::is_ready)) {
            let nodes = self.engine.cluster.nodes(None).await?;
            for (id, node) in &mut members {
                *node = nodes
                    .iter()
                    .filter(|node| node.instance.as_ref() == Some(id))
                    .max_by_key(|node| node.liveness())
                    .cloned();
            }
        }
        Ok(members)
    }
}

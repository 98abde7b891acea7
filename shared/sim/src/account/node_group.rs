//! EKS's managed node groups, and its update of one: new nodes first, then all old ones cordoned, then one drain after
//! another. The account knows no Nodes, so whoever joins it to a cluster does each [`EksDuty`].

use offramp_core::{
    InstanceId, SignedDuration, Timestamp,
    aws::{LaunchSource, NodeGroup, NodeGroupVersions, UpdateRequest, UpdateState},
    minutes,
};

use super::{AccountState, AwsError, Machine, NodeGroupSettings, ScalingGroup, Stage};
use crate::Actor;

/// What EKS knows beside the Auto Scaling groups.
#[derive(Debug, Clone)]
pub struct Eks {
    pub cluster_version: String,
    /// The release that AWS recommends at that version, for every AMI type.
    pub recommended_release: String,
    /// How long new nodes have to be Ready, and a node's pods to leave.
    pub patience: SignedDuration,
    /// The time from a drain's end to the termination.
    pub pause: SignedDuration,
    /// A failed update leaves the group at its new versions. AWS does not say whether it does.
    pub keeps_failed_versions: bool,
    /// A repeated token is not recognised. AWS does not say for how long it is.
    pub forgets_tokens: bool,
    /// Every update, oldest first.
    pub updates: Vec<Update>,
}

impl Default for Eks {
    fn default() -> Self {
        let NodeGroupSettings { version, release, .. } = NodeGroupSettings::default();
        Self {
            cluster_version: version,
            recommended_release: release,
            patience: minutes(15),
            pause: minutes(1),
            keeps_failed_versions: false,
            forgets_tokens: false,
            updates: Vec::new(),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Update {
    pub id: String,
    /// The Auto Scaling group.
    pub group: String,
    pub request: UpdateRequest,
    pub force: bool,
    pub state: UpdateState,
    phase: Phase,
    /// When the phase began.
    since: Timestamp,
    /// By how much the desired capacity is still raised, and by how much the maximum.
    raised: (u32, u32),
    before: (NodeGroupSettings, Option<LaunchSource>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Phase {
    /// It waits for the new nodes, at first and after each termination.
    Launching,
    Draining(InstanceId),
    Drained(InstanceId),
    /// It has failed, and these nodes are still cordoned.
    Releasing(Vec<InstanceId>),
    Over,
}

/// What an update needs of the cluster. [`AccountState::finish_duty`] says that it is done.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EksDuty {
    /// Is done once these have Ready Nodes.
    AwaitReady(Vec<InstanceId>),
    /// Cordons all that are `old`, and evicts the pods of `next`. Is done once those have gone.
    Drain {
        old: Vec<InstanceId>,
        next: InstanceId,
    },
    Uncordon(Vec<InstanceId>),
}

fn refusal(code: &'static str, message: &str) -> AwsError {
    AwsError { code, message: message.into() }
}

impl AccountState {
    /// Returns the Auto Scaling group behind a managed node group.
    pub fn behind_node_group(&self, name: &str) -> Option<&ScalingGroup> {
        self.groups.values().find(|it| it.node_group.as_deref().or(it.group.node_group()) == Some(name))
    }

    pub fn describe_node_group(&self, name: &str) -> Option<NodeGroup> {
        let group = self.behind_node_group(name)?;
        let NodeGroupSettings { ami_type, version, release, template } = group.node_group_settings.clone();
        Some(NodeGroup {
            name: name.into(),
            is_busy: group.updating || group.group.deleting,
            recommended_release: (ami_type != "CUSTOM").then(|| self.eks.recommended_release.clone()),
            ami_type,
            version,
            release,
            template: template.and_then(|(id, version)| Some((self.templates.get(&id)?.clone(), version))),
            cluster_version: self.eks.cluster_version.clone(),
            cluster_is_updating: false,
        })
    }

    /// Upgrades the control plane, which outdates every managed node group.
    pub fn upgrade_cluster(&mut self, version: &str) {
        (self.eks.cluster_version, self.eks.recommended_release) =
            (version.into(), format!("{version}.1-20260220"));
    }

    /// Returns the update that this request has started before, if EKS recognises its token.
    pub fn update_with_token(&self, token: &str) -> Option<&Update> {
        self.eks.updates.iter().find(|it| it.request.client_token == token && !self.eks.forgets_tokens)
    }

    pub fn update_state(&self, id: &str) -> Result<UpdateState, AwsError> {
        let update = self.eks.updates.iter().find(|update| update.id == id);
        update
            .map(|it| it.state.clone())
            .ok_or_else(|| refusal("ResourceNotFoundException", "No update found"))
    }

    /// Returns the settings after an update to these versions, or why EKS refuses them.
    fn settings_for(
        &self,
        now: &NodeGroupSettings,
        to: &NodeGroupVersions,
    ) -> Result<NodeGroupSettings, AwsError> {
        let invalid = |message| Err(refusal("InvalidParameterException", message));
        let mut settings = now.clone();
        match (&to.version, &to.release_version) {
            (None, None) if now.ami_type == "CUSTOM" => {}
            _ if now.ami_type == "CUSTOM" => return invalid("A custom AMI takes no version and no release"),
            (Some(version), Some(release))
                if release.starts_with(version) && *version <= self.eks.cluster_version =>
            {
                if *release < now.release {
                    return invalid("The release is earlier than the node group's");
                }
                (settings.version, settings.release) = (version.clone(), release.clone());
            }
            _ => return invalid("The version or the release is not valid"),
        }
        match (to.launch_template_id.as_ref().zip(to.launch_template_version), &mut settings.template) {
            (None, _) => {}
            (Some((asked, version)), Some((id, used))) if asked == id => *used = version,
            _ => return invalid("The node group was not created with this launch template"),
        }
        Ok(settings)
    }

    /// Starts an update, as `UpdateNodegroupVersion` does, and returns its id.
    pub fn start_update(&mut self, request: &UpdateRequest, force: bool) -> Result<String, AwsError> {
        if !(33..=126).contains(&request.client_token.len()) {
            return Err(refusal("InvalidParameterException", "The token must have 33 to 126 characters"));
        }
        if let Some(earlier) = self.update_with_token(&request.client_token) {
            return Ok(earlier.id.clone());
        }
        let found = self.behind_node_group(&request.node_group);
        let mut scaling =
            found.cloned().ok_or_else(|| refusal("ResourceNotFoundException", "No node group found"))?;
        if scaling.updating || scaling.group.deleting {
            return Err(refusal("ResourceInUseException", "The node group is not in the ACTIVE state"));
        }
        let (name, settings) =
            (scaling.group.name.clone(), self.settings_for(&scaling.node_group_settings, &request.to)?);
        let before = (scaling.node_group_settings.clone(), self.current_launch(&name));
        scaling.group.launch.clone_from(&before.1);
        if let Some(LaunchSource::Template { id, version, .. }) = &mut scaling.group.launch
            && let Some(template) = self.templates.get_mut(id).filter(|_| settings != before.0)
        {
            template.latest_version += 1;
            *version = template.latest_version.to_string();
        }
        let extra = scaling.group.desired.min(scaling.zones.len() as u32);
        (scaling.group.desired, scaling.group.max) =
            (scaling.group.desired + extra, scaling.group.max + extra);
        (scaling.updating, scaling.node_group_settings) = (true, settings);
        self.groups.insert(name.clone(), scaling);
        let (id, since) = (self.next_uuid(), self.now());
        self.journal.note(since, Actor::Eks, None, format_args!("updates group {name} to {}", request.to));
        self.eks.updates.push(Update {
            id: id.clone(),
            group: name,
            request: request.clone(),
            force,
            state: UpdateState::InProgress,
            phase: Phase::Launching,
            since,
            raised: (extra, extra),
            before,
        });
        Ok(id)
    }

    /// Returns the group's members in service: those that are outdated, and the others.
    fn old_and_new(&self, group: &str) -> (Vec<InstanceId>, Vec<InstanceId>) {
        let launch = self.current_launch(group);
        let (old, new): (Vec<_>, Vec<_>) = (self.members_of(group))
            .filter(|machine| machine.stage() == Some(Stage::InService))
            .partition(|machine| machine.membership.as_ref().is_some_and(|it| it.launch != launch));
        let ids = |machines: Vec<&Machine>| machines.into_iter().map(|it| it.instance.id.clone()).collect();
        (ids(old), ids(new))
    }

    /// Returns what each update needs now, by the update's id.
    pub fn eks_duties(&self) -> Vec<(String, EksDuty)> {
        let duty = |update: &Update| {
            let members = || self.old_and_new(&update.group);
            let duty = match &update.phase {
                Phase::Launching => {
                    let ((old, new), desired) = (members(), self.groups.get(&update.group)?.group.desired);
                    (old.len() + new.len() >= desired as usize).then_some(EksDuty::AwaitReady(new))?
                }
                Phase::Draining(next) => EksDuty::Drain { old: members().0, next: next.clone() },
                Phase::Releasing(cordoned) => EksDuty::Uncordon(cordoned.clone()),
                Phase::Drained(_) | Phase::Over => return None,
            };
            Some((update.id.clone(), duty))
        };
        self.eks.updates.iter().filter_map(duty).collect()
    }

    /// Takes the update to its next phase, unless it has gone on from this duty meanwhile.
    pub fn finish_duty(&mut self, id: &str, duty: &EksDuty) {
        let is_due = self.eks_duties().iter().any(|(other, due)| other == id && due == duty);
        let Some(index) = self.eks.updates.iter().position(|update| update.id == id && is_due) else {
            return;
        };
        match (duty, self.old_and_new(&self.eks.updates[index].group).0.pop()) {
            (EksDuty::AwaitReady(_), Some(next)) => self.enter(index, Phase::Draining(next)),
            (EksDuty::AwaitReady(_), None) => self.end_update(index, UpdateState::Successful),
            (EksDuty::Drain { next, .. }, _) => self.enter(index, Phase::Drained(next.clone())),
            (EksDuty::Uncordon(_), _) => self.enter(index, Phase::Over),
        }
    }

    fn enter(&mut self, index: usize, phase: Phase) {
        (self.eks.updates[index].phase, self.eks.updates[index].since) = (phase, self.now());
    }

    fn end_update(&mut self, index: usize, state: UpdateState) {
        let Update { group: name, raised: (desired, max), before, .. } = self.eks.updates[index].clone();
        let (old, has_failed) = (self.old_and_new(&name).0, state != UpdateState::Successful);
        if let Some(scaling) = self.groups.get_mut(&name) {
            let group = &mut scaling.group;
            // AWS does not say what sizes a failure leaves. A scale-in here would take the node that could not be drained.
            if !has_failed {
                group.desired = group.desired.saturating_sub(desired).max(group.min);
                group.max = group.max.saturating_sub(max).max(group.desired);
            }
            scaling.updating = false;
            if has_failed && !self.eks.keeps_failed_versions {
                (scaling.node_group_settings, group.launch) = before;
            }
        }
        self.journal.note(self.now(), Actor::Eks, None, format_args!("the update of {name} ends: {state:?}"));
        self.eks.updates[index].state = state;
        self.enter(index, if has_failed { Phase::Releasing(old) } else { Phase::Over });
    }

    /// Terminates a drained node. The last ones are not replaced, since the first new nodes have taken their place.
    fn terminate_drained(&mut self, index: usize, id: &InstanceId) {
        let update = &self.eks.updates[index];
        let old = self.old_and_new(&update.group).0;
        let shrinks = old.len() <= update.raised.0 as usize;
        if old.contains(id) && shrinks && self.terminate_member(id, true).is_ok() {
            self.eks.updates[index].raised.0 -= 1;
        } else if old.contains(id) {
            let _ = self.terminate_member(id, false);
        }
        self.enter(index, Phase::Launching);
    }

    pub(super) fn step_updates(&mut self) -> bool {
        for index in 0..self.eks.updates.len() {
            let Update { phase, since, group, .. } = &self.eks.updates[index];
            let is_after = |time| self.timer.reached(*since + time);
            let error = match phase.clone() {
                Phase::Releasing(_) | Phase::Over => continue,
                _ if self.groups.get(group).is_none_or(|it| it.group.deleting) => {
                    "Unknown: The node group is being deleted".to_owned()
                }
                Phase::Drained(id) if is_after(self.eks.pause) => {
                    self.terminate_drained(index, &id);
                    return true;
                }
                Phase::Draining(id) if is_after(self.eks.patience) => {
                    format!("PodEvictionFailure: Reached max retries while trying to evict pods from {id}")
                }
                Phase::Launching if is_after(self.eks.patience) => {
                    "NodeCreationFailure: New nodes are not joining the node group".to_owned()
                }
                _ => continue,
            };
            self.end_update(index, UpdateState::Failed(vec![error]));
            return true;
        }
        false
    }
}

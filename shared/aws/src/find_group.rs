//! Finds the group that a person means.

use offramp_core::{
    aws::{
        Group,
        ownership::{Scope, TagMatch},
    },
    text,
};
use offramp_engine::{ApiError, ApiErrorKind, Members, Result};

use crate::Account;

impl Account {
    /// Returns the Auto Scaling group of this name, or else the one behind the managed node group of this name.
    pub async fn look_for_group(&self, name: &str, cluster: Option<&str>) -> Result<Option<Group>> {
        let mut found = self.groups_named(&[name.to_owned()], Members::With).await?;
        if found.is_empty() {
            found = self.groups_behind(name, cluster).await?;
        }
        if found.len() > 1 {
            let names = text::some_of(found.iter().map(|group| &group.name));
            let message = format!("{name:?} could mean {names}; give the Auto Scaling group's name");
            return Err(ApiError::cloud(ApiErrorKind::Refused, message));
        }
        Ok(found.pop())
    }

    /// The same, for a group that has to exist.
    pub async fn find_group(&self, name: &str, cluster: Option<&str>) -> Result<Group> {
        self.look_for_group(name, cluster).await?.ok_or_else(|| {
            let of_cluster = cluster.map(|cluster| format!(" of {cluster}")).unwrap_or_default();
            let message = format!(
                "{} has no Auto Scaling group and no managed node group{of_cluster} named {name:?}; \
                 check the name, the region and the account",
                self.region()
            );
            ApiError::cloud(ApiErrorKind::Refused, message)
        })
    }

    async fn groups_behind(&self, node_group: &str, cluster: Option<&str>) -> Result<Vec<Group>> {
        let tag = TagMatch { key: "eks:nodegroup-name".into(), value: Some(node_group.into()) };
        let mut tagged = self.groups_tagged(&tag).await?;
        let Some(cluster) = cluster else { return Ok(tagged) };
        tagged.retain(|group| Scope::of(cluster).is_of_cluster(&group.tags));
        if !tagged.is_empty() {
            return Ok(tagged);
        }
        // EKS does not guarantee the tags.
        let resources = self.node_group(cluster, node_group).await?.and_then(|found| found.resources);
        let groups = resources.and_then(|resources| resources.auto_scaling_groups).unwrap_or_default();
        let names: Vec<_> = groups.into_iter().filter_map(|group| group.name).collect();
        self.groups_named(&names, Members::With).await
    }
}

//! The plan for a managed node group that EKS is to update.

use offramp_aws::preflight::Role;
use offramp_core::{
    InstanceId, Timestamp,
    aws::{Group, NodeGroup, ownership::MANAGED_TAG},
    fleet::UpdateCheck,
    kubernetes::{NODE_GROUP_LABEL, Node, ObjectName},
    policy::Rules,
    pool::Launcher,
    record::blocker::Blocker,
    roll::{EksUpdate, Roll, RollSpec},
    text::{count, printable, some_of},
};
use offramp_engine::{Cloud, Cluster, read_update_check};
use serde::Serialize;

use crate::{
    connection::{
        Session, Site,
        installation::Installation,
        pools::{PoolReading, nodes_of},
    },
    terminal::{Line, Page, Terminal, Tone},
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct UpdatePlan {
    /// The versions that the group is to have. Absent if AWS could not be asked.
    pub target: Option<String>,
    pub is_up_to_date: bool,
    pub reason: Option<String>,
    pub instances: Vec<InstanceId>,
    /// What would hold the update now.
    pub blockers: Vec<Blocker>,
    /// The pods that a PDB pins, and that get a successor.
    pub pinned: Vec<ObjectName>,
    #[serde(skip)]
    pub refusal: Option<String>,
}

impl UpdatePlan {
    /// Returns the plan if the Roll is one that EKS would carry out. Whatever the caller cannot read is left to the
    /// functions.
    pub async fn of(
        session: &Session,
        spec: &RollSpec,
        source: Option<&PoolReading>,
        (nodes, rules): (&[Node], &Rules),
        terminal: &Terminal,
    ) -> Option<Self> {
        let (leaving, group) = (nodes_of(&spec.pool(), source, nodes), source.and_then(PoolReading::group));
        let labelled = leaving.iter().find_map(|node| node.labels.get(NODE_GROUP_LABEL)).map(String::as_str);
        let name = group.and_then(Group::node_group).or(labelled).filter(|_| spec.to.is_none())?;
        let mut plan = Self { refusal: spec.why_not_by_eks(name), ..Self::default() };
        if let Some((group, (account, cluster))) = group.zip(session.account().await.ok())
            // A kubeconfig's context need not name its cluster.
            && let Some(cluster) = cluster.or(group.tags.get(MANAGED_TAG).map(String::as_str))
        {
            let site = Site { name: cluster.to_owned(), account };
            let cloud = site.cloud();
            match futures::try_join!(cloud.node_group(name), session.cluster.rolls()) {
                Ok((found, rolls)) => found.iter().for_each(|found| plan.aim(spec, found, group, &rolls)),
                Err(error) => terminal.warn(format!("cannot ask AWS about the versions of {name}: {error}")),
            }
            if !plan.is_up_to_date && is_switched_off(&site).await {
                plan.refusal = Launcher::Group(group, &[]).why_no_roll(false);
            }
        }
        if plan.is_up_to_date || plan.refusal.is_some() {
            return Some(plan);
        }
        let ruled = leaving.into_iter().map(|node| (node, rules)).collect();
        let mut check = UpdateCheck { nodes: ruled, all_nodes: nodes, ..UpdateCheck::default() };
        match read_update_check(&session.cluster, &mut check).await {
            Ok(()) => {
                let outlook = check.outlook(Timestamp::now(), Timestamp::now());
                (plan.blockers, plan.pinned) = (outlook.blockers, outlook.pinned);
            }
            Err(error) => {
                terminal.warn(format!("cannot check the pods of {name}, which the Roll will: {error}"))
            }
        }
        Some(plan)
    }

    fn aim(&mut self, spec: &RollSpec, node_group: &NodeGroup, group: &Group, rolls: &[Roll]) {
        match spec.update_of(node_group, group, rolls) {
            Ok(Some(outdated)) => {
                (self.target, self.reason) =
                    (Some(printable(&outdated.to.to_string())), Some(outdated.reason));
                self.instances = outdated.instances;
            }
            Ok(None) => {
                (self.target, self.is_up_to_date) =
                    (Some(printable(&node_group.versions().to_string())), true);
            }
            Err(why) => self.refusal = Some(why),
        }
    }

    pub fn draw(&self, page: &mut Page, name: Line) {
        let Some(target) = &self.target else {
            page.text(name.join("have EKS update it, if it is outdated"));
            page.hang(
                "  ",
                "With your access the versions cannot be shown here. It needs the stack's NodeGroupUpdates.",
            );
            return self.draw_outlook(page);
        };
        if self.is_up_to_date {
            page.text(name.join(format!("up to date, with {target}")));
            return;
        }
        page.text(name.join(format!("have EKS replace {}", count(self.instances.len(), "instance"))));
        page.hang(Line::toned(Tone::Faint, "  To    "), target);
        self.reason.iter().for_each(|reason| _ = page.hang(Line::toned(Tone::Faint, "  Why   "), reason));
        self.draw_outlook(page);
    }

    fn draw_outlook(&self, page: &mut Page) {
        if !self.pinned.is_empty() {
            let pods = printable(&some_of(&self.pinned));
            page.hang(Line::toned(Tone::Faint, "  PDBs  "), format!("Offramp starts successors for {pods}"));
        }
        for blocker in &self.blockers {
            page.hang(Line::toned(Tone::Bad, "  Waits "), blocker.to_string());
        }
        let warning = format!("{}. For stages and a way back, use --to.", EksUpdate::CANNOT_BE_STOPPED);
        page.gap().hang("  ", Line::toned(Tone::Warning, warning));
    }
}

/// Whether the sweeper is known to lack `NodeGroupUpdates`.
async fn is_switched_off(site: &Site) -> bool {
    let installation = Installation::find(site).await.ok().flatten();
    let sweeper = installation.as_ref().and_then(|it| it.function(Role::Sweeper));
    sweeper.is_some_and(|it| !it.setting("OFFRAMP_NODE_GROUP_UPDATES").eq_ignore_ascii_case("true"))
}

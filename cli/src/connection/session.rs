//! Which cluster a command talks to.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use anyhow::Result;
use futures::TryFutureExt;
use offramp_cluster::{KubeCluster, KubeconfigConnector};
use offramp_core::{
    InstanceId,
    kubernetes::{Node, Pod, live_nodes},
    policy::{Policy, pause::Pause},
    record::Retirement,
};
use offramp_engine::{ApiError, ApiErrorKind, Cloud, Cluster, Members};
use tokio::sync::OnceCell;

use super::errors::FORBIDDEN;
use crate::{
    check::GroupInventory,
    exit::Problem,
    input::names::{full_node_name, names_of, no_such_node},
    terminal::Terminal,
    views::unreadable::Unreadable,
};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The kubeconfig file [default: $KUBECONFIG or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,

    /// Reach this EKS cluster with your AWS credentials, in place of a kubeconfig
    #[arg(long, value_name = "NAME", value_parser = crate::input::names::cluster_name, conflicts_with_all = ["kubeconfig", "context"])]
    cluster: Option<String>,

    /// The AWS region [default: the context's, or as for the AWS CLI]
    #[arg(long)]
    region: Option<String>,

    /// The AWS profile [default: as for the AWS CLI]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
}

pub struct Session {
    pub cluster: KubeCluster,
    /// The context or the EKS cluster, so that people see where a change goes.
    pub name: String,
    connection: Connection,
    /// The AWS account. Signing in may prompt the user, so it happens once.
    account: OnceCell<offramp_engine::Result<Arc<offramp_aws::Account>>>,
    nodes: OnceCell<Vec<Node>>,
    pods: OnceCell<Vec<Pod>>,
}

/// What a person named on the command line.
pub struct NamedInstance {
    /// The instance id. Absent for a node that is no EC2 instance.
    pub instance: Option<InstanceId>,
    pub node: Option<Node>,
    pub record: Option<Retirement>,
}

impl Connection {
    pub async fn open(&self) -> Result<Session> {
        if let Some(name) = &self.cluster {
            let account = offramp_aws::Account::sign_in(self.region.clone(), self.profile.clone()).await;
            let account = account.map_err(ApiError::from)?;
            let session =
                self.session(name.clone(), Arc::new(offramp_aws::EksConnector::new(account.clone(), name)));
            return Ok(Session { account: Ok(account).into(), ..session });
        }
        let connector = KubeconfigConnector::load(self.kubeconfig.as_deref(), self.context.as_deref())
            .await
            .map_err(|error| {
                Problem::misuse(
                    error.message,
                    "choose a cluster with --kubeconfig and --context, as for kubectl",
                )
            })?;
        Ok(self.session(connector.context().to_owned(), Arc::new(connector)))
    }

    fn session(&self, name: String, connector: Arc<dyn offramp_cluster::Connector>) -> Session {
        Session {
            cluster: KubeCluster::new(connector),
            name,
            connection: self.clone(),
            account: OnceCell::new(),
            nodes: OnceCell::new(),
            pods: OnceCell::new(),
        }
    }
}

impl Session {
    /// Returns the nodes as this command first listed them. A large cluster takes seconds to list.
    pub async fn nodes(&self) -> offramp_engine::Result<&[Node]> {
        Ok(self.nodes.get_or_try_init(|| self.cluster.nodes(None)).await?)
    }

    /// The same for all pods.
    pub async fn pods(&self) -> offramp_engine::Result<&[Pod]> {
        Ok(self.pods.get_or_try_init(|| self.cluster.all_pods()).await?)
    }

    /// Returns the AWS account and, where it is known, the cluster's name in EKS.
    pub async fn account(&self) -> offramp_engine::Result<(Arc<offramp_aws::Account>, Option<&str>)> {
        // `aws eks update-kubeconfig` names a context after the cluster's ARN.
        let (region, cluster) = match self.name.split(':').collect::<Vec<_>>()[..] {
            ["arn", _, "eks", region, _, resource] => {
                (Some(region.to_owned()), resource.strip_prefix("cluster/"))
            }
            _ => (None, self.connection.cluster.as_deref()),
        };
        let Connection { region: selected, profile, .. } = self.connection.clone();
        let account = self
            .account
            .get_or_init(|| offramp_aws::Account::sign_in(selected.or(region), profile).err_into());
        Ok((account.await.clone()?, cluster))
    }

    /// Reads these instances and their groups. Many people have no AWS access, so a failure is only noted.
    pub async fn inventory(&self, ids: &[InstanceId]) -> GroupInventory {
        let read = async {
            let (account, cluster) = self.account().await?;
            let cloud = offramp_aws::AwsCloud::new(account, cluster.unwrap_or_default());
            let instances = cloud.instances(ids).await?;
            let names: BTreeSet<_> =
                instances.iter().filter_map(|it| it.group().map(str::to_owned)).collect();
            let groups = cloud.groups(&Vec::from_iter(names), Members::With).await?;
            Ok::<_, ApiError>(GroupInventory::new(instances, groups))
        };
        read.await.unwrap_or_else(|error| GroupInventory::unread(error.message))
    }

    /// Reads the nodes' instances and groups from AWS, but only if the policy depends on them.
    pub async fn inventory_for_overrides(&self, policy: &Policy, nodes: &[&Node]) -> GroupInventory {
        if !policy.varies_by_group() {
            return GroupInventory::default();
        }
        self.inventory(&nodes.iter().filter_map(|node| node.instance.clone()).collect::<Vec<_>>()).await
    }

    /// Returns the policy, the default if Offramp is not installed, or `None` if the caller may not read it.
    pub async fn visible_policy(&self, terminal: &Terminal) -> Result<Option<Policy>> {
        match self.cluster.policy().await {
            Err(error) if error.kind == ApiErrorKind::Refused => {
                if !self.cluster.is_installed().await? {
                    return Ok(Some(Policy::default()));
                }
                terminal.warn(format!("going by the default policy: {error}"));
                Ok(None)
            }
            result => Ok(Some(result?)),
        }
    }

    /// Returns the Pauses. If the caller may not list them, it warns that one may be missed and returns none.
    pub async fn pauses_or_none(&self, terminal: &Terminal) -> offramp_engine::Result<Vec<Pause>> {
        match self.cluster.pauses().await {
            Err(error) if error.status == FORBIDDEN => {
                terminal.warn(
                    "a Pause may hold these nodes, as you may not list pauses; ask for the role offramp-viewer",
                );
                Ok(Vec::new())
            }
            pauses => pauses,
        }
    }

    pub async fn require_installed(&self) -> Result<()> {
        if self.cluster.is_installed().await? {
            return Ok(());
        }
        let cause = format!("Offramp is not installed in {}", self.name);
        Err(Problem::failure(
            cause,
            "run `offramp manifest | kubectl apply -f -`, or choose another --context",
        )
        .into())
    }

    /// Finds a node or instance, and fails if its record is unreadable. Commands that write the record use this.
    pub async fn readable_target(&self, name: &str) -> Result<NamedInstance> {
        let target = self.target(name).await?;
        match target.record.as_ref().and_then(Unreadable::retirement) {
            Some(unreadable) => Err(Problem::from(unreadable).into()),
            None => Ok(target),
        }
    }

    /// Returns the instance's record, even an unreadable one, which only a list can tell from a failed read.
    pub async fn record(&self, instance: &InstanceId) -> offramp_engine::Result<Option<Retirement>> {
        let error = match self.cluster.retirement(instance).await {
            Err(error) => error,
            record => return record,
        };
        let mut listed = self.cluster.retirements().await.into_iter().flatten();
        listed.find(|record| record.instance == *instance).map(Some).ok_or(error)
    }

    /// Finds a node or instance, also one that is gone and has only its record left.
    pub async fn target(&self, name: &str) -> Result<NamedInstance> {
        self.require_installed().await?;
        let (mut instance, mut named) = (name.parse::<InstanceId>().ok(), self.cluster.node(name).await?);
        if instance.is_none() && named.is_none() {
            let (nodes, records) = futures::try_join!(self.nodes(), self.cluster.retirements())?;
            let recorded = records.iter().filter_map(|record| record.status.node.as_deref());
            let name = full_node_name(name, nodes.iter().flat_map(names_of).chain(recorded))?;
            let had_it = records.iter().filter(|record| record.status.node.as_deref() == Some(name));
            instance = had_it.max_by_key(|record| record.created_at).map(|record| record.instance.clone());
            named = nodes.iter().find(|node| node.name == name).cloned();
        }
        let instance = named.as_ref().map_or(instance, |node| node.instance.clone());
        let node = match &instance {
            // The instance is what retires, and it may have registered again under another name.
            Some(instance) => live_nodes(self.nodes().await?).remove(instance).cloned().or(named),
            None => named,
        };
        let record = match &instance {
            Some(instance) => self.record(instance).await?,
            None => None,
        };
        Ok(NamedInstance { instance, node, record })
    }

    /// Fails for an instance id that neither a node nor a record has.
    pub async fn require_known(&self, target: &NamedInstance) -> Result<()> {
        if target.is_known() {
            return Ok(());
        }
        Err(no_such_node(target.name(), self.nodes().await?.iter().flat_map(names_of)).into())
    }
}

impl NamedInstance {
    pub fn is_known(&self) -> bool {
        self.node.is_some() || self.record.is_some()
    }

    pub fn node_name(&self) -> Option<&str> {
        let recorded = || self.record.as_ref()?.status.node.as_deref();
        self.node.as_ref().map(|node| node.name.as_str()).or_else(recorded)
    }

    pub fn name(&self) -> &str {
        self.node_name().or(self.instance.as_ref().map(InstanceId::as_str)).unwrap_or_default()
    }

    pub fn group(&self) -> Option<&str> {
        let recorded = self.record.as_ref().and_then(|record| record.status.group.as_deref());
        recorded.or_else(|| crate::check::groups::names(self.node.as_ref()?).next())
    }
}

/// Returns the current time to the millisecond, so that two requests differ.
pub fn request_time() -> Result<jiff::Timestamp> {
    Ok(jiff::Timestamp::now().round(jiff::Unit::Millisecond)?)
}

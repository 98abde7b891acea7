//! A sandbox with something in it, in which a person or a test plays AWS.

mod console;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use axum::{Json, Router, routing::post};
pub use console::{run, write_settings};
use offramp_core::{InstanceId, SignedDuration, Timestamp, seconds};
use offramp_sim::account::{Interruption, LaunchData, ScalingGroup};
use serde_json::{Value, json};

use crate::{
    Sandbox,
    identity::{CLUSTER, arn},
    kubernetes::{CRASH_ON_IMAGE, READY_AFTER_MS, node_name},
    sync::{Task, lock, serve},
    workloads::App,
};

const GROUP: &str = "workers";
/// How the id of an AMI starts if `web` crashes on it.
const BAD_IMAGE: &str = "ami-0bad";
const SWEEP_PAUSE: Duration = Duration::from_secs(5);
const LOG_LINES: usize = 30;
const EKS_PAUSE: SignedDuration = seconds(5);
const HELP: &str = "\
Type here what AWS should do. GROUP is workers unless you name another.

  deploy shadow        deploy Offramp's stack in shadow mode, in which it only logs its plans
  deploy               deploy it to act
  scale N [GROUP]      set the desired capacity
  spot NODE            interrupt a spot instance
  degrade NODE         schedule its retirement in two weeks
  crash NODE           kill its kubelet
  publish [GROUP]      add a launch template version with a new AMI
  publish-bad [GROUP]  the same, with an AMI on which web's pods crash
  group NAME           add an empty Auto Scaling group to move to
  managed NAME         add an EKS managed node group that is one release behind
  log                  show the functions' latest log lines";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// The stack is not deployed, and the group has neither Offramp's tag nor its hook.
    Fresh,
    Installed,
}

pub struct Playground<'a> {
    sandbox: &'a Sandbox,
    chat: Arc<Mutex<Vec<String>>>,
    _chat_server: Task,
}

impl<'a> Playground<'a> {
    /// Adds a group of four nodes, a Deployment under a PDB, a DaemonSet and a stand-in for Slack. It applies no manifest.
    pub async fn furnish(sandbox: &'a Sandbox, start: Start) -> Result<Self> {
        sandbox.aws.stack.set_deployed(false);
        sandbox.account.edit(|account| account.eks.pause = EKS_PAUSE);
        let group = match start {
            Start::Fresh => {
                ScalingGroup::plain(GROUP, 4).tagged(&format!("kubernetes.io/cluster/{CLUSTER}"), "owned")
            }
            Start::Installed => ScalingGroup::attached(GROUP, CLUSTER, 4),
        };
        sandbox.add_group(group).await?;
        let web = App::new("web").annotated(READY_AFTER_MS, "3000").annotated(CRASH_ON_IMAGE, BAD_IMAGE);
        sandbox.api.create(web.deployment(12)).await?;
        sandbox.api.create(App::new("agent").daemon_set()).await?;
        sandbox.add_pdb(web.pdb(json!({"maxUnavailable": 1})), 12).await?;

        let chat = Arc::<Mutex<Vec<String>>>::default();
        let inbox = chat.clone();
        let receive = async move |Json(body): Json<Value>| {
            lock(&inbox).extend(body["text"].as_str().map(str::to_owned))
        };
        let (address, server) = serve(Router::new().route("/chat", post(receive))).await?;
        let parameter = arn("ssm", &format!("parameter/offramp/{CLUSTER}/webhook"));
        sandbox.aws.put_secret(&parameter, &format!("http://{address}/chat"));
        sandbox.sweeper.set("OFFRAMP_WEBHOOK_URL_FROM", &parameter);
        sandbox.sweeper.set("OFFRAMP_WEBHOOK_FORMAT", "slack");
        sandbox.sweeper.set("OFFRAMP_NODE_GROUP_UPDATES", "true");

        let playground = Self { sandbox, chat, _chat_server: server };
        if start == Start::Installed {
            playground.deploy(false).await;
        }
        Ok(playground)
    }

    /// The messages that Slack would have shown so far.
    pub fn chat(&self) -> Vec<String> {
        lock(&self.chat).clone()
    }

    /// Carries out a typed line, and returns the answer.
    pub async fn obey(&self, line: &str) -> Result<String> {
        let account = &self.sandbox.account;
        Ok(match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["deploy"] => self.deploy(false).await,
            ["deploy", "shadow"] => self.deploy(true).await,
            ["scale", count, ref group @ ..] => {
                let (group, count) = (self.group(group)?, count.parse().context("N is a whole number.")?);
                account.edit(|account| account.set_desired(group, count))?;
                format!("The desired capacity of {group} is {count}.")
            }
            ["spot", node] => {
                let id = self.instance(node)?;
                account.edit(|account| account.interrupt(&id, Interruption::Spot));
                format!("EC2 takes {id} in two minutes.")
            }
            ["degrade", node] => {
                let (ids, at) =
                    ([self.instance(node)?], Timestamp::now() + SignedDuration::from_hours(14 * 24));
                account.edit(|account| account.schedule_event(&ids, "instance-retirement", at));
                format!("EC2 retires {} in two weeks.", ids[0])
            }
            ["crash", node] => {
                self.sandbox.nodes.kill_kubelet(&self.instance(node)?);
                let delay = self.sandbox.kubelet.delays().unknown.as_secs();
                format!("The kubelet is dead. Kubernetes notices in {delay} s.")
            }
            ["publish", ref group @ ..] => self.publish(self.group(group)?, "ami-0a0a")?,
            ["publish-bad", ref group @ ..] => self.publish(self.group(group)?, BAD_IMAGE)?,
            ["group", name] => {
                self.add(ScalingGroup::attached(name, CLUSTER, 0).limited(0, 8)).await?;
                format!("The group {name} is empty. Move there with `offramp roll {GROUP} --to {name}`.")
            }
            ["managed", name] => self.add_managed(name).await?,
            ["log"] => self.log(),
            [] => String::new(),
            _ => HELP.to_owned(),
        })
    }

    async fn deploy(&self, is_shadow: bool) -> String {
        let sandbox = self.sandbox;
        sandbox.set("OFFRAMP_SHADOW", &is_shadow.to_string());
        if !sandbox.aws.stack.is_deployed() {
            sandbox.aws.stack.set_deployed(true);
            sandbox.keep_sweeping(SWEEP_PAUSE);
        }
        // So that the next command finds a sweep. One that fails, as it does before the manifest is applied, is in the log.
        let _ = sandbox.sweep().await;
        format!("Offramp is deployed{}.", if is_shadow { " in shadow mode" } else { ", and acts" })
    }

    fn publish(&self, group: &str, image_start: &str) -> Result<String> {
        let account = &self.sandbox.account;
        let is_managed = account.read(|account| account.groups[group].node_group.is_some());
        ensure!(!is_managed, "The AMIs of {group} come from EKS. Update it with `offramp roll {group}`.");
        let image = account.edit(|account| {
            let image = format!("{image_start}{:013x}", account.launch_data.len() + 1);
            account.publish_launch_data(group, LaunchData { image: Some(image.clone()), user_data: None });
            image
        });
        Ok(format!("The newest launch template version of {group} has {image}. Try `offramp roll {group}`."))
    }

    async fn add(&self, group: ScalingGroup) -> Result<()> {
        let name = &group.group.name;
        let is_plain = name.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-');
        let is_label = is_plain && name.len() <= 40 && name.trim_matches('-') == name;
        ensure!(is_label, "A name has up to 40 lowercase letters and digits, with hyphens between them.");
        ensure!(self.group(&[name]).is_err(), "There is a group called {name} already.");
        self.sandbox.add_group(group).await.map(drop)
    }

    /// Its one replica under a PDB would fail an update that EKS ran alone.
    async fn add_managed(&self, name: &str) -> Result<String> {
        let mut group = ScalingGroup::managed_by_eks(name, CLUSTER, 2);
        group.hooks.iter_mut().for_each(|hook| hook.answered_after = Some(EKS_PAUSE));
        group.node_group_settings.release = format!("{}.0-20250601", group.node_group_settings.version);
        self.add(group).await?;
        let app = App::new(&format!("{name}-api")).only_in(name);
        self.sandbox.api.create(app.deployment(1)).await?;
        self.sandbox.add_pdb(app.pdb(json!({"minAvailable": 1})), 1).await?;
        Ok(format!(
            "{}\n\nIt runs {}, a single replica that its PDB never lets go. Update it with `offramp roll {name}`.",
            self.members(name),
            app.name()
        ))
    }

    /// Leaves out the metrics and each sweep's summary. Every other line starts with its time.
    fn log(&self) -> String {
        let mut lines = self.sandbox.functions().map(|function| function.log()).concat();
        lines.retain(|line| !line.contains("\"_aws\":") && !line.contains(r#""message":"sweep""#));
        lines.sort();
        lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
    }

    fn members(&self, group: &str) -> String {
        let rows: String = self.sandbox.account.read(|account| {
            account
                .members_of(group)
                .map(|it| format!("\n  {}  {}", it.instance.id, node_name(&it.instance)))
                .collect()
        });
        format!("The group {group} has:\n{rows}")
    }

    fn group<'n>(&self, words: &[&'n str]) -> Result<&'n str> {
        ensure!(words.len() <= 1, "Name one group.");
        let name = words.first().copied().unwrap_or(GROUP);
        ensure!(
            self.sandbox.account.read(|it| it.groups.contains_key(name)),
            "There is no group called {name}."
        );
        Ok(name)
    }

    /// Finds a running instance by its id, or by its node's name with or without the domain.
    fn instance(&self, name: &str) -> Result<InstanceId> {
        let found = self.sandbox.account.read(|account| {
            let mut running = account.machines.values().map(|it| &it.instance).filter(|it| it.state.is_up());
            let is_named = |node: &str| node == name || node.split('.').next() == Some(name);
            running.find(|it| it.id.as_str() == name || is_named(node_name(it))).map(|it| it.id.clone())
        });
        found.with_context(|| format!("No instance called {name} is running. See `kubectl get nodes`."))
    }
}

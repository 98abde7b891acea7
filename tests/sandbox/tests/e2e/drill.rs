//! `offramp drill`.

use anyhow::{Context, Result, ensure};
use offramp_core::{InstanceId, Timestamp, aws::Transition, minutes};
use offramp_sandbox::{
    RETIREMENTS, Sandbox,
    identity::{ACCOUNT_ID, CLUSTER},
    kubernetes::User,
    sync::{PATIENCE, until},
    workloads::{App, PODS, name_of},
};
use offramp_sim::account::{Hook, LaunchData, ScalingGroup};
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::harness::{SWEEP_PAUSE, assert_names, scenario};

const COPY: &str = "offramp-drill-sandbox";
const TEST_PODS: &str = "/api/v1/namespaces/offramp/pods";
const TURN: &str = "/api/v1/namespaces/offramp/configmaps/offramp-drill";

fn drill(flags: &str) -> String {
    format!("drill --cluster {CLUSTER} {flags}")
}

/// Adds a group at its maximum, which Cluster Autoscaler looks after.
async fn add_workers(s: &Sandbox) -> Result<Vec<InstanceId>> {
    let group = ScalingGroup::attached("workers", CLUSTER, 1).limited(1, 1);
    let members = s.add_group(group.tagged("k8s.io/cluster-autoscaler/enabled", "true")).await?;
    s.sweep().await?;
    Ok(members)
}

/// All that a drill could change or leave. Each object has its version, so any write to one shows.
async fn world(s: &Sandbox) -> Result<Vec<String>> {
    let mut all = s.account.read(|account| {
        let groups =
            account.groups.values().map(|it| format!("{:?} {:?} {}", it.group, it.hooks, it.launches));
        let running = account.machines.values().filter(|it| it.instance.state.is_up());
        let templates = account.templates.values().map(|it| format!("{it:?}"));
        Vec::from_iter(groups.chain(running.map(|it| it.instance.id.to_string())).chain(templates))
    });
    for path in [
        "/api/v1/nodes",
        "/api/v1/pods",
        "/api/v1/namespaces/offramp/configmaps",
        "/apis/apps/v1/namespaces/offramp/deployments",
        "/apis/apps/v1/namespaces/offramp/replicasets",
        "/apis/policy/v1/namespaces/offramp/poddisruptionbudgets",
        RETIREMENTS,
    ] {
        let objects = s.api.list(path).await?;
        all.extend(
            objects.iter().map(|it| format!("{path}/{} {}", name_of(it), it["metadata"]["resourceVersion"])),
        );
    }
    Ok(all)
}

/// Also after late events and another sweep, either of which could bring a Retirement back.
async fn assert_world_is(s: &Sandbox, before: &[String]) -> Result<()> {
    until("the events", async || Ok(s.events.is_empty().then_some(()))).await?;
    s.sweep().await?;
    assert_eq!(world(s).await?, before);
    Ok(())
}

fn signal(drill: &Child, name: &str) -> Result<Command> {
    let mut kill = Command::new("sh");
    kill.args(["-c", &format!("kill -s {name} {}", drill.id().context("the drill has ended")?)]);
    Ok(kill)
}

async fn report_of(drill: Child, code: i32) -> Result<Value> {
    let output = tokio::time::timeout(PATIENCE, drill.wait_with_output()).await??;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    ensure!(output.status.code() == Some(code), "{}:\n{stdout}{stderr}", output.status);
    assert!(!stdout.contains(ACCOUNT_ID), "{stdout}");
    Ok(stdout.parse()?)
}

fn start(s: &Sandbox, flags: &str) -> Result<Child> {
    s.start_offramp(User::Administrator, &drill(&format!("workers --yes -o json {flags}")))
}

fn assumption<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut all = report["assumptions"].as_array().into_iter().flatten();
    all.find(|it| it["name"] == name).unwrap_or(&Value::Null)
}

async fn test_pod(s: &Sandbox) -> Result<Value> {
    until("a test pod on a node", async || {
        Ok(s.api.list(TEST_PODS).await?.into_iter().find(|pod| pod["spec"]["nodeName"].is_string()))
    })
    .await
}

#[test]
fn it_passes_beside_a_full_group_and_changes_nothing() {
    scenario(async |s| {
        let id = &add_workers(s).await?[0];
        s.deploy_on(id, App::new("web"), 1).await?;
        // It would take the first new node that let it.
        let mut waiting = App::new("waiting").pod("waiting", "");
        let elsewhere = json!({"key": "sandbox/group", "operator": "NotIn", "values": ["workers"]});
        waiting["spec"]["affinity"] = json!({"nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [elsewhere]}]},
        }});
        s.api.create(waiting).await?;
        s.api.create(App::new("agent").daemon_set()).await?;
        s.ready_pods("agent", 1).await?;
        let mut before = world(s).await?;
        // The scheduler rewrites its reasons as nodes come and go.
        let is_waiting_pod = |line: &String| line.contains("/waiting ");
        before.retain(|line| !is_waiting_pod(line));

        let running = start(s, "--image registry.example/pause")?;
        assert_eq!(test_pod(s).await?["spec"]["containers"][0]["image"], "registry.example/pause");
        let tags = s.account.read(|account| account.groups[COPY].group.tags.clone());
        assert!(tags.contains_key("offramp/managed") && !tags.keys().any(|key| key.contains("autoscaler")));
        assert_names(&s.offramp(&drill("--clean-up")).await?.stderr, &["another drill is running"]);

        let report = report_of(running, 0).await?;
        let hops = Vec::from_iter(
            report["hops"].as_array().into_iter().flatten().flat_map(|hop| hop["name"].as_str()),
        );
        assert_eq!(
            hops.join(" "),
            "join pods request replacement pdb termination hook event drain answer shutdown"
        );
        for (name, result) in [
            ("launchInstances", "held"),
            ("raiseMaximum", "held"),
            ("zonalShifts", "held"),
            ("managedNodeRepair", "notTested"),
        ] {
            assert_eq!(assumption(&report, name)["result"], result, "{report:#}");
        }
        assert_names(&assumption(&report, "sweepTime")["detail"].to_string(), &["for 3 nodes"]);
        assert!(s.api.get(&format!("{PODS}/waiting")).await?["spec"]["nodeName"].is_null());
        assert!(s.kubelet.casualties().is_empty());
        s.api.delete(&format!("{PODS}/waiting")).await?;
        assert_world_is(s, &before).await
    });
}

#[test]
fn it_names_a_missing_rule_and_missing_permissions() {
    scenario(async |s| {
        add_workers(s).await?;
        let before = world(s).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        s.aws.stack.delete_rule("Lifecycle");
        s.aws.deny("ec2:RunInstances");
        let said = s.offramp(&drill("workers --yes")).await?.exiting(1)?;
        let words = [
            "FAIL The hook's event reaches Offramp",
            "no EventBridge rule delivers EC2 Instance-terminate Lifecycle Action",
            "DID NOT HOLD Offramp's role may launch",
            "No policy allows ec2:RunInstances",
            "It left nothing behind",
        ];
        assert_names(&said, &words);
        assert_world_is(s, &before).await
    });
}

#[test]
fn it_names_the_permission_that_stops_offramp() {
    scenario(async |s| {
        add_workers(s).await?;
        let before = world(s).await?;
        s.aws.deny("autoscaling:UpdateAutoScalingGroup");
        s.aws.deny("autoscaling:CompleteLifecycleAction");
        let report = report_of(start(s, "")?, 1).await?;
        assert_names(
            &report["failure"].to_string(),
            &["No policy allows autoscaling:CompleteLifecycleAction"],
        );
        assert_names(
            &assumption(&report, "raiseMaximum").to_string(),
            &["didNotHold", "UpdateAutoScalingGroup"],
        );
        assert_world_is(s, &before).await
    });
}

#[test]
fn it_refuses_where_it_could_not_be_safe_or_could_not_pass() {
    scenario(async |s| {
        add_workers(s).await?;
        let refuses = async |group: &str, words: &str| {
            let output = s.offramp(&drill(&format!("{group} --yes"))).await?;
            assert_names(&output.stderr, &[words]);
            anyhow::Ok(output.code)
        };
        let mut hookless = ScalingGroup::attached("hookless", CLUSTER, 0);
        hookless.hooks = vec![Hook::new("theirs", Transition::Terminate)];
        s.account.edit(|account| {
            account.add_group(hookless);
            account.add_group(ScalingGroup::plain("foreign", 0));
            account.add_group(ScalingGroup::managed_by_eks("managed", CLUSTER, 0));
            account.add_group(ScalingGroup::attached("scripted", CLUSTER, 0));
            let user_data = Some("#!/bin/bash\n/etc/eks/bootstrap.sh sandbox\n".into());
            account.publish_launch_data("scripted", LaunchData { image: None, user_data });
        });
        assert_eq!(refuses("hookless", "hookless has no termination lifecycle hook").await?, Some(1));
        assert_eq!(refuses("wrokers", "wrokers").await?, Some(2));
        refuses("foreign", "offramp attach --cluster sandbox foreign").await?;
        refuses("scripted", "your pods could land on the test nodes").await?;
        assert_names(
            &s.offramp(&drill("managed --dry-run")).await?.exiting(0)?,
            &["copy of managed", "dry run"],
        );
        assert_names(&s.offramp(&drill("workers")).await?.stderr, &["add --yes"]);

        let mut roamer = App::new("roamer").pod("roamer", "");
        (roamer["spec"]["tolerations"], roamer["spec"]["schedulerName"]) =
            (json!([{"operator": "Exists"}]), json!("none"));
        s.api.create(roamer).await?;
        refuses("workers", "pod default/roamer waits for a node").await?;
        s.set_policy(json!({"paused": true})).await?;
        refuses("workers", "Offramp is paused").await?;
        s.set("OFFRAMP_SHADOW", "true");
        refuses("workers", "shadow mode").await?;
        assert!(!s.aws.calls().iter().any(|call| call.action.contains(":Create")));
        Ok(())
    });
}

#[test]
fn nothing_is_left_after_a_timeout_a_stranger_or_ctrl_c_nor_by_the_run_after_a_kill() {
    scenario(async |s| {
        add_workers(s).await?;
        let before = world(s).await?;
        let cause = async |drill| anyhow::Ok(report_of(drill, 1).await?["failure"]["cause"].to_string());

        assert_names(&cause(start(s, "--timeout 0s")?).await?, &["did not happen within 0s"]);
        assert_world_is(s, &before).await?;

        // Killed, it leaves its instances and pods. The next run removes them, and is itself interrupted in a replacement.
        let mut killed = start(s, "")?;
        test_pod(s).await?;
        killed.kill().await?;
        let left = s.account.read(|account| account.current_launch(COPY));
        s.api.patch(TURN, json!({"data": {"renewedAt": Timestamp::now() - minutes(2)}})).await?;
        let interrupted = start(s, "")?;
        let is_replacing = |it: &ScalingGroup| it.group.launch != left && it.launches == 3;
        until("a replacement in a new copy", async || {
            Ok(s.account.read(|account| account.groups.get(COPY).is_some_and(is_replacing)).then_some(()))
        })
        .await?;
        ensure!(signal(&interrupted, "INT")?.status().await?.success());
        assert_names(&cause(interrupted).await?, &["interrupted"]);
        assert_world_is(s, &before).await?;

        let visited = start(s, "")?;
        let node = test_pod(s).await?["spec"]["nodeName"].take();
        s.api
            .create(App::new("stranger").plainly_evicted().pod("stranger", node.as_str().context("no node")?))
            .await?;
        assert_names(&cause(visited).await?, &["default/stranger"]);
        assert!(s.kubelet.casualties().is_empty(), "{:?}", s.kubelet.casualties());
        assert_names(&s.offramp(&drill("--clean-up")).await?.exiting(0)?, &["Nothing is left"]);
        assert_world_is(s, &before).await
    });
}

//! The `offramp` command against a live cluster and account.

use offramp_core::{
    aws::ownership::{LAUNCH_HOOK, MANAGED_TAG, TERMINATE_HOOK},
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{
    identity::CLUSTER,
    kubernetes::{CRASH_LOOP, User},
    sync::{PATIENCE, until},
    workloads::App,
};
use offramp_sim::account::ScalingGroup;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::harness::{SWEEP_PAUSE, assert_names, blocker, pin_on, scenario};

#[test]
fn check_names_a_pinned_replica_and_a_crash_loop_and_changes_nothing() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 2).await?;
        pin_on(s, &ids[0], App::new("ledger")).await?;
        let broken = App::new("broken").annotated(CRASH_LOOP, "");
        for name in ["broken-1", "broken-2"] {
            s.api.create(broken.pod(name, &s.node_name(&ids[0]))).await?;
        }
        until("all to run", async || {
            Ok(s.pods_of("broken").await?.iter().all(|pod| pod["status"]["phase"] == "Running").then_some(()))
        })
        .await?;
        s.add_pdb(broken.pdb(json!({"minAvailable": 1})), 0).await?;

        let facts = ["default/ledger-", "minAvailable: 1", "default/broken-", "unhealthyPodEvictionPolicy"];
        assert_names(&s.offramp("check").await?.exiting(1)?, &facts);
        // Through EKS, as someone with no kubeconfig would.
        assert_names(
            &s.offramp(&format!("check --cluster {CLUSTER} --group workers")).await?.exiting(1)?,
            &facts,
        );
        s.offramp(&format!("check {}", s.node_name(&ids[1]))).await?.exiting(0)?;
        let requests = s.audit.requests()?;
        assert!(requests.iter().any(|request| request.user() == "operator"));
        assert!(requests.iter().all(|request| !request.is_write()));
        Ok(())
    });
}

#[test]
fn a_command_lists_the_nodes_and_the_pods_once_however_many_it_is_given() {
    scenario(async |s| {
        let (first, second) =
            (s.add_attached_group("first", 1).await?, s.add_attached_group("second", 1).await?);
        for command in [
            "check".to_owned(),
            format!("explain {}", first[0]),
            format!("retire {} {} --dry-run", first[0], second[0]),
            "roll first second --all --dry-run".to_owned(),
        ] {
            let audit = s.plane.audit();
            s.offramp(&command).await?.exiting(0)?;
            let lists = until("the audit log", async || {
                let requests = audit.requests()?;
                let count = |path| requests.iter().filter(|request| request.uri.starts_with(path)).count();
                Ok(Some(["/api/v1/nodes?", "/api/v1/pods?"].map(count)).filter(|lists| !lists.contains(&0)))
            });
            assert_eq!(lists.await?, [1, 1], "{command}");
        }
        Ok(())
    });
}

#[test]
fn a_requester_with_only_a_kubeconfig_can_retire_and_cancel() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 2).await?;
        let (id, node) = (&ids[0], s.node_name(&ids[0]));
        s.deploy_on(id, App::new("web"), 1).await?;
        let developer = async |arguments: &str| s.offramp_as(User::Developer, arguments).await;
        assert_ne!(developer(&format!("retire {node} --yes")).await?.code, Some(0));
        s.kubectl("create clusterrolebinding developer --clusterrole=offramp-requester --user=developer")
            .await?
            .exiting(0)?;
        until("the binding", async || Ok((developer("status").await?.code == Some(0)).then_some(()))).await?;

        s.offramp("pause").await?.exiting(0)?;
        s.keep_sweeping(SWEEP_PAUSE);
        developer(&format!("retire {node} --yes --no-wait")).await?.exiting(0)?;
        blocker(s, id, Reason::Paused).await?;
        developer(&format!("cancel {node} --yes")).await?.exiting(0)?;
        assert_eq!(s.outcome(id).await?, Outcome::Cancelled);
        assert_eq!(s.capacity("workers"), (2, 4, 0));

        s.offramp("resume").await?.exiting(0)?;
        developer(&format!("retire {id} --yes")).await?.exiting(0)?;
        assert_eq!(s.outcome(id).await?, Outcome::Drained);
        assert_eq!(s.capacity("workers"), (2, 4, 1));
        assert_names(&developer(&format!("explain {id}")).await?.exiting(0)?, &["manual request", "Drained"]);
        s.kubectl("delete clusterrolebinding developer").await?.exiting(0).map(drop)
    });
}

#[test]
fn attach_and_detach_can_be_repeated_and_leave_no_trace() {
    scenario(async |s| {
        let group =
            ScalingGroup::plain("workers", 2).tagged(&format!("kubernetes.io/cluster/{CLUSTER}"), "owned");
        let ids = s.add_group(group).await?;
        s.add_group(ScalingGroup::plain("unrelated", 1)).await?;
        let state = || {
            s.account.read(|account| {
                let groups =
                    account.groups.values().map(|group| (group.group.tags.clone(), group.hooks.clone()));
                let machines = account.machines.values().map(|machine| machine.instance.tags.clone());
                (groups.collect::<Vec<_>>(), machines.collect::<Vec<_>>())
            })
        };
        let before = state();

        s.offramp(&format!("attach --cluster {CLUSTER} --all --dry-run")).await?.exiting(0)?;
        assert_eq!(state(), before);
        for _ in 0..2 {
            s.offramp(&format!("attach --cluster {CLUSTER} --all --launch-hook --yes")).await?.exiting(0)?;
            let (groups, _) = state();
            let mut hooks: Vec<_> =
                groups[1].1.iter().map(|hook| (&*hook.name, hook.heartbeat_timeout.as_secs())).collect();
            hooks.sort_unstable();
            assert_eq!(hooks, [(LAUNCH_HOOK, 300), (TERMINATE_HOOK, 300)]);
            assert_eq!((&*groups[1].0[MANAGED_TAG], &groups[0]), (CLUSTER, &before.0[0]));
            assert!(ids.iter().all(|id| s.machine(id).instance.tags[MANAGED_TAG] == CLUSTER));
        }
        for _ in 0..2 {
            s.offramp(&format!("detach --cluster {CLUSTER} workers --yes")).await?.exiting(0)?;
            assert_eq!(state(), before);
        }
        Ok(())
    });
}

#[test]
fn status_with_watch_shows_a_retirement_that_begins_later() {
    scenario(async |s| {
        let id = s.add_attached_group("workers", 2).await?.remove(0);
        let mut watch = s.start_offramp(User::Administrator, "status --watch")?;
        let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
        lines.next_line().await?;
        s.account.edit(|account| account.terminate_member(&id, true))?;
        let name = s.node_name(&id);
        let is_shown = async {
            while let Some(line) = lines.next_line().await? {
                if line.contains(id.as_str()) || line.contains(name.split('.').next().unwrap()) {
                    return anyhow::Ok(true);
                }
            }
            Ok(false)
        };
        assert!(tokio::time::timeout(PATIENCE, is_shown).await??);
        Ok(())
    });
}

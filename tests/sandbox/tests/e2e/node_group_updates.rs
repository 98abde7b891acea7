//! EKS's own update of a managed node group, started by a Roll.

use anyhow::Result;
use offramp_core::{
    InstanceId, SignedDuration,
    aws::{NodeGroupVersions, UpdateRequest, UpdateState},
    seconds,
};
use offramp_sandbox::{RETIREMENTS, Sandbox, identity::CLUSTER, sync::until, workloads::App};
use offramp_sim::account::{EksDuty, ScalingGroup};
use serde_json::json;

use crate::harness::{ROLLS, SWEEP_PAUSE, annotate, assert_names, scenario};

/// Adds a group that is one version behind the cluster, with one replica under `minAvailable: 1`.
async fn add_pinned_group(s: &Sandbox) -> Result<Vec<InstanceId>> {
    let mut group = ScalingGroup::managed_by_eks("general", CLUSTER, 2);
    group.hooks.iter_mut().for_each(|hook| hook.answered_after = Some(seconds(1)));
    let old = s.add_group(group).await?;
    s.account.edit(|account| {
        account.eks.pause = SignedDuration::ZERO;
        account.upgrade_cluster("1.34");
    });
    let web = App::new("web").only_in("general");
    s.api.create(web.deployment(1)).await?;
    s.add_pdb(web.pdb(json!({"minAvailable": 1})), 1).await?;
    Ok(old)
}

#[test]
fn a_pdb_fails_an_update_that_no_roll_has_started() {
    scenario(async |s| {
        add_pinned_group(s).await?;
        let pod = s.ready_pods("web", 1).await?[0]["metadata"]["uid"].clone();
        let (version, release_version) = (Some("1.34".into()), Some("1.34.1-20260220".into()));
        let to = NodeGroupVersions { version, release_version, ..NodeGroupVersions::default() };
        let request = UpdateRequest { node_group: "general".into(), to, client_token: "by-hand-".repeat(5) };
        let id = s.account.edit(|account| account.start_update(&request, false))?;
        until("a sweep to report the pod", async || {
            s.sweep().await?;
            Ok(s.api.list(RETIREMENTS).await?.pop())
        })
        .await?;
        let node = s.ready_pods("web", 1).await?[0]["spec"]["nodeName"].clone();
        until("EKS to reach the pod's node", async || {
            let duties = s.account.read(|account| account.eks_duties());
            let is_there =
                |duty: &_| matches!(duty, EksDuty::Drain { next, .. } if node == s.node_name(next));
            Ok(duties.iter().any(|(_, duty)| is_there(duty)).then_some(()))
        })
        .await?;
        s.account.edit(|account| account.eks.patience = seconds(2));
        let errors =
            until("the update to fail", async || match s.account.read(|it| it.update_state(&id))? {
                UpdateState::Failed(errors) => Ok(Some(errors)),
                _ => Ok(None),
            })
            .await?;
        assert_names(&errors[0], &["PodEvictionFailure"]);
        assert_eq!(s.ready_pods("web", 1).await?[0]["metadata"]["uid"], pod);
        Ok(())
    });
}

#[test]
fn an_update_that_a_pdb_would_fail_goes_through() {
    scenario(async |s| {
        let old = add_pinned_group(s).await?;
        s.sweep().await?;
        let refused = s.offramp("roll general --yes --no-wait").await?;
        assert_ne!(refused.code, Some(0));
        assert_names(&refused.stderr, &["NodeGroupUpdates", "--to NEW"]);

        s.set("OFFRAMP_NODE_GROUP_UPDATES", "true");
        s.keep_sweeping(SWEEP_PAUSE);
        assert_names(
            &s.offramp("roll general --by-zone --yes --no-wait").await?.stderr,
            &["cannot have byZone"],
        );
        assert_names(
            &s.offramp("roll --all-groups --dry-run").await?.exiting(0)?,
            &["have EKS replace 2 instances"],
        );
        annotate(s, &old[0], "karpenter.sh/do-not-disrupt", Some("true")).await?;
        let plan = s.offramp("roll general --yes --no-wait").await?.exiting(0)?;
        assert_names(&plan, &["Kubernetes 1.34", "cannot be paused", "default/web-", "do-not-disrupt"]);
        until("the Roll to name what holds it", async || {
            let rolls = s.api.list(ROLLS).await?;
            Ok(rolls
                .into_iter()
                .find(|roll| roll["status"]["message"].to_string().contains("do-not-disrupt")))
        })
        .await?;
        assert!(s.account.read(|account| account.eks.updates.is_empty()));

        // EKS stays at its first node for now.
        s.account.edit(|account| account.eks.pause = SignedDuration::from_hours(1));
        annotate(s, &old[0], "karpenter.sh/do-not-disrupt", None).await?;
        until("the update to begin", async || {
            Ok(s.api.list(ROLLS).await?.into_iter().find(|roll| roll["status"]["update"]["id"].is_string()))
        })
        .await?;
        assert_names(&s.offramp("roll general --pause").await?.stderr, &["EKS cannot be stopped"]);
        s.offramp("roll general --resume").await?.exiting(0)?;

        s.account.edit(|account| account.eks.pause = SignedDuration::ZERO);
        until("the Roll to succeed", async || {
            Ok((s.api.list(ROLLS).await?[0]["status"]["phase"] == "Succeeded").then_some(()))
        })
        .await?;
        let updates = s.account.read(|account| account.eks.updates.clone());
        let [update] = updates.as_slice() else { panic!("{updates:?}") };
        assert_eq!((update.force, &update.state), (false, &UpdateState::Successful));
        assert_eq!(update.request.to.to_string(), "Kubernetes 1.34, release 1.34.1-20260220");
        let node = s.ready_pods("web", 1).await?[0]["spec"]["nodeName"].clone();
        assert!(old.iter().all(|id| node != s.node_name(id)));
        assert_names(&s.offramp("roll general --yes --no-wait").await?.exiting(0)?, &["up to date"]);
        Ok(())
    });
}

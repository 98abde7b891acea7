//! Moving nodes from one managed node group to another, and back.

use anyhow::Result;
use offramp_core::{InstanceId, record::blocker::Reason, seconds};
use offramp_sandbox::{Sandbox, identity::CLUSTER, kubernetes::User, sync::until, workloads::App};
use offramp_sim::account::ScalingGroup;
use serde_json::json;

use crate::{
    cases::{create, is_cordoned},
    harness::{ROLLS, SWEEP_PAUSE, as_developer, assert_names, blocker, patch_node, scenario},
    roll_fields::roll_in,
    upgrades::roll_saying,
    workloads::fewest_ready,
};

const NODE_GROUP_LABEL: &str = "eks.amazonaws.com/nodegroup";

/// A managed node group, whose Auto Scaling group is `eks-NAME`. EKS answers its own hook at once.
fn node_group(name: &str, size: u32, max: u32) -> ScalingGroup {
    let mut group = ScalingGroup::managed_by_eks(&format!("eks-{name}"), CLUSTER, size).limited(0, max);
    group.node_group = Some(name.into());
    group.hooks.iter_mut().for_each(|hook| hook.answered_after = Some(seconds(1)));
    group.tagged("eks:nodegroup-name", name)
}

/// Waits until blue and green have these sizes, and no other instance. Their maximums never change.
async fn until_sizes(s: &Sandbox, sizes: [u32; 2], max: u32) -> Result<()> {
    let has = |(group, size): (&str, u32)| {
        let ((desired, limit, _), members) =
            (s.capacity(group), s.account.read(|it| it.members_of(group).count()));
        (desired, members, limit) == (size, size as usize, max)
    };
    let all_have = || ["eks-blue", "eks-green"].into_iter().zip(sizes).all(has);
    until(&format!("the sizes {sizes:?}"), async || Ok(all_have().then_some(()))).await
}

async fn label(s: &Sandbox, id: &InstanceId, group: &str) -> Result<()> {
    patch_node(s, id, json!({"metadata": {"labels": {NODE_GROUP_LABEL: group}}})).await
}

#[test]
fn a_managed_node_group_moves_to_a_second_in_stages_and_back_with_its_service_up() {
    scenario(async |s| {
        let old = s.add_group(node_group("blue", 2, 2)).await?;
        s.add_group(node_group("green", 0, 2)).await?;
        let web = App::new("web");
        s.api.create(web.deployment(4)).await?;
        s.add_pdb(web.pdb(json!({"maxUnavailable": 1})), 4).await?;
        let command = "roll blue --to green --stage 1,soak=2s,approve";
        let plan = s.offramp(&format!("{command} --dry-run")).await?.exiting(0)?;
        assert_names(&plan, &["blue to green move 2 of 2 instances", old[0].as_str(), old[1].as_str()]);
        assert_eq!(s.api.list(ROLLS).await?.len(), 0);

        s.keep_sweeping(SWEEP_PAUSE);
        let there_and_back = async {
            s.offramp(&format!("{command} --yes --no-wait")).await?.exiting(0)?;
            roll_saying(s, "`offramp roll blue --approve`").await?;
            until_sizes(s, [1, 1], 2).await?;
            assert_names(
                &s.offramp("roll green --yes").await?.stderr,
                &["a roll of blue to green is under way"],
            );
            s.offramp("roll eks-blue --approve").await?.exiting(0)?;
            s.offramp("roll blue --to eks-green --yes").await?.exiting(0)?;
            roll_in(s, "blue", "Succeeded").await?;
            until_sizes(s, [0, 2], 2).await?;
            assert!(old.iter().all(|id| !s.is_running(id)));

            assert_names(&s.offramp("roll green --rollback --yes").await?.stderr, &["roll blue --rollback"]);
            assert_names(&s.offramp("roll blue --rollback --yes").await?.exiting(0)?, &["green to blue"]);
            until_sizes(s, [2, 0], 2).await
        };
        assert!(fewest_ready(s, "web", there_and_back).await? >= 3);
        s.ready_pods("web", 4).await?;
        assert_eq!((s.capacity("eks-blue").2, s.capacity("eks-green").2), (2, 2));
        s.offramp("roll blue --rollback --yes").await?.exiting(1)?;
        assert_eq!(s.api.list(ROLLS).await?.len(), 2);
        until("no marks", async || Ok(s.marked_nodes().await?.is_empty().then_some(()))).await
    });
}

#[test]
fn a_requester_rolls_a_move_back_in_mid_soak_and_the_kept_node_serves_again() {
    as_developer("offramp-requester", async |s| {
        let old = s.add_group(node_group("blue", 1, 1)).await?.remove(0);
        s.add_group(node_group("green", 0, 1)).await?;
        s.deploy_on(&old, App::new("web"), 2).await?;
        let run = async |command: &str| s.offramp_as(User::Developer, command).await?.exiting(0);
        s.keep_sweeping(SWEEP_PAUSE);
        run("roll blue --to green --stage 1,soak=1h --yes --no-wait").await?;
        blocker(s, &old, Reason::KeptForSoak).await?;
        let status = run("status").await?;
        assert_names(&status, &["Roll of blue to green", "Kept "]);
        assert!(!status.contains("Draining"), "{status}");

        assert_names(&run("roll blue --rollback --dry-run").await?, &["This aborts the roll blue-"]);
        assert!(is_cordoned(s, &old).await?);
        run("roll blue --rollback --yes").await?;
        until_sizes(s, [1, 0], 1).await?;
        s.ready_pods("web", 2).await?;
        assert_eq!((s.pods_on(&old).await?.len(), s.capacity("eks-blue").2), (2, 0));
        Ok(())
    });
}

#[test]
fn a_move_that_a_size_a_zone_or_a_pod_forbids_is_refused() {
    scenario(async |s| {
        let old = s.add_group(node_group("blue", 2, 2)).await?;
        s.add_group(node_group("small", 0, 1)).await?;
        s.add_group(node_group("green", 0, 2)).await?;
        s.add_group(node_group("floored", 1, 2).limited(1, 2)).await?;
        let (mut far, mut warm) = (node_group("far", 0, 2), node_group("warm", 0, 2));
        (far.zones, warm.reuses_instances) = (vec!["eu-west-1c".into()], true);
        s.add_group(far).await?;
        s.add_group(warm).await?;
        let refusal = async |pools: &str| {
            let output = s.offramp(&format!("roll {pools} --yes")).await?;
            assert_eq!(output.code, Some(1), "{output:?}");
            anyhow::Ok(output.stderr)
        };
        for (pools, why) in [
            ("blue --to small", "maximum size of 1: raise it to 2"),
            ("floored --to green", "minimum size of 1"),
            ("blue --to far", "has no subnet in eu-west-1a"),
            ("blue --to warm", "has a warm pool"),
            ("blue --to eks-blue", "cannot move to itself"),
        ] {
            assert_names(&refusal(pools).await?, &[why]);
        }
        s.offramp("roll blue --to nodepool/none --yes").await?.exiting(2)?;
        s.offramp("roll blue floored --to green --yes").await?.exiting(2)?;

        label(s, &old[0], "blue").await?;
        label(s, &old[1], "blue").await?;
        let mut ledger = App::new("ledger");
        ledger.template["spec"]["nodeSelector"] = json!({NODE_GROUP_LABEL: "blue"});
        s.api.create(ledger.deployment(2)).await?;
        s.ready_pods("ledger", 2).await?;
        let why = "(Deployment ledger) selects eks.amazonaws.com/nodegroup=blue";
        assert_names(&refusal("blue --to green").await?, &["pod default/ledger-", why]);
        assert_eq!(s.api.list(ROLLS).await?.len(), 0);

        Ok(())
    });
}

#[test]
fn a_move_with_no_plan_halts_before_it_evicts_a_pod_that_cannot_follow() {
    scenario(async |s| {
        let old = s.add_group(node_group("blue", 1, 1)).await?.remove(0);
        s.add_group(node_group("green", 0, 1)).await?;
        s.api.create(App::new("ledger").only_in("eks-blue").deployment(2)).await?;
        s.ready_pods("ledger", 2).await?;
        create(s, "Roll", "from-git", json!({"group": "blue", "to": {"group": "green"}})).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        let roll = roll_saying(s, "halted with 0 of 1").await?;
        assert_names(
            &roll["status"]["message"].to_string(),
            &["default/ledger-", "cannot run on the new node"],
        );
        until_sizes(s, [1, 0], 1).await?;
        assert!(s.evictions()?.is_empty() && !is_cordoned(s, &old).await?);
        Ok(())
    });
}

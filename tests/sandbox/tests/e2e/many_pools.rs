//! The commands that take many pools or nodes, or a NodePool.

use anyhow::Result;
use offramp_core::{InstanceId, aws::ownership::MANAGED_TAG, record::Outcome};
use offramp_sandbox::{RETIREMENTS, Sandbox, identity::CLUSTER, sync::until, workloads::App};
use offramp_sim::{
    account::{ScalingGroup, ZONES},
    labels,
};
use serde_json::{Value, json};

use crate::{
    harness::{
        ROLLS, SWEEP_PAUSE, assert_names, keep_commands_from_sweeping, patch_node, scenario,
        spoiling_scenario,
    },
    neighbours::add_karpenter_node,
};

const NEW_IMAGE: &str = "ami-0c0c0c0c0c0c0c0c0";

#[test]
fn all_groups_rolls_what_is_outdated_in_order_and_names_what_it_cannot() {
    scenario(async |s| {
        keep_commands_from_sweeping(s);
        let mut old = s.add_attached_group("large", 2).await?;
        old.extend(s.add_attached_group("small", 1).await?);
        let current = s.add_attached_group("current", 1).await?.remove(0);
        s.add_attached_group("stuck", 1).await?;
        s.add_group(ScalingGroup::plain("loose", 1).tagged("eks:cluster-name", CLUSTER)).await?;
        s.account.edit(|account| {
            ["large", "small", "stuck"].iter().for_each(|group| account.publish_template_version(group));
            account.groups.get_mut("stuck").map(|it| it.group.suspended = vec!["Launch".into()])
        });
        s.set_policy(json!({"budget": {"nodes": 3}})).await?;
        s.sweep().await?;
        let plan = s.offramp("roll --all-groups --dry-run").await?.exiting(0)?;
        assert_names(
            &plan,
            &[
                "current nothing to replace",
                "small replace 1 of 1",
                "large replace 2 of 2",
                "After small",
                "stuck cannot be rolled stuck cannot launch replacements",
                "run `offramp attach loose`",
            ],
        );

        s.offramp("roll --all-groups --yes --no-wait").await?.exiting(1)?;
        let specs = async || {
            anyhow::Ok(Vec::from_iter(s.api.list(ROLLS).await?.into_iter().map(|mut it| it["spec"].take())))
        };
        let staged = s.offramp("roll --all-groups --stage 1,soak=1h --yes --no-wait").await?;
        assert_names(&staged.stderr, &["with other stages is under way"]);
        for (flag, paused) in [("--pause", true), ("--resume", false)] {
            s.offramp(&format!("roll --all-groups {flag}")).await?.exiting(0)?;
            assert_eq!(Vec::from_iter(specs().await?.iter().map(|it| it["paused"] == paused)), [true; 2]);
        }
        s.keep_sweeping(SWEEP_PAUSE);
        s.offramp("roll --all-groups --yes").await?.exiting(1)?;
        let rolls = s.api.list(ROLLS).await?;
        let [large, small] = &rolls[..] else { panic!("{rolls:?}") };
        assert_eq!(large["spec"]["after"], json!([small["metadata"]["name"]]));
        assert!(rolls.iter().all(|roll| roll["status"]["phase"] == "Succeeded"));
        assert!(old.iter().all(|id| !s.is_running(id)) && s.is_running(&current));
        Ok(())
    });
}

#[test]
fn all_groups_plans_eks_updates_last_and_without_stages_if_the_stack_allows_them() {
    scenario(async |s| {
        s.add_group(ScalingGroup::managed_by_eks("managed", CLUSTER, 1)).await?;
        s.add_attached_group("workers", 2).await?;
        s.account.edit(|account| account.publish_template_version("workers"));
        s.sweep().await?;
        let command = format!("roll --all-groups --cluster {CLUSTER} --stage 1,soak=1h");
        let plan = async || s.offramp(&format!("{command} --dry-run")).await?.exiting(0);
        assert_names(&plan().await?, &["managed up to date"]);
        s.account.edit(|account| account.upgrade_cluster("1.34"));
        assert_names(&plan().await?, &["managed cannot be rolled", "NodeGroupUpdates"]);

        s.set("OFFRAMP_NODE_GROUP_UPDATES", "true");
        let said = s.offramp(&format!("{command} --yes --no-wait")).await?.exiting(0)?;
        assert_names(&said, &["have EKS replace 1 instance", "do not apply to EKS's update"]);
        let rolls = s.api.list(ROLLS).await?;
        let [managed, workers] = &rolls[..] else { panic!("{rolls:?}") };
        assert_eq!(managed["spec"]["after"], json!([workers["metadata"]["name"]]));
        assert!(managed["spec"]["stages"].is_null() && workers["spec"]["stages"].is_array());
        Ok(())
    });
}

#[test]
fn all_groups_leaves_a_halted_group_to_a_person_until_it_launches_something_else() {
    scenario(async |s| {
        s.add_attached_group("first", 1).await?;
        s.add_attached_group("second", 2).await?;
        s.set_policy(json!({"replace": {"joinTimeout": "2s"}})).await?;
        s.account.edit(|account| {
            ["first", "second"].iter().for_each(|group| account.publish_template_version(group));
            account.groups.get_mut("first").map(|it| it.launch_failure = Some("the AMI is not there".into()))
        });
        s.sweep().await?;
        s.keep_sweeping(SWEEP_PAUSE);
        assert_names(&s.offramp("roll --all-groups --yes").await?.exiting(1)?, &["which is Halted"]);
        assert_eq!(s.capacity("second").2, 0);
        let again = s.offramp("roll --all-groups --yes").await?;
        assert_names(&again.stderr, &["its roll first-", "has halted"]);
        assert_eq!((again.code, s.api.list(ROLLS).await?.len()), (Some(1), 2));

        s.account.edit(|account| account.publish_template_version("first"));
        let plan = s.offramp("roll --all-groups --dry-run -o json").await?.json()?["groups"].take();
        assert_eq!(
            json!([plan[0]["group"], plan[0]["refusal"], plan[0]["after"]]),
            json!(["first", null, null])
        );
        Ok(())
    });
}

#[test]
fn status_shows_each_pools_kind_kubelets_and_images() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 3).await?;
        let managed = ScalingGroup::managed_by_eks("eks-apps", CLUSTER, 1);
        s.add_group(managed.tagged("eks:nodegroup-name", "apps")).await?;
        add_karpenter_node(s, "general").await?;
        s.offramp(&format!("attach --cluster {CLUSTER} nodepool/general")).await?.exiting(0)?;
        let older = json!({"status": {"nodeInfo": {"kubeletVersion": "v1.33.7"}}});
        s.api.patch(&format!("/api/v1/nodes/{}/status", s.node_name(&ids[0])), older).await?;
        s.account
            .edit(|it| it.machines.get_mut(&ids[1]).map(|it| it.instance.image = Some(NEW_IMAGE.into())));
        s.sweep().await?;
        assert_names(
            &s.offramp("status").await?.exiting(0)?,
            &[
                "workers self-managed 3 0 off v1.33.7 (1), v1.34.3 (2)",
                &format!("{NEW_IMAGE} (1)"),
                "apps managed 1 unknown off v1.34.3",
                "nodepool/general Karpenter 1 0 off v1.34.3",
            ],
        );
        let groups = s.offramp("status -o json").await?.json()?["fleet"]["groups"].take();
        assert_eq!((&groups[0]["name"], &groups[0]["nodeGroup"]), (&json!("eks-apps"), &json!("apps")));
        assert_eq!(groups[2]["kubelets"], json!({"v1.33.7": 1, "v1.34.3": 2}));
        Ok(())
    });
}

#[test]
fn retire_takes_several_nodes_or_a_selector_and_none_if_one_is_wrong() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 3).await?;
        for id in &ids[..2] {
            patch_node(s, id, json!({"metadata": {"labels": {"disk": "slow"}}})).await?;
        }
        s.deploy_on(&ids[0], App::new("web"), 2).await?;
        s.set_policy(json!({"budget": {"nodes": 2}})).await?;
        for wrong in [&format!("{} no-such-node", ids[0]), "-l disk=none", "--selector=", "-l disk=(slow"] {
            s.offramp(&format!("retire {wrong} --yes")).await?.exiting(2)?;
        }
        let plans = s.offramp("retire -l disk=slow --dry-run -o json").await?.json()?["plans"].take();
        assert_eq!((plans.as_array().map(Vec::len), s.api.list(RETIREMENTS).await?.len()), (Some(2), 0));

        let twice = format!("retire {} {} --yes --no-wait -o json", ids[0], s.node_name(&ids[0]));
        assert_eq!(s.offramp(&twice).await?.json()?["retirements"].as_array().map(Vec::len), Some(1));
        let sweep_once_both_are_asked_for = async {
            until("both requests", async || Ok((s.api.list(RETIREMENTS).await?.len() == 2).then_some(())))
                .await?;
            s.keep_sweeping(SWEEP_PAUSE);
            Ok(())
        };
        let (said, ()) =
            tokio::try_join!(s.offramp("retire --selector disk=slow --yes"), sweep_once_both_are_asked_for)?;
        let said = said.exiting(0)?;
        assert_names(&said, &["is already being retired", "is queued for retirement"]);
        for id in &ids[..2] {
            assert_names(&said, &[&format!("{} Drained", s.node_name(id))]);
            assert_eq!(s.outcome(id).await?, Outcome::Drained);
        }
        assert_eq!((s.is_running(&ids[2]), s.capacity("workers")), (true, (3, 6, 2)));
        let again = format!("retire {} {} --dry-run", ids[0], ids[1]);
        until("both to count as retired", async || {
            Ok(s.offramp(&again).await?.exiting(0)?.contains("are already being retired").then_some(()))
        })
        .await?;
        Ok(())
    });
}

/// Creates an object of one of Karpenter's kinds, with no Karpenter behind it.
async fn create(s: &Sandbox, (group, kind, plural): (&str, &str, &str), mut object: Value) -> Result<()> {
    let (name, schema) = (
        format!("{plural}.{group}"),
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
    );
    if s.api.find(&format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}")).await?.is_none()
    {
        let versions =
            json!([{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}]);
        s.api
            .create(json!({
                "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": name},
                "spec": {"group": group, "scope": "Cluster", "names": {"kind": kind, "plural": plural}, "versions": versions},
            }))
            .await?;
    }
    (object["apiVersion"], object["kind"]) = (format!("{group}/v1").into(), kind.into());
    std::fs::write(s.plane.janitor.folder().join("object.json"), object.to_string())?;
    until(kind, async || Ok((s.kubectl("create -f object.json").await?.code == Some(0)).then_some(()))).await
}

/// Adds the NodePool `general` with a drifted node and a current one, and Auto Mode's `system`.
async fn add_node_pools(s: &Sandbox) -> Result<[InstanceId; 2]> {
    for (name, group) in [("general", "karpenter.k8s.aws"), ("system", "eks.amazonaws.com")] {
        let template =
            json!({"spec": {"nodeClassRef": {"group": group, "kind": "EC2NodeClass", "name": "linux"}}});
        let pool = json!({"metadata": {"name": name}, "spec": {"template": template}});
        create(s, ("karpenter.sh", "NodePool", "nodepools"), pool).await?;
    }
    let class = json!({"metadata": {"name": "linux"}, "status": {"amis": [{"id": NEW_IMAGE}]}});
    create(s, ("karpenter.k8s.aws", "EC2NodeClass", "ec2nodeclasses"), class).await?;
    let ids = [add_karpenter_node(s, "general").await?, add_karpenter_node(s, "general").await?];
    for (id, image) in ids.iter().zip(["ami-0a0a0a0a0a0a0a0a0", NEW_IMAGE]) {
        let claim = json!({
            "metadata": {"name": id, "labels": {"karpenter.sh/nodepool": "general"}},
            "status": {"providerID": format!("aws:///{}/{id}", ZONES[0]), "imageID": image},
        });
        create(s, ("karpenter.sh", "NodeClaim", "nodeclaims"), claim).await?;
    }
    Ok(ids)
}

#[test]
fn a_node_pool_is_attached_planned_and_steered_by_its_name() {
    spoiling_scenario(async |s| {
        let ids = add_node_pools(s).await?;
        let elsewhere = s.account.edit(|account| {
            let (id, tags) = (
                account.unused_id(),
                [("karpenter.sh/nodepool", "general"), ("eks:eks-cluster-name", "other")],
            );
            account.add_instance(&id, ZONES[0], labels(&tags));
            id
        });
        let is_tagged = |id: &InstanceId| s.machine(id).instance.tags.contains_key(MANAGED_TAG);
        let attach =
            async |pool: &str| s.offramp(&format!("attach --cluster {CLUSTER} nodepool/{pool}")).await;
        let said = attach("general").await?.exiting(0)?;
        assert_names(
            &said,
            &["tag 2 instances", "EC2NodeClass linux", "drifts the nodes", "reasons: [Drifted]"],
        );
        assert!(said.contains(&format!("\nspec:\n  tags:\n    offramp/managed: \"{CLUSTER}\"\n")), "{said}");
        assert!(ids.iter().all(is_tagged) && !is_tagged(&elsewhere));
        assert_names(&attach("system").await?.exiting(1)?, &["EKS Auto Mode"]);
        assert_names(&attach("misspelt").await?.stderr, &["has no NodePool misspelt"]);
        let late = add_karpenter_node(s, "general").await?;
        let doctor = s.offramp(&format!("doctor --cluster {CLUSTER} -o json")).await?.stdout;
        assert_names(&doctor, &["NodePool general has 1 instance without the tag"]);

        assert_names(&s.offramp("roll nodepool/system --yes").await?.stderr, &["EKS Auto Mode"]);
        assert_names(&s.offramp("roll nodepool/general --yes").await?.stderr, &["spec.disruption.budgets"]);
        let budgets = json!({"spec": {"disruption": {"budgets": [{"nodes": "0", "reasons": ["Drifted"]}]}}});
        s.api.patch("/apis/karpenter.sh/v1/nodepools/general", budgets).await?;
        let plan = s.offramp("roll nodepool/general --yes --no-wait").await?.exiting(0)?;
        assert_names(
            &plan,
            &["nodepool/general replace 1 of 3", ids[0].as_str(), "does not give new instances"],
        );
        s.offramp("roll nodepool/general --pause").await?.exiting(0)?;
        s.offramp("pause freeze --group nodepool/general").await?.exiting(0)?;
        let pause = s.api.get("/apis/offramp.internal/v1/pauses/freeze").await?;
        assert_eq!(pause["spec"]["groups"], json!(["general"]));
        assert_names(
            &s.offramp("roll general --pause").await?.stderr,
            &["the nearest name is nodepool/general"],
        );
        let roll = s.api.list(ROLLS).await?.remove(0);
        assert_eq!((&roll["spec"]["nodePool"], &roll["spec"]["paused"]), (&json!("general"), &json!(true)));
        let way_back = s.offramp("roll nodepool/general --rollback").await?.stderr;
        assert_names(&way_back, &["--abort", "revert the change of the NodePool or its EC2NodeClass"]);

        s.kubectl("delete rolls --all").await?.exiting(0)?;
        s.add_group(ScalingGroup::attached("workers", CLUSTER, 1)).await?;
        s.api.patch("/apis/karpenter.sh/v1/nodepools/general", json!({"spec": {"replicas": 3}})).await?;
        let out_of_static = s.offramp("roll nodepool/general --to workers --dry-run").await?;
        assert_names(&out_of_static.stderr, &["has a fixed number of nodes"]);
        s.api.patch("/apis/karpenter.sh/v1/nodepools/general", json!({"spec": {"replicas": null}})).await?;
        s.offramp("roll workers --to nodepool/general --yes --no-wait").await?.exiting(0)?;
        assert_eq!(s.api.list(ROLLS).await?[0]["spec"]["to"], json!({"nodePool": "general"}));

        s.offramp(&format!("detach --cluster {CLUSTER} --all --yes")).await?.exiting(0)?;
        assert!(!ids.iter().chain([&late]).any(is_tagged));
        Ok(())
    });
}

//! What a team's chat gets in an afternoon of ordinary work and ordinary trouble.

use anyhow::Result;
use offramp_core::{InstanceId, record::Outcome};
use offramp_sandbox::{
    RETIREMENTS, Sandbox,
    identity::arn,
    kubernetes::READY_ONLY_ON,
    sync::until,
    workloads::{App, PDBS},
};
use serde_json::{Value, json};

use crate::{
    harness::{SWEEP_PAUSE, assert_names, pin_on, scale_in, scenario},
    visibility::Webhook,
};

/// Waits until no retirement is under way and the group has this many nodes, and returns their instances.
async fn at_rest(s: &Sandbox, size: usize) -> Result<Vec<InstanceId>> {
    let members = until(&format!("{size} nodes at rest"), async || {
        let records = s.api.list(RETIREMENTS).await?;
        let is_quiet = records.iter().all(|record| record["status"]["phase"] == "Finished");
        let members: Vec<_> = s
            .account
            .read(|account| account.members_of("workers").map(|it| it.instance.id.clone()).collect());
        Ok((is_quiet && members.len() == size).then_some(members))
    })
    .await?;
    s.nodes_settled().await?;
    Ok(members)
}

#[test]
fn chat_gets_one_message_for_each_matter_that_someone_should_look_at() {
    scenario(async |s| {
        let chat = Webhook::start(s, &arn("ssm", "parameter/slack")).await?;
        s.sweeper.set("OFFRAMP_WEBHOOK_FORMAT", "slack");
        s.sweeper.set("OFFRAMP_NOTIFY_TOPIC_ARN", &arn("sns", "everything"));
        s.set_policy(json!({"repair": {"mode": "Act", "after": "2s"}, "drain": {"deadNodeTimeout": "2s"}}))
            .await?;
        let ids = s.add_attached_group("workers", 4).await?;
        let (dead, spare, pinned) = (&ids[0], &ids[1], &ids[2]);
        s.deploy_on(dead, App::new("web"), 2).await?;
        pin_on(s, pinned, App::new("ledger")).await?;
        s.keep_sweeping(SWEEP_PAUSE);

        s.nodes.kill_kubelet(dead);
        assert_eq!(s.outcome(dead).await?, Outcome::Forced);
        at_rest(s, 4).await?;
        s.ready_pods("web", 2).await?;

        scale_in(s, spare)?;
        assert_eq!(s.outcome(spare).await?, Outcome::Drained);

        scale_in(s, pinned)?;
        chat.body_with("the drain is blocked").await?;
        s.api.delete(&format!("{PDBS}/ledger")).await?;
        assert_eq!(s.outcome(pinned).await?, Outcome::Drained);
        at_rest(s, 2).await?;

        s.offramp("pause --yes").await?.exiting(0)?;
        chat.body_with("is paused").await?;
        s.offramp("resume --yes").await?.exiting(0)?;
        chat.body_with("has resumed").await?;

        s.account.edit(|account| account.publish_template_version("workers"));
        s.offramp("roll workers --yes").await?.exiting(0)?;
        chat.body_with("has succeeded").await?;

        let good_nodes = Vec::from_iter(at_rest(s, 2).await?.iter().map(|id| s.node_name(id))).join(",");
        let mut api = App::new("api").annotated(READY_ONLY_ON, &good_nodes);
        // A pod on each node, so that the canary moves one whichever node it takes.
        api.template["spec"]["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "api"}}},
        ]}});
        s.api.create(api.deployment(2)).await?;
        s.ready_pods("api", 2).await?;
        s.account.edit(|account| account.publish_template_version("workers"));
        s.offramp("roll workers --yes --no-wait").await?.exiting(0)?;
        chat.body_with("has halted").await?;
        at_rest(s, 2).await?;
        s.sweep().await?;

        let bodies = chat.bodies();
        let texts: Vec<_> = bodies.iter().filter_map(|body| body["text"].as_str()).collect();
        println!("{}", texts.join("\n\n"));
        let named = |id| format!("{} ({id})", s.node_name(id));
        let titles = [
            format!("a repair removed the unhealthy node {}", named(dead)),
            format!("the drain is blocked on {}", named(pinned)),
            "Offramp is paused".into(),
            "Offramp has resumed".into(),
            "the roll of workers has succeeded".into(),
            "the roll of workers has halted".into(),
        ];
        let first_lines: Vec<_> = texts.iter().filter_map(|text| text.lines().next()).collect();
        assert_eq!(first_lines, titles.map(|title| format!("sandbox: {title}")));
        assert_names(texts[0], &["its kubelet was dead", "default/web-"]);
        assert_names(texts[1], &["PDB ledger", "Next: ", "Cause: scale-in", "Deadline: "]);
        assert_names(texts[5], &["Deployment default/api", "CrashLoopBackOff", "--rollback"]);
        assert_eq!((texts[1].matches("Fix: ").count(), texts[0].contains("Deadline")), (1, false));

        let published = s.aws.published().into_iter().map(|message| message.parse::<Value>());
        let counts: String = published.map(|it| Ok(it?["counts"].to_string())).collect::<Result<_>>()?;
        assert_names(
            &counts,
            &["Started", "Blocked", "Forced", "GaveUp", "RollHalted", "RollFinished", "Switch"],
        );
        Ok(())
    });
}

//! What a command does before it returns, and just after. One sweep has run since the install, and no other is scheduled.

use anyhow::Result;
use offramp_core::{
    InstanceId,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{RETIREMENTS, Sandbox, kubernetes::User, sync::until, workloads::App};
use offramp_sim::account::ScalingGroup;
use serde_json::json;

use crate::{
    cases::{is_cordoned, leave},
    harness::{ROLLS, annotate, as_developer, assert_names, blocker, keep_commands_from_sweeping, scenario},
    roll_fields::roll_in,
};

const HOLD: &str = "hold.offramp/test";

/// Runs a command that must reach the sweeper, and so has no note about a wait.
async fn run(s: &Sandbox, command: &str) -> Result<String> {
    let output = s.offramp(command).await?;
    assert!(!output.stderr.contains("note:"), "{output:?}");
    output.exiting(0)
}

async fn until_capacity(s: &Sandbox, desired: u32, launches: usize) -> Result<()> {
    let has_it =
        || matches!(s.capacity("workers"), (own, _, launched) if (own, launched) == (desired, launches));
    until(&format!("{desired} instances after {launches} launches"), async || Ok(has_it().then_some(())))
        .await
}

fn short_name(s: &Sandbox, id: &InstanceId) -> String {
    s.node_name(id).split('.').next().unwrap_or_default().to_owned()
}

#[test]
fn each_command_changes_the_world_with_no_scheduled_sweep() {
    scenario(async |s| {
        let ids = s.add_attached_group("workers", 2).await?;
        let (first, name) = (&ids[0], short_name(s, &ids[0]));
        s.deploy_on(first, App::new("web"), 1).await?;
        annotate(s, first, HOLD, Some("drain")).await?;
        s.sweep().await?;

        run(s, "pause --for 1h --reason outage").await?;
        assert_names(&run(s, "status").await?, &["Paused by administrator at", "outage"]);
        run(s, &format!("retire {name} --yes --no-wait")).await?;
        blocker(s, first, Reason::Paused).await?;
        assert_eq!(s.capacity("workers").2, 0);
        run(s, "resume").await?;
        until_capacity(s, 3, 1).await?;
        blocker(s, first, Reason::Held).await?;
        run(s, &format!("cancel {name}")).await?;
        assert_eq!(s.outcome(first).await?, Outcome::Cancelled);
        until_capacity(s, 2, 1).await?;
        annotate(s, first, HOLD, None).await?;
        s.idle().await?;

        s.account.edit(|account| account.publish_template_version("workers"));
        run(s, "roll workers --stage 1,soak=1h --yes --no-wait").await?;
        blocker(s, first, Reason::KeptForSoak).await?;
        assert_names(&run(s, &format!("retire {name} --dry-run")).await?, &["retirement that is under way"]);
        run(s, "roll workers --pause").await?;
        roll_in(s, "workers", "Paused").await?;
        assert_names(&s.offramp("resume").await?.stderr, &["`offramp roll workers --resume`"]);
        run(s, "roll workers --rollback --yes").await?;
        assert!(!is_cordoned(s, first).await? && ids.iter().all(|id| s.is_running(id)));
        until_capacity(s, 2, 2).await?;

        run(s, "roll workers --all --stage 1,approve --yes --no-wait").await?;
        roll_in(s, "workers", "AwaitingApproval").await?;
        run(s, "pause freeze").await?;
        assert!(!run(s, "roll workers --approve").await?.contains("awaits approval"));
        let waiting = ids.iter().find(|id| s.is_running(id)).unwrap();
        blocker(s, waiting, Reason::HeldByPause).await?;
        assert_eq!(s.offramp("status -o json").await?.json()?["fleet"]["groups"][0]["outdated"], 0);
        run(s, "resume freeze").await?;
        leave(s, &[waiting]).await
    });
}

#[test]
fn a_wrong_name_is_refused_with_the_nearest_and_a_command_says_when_it_cannot_act_at_once() {
    as_developer("offramp-requester", async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        s.add_group(ScalingGroup::attached("gpu", offramp_sandbox::identity::CLUSTER, 0)).await?;
        s.set_policy(json!({"paused": true})).await?;
        s.sweep().await?;
        run(s, "pause freeze --group gpu").await?;
        let (node, name) = (s.node_name(id), short_name(s, id));
        let other_id = InstanceId::numbered(0xbad);
        for (user, command, nearest) in [
            (User::Administrator, "roll wrokers --dry-run".to_owned(), "workers"),
            (User::Developer, "roll wrokers --yes --no-wait".to_owned(), "workers"),
            (User::Developer, "roll workers --to gup --dry-run".to_owned(), "gpu"),
            (User::Developer, "roll wrokers --abort --yes".to_owned(), "workers"),
            (User::Administrator, "pause sale --group wrokers --dry-run".to_owned(), "workers"),
            (User::Developer, "history --group wrokers".to_owned(), "workers"),
            (User::Administrator, "check --group wrokers".to_owned(), "workers"),
            (User::Administrator, "resume frezee".to_owned(), "freeze"),
            (User::Developer, format!("retire {name}x --yes"), &node),
            (User::Developer, format!("history --node {name}x"), &node),
            (User::Administrator, format!("retire {other_id} --yes"), id.as_str()),
            (User::Developer, format!("cancel {other_id}"), id.as_str()),
        ] {
            let refused = s.offramp_as(user, &command).await?;
            assert_eq!(refused.code, Some(2), "{command}: {refused:?}");
            assert_names(&refused.stderr, &[&format!("the nearest name is {nearest}")]);
        }
        assert_eq!((s.api.list(ROLLS).await?.len(), s.api.list(RETIREMENTS).await?.len()), (0, 0));
        assert_names(&s.offramp("retire -l disk=(slow").await?.stderr, &["is not a valid label selector"]);

        let requested = s.offramp_as(User::Developer, &format!("retire {name} --yes --no-wait")).await?;
        assert_names(&requested.stderr, &["Offramp will act on this", "sqs:SendMessage on", "offramp-sweep"]);
        requested.exiting(0)?;
        keep_commands_from_sweeping(s);
        let cancelled = s.offramp(&format!("cancel {name}")).await?;
        assert_names(&cancelled.stderr, &["Offramp will act on this", "AccessDenied"]);
        cancelled.exiting(0).map(drop)
    });
}

//! The flags that several commands share, and those that no longer story needs.

use std::fs;

use anyhow::Result;
use offramp_core::{
    Timestamp,
    aws::ownership::TERMINATE_HOOK,
    minutes,
    record::{Outcome, blocker::Reason},
};
use offramp_sandbox::{
    Sandbox, free_port,
    identity::{ACCOUNT_ID, CLUSTER, Principal},
    kubernetes::User,
    programs,
    sync::until,
    workloads::App,
};
use offramp_sim::account::ScalingGroup;
use serde_json::{Value, json};

use crate::{
    cases::{hook_waits, leave, stay},
    harness::{
        SWEEP_PAUSE, age, annotate, as_developer, assert_names, keep_commands_from_sweeping,
        request_retirement, scale_in, scenario,
    },
    names::matching,
};

/// Runs each command that has the first of these flags, until `reached` counts one more.
async fn run_each(s: &Sandbox, flags: &str, reached: impl Fn() -> Result<usize>) -> Result<()> {
    let first = flags.split(' ').next().unwrap_or_default();
    let client = reqwest::Client::builder().no_proxy().build()?;
    for name in Vec::from_iter(matching(&format!("offramp *{first}"))) {
        let (command, address) =
            (name.split(' ').nth(1).unwrap_or_default(), format!("127.0.0.1:{}", free_port()?));
        let line = match command {
            "explain" | "retire" | "cancel" | "roll" | "attach" | "detach" | "drill" => {
                format!("{command} nothing {flags}")
            }
            "replay" => format!("replay spot-interruption --live {flags}"),
            "exporter" => format!("exporter --listen {address} {flags}"),
            _ => format!("{command} {flags}"),
        };
        let before = reached()?;
        let mut process = s.start_offramp(User::Administrator, &line)?;
        if command == "exporter" {
            until(&line, async || Ok(client.get(format!("http://{address}/metrics")).send().await.ok()))
                .await?;
            process.start_kill()?;
        }
        process.wait_with_output().await?;
        until(&line, async || Ok((reached()? > before).then_some(()))).await?;
    }
    Ok(())
}

#[test]
fn each_command_signs_in_where_and_as_whom_its_flags_say() {
    scenario(async |s| {
        // The developer may do nothing and the other cluster does not exist, so each command soon ends.
        let home = s.plane.janitor.folder();
        let mut config: Value = fs::read_to_string(s.plane.kubeconfig(User::Developer))?.parse()?;
        config["current-context"] = json!("missing");
        fs::write(home.join("other.kubeconfig"), config.to_string())?;
        let by_developer = || Ok(s.audit.requests()?.iter().filter(|it| it.user() == "developer").count());
        run_each(s, "--kubeconfig other.kubeconfig --context sandbox", by_developer).await?;

        let (key, secret) = (Principal::Stranger.access_key(), Principal::Stranger.secret_key());
        fs::create_dir_all(home.join(".aws"))?;
        let profile = format!("[stranger]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n");
        fs::write(home.join(".aws/credentials"), profile)?;
        let calls = || Ok(s.aws.calls().len());
        run_each(s, "--profile stranger --region us-east-2 --cluster elsewhere", calls).await?;
        for call in s.aws.calls() {
            assert_eq!((call.by, &*call.region), (Principal::Stranger, "us-east-2"), "{call:?}");
            assert!(call.action != "eks:DescribeCluster" || call.refused.is_some(), "{call:?}");
        }
        assert!(s.audit.requests()?.iter().all(|request| request.user() == "developer"));
        Ok(())
    });
}

#[test]
fn a_dry_run_changes_nothing_where_yes_does() {
    scenario(async |s| {
        keep_commands_from_sweeping(s);
        let id = &s.add_attached_group("workers", 1).await?[0];
        s.add_group(ScalingGroup::managed_by_eks("managed", CLUSTER, 1)).await?;
        let writes = || {
            let calls =
                s.aws.calls().into_iter().filter(|call| call.by == Principal::Operator && call.is_write());
            let requests =
                s.audit.requests()?.into_iter().filter(|it| it.user() == "administrator" && it.is_write());
            anyhow::Ok(calls.count() + requests.count())
        };
        let has_hook = |group: &str| {
            s.account.read(|it| it.groups[group].hooks.iter().any(|it| it.name == TERMINATE_HOOK))
        };
        let change = async |command: &str, asks: bool| {
            let before = writes()?;
            let plan = s.offramp(&format!("{command} --dry-run --output json")).await?.json()?;
            if asks {
                assert_names(&s.offramp(command).await?.stderr, &["--yes"]);
            }
            assert_eq!((&plan["dryRun"], writes()?), (&json!(true), before), "{command}");
            s.offramp(&format!("{command} --yes")).await?.exiting(0)?;
            until(command, async || Ok((writes()? > before).then_some(()))).await
        };

        change("pause", false).await?;
        change(&format!("retire {id} --reason noisy --no-wait"), true).await?;
        s.sweep().await?;
        stay(s, &[id], Reason::Paused).await?;
        assert_names(&s.offramp(&format!("explain {id}")).await?.exiting(0)?, &["noisy"]);
        change(&format!("cancel {id}"), false).await?;
        s.sweep().await?;
        assert_eq!(s.outcome(id).await?, Outcome::Cancelled);
        for (command, asks) in [
            ("resume", false),
            ("pause freeze", false),
            ("resume freeze", false),
            ("teardown", true),
            ("teardown --end", false),
            ("roll workers --all --no-wait", true),
            ("roll workers --pause", false),
            ("roll workers --abort --no-wait", true),
        ] {
            change(command, asks).await?;
        }

        s.add_group(ScalingGroup::plain("untagged", 1)).await?;
        change(&format!("attach --cluster {CLUSTER} untagged"), true).await?;
        change(&format!("attach --cluster {CLUSTER} managed --node-group-hook"), false).await?;
        assert!(has_hook("untagged") && has_hook("managed"));
        annotate(s, id, "hold.offramp/test", Some("terminate")).await?;
        scale_in(s, id)?;
        hook_waits(s, id, Reason::Held).await?;
        change(&format!("detach --cluster {CLUSTER} --all"), true).await?;
        assert!(!["untagged", "managed", "workers"].into_iter().any(has_hook));
        Ok(())
    });
}

#[test]
fn a_teardown_stops_voluntary_work_for_as_long_as_it_lasts() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        let end = async || anyhow::Ok(s.offramp("status -o json").await?.json()?["teardownUntil"].take());

        s.offramp("teardown --for 20h --yes").await?.exiting(0)?;
        assert!(serde_json::from_value::<Timestamp>(end().await?)? > Timestamp::now() + minutes(19 * 60));
        request_retirement(s, id).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        stay(s, &[id], Reason::Teardown).await?;
        s.offramp("teardown --end").await?.exiting(0)?;
        leave(s, &[id]).await
    });
}

#[test]
fn history_and_status_show_what_their_flags_choose() {
    as_developer("offramp-viewer", async |s| {
        let mut ids = Vec::new();
        for name in ["old", "new"] {
            let id = s.add_attached_group(name, 2).await?.remove(0);
            s.deploy_on(&id, App::new(name).only_in(name), 1).await?;
            scale_in(s, &id)?;
            s.outcome(&id).await?;
            ids.push(id);
        }
        s.idle().await?;
        age(s, &ids[0], minutes(180)).await?;

        for (command, expected) in [
            ("history".to_owned(), [true, true]),
            ("history --until 2h".to_owned(), [true, false]),
            ("history --since 2h".to_owned(), [false, true]),
            ("history --group old".to_owned(), [true, false]),
            (format!("history --node {}", s.node_name(&ids[1])), [false, true]),
            ("history --summary".to_owned(), [false, false]),
            (format!("explain {}", ids[0]), [true, false]),
            ("status".to_owned(), [false, true]),
            ("status --all".to_owned(), [true, true]),
        ] {
            let said = s.offramp_as(User::Developer, &command).await?.exiting(0)?;
            let shown =
                ids.iter().map(|id| s.node_name(id).split('.').take(1).any(|name| said.contains(name)));
            assert!(shown.eq(expected) && said.to_lowercase().contains("drained"), "{command}:\n{said}");
        }
        Ok(())
    });
}

#[test]
fn a_live_replay_hands_over_to_the_queue_that_it_is_given() {
    scenario(async |s| {
        let id = &s.add_attached_group("workers", 1).await?[0];
        let event = json!({
            "source": "aws.ec2", "detail-type": "EC2 Spot Instance Interruption Warning",
            "time": Timestamp::now(), "detail": {"instance-id": id, "instance-action": "terminate"},
        });
        fs::write(s.plane.janitor.folder().join("spot.json"), event.to_string())?;
        // Without this, the command finds no worker by itself.
        s.set("OFFRAMP_FUNCTION", "");
        let replay = format!("replay spot.json --live --cluster {CLUSTER} --yes");
        assert_names(&s.offramp(&replay).await?.stderr, &["no worker was found"]);
        let queue = format!("{}/{ACCOUNT_ID}/{}", s.endpoint, s.wake_ups.name);
        s.offramp(&format!("{replay} --wake-queue-url {queue}")).await?.exiting(0)?;
        until("the worker to take over", async || Ok((s.worker.usage().invocations > 0).then_some(()))).await
    });
}

/// The CLI's own tests say in full what these print.
#[test]
fn each_offline_flag_changes_what_its_command_prints() {
    scenario(async |s| {
        for file in ["snapshot.yaml", "policy.yaml", "nth-values.yaml"] {
            let inputs = programs::repository().join("cli/tests/cli/inputs");
            fs::copy(inputs.join(file), s.plane.janitor.folder().join(file))?;
        }
        let printed = async |line: String| s.offramp_as(User::Developer, &line).await.map(|it| it.stdout);
        for (command, flag, words) in [
            ("", "--version", env!("CARGO_PKG_VERSION")),
            ("", "--help", "Exit status"),
            ("check", "--snapshot snapshot.yaml", "ledger-0"),
            ("replay", "--list", "spot-interruption"),
            ("replay health-retirement", "--bad-image", "did not recover"),
            ("replay health-retirement", "--policy policy.yaml", "health.mode"),
            ("replay spot-interruption", "--snapshot snapshot.yaml", "ledger-0"),
            ("replay spot-interruption --snapshot snapshot.yaml", "--node node-a", "0f00000000000000a"),
            ("migrate-nth nth-values.yaml", "--cluster staging", "staging"),
            ("migrate-nth nth-values.yaml", "--hook our-own-hook", "our-own-hook"),
        ] {
            assert_names(&printed(format!("{command} {flag}")).await?, &[words]);
            assert!(!printed(command.to_owned()).await?.contains(words), "{command} prints {words} anyway");
        }
        for (flag, has_policy) in [("", true), ("--no-admission-policy", false)] {
            assert_eq!(
                printed(format!("manifest {flag}")).await?.contains("kind: ValidatingAdmissionPolicy"),
                has_policy
            );
        }
        Ok(())
    });
}

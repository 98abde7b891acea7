//! What each field of a Roll does, and each of drift's.

use anyhow::Result;
use offramp_core::{InstanceId, SignedDuration, Timestamp, minutes, record::blocker::Reason};
use offramp_sandbox::{Sandbox, kubernetes::User, sync::until, workloads::name_of};
use serde_json::{Value, json};

use crate::{
    cases::{create, leave, one_node_each, override_each, stay},
    harness::{ROLLS, SWEEP_PAUSE, age, age_object, annotate, as_developer, blocker, scenario},
};

/// Waits until the group's Roll is in this phase, and returns its path.
pub async fn roll_in(s: &Sandbox, group: &str, phase: &str) -> Result<String> {
    let is_it = |roll: &&Value| roll["spec"]["group"] == group && roll["status"]["phase"] == phase;
    until(&format!("the roll of {group} to be {phase}"), async || {
        Ok(s.api.list(ROLLS).await?.iter().find(is_it).map(|roll| format!("{ROLLS}/{}", name_of(roll))))
    })
    .await
}

/// Runs a command as someone who has the requester's role and nothing of AWS.
async fn request(s: &Sandbox, command: &str) -> Result<()> {
    s.offramp_as(User::Developer, command).await?.exiting(0).map(drop)
}

async fn until_deleted(s: &Sandbox, path: &str) -> Result<()> {
    until(&format!("{path} to go"), async || Ok(s.api.find(path).await?.is_none().then_some(()))).await
}

/// Two instances, of which the first has run for a month and the other for a day.
async fn old_and_new(s: &Sandbox, group: &str) -> Result<Vec<InstanceId>> {
    let ids = s.add_attached_group(group, 2).await?;
    let long_ago = Timestamp::now() - SignedDuration::from_hours(30 * 24);
    s.account.edit(|account| account.machines.get_mut(&ids[0]).map(|it| it.instance.launched_at = long_ago));
    Ok(ids)
}

#[test]
fn rolls_take_instances_by_age_and_are_deleted_only_when_they_say_so() {
    as_developer("offramp-requester", async |s| {
        let stages = json!([{"upTo": 1, "approve": true}]);
        override_each(
            s,
            &[
                ("drifted", json!({"drift": {"mode": "Act", "maxAge": "14d"}})),
                ("ignored", json!({"drift": {"mode": "Ignore", "maxAge": "14d"}})),
                ("reported", json!({"drift": {"maxAge": "14d"}})),
                ("staged", json!({"drift": {"mode": "Act", "maxAge": "12h", "stages": stages}})),
            ],
        )
        .await?;
        let left_alone = [old_and_new(s, "ignored").await?, old_and_new(s, "reported").await?].concat();
        let mut groups = Vec::new();
        for group in ["by-flag", "by-hand", "drifted", "staged"] {
            groups.push(old_and_new(s, group).await?);
        }
        request(s, "roll by-flag --older-than 14d --yes --no-wait").await?;
        create(s, "Roll", "by-hand", json!({"group": "by-hand", "olderThan": "14d"})).await?;
        s.keep_sweeping(SWEEP_PAUSE);

        leave(s, &Vec::from_iter(groups.iter().map(|ids| &ids[0]))).await?;
        let (by_hand, drifted) =
            (roll_in(s, "by-hand", "Succeeded").await?, roll_in(s, "drifted", "Succeeded").await?);
        roll_in(s, "by-flag", "Succeeded").await?;
        stay(s, &[&groups[3][1]], Reason::RollStage).await?;
        assert!(groups.iter().map(|ids| &ids[1]).chain(&left_alone).all(|id| s.is_running(id)));
        let drift = s.offramp("status -o json").await?.json()?["fleet"]["drift"].to_string();
        assert!(drift.contains("reported") && !drift.contains("ignored"), "{drift}");
        until("an approval to be due", async || Ok(request(s, "roll staged --approve").await.ok())).await?;

        for path in [&by_hand, &drifted] {
            age_object(s, path, minutes(25 * 60)).await?;
        }
        until_deleted(s, &drifted).await?;
        s.api.patch(&by_hand, json!({"spec": {"ttlAfterFinished": "1d"}})).await?;
        until_deleted(s, &by_hand).await?;
        leave(s, &[&groups[3][1]]).await
    });
}

#[test]
fn a_roll_goes_by_zone_starts_nothing_while_paused_and_is_undone_by_an_abort() {
    as_developer("offramp-requester", async |s| {
        override_each(s, &[]).await?;
        // The first and the last share a zone.
        let ids = s.add_attached_group("workers", 4).await?;
        for id in &ids {
            annotate(s, id, "hold.offramp/test", Some("drain")).await?;
        }
        request(s, "roll workers --all --by-zone --yes --no-wait").await?;
        s.keep_sweeping(SWEEP_PAUSE);
        stay(s, &[&ids[0]], Reason::Held).await?;
        stay(s, &Vec::from_iter(&ids[1..]), Reason::RollStage).await?;
        annotate(s, &ids[0], "hold.offramp/test", None).await?;
        stay(s, &[&ids[3]], Reason::Held).await?;
        stay(s, &[&ids[1], &ids[2]], Reason::RollStage).await?;
        assert_eq!(s.capacity("workers").2, 2);

        request(s, "roll workers --pause").await?;
        annotate(s, &ids[3], "hold.offramp/test", None).await?;
        stay(s, &Vec::from_iter(&ids[1..]), Reason::Paused).await?;
        assert_eq!(s.capacity("workers").2, 2);

        request(s, "roll workers --resume --no-wait").await?;
        leave(s, &[&ids[0], &ids[3]]).await?;
        until("the next zone's launch", async || Ok((s.capacity("workers") == (5, 8, 3)).then_some(())))
            .await?;
        request(s, "roll workers --abort --yes --no-wait").await?;
        roll_in(s, "workers", "Aborted").await?;
        assert!(s.capacity("workers") == (4, 8, 3) && s.is_running(&ids[1]) && s.is_running(&ids[2]));
        Ok(())
    });
}

#[test]
fn a_halted_roll_goes_on_when_it_is_resumed() {
    scenario(async |s| {
        let [id] = &one_node_each(s, [("workers", json!({}))]).await?;
        let break_image =
            |broken| s.account.edit(|it| it.groups.values_mut().for_each(|it| it.broken_image = broken));
        break_image(true);
        create(s, "Roll", "workers", json!({"group": "workers", "all": true})).await?;
        s.keep_sweeping(SWEEP_PAUSE);
        blocker(s, id, Reason::ReplacementJoining).await?;
        age(s, id, minutes(16)).await?;
        let roll = roll_in(s, "workers", "Halted").await?;
        assert!(s.is_running(id));

        break_image(false);
        s.api.patch(&roll, json!({"spec": {"resumes": 1}})).await?;
        leave(s, &[id]).await?;
        roll_in(s, "workers", "Succeeded").await.map(drop)
    });
}

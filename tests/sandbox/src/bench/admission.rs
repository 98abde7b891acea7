//! How soon voluntary work starts. No sweep runs.

use anyhow::Result;
use offramp_core::{InstanceId, Timestamp, aws::InstanceState, minutes};
use offramp_sandbox::{Sandbox, aws::Call, sync::until};
use offramp_sim::account::AccountState;
use serde_json::json;

use super::figures::{at_most, heading, seconds_between, show};

type Announce = fn(&mut AccountState, &[InstanceId]);

fn announce_maintenance(account: &mut AccountState, ids: &[InstanceId]) {
    account.schedule_event(ids, "instance-retirement", account.now() + minutes(14 * 24 * 60));
}

/// When each replacement was asked for, once there are this many since `since`.
async fn launches(s: &Sandbox, since: Timestamp, count: usize) -> Result<Vec<Timestamp>> {
    let is_launch = |call: &Call| {
        call.at > since
            && ["LaunchInstances", "SetDesiredCapacity", "UpdateAutoScalingGroup"]
                .iter()
                .any(|it| call.action.ends_with(it))
    };
    until("a replacement to be asked for", async || {
        let times: Vec<_> = s.aws.calls().into_iter().filter(is_launch).map(|call| call.at).collect();
        Ok((times.len() >= count).then_some(times))
    })
    .await
}

async fn terminated_at(s: &Sandbox, id: &InstanceId) -> Result<Timestamp> {
    let look = async || Ok(Some(s.machine(id)).filter(|it| it.instance.state == InstanceState::Terminated));
    Ok(until("the instance's end", look).await?.changed_at)
}

pub async fn run(s: &Sandbox, runs: usize) -> Result<()> {
    heading("admission: until a replacement is asked for, with no sweep");
    s.set_policy(json!({"budget": {"nodes": 1}, "rebalance": {"mode": "Act", "maxPerHour": 100}})).await?;
    let notices: [(&str, Announce); 2] = [
        ("health", announce_maintenance),
        ("rebalance", |account, ids| account.recommend_rebalance(&ids[0])),
    ];
    for (name, notice) in notices {
        let mut waits = Vec::new();
        for id in s.add_attached_group(name, runs.try_into()?).await? {
            let sent_at = Timestamp::now();
            s.account.edit(|account| notice(account, std::slice::from_ref(&id)));
            waits.push(seconds_between(sent_at, launches(s, sent_at, 1).await?[0]));
            s.outcome(&id).await?;
        }
        at_most("seconds", show(&format!("from a {name} notice"), "s", waits), 2.0);
    }

    let (ids, sent_at) = (s.add_attached_group("in-turn", (runs + 1).try_into()?).await?, Timestamp::now());
    s.account.edit(|account| announce_maintenance(account, &ids));
    let mut ends = Vec::new();
    for id in &ids {
        ends.push(terminated_at(s, id).await?);
    }
    ends.sort();
    let starts = launches(s, sent_at, ids.len()).await?;
    let waits = ends.into_iter().zip(&starts[1..]).map(|(end, start)| seconds_between(end, *start));
    at_most("seconds", show("from the end of the instance before", "s", waits), 2.0);
    Ok(())
}

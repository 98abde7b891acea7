//! The simulation asks its account directly, since it links no SDK. That must give what the real adapter makes of the
//! same account over HTTP.

use anyhow::Result;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use offramp_aws::AwsCloud;
use offramp_core::{
    InstanceId, Timestamp,
    aws::{
        Group, Instance, LaunchSource, Members, Transition, ZonalShift,
        ownership::{MANAGED_TAG, TagMatch},
    },
    minutes, seconds,
};
use offramp_engine::Cloud;
use offramp_sandbox::identity::{CLUSTER, Principal, REGION};
use offramp_sim::account::{AccountState, Hook, ScalingGroup};

use crate::harness::scenario;

/// Each struct is spelt out, so that a new field does not compile until it has a value here that is not its default.
#[cfg(test)]
fn furnish(account: &mut AccountState) -> Vec<InstanceId> {
    let mut ids = account.add_group(ScalingGroup::managed_by_eks("managed", CLUSTER, 1));
    let odd = ScalingGroup::attached("odd", CLUSTER, 2).with_hook(Hook::new("theirs", Transition::Launch));
    ids.extend(account.add_group(odd));
    let balancers =
        [account.add_target_group("web", seconds(30)), account.add_classic_load_balancer("old", seconds(30))];
    account.target_groups.values_mut().for_each(|group| group.add_healthy(&ids[1]));
    let other_template = account.groups["managed"].group.launch.clone().unwrap();
    let odd = account.groups.get_mut("odd").unwrap();
    odd.refreshing = true;
    odd.group = Group {
        has_mixed_policy: true,
        name: odd.group.name.clone(),
        min: 1,
        max: 5,
        desired: 2,
        tags: odd.group.tags.clone(),
        deleting: false,
        capacity_rebalancing: true,
        weighted: true,
        retains_on_abandon: true,
        suspended: vec!["Launch".into(), "Terminate".into()],
        target_groups: balancers.into(),
        launch: odd.group.launch.clone(),
        launch_overrides: vec![(Some("m7g.large".into()), other_template)],
        image_overrides: vec![(Some("c7i.large".into()), "ami-0b0b0b0b0b0b0b0b0".into())],
        fills_reservations_first: true,
        operator: Some("ecs.amazonaws.com".into()),
        zonal_shift_enabled: true,
        // The account works these out.
        zones: Vec::new(),
        has_warm_pool: false,
        can_launch_in_zone: false,
        members: Vec::new(),
    };
    let mut classic = ScalingGroup::attached("classic", CLUSTER, 0);
    (classic.group.launch, classic.group.deleting) = (Some(LaunchSource::Configuration("old".into())), true);
    account.groups.insert("classic".into(), classic);
    account.groups.get_mut("managed").unwrap().updating = true;

    // AWS gives times to the millisecond at best.
    let now = Timestamp::from_second(account.now().as_second()).unwrap();
    for machine in account.machines.values_mut() {
        let Instance { id, state, zone, private_dns_name, tags, .. } = machine.instance.clone();
        machine.instance = Instance {
            id,
            state,
            zone,
            private_dns_name,
            tags,
            launched_at: now - minutes(60),
            image: Some("ami-0c0c0c0c0c0c0c0c0".into()),
            operated_by_aws: true,
            tags_in_metadata: true,
        };
    }
    account.machines.get_mut(&ids[0]).unwrap().impaired_since = Some(now);
    account.machines.get_mut(&ids[2]).unwrap().reported_checks = vec!["attached-ebs-status"];
    account.schedule_event(&ids[1..2], "instance-retirement", now + minutes(600));
    account.alarms.insert("errors".into(), "ALARM".into());
    account.zonal_shifts.push(ZonalShift { group: Some("odd".into()), away_from: "euw1-az2".into() });
    ids
}

async fn read_all(cloud: &dyn Cloud, ids: &[InstanceId]) -> Result<Vec<String>> {
    let names = ["classic", "managed", "odd"].map(String::from);
    let tag = TagMatch { key: MANAGED_TAG.into(), value: Some(CLUSTER.into()) };
    let mut answers = Vec::new();
    let mut note = |answer: &dyn std::fmt::Debug| answers.push(format!("{answer:?}"));
    note(&cloud.cluster_state().await?);
    note(&cloud.instances(ids).await?);
    note(&cloud.instances_tagged(&tag).await?);
    note(&cloud.instance_statuses(None).await?);
    note(&cloud.members(ids).await?);
    note(&cloud.groups(&names, Members::Without).await?);
    note(&cloud.zonal_shifts(&names).await?);
    note(&cloud.alarm_states(&["errors".into(), "absent".into()]).await?);
    note(&cloud.is_node_group_busy("managed").await?);
    for group in cloud.groups_tagged(&tag).await? {
        note(&group);
        note(&cloud.hooks(&group.name).await?);
        note(&cloud.activities(&group.name).await?);
        note(&cloud.is_refreshing(&group.name).await?);
        let mut templates = cloud.launch_templates(&group).await?;
        templates.sort_by(|one, other| one.id.cmp(&other.id));
        note(&templates);
    }
    for balancer in cloud.target_groups().await? {
        note(&(&balancer, cloud.targets(&balancer).await?));
    }
    Ok(answers)
}

#[test]
fn the_simulated_account_answers_as_the_real_adapter_does() {
    scenario(async |s| {
        s.switch_intake(false);
        let ids = s.account.edit(furnish);
        let person = Principal::Operator;
        let credentials = Credentials::new(person.access_key(), person.secret_key(), None, None, "test");
        let config = SdkConfig::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new(REGION))
            .endpoint_url(&s.endpoint)
            .credentials_provider(SharedCredentialsProvider::new(credentials))
            .build();
        let adapter = AwsCloud::new(offramp_aws::Account::new(&config)?, CLUSTER);

        let (real, simulated) = (read_all(&adapter, &ids).await?, read_all(&*s.account, &ids).await?);
        assert_eq!(real.len(), simulated.len());
        for (real, simulated) in real.iter().zip(&simulated) {
            assert_eq!(real, simulated);
        }
        Ok(())
    });
}

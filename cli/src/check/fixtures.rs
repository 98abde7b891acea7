//! A small cluster for the tests of several commands.

use offramp_core::{
    Amount, InstanceId, Labels, Timestamp,
    aws::{Group, Instance, InstanceState, Lifecycle, Member},
    kubernetes::{Node, NodeCondition, ObjectName, Owner, Pdb, Pod, PodPhase, Selector},
    minutes, seconds,
};

use super::inventory::GroupInventory;

pub fn now() -> Timestamp {
    "2026-05-12T09:30:00Z".parse().unwrap()
}

pub fn ago(count: i64) -> Timestamp {
    now() - minutes(count)
}

pub fn node(number: u64) -> Node {
    Node {
        name: format!("ip-10-0-0-{number}.ec2.internal"),
        instance: Some(InstanceId::numbered(number)),
        created_at: ago(600),
        conditions: vec![NodeCondition {
            reason: None,
            kind: "Ready".into(),
            status: "True".into(),
            since: Some(ago(599)),
        }],
        ..Node::default()
    }
}

/// Returns a Ready pod of the Deployment `app`, on a numbered node.
pub fn pod(app: &str, on: u64) -> Pod {
    Pod {
        name: ObjectName::new("shop", format!("{app}-{on}")),
        uid: format!("{app}-{on}"),
        node: Some(node(on).name),
        labels: Labels::from([("app".into(), app.into())]),
        owner: Some(Owner { kind: "Deployment".into(), name: app.into() }),
        phase: PodPhase::Running,
        ready: true,
        ready_changed_at: Some(ago(60)),
        created_at: ago(60),
        grace: seconds(30),
        ..Pod::default()
    }
}

pub fn pdb(app: &str, min_available: u32, healthy: u32, expected: u32) -> Pdb {
    Pdb {
        name: ObjectName::new("shop", app),
        selector: Some(Selector::of(&pod(app, 0).labels)),
        min_available: Some(Amount::Count(min_available)),
        observed: true,
        expected,
        healthy,
        desired_healthy: min_available,
        allowed: healthy.saturating_sub(min_available),
        ..Pdb::default()
    }
}

/// Returns the instance of node 1, with one tag.
pub fn instance(key: &str, value: &str) -> Instance {
    Instance {
        id: InstanceId::numbered(1),
        state: InstanceState::Running,
        launched_at: ago(600),
        zone: "eu-west-1a".into(),
        private_dns_name: None,
        tags: [(key.into(), value.into())].into(),
        image: None,
        operated_by_aws: false,
        tags_in_metadata: false,
    }
}

/// Returns an account in which node 1 is in this group.
pub fn member_of(mut group: Group) -> GroupInventory {
    group.members.push(Member {
        id: InstanceId::numbered(1),
        group: group.name.clone(),
        lifecycle: Lifecycle("InService".into()),
        protected_from_scale_in: false,
        instance_type: "m7i.large".into(),
        zone: "eu-west-1a".into(),
        launch: None,
    });
    GroupInventory::new(vec![instance(Instance::GROUP_TAG, &group.name)], vec![group])
}

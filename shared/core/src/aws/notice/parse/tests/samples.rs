use super::*;

fn one(kind: NoticeKind) -> Result<Parsed, Malformed> {
    Ok(Parsed::Notices(vec![notice(FIRST, kind)]))
}

fn hook(transition: Transition, destination: Destination) -> Result<Parsed, Malformed> {
    let (name, token) = match transition {
        Transition::Terminate => ("offramp-terminate", "c4a7e1d0-6f38-4b95-8e21-d05b9a3f7c11"),
        Transition::Launch => ("offramp-launch", "c4a7e1d0-6f38-4b95-8e21-d05b9a3f7c12"),
    };
    let (group, name, token) = ("workers".into(), name.into(), Some(token.into()));
    one(NoticeKind::Hook(HookNotice { transition, group, name, token, destination }))
}

fn health(code: &str, starts_at: Option<&str>, closed: bool) -> NoticeKind {
    let code = format!("AWS_EC2_INSTANCE_{code}");
    let event = format!("arn:aws:health:eu-west-1::event/EC2/{code}/7d41c9");
    NoticeKind::Health { event, code, starts_at: starts_at.map(time), closed }
}

#[test]
fn every_sample_gives_its_exact_values() {
    use Transition::{Launch, Terminate};

    let deadline = time("2026-05-12T09:32:00Z");
    let retirement = |closed| health("RETIREMENT_SCHEDULED", Some("2026-05-26T02:00:00Z"), closed);
    let reboot = |closed| health("REBOOT_MAINTENANCE_SCHEDULED", Some("2026-06-02T02:00:00Z"), closed);
    let expected = BTreeMap::from([
        ("capacity-block", one(NoticeKind::CapacityReservation { deadline })),
        ("capacity-reservation", one(NoticeKind::CapacityReservation { deadline })),
        ("direct-canary", Ok(Parsed::Canary)),
        ("direct-scale-in", hook(Terminate, Destination::Ec2)),
        ("direct-scale-in-through-sns", hook(Terminate, Destination::Ec2)),
        (
            "health-closed",
            Ok(Parsed::Notices(vec![Notice { at: sent() + seconds(60), ..notice(FIRST, retirement(true)) }])),
        ),
        ("health-degraded-drive", one(health("STORE_DRIVE_PERFORMANCE_DEGRADED", None, false))),
        ("health-retirement", one(retirement(false))),
        (
            "health-several-instances",
            Ok(Parsed::Notices(vec![
                notice(FIRST, reboot(false)),
                notice("i-0a1b2c3d4e5f60002", reboot(false)),
                notice("i-0a1b2c3d4e5f60003", reboot(true)),
            ])),
        ),
        (
            "ignored-capacity-block-expiry",
            irrelevant(
                r#"Offramp does not act on "Capacity Block Reservation Expiration Warning" from "aws.ec2""#,
            ),
        ),
        ("ignored-health-other-service", irrelevant(r#"the Health event is about "RDS", not EC2"#)),
        (
            "ignored-instance-running",
            irrelevant(r#"an instance whose state is "running" is not on its way down"#),
        ),
        ("ignored-test-notification", irrelevant("Auto Scaling is testing a hook's target")),
        (
            "ignored-zonal-shift",
            irrelevant(r#"Offramp does not act on "Autoshift In Progress" from "aws.arc-zonal-shift""#),
        ),
        ("instance-stopping", one(NoticeKind::StateChange { state: InstanceState::Stopping })),
        ("instance-terminated", one(NoticeKind::StateChange { state: InstanceState::Terminated })),
        ("launch", hook(Launch, Destination::Group)),
        ("launch-from-warm-pool", hook(Launch, Destination::Group)),
        ("launch-into-warm-pool", hook(Launch, Destination::WarmPool)),
        ("malformed", malformed("detail has no instance-id")),
        ("rebalance", one(NoticeKind::Rebalance)),
        ("root-volume-swap", hook(Terminate, Destination::Group)),
        ("scale-in", hook(Terminate, Destination::Ec2)),
        ("scale-in-to-warm-pool", hook(Terminate, Destination::WarmPool)),
        ("spot-hibernation", one(NoticeKind::Spot { deadline: sent() })),
        ("spot-interruption", one(NoticeKind::Spot { deadline })),
    ]);
    let samples = samples();
    assert_eq!(samples.keys().collect::<Vec<_>>(), expected.keys().collect::<Vec<_>>());
    for (name, event) in &samples {
        assert_eq!(read(event), expected[name.as_str()], "{name}");
    }
}

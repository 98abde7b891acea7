//! One trial for each cause and set of workloads, judged by the table of cases.

use offramp_core::record::Outcome;
use offramp_sandbox::traffic::{Cause, Drainer, Findings, Service, Trial, Workload};

use crate::cases::CASES;

fn run(drainer: Drainer, workloads: &[Workload]) -> Findings {
    Trial { drainer, workloads: workloads.into() }.run().unwrap_or_else(|error| panic!("{error:#}"))
}

fn service(findings: &Findings, workload: Workload) -> &Service {
    findings.of(workload).unwrap_or_else(|| panic!("{workload:?} was not measured"))
}

fn judge(cause: Cause, workloads: &[Workload]) -> Findings {
    let findings = run(Drainer::Offramp(cause), workloads);
    let (mut lines, mut is_broken) = (format!("\n{cause}, watched for {:.0} s\n", findings.seconds), false);
    for case in CASES.iter().filter(|case| workloads.contains(&case.workload) && case.causes.contains(&cause))
    {
        let seen = service(&findings, case.workload);
        assert!(seen.requests.sent >= 100, "too few requests to judge by: {seen:?}");
        let (is_met, seen) = case.goal.judge(seen, &findings);
        let verdict = if is_met { "holds" } else { "BROKEN" };
        is_broken |= !is_met;
        lines += &format!("  {verdict:7}{cause}: {}: {:?}: {seen}\n", case.workload.title(), case.goal);
    }
    println!("{lines}");
    assert!(!is_broken, "{}\n{}{lines}", findings.report, findings.timeline);
    findings
}

/// The trial itself fails unless every replica ends up serving on another node.
fn moves_sound_workloads(cause: Cause) {
    let findings = judge(cause, Workload::SOUND);
    assert_eq!(
        (findings.old_node_runs, findings.outcome),
        (false, Some(Outcome::Drained)),
        "{}",
        findings.report
    );
}

fn meets_bad_image(cause: Cause) {
    std::thread::scope(|scope| {
        for workloads in cause.workload_sets().into_iter().filter(|set| *set != Workload::SOUND) {
            scope.spawn(move || {
                let findings = judge(cause, workloads);
                assert!(findings.services.iter().all(|it| it.has_crashed), "{}", findings.timeline);
            });
        }
    });
}

macro_rules! trials {
    ($($name:ident: $trial:ident($cause:ident),)*) => {$(
        #[test]
        #[ignore = "needs root: make test-nodes"]
        fn $name() {
            $trial(Cause::$cause);
        }
    )*};
}

trials! {
    a_hook_moves_sound_workloads: moves_sound_workloads(Hook),
    a_spot_notice_moves_sound_workloads: moves_sound_workloads(Spot),
    a_health_notice_moves_sound_workloads: moves_sound_workloads(Health),
    a_roll_moves_sound_workloads: moves_sound_workloads(Roll),
    a_hook_meets_a_bad_image: meets_bad_image(Hook),
    a_spot_notice_meets_a_bad_image: meets_bad_image(Spot),
    a_health_notice_meets_a_bad_image: meets_bad_image(Health),
    a_roll_meets_a_bad_image: meets_bad_image(Roll),
}

#[test]
#[ignore = "needs root: make test-nodes"]
fn a_bad_image_that_fails_in_the_soak_is_undone() {
    let findings = &run(Drainer::Offramp(Cause::Roll), &[Workload::CrashInSoak]);
    let seen = service(findings, Workload::CrashInSoak);
    println!(
        "\nRoll with a soak, watched for {:.0} s: failed {}\n{}",
        findings.seconds, seen.requests, findings.timeline
    );
    assert_eq!(
        (
            findings.roll_phase.as_deref(),
            findings.group_size,
            seen.has_crashed,
            seen.stayed,
            seen.on_old_node
        ),
        (Some("Halted"), (1, 1), true, 0, 3),
        "{}",
        findings.report
    );
    let advice = Vec::from_iter(findings.notifications.iter().filter(|told| told.contains("--rollback")));
    assert!(
        advice.len() == 1 && advice[0].contains("in stage 1, Deployment"),
        "{:#?}",
        findings.notifications
    );
    assert!(seen.requests.sent >= 100 && seen.fewest_ready > 0, "{seen:?}");
}

/// A count of zero means something only if the client can see an outage.
#[test]
#[ignore = "needs root: make test-nodes"]
fn kubectl_drain_takes_down_a_single_replica_and_spares_those_under_a_pdb() {
    let findings = &run(Drainer::Kubectl, &[Workload::Single, Workload::Pdb]);
    let (single, guarded) = (service(findings, Workload::Single), service(findings, Workload::Pdb));
    assert!(single.requests.failed > 0 && single.requests.longest_gap > 1.0, "{single:?}");
    assert_eq!((single.fewest_ready, guarded.fewest_ready, guarded.requests.failed), (0, 2, 0));
}

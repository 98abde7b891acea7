//! The metrics of docs/reference/metrics.md. Each label is a group's name or one of Offramp's own words.

use std::fmt::Debug;

use offramp_core::{
    CauseKind, Timestamp,
    fleet::summary::{FleetSummary, GroupSummary, Totals},
    policy::{Policy, pause::Pause},
    record::{Outcome, Retirement},
    roll::Roll,
};
use prometheus::{GaugeVec, IntCounter, IntCounterVec, Opts, Registry, Result, TextEncoder};
use strum::VariantArray;

pub struct Reading {
    /// The last sweep's summary. Absent before the first sweep.
    pub fleet: Option<FleetSummary>,
    pub records: Vec<Retirement>,
    pub rolls: Vec<Roll>,
    pub pauses: Vec<Pause>,
    pub policy: Policy,
    pub now: Timestamp,
}

struct Metrics(Registry);

impl Metrics {
    /// Registers a gauge. Values with the same labels add up.
    fn gauge<const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        values: impl IntoIterator<Item = ([String; N], f64)>,
    ) -> Result<()> {
        let gauge = GaugeVec::new(Opts::new(name, help), &labels)?;
        values.into_iter().for_each(|(labels, value)| gauge.with_label_values(&labels).add(value));
        self.0.register(Box::new(gauge))
    }

    fn single(&self, name: &str, help: &str, value: f64) -> Result<()> {
        self.gauge(name, help, [], [([], value)])
    }
}

fn word(value: Option<impl Debug>) -> String {
    value.map_or_else(|| "None".to_owned(), |value| format!("{value:?}"))
}

impl Reading {
    pub fn encode(&self) -> Result<String> {
        let metrics = Metrics(Registry::new_custom(Some("offramp".into()), None)?);
        metrics.gauge(
            "build_info",
            "The exporter's release.",
            ["version"],
            [([env!("CARGO_PKG_VERSION").into()], 1.0)],
        )?;
        let swept_at = self.fleet.as_ref().map_or(0, |fleet| fleet.swept_at.as_second());
        metrics.single(
            "last_sweep_timestamp_seconds",
            "When the fleet was last swept, or 0.",
            swept_at as f64,
        )?;
        self.fleet.iter().try_for_each(|fleet| of_fleet(fleet, &metrics))?;
        self.of_records(&metrics)?;
        self.counters(&metrics.0)?;
        TextEncoder::new().encode_to_string(&metrics.0.gather())
    }

    fn of_records(&self, metrics: &Metrics) -> Result<()> {
        let open = || {
            self.records.iter().map(|it| &it.status).filter(|it| !it.is_finished() && !it.causes.is_empty())
        };
        let by_phase = open().map(|it| ([word(it.cause), it.phase.to_string()], 1.0));
        metrics.gauge(
            "open_retirements",
            "Retirements that are queued or under way.",
            ["cause", "phase"],
            by_phase,
        )?;
        let blocked = || {
            open()
                .filter(|it| it.is_active())
                .filter_map(|it| Some((it.blockers.first()?.reason, it.blocked_since?)))
        };
        let by_reason = blocked().map(|(reason, _)| ([word(Some(reason))], 1.0));
        metrics.gauge(
            "blocked_retirements",
            "Retirements under way that need a person.",
            ["reason"],
            by_reason,
        )?;
        let longest = blocked().map(|(_, since)| self.now.duration_since(since).as_secs()).fold(0, i64::max);
        metrics.single(
            "longest_blocked_seconds",
            "How long the oldest of those has been blocked.",
            longest as f64,
        )?;
        let readable = || self.rolls.iter().filter(|roll| roll.unreadable.is_none());
        // A later roll of a group supersedes an earlier one that halted, as the way back does a move.
        let is_latest =
            |roll: &&Roll| !readable().any(|it| it.concerns(&roll.pool()) && it.created_at > roll.created_at);
        let rolls = readable()
            .filter(|roll| !roll.is_finished() || is_latest(roll))
            .map(|roll| ([word(Some(roll.status.phase))], 1.0));
        metrics.gauge("rolls", "Unfinished Rolls, and each group's latest.", ["phase"], rolls)?;
        let unreadable = self.records.iter().filter(|it| it.unreadable.is_some()).count() + self.rolls.len()
            - readable().count();
        metrics.single(
            "unreadable_objects",
            "Retirements and Rolls that cannot be decoded.",
            unreadable as f64,
        )?;
        let has_begun = |pause: &&Pause| {
            pause.spec.from.is_none_or(|from| from <= self.now) && !pause.has_ended(self.now)
        };
        let pauses =
            self.pauses.iter().filter(has_begun).count() + usize::from(self.policy.is_paused(self.now));
        metrics.single("pauses", "Pauses in force, the policy's own included.", pauses as f64)
    }

    fn counters(&self, registry: &Registry) -> Result<()> {
        let mut totals: Totals =
            self.fleet.as_ref().and_then(|fleet| fleet.totals.clone()).unwrap_or_default();
        totals.count(self.records.iter().flat_map(|record| &record.status.timeline), Timestamp::MAX);
        let retirements = IntCounterVec::new(
            Opts::new("retirements_total", "Retirements that have ended."),
            &["cause", "outcome"],
        )?;
        // `increase` misses a series' first step, so those that alerts look at start at 0.
        for cause in CauseKind::VARIANTS.iter().filter(|it| it.is_involuntary() || it.is_voluntary()) {
            for outcome in
                [Outcome::Drained, Outcome::Forced, Outcome::Undrained, Outcome::Unrecovered, Outcome::GaveUp]
            {
                retirements.with_label_values(&[word(Some(cause)), outcome.to_string()]);
            }
        }
        for total in totals.retirements {
            retirements
                .with_label_values(&[word(total.cause), total.outcome.to_string()])
                .inc_by(total.count);
        }
        let forced = IntCounter::new(
            "pods_forced_total",
            "Pods stopped against their PDB or annotation, or lost on a dead node.",
        )?;
        forced.inc_by(totals.pods_forced);
        registry.register(Box::new(retirements)).and(registry.register(Box::new(forced)))
    }
}

fn of_fleet(fleet: &FleetSummary, metrics: &Metrics) -> Result<()> {
    for (name, help, value) in [
        ("nodes", "Managed nodes in service.", fleet.nodes),
        ("budget_nodes", "How many nodes may be out at once.", fleet.budget),
        ("budget_used_nodes", "How many are.", fleet.budget_used),
        ("unhealthy_nodes", "Nodes with a fault that repair looks for.", fleet.unhealthy_nodes),
        (
            "unrepaired_nodes",
            "Nodes due for repair for 30 minutes, and not being repaired.",
            fleet.unrepaired_nodes,
        ),
        ("empty_nodes", "Nodes with only DaemonSet, mirror and finished pods.", fleet.empty_nodes),
        ("circuit_breakers", "Circuit breakers that have tripped.", fleet.brakes.len()),
    ] {
        metrics.single(name, help, value as f64)?;
    }
    let by_group = |name, help, value: fn(&GroupSummary) -> usize| {
        metrics.gauge(
            name,
            help,
            ["group"],
            fleet.groups.iter().map(|group| ([group.name.clone()], value(group) as f64)),
        )
    };
    by_group("group_nodes", "A group's nodes in service.", |group| group.size)?;
    by_group("group_outdated_nodes", "Those that differ from what it would launch now.", |group| {
        group.outdated
    })?;
    by_group("group_unhealthy_nodes", "Those with a fault that repair looks for.", |group| group.unhealthy)?;
    by_group("group_budget_nodes", "How many of them may be out at once.", |group| group.budget)?;
    by_group("group_budget_used_nodes", "How many are.", |group| group.budget_used)
}

#[cfg(test)]
mod tests {
    use offramp_core::{minutes, policy::History};
    use offramp_sim::{
        World,
        account::{Interruption, ScalingGroup},
        world::{CLUSTER, block_on},
    };

    use super::*;

    fn scrape(world: &World) -> String {
        let (records, policy) =
            world.cluster.read(|it| (it.retirements().cloned().collect(), it.policy.clone()));
        Reading {
            fleet: world.summary.clone(),
            records,
            rolls: Vec::new(),
            pauses: Vec::new(),
            policy,
            now: world.now(),
        }
        .encode()
        .unwrap()
    }

    #[test]
    fn a_counter_counts_each_retirement_once_and_outlasts_its_record() {
        let story = async {
            let mut world = World::default();
            world.cluster.edit(|it| it.policy.history = History { keep_for: "1h".parse().unwrap() });
            let ids = world.add_group(ScalingGroup::attached("a \"b\"", CLUSTER, 3));
            let mut counts = Vec::new();
            for step in 0..200 {
                let text = scrape(&world);
                let series = r#"offramp_retirements_total{cause="Spot",outcome="Drained"} "#;
                counts.push(text.lines().find_map(|line| line.strip_prefix(series)).unwrap().to_owned());
                if step == 1 || step == 20 {
                    world.account.edit(|account| account.interrupt(&ids[step / 20], Interruption::Spot));
                }
                world.run_for(minutes(1) / 2).await;
            }
            counts.dedup();
            assert_eq!(counts, ["0", "1", "2"]);
            assert_eq!(world.cluster.read(|it| it.retirements().count()), 0);
            assert!(scrape(&world).contains(r#"offramp_group_nodes{group="a \"b\""} 3"#));
        };
        block_on(story).unwrap();
    }
}

//! Karpenter's disruption budgets, which hold for Offramp's choices too.

use jiff::{Timestamp, tz::TimeZone};

use crate::{
    Amount, CauseKind,
    kubernetes::{NodePool, PoolBudget},
    minutes,
};

impl NodePool {
    /// Whether a budget keeps Karpenter from ever replacing drifted nodes, and so leaves them to Offramp.
    pub fn holds_drift(&self) -> bool {
        self.budgets.iter().any(PoolBudget::holds_drift)
    }

    pub(super) fn why_drift_is_not_held(&self) -> Option<String> {
        (!self.holds_drift()).then(|| {
            format!(
                "Karpenter would replace the drifted nodes of NodePool {} by itself. Fix: in its definition, add \
                 `{{nodes: \"0\", reasons: [Drifted]}}` to spec.disruption.budgets. If it has no budgets yet, also add \
                 `{{nodes: \"10%\"}}`, which is the default",
                self.name
            )
        })
    }

    /// Returns how many of its `nodes` may be disrupted at once for this cause. An unreadable budget allows none.
    pub(crate) fn allowance(&self, nodes: usize, cause: CauseKind, now: Timestamp) -> usize {
        let reason = match cause {
            CauseKind::Empty => "Empty",
            CauseKind::Repair => "Unhealthy",
            _ => "Drifted",
        };
        let allows = |budget: &PoolBudget| match (budget.is_active(now), budget.nodes.parse::<Amount>()) {
            (Some(false), _) => usize::MAX,
            (Some(true), Ok(amount)) => amount.rounded_up(nodes),
            _ => 0,
        };
        // As in Karpenter, a budget that names no reason leaves repairs alone.
        let applies = |budget: &&PoolBudget| match budget.reasons.as_slice() {
            [] => cause != CauseKind::Repair,
            reasons => reasons.iter().any(|named| named == reason),
        };
        // The hold on drift is meant for Karpenter. A Roll goes by Offramp's budget, and heeds only a freeze.
        let is_for_karpenter = |budget: &PoolBudget| match cause {
            CauseKind::Roll => budget.schedule.is_none() || allows(budget) > 0,
            _ => reason == "Drifted" && budget.holds_drift() && !budget.reasons.is_empty(),
        };
        self.budgets
            .iter()
            .filter(applies)
            .filter(|it| !is_for_karpenter(it))
            .map(allows)
            .min()
            .unwrap_or(usize::MAX)
    }
}

impl PoolBudget {
    fn holds_drift(&self) -> bool {
        self.schedule.is_none()
            && self.nodes.parse::<Amount>().is_ok_and(|amount| amount.rounded_up(usize::from(u16::MAX)) == 0)
            && (self.reasons.is_empty() || self.reasons.iter().any(|reason| reason == "Drifted"))
    }

    fn is_active(&self, now: Timestamp) -> Option<bool> {
        let Some(schedule) = &self.schedule else { return Some(true) };
        let schedule = CronSchedule::parse(schedule)?;
        let length = self.duration?.as_mins().min(366 * 24 * 60);
        Some((0..length).any(|ago| schedule.fires(now - minutes(ago))))
    }
}

/// A five-field cron line, as bit sets. `jiff-cron` wants a field for seconds, which Karpenter's lines lack.
struct CronSchedule {
    fields: [u64; 5],
    /// With both the day of the month and the weekday restricted, either may match.
    either_day: bool,
}

impl CronSchedule {
    fn parse(line: &str) -> Option<Self> {
        const MONTHS: &str = "jan feb mar apr may jun jul aug sep oct nov dec";
        const DAYS: &str = "sun mon tue wed thu fri sat";
        let line = match line.trim() {
            "@hourly" => "0 * * * *",
            "@daily" | "@midnight" => "0 0 * * *",
            "@weekly" => "0 0 * * 0",
            "@monthly" => "0 0 1 * *",
            "@yearly" | "@annually" => "0 0 1 1 *",
            line => line,
        }
        .to_lowercase();
        let [minute, hour, day, month, weekday] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let fields = [
            field(minute, 0, 59, "")?,
            field(hour, 0, 23, "")?,
            field(day, 1, 31, "")?,
            field(month, 1, 12, MONTHS)?,
            field(weekday, 0, 6, DAYS)?,
        ];
        Some(Self { fields, either_day: ![day, weekday].iter().any(|text| matches!(*text, "*" | "?")) })
    }

    fn fires(&self, at: Timestamp) -> bool {
        let time = TimeZone::UTC.to_datetime(at);
        let values =
            [time.minute(), time.hour(), time.day(), time.month(), time.weekday().to_sunday_zero_offset()];
        let [minute, hour, day, month, weekday] =
            std::array::from_fn(|i| self.fields[i] >> values[i] & 1 == 1);
        minute && hour && month && if self.either_day { day || weekday } else { day && weekday }
    }
}

fn field(text: &str, first: usize, last: usize, names: &str) -> Option<u64> {
    let value = |text: &str| {
        let named = names.split_whitespace().position(|name| name == text).map(|index| index + first);
        named.or(text.parse().ok()).filter(|value| (first..=last).contains(value))
    };
    text.split(',').try_fold(0, |bits, part| {
        let (range, step) = part.split_once('/').map_or((part, None), |(range, step)| (range, Some(step)));
        let (from, to) = match range.split_once('-') {
            _ if matches!(range, "*" | "?") => (first, last),
            Some((from, to)) => (value(from)?, value(to)?),
            None => (value(range)?, if step.is_some() { last } else { value(range)? }),
        };
        let step = step.map_or(Some(1), |step| step.parse().ok().filter(|step| *step > 0))?;
        Some((from..=to).step_by(step).fold(bits, |bits, value| bits | 1 << value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowance(schedule: &str, at: &str) -> usize {
        let freeze = PoolBudget {
            nodes: "0".into(),
            reasons: vec![],
            schedule: Some(schedule.into()),
            duration: Some(minutes(480)),
        };
        let budgets = vec![PoolBudget { nodes: "25%".into(), ..PoolBudget::default() }, freeze];
        NodePool { name: "default".into(), budgets, ..NodePool::default() }.allowance(
            10,
            CauseKind::Empty,
            at.parse().unwrap(),
        )
    }

    #[test]
    fn a_scheduled_budget_holds_only_during_its_hours() {
        assert_eq!(allowance("0 9 * * mon-fri", "2026-03-02T16:59:00Z"), 0);
        assert_eq!(allowance("0 9 * * mon-fri", "2026-03-02T17:00:00Z"), 3);
        assert_eq!(allowance("0 9 * * mon-fri", "2026-03-01T12:00:00Z"), 3);
        assert_eq!(allowance("*/30 0,12 1 * 3", "2026-03-04T13:00:00Z"), 0);
    }

    #[test]
    fn an_empty_list_of_budgets_sets_no_limit() {
        assert_eq!(NodePool::default().allowance(10, CauseKind::Health, Timestamp::UNIX_EPOCH), usize::MAX);
    }

    #[test]
    fn an_unreadable_schedule_allows_nothing() {
        assert_eq!(allowance("at nine", "2026-03-01T12:00:00Z"), 0);
        assert_eq!(allowance("0 99 * * *", "2026-03-01T12:00:00Z"), 0);
    }
}

//! What the summary says of EC2's status checks, beyond the repairs that they start.

use jiff::SignedDuration;

use super::{Fleet, NAMED, Needs};
use crate::{fleet::summary::FleetSummary, minutes, text::moment};

/// How long the status checks may go unread before the summary warns of it.
const LASTING: SignedDuration = minutes(3);

impl Fleet<'_> {
    pub(super) fn report_status_checks(&self, summary: &mut FleetSummary, last: Option<&FleetSummary>) {
        let Some(statuses) = &self.readings.instance_statuses else {
            let since =
                last.and_then(|last| last.status_checks_unread_since).unwrap_or(self.now).min(self.now);
            summary.status_checks_unread_since = Needs::instance_statuses(self.machines).then_some(since);
            if summary.status_checks_unread_since.is_some() && self.now >= since + LASTING {
                summary.status_check_warnings.push(format!(
                    "status checks and scheduled events have gone unread since {}; the sweeper's log says why",
                    moment(since)
                ));
            }
            return;
        };
        let failing = statuses.values().filter(|status| !status.reported_checks.is_empty());
        let warnings = failing.filter_map(|status| {
            let name = self.machines.get(&status.id)?.node.map_or(status.id.as_str(), |node| &node.name);
            let checks = status.reported_checks.join(" and ");
            Some(format!(
                "{name} fails {checks}, which starts no repair; `offramp retire {}` replaces it",
                status.id
            ))
        });
        summary.status_check_warnings.extend(warnings.take(NAMED));
    }
}

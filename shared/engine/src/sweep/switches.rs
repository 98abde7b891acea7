//! Reads what may hold voluntary retirements from outside: Pauses, gates and zonal shifts.

use std::collections::{BTreeMap, BTreeSet};

use futures::{future::join_all, join};
use jiff::SignedDuration;
use offramp_core::{
    aws::ZonalShift,
    fleet::Inventory,
    kubernetes::node_changes,
    policy::{
        PrometheusQuery, metrics,
        signal::{GateState, Signal},
    },
    seconds,
};

use crate::{Api, Engine, Result};

/// The time limit of each read, in case a server hangs.
const LONGEST_READ: SignedDuration = seconds(4);

impl Engine {
    /// Returns the state of each gate. One that cannot be read is closed.
    pub async fn read_gates(
        &self,
        signals: BTreeSet<Signal>,
        limit: SignedDuration,
    ) -> BTreeMap<Signal, GateState> {
        let limit = limit.min(LONGEST_READ);
        let (mut alarms, mut queries) = (Vec::new(), Vec::new());
        for signal in signals {
            match signal {
                Signal::Alarm(name) => alarms.push(name),
                Signal::Query(query) => queries.push(query),
            }
        }
        let of_alarms = async {
            if alarms.is_empty() {
                return Vec::new();
            }
            let states = self.within(Api::Cloud, limit, self.cloud.alarm_states(&alarms)).await;
            let state = |name: &String| match &states {
                Ok(states) => GateState::of_alarm(name, states.get(name).map(String::as_str)),
                Err(error) => GateState::unreadable(&error.message),
            };
            alarms.iter().map(|name| (Signal::Alarm(name.clone()), state(name))).collect()
        };
        let of_queries = join_all(queries.into_iter().map(|query| self.read_query(query, limit)));
        let (of_alarms, of_queries) = join!(of_alarms, of_queries);
        of_alarms.into_iter().chain(of_queries).collect()
    }

    async fn read_query(&self, asked: PrometheusQuery, limit: SignedDuration) -> (Signal, GateState) {
        let api = if asked.service.is_some() { Api::Cluster } else { Api::Cloud };
        let state = self.within(api, limit, self.state_of_query(&asked)).await;
        (Signal::Query(asked), state.unwrap_or_else(|error| GateState::unreadable(error.message)))
    }

    async fn state_of_query(&self, asked: &PrometheusQuery) -> Result<GateState> {
        let run = async |query: String| match &asked.service {
            Some(service) => self.cluster.query_prometheus_service(service, &query).await,
            None => self.cloud.query_prometheus(asked.url.as_deref().unwrap_or_default(), &query).await,
        };
        let series = run(asked.query.clone()).await?;
        for name in metrics::named_in(&asked.query).into_iter().filter(|_| series.is_empty()) {
            // A week of samples is costly to read, unless there are hardly any.
            if !run(format!("absent({name})")).await?.is_empty()
                && !run(format!("absent_over_time({name}[1w])")).await?.is_empty()
            {
                return Ok(GateState::of_unknown_metric(name));
            }
        }
        Ok(GateState::of_series(&series))
    }

    /// Reads the zonal shifts. EKS's taint shows a shift even where ARC cannot be asked.
    pub(super) async fn read_zonal_shifts(
        &self,
        inventory: &Inventory,
        limit: SignedDuration,
    ) -> Result<Vec<ZonalShift>, String> {
        if let Some(node) = inventory.nodes.iter().find(|node| node_changes::is_in_impaired_zone(node)) {
            return Ok(vec![ZonalShift { group: None, away_from: format!("the zone of {}", node.name) }]);
        }
        let enabled = inventory.groups.values().filter(|group| group.zonal_shift_enabled);
        let groups: Vec<_> = enabled.map(|group| group.name.clone()).collect();
        let shifts = self.within(Api::Cloud, limit.min(LONGEST_READ), self.cloud.zonal_shifts(&groups)).await;
        shifts.map_err(|error| error.message)
    }
}

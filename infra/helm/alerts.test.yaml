# For `promtool test rules`. All is well for 20 minutes, and by the 40th everything has gone wrong.
rule_files: [offramp/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'offramp_build_info', values: 1x20 }
      - { series: 'offramp_last_sweep_timestamp_seconds', values: 0+60x20 1200x20 }
      - { series: 'offramp_longest_blocked_seconds', values: 0x20 0+60x20 }
      - { series: 'offramp_retirements_total{cause="Spot",outcome="Undrained"}', values: 3x30 4x10 }
      - { series: 'offramp_retirements_total{cause="Spot",outcome="Forced"}', values: 3x30 4x10 }
      - { series: 'offramp_retirements_total{cause="Spot",outcome="Unrecovered"}', values: 3x30 4x10 }
      - { series: 'offramp_rolls{phase="Halted"}', values: 0x30 1x10 }
      - { series: 'offramp_unrepaired_nodes', values: 0x30 1x10 }
      - { series: 'offramp_circuit_breakers', values: 0x30 1x10 }
      - { series: 'offramp_unreadable_objects', values: 0x30 1x10 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 20m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="OfframpExporterDown"}', value: 1 }
          - { labels: '{alertname="OfframpSweepsStopped"}', value: 1 }
          - { labels: '{alertname="OfframpDrainStuck"}', value: 1 }
          - { labels: '{alertname="OfframpUndrainedTermination"}', value: 1 }
          - { labels: '{alertname="OfframpForcedTermination"}', value: 1 }
          - { labels: '{alertname="OfframpWorkloadUnrecovered"}', value: 1 }
          - { labels: '{alertname="OfframpRollHalted"}', value: 1 }
          - { labels: '{alertname="OfframpNodeUnrepaired"}', value: 1 }
          - { labels: '{alertname="OfframpCircuitBreakerTripped"}', value: 1 }
          - { labels: '{alertname="OfframpUnreadableObject"}', value: 1 }
  # In shadow mode no sweep is recorded.
  - interval: 1m
    input_series:
      - { series: 'offramp_build_info', values: 1x40 }
      - { series: 'offramp_last_sweep_timestamp_seconds', values: 0x40 }
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="OfframpNeverSwept",severity="warning"}', value: 1 }

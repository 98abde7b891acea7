groups:
  - name: offramp
    rules:
      - alert: OfframpExporterDown
        expr: absent(offramp_build_info)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: No metrics of Offramp have been scraped for 10 minutes.
          runbook: docs/reference/metrics.md
      - alert: OfframpNeverSwept
        expr: offramp_last_sweep_timestamp_seconds == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: No sweep is on record. The functions are in shadow mode, or have never reached the cluster.
          runbook: docs/alarms.md#silentsweeper
      - alert: OfframpSweepsStopped
        expr: time() - (offramp_last_sweep_timestamp_seconds > 0) > 300
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No sweep has ended for 10 minutes.
          runbook: docs/alarms.md#silentsweeper
      - alert: OfframpDrainStuck
        expr: offramp_longest_blocked_seconds > 900
        labels: { severity: warning }
        annotations:
          summary: A drain has been blocked for 15 minutes.
          runbook: docs/alarms.md#stuckdrain
      - alert: OfframpUndrainedTermination
        expr: increase(offramp_retirements_total{outcome="Undrained"}[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: An instance went away with pods still on it.
          runbook: docs/alarms.md#undrainedtermination
      - alert: OfframpForcedTermination
        expr: increase(offramp_retirements_total{outcome="Forced"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: An instance went away after pods were forced off it, or with a local volume.
          runbook: docs/alarms.md#forcedtermination
      - alert: OfframpWorkloadUnrecovered
        expr: increase(offramp_retirements_total{outcome="Unrecovered"}[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: A workload did not recover from a drain.
          runbook: docs/reference/workloads.md
      - alert: OfframpRollHalted
        expr: offramp_rolls{phase="Halted"} > 0
        labels: { severity: warning }
        annotations:
          summary: A roll has halted.
          runbook: docs/upgrades.md
      - alert: OfframpNodeUnrepaired
        expr: offramp_unrepaired_nodes > 0
        labels: { severity: warning }
        annotations:
          summary: A node has been due for repair for 30 minutes and nothing is repairing it.
          runbook: docs/alarms.md#unrepairednode
      - alert: OfframpCircuitBreakerTripped
        expr: offramp_circuit_breakers > 0
        labels: { severity: warning }
        annotations:
          summary: A circuit breaker has stopped repairs or replacements.
          runbook: docs/alarms.md#braketripped
      - alert: OfframpUnreadableObject
        expr: offramp_unreadable_objects > 0
        labels: { severity: warning }
        annotations:
          summary: A Retirement or Roll cannot be decoded, so its work has stopped.
          runbook: docs/alarms.md#unreadableobject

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
          summary: Offramp's functions have never checked this cluster. They are in shadow mode, or cannot reach it.
          runbook: docs/alarms.md#silentsweeper
      - alert: OfframpSweepsStopped
        expr: time() - (offramp_last_sweep_timestamp_seconds > 0) > 300
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Offramp's check of the fleet, due each minute, has not finished for 10 minutes, so repairs, Rolls and notifications have stopped. Run `offramp doctor --cluster NAME`.
          runbook: docs/alarms.md#silentsweeper
      - alert: OfframpDrainStuck
        expr: offramp_longest_blocked_seconds > 900
        labels: { severity: warning }
        annotations:
          summary: A drain has been blocked for 15 minutes. `offramp status` names the pod and the fix.
          runbook: docs/alarms.md#stuckdrain
      - alert: OfframpUndrainedTermination
        expr: increase(offramp_retirements_total{outcome="Undrained"}[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: An instance went down with pods still on it. `offramp history` names them.
          runbook: docs/alarms.md#undrainedtermination
      - alert: OfframpForcedTermination
        expr: increase(offramp_retirements_total{outcome="Forced"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: An instance was terminated after pods were stopped by force or its kubelet died, or a local volume was lost with it. `offramp history` names them.
          runbook: docs/alarms.md#forcedtermination
      - alert: OfframpWorkloadUnrecovered
        expr: increase(offramp_retirements_total{outcome="Unrecovered"}[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: A workload did not become Ready again after a drain. `offramp history` names it.
          runbook: docs/reference/workloads.md
      - alert: OfframpRollHalted
        expr: offramp_rolls{phase="Halted"} > 0
        labels: { severity: warning }
        annotations:
          summary: A Roll has halted. `offramp status` says why, and how to go back.
          runbook: docs/upgrades.md
      - alert: OfframpNodeUnrepaired
        expr: offramp_unrepaired_nodes > 0
        labels: { severity: warning }
        annotations:
          summary: An unhealthy node has been due for repair for 30 minutes, and nothing is repairing it. `offramp status` says why.
          runbook: docs/alarms.md#unrepairednode
      - alert: OfframpCircuitBreakerTripped
        expr: offramp_circuit_breakers > 0
        labels: { severity: warning }
        annotations:
          summary: Offramp has stopped repairs, because too many nodes are unhealthy or new ones fail to join. `offramp status` says which.
          runbook: docs/alarms.md#braketripped
      - alert: OfframpUnreadableObject
        expr: offramp_unreadable_objects > 0
        labels: { severity: warning }
        annotations:
          summary: Offramp cannot read a Retirement or Roll, so the work on it has stopped. `offramp status` names it and the fix.
          runbook: docs/alarms.md#unreadableobject

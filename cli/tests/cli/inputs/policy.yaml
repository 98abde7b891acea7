apiVersion: offramp.internal/v1
kind: RetirementPolicy
metadata:
  name: default
spec:
  budget: {nodes: "20%", maxNodes: 3}
  health:
    mode: Report
  overrides:
    - groups: [workers]
      drain:
        hookDeadline: 10m

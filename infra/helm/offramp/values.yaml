# The spec of the RetirementPolicy. While this is empty, the chart leaves the policy to you.
policy: {}

# Lets the functions only read, for shadow mode.
shadow: false
# The ValidatingAdmissionPolicies. Set to false on Kubernetes 1.29, which has none.
admissionPolicy: true
# Lets the functions scale Deployments, for remedies.extraReplica.
extraReplica: false
# Lets the functions relabel pods, so that a single replica's successor starts first. Needs admissionPolicy.
startNewFirst: true
# Lets the functions create and delete Karpenter's NodeClaims, to roll NodePools. Needs admissionPolicy.
nodePools: false
# Services that gates may query, each as NAMESPACE/NAME:PORT.
prometheusServices: []
# Where your team reads Offramp's docs folder, with no slash at the end. Each alert links to its runbook there.
docsUrl: docs

exporter:
  enabled: false
  image:
    # Required with the exporter: where you keep the release's image.
    repository: ""
    # By default the chart's appVersion.
    tag: ""
  imagePullSecrets: []
  resources:
    requests: { cpu: 10m, memory: 64Mi }
    limits: { memory: 256Mi }
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  # For the Prometheus Operator.
  serviceMonitor: { enabled: false, labels: {} }
  prometheusRule: { enabled: false, labels: {} }
  # A ConfigMap for Grafana's sidecar.
  grafanaDashboard: { enabled: false, labels: { grafana_dashboard: "1" } }

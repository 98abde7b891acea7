enableSqsTerminationDraining: true
queueURL: https://sqs.eu-west-1.amazonaws.com/123456789012/nth
managedTag: nth/managed
replicas: 2
resources:
  requests: {memory: 64Mi}
workers: 20
taintNode: true
excludeFromLoadBalancers: true
podTerminationGracePeriod: 60
completeLifecycleActionDelaySeconds: 30
heartbeatInterval: 60
heartbeatUntil: 7200
enablePrometheusServer: true
logLevel: debug
webhookURL: https://hooks.example/not-to-be-printed
webhookHeaders: '{"Authorization": "Bearer not-to-be-printed"}'
webhookTemplate: |
  {"text": "{{ .NodeName }} in {{ .AvailabilityZone }}: {{ .Description }}"}

# A workload for each of the usual verdicts.
kind: Node
metadata: {name: node-a, uid: node-a, creationTimestamp: "2026-01-01T00:00:00Z"}
spec: {providerID: "aws:///eu-west-1a/i-0f00000000000000a"}
status:
  allocatable: {cpu: "4", pods: "29"}
  conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]
---
kind: Node
metadata: {name: node-b, uid: node-b, creationTimestamp: "2026-01-01T00:00:00Z"}
spec: {providerID: "aws:///eu-west-1a/i-0f00000000000000b"}
status:
  allocatable: {cpu: "4", pods: "29"}
  conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]
---
kind: Deployment
metadata: {name: web, namespace: shop}
spec: {replicas: 3}
---
kind: Pod
metadata: {name: web-7c9d5-k2x8p, namespace: shop, uid: web-7c9d5-k2x8p, creationTimestamp: "2026-01-01T00:00:00Z", labels: {pod-template-hash: 7c9d5},
  ownerReferences: [{controller: true, kind: ReplicaSet, name: web-7c9d5}]}
spec: {nodeName: node-a}
status: {phase: Running, conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]}
---
kind: Pod
metadata: {name: web-7c9d5-w4m6z, namespace: shop, uid: web-7c9d5-w4m6z, creationTimestamp: "2026-01-01T00:00:00Z", labels: {pod-template-hash: 7c9d5},
  ownerReferences: [{controller: true, kind: ReplicaSet, name: web-7c9d5}]}
spec: {nodeName: node-a}
status: {phase: Running, conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]}
---
kind: Pod
metadata: {name: web-7c9d5-z9q7t, namespace: shop, uid: web-7c9d5-z9q7t, creationTimestamp: "2026-01-01T00:00:00Z", labels: {pod-template-hash: 7c9d5},
  ownerReferences: [{controller: true, kind: ReplicaSet, name: web-7c9d5}]}
spec: {nodeName: node-b}
status: {phase: Running, conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]}
---
kind: Deployment
metadata: {name: gateway, namespace: shop}
spec: {replicas: 1}
---
kind: Pod
metadata: {name: gateway-7c9d5-b5n2v, namespace: shop, uid: gateway-7c9d5-b5n2v, creationTimestamp: "2026-01-01T00:00:00Z", labels: {pod-template-hash: 7c9d5},
  ownerReferences: [{controller: true, kind: ReplicaSet, name: gateway-7c9d5}]}
spec: {nodeName: node-a}
status: {phase: Running, conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]}
---
kind: StatefulSet
metadata: {name: db, namespace: shop}
spec: {replicas: 3}
---
kind: Pod
metadata: {name: db-0, namespace: shop, uid: db-0, creationTimestamp: "2026-01-01T00:00:00Z",
  ownerReferences: [{controller: true, kind: StatefulSet, name: db}]}
spec: {nodeName: node-a}
status: {phase: Running, conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]}
---
kind: Pod
metadata: {name: db-1, namespace: shop, uid: db-1, creationTimestamp: "2026-01-01T00:00:00Z",
  ownerReferences: [{controller: true, kind: StatefulSet, name: db}]}
spec: {nodeName: node-a}
status: {phase: Running, conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]}
---
kind: Pod
metadata: {name: db-2, namespace: shop, uid: db-2, creationTimestamp: "2026-01-01T00:00:00Z",
  ownerReferences: [{controller: true, kind: StatefulSet, name: db}]}
spec: {nodeName: node-b}
status: {phase: Running, conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]}
---
kind: Job
metadata: {name: report, namespace: shop}
spec: {backoffLimit: 0}
---
kind: Pod
metadata: {name: report-h8d4s, namespace: shop, uid: report-h8d4s, creationTimestamp: "2026-01-01T00:00:00Z",
  ownerReferences: [{controller: true, kind: Job, name: report}]}
spec: {nodeName: node-a, restartPolicy: Never}
status: {phase: Running, conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]}
---
kind: Pod
metadata: {name: debug, namespace: shop, uid: debug, creationTimestamp: "2026-01-01T00:00:00Z"}
spec: {nodeName: node-a}
status: {phase: Running, conditions: [{type: Ready, status: "True", lastTransitionTime: "2026-01-01T00:00:00Z"}]}

apiVersion: v1
items:
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: "2026-09-01T08:00:00Z"
    labels:
      eks.amazonaws.com/nodegroup: general
      topology.kubernetes.io/zone: eu-west-1a
    name: node-a
    uid: uid-node-a
  spec:
    providerID: aws:///eu-west-1a/i-0f00000000000000a
  status:
    allocatable: {cpu: 1930m, memory: 7Gi, pods: "29"}
    conditions:
    - {lastTransitionTime: "2026-09-01T08:01:00Z", status: "True", type: Ready}
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: "2026-09-01T08:00:00Z"
    labels:
      eks.amazonaws.com/nodegroup: general
      topology.kubernetes.io/zone: eu-west-1b
    name: node-b
    uid: uid-node-b
  spec:
    providerID: aws:///eu-west-1b/i-0f00000000000000b
  status:
    allocatable: {cpu: 1930m, memory: 7Gi, pods: "29"}
    conditions:
    - {lastTransitionTime: "2026-09-01T08:01:00Z", status: "True", type: Ready}
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: "2026-09-02T12:00:00Z"
    labels: {app: api, pod-template-hash: 7c9d5}
    name: api-7c9d5-k2x8p
    namespace: bank
    ownerReferences:
    - {controller: true, kind: ReplicaSet, name: api-7c9d5}
    uid: uid-api-7c9d5-k2x8p
  spec:
    containers:
    - {name: main, resources: {requests: {cpu: 100m}}}
    nodeName: node-a
    terminationGracePeriodSeconds: 30
  status:
    conditions:
    - {lastTransitionTime: "2026-09-02T12:00:10Z", status: "True", type: Ready}
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: "2026-09-02T12:00:00Z"
    labels: {app: api, pod-template-hash: 7c9d5}
    name: api-7c9d5-w4m6z
    namespace: bank
    ownerReferences:
    - {controller: true, kind: ReplicaSet, name: api-7c9d5}
    uid: uid-api-7c9d5-w4m6z
  spec:
    containers:
    - {name: main, resources: {requests: {cpu: 100m}}}
    nodeName: node-b
    terminationGracePeriodSeconds: 30
  status:
    conditions:
    - {lastTransitionTime: "2026-09-02T12:00:10Z", status: "True", type: Ready}
    phase: Running
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: "2026-09-02T12:00:00Z"
    labels: {app: ledger}
    name: ledger-0
    namespace: bank
    ownerReferences:
    - {controller: true, kind: StatefulSet, name: ledger}
    uid: uid-ledger-0
  spec:
    containers:
    - {name: main, resources: {requests: {cpu: 100m}}}
    nodeName: node-b
    terminationGracePeriodSeconds: 30
  status:
    conditions:
    - {lastTransitionTime: "2026-09-02T12:00:10Z", status: "True", type: Ready}
    phase: Running
- apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata: {generation: 1, name: ledger, namespace: bank}
  spec:
    minAvailable: 1
    selector:
      matchLabels: {app: ledger}
  status: {currentHealthy: 1, desiredHealthy: 1, disruptionsAllowed: 0, expectedPods: 1, observedGeneration: 1}
- apiVersion: apps/v1
  kind: Deployment
  metadata: {name: api, namespace: bank}
  spec: {replicas: 2}
kind: List

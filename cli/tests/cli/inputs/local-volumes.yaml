# node-a has a local volume in use. node-b has one with no pod, from when it was called node-former.
# node-c has a zonal volume and a released one.
kind: List
items:
  - kind: Node
    metadata: {name: node-a, labels: {kubernetes.io/hostname: node-a, topology.kubernetes.io/zone: eu-west-1a}}
    spec: {providerID: "aws:///eu-west-1a/i-0f00000000000000a"}
    status:
      allocatable: {pods: "20"}
      conditions: [{type: Ready, status: "True"}]
  - kind: Node
    metadata: {name: node-b, labels: {kubernetes.io/hostname: node-b, topology.kubernetes.io/zone: eu-west-1a}}
    spec: {providerID: "aws:///eu-west-1a/i-0f00000000000000b"}
    status:
      allocatable: {pods: "20"}
      conditions: [{type: Ready, status: "True"}]
  - kind: Node
    metadata: {name: node-former, labels: {kubernetes.io/hostname: node-former, topology.kubernetes.io/zone: eu-west-1a}}
    spec: {providerID: "aws:///eu-west-1a/i-0f00000000000000b"}
    status:
      allocatable: {pods: "20"}
      conditions: [{type: Ready, status: "Unknown"}]
  - kind: Node
    metadata: {name: node-c, labels: {kubernetes.io/hostname: node-c, topology.kubernetes.io/zone: eu-west-1a}}
    spec: {providerID: "aws:///eu-west-1a/i-0f00000000000000c"}
    status:
      allocatable: {pods: "20"}
      conditions: [{type: Ready, status: "True"}]
  - kind: Pod
    metadata:
      name: ledger-0
      namespace: shop
      ownerReferences: [{kind: StatefulSet, name: ledger, controller: true}]
    spec:
      nodeName: node-a
      volumes: [{name: data, persistentVolumeClaim: {claimName: data-ledger-0}}]
    status: {phase: Running, conditions: [{type: Ready, status: "True"}]}
  - kind: Pod
    metadata:
      name: mail-0
      labels: {app: mail}
      namespace: shop
      ownerReferences: [{kind: StatefulSet, name: mail, controller: true}]
    spec:
      nodeName: node-c
      volumes: [{name: data, persistentVolumeClaim: {claimName: data-mail-0}}]
    status: {phase: Running, conditions: [{type: Ready, status: "True"}]}
  - kind: PersistentVolume
    metadata: {name: disk-a}
    spec:
      local: {path: /mnt/disk}
      claimRef: {namespace: shop, name: data-ledger-0}
      nodeAffinity:
        required:
          nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node-a]}]}]
    status: {phase: Bound}
  - kind: PersistentVolume
    metadata: {name: disk-b}
    spec:
      local: {path: /mnt/disk}
      claimRef: {namespace: shop, name: archive}
      nodeAffinity:
        required:
          nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node-former]}]}]
    status: {phase: Bound}
  - kind: PersistentVolume
    metadata: {name: disk-c}
    spec:
      local: {path: /mnt/disk}
      claimRef: {namespace: shop, name: deleted}
      nodeAffinity:
        required:
          nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [node-c]}]}]
    status: {phase: Released}
  - kind: PersistentVolume
    metadata: {name: ebs}
    spec:
      csi: {driver: ebs.csi.aws.com, volumeHandle: vol-1}
      claimRef: {namespace: shop, name: data-mail-0}
      nodeAffinity:
        required:
          nodeSelectorTerms: [{matchExpressions: [{key: topology.kubernetes.io/zone, operator: In, values: [eu-west-1a]}]}]
    status: {phase: Bound}
  - kind: PodDisruptionBudget
    metadata: {name: mail, namespace: shop}
    spec: {maxUnavailable: 1, selector: {matchLabels: {app: mail}}}

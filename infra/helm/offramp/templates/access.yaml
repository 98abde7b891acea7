{{- /* Generated from the source of `offramp manifest`. */}}
{{- if ne .Release.Namespace "offramp" }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: offramp
  labels:
    app.kubernetes.io/name: offramp
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
{{- end }}
{{- if and true .Values.shadow }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp
  labels:
    app.kubernetes.io/name: offramp
rules:
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - get
  - list
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - persistentvolumeclaims
  verbs:
  - get
- apiGroups:
  - ""
  resources:
  - persistentvolumes
  verbs:
  - get
  - list
- apiGroups:
  - "*"
  resources:
  - "*/scale"
  verbs:
  - get
- apiGroups:
  - policy
  resources:
  - poddisruptionbudgets
  verbs:
  - list
  - watch
- apiGroups:
  - storage.k8s.io
  resources:
  - volumeattachments
  verbs:
  - list
- apiGroups:
  - karpenter.sh
  resources:
  - nodepools
  verbs:
  - list
- apiGroups:
  - offramp.internal
  resources:
  - retirementpolicies
  verbs:
  - get
- apiGroups:
  - offramp.internal
  resources:
  - retirements
  verbs:
  - get
  - list
- apiGroups:
  - offramp.internal
  resources:
  - pauses
  verbs:
  - list
- apiGroups:
  - offramp.internal
  resources:
  - rolls
  verbs:
  - list
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - get
- apiGroups:
  - apps
  resources:
  - replicasets
  verbs:
  - get
- apiGroups:
  - apps
  resources:
  - statefulsets
  verbs:
  - get
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - get
- apiGroups:
  - argoproj.io
  resources:
  - rollouts
  verbs:
  - get
- apiGroups:
  - apps.kruise.io
  resources:
  - clonesets
  verbs:
  - get
- apiGroups:
  - apps.kruise.io
  resources:
  - statefulsets
  verbs:
  - get
- apiGroups:
  - core.strimzi.io
  resources:
  - strimzipodsets
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp
  labels:
    app.kubernetes.io/name: offramp
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: offramp
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: offramp
  labels:
    app.kubernetes.io/name: offramp
  namespace: offramp
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: offramp
  labels:
    app.kubernetes.io/name: offramp
  namespace: offramp
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: offramp
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
{{- end }}
{{- if and true (not .Values.shadow) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp
  labels:
    app.kubernetes.io/name: offramp
rules:
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - get
  - list
  - patch
  - delete
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
  - watch
  - delete
- apiGroups:
  - ""
  resources:
  - pods/eviction
  verbs:
  - create
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ""
  resources:
  - persistentvolumeclaims
  verbs:
  - get
- apiGroups:
  - ""
  resources:
  - persistentvolumes
  verbs:
  - get
  - list
- apiGroups:
  - "*"
  resources:
  - "*/scale"
  verbs:
  - get
- apiGroups:
  - policy
  resources:
  - poddisruptionbudgets
  verbs:
  - list
  - watch
- apiGroups:
  - storage.k8s.io
  resources:
  - volumeattachments
  verbs:
  - list
- apiGroups:
  - karpenter.sh
  resources:
  - nodepools
  verbs:
  - list
- apiGroups:
  - offramp.internal
  resources:
  - retirementpolicies
  verbs:
  - get
- apiGroups:
  - offramp.internal
  resources:
  - retirements
  verbs:
  - get
  - list
  - create
  - delete
- apiGroups:
  - offramp.internal
  resources:
  - retirements/status
  verbs:
  - update
- apiGroups:
  - offramp.internal
  resources:
  - pastretirements
  verbs:
  - create
  - deletecollection
- apiGroups:
  - offramp.internal
  resources:
  - pauses
  verbs:
  - list
- apiGroups:
  - offramp.internal
  resources:
  - rolls
  verbs:
  - list
  - create
  - delete
- apiGroups:
  - offramp.internal
  resources:
  - rolls/status
  verbs:
  - update
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - get
- apiGroups:
  - apps
  resources:
  - replicasets
  verbs:
  - get
- apiGroups:
  - apps
  resources:
  - statefulsets
  verbs:
  - get
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - get
- apiGroups:
  - argoproj.io
  resources:
  - rollouts
  verbs:
  - get
- apiGroups:
  - apps.kruise.io
  resources:
  - clonesets
  verbs:
  - get
- apiGroups:
  - apps.kruise.io
  resources:
  - statefulsets
  verbs:
  - get
- apiGroups:
  - core.strimzi.io
  resources:
  - strimzipodsets
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp
  labels:
    app.kubernetes.io/name: offramp
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: offramp
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: offramp
  labels:
    app.kubernetes.io/name: offramp
  namespace: offramp
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  - create
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: offramp
  labels:
    app.kubernetes.io/name: offramp
  namespace: offramp
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: offramp
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-viewer
  labels:
    app.kubernetes.io/name: offramp
rules:
- apiGroups:
  - offramp.internal
  resources:
  - retirements
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - offramp.internal
  resources:
  - pastretirements
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - offramp.internal
  resources:
  - rolls
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - offramp.internal
  resources:
  - pauses
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - offramp.internal
  resources:
  - retirementpolicies
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - get
  - list
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
- apiGroups:
  - ""
  resources:
  - persistentvolumes
  verbs:
  - list
- apiGroups:
  - policy
  resources:
  - poddisruptionbudgets
  verbs:
  - list
- apiGroups:
  - ""
  resources:
  - services
  verbs:
  - list
- apiGroups:
  - elbv2.k8s.aws
  resources:
  - targetgroupbindings
  verbs:
  - list
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - list
- apiGroups:
  - apps
  resources:
  - replicasets
  verbs:
  - list
- apiGroups:
  - apps
  resources:
  - statefulsets
  verbs:
  - list
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - list
- apiGroups:
  - argoproj.io
  resources:
  - rollouts
  verbs:
  - list
- apiGroups:
  - apps.kruise.io
  resources:
  - clonesets
  verbs:
  - list
- apiGroups:
  - apps.kruise.io
  resources:
  - statefulsets
  verbs:
  - list
- apiGroups:
  - core.strimzi.io
  resources:
  - strimzipodsets
  verbs:
  - list
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  resourceNames:
  - fleet
- apiGroups:
  - rbac.authorization.k8s.io
  resources:
  - clusterrolebindings
  verbs:
  - get
  resourceNames:
  - offramp
  - offramp-start-new-first
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-requester
  labels:
    app.kubernetes.io/name: offramp
rules:
- apiGroups:
  - offramp.internal
  resources:
  - retirements
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - offramp.internal
  resources:
  - pastretirements
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - offramp.internal
  resources:
  - rolls
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - offramp.internal
  resources:
  - pauses
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - offramp.internal
  resources:
  - retirementpolicies
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - get
  - list
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
- apiGroups:
  - ""
  resources:
  - persistentvolumes
  verbs:
  - list
- apiGroups:
  - policy
  resources:
  - poddisruptionbudgets
  verbs:
  - list
- apiGroups:
  - ""
  resources:
  - services
  verbs:
  - list
- apiGroups:
  - elbv2.k8s.aws
  resources:
  - targetgroupbindings
  verbs:
  - list
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - list
- apiGroups:
  - apps
  resources:
  - replicasets
  verbs:
  - list
- apiGroups:
  - apps
  resources:
  - statefulsets
  verbs:
  - list
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - list
- apiGroups:
  - argoproj.io
  resources:
  - rollouts
  verbs:
  - list
- apiGroups:
  - apps.kruise.io
  resources:
  - clonesets
  verbs:
  - list
- apiGroups:
  - apps.kruise.io
  resources:
  - statefulsets
  verbs:
  - list
- apiGroups:
  - core.strimzi.io
  resources:
  - strimzipodsets
  verbs:
  - list
- apiGroups:
  - offramp.internal
  resources:
  - retirements
  verbs:
  - create
  - patch
  - update
- apiGroups:
  - offramp.internal
  resources:
  - rolls
  verbs:
  - create
  - patch
  - update
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  resourceNames:
  - fleet
- apiGroups:
  - rbac.authorization.k8s.io
  resources:
  - clusterrolebindings
  verbs:
  - get
  resourceNames:
  - offramp
  - offramp-start-new-first
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-exporter
  labels:
    app.kubernetes.io/name: offramp
rules:
- apiGroups:
  - offramp.internal
  resources:
  - retirements
  verbs:
  - list
- apiGroups:
  - offramp.internal
  resources:
  - rolls
  verbs:
  - list
- apiGroups:
  - offramp.internal
  resources:
  - pauses
  verbs:
  - list
- apiGroups:
  - offramp.internal
  resources:
  - retirementpolicies
  verbs:
  - get
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  resourceNames:
  - fleet
{{- if .Values.admissionPolicy }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: offramp-records
  labels:
    app.kubernetes.io/name: offramp
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - offramp.internal
      apiVersions:
      - v1
      operations:
      - CREATE
      - UPDATE
      resources:
      - retirements
      - rolls
  variables:
  - name: before
    expression: "oldObject == null ? dyn({}) : dyn(oldObject)"
  - name: after
    expression: dyn(object)
  - name: unlisted
    expression: "(variables.before.map(key, string(key)) + variables.after.map(key, string(key))).filter(key, !(key in [\"apiVersion\", \"kind\", \"metadata\", \"spec\"]) && variables.before[?key] != variables.after[?key]).map(key, '' + key) + (variables.before.?metadata.orValue({}).map(key, string(key)) + variables.after.?metadata.orValue({}).map(key, string(key))).filter(key, !(key in [\"generation\", \"managedFields\", \"resourceVersion\", \"name\", \"generateName\", \"uid\", \"creationTimestamp\", \"labels\", \"annotations\"]) && variables.before.?metadata.orValue({})[?key] != variables.after.?metadata.orValue({})[?key]).map(key, 'metadata.' + key) + (variables.before.?spec.orValue({}).map(key, string(key)) + variables.after.?spec.orValue({}).map(key, string(key))).filter(key, !(key in (request.kind.kind == 'Retirement' ? [\"requestedAt\", \"requestedBy\", \"reason\", \"cancelledAt\"] : [\"group\", \"nodePool\", \"to\", \"all\", \"olderThan\", \"approved\", \"approvedBy\", \"byZone\", \"after\", \"resumes\", \"paused\", \"aborted\"] + (oldObject == null ? [\"ttlAfterFinished\", \"forDrift\", \"requestedBy\", \"stages\", \"promoteTo\"] : []))) && variables.before.?spec.orValue({})[?key] != variables.after.?spec.orValue({})[?key]).map(key, 'spec.' + key)"
  validations:
  - expression: >-
      size(variables.unlisted) == 0 ||
      authorizer.requestResource.check('delete').allowed()
    messageExpression: "\"only those who may delete this object may change its \" + variables.unlisted[0]"
    reason: Forbidden
  - expression: "!has(variables.after.?spec.orValue({}).requestedBy) || (request.kind.kind == 'Roll' ? variables.after.?spec.orValue({}).requestedBy == request.userInfo.username || variables.after.?spec.orValue({}).?requestedBy == variables.before.?spec.orValue({}).?requestedBy : variables.after.?spec.orValue({}).requestedBy.user == request.userInfo.username || (variables.after.?spec.orValue({}).?requestedBy == variables.before.?spec.orValue({}).?requestedBy && (!has(variables.after.?spec.orValue({}).requestedAt) || variables.after.?spec.orValue({}).?requestedAt == variables.before.?spec.orValue({}).?requestedAt || timestamp(variables.after.?spec.orValue({}).requestedAt) != timestamp(variables.after.?spec.orValue({}).requestedBy.at))))"
    messageExpression: "'requestedBy and approvedBy may name only you, ' + request.userInfo.username"
    reason: Forbidden
  - expression: "!has(variables.after.?spec.orValue({}).approvedBy) || variables.after.?spec.orValue({}).approvedBy.all(stage, variables.after.?spec.orValue({}).approvedBy[stage] == request.userInfo.username || variables.after.?spec.orValue({}).approvedBy[?stage] == variables.before.?spec.orValue({}).?approvedBy[?stage])"
    messageExpression: "'requestedBy and approvedBy may name only you, ' + request.userInfo.username"
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: offramp-records
  labels:
    app.kubernetes.io/name: offramp
spec:
  policyName: offramp-records
  validationActions:
  - Deny
{{- end }}
{{- if and .Values.extraReplica .Values.shadow }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-extra-replica
  labels:
    app.kubernetes.io/name: offramp
rules:
- apiGroups:
  - autoscaling
  resources:
  - horizontalpodautoscalers
  verbs:
  - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-extra-replica
  labels:
    app.kubernetes.io/name: offramp
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: offramp-extra-replica
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
{{- end }}
{{- if and .Values.extraReplica (not .Values.shadow) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-extra-replica
  labels:
    app.kubernetes.io/name: offramp
rules:
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - patch
- apiGroups:
  - autoscaling
  resources:
  - horizontalpodautoscalers
  verbs:
  - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-extra-replica
  labels:
    app.kubernetes.io/name: offramp
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: offramp-extra-replica
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
{{- end }}
{{- if and .Values.extraReplica .Values.admissionPolicy }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: offramp-extra-replica
  labels:
    app.kubernetes.io/name: offramp
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - apps
      apiVersions:
      - v1
      operations:
      - UPDATE
      resources:
      - deployments
  matchConditions:
  - name: by-offramp
    expression: "'offramp' in request.userInfo.?groups.orValue([])"
  variables:
  - name: before
    expression: "oldObject == null ? dyn({}) : dyn(oldObject)"
  - name: after
    expression: dyn(object)
  - name: unlisted
    expression: >-
      (variables.before.map(key, string(key)) + variables.after.map(key,
      string(key))).filter(key, !(key in ["apiVersion", "kind", "metadata", "spec"]) &&
      variables.before[?key] != variables.after[?key]).map(key, '' + key) +
      (variables.before.?metadata.orValue({}).map(key, string(key)) +
      variables.after.?metadata.orValue({}).map(key, string(key))).filter(key, !(key in ["generation", "managedFields",
      "resourceVersion", "annotations"]) && variables.before.?metadata.orValue({})[?key] !=
      variables.after.?metadata.orValue({})[?key]).map(key, 'metadata.' + key) +
      (variables.before.?metadata.orValue({}).?annotations.orValue({}).map(key, string(key)) +
      variables.after.?metadata.orValue({}).?annotations.orValue({}).map(key,
      string(key))).filter(key, !(key in ["offramp/extra-replica"]) &&
      variables.before.?metadata.orValue({}).?annotations.orValue({})[?key] !=
      variables.after.?metadata.orValue({}).?annotations.orValue({})[?key]).map(key, 'metadata.annotations.' + key) +
      (variables.before.?spec.orValue({}).map(key, string(key)) +
      variables.after.?spec.orValue({}).map(key, string(key))).filter(key, !(key in ["replicas"]) &&
      variables.before.?spec.orValue({})[?key] !=
      variables.after.?spec.orValue({})[?key]).map(key, 'spec.' + key)
  validations:
  - expression: size(variables.unlisted) == 0
    messageExpression: "\"Offramp may only change the replicas of a Deployment, and not change its \" + variables.unlisted[0]"
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: offramp-extra-replica
  labels:
    app.kubernetes.io/name: offramp
spec:
  policyName: offramp-extra-replica
  validationActions:
  - Deny
{{- end }}
{{- if and .Values.startNewFirst .Values.admissionPolicy }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: offramp-start-new-first
  labels:
    app.kubernetes.io/name: offramp
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ""
      apiVersions:
      - v1
      operations:
      - UPDATE
      resources:
      - pods
  matchConditions:
  - name: by-offramp
    expression: "'offramp' in request.userInfo.?groups.orValue([])"
  variables:
  - name: before
    expression: "oldObject == null ? dyn({}) : dyn(oldObject)"
  - name: after
    expression: dyn(object)
  - name: unlisted
    expression: "(variables.before.map(key, string(key)) + variables.after.map(key, string(key))).filter(key, !(key in [\"apiVersion\", \"kind\", \"metadata\"]) && variables.before[?key] != variables.after[?key]).map(key, '' + key) + (variables.before.?metadata.orValue({}).map(key, string(key)) + variables.after.?metadata.orValue({}).map(key, string(key))).filter(key, !(key in [\"generation\", \"managedFields\", \"resourceVersion\", \"labels\", \"annotations\"] + ((variables.before.metadata.?ownerReferences.orValue([]) + variables.after.metadata.?ownerReferences.orValue([])).all(owner, owner.apiVersion == 'apps/v1' && owner.kind == 'ReplicaSet') ? ['ownerReferences'] : [])) && variables.before.?metadata.orValue({})[?key] != variables.after.?metadata.orValue({})[?key]).map(key, 'metadata.' + key) + (variables.before.?metadata.orValue({}).?labels.orValue({}).map(key, string(key)) + variables.after.?metadata.orValue({}).?labels.orValue({}).map(key, string(key))).filter(key, !(key in [\"pod-template-hash\"]) && variables.before.?metadata.orValue({}).?labels.orValue({})[?key] != variables.after.?metadata.orValue({}).?labels.orValue({})[?key]).map(key, 'metadata.labels.' + key) + (variables.before.?metadata.orValue({}).?annotations.orValue({}).map(key, string(key)) + variables.after.?metadata.orValue({}).?annotations.orValue({}).map(key, string(key))).filter(key, !(key in [\"argocd.argoproj.io/sync-options\", \"argocd.argoproj.io/compare-options\", \"offramp/detached\"]) && variables.before.?metadata.orValue({}).?annotations.orValue({})[?key] != variables.after.?metadata.orValue({}).?annotations.orValue({})[?key]).map(key, 'metadata.annotations.' + key)"
  validations:
  - expression: size(variables.unlisted) == 0
    messageExpression: "\"Offramp may only take a pod from its ReplicaSet and put it back, and not change its \" + variables.unlisted[0]"
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: offramp-start-new-first
  labels:
    app.kubernetes.io/name: offramp
spec:
  policyName: offramp-start-new-first
  validationActions:
  - Deny
{{- end }}
{{- if and .Values.startNewFirst .Values.admissionPolicy .Values.shadow }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-start-new-first
  labels:
    app.kubernetes.io/name: offramp
rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-start-new-first
  labels:
    app.kubernetes.io/name: offramp
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: offramp-start-new-first
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
{{- end }}
{{- if and .Values.startNewFirst .Values.admissionPolicy (not .Values.shadow) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-start-new-first
  labels:
    app.kubernetes.io/name: offramp
rules:
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-start-new-first
  labels:
    app.kubernetes.io/name: offramp
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: offramp-start-new-first
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
{{- end }}
{{- if and .Values.nodePools (not .Values.admissionPolicy) }}
{{- fail "nodePools needs admissionPolicy, without which its role could launch any machine" }}
{{- end }}
{{- if .Values.nodePools }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: offramp-node-claims
  labels:
    app.kubernetes.io/name: offramp
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - karpenter.sh
      apiVersions:
      - v1
      operations:
      - CREATE
      - DELETE
      resources:
      - nodeclaims
  matchConditions:
  - name: by-offramp
    expression: "'offramp' in request.userInfo.?groups.orValue([])"
  variables:
  - name: metadata
    expression: "(object == null ? dyn(oldObject) : dyn(object)).metadata"
  - name: labels
    expression: variables.metadata.?labels.orValue({})
  - name: owners
    expression: variables.metadata.?ownerReferences.orValue([])
  validations:
  - expression: "'offramp/replaces' in variables.labels"
    message: Offramp may only create and delete NodeClaims with the label offramp/replaces
    reason: Forbidden
  - expression: >-
      object == null || (size(variables.owners) == 1 &&
      variables.owners[0].apiVersion == 'karpenter.sh/v1' && variables.owners[0].kind == 'NodePool' &&
      variables.owners[0].name == variables.labels[?'karpenter.sh/nodepool'].orValue(''))
    message: Offramp may only create a NodeClaim whose one owner is the NodePool in its label
    reason: Forbidden
  - expression: >-
      object == null || variables.metadata.all(key, key in ["generation",
      "managedFields", "resourceVersion", "name", "generateName", "uid", "creationTimestamp",
      "labels", "annotations", "ownerReferences"])
    message: >-
      Offramp may only give a NodeClaim's metadata a name, labels, annotations and an
      owner
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: offramp-node-claims
  labels:
    app.kubernetes.io/name: offramp
spec:
  policyName: offramp-node-claims
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: offramp-node-pools
  labels:
    app.kubernetes.io/name: offramp
spec:
  failurePolicy: Fail
  paramKind:
    apiVersion: karpenter.sh/v1
    kind: NodePool
  matchConstraints:
    resourceRules:
    - apiGroups:
      - karpenter.sh
      apiVersions:
      - v1
      operations:
      - CREATE
      resources:
      - nodeclaims
    objectSelector:
      matchExpressions:
      - key: offramp/replaces
        operator: Exists
  matchConditions:
  - name: by-offramp
    expression: "'offramp' in request.userInfo.?groups.orValue([])"
  - name: its-pool
    expression: >-
      dyn(object).metadata.?ownerReferences.orValue([]).exists(owner, owner.name ==
      dyn(params).metadata.name || owner.uid == dyn(params).metadata.uid)
  variables:
  - name: owner
    expression: dyn(object).metadata.ownerReferences[0]
  - name: labels
    expression: dyn(object).metadata.labels
  - name: annotations
    expression: dyn(object).metadata.?annotations.orValue({})
  - name: spec
    expression: dyn(object).spec
  - name: its_labels
    expression: dyn(params).spec.template.?metadata.?labels.orValue({})
  - name: its_annotations
    expression: dyn(params).spec.template.?metadata.?annotations.orValue({})
  - name: its_spec
    expression: dyn(params).spec.template.spec
  - name: class
    expression: variables.its_spec.nodeClassRef
  - name: unlike
    expression: >-
      (variables.spec.map(key, string(key)) + variables.its_spec.map(key,
      string(key))).filter(key, !(key in ['requirements', 'resources']) && variables.spec[?key] !=
      variables.its_spec[?key])
  validations:
  - expression: >-
      variables.owner.name == dyn(params).metadata.name && variables.owner.uid ==
      dyn(params).metadata.uid
    message: >-
      Offramp may only create a NodeClaim whose owner has the name and the UID of one
      NodePool
    reason: Forbidden
  - expression: size(variables.unlike) == 0
    messageExpression: "'Offramp may only create a NodeClaim with the ' + variables.unlike[0] + \" of its NodePool's template\""
    reason: Forbidden
  - expression: >-
      variables.its_spec.requirements.all(its, variables.spec.requirements.exists(it,
      it.key == its.key && it.operator == its.operator && it.?values.orValue([]) ==
      its.?values.orValue([])))
    message: >-
      Offramp may only create a NodeClaim with the requirements of its NodePool's
      template
    reason: Forbidden
  - expression: "variables.its_labels.all(key, variables.labels[?key] == variables.its_labels[?key]) && variables.labels.all(key, key in variables.its_labels || key in [\"karpenter.sh/nodepool\", \"offramp/replaces\"] || (key == variables.class.group + '/' + variables.class.kind.lowerAscii() ? variables.labels[key] == variables.class.name : variables.its_spec.requirements.exists(it, it.key == key) && variables.its_spec.requirements.all(it, it.key != key || it.operator == 'Exists' || (it.operator == 'In' ? variables.labels[key] in it.values : it.operator == 'NotIn' ? !(variables.labels[key] in it.?values.orValue([])) : it.operator != 'DoesNotExist' && (int(variables.labels[key]) == int(it.values[0]) ? it.operator.endsWith('e') : (int(variables.labels[key]) > int(it.values[0])) == it.operator.startsWith('G'))))))"
    message: Offramp may only create a NodeClaim with the labels of its NodePool's template
    reason: Forbidden
  - expression: >-
      variables.its_annotations.all(key, variables.annotations[?key] ==
      variables.its_annotations[?key]) && variables.annotations.all(key, key in
      variables.its_annotations || key in ["karpenter.sh/do-not-disrupt", "offramp/marks"] ||
      key.startsWith('karpenter.sh/nodepool-hash'))
    message: >-
      Offramp may only create a NodeClaim with the annotations of its NodePool's
      template
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: offramp-node-pools
  labels:
    app.kubernetes.io/name: offramp
spec:
  policyName: offramp-node-pools
  validationActions:
  - Deny
  paramRef:
    selector: {}
    parameterNotFoundAction: Deny
{{- end }}
{{- if and .Values.nodePools .Values.shadow }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-node-pools
  labels:
    app.kubernetes.io/name: offramp
rules:
- apiGroups:
  - karpenter.sh
  resources:
  - nodeclaims
  verbs:
  - get
  - list
- apiGroups:
  - karpenter.k8s.aws
  resources:
  - ec2nodeclasses
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-node-pools
  labels:
    app.kubernetes.io/name: offramp
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: offramp-node-pools
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
{{- end }}
{{- if and .Values.nodePools (not .Values.shadow) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: offramp-node-pools
  labels:
    app.kubernetes.io/name: offramp
rules:
- apiGroups:
  - karpenter.sh
  resources:
  - nodeclaims
  verbs:
  - get
  - list
  - create
  - delete
- apiGroups:
  - karpenter.k8s.aws
  resources:
  - ec2nodeclasses
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-node-pools
  labels:
    app.kubernetes.io/name: offramp
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: offramp-node-pools
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
{{- end }}
{{- range .Values.prometheusServices }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: offramp-gate-{{ base . | replace ":" "-" }}
  labels:
    app.kubernetes.io/name: offramp
  namespace: {{ dir . | quote }}
rules:
- apiGroups:
  - ""
  resources:
  - services/proxy
  verbs:
  - get
  resourceNames:
  - {{ base . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: offramp-gate-{{ base . | replace ":" "-" }}
  labels:
    app.kubernetes.io/name: offramp
  namespace: {{ dir . | quote }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: offramp-gate-{{ base . | replace ":" "-" }}
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: offramp
{{- end }}

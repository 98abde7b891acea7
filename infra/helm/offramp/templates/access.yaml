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
  validations:
  - expression: "!(dyn(object.metadata).?ownerReferences.orValue([]) != (oldObject == null ? [] : dyn(oldObject.metadata).?ownerReferences.orValue([]))) || authorizer.requestResource.check('delete').allowed()"
    message: only those who may delete this object may change its metadata.ownerReferences
    reason: Forbidden
  - expression: "!(dyn(object.metadata).?finalizers.orValue([]) != (oldObject == null ? [] : dyn(oldObject.metadata).?finalizers.orValue([]))) || authorizer.requestResource.check('delete').allowed()"
    message: only those who may delete this object may change its metadata.finalizers
    reason: Forbidden
  - expression: "!(request.kind.kind == 'Roll' && oldObject != null && dyn(object.spec).?ttlAfterFinished.orValue('') != (oldObject == null ? '' : dyn(oldObject.spec).?ttlAfterFinished.orValue(''))) || authorizer.requestResource.check('delete').allowed()"
    message: only those who may delete this object may change its spec.ttlAfterFinished
    reason: Forbidden
  - expression: "!(request.kind.kind == 'Roll' && oldObject != null && dyn(object.spec).?forDrift.orValue(false) != (oldObject == null ? false : dyn(oldObject.spec).?forDrift.orValue(false))) || authorizer.requestResource.check('delete').allowed()"
    message: only those who may delete this object may change its spec.forDrift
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
{{- if .Values.extraReplica }}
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
  validations:
  - expression: dyn(object.spec).?template == dyn(oldObject.spec).?template
    message: Offramp may only change a Deployment's replicas
    reason: Forbidden
  - expression: dyn(object.spec).?strategy == dyn(oldObject.spec).?strategy
    message: Offramp may only change a Deployment's replicas
    reason: Forbidden
  - expression: dyn(object.spec).?paused == dyn(oldObject.spec).?paused
    message: Offramp may only change a Deployment's replicas
    reason: Forbidden
  - expression: dyn(object.spec).?minReadySeconds == dyn(oldObject.spec).?minReadySeconds
    message: Offramp may only change a Deployment's replicas
    reason: Forbidden
  - expression: >-
      dyn(object.spec).?revisionHistoryLimit ==
      dyn(oldObject.spec).?revisionHistoryLimit
    message: Offramp may only change a Deployment's replicas
    reason: Forbidden
  - expression: >-
      dyn(object.spec).?progressDeadlineSeconds ==
      dyn(oldObject.spec).?progressDeadlineSeconds
    message: Offramp may only change a Deployment's replicas
    reason: Forbidden
  - expression: >-
      object.metadata.?labels.orValue({}).all(key, key in [] || (key in
      oldObject.metadata.?labels.orValue({}) && object.metadata.?labels.orValue({})[key] ==
      oldObject.metadata.?labels.orValue({})[key])) &&
      oldObject.metadata.?labels.orValue({}).all(key, key in [] || (key in object.metadata.?labels.orValue({}) &&
      oldObject.metadata.?labels.orValue({})[key] == object.metadata.?labels.orValue({})[key]))
    message: Offramp may only change a Deployment's replicas
    reason: Forbidden
  - expression: >-
      object.metadata.?annotations.orValue({}).all(key, key in
      ["offramp/extra-replica"] || (key in oldObject.metadata.?annotations.orValue({}) &&
      object.metadata.?annotations.orValue({})[key] == oldObject.metadata.?annotations.orValue({})[key]))
      && oldObject.metadata.?annotations.orValue({}).all(key, key in
      ["offramp/extra-replica"] || (key in object.metadata.?annotations.orValue({}) &&
      oldObject.metadata.?annotations.orValue({})[key] == object.metadata.?annotations.orValue({})[key]))
    message: Offramp may only change a Deployment's replicas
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
  validations:
  - expression: object.spec == oldObject.spec
    message: Offramp may only take a pod from its ReplicaSet and put it back
    reason: Forbidden
  - expression: "!(dyn(object.metadata).?finalizers.orValue([]) != (oldObject == null ? [] : dyn(oldObject.metadata).?finalizers.orValue([])))"
    message: Offramp may only take a pod from its ReplicaSet and put it back
    reason: Forbidden
  - expression: >-
      object.metadata.?labels.orValue({}).all(key, key in ["pod-template-hash"] ||
      (key in oldObject.metadata.?labels.orValue({}) &&
      object.metadata.?labels.orValue({})[key] == oldObject.metadata.?labels.orValue({})[key])) &&
      oldObject.metadata.?labels.orValue({}).all(key, key in ["pod-template-hash"] || (key in
      object.metadata.?labels.orValue({}) && oldObject.metadata.?labels.orValue({})[key] ==
      object.metadata.?labels.orValue({})[key]))
    message: Offramp may only take a pod from its ReplicaSet and put it back
    reason: Forbidden
  - expression: >-
      object.metadata.?annotations.orValue({}).all(key, key in
      ["argocd.argoproj.io/sync-options", "argocd.argoproj.io/compare-options", "offramp/detached"] || (key
      in oldObject.metadata.?annotations.orValue({}) &&
      object.metadata.?annotations.orValue({})[key] == oldObject.metadata.?annotations.orValue({})[key])) &&
      oldObject.metadata.?annotations.orValue({}).all(key, key in
      ["argocd.argoproj.io/sync-options", "argocd.argoproj.io/compare-options", "offramp/detached"] || (key in
      object.metadata.?annotations.orValue({}) &&
      oldObject.metadata.?annotations.orValue({})[key] == object.metadata.?annotations.orValue({})[key]))
    message: Offramp may only take a pod from its ReplicaSet and put it back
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

{{- if .Values.exporter.enabled }}
{{- $exporter := .Values.exporter }}
{{- $metadata := include "offramp.exporter.metadata" (dict "namespace" .Release.Namespace) }}
apiVersion: v1
kind: ServiceAccount
{{ $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: offramp-exporter-reads
  labels:
    {{- include "offramp.exporter.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: offramp-exporter }
subjects:
  - { kind: ServiceAccount, name: offramp-exporter, namespace: {{ .Release.Namespace | quote }} }
---
apiVersion: apps/v1
kind: Deployment
{{ $metadata }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "offramp.exporter.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "offramp.exporter.labels" . | nindent 8 }}
      annotations: {{ toJson $exporter.podAnnotations }}
    spec:
      serviceAccountName: offramp-exporter
      imagePullSecrets: {{ toJson $exporter.imagePullSecrets }}
      nodeSelector: {{ toJson $exporter.nodeSelector }}
      tolerations: {{ toJson $exporter.tolerations }}
      securityContext: { runAsNonRoot: true, runAsUser: 65534, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: exporter
          image: "{{ required "Set exporter.image.repository to where you keep the release's image" $exporter.image.repository }}:{{ $exporter.image.tag | default .Chart.AppVersion }}"
          args: [exporter, --listen, ":9090"]
          ports: [{ name: metrics, containerPort: 9090 }]
          readinessProbe: { httpGet: { path: /healthz, port: metrics } }
          livenessProbe: { httpGet: { path: /healthz, port: metrics } }
          resources: {{ toJson $exporter.resources }}
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
---
apiVersion: v1
kind: Service
{{ $metadata }}
spec:
  selector:
    {{- include "offramp.exporter.labels" . | nindent 4 }}
  ports: [{ name: metrics, port: 9090, targetPort: metrics }]
{{- if $exporter.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "offramp.exporter.metadata" (dict "namespace" .Release.Namespace "labels" $exporter.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "offramp.exporter.labels" . | nindent 6 }}
  endpoints:
    - port: metrics
      # The values are the cluster's, so a new pod must carry the same series on.
      relabelings:
        - { action: replace, targetLabel: instance, replacement: offramp-exporter }
        - { action: labeldrop, regex: pod }
{{- end }}
{{- if $exporter.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "offramp.exporter.metadata" (dict "namespace" .Release.Namespace "labels" $exporter.prometheusRule.labels) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "runbook: docs/" (printf "runbook: %s/" (.Values.docsUrl | default "docs")) | nindent 2 }}
{{- end }}
{{- if $exporter.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "offramp.exporter.metadata" (dict "namespace" .Release.Namespace "labels" $exporter.grafanaDashboard.labels) }}
data:
  offramp.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}

{{- define "offramp.exporter.labels" -}}
app.kubernetes.io/name: offramp
app.kubernetes.io/component: exporter
{{- end }}

{{- /* Takes the release's namespace and further labels. */}}
{{- define "offramp.exporter.metadata" -}}
metadata:
  name: offramp-exporter
  namespace: {{ .namespace | quote }}
  labels:
    {{- merge (include "offramp.exporter.labels" . | fromYaml) (.labels | default dict) | toYaml | nindent 4 }}
{{- end }}

{{- with .Values.policy }}
apiVersion: offramp.internal/v1
kind: RetirementPolicy
metadata:
  name: default
  labels:
    app.kubernetes.io/name: offramp
    app.kubernetes.io/managed-by: {{ $.Release.Service }}
  annotations:
    # Without the policy, the functions would go by the defaults.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false,SkipDryRunOnMissingResource=true
    # For policy-adoption.yaml.
    checksum/spec: {{ toJson . | sha256sum | quote }}
    meta.helm.sh/release-name: {{ $.Release.Name | quote }}
    meta.helm.sh/release-namespace: {{ $.Release.Namespace | quote }}
spec:
  {{- toYaml . | nindent 2 }}
{{- end }}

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
    argocd.argoproj.io/sync-options: SkipDryRunOnMissingResource=true
    {{- if not ($.Capabilities.APIVersions.Has "offramp.internal/v1") }}
    # Helm cannot create an object together with its definition. So the first policy comes as a
    # hook, marked in such a way that the next upgrade adopts it.
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: hook-failed
    meta.helm.sh/release-name: {{ $.Release.Name | quote }}
    meta.helm.sh/release-namespace: {{ $.Release.Namespace | quote }}
    {{- end }}
spec:
  {{- toYaml . | nindent 2 }}
{{- end }}

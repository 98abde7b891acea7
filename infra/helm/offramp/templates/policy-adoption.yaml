{{- /*
Without server-side apply, Helm patches a custom resource by the difference between two manifests. If the last one
lacks the policy, it adopts the live object, writes nothing and reports success. So that is refused unless the two agree.
*/}}
{{- with .Values.policy }}
{{- $live := dict }}
{{- if $.Capabilities.APIVersions.Has "offramp.internal/v1" }}
{{- $live = lookup "offramp.internal/v1" "RetirementPolicy" "" "default" }}
{{- end }}
{{- $isClientSide := hasPrefix "v3." $.Capabilities.HelmVersion.Version }}
{{- range lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" "offramp" | dig "metadata" "managedFields" list }}
{{- $isClientSide = or $isClientSide (and (hasPrefix "helm" .manager) (eq .operation "Update")) }}
{{- end }}
{{- $isInRelease := lookup "v1" "ConfigMap" $.Release.Namespace "offramp-policy-in-release" }}
{{- $agrees := eq (dig "metadata" "annotations" "checksum/spec" "" $live) (toJson . | sha256sum) }}
{{- if and $live $isClientSide (not $isInRelease) (not $agrees) }}
{{- fail (printf "Helm would adopt the cluster's RetirementPolicy without writing your values to it. Write them once, then repeat this command:\n  helm template %s CHART -n %s -f VALUES -s templates/policy.yaml | kubectl replace -f -" $.Release.Name $.Release.Namespace) }}
{{- end }}
# Unlike the policy, this goes when it leaves the manifest.
apiVersion: v1
kind: ConfigMap
metadata:
  name: offramp-policy-in-release
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    app.kubernetes.io/name: offramp
{{- end }}

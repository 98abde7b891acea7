{{- /*
Helm can create a policy along with its definition only if that is in crds/, where it never upgrades it. So the release
takes the definition over from there: at once if it bears this release's name, and otherwise when it has to change.
*/}}
{{- $file := .Files.Get "crds/retirementpolicies.yaml" }}
{{- $wanted := fromYaml $file }}
{{- with lookup $wanted.apiVersion $wanted.kind "" $wanted.metadata.name }}
{{- $owner := dict "meta.helm.sh/release-name" $.Release.Name "meta.helm.sh/release-namespace" $.Release.Namespace }}
{{- $isOwned := deepEqual $owner (pick (.metadata.annotations | default dict) "meta.helm.sh/release-name" "meta.helm.sh/release-namespace") }}
{{- $isCurrent := and (eq (toJson .spec.versions) (toJson $wanted.spec.versions)) (eq (toJson .spec.names.categories) (toJson $wanted.spec.names.categories)) }}
{{- if or $isOwned (not $isCurrent) }}
{{ mergeOverwrite $wanted (dict "metadata" (dict "annotations" $owner)) | toYaml }}
{{- end }}
{{- end }}

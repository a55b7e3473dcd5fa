{{/* Short enough for a StatefulSet's pods and their labels. */}}
{{- define "gateway.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "gateway.labels" -}}
app.kubernetes.io/name: spanloom-gateway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gateway.regionFile" -}}
{{ if kindIs "string" .Values.region }}{{ .Values.region }}{{ else }}{{ toYaml .Values.region }}{{ end }}
{{- end }}

{{/* The names of the region and its clusters, as JSON. They go into NATS's configuration, so are checked. */}}
{{- define "gateway.region" -}}
{{- $file := include "gateway.regionFile" . | fromYaml }}
{{- if not (and $file.region $file.clusters) }}
  {{- fail (printf "region: %s" ($file.Error | default "the file needs `region` and `clusters`")) }}
{{- end }}
{{- $clusters := list }}
{{- range $file.clusters }}{{ $clusters = append $clusters .name }}{{ end }}
{{- range prepend $clusters $file.region }}
  {{- if not (and (kindIs "string" .) (regexMatch "^[A-Za-z0-9][A-Za-z0-9_-]*$" (toString .))) }}
    {{- fail (printf "region: %v is not a name; use letters, digits, - and _, and put it in quotes" .) }}
  {{- end }}
{{- end }}
{{- $seen := dict }}
{{- range $clusters }}
  {{- $key := include "gateway.passwordVariable" . }}
  {{- if hasKey $seen $key }}
    {{- fail (printf "region: clusters %s and %s must differ in more than case, - and _" (get $seen $key) .) }}
  {{- end }}
  {{- $_ := set $seen $key . }}
{{- end }}
{{- toJson (dict "name" $file.region "clusters" $clusters) }}
{{- end }}

{{- define "gateway.credentialsSecret" -}}
{{- $own := printf "%s-credentials" (include "gateway.name" .) }}
{{- if eq .Values.credentialsSecret $own }}
  {{- fail (printf "credentialsSecret: %s is the chart's own, which Helm would delete; copy it to another name" $own) }}
{{- end }}
{{- if and .Values.credentialsSecret .Values.credentials }}
  {{- fail "give credentials or credentialsSecret, not both" }}
{{- end }}
{{- .Values.credentialsSecret | default $own }}
{{- end }}

{{/* The chart's own credentials, as JSON. New ones are remembered, so that all templates get the same. */}}
{{- define "gateway.credentials" -}}
{{- if not .Values.credentialsSecret }}
{{- $stored := (lookup "v1" "Secret" .Release.Namespace (include "gateway.credentialsSecret" .)).data | default dict }}
{{- $keys := list "token" "gateway" "routes" }}
{{- range (include "gateway.region" . | fromJson).clusters }}{{ $keys = append $keys (print "edge-" .) }}{{ end }}
{{- range $key := $keys }}
  {{- if not (get $.Values.credentials $key) }}
    {{- $_ := set $.Values.credentials $key (get $stored $key | b64dec | default (randAlphaNum 40)) }}
  {{- end }}
{{- end }}
{{- end }}
{{- toJson .Values.credentials }}
{{- end }}

{{/* The variable in which NATS finds a user's password. */}}
{{- define "gateway.passwordVariable" -}}
{{ upper . | replace "-" "_" }}_PASSWORD
{{- end }}

{{- define "gateway.natsScheme" -}}
{{ ternary "nats" "tls" (empty .Values.nats.tls.secret) }}
{{- end }}

{{- define "gateway.natsAddress" -}}
{{ include "gateway.name" . }}-nats.{{ .Release.Namespace }}.svc:4222
{{- end }}

{{/* A size such as 20Gi, in bytes. */}}
{{- define "gateway.bytes" -}}
{{- $unit := regexFind "[MGTP]i?$" . }}
{{- $bytes := trimSuffix $unit . | float64 }}
{{- range until (get (dict "M" 2 "G" 3 "T" 4 "P" 5) (trimSuffix "i" $unit)) }}
  {{- $bytes = mulf $bytes (ternary 1024 1000 (hasSuffix "i" $unit)) }}
{{- end }}
{{- int64 $bytes }}
{{- end }}

{{- define "gateway.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "gateway.confinement" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

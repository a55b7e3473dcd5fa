{{/* Short enough for the longest suffix. */}}
{{- define "edge.name" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* For objects outside the release's namespace, where another release may have the same name. */}}
{{- define "edge.globalName" -}}
{{ .Release.Namespace }}.{{ include "edge.name" . }}
{{- end }}

{{- define "edge.labels" -}}
app.kubernetes.io/name: spanloom-edge
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "edge.tenantNamespaces" -}}
{{ values .Values.namespaces | uniq | sortAlpha | toJson }}
{{- end }}

{{/* The DeviceClass that the chart makes for DRANET's NICs. None without DRA, or if the values name one. */}}
{{- define "edge.nicClass" -}}
{{- $named := get (.Values.discovery.device_classes | default dict) "dra.net" }}
{{- if and (.Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass") (not $named) -}}
{{ include "edge.globalName" . }}.nics
{{- end }}
{{- end }}

{{/* The region file's profiles that have `matches`, as JSON. */}}
{{- define "edge.regionProfiles" -}}
{{- $region := fromYaml .Values.regionFile }}
{{- with $region.Error }}{{ fail (print "regionFile: " .) }}{{ end }}
{{- $matching := dict }}
{{- range $name, $profile := $region.profiles }}
  {{- if and $profile.matches $profile.wiring }}
    {{- fail (printf "regionFile: profile %s names a dump, which the edge cannot read; state its wiring" $name) }}
  {{- end }}
  {{- if $profile.matches }}{{ $_ := set $matching $name (omit $profile "cpu_lists") }}{{ end }}
{{- end }}
{{- toJson $matching }}
{{- end }}

{{- define "edge.file" -}}
{{- $name := include "edge.name" . }}
{{- $file := pick .Values "region" "cluster" "mode" "namespaces" "discovery" "links" "templates" }}
{{- with $profiles := include "edge.regionProfiles" . | fromJson }}
  {{- $_ := set $file "discovery" (deepCopy $file.discovery) }}
  {{- range $name, $own := $file.discovery.profiles }}{{ $_ := set $profiles $name $own }}{{ end }}
  {{- $_ := set $file.discovery "profiles" $profiles }}
{{- end }}
{{- with include "edge.nicClass" . }}
  {{- $_ := set $file "discovery" (merge (dict "device_classes" (dict "dra.net" .)) $file.discovery) }}
{{- end }}
{{- if .Values.frontDoor.namespaces }}
  {{- $_ := set $file "front_door" (pick .Values.frontDoor "namespaces" "kinds") }}
{{- end }}
{{- with .Values.telemetry }}{{ $_ := set $file "telemetry" . }}{{ end }}
{{- $address := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $_ := set $file "advertise" (dict "address" $address "port" 7421 "listen" "0.0.0.0") }}
{{- $_ := set $file "lease" (dict "namespace" .Release.Namespace "name" $name) }}
{{- mergeOverwrite $file .Values.settings | toYaml }}
{{- end }}

{{- define "edge.pod" -}}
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

{{- define "edge.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

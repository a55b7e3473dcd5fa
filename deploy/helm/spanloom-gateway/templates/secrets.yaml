{{- if not .Values.credentialsSecret }}
{{- $name := include "gateway.name" . }}
{{- $credentials := include "gateway.credentials" . | fromJson }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "gateway.credentialsSecret" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
data:
  {{- range $key, $value := $credentials }}
  {{ quote $key }}: {{ b64enc $value }}
  {{- end }}
{{- range (include "gateway.region" . | fromJson).clusters }}
{{- $user := print "edge-" . }}
{{- $address := $.Values.nats.externalAddress | default (include "gateway.natsAddress" $) }}
---
# To be copied to that cluster, for its edge.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-{{ $user | lower | replace "_" "-" }}-nats
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gateway.labels" $ | nindent 4 }}
data:
  url: {{ printf "%s://%s:%s@%s" (include "gateway.natsScheme" $) $user (get $credentials $user) $address | b64enc }}
{{- end }}
{{- end }}

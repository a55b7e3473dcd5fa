{{- define "gateway.natsConf" -}}
{{- $name := include "gateway.name" . }}
{{- $region := include "gateway.region" . | fromJson }}
{{- $percent := div (include "gateway.bytes" .Values.nats.storage.size) 100 }}
{{- $prefix := print "spanloom." $region.name }}
{{- $fromEdge := list "log.observations" "heartbeats" "submissions" }}
{{- $ofEdge := list "worker-logs" "sessions" "monitor" -}}
server_name: $POD_NAME
listen: 0.0.0.0:4222
http: 0.0.0.0:8222
{{- if .Values.nats.tls.secret }}

tls {
  cert_file: /etc/nats-tls/tls.crt
  key_file: /etc/nats-tls/tls.key
}
{{- end }}

jetstream {
  store_dir: /data
  # The default is taken from what is free at each start, so a restart could leave no room.
  max_file_store: {{ mul $percent 90 }}
  # The default acknowledges a write up to two minutes before it is on disk.
  sync_interval: always
}
{{- if gt (int .Values.nats.replicas) 1 }}

cluster {
  name: {{ quote $name }}
  listen: 0.0.0.0:6222
  # Edges cannot reach the pods' own addresses.
  no_advertise: true
  authorization {user: routes, password: $ROUTES_PASSWORD}
  # On routes, each server checks the other's certificate, whichever of them calls.
  tls {
    cert_file: /etc/nats-routes/tls.crt
    key_file: /etc/nats-routes/tls.key
    ca_file: /etc/nats-routes/ca.crt
  }
  routes: [
    {{- range until (int .Values.nats.replicas) }}
    $ROUTE_{{ . }}
    {{- end }}
  ]
}
{{- end }}

# Each edge has an account of its own, because permissions do not cover reply subjects: in a shared
# account, an edge could have an acknowledgement stored among the gateway's decisions.
accounts {
  gateway {
    # The limit that the gateways can read, and alert on. It counts every copy.
    jetstream {max_file: {{ mul $percent 80 .Values.nats.replicas }}}
    users: [{user: gateway, password: $GATEWAY_PASSWORD}]
    exports: [
      {{- range $cluster := $region.clusters }}
      {stream: "{{ $prefix }}.assignments.{{ $cluster }}", accounts: ["edge-{{ $cluster }}"]}
      {{- range $fromEdge }}
      {service: "{{ $prefix }}.{{ . }}.{{ $cluster }}", accounts: ["edge-{{ $cluster }}"]}
      {{- end }}
      {{- end }}
    ]
    imports: [
      {{- range $cluster := $region.clusters }}
      {{- range $ofEdge }}
      {service: {account: "edge-{{ $cluster }}", subject: "{{ $prefix }}.{{ . }}.{{ $cluster }}"}}
      {{- end }}
      {{- end }}
    ]
  }
  {{- range $cluster := $region.clusters }}
  "edge-{{ $cluster }}" {
    users: [{user: "edge-{{ $cluster }}", password: ${{ include "gateway.passwordVariable" (print "edge-" $cluster) }}}]
    exports: [
      {{- range $ofEdge }}
      {service: "{{ $prefix }}.{{ . }}.{{ $cluster }}", accounts: [gateway]}
      {{- end }}
    ]
    imports: [
      {stream: {account: gateway, subject: "{{ $prefix }}.assignments.{{ $cluster }}"}}
      {{- range $fromEdge }}
      {service: {account: gateway, subject: "{{ $prefix }}.{{ . }}.{{ $cluster }}"}}
      {{- end }}
    ]
  }
  {{- end }}
}
{{- end }}

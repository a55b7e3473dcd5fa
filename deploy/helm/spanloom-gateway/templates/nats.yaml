{{- $name := printf "%s-nats" (include "gateway.name" .) }}
{{- $nats := .Values.nats }}
{{- $hasRoutes := gt (int $nats.replicas) 1 }}
{{- $selector := set (include "gateway.labels" . | fromYaml) "app.kubernetes.io/component" "nats" }}
{{- $version := regexFind "^[0-9]+\\.[0-9]+\\.[0-9]+" $nats.image.tag }}
{{- if not (and $version (semverCompare ">=2.10.27" $version)) }}
  {{- fail "nats.image.tag must begin with a whole version, 2.10.27 or newer: older servers accept stale writes" }}
{{- end }}
{{- if not (or (eq $nats.service.type "ClusterIP") $nats.tls.secret $nats.allowPlaintext) }}
  {{- fail "NATS would leave the cluster without TLS: set nats.tls.secret, or nats.allowPlaintext" }}
{{- end }}
{{- $users := list "gateway" }}
{{- if $hasRoutes }}{{ $users = append $users "routes" }}{{ end }}
{{- range (include "gateway.region" . | fromJson).clusters }}{{ $users = append $users (print "edge-" .) }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $selector }}
data:
  nats.conf: | {{- include "gateway.natsConf" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $selector }}
  annotations: {{ toJson $nats.service.annotations }}
spec:
  type: {{ $nats.service.type }}
  selector: {{ toJson $selector }}
  ports:
    - name: clients
      port: 4222
      {{- with $nats.service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-routes
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $selector }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # none is ready until they have met
  selector: {{ toJson $selector }}
  ports:
    - {name: routes, port: 6222}
---
# The monitoring port has no password, and only the servers need the routes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $selector }}
spec:
  podSelector: {matchLabels: {{ toJson $selector }}}
  ingress:
    - ports: [{port: 4222}]
    - from: [{podSelector: {matchLabels: {{ toJson $selector }}}}]
      ports: [{port: 6222}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $selector }}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {{ toJson $selector }}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $selector }}
spec:
  replicas: {{ $nats.replicas }}
  serviceName: {{ $name }}-routes
  podManagementPolicy: Parallel
  selector: {matchLabels: {{ toJson $selector }}}
  template:
    metadata:
      labels: {{ toJson $selector }}
      annotations:
        checksum/config: {{ include "gateway.natsConf" . | sha256sum | quote }}
        checksum/credentials: {{ omit (include "gateway.credentials" . | fromJson) "token" | toJson | sha256sum | quote }}
    spec:
      {{- include "gateway.pod" . | nindent 6 }}
      nodeSelector: {{ toJson $nats.nodeSelector }}
      tolerations: {{ toJson $nats.tolerations }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {{ toJson $selector }}}}
      containers:
        - name: nats
          image: "{{ $nats.image.repository }}:{{ $nats.image.tag }}"
          {{- include "gateway.confinement" . | nindent 10 }}
          args: [--config, /etc/nats-config/nats.conf]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # NATS parses each variable, and without quotes would read digits as a number.
            {{- range $users }}
            {{- $variable := include "gateway.passwordVariable" . }}
            - name: BARE_{{ $variable }}
              valueFrom:
                secretKeyRef: {name: {{ include "gateway.credentialsSecret" $ | quote }}, key: {{ quote . }}}
            - {name: {{ $variable }}, value: '"$(BARE_{{ $variable }})"'}
            {{- end }}
            {{- range until (ternary (int $nats.replicas) 0 $hasRoutes) }}
            - name: ROUTE_{{ . }}
              value: '"nats://routes:$(BARE_ROUTES_PASSWORD)@{{ $name }}-{{ . }}.{{ $name }}-routes:6222"'
            {{- end }}
          ports:
            - {name: clients, containerPort: 4222}
            - {name: routes, containerPort: 6222}
            - {name: monitoring, containerPort: 8222}
          # A rolling restart goes on only when this server's copy of the log is current.
          startupProbe:
            httpGet: {port: monitoring, path: /healthz}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {port: monitoring, path: "/healthz?js-server-only=true"}
          livenessProbe:
            httpGet: {port: monitoring, path: "/healthz?js-enabled-only=true"}
            timeoutSeconds: 5
          resources: {{ toJson $nats.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/nats-config, readOnly: true}
            {{- if $hasRoutes }}
            - {name: routes, mountPath: /etc/nats-routes, readOnly: true}
            {{- end }}
            {{- if $nats.tls.secret }}
            - {name: tls, mountPath: /etc/nats-tls, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        {{- if $hasRoutes }}
        - name: routes
          secret: {secretName: {{ $nats.tls.routesSecret | default (print $name "-routes-tls") | quote }}}
        {{- end }}
        {{- with $nats.tls.secret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
  # Uninstalling keeps these, and so the log.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $nats.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ quote $nats.storage.size }}}}

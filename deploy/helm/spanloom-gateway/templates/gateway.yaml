{{- $name := include "gateway.name" . }}
{{- $selector := set (include "gateway.labels" . | fromYaml) "app.kubernetes.io/component" "gateway" }}
{{- $credentials := include "gateway.credentials" . | fromJson }}
{{- $privateCa := and .Values.nats.tls.secret .Values.nats.tls.privateCa }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tls.secret) }}
{{- if not (or (eq .Values.service.type "ClusterIP") .Values.tls.secret .Values.allowPlaintext) }}
  {{- fail "the API would leave the cluster without TLS: set tls.secret, or allowPlaintext" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $selector }}
data:
  region.yaml: {{ include "gateway.regionFile" . | toJson }}
  {{- with .Values.oidc }}
  oidc.json: {{ toJson . | quote }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $selector }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{ toJson $selector }}
  ports:
    - {name: http, port: 7420}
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
kind: {{ ternary "StatefulSet" "Deployment" (empty .Values.archive.claim) }}
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $selector }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if .Values.archive.claim }}
  # An old gateway goes only when a new one has read the log.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- else }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  # Uninstalling keeps these, and so the history.
  volumeClaimTemplates:
    - metadata: {name: archive}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.archive.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ quote .Values.archive.size }}}}
  {{- end }}
  selector: {matchLabels: {{ toJson $selector }}}
  template:
    metadata:
      labels: {{ toJson $selector }}
      annotations:
        checksum/region: {{ include "gateway.regionFile" . | sha256sum | quote }}
        checksum/oidc: {{ toJson .Values.oidc | sha256sum | quote }}
        checksum/credentials: {{ print $credentials.token $credentials.gateway | sha256sum | quote }}
    spec:
      {{- include "gateway.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      # Not required, or an upgrade's extra pod could find no node.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector: {matchLabels: {{ toJson $selector }}}
      containers:
        - name: gateway
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- include "gateway.confinement" . | nindent 10 }}
          args:
            - gateway
            - /etc/spanloom/region.yaml
            - --token-file=/etc/spanloom-token/token
            - --host=0.0.0.0
            - --port=7420
            - --replicas={{ .Values.nats.replicas }}
            - --most-requests-per-s={{ int .Values.mostRequestsPerS }}
            {{- if .Values.oidc }}
            - --oidc=/etc/spanloom/oidc.json
            {{- end }}
            {{- if .Values.tls.secret }}
            - --tls-cert=/etc/spanloom-tls/tls.crt
            - --tls-key=/etc/spanloom-tls/tls.key
            {{- end }}
            - --archive=/var/lib/spanloom/archive
            {{- with .Values.fabricDriver.url }}
            - {{ print "--fabric-driver=" . | quote }}
            {{- end }}
            {{- if .Values.fabricDriver.tokenSecret }}
            - --fabric-token-file=/etc/spanloom-fabric/token
            {{- end }}
            {{- if .Values.webhooksSecret }}
            - --webhooks=/etc/spanloom-webhooks/webhooks.yaml
            {{- end }}
            - --json
          env:
            - name: NATS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "gateway.credentialsSecret" . | quote }}, key: gateway}
            - name: SPANLOOM_NATS_URL
              value: {{ include "gateway.natsScheme" . }}://gateway:$(NATS_PASSWORD)@{{ include "gateway.natsAddress" . }}
            {{- if $privateCa }}
            - {name: SSL_CERT_FILE, value: /etc/nats/ca.crt}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 7420}
          # Of this gateway alone: people must still reach a region that cannot decide.
          readinessProbe:
            httpGet: {port: http, path: "/readyz?local=true", scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: http, path: /healthz, scheme: {{ $scheme }}}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: region, mountPath: /etc/spanloom, readOnly: true}
            - {name: token, mountPath: /etc/spanloom-token, readOnly: true}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/spanloom-tls, readOnly: true}
            {{- end }}
            - {name: archive, mountPath: /var/lib/spanloom}
            {{- if .Values.fabricDriver.tokenSecret }}
            - {name: fabric, mountPath: /etc/spanloom-fabric, readOnly: true}
            {{- end }}
            {{- if .Values.webhooksSecret }}
            - {name: webhooks, mountPath: /etc/spanloom-webhooks, readOnly: true}
            {{- end }}
            {{- if $privateCa }}
            - {name: nats-ca, mountPath: /etc/nats, readOnly: true}
            {{- end }}
      volumes:
        - name: region
          configMap: {name: {{ $name }}}
        - name: token
          secret:
            secretName: {{ include "gateway.credentialsSecret" . | quote }}
            items: [{key: token, path: token}]
        {{- with .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.archive.claim }}
        - name: archive
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- with .Values.fabricDriver.tokenSecret }}
        - name: fabric
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with .Values.webhooksSecret }}
        - name: webhooks
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- if $privateCa }}
        - name: nats-ca
          secret:
            secretName: {{ quote .Values.nats.tls.secret }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}

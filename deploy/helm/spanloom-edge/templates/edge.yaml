{{- $name := include "edge.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "edge.labels" . | nindent 4 }}
data:
  edge.yaml: | {{- include "edge.file" . | nindent 4 }}
---
# Workers reach their checkpoint URLs here.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "edge.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "edge.labels" . | nindent 4 }}
    app.kubernetes.io/component: edge
  ports:
    - {name: checkpoints, port: 7421}
{{- $hasClaim := and .Values.logs.persistent (ne .Values.mode "observe") }}
{{- if $hasClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-logs
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "edge.labels" . | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.logs.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ quote .Values.logs.size }}}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "edge.labels" . | nindent 4 }}
spec:
  replicas: 1
  # A second edge would only wait for the Lease, while the Service sent workers to it.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "edge.labels" . | nindent 6 }}
      app.kubernetes.io/component: edge
  template:
    metadata:
      labels:
        {{- include "edge.labels" . | nindent 8 }}
        app.kubernetes.io/component: edge
      annotations:
        checksum/file: {{ include "edge.file" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "edge.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: edge
          {{- include "edge.container" . | nindent 10 }}
          args: [edge, --kubernetes, /etc/spanloom/edge.yaml, --data=/var/lib/spanloom, --json]
          env:
            - name: SPANLOOM_NATS_URL
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.nats.secret }}, key: url}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
            {{- if .Values.nats.privateCa }}
            - {name: SSL_CERT_FILE, value: /etc/nats/ca.crt}
            {{- end }}
          ports:
            - {name: checkpoints, containerPort: 7421}
          # It listens only while it holds the Lease.
          readinessProbe:
            tcpSocket: {port: checkpoints}
            periodSeconds: 2
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: file, mountPath: /etc/spanloom, readOnly: true}
            - {name: logs, mountPath: /var/lib/spanloom}
            {{- if .Values.nats.privateCa }}
            - {name: nats-ca, mountPath: /etc/nats, readOnly: true}
            {{- end }}
      volumes:
        - name: file
          configMap: {name: {{ $name }}}
        - name: logs
          {{- if $hasClaim }}
          persistentVolumeClaim: {claimName: {{ $name }}-logs}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- if .Values.nats.privateCa }}
        - name: nats-ca
          secret:
            secretName: {{ quote .Values.nats.secret }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}

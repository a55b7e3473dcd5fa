{{- with include "edge.nicClass" . }}
# DRANET installs no DeviceClass, and the edge's claims for NICs need one.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ . }}
  labels: {{- include "edge.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel: {expression: device.driver == "dra.net"}
{{- end }}

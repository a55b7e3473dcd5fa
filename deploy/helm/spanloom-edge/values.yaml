# Required: the names that the region file has.
region: ""
cluster: ""

# observe: reports, and touches no pod. active: runs jobs. paused: looks after what runs, and starts nothing.
mode: observe

nats:
  # A Secret whose `url` is nats://USER:PASSWORD@HOST:PORT, or tls://. The gateway's chart makes one for
  # each cluster, to be copied here.
  secret: spanloom-nats
  # Whether that Secret also has a `ca.crt`, by which the server's certificate is checked.
  privateCa: false

# The namespace of each tenant, or of `*`. They must exist, and the edge can write in no others.
namespaces: {}

# Workloads that people apply with kubectl.
frontDoor:
  # The tenant of each namespace that opts in. They must exist.
  namespaces: {}
  # More rows for the table of kinds.
  kinds: []
  # Refuses a pod there that has GPUs and no gate, which would get round the queue.
  requireGate: true
  # Gives such a pod the gate. It needs MutatingAdmissionPolicy, which is on by default from Kubernetes 1.36.
  addGate: false
  # Off for a second edge in the same cluster.
  installCrd: true

# The region file's text (--set-file regionFile=region.yaml), for its profiles that have `matches`.
regionFile: ""

# These go into the edge's file as they are.
discovery: {}
links: []
telemetry: null
templates: {}
# Its other keys, such as bind_timeout_s.
settings: {}

# The volume for workers' output, of which `settings.keep_logs_gib` (4) and at most half is used.
logs:
  size: 10Gi
  className: null
  # Off, for a cluster with no volumes: the output then lasts only as long as the edge's pod.
  persistent: true

# More of the edge's variables, as in a pod, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: []

image:
  repository: spanloom
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

resources:
  requests: {cpu: 250m, memory: 384Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []

# A DaemonSet that adds each node's wiring. It runs on the nodes that `discovery` selects.
probe:
  enabled: false
  # The runtime that puts nvidia-smi into a container, if that is not the default one.
  runtimeClassName: ""
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 256Mi}

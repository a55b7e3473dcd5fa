# Required: the region file, as text (--set-file region=region.yaml) or as its keys.
region: null

# Each is made at the first install and then kept, unless it is given here.
credentials: {}
  # token: for the API
  # gateway: NATS's password for the gateway
  # routes: between the NATS servers
  # edge-CLUSTER: for each cluster's edge
# In place of those, a Secret of yours that has all their keys. Give it if the chart is rendered with no cluster
# to look in, as by `helm template` and Argo CD: every render would make new credentials.
credentialsSecret: ""

image:
  repository: spanloom
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One decides, and the others stand by. All of them serve the API.
replicas: 2

# The log's history, which leaves NATS once it is archived.
archive:
  # Of each gateway's own volume.
  size: 20Gi
  className: null
  # In place of those, a ReadWriteMany PersistentVolumeClaim that they share.
  claim: ""

# The keys of the file of `spanloom gateway --oidc`.
oidc: null
# For each tenant, at each gateway.
mostRequestsPerS: 4000

# More variables for the gateways, as a container's `env`: OTEL_EXPORTER_OTLP_ENDPOINT, for one.
env: []

# A Secret whose `webhooks.yaml` is the file of `spanloom gateway --webhooks`. Restart the gateways after a change.
webhooksSecret: ""

fabricDriver:
  # Your controller of optical switches and partition keys.
  url: ""
  # A Secret whose `token` is sent to it.
  tokenSecret: ""

tls:
  # A kubernetes.io/tls Secret, with which the API is served as HTTPS.
  secret: ""
# Lets the API's Service leave the cluster without that, as when a load balancer adds TLS.
allowPlaintext: false

service:
  type: ClusterIP
  annotations: {}
resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 4Gi}
nodeSelector: {}
tolerations: []

nats:
  image:
    repository: nats
    # 2.10.27 is the oldest that keeps the log safe. Before 2.11, a server may start with its Raft messages
    # going nowhere, and still pass its health checks.
    tag: 2.15.1-alpine
  replicas: 3  # also the log's copies; 1 is for trials
  storage:
    size: 20Gi  # of each server's volume, of which the log may fill 80%
    className: null
  # Where edges in other clusters reach the Service, as HOST:PORT. Default: its name inside this cluster.
  externalAddress: ""
  service:
    type: ClusterIP
    nodePort: null
    annotations: {}
  tls:
    # A kubernetes.io/tls Secret, for the external host and for RELEASE-nats.NAMESPACE.svc.
    secret: ""
    # Whether that Secret also has the `ca.crt` that signed it.
    privateCa: false
    # For the routes between the servers: tls.crt for each RELEASE-nats-N.RELEASE-nats-routes, as a server
    # and as a client, tls.key and ca.crt. Default: one that the chart makes, for ten years. Give it whenever
    # you must give `credentialsSecret`.
    routesSecret: ""
  # Lets the Service leave the cluster without TLS. Whoever reads that traffic learns the edges' passwords.
  allowPlaintext: false
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# One NATS server, which edges reach over Docker's private network.
nats:
  replicas: 1
  storage: {size: 1Gi}
  service: {type: NodePort, nodePort: 30422}
  allowPlaintext: true
  resources: {requests: {cpu: 100m, memory: 128Mi}}
archive: {size: 1Gi}
resources: {requests: {cpu: 100m, memory: 256Mi}}

"""The Kubernetes backend, which runs gangs as pods. `pods.builder` builds them."""

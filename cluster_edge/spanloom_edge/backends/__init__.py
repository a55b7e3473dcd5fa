"""The backends, which run workers: as pods in Kubernetes, or as processes on this machine."""

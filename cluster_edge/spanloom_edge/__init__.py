"""A cluster's agent: it reports the cluster's hardware and health, and runs what the gateway assigns."""

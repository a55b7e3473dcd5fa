"""A thin client for the Kubernetes API: requests, informers, and the object fields that the edge reads."""

"""Prometheus metrics, OpenTelemetry spans and debug lines about the region and its jobs."""

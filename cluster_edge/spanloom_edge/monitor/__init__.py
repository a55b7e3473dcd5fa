"""Collects health and link readings from the configured sources, and reports the changes."""

"""Runs the pure core against a real log in NATS. `gateway.py` wires the parts together."""

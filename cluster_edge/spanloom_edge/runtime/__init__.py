"""Runs the core as a service: its NATS connection, its clock, and what the backends share."""

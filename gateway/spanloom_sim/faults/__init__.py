"""Runs the production cores under seeded faults, with one checker for each property."""

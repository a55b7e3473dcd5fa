"""Runs a whole region on one machine, for `spanloom up`."""

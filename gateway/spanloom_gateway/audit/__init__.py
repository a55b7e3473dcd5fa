"""Verifies a log and makes reports from it, with no server."""

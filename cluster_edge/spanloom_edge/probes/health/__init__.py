"""Parsers for metrics, logs and tool output, which give health readings."""

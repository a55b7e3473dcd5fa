"""Parses YAML and JSON into the schemas. `documents` is the entry point."""

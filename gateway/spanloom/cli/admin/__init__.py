"""The commands that run, check, upgrade and restore Spanloom's own services."""

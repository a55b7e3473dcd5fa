"""Loads region files, scenario files and CSV job traces."""

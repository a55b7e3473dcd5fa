"""Decides the commands that people and the runtime give."""

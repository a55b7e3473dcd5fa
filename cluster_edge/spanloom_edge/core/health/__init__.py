"""Turns device and link readings into health changes for the log."""

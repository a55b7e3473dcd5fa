"""Runs workers as processes on the edge's own machine, whatever node they are placed on."""

DEFAULT_MAX_PROCESSES = 128

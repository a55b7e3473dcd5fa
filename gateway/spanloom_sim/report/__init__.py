"""Renders a simulation's result as one self-contained HTML page."""

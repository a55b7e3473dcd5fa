"""Applies recorded events to the state, starting at `dispatch.evolve`. It never decides anything."""

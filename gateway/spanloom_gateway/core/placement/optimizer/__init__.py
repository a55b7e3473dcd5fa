"""Chooses among feasible placements by their estimated cost."""

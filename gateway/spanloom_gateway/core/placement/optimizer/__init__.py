"""Chooses among feasible placements by their estimated cost, within a bound on work."""

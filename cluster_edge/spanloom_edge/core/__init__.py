"""The edge's logic, with no I/O, clock or randomness. The simulator runs this same code."""

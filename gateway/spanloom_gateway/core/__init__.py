"""The region's state and every decision about it, with no I/O, clock or randomness."""

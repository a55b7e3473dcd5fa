"""Makes room for a job: `candidates` says who may be evicted, `cost` what each would lose, `victims`
chooses among them, and `eviction` turns that choice into stops, shrinks and moves.
"""

"""Makes room for a job: `candidates` says who may be evicted, `price` what each stop would waste, `order`
which to try first, `victims` chooses a set, and `eviction` turns that into stops, shrinks and moves.
"""

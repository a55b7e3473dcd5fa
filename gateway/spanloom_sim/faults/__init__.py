"""Runs the production cores under seeded faults, with one checker for each property.

Each seed draws a small region with two gateways, and work for two tenants. The decisions, the log's records,
snapshots and the edges' reconciler are the real code. NATS, the workers and the fabric driver are models.

For 40 virtual seconds, messages are lost, repeated and up to 15 s late. Gateways and edges crash, are cut off
and have their clocks skewed, and two gateways may both believe that they lead. The log is restored from a
stale archive. Nodes, links, workers and the driver fail, while people change jobs and the calendar.

The checks of GPUs, ceilings, slices and circuits look at what the simulated workers do, and the rest at the
log. Tests remove each of several safeguards in turn, and see a seed fail.
"""

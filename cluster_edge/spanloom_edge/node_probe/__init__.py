"""The per-node probe, which reports what no label does: how a node's GPUs and NICs are wired."""

"""Picks hardware at each scale: clusters, switched groups, domains and nodes, and a node's devices."""

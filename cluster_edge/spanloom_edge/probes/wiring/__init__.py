"""Parsers for dumps of one node, which give the links between its GPUs, NICs and CPUs."""

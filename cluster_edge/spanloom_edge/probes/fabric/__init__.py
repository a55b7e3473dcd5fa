"""Parsers for dumps of a cluster's switches, which give each host's place in the network."""

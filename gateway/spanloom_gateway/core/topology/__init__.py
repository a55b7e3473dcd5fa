"""The region's hardware, what is booked on it, and the index of what is free.

domain: the nodes under one switch or label, such as a rack. A cluster's domains form a tree.
leaf: a domain of the lowest level.
depth, height: a level's distance from its cluster, and from a node. Heights compare between clusters.
shape: what one worker needs of a node.
slot: capacity for one worker of a shape.
fit: how many slots a node has for a shape and how well it suits it, packed into an integer.
mask: a set of GPUs, nodes or domains, as the bits of an integer.
"""

"""Finds nodes, GPUs and a rank order for a gang, or explains why there are none. Start at `search`.

The terms of `topology` apply, and these:
variant: a demand with one GPU model and one size of worker.
site: a cluster that has nodes for a variant.
layout: the order in which a job's parallel dimensions are laid along its nodes.
unit: the number of consecutive workers that hold whole groups of a layout's inner dimensions.
span: a chain of clusters or switched groups, with the spine bandwidth between them.
group: those workers of an unequal gang that are placed as equals.
miss: a search that found nothing.
"""

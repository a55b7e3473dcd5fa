"""What each kind's controller would add to its pods, with one module for each kind. `reader` lists them.

The table of kinds finds an object's pod sets. A kind here is an `Object` whose `workload` method gives those
their controller's names, labels, variables and commands.
"""

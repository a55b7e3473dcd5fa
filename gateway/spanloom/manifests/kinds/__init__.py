"""The Kubernetes workloads that Spanloom runs, with one module for each kind. `reader` lists them.

A kind is an `Object` whose `workload` method returns the pod sets that its controller would create.
"""

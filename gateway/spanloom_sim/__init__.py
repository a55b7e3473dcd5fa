"""Runs the gateway's and the edges' production cores on a virtual clock.

`simulate` plays a user's scenario, `report` draws its result, and `faults` tests the cores under faults.
"""

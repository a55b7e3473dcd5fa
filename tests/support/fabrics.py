"""Clusters with a declared network, and ways to fragment them and to search them without a scheduler."""

import msgspec
from msgspec.structs import replace

from spanloom_gateway.core.cost.gangs import gang_footprint
from spanloom_gateway.core.decide.admission import resolve
from spanloom_gateway.core.placement.diagnosis.analysis import analyse_placement
from spanloom_gateway.core.placement.search import Miss, find_placement
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_gateway.core.topology.node import NO_HOST_RESOURCES
from spanloom_schemas.spec.hardware import Network

HEAVY_GRADIENTS = {"parameters": 70 * 10**9, "layers": 80, "hidden": 8192, "global_batch": 64, "step_s": 20}
HEAVY_ACTIVATIONS = {"parameters": 10**9, "layers": 16, "hidden": 2048, "global_batch": 8192, "step_s": 20}


def with_network(inventory, **keys):
    """Returns the inventory with a `network` of these keys."""
    return replace(inventory, network=msgspec.convert(keys, Network))


def occupy(world, *names, gpus=None):
    """Books these GPUs of each node, or all of them, for no job."""
    for cluster in world.state.clusters.values():
        for node in filter(None, map(cluster.nodes.get, names)):
            node.take(node.type.all_gpus if gpus is None else mask_of(gpus), NO_HOST_RESOURCES)


def search(world, spec):
    return find_placement(world.state.federation, resolve(world.state, spec).demand)


def analyse(world, spec, choice):
    return analyse_placement(world.state.federation, resolve(world.state, spec).demand, choice.as_placement())


def book(world, spec, choice=None):
    """Books a job's hardware and its traffic, with no scheduler. Returns its footprint, or None."""
    choice = choice or search(world, spec)
    if isinstance(choice, Miss):
        return None
    demand = resolve(world.state, spec).demand
    footprint = gang_footprint(world.state.federation, demand, choice.as_placement())
    footprint.take()
    return footprint

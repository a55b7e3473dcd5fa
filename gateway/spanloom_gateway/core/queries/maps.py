"""Every GPU of a region, compactly: the nodes, what ails them, and who holds them."""

from collections.abc import Iterator

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.jobs import state_of
from spanloom_gateway.core.state.job import Job, Phase
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.bits import members
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.api.console import ClusterMap, Condition, HeldPart, Holding, MapGroup, Trouble
from spanloom_schemas.errors import describe_unknown


def cluster_map(state: RegionState, name: str) -> ClusterMap:
    if name not in state.config.clusters:
        raise RefusedError("not_found", describe_unknown("cluster", name, state.config.clusters))
    if (cluster := state.clusters.get(name)) is None:
        return ClusterMap(name, (), [], [])
    inventory, groups = cluster.inventory, []
    for group in inventory.groups:
        profile = inventory.profiles[group.profile]
        groups.append(
            MapGroup(group.path, group.nvlink_domain, profile.model, profile.wiring.gpus, group.names)
        )
    unwell = sorted((node for node in cluster.degraded_nodes if node.leaf), key=lambda node: node.name)
    return ClusterMap(name, inventory.levels, groups, [each for node in unwell for each in _troubles(node)])


def holding_of(job: Job) -> Holding | None:
    """A claim holds nothing yet: its GPUs are still those of the jobs that are leaving."""
    attempt = job.attempt
    if attempt is None or attempt.phase is Phase.CLAIMED:
        return None
    placement, freed = attempt.placement, attempt.gone if attempt.is_leaving else ()
    parts = [
        HeldPart(part.cluster, part.nodes, part.devices)
        for part in placement.parts
        if part.cluster not in freed
    ]
    gpu_sets = [devices.gpus for devices in placement.devices]
    return Holding(job.id, job.spec.name, job.tenant, job.spec.kind, state_of(job), gpu_sets, parts)


def _troubles(node: Node) -> Iterator[Trouble]:
    if node.closed is not None:
        yield Trouble(node.name, "closed", None)
    if node.drained:
        yield Trouble(node.name, "drained", None)
    masks: dict[Condition, int] = {
        "foreign": node.foreign,
        "throttled": node.throttled,
        "faulty": node.faulty,
    }
    for condition, mask in masks.items():
        if node.health == condition:
            yield Trouble(node.name, condition, None)
        elif mask:
            yield Trouble(node.name, condition, tuple(members(mask)))
    if node.health == "down":
        yield Trouble(node.name, "down", None)

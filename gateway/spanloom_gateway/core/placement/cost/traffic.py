"""What a training step sends: for each dimension, which collective, how often, and between which workers."""

from collections import Counter
from functools import lru_cache
from itertools import pairwise
from math import ceil, prod, sqrt
from typing import Literal

from msgspec import Struct

from spanloom_gateway.core.demand import Sizes
from spanloom_gateway.core.placement.grid import Axis, GroupPattern, worker_groups
from spanloom_schemas.spec.job import Dimension, Model

Collective = Literal["all-reduce", "reduce-scatter and all-gather", "all-to-all", "send"]
Edge = tuple[int, int, float]  # source worker, target worker, and how many ranks' output it carries

_BYTES_PER_VALUE = 2
# Defaults for what a job's `model` leaves out.
_DEFAULT_MODEL = Model(parameters=7 * 10**9)
_HIDDEN_PER_LAYER = 128
_SEQUENCE = 4096
_TOKENS_PER_STEP = 2**22
_FLOPS_PER_GPU = 400e12

_SHARE_OF_STEP_ON_SPINE = 0.25
_SHORTEST_STEP_S = 0.001
# An all-to-all samples this many peers for each worker: fewer in a large gang, to bound the edges.
_MAX_PEERS_SAMPLED, _MIN_PEERS_SAMPLED = 16, 3
_MAX_EDGES_SAMPLED = 8192


class Flow(Struct, frozen=True):
    """One collective of a training step, with the edges between workers that carry it."""

    dimensions: tuple[Dimension, ...]  # those in which a group's ranks differ; the first names the flow
    collective: Collective
    ranks: int  # in each group
    bytes_per_call: float  # the whole buffer, as nccl-tests gives sizes
    calls: float  # in each step
    groups: dict[GroupPattern, tuple[Edge, ...]]  # those that leave a worker, with the edges of their pattern
    reach: int  # the most neighbouring ranks that a group stretches over inside one worker
    edges: int  # of all groups
    outputs: float  # how many ranks' output the edges carry in all

    @property
    def sent(self) -> float:
        """The share of the buffer that each rank sends in one call, on a ring if there is a choice."""
        if self.collective == "send":
            return 1
        return (2 if self.collective == "all-reduce" else 1) * (self.ranks - 1) / self.ranks

    @property
    def output_bytes(self) -> float:
        """The bytes that each rank sends in a step."""
        return self.bytes_per_call * self.sent * self.calls


class Traffic(Struct, frozen=True):
    flows: tuple[Flow, ...]
    bubble: float
    step_s: float

    def mbps_to_reserve(self, bytes_per_step: float) -> int:
        return ceil(bytes_per_step * 8 / 1e9 / (self.step_s * _SHARE_OF_STEP_ON_SPINE)) * 1000

    def bytes_across(self, axis: Axis) -> float:
        """Returns the bytes that a step sends from the lower half of an axis to the upper."""
        period = axis.stride * axis.size
        half, total = axis.size // 2 * axis.stride, 0.0
        # Groups that start at one coordinate cross alike, unless workers straddle the axis's dimensions.
        grain = axis.stride if len(axis.dimensions) == 1 else 1
        for flow in self.flows:
            for group, edges in (
                flow.groups.items() if not axis.dimensions.isdisjoint(flow.dimensions) else ()
            ):
                for first, count in Counter(
                    [start % period // grain * grain for start in group.starts]
                ).items():
                    across = [w for a, b, w in edges if (first + a) % period < half <= (first + b) % period]
                    total += flow.output_bytes * sum(across) * count
        return total


@lru_cache(maxsize=128)
def traffic_of(model: Model | None, sizes: Sizes, gpus_per_worker: int) -> Traffic:
    """Returns the traffic of a 16-bit transformer, on a pipeline schedule that is not interleaved."""
    model, size = model or _DEFAULT_MODEL, dict(sizes)
    layers, hidden = _layers_and_hidden(model)
    sequence = model.sequence or _SEQUENCE
    batch = model.global_batch or _TOKENS_PER_STEP / sequence
    micro_batches = max(1, batch / (size["data"] * size["expert"] * model.micro_batch))
    # While the pipeline fills and drains, the stages that are at work hold up the rest.
    ticks = micro_batches + size["pipeline"] - 1
    layer_ticks = layers / size["pipeline"] * ticks
    activations = model.micro_batch * sequence / size["context"] * hidden * _BYTES_PER_VALUE
    shard = activations / size["tensor"]
    per_parameter = _BYTES_PER_VALUE / (size["tensor"] * size["pipeline"])
    dense, sparse = model.parameters - model.expert_parameters, model.expert_parameters
    gather: Collective = "reduce-scatter and all-gather"
    sync: Collective = gather if model.zero else "all-reduce"
    syncs = (1, 2, micro_batches + 1, 3 * micro_batches)[model.zero]
    exchanges: list[tuple[tuple[Dimension, ...], Collective, float, float]] = [
        (("tensor",), "all-reduce", activations, 4 * layer_ticks),
        (("context",), gather, 2 * shard * size["context"], 3 * layer_ticks),
        (("expert",), "all-to-all", shard * model.experts_per_token, 4 * layer_ticks),
        (("data", "context", "expert"), sync, dense * per_parameter, syncs),
        (("data", "context"), sync, sparse * per_parameter / size["expert"], syncs),
        (("pipeline",), "send", shard, 2 * ticks),
    ]
    flows = tuple(
        flow_of(sizes, gpus_per_worker, dimensions, collective, call_bytes, calls)
        for dimensions, collective, call_bytes, calls in exchanges
        if call_bytes and any(size[dimension] > 1 for dimension in dimensions)
    )
    flops = 6 * (dense + sparse / size["expert"]) * batch * sequence
    step_s = model.step_s or flops / (prod(size.values()) * _FLOPS_PER_GPU)
    return Traffic(flows, (size["pipeline"] - 1) / ticks, max(step_s, _SHORTEST_STEP_S))


def flow_of(
    sizes: Sizes,
    gpus_per_worker: int,
    dimensions: tuple[Dimension, ...],
    collective: Collective,
    bytes_per_call: float,
    calls: float,
) -> Flow:
    ranks = prod(size for name, size in sizes if name in dimensions)
    workers = prod(size for _, size in sizes) // gpus_per_worker
    peers = min(max(_MAX_EDGES_SAMPLED // workers, _MIN_PEERS_SAMPLED), _MAX_PEERS_SAMPLED)
    groups = {
        group: _all_to_all(group, ranks, peers)
        if collective == "all-to-all"
        else _chain(group, collective != "send")
        for group in worker_groups(sizes, dimensions, gpus_per_worker)
    }
    reach = _reach(sizes, dimensions, gpus_per_worker)
    edges = sum(len(group.starts) * len(pattern) for group, pattern in groups.items())
    outputs = sum(len(group.starts) * sum([edge[2] for edge in pattern]) for group, pattern in groups.items())
    return Flow(dimensions, collective, ranks, bytes_per_call, calls, groups, reach, edges, outputs)


def _layers_and_hidden(model: Model) -> tuple[float, float]:
    """Returns the layers and hidden size, inferring either from 12 x hidden^2 parameters a layer."""
    volume = model.parameters / 12
    if model.hidden:
        return model.layers or max(1, volume / model.hidden**2), model.hidden
    layers = model.layers or max(1, (volume / _HIDDEN_PER_LAYER**2) ** (1 / 3))
    return layers, sqrt(volume / layers)


def _reach(sizes: Sizes, dimensions: tuple[Dimension, ...], gpus_per_worker: int) -> int:
    """Returns how many adjacent ranks the first group stretches over inside its first worker."""
    offsets, stride = [0], 1
    for name, size in sizes:
        if name in dimensions:
            steps = range(0, min(size * stride, gpus_per_worker), stride)
            offsets = [rank + step for step in steps for rank in offsets if rank + step < gpus_per_worker]
        stride *= size
    return offsets[-1] + 1


def _chain(groups: GroupPattern, is_ring: bool) -> tuple[Edge, ...]:
    workers = (*groups.pattern, 0) if is_ring else groups.pattern
    return tuple([(one, other, groups.copies) for one, other in pairwise(workers) if one != other])


def _all_to_all(groups: GroupPattern, ranks: int, peers: int) -> tuple[Edge, ...]:
    """Returns the edges of an all-to-all. In a large group, evenly spaced peers stand for them all."""
    workers = [
        (worker, count * ranks // len(groups.pattern)) for worker, count in Counter(groups.pattern).items()
    ]
    shifts = range(1, len(workers), -(-len(workers) // peers))
    weight = groups.copies * (len(workers) - 1) / len(shifts) / (ranks - 1)
    return tuple(
        (source, target, weight * source_ranks * target_ranks)
        for shift in shifts
        for (source, source_ranks), (target, target_ranks) in zip(
            workers, workers[shift:] + workers[:shift], strict=True
        )
    )

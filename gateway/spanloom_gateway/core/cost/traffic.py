"""What a training step sends: for each dimension, which collective, how often, and among which ranks."""

from collections import Counter
from functools import cached_property, lru_cache
from math import ceil, prod, sqrt
from typing import Literal

from msgspec import Struct

from spanloom_gateway.core.demand import Sizes
from spanloom_gateway.core.grid import Axis, axes_of
from spanloom_schemas.spec.job import Dimension, Model

Collective = Literal["all-reduce", "reduce-scatter and all-gather", "all-to-all", "send"]

_BYTES_PER_VALUE = 2
# Defaults for what a job's `model` leaves out.
_DEFAULT_MODEL = Model(parameters=7 * 10**9)
_HIDDEN_PER_LAYER = 128
_SEQUENCE = 4096
_TOKENS_PER_STEP = 2**22
_FLOPS_PER_GPU = 400e12

_SHARE_OF_STEP_ON_SPINE = 0.25
_SHORTEST_STEP_S = 0.001


class Flow(Struct, frozen=True, eq=False):
    """One collective of a training step. A *transfer* is what one rank sends to one other in a call."""

    dimensions: tuple[Dimension, ...]  # those in which a group's ranks differ; the first names the flow
    collective: Collective
    ranks: int  # in each group
    groups: int
    bytes_per_call: float  # the whole buffer, as nccl-tests gives sizes
    calls: float  # in each step
    # The grid repeats a block: one worker, or the few that straddle dimensions. For the groups in one
    # block, this counts those whose ranks lie on each sequence of its workers.
    paths: Counter[tuple[int, ...]]
    reach: int  # the most neighbouring ranks that a group stretches over inside one worker
    sent: float  # the share of the buffer that each rank sends in one call, on a ring if there is a choice
    transfer_bytes: float  # if each rank sent its whole buffer
    leaves_workers: bool

    @property
    def step_bytes(self) -> float:
        """What one transfer carries in a step."""
        return self.transfer_bytes * self.sent * self.calls


class Traffic(Struct, frozen=True, eq=False, dict=True):
    flows: tuple[Flow, ...]
    axes: tuple[Axis, ...]  # in rank order
    gpus: int
    bubble: float = 0
    step_s: float = 1  # without its communication

    @cached_property
    def heaviest_first(self) -> list[Flow]:
        return sorted(self.flows, key=lambda flow: -flow.step_bytes * flow.ranks * flow.leaves_workers)

    def mbps_to_reserve(self, bytes_per_step: float) -> int:
        return ceil(round(bytes_per_step * 8 / 1e9 / (self.step_s * _SHARE_OF_STEP_ON_SPINE), 6)) * 1000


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
    axes, bubble = tuple(axes_of(sizes, gpus_per_worker)), (size["pipeline"] - 1) / ticks
    return Traffic(flows, axes, prod(size.values()), bubble, max(step_s, _SHORTEST_STEP_S))


def flow_of(
    sizes: Sizes,
    gpus_per_worker: int,
    dimensions: tuple[Dimension, ...],
    collective: Collective,
    bytes_per_call: float,
    calls: float,
) -> Flow:
    ranks = prod(size for name, size in sizes if name in dimensions)
    groups = prod(size for _, size in sizes) // ranks
    straddling = [axis.size for axis in axes_of(sizes, gpus_per_worker) if axis.is_straddled]
    offsets, firsts = _ranks_of_groups(sizes, dimensions, prod(straddling) * gpus_per_worker)
    paths = Counter(tuple([(first + offset) // gpus_per_worker for offset in offsets]) for first in firsts)
    reach = 1 + max(offset for offset in offsets if offset < gpus_per_worker)
    sent = 1 if collective == "send" else (2 if collective == "all-reduce" else 1) * (ranks - 1) / ranks
    transfer_bytes = bytes_per_call / (ranks - 1 if collective == "all-to-all" else 1)
    leaves_workers = len(offsets) < ranks or any(path[0] != path[-1] for path in paths)
    return Flow(
        dimensions,
        collective,
        ranks,
        groups,
        bytes_per_call,
        calls,
        paths,
        reach,
        sent,
        transfer_bytes,
        leaves_workers,
    )


def _layers_and_hidden(model: Model) -> tuple[float, float]:
    """Returns the layers and hidden size, inferring either from 12 x hidden^2 parameters a layer."""
    volume = model.parameters / 12
    if model.hidden:
        return model.layers or max(1, volume / model.hidden**2), model.hidden
    layers = model.layers or max(
        1, round((volume / _HIDDEN_PER_LAYER**2) ** (1 / 3), 6)
    )  # C libraries differ
    return layers, sqrt(volume / layers)


def _ranks_of_groups(
    sizes: Sizes, dimensions: tuple[Dimension, ...], block: int
) -> tuple[list[int], list[int]]:
    """Returns the ranks of the first group, and each group's first rank, among the first `block` ranks."""
    offsets, firsts, stride = [0], [0], 1
    for name, whole in sizes:
        size, ranks = min(whole, block // stride), offsets if name in dimensions else firsts
        ranks[:] = [rank + step for step in range(0, size * stride, stride) for rank in ranks]
        stride *= size
    return offsets, firsts

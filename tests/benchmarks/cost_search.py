"""What comparing costs takes, and what its bound on work loses: `python -m tests.benchmarks.cost_search`.

One cluster of 102,400 GPUs has 1 to 8 nodes taken in each rack of 16. The loss is in modelled communication
time, against a search that is allowed 20 times the work.
"""

import contextlib
import gc
import random
from unittest import mock

from spanloom_gateway.core.placement import variants
from spanloom_gateway.core.placement.cost import layouts
from spanloom_gateway.core.placement.cost import model as cost
from spanloom_gateway.core.placement.optimizer import compare
from tests.benchmarks.figures import cpu_s
from tests.support.fabrics import analyse, occupy, search, with_network
from tests.support.regions import RecordedWorld, hall, job, rack, region

_NETWORKS = {
    "tree": {"oversubscription": {"rack": 3, "block": 2}},
    "rails": {"rails": "rack", "oversubscription": {"rack": 2}},
    "dragonfly": {"dragonfly": {"link_gbps": 400}},
    "torus": {"torus": {"shape": [20, 20, 32], "link_gbps": 400}},
}
_DENSE = {"parameters": 70 * 10**9, "layers": 80, "hidden": 8192, "zero": 1}
_KINDS = {
    "dense": {"model": _DENSE, "parallelism": {"tensor": 8, "pipeline": 8}},
    "experts": {
        "model": _DENSE | {"expert_parameters": 50 * 10**9},
        "parallelism": {"tensor": 4, "context": 4, "expert": 16, "pipeline": 4},
    },
}
_JOBS = {
    f"{gpus:,} {kind}": job("j", gpus, **keys)
    for gpus in (1024, 4096, 16_384, 65_536)
    for kind, keys in _KINDS.items()
}


def part_used(network):
    inventory = hall("a", *(rack(16, block=f"b{at // 16}") for at in range(800)))
    world, rng = RecordedWorld(region(a=with_network(inventory, **network))), random.Random(1)
    for group in inventory.groups:
        occupy(world, *rng.sample(group.names, rng.randint(1, 8)))
    return world


def step_s(world, spec):
    return analyse(world, spec, search(world, spec)).estimate.communication_s


def best_steps_s(network):
    world, max_work = part_used(network), 20 * cost.MAX_WORK
    with contextlib.ExitStack() as patches:
        for module in (cost, layouts, variants, compare):
            patches.enter_context(mock.patch.object(module, "MAX_WORK", max_work))
        return {name: step_s(world, spec) for name, spec in _JOBS.items()}


def main():
    print(f"{'fabric':<10}{'GPUs':>16}{'first search ms':>17}{'estimate ms':>13}{'loss':>8}")
    for fabric, network in _NETWORKS.items():
        best_s, world = best_steps_s(network), part_used(network)
        gc.freeze()
        for name, spec in _JOBS.items():
            search_ms = 1000 * cpu_s(search, world, spec)
            estimate_ms = 1000 * cpu_s(analyse, world, spec, search(world, spec))
            loss = step_s(world, spec) / best_s[name] - 1
            print(f"{fabric:<10}{name:>16}{search_ms:>17.0f}{estimate_ms:>13.0f}{loss:>8.1%}")


if __name__ == "__main__":
    main()

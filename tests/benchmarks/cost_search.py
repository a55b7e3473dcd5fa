"""What comparing costs takes, and what its short cuts lose: `python -m tests.benchmarks.cost_search`.

One cluster of 102,400 GPUs is either *scattered*, with 1 to 8 nodes taken in each rack of 16, or *busy*, with
half of it running training jobs that load its links. The loss is in a placement's price, against a search
with no bound: one that prices every candidate in every layout, in full.
"""

import argparse
import gc
import random
from statistics import mean, median

from spanloom_gateway.core.cost.gangs import cost_of
from spanloom_gateway.core.decide.admission import resolve
from spanloom_gateway.core.placement.mapping import nodes_in_order
from spanloom_gateway.core.placement.optimizer import candidates
from spanloom_gateway.core.placement.optimizer.pricing import draft_of, in_layout
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.selection.domains import lowest_depth_holding
from tests.benchmarks.figures import cpu_s
from tests.support.fabrics import book, occupy, search, with_network
from tests.support.regions import RecordedWorld, hall, job, rack, region

NETWORKS = {
    "tree": {"oversubscription": {"rack": 3, "block": 2}},
    "rails": {"rails": "rack", "oversubscription": {"rack": 2}},
    "dragonfly": {"dragonfly": {"link_gbps": 400}},
    "torus": {"torus": {"shape": [20, 20, 32], "link_gbps": 400}},
}
_DENSE = {"parameters": 70 * 10**9, "layers": 80, "hidden": 8192, "zero": 1}
KINDS = {
    "dense": {"model": _DENSE, "parallelism": {"tensor": 8, "pipeline": 8}},
    "experts": {
        "model": _DENSE | {"expert_parameters": 50 * 10**9},
        "parallelism": {"tensor": 4, "context": 4, "expert": 16, "pipeline": 4},
    },
}
_SIZES = (1024, 4096, 16_384, 65_536)


def part_used(network, is_busy, racks=800):
    inventory = hall("a", *(rack(16, block=f"b{at // 16}") for at in range(racks)))
    world, rng = RecordedWorld(region(a=with_network(inventory, **network))), random.Random(1)
    if not is_busy:
        for group in inventory.groups:
            occupy(world, *rng.sample(group.names, rng.randint(1, 8)))
        return world
    running = []
    while world.state.federation.all_unbooked_gpus() > racks * 16:
        kind, gpus = rng.choice([("dense", 64), ("dense", 192), ("dense", 448), ("experts", 1024)])
        running.append(book(world, job("j", gpus, **KINDS[kind])))
    for footprint in rng.sample(running, len(running) * 3 // 7):
        footprint.release()
    return world


def least_price_s(world, spec):
    federation, demand = world.state.federation, resolve(world.state, spec).demand
    (variant,) = federation.cached(options_for, demand).local
    (site,) = variant.sites
    capacity = site.capacity(False)
    feasible = variant, site, capacity, lowest_depth_holding(capacity, variant.workers)
    plain, prices_s = candidates.plain_choice(feasible), []
    for candidate in (
        *candidates.first_choices(federation, feasible, plain),
        *candidates.group_chains(feasible),
        *candidates.on_quiet_leaves(feasible, plain, anywhere=False),
        *candidates.on_quiet_leaves(feasible, plain, anywhere=True),
        *candidates.alternatives(feasible, plain),
    ):
        for layout in variant.layouts:
            kept = () if candidate.nodes else {variant.kept_units, layout.units}
            for nodes in [nodes_in_order(variant, candidate.parts, units) for units in kept] or [
                candidate.nodes
            ]:
                prices_s.append(
                    in_layout(draft_of(federation, variant, capacity.shape, nodes, None), layout).price_s
                )
    return min(prices_s)


def measure(world, spec):
    """Returns the first search's CPU time in ms, the median of later ones, and the loss."""
    times_ms = [1000 * cpu_s(search, world, spec) for _ in range(4)]
    demand, placement = resolve(world.state, spec).demand, search(world, spec).as_placement()
    price_s = cost_of(world.state.federation, demand, placement).cost.price_s()
    return times_ms[0], median(times_ms[1:]), max(price_s / least_price_s(world, spec) - 1, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fabrics", nargs="*", default=list(NETWORKS))
    parser.add_argument("--most-gpus", type=int, default=max(_SIZES))
    options, losses = parser.parse_args(), []
    print(f"{'fabric':<10}{'cluster':<10}{'job':>16}{'first ms':>10}{'later ms':>10}{'loss':>8}")
    for fabric in options.fabrics:
        for name, is_busy in (("scattered", False), ("busy", True)):
            world = part_used(NETWORKS[fabric], is_busy)
            search(
                world, job("j", 16, parallelism={"tensor": 8})
            )  # the index and the links, which jobs share
            gc.freeze()
            for gpus in (size for size in _SIZES if size <= options.most_gpus):
                for kind, keys in KINDS.items():
                    spec = job("j", gpus, **keys)
                    if gpus > world.state.federation.all_unbooked_gpus():
                        continue
                    resolve(world.state, spec)
                    first_ms, later_ms, loss = measure(world, spec)
                    losses.append(loss)
                    case = f"{fabric:<10}{name:<10}{gpus:>8,} {kind:<7}"
                    print(f"{case}{first_ms:>10.1f}{later_ms:>10.1f}{loss:>8.1%}")
    print(f"The loss is {mean(losses):.1%} on average, and {max(losses):.1%} at worst.")


if __name__ == "__main__":
    main()

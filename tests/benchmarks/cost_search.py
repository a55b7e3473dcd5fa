"""What comparing costs takes, and what its short cuts lose: `python -m tests.benchmarks.cost_search`.

One cluster of 102,400 GPUs is either *scattered*, with 1 to 8 nodes taken in each rack of 16, or *busy*, with
half of it running training jobs that load its links. The loss is in a placement's price, against a search
with no bound: one that prices every candidate in every layout, in full. `--seed` draws other clusters, and
jobs of other shapes and sizes.
"""

import argparse
import gc
import random
from math import prod
from statistics import mean, median

from spanloom_gateway.core.cost.gangs import cost_of
from spanloom_gateway.core.decide.admission import resolve
from spanloom_gateway.core.placement.mapping import nodes_in_order, select_in_groups
from spanloom_gateway.core.placement.optimizer import candidates
from spanloom_gateway.core.placement.optimizer.boxes import Boxes
from spanloom_gateway.core.placement.optimizer.chains import chains_of
from spanloom_gateway.core.placement.optimizer.pricing import draft_of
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


def part_used(network, is_busy, seed, racks=800):
    inventory = hall("a", *(rack(16, block=f"b{at // 16}") for at in range(racks)))
    world, rng = RecordedWorld(region(a=with_network(inventory, **network))), random.Random(seed)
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


def drawn_jobs(rng, count=8):
    """Yields each job's GPUs, kind and keys."""
    for kind in [*KINDS] * (count // len(KINDS)):
        model = {"parameters": rng.choice([13, 70, 400]) * 10**9, "zero": rng.choice([0, 1, 1, 3])}
        sizes = {"tensor": rng.choice([4, 8]), "context": rng.choice([1, 1, 2, 4])}
        sizes["pipeline"] = rng.choice([1, 2, 4, 6, 8, 16])
        if kind == "experts":
            model["expert_parameters"] = model["parameters"] * 3 // 4
            sizes["expert"] = rng.choice([4, 8, 16, 32])
        replica = prod(sizes.values())
        replicas = max(round(256 * 2 ** rng.uniform(0, 6) / replica / 2) * 2, 2)
        yield replica * replicas, kind, {"model": model, "parallelism": sizes}


def orders_of_nodes(ground):
    """Yields the nodes of every candidate in every order, with the layouts to price them in."""
    variant, site, capacity = ground.variant, ground.site, ground.capacity
    if site.cluster.routing.torus:
        boxes = Boxes(ground.federation, site.cluster, capacity, variant)
        yield from ((boxes.nodes_in(box), variant.layouts) for box in boxes.each())
    sources = (
        candidates.plain_choice,
        candidates.on_quiet_leaves_nearby,
        candidates.on_quiet_leaves_anywhere,
        candidates.in_other_domains,
    )
    for parts in (
        *(candidate.parts for source in sources for candidate in source(ground)),
        *(select_in_groups(variant, site, capacity, own, variant.layout.units) for own in chains_of(ground)),
    ):
        yield nodes_in_order(variant, parts, variant.kept_units), variant.layouts
        yield from ((nodes_in_order(variant, parts, layout.units), [layout]) for layout in variant.layouts)


def ground_for(world, spec):
    federation, demand = world.state.federation, resolve(world.state, spec).demand
    (variant,) = federation.cached(options_for, demand).local
    (site,) = variant.sites
    capacity = site.capacity(False)
    feasible = variant, site, capacity, lowest_depth_holding(capacity, variant.workers)
    return candidates.ground_of(federation, feasible, None)


def least_price_s(world, spec):
    ground, prices_s = ground_for(world, spec), []
    for nodes, layouts in orders_of_nodes(ground):
        draft = draft_of(ground.federation, ground.variant, ground.capacity.shape, nodes, None)
        prices_s += [draft.in_layout(layout).price_s for layout in layouts]
    return min(prices_s)


def price_s(world, spec):
    demand, placement = resolve(world.state, spec).demand, search(world, spec).as_placement()
    return cost_of(world.state.federation, demand, placement).cost.price_s()


def measure(world, spec):
    """Returns the first search's CPU time in ms, the median of later ones, the price and the loss."""
    times_ms = [1000 * cpu_s(search, world, spec) for _ in range(4)]
    found_s = price_s(world, spec)
    return times_ms[0], median(times_ms[1:]), found_s, max(found_s / least_price_s(world, spec) - 1, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fabrics", nargs="*", default=list(NETWORKS))
    parser.add_argument("--most-gpus", type=int, default=max(_SIZES))
    parser.add_argument("--seed", type=int)
    options, losses = parser.parse_args(), []
    rng = random.Random(options.seed)
    fixed = [(gpus, kind, keys) for gpus in _SIZES for kind, keys in KINDS.items()]
    print(
        f"{'fabric':<10}{'cluster':<10}{'job':>16}{'first ms':>10}{'later ms':>10}{'price s':>10}{'loss':>8}"
    )
    for fabric in options.fabrics:
        for name, is_busy in (("scattered", False), ("busy", True)):
            world = part_used(NETWORKS[fabric], is_busy, options.seed or 1)
            # This builds the index and the links, which jobs share.
            search(world, job("j", 16, parallelism={"tensor": 8}))
            gc.freeze()
            for gpus, kind, keys in drawn_jobs(rng) if options.seed else fixed:
                if gpus > min(options.most_gpus, world.state.federation.all_unbooked_gpus()):
                    continue
                resolve(world.state, spec := job("j", gpus, **keys))
                first_ms, later_ms, found_s, loss = measure(world, spec)
                losses.append(loss)
                case = f"{fabric:<10}{name:<10}{gpus:>8,} {kind:<7}"
                print(f"{case}{first_ms:>10.1f}{later_ms:>10.1f}{found_s:>10.2f}{loss:>8.1%}")
    print(f"The loss is {mean(losses):.1%} on average, and {max(losses):.1%} at worst.")


if __name__ == "__main__":
    main()

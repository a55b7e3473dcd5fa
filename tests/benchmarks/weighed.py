"""Placement time for training jobs that state their model, on each kind of declared network.

The arrivals are those of `churn`, less the jobs that fit one node.
"""

from msgspec.structs import replace

from spanloom_schemas.spec.job import Model
from spanloom_sim.simulate import simulate
from tests.benchmarks.churn import churn
from tests.benchmarks.figures import Figure
from tests.benchmarks.halls import GPUS_PER_NODE
from tests.support.fabrics import with_network

_ARRIVALS = 4000
_TORUS_SHAPES = {10_240: [4, 5, 16], 102_400: [10, 20, 16]}
_RACKS_PER_GROUP = 4


def _networks(gpus):
    return {
        "tree": {"oversubscription": {"block": 2, "rack": 3}},
        "rails": {"rails": "rack", "oversubscription": {"block": 2}},
        "dragonfly": {"dragonfly": {"link_gbps": 3200}},
        "torus": {"torus": {"shape": _TORUS_SHAPES[gpus], "link_gbps": 400}},
    }


def _on(network, hardware):
    inventory = with_network(hardware.inventory, **network)
    if "dragonfly" in network:
        racks = enumerate(inventory.groups)
        groups = (replace(own, path=(f"g{at // _RACKS_PER_GROUP}", own.path[1])) for at, own in racks)
        inventory = replace(inventory, groups=tuple(groups))
    return replace(hardware, inventory=inventory)


def _with_model(entry):
    model = Model(parameters=(7 if entry.job.gpus < 256 else 70) * 10**9)
    return replace(entry, job=replace(entry.job, model=model), checkpoint_s=10)


def measure():
    for gpus in _TORUS_SHAPES:
        plain = churn(gpus, _ARRIVALS, seed=1)
        jobs = tuple(_with_model(entry) for entry in plain.jobs if entry.job.gpus > GPUS_PER_NODE)
        for fabric, network in _networks(gpus).items():
            halls = {name: _on(network, own) for name, own in plain.region.hardware.items()}
            summary = simulate(
                replace(plain, region=replace(plain.region, hardware=halls), jobs=jobs)
            ).summary
            if summary.jobs != {"succeeded": len(jobs)}:
                raise RuntimeError(f"not every job ran: {summary.jobs}")
            placed, is_torus = summary.placement_us, fabric == "torus"
            yield Figure(
                f"{gpus:,} GPUs, {fabric}, p50", placed.p50, "µs", None if is_torus else ("under", 300)
            )
            yield Figure(
                f"{gpus:,} GPUs, {fabric}, p99", placed.p99, "µs", ("under", 5000 if is_torus else 1000)
            )

"""Training jobs' steps on a busy 1:3 tree, against best-fit: `python -m tests.benchmarks.neighbours`.

The same arrivals are played under `speed: modelled` with each search, on 4 blocks of 8 racks of 16 nodes.
A job's stretch is its mean step over its shortest on a perfect fabric. The multi-rack jobs are those that
any search spreads over racks, so all are judged on the same jobs. No figure depends on the machine.
"""

import argparse
import random
from collections import defaultdict
from contextlib import ExitStack
from math import ceil, inf
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from spanloom_gateway.core.placement.search import Miss, find_any_placement, find_placement
from spanloom_schemas.spec.scenario import Scenario
from spanloom_sim.simulate import ScenarioPlayer
from spanloom_sim.world import World
from tests.benchmarks.figures import Figure
from tests.benchmarks.fragmented import best_fit
from tests.support.fabrics import with_network
from tests.support.regions import entry, hall, rack, region

_SEEDS = (1, 2, 3)
_JOBS = 300
_GPUS = 4096
_OFFERED_LOAD = 0.9
_RUNS_S = (1800, 4 * 3600)


class Kind(NamedTuple):
    weight: int  # how often it arrives
    gpus: int
    parallelism: dict
    model: dict


def _model(billions, layers, hidden, sequence, global_batch, **keys):
    shape = {"layers": layers, "hidden": hidden, "sequence": sequence, "global_batch": global_batch}
    return {"parameters": billions * 10**9, "zero": 1} | shape | keys


def _experts(billions, per_token):
    return {"expert_parameters": billions * 10**9, "experts_per_token": per_token}


# Dense jobs follow NeMo 24.07's benchmarks, and FSDP jobs torchtitan's. Those marked * are scaled from
# them, with the same batch for each GPU. The mixtures of experts have the usual layouts of their models.
_MIX = {
    "Llama 2 13B": Kind(6, 16, {"pipeline": 4}, _model(13, 40, 5120, 4096, 128)),
    "GPT-3 20B": Kind(3, 64, {"tensor": 2}, _model(20, 44, 6144, 2048, 256, micro_batch=2)),
    "Llama 3 70B": Kind(3, 64, {"tensor": 4, "pipeline": 4, "context": 2}, _model(70, 80, 8192, 8192, 128)),
    "GPT-3 175B": Kind(2, 128, {"tensor": 4, "pipeline": 8}, _model(175, 96, 12288, 2048, 256)),
    "Nemotron 340B": Kind(2, 128, {"tensor": 8, "pipeline": 8}, _model(340, 96, 18432, 4096, 32)),
    "GPT-3 175B, wide": Kind(
        2, 512, {"tensor": 4, "pipeline": 8}, _model(175, 96, 12288, 2048, 2048, micro_batch=2)
    ),
    "FSDP 8B*": Kind(6, 32, {}, _model(8, 32, 4096, 8192, 32, zero=3)),
    "FSDP 70B": Kind(3, 64, {}, _model(70, 80, 8192, 8192, 64, zero=3)),
    "FSDP 70B*": Kind(2, 256, {}, _model(70, 80, 8192, 8192, 256, zero=3)),
    "Mixtral 8x7B": Kind(
        3, 64, {"pipeline": 4, "expert": 8}, _model(47, 32, 4096, 4096, 256, **_experts(45, 2))
    ),
    "Qwen3 235B": Kind(
        2, 256, {"pipeline": 8, "expert": 32}, _model(235, 94, 4096, 4096, 2048, **_experts(227, 8))
    ),
    "DeepSeek-V3": Kind(
        1, 1024, {"pipeline": 16, "expert": 64}, _model(671, 61, 7168, 4096, 8192, **_experts(654, 8))
    ),
}


def scenario(seed, jobs=_JOBS, rack_nodes=16, ratio=3):
    firsts = range(0, _GPUS // 8, rack_nodes)
    inventory = hall("a", *(rack(rack_nodes, block=f"b{first // 128}") for first in firsts))
    kind = replace(inventory.profiles["hgx"], nic_gbps=800)  # 400 Gb/s for each GPU
    tree = with_network(replace(inventory, profiles={"hgx": kind}), oversubscription={"rack": ratio})
    rng, weights = random.Random(seed), [own.weight for own in _MIX.values()]
    gap_s = fmean([own.gpus for own in _MIX.values()], weights) * fmean(_RUNS_S) / (_GPUS * _OFFERED_LOAD)
    entries, at_s = [], 0
    for number, own in enumerate(rng.choices(list(_MIX.values()), weights, k=jobs)):
        at_s += rng.expovariate(1 / gap_s)
        keys = {"parallelism": own.parallelism, "model": own.model, "runs_s": rng.uniform(*_RUNS_S)}
        entries.append(entry(f"j{number}", own.gpus, at_s=at_s, **keys))
    return Scenario(region(a=tree), inf, tuple(entries), speed="modelled")


def by_best_fit(federation, demand):
    """Takes the tightest block and racks that hold the gang, with ranks in the order of the nodes."""
    found = find_any_placement(federation, demand)
    if isinstance(found, Miss):
        return found
    return replace(found, nodes=best_fit(_free_nodes(federation.clusters["a"]), len(found.nodes)))


def _free_nodes(cluster):
    """By rack. Backfill hides the place that a waiting job has reserved, from every search alike."""
    racks = defaultdict(list)
    for node in cluster.nodes.values():
        if not (node.held or node.excluded or cluster.is_hidden(node)):
            racks[node.leaf.path].append(node)
    return racks


def ignoring_loads(federation, demand):
    with ExitStack() as stack:
        for sender in list(federation.load.senders):
            stack.enter_context(federation.load.without(sender))
        return find_placement(federation, demand)


_SEARCHES = {"best-fit": by_best_fit, "loads ignored": ignoring_loads, "Spanloom": find_placement}


class Outcome(NamedTuple):
    step_s: float  # the mean
    best_step_s: float
    racks: int
    turnaround_s: float


def play(case, search):
    """Returns each job's outcome, in the scenario's order."""
    world = World(case.region, search, case.speed)
    player = ScenarioPlayer(world, case)
    world.run_until(case.until_s)
    runs = {attempt.job: run for attempt, run in world.speeds.runs.items()}
    outcomes, nodes = [], world.state.clusters["a"].nodes
    for record in player.records():
        (run,), own = record.runs, runs[record.id]
        racks = len({nodes[worker.node].leaf.path for worker in run.workers})
        step_s = own.best_step_s / own.mean_speed(run.end_s)
        outcomes.append(Outcome(step_s, own.best_step_s, racks, run.end_s - record.submitted_s))
    return outcomes


def compare(case):
    """Returns the kind of each multi-rack job, and its stretch and outcome under each search."""
    names = {(own.gpus, own.model["parameters"], own.model["zero"]): name for name, own in _MIX.items()}
    rows = []
    for each, *outcomes in zip(
        case.jobs, *(play(case, search) for search in _SEARCHES.values()), strict=True
    ):
        if any(own.racks > 1 for own in outcomes):
            best_s, job = min(own.best_step_s for own in outcomes), each.job
            stretches = {name: own.step_s / best_s for name, own in zip(_SEARCHES, outcomes, strict=True)}
            kind = names[job.gpus, job.model.parameters, job.model.zero]
            rows.append((kind, stretches, dict(zip(_SEARCHES, outcomes, strict=True))))
    return rows


def slowest_tenth(stretches):
    return fmean(sorted(stretches)[-ceil(len(stretches) / 10) :])


def _stretches(rows, search):
    return [stretches[search] for _, stretches, _ in rows]


def figures(rows):
    for what, summary, target in (("slowest tenth", slowest_tenth, 10), ("mean", fmean, 0)):
        rival = summary(_stretches(rows, "best-fit"))
        for search, bound in (("Spanloom", ("at least", target)), ("loads ignored", None)):
            gain = 100 * (1 - summary(_stretches(rows, search)) / rival)
            yield Figure(
                f"Multi-rack jobs' steps shorter than best-fit's: {what}, {search}", gain, "%", bound
            )


def measure():
    return figures([row for seed in _SEEDS for row in compare(scenario(seed))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=_JOBS)
    parser.add_argument("--seeds", type=int, nargs="+", default=_SEEDS)
    parser.add_argument("--rack-nodes", type=int, default=16, choices=(4, 8, 16, 32))
    parser.add_argument("--ratio", type=float, default=3, help="of a rack's NICs to its uplinks")
    options = parser.parse_args()
    shape = options.jobs, options.rack_nodes, options.ratio
    groups = {f"seed {seed}": compare(scenario(seed, *shape)) for seed in options.seeds}
    every = groups["all"] = [row for rows in groups.values() for row in rows]
    groups |= {kind: rows for kind in _MIX if (rows := [row for row in every if row[0] == kind])}
    print("Stretch of the slowest tenth / mean stretch / mean racks / mean hours from submission to end")
    print(f"{'':<18}{'jobs':>5}" + "".join(f"{search:>28}" for search in _SEARCHES))
    for title, rows in groups.items():
        cells = []
        for search in _SEARCHES:
            stretches, outcomes = _stretches(rows, search), [row[2][search] for row in rows]
            racks, hours = (
                fmean(own.racks for own in outcomes),
                fmean(own.turnaround_s for own in outcomes) / 3600,
            )
            cells.append(
                f"{slowest_tenth(stretches):.3f} / {fmean(stretches):.3f} / {racks:.1f} / {hours:.1f}"
            )
        print(f"{title:<18}{len(rows):>5}" + "".join(f"{cell:>28}" for cell in cells))
    for figure in figures(every):
        print(*filter(None, figure.cells()), sep="; ")


if __name__ == "__main__":
    main()

"""Whole islands kept on a job trace: `python -m tests.benchmarks.islands JOBS.csv TOPOLOGY.csv`.

JOBS has the columns `submission_time`, `duration` and `num_gpu`, as in Microsoft's ITP traces. TOPOLOGY has a
row for each 8-GPU host with its pod `PSW` and its rack `ASW`, as in Alibaba's Lingjun data set. A rack of
4-GPU PCIe nodes follows every eighth rack. Jobs of 8 GPUs or more ask for the 8-GPU hosts, and the rest take
either. Every policy gets the same arrivals, and starts them in order.
"""

import argparse
import csv
from collections import Counter, defaultdict, deque
from heapq import heappop, heappush
from itertools import count
from pathlib import Path

from spanloom_gateway.core.placement.search import Choice
from spanloom_gateway.core.topology.bits import mask_of, members
from spanloom_gateway.core.topology.node import NO_HOST_RESOURCES
from tests.support.fabrics import search
from tests.support.regions import RecordedWorld, hall, job, rack, region

_RACKS_PER_PCIE_RACK = 8
_PCIE_NODES = 16


def read_region(path):
    pods = defaultdict(Counter)
    with path.open() as rows:
        for row in csv.DictReader(rows):
            pods[row["PSW"]][row["ASW"]] += 1
    racks = []
    for at, (pod, hosts) in enumerate((pod, hosts) for pod, own in pods.items() for hosts in own.values()):
        racks.append(rack(hosts, block=pod))
        if (at + 1) % _RACKS_PER_PCIE_RACK == 0:
            racks.append(rack(_PCIE_NODES, "pcie", block=pod))
    return region(a=hall("a", *racks))


def read_jobs(path, speedup):
    with path.open() as rows:
        return sorted(
            (int(row["submission_time"]) / speedup, int(row["duration"]), int(row["num_gpu"]))
            for row in csv.DictReader(rows)
        )


def spanloom(world, gpus):
    found = search(world, job("j", gpus, accelerator={"models": ["H100"]} if gpus >= 8 else {}))
    if isinstance(found, Choice):
        return [(node, mask_of(own.gpus)) for node, own in zip(found.nodes, found.devices, strict=True)]
    return None


def first_fit(world, gpus):
    return _on_first(world.state.clusters["a"].nodes.values(), gpus)


def best_fit(world, gpus):
    """The nodes with the fewest GPUs free that still hold a worker."""
    return _on_first(
        sorted(world.state.clusters["a"].nodes.values(), key=lambda node: node.free_gpus.bit_count()), gpus
    )


def _on_first(nodes, gpus):
    """The first nodes of one type that hold the job, in the fewest equal workers."""
    taken = defaultdict(list)
    for node in nodes:
        kind, free = node.availability[:2]
        each = min(gpus, kind.gpus)
        if free.bit_count() >= each and (gpus < 8 or kind.has_islands):
            taken[kind].append((node, mask_of(members(free, each))))
            if len(taken[kind]) * each >= gpus:
                return taken[kind]
    return None


def play(where, jobs, policy):
    """Over the time in which jobs arrive: whole islands, broken islands and free GPUs stranded in those."""
    world, waiting, running, order = RecordedWorld(where), deque(), [], count()
    arrivals, now_s, totals = deque(jobs), 0, Counter()
    islands = Counter(0 for node in world.state.clusters["a"].nodes.values() if node.type.has_islands)

    def change(holds, action):
        for node, gpus in holds:
            islands[node.held.bit_count()] -= node.type.has_islands
            getattr(node, action)(gpus, NO_HOST_RESOURCES)
            islands[node.held.bit_count()] += node.type.has_islands

    while arrivals:
        ends = bool(running) and running[0][0] <= arrivals[0][0]
        before_s, now_s = now_s, running[0][0] if ends else arrivals[0][0]
        totals.update({used: nodes * (now_s - before_s) for used, nodes in islands.items()})
        totals["waiting"] += len(waiting) * (now_s - before_s)
        if ends:
            change(heappop(running)[2], "release")
        else:
            waiting.append(arrivals.popleft())
        while waiting and (holds := policy(world, waiting[0][2])):
            change(holds, "take")
            heappush(running, (now_s + waiting.popleft()[1], next(order), holds))
    broken, stranded = sum(totals[n] for n in range(1, 8)), sum((8 - n) * totals[n] for n in range(1, 8))
    return [total / now_s for total in (totals[0], broken, stranded, totals["waiting"])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path)
    parser.add_argument("topology", type=Path)
    parser.add_argument("--speedup", type=float, default=8, help="of arrivals, which sets the load")
    options = parser.parse_args()
    where, jobs = read_region(options.topology), read_jobs(options.jobs, options.speedup)
    nodes = Counter(group.profile for group in where.hardware["a"].inventory.groups for _ in group.names)
    print(f"{len(jobs):,} jobs on {nodes['hgx']} islands and {nodes['pcie']} PCIe nodes; means over time")
    print(f"{'':<10}{'whole':>10}{'broken':>10}{'stranded':>10}{'waiting':>10}")
    for policy in (first_fit, best_fit, spanloom):
        print(f"{policy.__name__:<10}" + "".join(f"{value:>10.1f}" for value in play(where, jobs, policy)))


if __name__ == "__main__":
    main()

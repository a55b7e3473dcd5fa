"""How often wide jobs fail with the repeat-offender rule and without: `python -m tests.benchmarks.offenders`.

All of it is modelled. Each of 400 nodes fails at random, and 1% of them do so more often. Half of the
failures are crashes with no sign of a fault, and half are faults that clear after ten minutes. Both sides of
a comparison get the same jobs and the same failures, and the rule starts with no history.

A count of a few dozen failures is mostly noise. So the *expected* rate is given too: the time that wide jobs
spent on each node, weighted by how often that node fails.
"""

import argparse
import random
from collections import Counter

from spanloom_schemas.log.decisions import NodeJudged
from spanloom_schemas.spec.region import Policy
from spanloom_schemas.spec.scenario import Scenario, ScenarioEvent
from spanloom_sim.simulate import ScenarioPlayer
from tests.benchmarks.figures import Figure
from tests.support.regions import RecordedWorld, entry, region

_DAY_S = 86400
_RACKS, _RACK_NODES = 25, 16
_NODES = _RACKS * _RACK_NODES
_FAILURES_PER_NODE_DAY = 419 / 54 / 2048  # Llama 3's interruptions
_WIDE_GPUS, _NARROW_GPUS = (128, 256, 512), (16, 32)
_AS_THE_REST_TOGETHER = 99
CASES = {  # how many times as often a bad node fails as a sound one, and the offered load
    "each 10 times as often as a sound node": (10, 0.7),
    "each 100 times as often": (100, 0.7),
    "together 10 times as often as all the rest": (10 * _AS_THE_REST_TOGETHER, 0.7),
    "the same, at 90% load": (10 * _AS_THE_REST_TOGETHER, 0.9),
}


def _times_s(rng, per_day, days):
    at_s = 0
    while (at_s := at_s + rng.expovariate(per_day) * _DAY_S) < days * _DAY_S:
        yield round(at_s)


def jobs(rng, load, days):
    """Wide and narrow jobs each offer half of the load, and last four days on average."""
    for sizes, saves_every_s in ((_WIDE_GPUS, 6 * 3600), (_NARROW_GPUS, _DAY_S)):
        per_day = load / 2 * _NODES * 8 / (sum(sizes) / len(sizes) * 4)
        for number, at_s in enumerate(_times_s(rng, per_day, days)):
            gpus = rng.choice(sizes)
            keys = {"user": f"user{rng.randrange(12)}", "retries": 10_000}
            timing = {"runs_s": round(rng.uniform(2, 6) * _DAY_S), "checkpoint_every_s": saves_every_s}
            yield entry(f"j{sizes[0]}x{number}", gpus, at_s=at_s, checkpoint_s=60, **keys, **timing)


def failures(rng, bad, factor, days):
    for node in nodes():
        for at_s in _times_s(rng, _FAILURES_PER_NODE_DAY * (factor if node in bad else 1), days):
            if rng.random() < 0.5:
                yield ScenarioEvent(at_s, cluster="a", crash=node)
            else:
                yield ScenarioEvent(at_s, node, "a", health="faulty")
                yield ScenarioEvent(at_s + 600, node, "a", health="healthy")


def nodes():
    return [f"a{rack}-{node}" for rack in range(_RACKS) for node in range(_RACK_NODES)]


def play(entries, events, days, policy):
    """Returns the jobs' records, and the nodes that were ever closed."""
    where = region(a=[_RACK_NODES] * _RACKS, policy=policy)
    world = RecordedWorld(where)
    player = ScenarioPlayer(world, Scenario(where, days * _DAY_S, tuple(entries), tuple(events)))
    world.run_until(days * _DAY_S)
    judged = (event for event in world.events if isinstance(event, NodeJudged))
    return player.records(), {event.node for event in judged if event.standing == "closed"}


def compare(seed, factor, load, days):
    rng, totals = random.Random(seed), Counter()
    bad = set(rng.sample(nodes(), _NODES // 100))
    entries, events = list(jobs(rng, load, days)), list(failures(rng, bad, factor, days))
    for side, policy in (("with", Policy()), ("without", Policy(offender_window_s=0))):
        records, closed = play(entries, events, days, policy)
        totals.update({"bad closed": len(closed & bad), "sound closed": len(closed - bad)})
        for job in (job for job in records if job.gpus in _WIDE_GPUS):
            for run in job.runs:
                totals[side, "failures"] += run.ended_by in ("failed", "fault")
                span_s = (run.end_s or days * _DAY_S) - run.start_s
                totals[side, "node_s"] += len(run.workers) * span_s
                totals[side, "expected"] += (
                    sum(factor if each.node in bad else 1 for each in run.workers) * span_s
                )
    return totals


def closed_by_a_broken_job(seed, days=3):
    """A job that crashes wherever it runs is submitted 200 times, under new names, among sound ones."""
    rng = random.Random(seed)
    keys = {"user": "unlucky", "retries": 3, "crashes_after_s": 60}
    broken = [
        entry(f"try{n}", rng.choice((8, 32, 256)), at_s=900 * n, crashing_worker=rng.randrange(32), **keys)
        for n in range(200)
    ]
    return len(play([*jobs(rng, 0.7, days), *broken], (), days, Policy())[1])


def measure(seeds=(1, 2, 3), days=56, cases=tuple(CASES)):
    for case in cases:
        totals = sum((compare(seed, *CASES[case], days) for seed in seeds), Counter())
        counted, expected = (
            totals["with", key]
            / totals["with", "node_s"]
            * totals["without", "node_s"]
            / totals["without", key]
            for key in ("failures", "expected")
        )
        what = f"1% of nodes fail, {case}: wide jobs' failure rate with the rule"
        yield Figure(what, counted, "x", ("at most", 0.5))
        yield Figure("  expected", expected, "x")
        for side in ("with", "without"):
            yield Figure(f"  failures {side} it", totals[side, "failures"])
        for kind in ("bad", "sound"):
            yield Figure(f"  {kind} nodes closed", totals[f"{kind} closed"])
    closed = sum(map(closed_by_a_broken_job, seeds))
    yield Figure("Nodes closed by a job that crashes everywhere", closed, target=("at most", 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=(1, 2, 3))
    for figure in measure(parser.parse_args().seeds):
        print(*figure.cells(), sep="\t", flush=True)


if __name__ == "__main__":
    main()

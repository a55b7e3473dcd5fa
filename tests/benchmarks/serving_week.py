"""Plays the example week three ways: as shipped, with no schedule, and on a fixed split of its hardware.

    python -m tests.benchmarks.serving_week

The figures are simulated, and the same on every machine.
"""

from collections import Counter
from itertools import pairwise
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from spanloom.files.scenario import load_scenario
from spanloom_schemas.spec.region import Tenant
from spanloom_sim.simulate import simulate

WEEK = Path(__file__).parents[2] / "deploy/examples/serving/week.yaml"
DAY_S = 86400
PEAK_GPUS, ALL_GPUS = 1536, 4224


class Week(Struct):
    held: float  # the fraction of all GPU time that some job had
    useful: float  # less saves, restarts, and replicas beyond those that the load asked for
    training_gpus: float  # at work, on average
    max_restarts: int  # of the training job, in one day
    longest_wait_s: float  # from a rise in load until enough replicas run


def without_schedule(scenario):
    service, training = scenario.jobs
    return replace(scenario, jobs=(replace(service, job=replace(service.job, schedule=None)), training))


def fixed_split(scenario):
    """Serving owns its peak, and training the rest."""
    serve, train = {"gpus": PEAK_GPUS}, {"gpus": ALL_GPUS - PEAK_GPUS}
    tenants = (Tenant("train", 1, train, train), Tenant("serve", 1, serve, serve, ("inference",)))
    region = replace(scenario.region, config=replace(scenario.region.config, tenants=tenants))
    return replace(without_schedule(scenario), region=region)


def load_of(scenario):
    """Each time at which the load changes, with the replicas that it then needs."""
    days = range(int(scenario.until_s // DAY_S))
    steps = [(event.at_s + day * DAY_S, event.replicas) for day in days for event in scenario.events]
    return [(0, scenario.jobs[0].job.replicas), *steps]


def measure(scenario):
    outcome, (service, training), until_s = simulate(scenario), scenario.jobs, scenario.until_s
    replicas = [run for record in outcome.jobs if record.service for run in record.runs]
    runs = next(record.runs for record in outcome.jobs if record.name == training.job.name)

    def working_s(run):
        lost_s = training.restart_s * (run is not runs[0]) + training.checkpoint_s * (run.end_s is not None)
        return max((run.end_s or until_s) - run.start_s - lost_s, 0)

    def wait_s(at_s, needed):
        starts_s = sorted(run.start_s for run in replicas if run.end_s is None or run.end_s > at_s)
        return max(starts_s[needed - 1] - at_s, 0)

    load = load_of(scenario)
    trained = sum(working_s(run) * sum(len(worker.gpus) for worker in run.workers) for run in runs)
    served = 0
    for (at_s, needed), (end_s, _) in pairwise([*load, (until_s, 0)]):
        had = sum(max(min(run.end_s or until_s, end_s) - max(run.start_s, at_s), 0) for run in replicas)
        served += min(had, needed * (end_s - at_s)) * service.job.gpus
    return Week(
        held=outcome.summary.gpu_use,
        useful=(trained + served) / (ALL_GPUS * until_s),
        training_gpus=trained / until_s,
        max_restarts=max(Counter(run.start_s // DAY_S for run in runs[1:]).values(), default=0),
        longest_wait_s=max(wait_s(*step) for step in load),
    )


def main():
    shipped = load_scenario(WEEK)
    ways = {
        "fixed split": fixed_split(shipped),
        "no schedule": without_schedule(shipped),
        "as shipped": shipped,
    }
    for name, scenario in ways.items():
        week = measure(scenario)
        print(
            f"{name}: {week.held:.1%} held, {week.useful:.1%} useful, "
            f"{week.training_gpus:,.0f} GPUs training, at most {week.max_restarts} restarts a day, "
            f"longest wait {week.longest_wait_s:g} s"
        )


if __name__ == "__main__":
    main()

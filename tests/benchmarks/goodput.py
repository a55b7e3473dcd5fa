"""Goodput under Spanloom and two modelled baselines: `python -m tests.benchmarks.goodput [SEED ...]`.

The workload, its scoring and the referee belong to the acceptance suite, which is not in this repository.
One function of that suite scores the runs of all three.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import click

from tests.benchmarks.baselines import StrictBackfill, YoungestFirst
from tests.benchmarks.figures import Figure

SUITE = Path(__file__).parents[3] / "shared/acceptance"  # where .ci/run looks for it
SEEDS = (1, 2, 3)
TARGETS = {  # the measure, its unit, its rule, and its bounds without faults and with them
    "goodput_percent": ("Goodput", "%", "at least", 95, 91),
    "lost_to_evictions_percent": ("Lost to evictions", "%", "at most", 0.5, 0.5),
    "wide_training_time_percent": ("Wide jobs' training time", "%", "at least", 97, 85),
    "wide_mean_wait_h": ("Wide jobs' mean wait", "h", "at most", 3, 4),
    "light_tenant_p95_wait_min": ("The light tenant's p95 wait", "min", "at most", 30, 30),
    "cpu_s": ("CPU time of the run", "s", "at most", 60, 90),
}


class Workload:
    def __init__(self, suite):
        if not (suite / "goodput.py").is_file():
            raise FileNotFoundError(f"{suite} has no goodput.py, so it is not the acceptance suite")
        sys.dont_write_bytecode = True  # the folder is not ours to write in
        sys.path.insert(0, str(suite))
        self._goodput, self._production, self._referee = map(
            import_module, ("goodput", "production", "referee")
        )

    def scenario(self, seed, with_faults):
        region, jobs = self._goodput.scenario(seed)
        events = self._production.node_faults(region) if with_faults else []
        return {"region": region, "until_s": self._production.UNTIL_S, "jobs": jobs, "events": events}

    def score(self, scheduler, seed, with_faults):
        return self.play(scheduler, self.scenario(seed, with_faults))[1]

    def play(self, scheduler, scenario):
        result, cpu_s = SCHEDULERS[scheduler](scenario)
        schedule = self._referee.Schedule(scenario, result)
        # The models name no GPUs and hold no spine, so the referee cannot judge them.
        if scheduler == "spanloom" and (broken := next(self._referee.faults(schedule), None)):
            raise RuntimeError(f"the schedule breaks a rule: {broken}")
        return schedule, self._goodput.score(schedule) | {"cpu_s": round(cpu_s, 1)}


def simulated(scenario):
    """The result of `spanloom simulate`, and the CPU seconds of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scenario.json")
        path.write_text(json.dumps(scenario))
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        printed = subprocess.check_output(
            [Path(sys.executable).with_name("spanloom"), "simulate", path, "--json"]
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return json.loads(printed), after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def modelled(model, scenario):
    began_s = time.process_time()
    return model(scenario).play(), time.process_time() - began_s


SCHEDULERS = {
    "spanloom": simulated,
    "kueue": partial(modelled, YoungestFirst),
    "slurm": partial(modelled, StrictBackfill),
}


def measure():
    """Spanloom's worst seed, against each target."""
    workload = Workload(SUITE)
    for with_faults, case in ((False, "no faults"), (True, "with faults")):
        scores = [workload.score("spanloom", seed, with_faults) for seed in SEEDS]
        for key, (what, unit, rule, *bounds) in TARGETS.items():
            worst = (min if rule == "at least" else max)(score[key] for score in scores)
            yield Figure(f"{what}, {case}", worst, unit, (rule, bounds[with_faults]))


@click.command()
@click.argument("seeds", nargs=-1, type=int)
@click.option(
    "--only", multiple=True, type=click.Choice([*SCHEDULERS]), help="May be repeated. Default: all."
)
@click.option("--faults/--no-faults", default=None, help="Default: both.")
@click.option(
    "--suite",
    default=SUITE,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The acceptance suite's folder.",
)
def main(seeds, only, faults, suite):
    """Prints a line of JSON for each scheduler and seed, without faults and with them."""
    workload, cases = Workload(suite), (False, True) if faults is None else (faults,)
    for scheduler, with_faults, seed in product(only or SCHEDULERS, cases, seeds or SEEDS):
        run = {"scheduler": scheduler, "seed": seed, "faults": with_faults}
        click.echo(json.dumps(run | workload.score(scheduler, seed, with_faults)))


if __name__ == "__main__":
    main()

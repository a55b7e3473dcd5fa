"""The measures that the benchmark command can take, by name."""

from tests.benchmarks import (
    churn,
    goodput,
    hostile,
    kube_scheduler,
    memory,
    neighbours,
    offenders,
    overload,
    replay,
    scaling,
    slurm,
    spanning,
    stalls,
    submissions,
    weighed,
)

MEASURES = {
    "churn": churn.measure,
    "weighed": weighed.measure,
    "spanning": spanning.measure,
    "neighbours": neighbours.measure,
    "slurm": slurm.measure,
    "kube-scheduler": kube_scheduler.measure,
    "submissions": submissions.measure,
    "memory": memory.measure,
    "overload": overload.measure,
    "goodput": goodput.measure,
    "offenders": offenders.measure,
    "scaling": scaling.measure,
    "stalls": stalls.measure,
    "hostile": hostile.measure,
    "replay": replay.measure_speed,
    "start": replay.measure_start,
    "finished": replay.measure_memory,
}
ON_REQUEST = {"finished", "goodput", "offenders"}


def take(name, trace):
    return list(overload.measure(trace) if name == "overload" else MEASURES[name]())

"""The work that a generator config of Kueue's scheduler benchmark describes, in Spanloom's terms.

It asks only for CPUs, so the jobs here are CPU-only too, and every quantity carries over exactly.
"""

import copy
from collections import defaultdict
from itertools import product
from typing import NamedTuple

from spanloom_schemas.spec.quantity import parse_quantity

CLUSTER = "a"
_DEFAULT_NODE_CPUS = 96


class Workload(NamedTuple):
    job: dict
    runs_s: float

    @property
    def cpus(self):
        return self.job["workers"] * self.job["per_worker"]["cpus"]


class Stream(NamedTuple):
    """Workloads that are submitted one after another, each after a pause."""

    cohort: str
    pause_s: float
    workloads: list[Workload]


def variant(config, paced, share):
    """The config with this share of its workloads. Unpaced, they come with no pause and run for no time."""
    config = copy.deepcopy(config)
    for cohorts in config["cohorts"]:
        for queues in cohorts["queuesSets"]:
            for stream in queues["workloadsSets"]:
                stream["count"] = max(1, round(share * stream["count"]))
                if not paced:
                    stream["creationIntervalMs"] = 0
                    stream["workloads"] = [each | {"runtimeMs": 0} for each in stream["workloads"]]
    return config


def streams(config):
    return [
        Stream(
            cohort,
            each["creationIntervalMs"] / 1000,
            [_workload(config, kind, f"{cohort}/{name}") for kind in each["workloads"]] * each["count"],
        )
        for cohort, name, queue in _queues(config)
        for each in queue["workloadsSets"]
    ]


def least_time_s(config):
    """No scheduler can finish sooner: the last arrivals must run, and each cohort's work fit its quota."""
    quotas, cpu_s, bounds_s = defaultdict(float), defaultdict(float), []
    for cohort, _, queue in _queues(config):
        quotas[cohort] += parse_quantity(queue["nominalQuota"])
    for cohort, pause_s, workloads in streams(config):
        cpu_s[cohort] += sum(each.cpus * each.runs_s for each in workloads)
        bounds_s.append(pause_s * len(workloads) + workloads[-1].runs_s)
    return max(*bounds_s, *(cpu_s[cohort] / quota for cohort, quota in quotas.items()))


def region_file(config):
    """A cohort is a tenant that cannot borrow, and its queues are its children."""
    children = defaultdict(list)
    for cohort, name, queue in _queues(config):
        quota, limit = parse_quantity(queue["nominalQuota"]), parse_quantity(queue["borrowingLimit"])
        children[cohort].append({"name": name, "floor": {"cpus": quota}, "ceiling": {"cpus": quota + limit}})
    tenants = []
    for cohort, own in children.items():
        total = {"cpus": sum(each["floor"]["cpus"] for each in own)}
        tenants.append({"name": cohort, "floor": total, "ceiling": total, "children": own})
    # With no topology Kueue has no nodes. Spanloom always places, so it gets one for each queue.
    flat = [{"count": sum(map(len, children.values())), "capacity": {"cpu": _DEFAULT_NODE_CPUS}}]
    *levels, nodes = config["topology"]["levels"] if "topology" in config else flat
    groups = [
        {
            "names": [f"n{group}-{at}" for at in range(nodes["count"])],
            "at": {level["name"]: f"d{at}" for level, at in zip(levels, path, strict=True)},
        }
        for group, path in enumerate(product(*(range(level["count"]) for level in levels)))
    ]
    cluster = {
        "name": CLUSTER,
        "levels": [each["name"] for each in levels],
        "profile": "cpu",
        "nodes": groups,
    }
    return {
        "region": "test",
        "profiles": {"cpu": {"gpus": 0, "cpus": int(parse_quantity(nodes["capacity"]["cpu"]))}},
        "clusters": [cluster],
        "tenants": tenants,
    }


def _queues(config):
    for cohorts in config["cohorts"]:
        for cohort, queues in product(range(cohorts["count"]), cohorts["queuesSets"]):
            for queue in range(queues["count"]):
                yield f"{cohorts['className']}-{cohort}", f"{queues['className']}-{queue}", queues


def _workload(config, kind, tenant):
    job = {
        "name": kind["className"],
        "tenant": tenant,
        "priority": kind["priority"],
        "gpus": 0,
        "workers": kind.get("podCount", 1),
        "per_worker": {"cpus": parse_quantity(kind["request"])},
    }
    # "balanced" bounds each slice of the pods. A CPU-only job has no groups, so all of it is bounded.
    if kind.get("tasConstraint") in ("required", "balanced"):
        names = {level["nodeLabel"]: level["name"] for level in config["topology"]["levels"]}
        job["within"] = names[kind["tasLevel"]]
    return Workload(job, kind["runtimeMs"] / 1000)

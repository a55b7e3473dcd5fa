"""Spanloom is given the work that a config of Kueue's benchmark describes."""

import json

import pytest

from spanloom.files.region import load_region
from tests.benchmarks import kueue_work


def config(pause_ms=100, **kind):
    """Two cohorts of three queues. Each queue has a quota of 4 CPUs, and gets 10 workloads of 2 s."""
    workload = {"className": "w", "runtimeMs": 2000, "priority": 7, "request": "3", **kind}
    stream = {"count": 10, "creationIntervalMs": pause_ms, "workloads": [workload]}
    queues = {
        "className": "q",
        "count": 3,
        "nominalQuota": 4,
        "borrowingLimit": "5",
        "workloadsSets": [stream],
    }
    levels = [
        {"name": "rack", "count": 2, "nodeLabel": "example.com/rack"},
        {"name": "node", "count": 5, "nodeLabel": "kubernetes.io/hostname", "capacity": {"cpu": "16"}},
    ]
    return {
        "topology": {"levels": levels},
        "cohorts": [{"className": "c", "count": 2, "queuesSets": [queues]}],
    }


@pytest.mark.parametrize(("pause_ms", "least_s"), [(100, 15), (5000, 52)])
def test_quotas_or_arrivals_bound_the_time(pause_ms, least_s):
    assert kueue_work.least_time_s(config(pause_ms)) == least_s


def test_unpaced_work_is_the_same_jobs_in_no_time():
    unpaced = kueue_work.variant(config(), paced=False, share=1)
    assert kueue_work.least_time_s(unpaced) == 0
    jobs, paced_jobs = (
        [workload.job for stream in kueue_work.streams(each) for workload in stream.workloads]
        for each in (unpaced, config())
    )
    assert jobs == paced_jobs
    assert len(jobs) == 60


@pytest.mark.parametrize(
    ("constraint", "within"), [("required", "rack"), ("balanced", "rack"), ("preferred", None)]
)
def test_pods_keep_their_size_and_their_bound(constraint, within):
    asked = config(request="1250m", podCount=4, tasConstraint=constraint, tasLevel="example.com/rack")
    workload = kueue_work.streams(asked)[0].workloads[0]
    assert (workload.cpus, workload.job["workers"], workload.job.get("within")) == (5, 4, within)


def test_a_queue_borrows_only_inside_its_cohort(tmp_path):
    path = tmp_path / "region.json"
    path.write_text(json.dumps(kueue_work.region_file(config())))
    region = load_region(path)
    assert [(each.name, each.ceiling) for each in region.config.tenants] == [
        ("c-0", {"cpus": 12}),
        ("c-1", {"cpus": 12}),
    ]
    queue = region.config.tenants[0].children[0]
    assert (queue.floor, queue.ceiling) == ({"cpus": 4}, {"cpus": 9})
    assert [len(group.names) for group in region.hardware[kueue_work.CLUSTER].inventory.groups] == [5, 5]

"""A gang with a launcher that has no GPUs, a head with one and workers with eight, on both backends."""

import pytest

from spanloom_edge.backends.kubernetes.controllers.status import PartStatus, WorkerStatus
from spanloom_edge.backends.kubernetes.pods import admission, builder
from spanloom_edge.backends.kubernetes.pods.inputs import BuildContext
from spanloom_edge.core.environment import worker_variables
from spanloom_schemas.log.gang import Devices, PlacedPart
from spanloom_schemas.spec.job import PerWorker, Role, WorkerSet
from spanloom_schemas.wire.assignments import Gang, Program, Step
from tests.support.edge_parts import part
from tests.support.local_bench import Bench
from tests.unit.edge.backends.kubernetes.pods.test_builder import CONFIG, HOLD, NODES

SETS = (WorkerSet(1, 0, PerWorker(2)), WorkerSet(1, 1), WorkerSet(2, 8, PerWorker(60)))


def unequal(*selectors):
    templates = [{"spec": {"nodeSelector": selector}} for selector in selectors or ({}, {}, {})]
    roles = tuple(Role(f"r{at}", templates[at], each.workers) for at, each in enumerate(SETS))
    placed = PlacedPart("a", [0, 1, 2, 3], ["n0", "n1", "n2", "n3"], [0, 1, 2, 2])
    devices = [Devices(), Devices((3,)), Devices(tuple(range(8)))]
    return Gang(
        "train", "default", 4, {}, placed, devices, program=Program("image", roles=roles), worker_sets=SETS
    )


def test_only_workers_with_gpus_have_ranks():
    names = ("WORLD_SIZE", "NODE_RANK", "PET_NNODES", "PET_NPROC_PER_NODE", "CUDA_VISIBLE_DEVICES")
    each = (worker_variables(part("j", Step.RUN, unequal()), row, "nvidia", "") for row in range(3))
    assert [[variables.get(name) for name in names] for variables in each] == [
        ["17", None, None, None, ""],
        ["17", "0", "3", "1", "3"],
        ["17", "1", "3", "8", "0,1,2,3,4,5,6,7"],
    ]


def test_each_pod_requests_what_was_booked_for_its_role():
    shared = BuildContext(part("j", Step.HOLD, unequal()), HOLD, "", CONFIG)
    pods = (builder.build_pod(shared, row, NODES[f"n{row}"]).pod for row in range(3))
    asked = (pod["spec"]["containers"][0]["resources"] for pod in pods)
    assert [(each["requests"].get("cpu"), each["limits"].get("nvidia.com/gpu")) for each in asked] == [
        ("2000m", None),
        (None, "1"),
        ("60000m", "8"),
    ]


def test_a_roles_node_selector_binds_only_its_own_workers():
    assert admission.admit(unequal({"shelf": "0"}, {"shelf": "1"}, {}), CONFIG, NODES) == "jobs"
    refusal = admission.admit(unequal({"shelf": "0"}, {"shelf": "2"}, {}), CONFIG, NODES)
    assert (refusal.role, refusal.nodes) == (1, ("n1", "n0", "n3"))


@pytest.mark.parametrize(
    ("states", "outcome"),
    [
        (("finished", "ready"), "finished"),
        (("finished", "failed"), "finished"),
        (("unconfirmed", "failed"), None),
        (("ready", "finished"), None),
        (("ready", "failed"), "failed"),
    ],
)
def test_the_pods_of_a_role_that_ends_the_job_decide_its_result(states, outcome):
    status = PartStatus(CONFIG, range(2), 1800, ending_workers=frozenset({0}))
    status.update(dict(enumerate(map(WorkerStatus, states))), 0)
    assert getattr(status.result(1), "outcome", None) == outcome


@pytest.mark.parametrize(("code", "outcome"), [(0, "finished"), (3, "failed")])
async def test_a_launchers_exit_stops_the_other_processes(tmp_path, code, outcome):
    def running(*command):
        return {"spec": {"containers": [{"command": command}]}}

    launcher = Role("launcher", running("sh", "-c", f"exit {code}"), 1, ends_job=True)
    program = Program(roles=(launcher, Role("worker", running("sleep", "1000"))))
    bench = Bench(tmp_path)
    async with bench.backend:
        bench.run(program)
        assert (await bench.ending())[0] == outcome

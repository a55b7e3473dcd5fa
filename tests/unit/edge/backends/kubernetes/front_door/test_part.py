"""How a part ends when things go wrong, with a store and a writer that the test controls."""

import contextlib
from types import SimpleNamespace

import pytest

from spanloom_edge.backends.kubernetes.client.api import ApiError, Status
from spanloom_edge.backends.kubernetes.front_door import part as parts
from spanloom_edge.backends.kubernetes.front_door.objects import SAVED
from spanloom_edge.backends.kubernetes.front_door.part import WorkloadPart
from spanloom_edge.runtime.checkpoints import Channel
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.wire.assignments import Step
from tests.support.kube_operators import indexed_job, template
from tests.unit.edge.backends.kubernetes.front_door.test_workloads import found, job_with, pod, stored

ATTEMPT = AttemptId("job", 1, 1)


class Writer:
    def __init__(self, refuses):
        self.refuses, self.removed = refuses, []

    async def merge(self, path, patch):
        if self.refuses:
            raise ApiError(Status(500, "failed calling webhook"))

    async def patch_status(self, path, uid, status):
        pass

    async def remove(self, path, uid):
        self.removed.append(uid)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(parts, "time", clock)
    return clock


def released(job, worker, **status):
    each = pod(job, written=template(0 if worker is None else 8, gates=()), **status)
    each.__dict__["seat"] = SimpleNamespace(worker=worker)
    return each


def part_of(job, pods, writer, step=Step.RUN):
    (workload,) = found(job, pod(job))
    store = SimpleNamespace(
        workload=lambda key: workload, seated=lambda attempt: pods, changed=SimpleNamespace(set=lambda: None)
    )
    context = SimpleNamespace(
        core=SimpleNamespace(position=0),
        writer=writer,
        config=SimpleNamespace(bind_timeout_s=60),
        cache=SimpleNamespace(is_alive=lambda node: node != "dead"),
    )
    gang = SimpleNamespace(workload="key", placed=SimpleNamespace(workers=(0, 1)))
    part = SimpleNamespace(gang=gang, attempt=ATTEMPT, step=step, seconds_left=10)
    return WorkloadPart(context, store, part, Channel("url", ATTEMPT))


@pytest.mark.parametrize("refuses", [False, True])
async def test_pods_are_deleted_if_suspend_is_ignored_or_refused(clock, refuses):
    job, writer = job_with(), Writer(refuses)
    pods = [released(job, 0, phase="Running")]
    part = part_of(job, pods, writer)
    part.channel.saved_path = "/ckpt/1"
    part.stop()
    with pytest.raises(ApiError) if refuses else contextlib.nullcontext():
        await part.step()
    assert not writer.removed
    clock.now_s = 31
    assert await part.step() is None
    assert writer.removed == [pods.pop().uid]
    assert (await part.step()).outcome == "stopped"


async def test_a_launcher_that_cannot_be_bound_stops_its_gang(clock):
    job, unbound = job_with(), {"type": "PodScheduled", "status": "False", "message": "no room"}
    pods = [released(job, None, phase="Pending", conditions=[unbound])]
    part = part_of(job, pods, Writer(refuses=False))
    part.channel.request(0)  # so that it releases nothing
    await part.step()
    clock.now_s = 61
    await part.step()
    pods.clear()
    assert "no room" in (await part.step()).message


async def test_a_peer_that_fails_while_a_node_is_dead_is_not_blamed(clock):
    job = job_with()
    pods = [released(job, 0, phase="Failed"), released(job, 1, phase="Running")]
    pods[1].tree["spec"]["nodeName"] = "dead"
    part = part_of(job, pods, Writer(refuses=False))
    await part.step()
    pods.clear()
    assert "lost with its node, dead" in (await part.step()).message


async def test_a_hold_is_refused_if_its_pods_do_not_come(clock, monkeypatch):
    monkeypatch.setattr(parts, "refusal_of", lambda *_: None)
    part = part_of(job_with(), [], Writer(refuses=False), Step.HOLD)
    assert await part.step() is None
    clock.now_s = 9
    assert "1 of its 2 pods" in (await part.step()).reason.message


def test_a_copy_of_an_owner_does_not_resume_from_its_checkpoint():
    assert stored(indexed_job("copy", annotations={SAVED: "uid-other:/ckpt/1"})).saved_path is None

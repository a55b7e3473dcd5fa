"""An idle slice gives up its GPUs if, and only if, what its jobs await cannot run otherwise."""

import pytest

from spanloom_gateway.core import snapshot
from spanloom_gateway.core.queries.explain import why
from spanloom_schemas.spec.region import Tenant
from tests.support.invariants import fingerprint
from tests.support.regions import region
from tests.support.scripted import ScriptedCore

PAUSE_S = 30
STOPPING, ASIDE = "stopping: slice_yielded", "queued: slice_yielded"


def core_of(nodes=4, **tenant):
    return ScriptedCore(region(a=[nodes], tenants=(Tenant("default", **tenant),)))


def yielded():
    """Returns a region in which `lab` has stood aside for `first`, which is starting."""
    core = core_of(ceiling={"gpus": 8})
    core.run("lab", 8, kind="slice")
    core.submit("first", 8)
    core.submit("second", 8, slice="lab", after=["first"])
    core.end("lab", "stopped")
    assert (core.status("lab"), core.status("first")) == (ASIDE, "starting")
    return core


def finish(core, name):
    core.hold(name)
    core.start(name)
    core.end(name, "finished")


@pytest.mark.parametrize(
    ("limit", "keys"),
    [({"ceiling": {"gpus": 8}}, {}), ({"nodes": 1}, {}), ({"floor": {"gpus": 8}}, {"preemptible": False})],
    ids=["ceiling", "hardware", "floor"],
)
def test_the_slice_leaves_and_is_back_when_the_awaited_job_has_succeeded(limit, keys):
    core = core_of(**limit)
    core.run("lab", 8, kind="slice", **keys)
    core.submit("first", 8, **keys)
    core.submit("second", 8, slice="lab", after=["first"])
    assert "so that first, which its jobs await, can run" in core.job("lab").reason.message
    core.end("lab", "stopped")
    core.submit("younger", 8, **keys)
    assert core.status("lab") == ASIDE
    assert why(core.state, "lab").explanation == []
    finish(core, "first")
    core.hold("lab")
    assert core.status("second") == "starting"


@pytest.mark.parametrize("keys", [{"gpus": 8}, {"gpus": 8, "min_gpus": 4}], ids=["queued", "shrunk"])
def test_the_awaited_job_may_be_in_a_slice_that_lacks_gpus(keys):
    core = core_of(ceiling={"gpus": 12})
    core.run("lab", 8, kind="slice")
    (core.run if "min_gpus" in keys else core.submit)("other", kind="slice", **keys)
    core.submit("first", 8, slice="other")
    core.submit("second", 8, slice="lab", after=["first"])
    assert core.status("lab") == STOPPING


def test_it_is_found_through_a_chain_and_arrays():
    core = core_of(ceiling={"gpus": 8})
    core.run("lab", 8, kind="slice")
    core.submit("shards", 8, array=2)
    core.submit("merge", 0, after=["shards"], array=2, workers=1)
    core.submit("train", 8, slice="lab", after=["merge-1"], array=2)
    assert core.next_deadline_s() == PAUSE_S
    core.wait(PAUSE_S)
    assert "so that shards-" in core.job("lab").reason.message


def test_of_two_slices_that_block_each_others_jobs_only_the_younger_leaves():
    core = core_of(ceiling={"gpus": 16})
    for name in ("old", "young"):
        core.run(name, 8, kind="slice")
    for name in ("old", "young"):
        core.submit(f"before-{name}", 8)
        core.submit(f"in-{name}", 8, slice=name, after=[f"before-{name}"])
    core.wait(PAUSE_S)
    core.end("young", "stopped")
    core.wait(PAUSE_S)
    assert (core.status("old"), core.status("young")) == ("running", ASIDE)


@pytest.mark.parametrize("keys", [{}, {"kind": "slice"}])
def test_a_slice_stays_if_there_will_be_room_when_others_end(keys):
    core = core_of(ceiling={"gpus": 16})
    core.run("lab", 8, kind="slice")
    core.run("busy", 8, **keys)
    core.run("elsewhere", 0, workers=1)
    if keys:
        core.submit("later", 8, slice="busy", after=["elsewhere"])
    core.submit("first", 8)
    core.submit("second", 8, slice="lab", after=["first"])
    core.wait(PAUSE_S)
    assert (core.status("lab"), core.status("busy")) == ("running", "running")
    assert core.next_deadline_s() > 2 * PAUSE_S  # it does not poll


def test_a_slice_stays_if_its_leaving_would_not_help():
    core = ScriptedCore(region(a=[1], b=[1]), unreported="b")
    core.run("lab", 8, kind="slice")
    core.submit("first", 8, clusters=["b"])
    core.submit("second", 8, slice="lab", after=["first"])
    assert core.status("lab") == "running"


def test_a_slice_finishes_its_other_jobs_first():
    core = core_of(ceiling={"gpus": 8})
    core.run("lab", 8, kind="slice")
    core.run("busy", 4, slice="lab")
    core.submit("first", 8)
    core.submit("second", 4, slice="lab", after=["first"])
    core.wait(PAUSE_S)
    assert core.status("lab") == "running"
    core.end("busy", "finished")
    core.wait(PAUSE_S)
    assert core.status("lab") == STOPPING


@pytest.mark.parametrize(
    "change", [lambda core: core.cancel("second"), lambda core: core.submit("more", 1, slice="lab")]
)
def test_it_queues_again_once_it_is_empty_or_has_a_job_to_run(change):
    change(core := yielded())
    assert core.status("lab") == "queued: at_ceiling"


@pytest.mark.parametrize("has_work", [False, True])
def test_a_snapshot_keeps_whether_it_stands_aside(has_work):
    core = yielded()
    if has_work:
        core.submit("more", 1, slice="lab")
    restored = snapshot.restore(snapshot.save(core.state))
    assert fingerprint(restored) == fingerprint(core.state)
    assert bool(restored.queue) is has_work

"""Estimated starts, and the order of the queue."""

import pytest

from spanloom_gateway.core import effort
from spanloom_gateway.core.commands import AddEntry
from spanloom_gateway.core.queries.forecast import starts
from spanloom_gateway.core.queries.forecast.starts import estimate_starts
from spanloom_gateway.core.queries.queue import queue_view
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader
from spanloom_schemas.spec.calendar import EntrySpec, Maintenance, TenantGpus
from spanloom_schemas.spec.region import Policy, Tenant
from tests.support.invariants import fingerprint
from tests.support.regions import ACTOR, region
from tests.support.scripted import ScriptedCore

TWO = {"tenants": (Tenant("lab"), Tenant("ops")), "policy": Policy(min_run_s=10**6)}


def timed(limit_s, **keys):
    return {"time_limit_s": limit_s, "command": ["train"], **keys}


def estimates(core):
    return estimate_starts(core.state, core.now_s)


@pytest.fixture
def core():
    """Two nodes, which come free after 1,000 and 3,000 s."""
    core = ScriptedCore(region(a=[2]))
    core.run("short", 8, **timed(1000))
    core.run("long", 8, **timed(3000))
    return core


def test_backfill_goes_past_a_wide_job_only_if_it_ends_in_time(core):
    for name, gpus, limit_s in [("wide", 16, 500), ("slow", 8, 5000), ("quick", 8, 1500)]:
        core.submit(name, gpus, **timed(limit_s))
    before = fingerprint(core.state)
    assert estimates(core) == {"quick": 1000, "wide": 3000, "slow": 3500}
    assert fingerprint(core.state) == before


def test_an_array_starts_with_its_first_job(core):
    core.submit("sweep", 8, array=3, **timed(1500))
    assert estimates(core) == {"sweep": 1000, "sweep-0": 1000, "sweep-1": 2500, "sweep-2": 3000}


def test_free_gpus_on_different_nodes_do_not_make_a_worker():
    core = ScriptedCore(region(a=[2]))
    for name, limit_s in [("a", 100), ("b", 900), ("c", 200), ("d", 800)]:
        core.run(name, 4, **timed(limit_s))
    core.submit("whole", 8, **timed(100))
    assert estimates(core) == {"whole": 800}


def test_a_ceiling_holds_a_job_back_although_gpus_are_free():
    core = ScriptedCore(region(a=[2], tenants=(Tenant("lab", ceiling={"gpus": 8}),)))
    core.run("first", 8, **timed(700))
    core.submit("second", 8, **timed(700))
    assert estimates(core) == {"second": 700}


def test_jobs_are_expected_to_use_as_much_of_their_limits_as_their_tenants_others_did():
    core = ScriptedCore(region(a=[1]))
    for at in range(10):
        core.run(f"done-{at}", 8, **timed(400))
        core.wait(100)
        core.end(f"done-{at}", "finished")
    core.run("running", 8, **timed(4000))
    core.submit("next", 8)
    assert estimates(core) == {"next": 1000 + 1000}
    core.wait(1500)
    assert estimates(core) == {"next": 1000 + 4000}


def test_nothing_is_said_where_jobs_without_limits_hold_most_gpus():
    core = ScriptedCore(region(a=[3]))
    core.run("endless", 16)
    core.run("timed", 8, **timed(1000))
    core.submit("waits", 8)
    assert estimates(core) == {}


def test_nothing_is_said_of_a_job_that_waits_for_more_than_gpus(core):
    core.submit("alone", 16, exclusive=True, **timed(100))
    assert estimates(core) == {}
    hungry = ScriptedCore(region(a=[1]))
    hungry.run("first", 1, per_worker={"cpus": 60}, **timed(1000))
    hungry.submit("second", 1, per_worker={"cpus": 60})
    assert estimates(hungry) == {}


def test_a_job_that_is_bound_to_a_rack_waits_for_a_whole_one():
    core = ScriptedCore(region(a=[2, 2]))
    for name, limit_s in [("a", 100), ("b", 900), ("c", 200), ("d", 800)]:
        core.run(name, 8, **timed(limit_s))
    core.submit("bound", 16, within="rack", **timed(100))
    core.submit("quick", 8, **timed(300))
    assert estimates(core) == {"quick": 100, "bound": 800}


def test_a_job_that_would_overrun_maintenance_starts_after_it(core):
    core.do(AddEntry(ACTOR, EntrySpec("firmware", 4000, 9000, maintenance=Maintenance("a"))))
    core.submit("too-long", 8, **timed(8000))
    core.submit("fits", 8, **timed(500))
    assert estimates(core) == {"fits": 1000, "too-long": 9000}


def test_nodes_that_are_out_are_expected_back():
    core = ScriptedCore(region(a=[1]))
    core.do(AddEntry(ACTOR, EntrySpec("firmware", 0, 9000, maintenance=Maintenance("a"))))
    core.submit("waits", 8)
    assert estimates(core) == {"waits": 9000}


def test_a_booking_starts_its_tenants_job_and_the_job_that_it_stops_keeps_its_place():
    core = ScriptedCore(region(a=[1], **TWO))
    core.run("saver", 8, tenant="lab", checkpoint_on_request=True, **timed(6000))
    core.do(AddEntry(ACTOR, EntrySpec("launch", 5000, 9000, TenantGpus("ops", 8))))
    core.submit("younger", 8, tenant="lab", **timed(7000))
    core.submit("booked", 8, tenant="ops", **timed(4000))
    assert estimates(core) == {"booked": 5000, "younger": 9000 + 1000}


def test_dependants_start_in_their_order_once_all_that_they_await_has_ended(core):
    core.submit("sweep", 8, array=2, after=["short"], **timed(500))
    core.submit("report", 0, workers=1, after=["sweep"], **timed(100))
    core.submit("last", 8, after=["report", "long"], **timed(100))
    core.submit("younger", 8, **timed(700))
    assert estimates(core) == {
        **{"sweep": 1000, "sweep-0": 1000, "sweep-1": 1500},
        **{"report": 2000, "younger": 2000, "last": 3000},
    }


def test_nothing_is_said_of_a_job_that_awaits_one_with_no_estimate_or_no_limit(core):
    core.submit("alone", 8, exclusive=True, **timed(100))
    core.submit("endless", 8)
    core.submit("suspended", 8, after=["short"], **timed(100))
    core.change("suspended", suspended=True)
    for name in ("alone", "endless", "suspended"):
        core.submit(f"after-{name}", 1, after=[name])
    assert estimates(core) == {"endless": 1100}


def test_a_job_that_pauses_after_a_crash_starts_when_the_pause_ends():
    core = ScriptedCore(region(a=[1]))
    core.run("crashes", 8, retries=1)
    core.end("crashes", "failed")
    assert estimates(core) == {"crashes": 1}


def test_jobs_in_a_slice_take_turns_on_its_gpus_for_as_long_as_it_lasts():
    core = ScriptedCore(region(a=[2]))
    core.run("team", 4, kind="slice", lifetime_s=2000)
    core.run("first", 2, slice="team", **timed(1000))
    for name, gpus in [("wide", 4), ("narrow", 2), ("whole", 4), ("too-late", 4)]:
        core.submit(name, gpus, slice="team", **timed(400))
    assert estimates(core) == {"wide": 1000, "narrow": 1400, "whole": 1800}


def test_a_long_queue_is_cut_short_and_moved_off_the_thread(core, monkeypatch):
    core.submit("sweep", 8, array=500, **timed(100))
    with pytest.raises(effort.TooLong), effort.Limit():
        estimates(core)
    whole = estimates(core)
    monkeypatch.setattr(starts, "_MAX_TRIES", 100)
    assert 0 < len(estimates(core)) < 100
    assert estimates(core).items() < whole.items()


def test_the_queue_has_tenants_take_turns_and_shows_a_member_only_its_own():
    core = ScriptedCore(region(a=[2], **TWO))
    core.run("busy", 16, tenant="lab", priority=9, **timed(1000))
    for name in ("ops-1", "ops-2", "ops-3", "ops-4", "lab-1", "lab-2"):
        core.submit(name, 8, tenant=name[:3], priority=int(name == "lab-2"), **timed(1000))
    order = [job.name for job in queue_view(core.state, AUDITOR, 5).jobs]
    assert order == ["ops-1", "ops-2", "lab-2", "ops-3", "lab-1"]
    own = queue_view(core.state, Reader(("lab",)), 5)
    assert ([job.name for job in own.jobs], own.waiting) == (["lab-2", "lab-1"], 2)

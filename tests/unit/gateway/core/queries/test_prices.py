"""What a command would stop, an hour after the jobs began."""

import pytest

from spanloom_gateway.core.commands import Cancel, Change, Drain, RefusedError
from spanloom_gateway.core.queries.prices import play_out
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import Tenant
from tests.support.regions import ACTOR, RecordedWorld, region


def price(world, command, reader=AUDITOR):
    return play_out(restore(save(world.state)), command, 3600, reader)


def stops(found):
    return {job.name: (job.may_save, job.cost.redone) for job in found.stopped}


def change(job, **keys):
    return Change(ACTOR, job, JobChange(**keys))


def test_a_cancel_gives_no_time_to_save_and_a_suspension_does():
    world = RecordedWorld(region(a=[1]))
    world.place("saver", 8, runs_s=9000, checkpoint_s=10, checkpoint_on_request=True)
    world.submit("waiter", 8)
    assert stops(price(world, Cancel(ACTOR, "saver"))) == {"saver": (False, 8)}
    assert stops(price(world, change("saver", suspended=True))) == {"saver": (True, 0)}
    dropped = price(world, Cancel(ACTOR, "waiter"))
    assert (dropped.stopped, dropped.dropped_jobs) == ([], 1)


def test_a_priority_costs_the_job_that_it_evicts():
    world = RecordedWorld(region(a=[1]))
    world.place("low", 8, runs_s=9000, checkpoint_s=10, checkpoint_on_request=True)
    world.submit("rising", 8)
    assert stops(price(world, change("rising", priority=5))) == {"low": (True, 0)}
    assert stops(price(world, change("rising", priority=-5))) == {}


def test_a_stop_that_is_put_off_is_part_of_the_price():
    world = RecordedWorld(region(a=[2], tenants=(Tenant("one"), Tenant("two"))))
    for name in ("left", "right"):
        world.place(name, 8, tenant="one", runs_s=90_000, checkpoint_every_s=5400)
    world.clock.at(3500, lambda: world.submit("rival", 8, tenant="two"))
    world.run_until(3500)
    world.command(change("rival", suspended=True))
    (stop,) = price(world, change("rival", suspended=False)).stopped
    assert (stop.tenant, stop.expected_s) == ("one", 5400)


def test_a_drain_lists_who_leaves_and_who_stays():
    world = RecordedWorld(region(a=[2], tenants=(Tenant("default", floor={"gpus": 16}),)))
    world.place("leaves", 8, runs_s=9000)
    world.place("stays", 8, runs_s=9000, preemptible=False)
    found = price(world, Drain(ACTOR, "a", True, (), ()))
    assert (stops(found), [job.name for job in found.staying]) == ({"leaves": (True, 8)}, ["stays"])
    assert (found.cost.redone, found.cost.is_upper_bound) == (8, True)
    with pytest.raises(RefusedError, match="nowhere"):
        price(world, Drain(ACTOR, "a", True, (), ("nowhere",)))


def test_a_slices_jobs_are_priced_once_each():
    world = RecordedWorld(region(a=[2]))
    world.place("pool", 16, kind="slice")
    for name in ("one", "two"):
        world.place(name, 8, slice="pool", runs_s=9000)
    assert price(world, Cancel(ACTOR, "pool")).cost.redone == 16
    assert price(world, change("pool", suspended=True)).cost.redone == 16
    shrunk = price(world, change("pool", gpus=8))
    assert ([job.gpus for job in shrunk.stopped], shrunk.cost.redone) == ([8], 8)


def test_scaling_a_service_down_stops_replicas_and_loses_no_work():
    world = RecordedWorld(region(a=[3]))
    world.submit("chat", 8, kind="service", replicas=3)
    world.run_until(60)
    found = price(world, change("chat", replicas=1))
    assert (found.stopped_jobs, found.cost.redone) == (2, 0)


def test_another_tenants_victim_is_only_counted():
    world = RecordedWorld(region(a=[1], tenants=(Tenant("guest"), Tenant("owner", floor={"gpus": 8}))))
    world.place("claim", 8, tenant="owner")
    world.command(change("claim", suspended=True))
    world.run_until(900)
    world.place("borrower", 8, tenant="guest", runs_s=9000, checkpoint_s=10, checkpoint_on_request=True)
    found = price(world, change("claim", suspended=False), Reader(("owner",)))
    assert (found.stopped, found.hidden_jobs, found.cost.overhead) == ([], 1, 0)

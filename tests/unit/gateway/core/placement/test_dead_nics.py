"""A dead NIC is neither handed out nor counted. A node has four of 100 Gb/s, one for each pair of GPUs."""

import pytest

from spanloom_gateway.core import snapshot
from spanloom_gateway.core.queries.health import health_view, logged_health
from spanloom_gateway.core.queries.visibility import AUDITOR
from spanloom_gateway.core.state.resources import healthy_capacity
from spanloom_schemas.log.observations import NicHealthChanged
from spanloom_schemas.spec.hardware import Distance, Inventory, Nic, NodeGroup, Profile, Wiring
from tests.support.invariants import check, fingerprint
from tests.support.regions import RecordedWorld, region

DEAD = NicHealthChanged("a", "a0-1", "ib2", "faulty", ("port_active: no port is active",))
MODEL = {"parameters": 10**9, "layers": 8, "hidden": 1024, "sequence": 1024, "global_batch": 64, "step_s": 1}


@pytest.fixture
def world():
    world = RecordedWorld(region(a=[4]))
    world.record(DEAD)
    return world


def given_dead(run):
    return {worker.node for worker in run.workers if "ib2" in worker.nics}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"gpus_per_worker": 2},
        {"parallelism": {"tensor": 8, "pipeline": 2, "data": 2}},
        {"model": MODEL},
        {"model": MODEL, "gpus_per_worker": 2},
    ],
)
def test_no_worker_gets_it(world, keys):
    assert given_dead(world.place("j", 32, **keys)) == {"a0-0", "a0-2", "a0-3"}
    check(world.state)


def test_nor_does_a_job_in_a_slice(world):
    world.place("team", 32, kind="slice")
    assert given_dead(world.place("j", 32, slice="team")) == {"a0-0", "a0-2", "a0-3"}


def test_a_job_that_needs_its_bandwidth_waits_until_it_is_back(world):
    assert healthy_capacity(world.state.federation)["rdma_gbps"] == 1500 * 1000
    assert world.submit("j", 32, per_worker={"rdma_gbps": 400}).state == "queued"
    world.record(NicHealthChanged("a", "a0-1", "ib2", "healthy"))
    world.run_until(1)
    assert len(given_dead(world.job("j").runs[0])) == 4


def test_it_is_shown_from_the_log_and_survives_a_snapshot(world):
    restored = snapshot.restore(snapshot.save(world.state))
    assert (fingerprint(restored), logged_health(restored, "a").nics) == (fingerprint(world.state), [DEAD])
    (device,) = health_view(restored, {}, AUDITOR).devices
    assert (device.node, device.nic, device.health) == ("a0-1", "ib2", "faulty")


def test_a_nic_that_is_only_more_hops_away_serves_a_whole_node_or_replaces_a_dead_one():
    row = (Distance.SWITCHES,) * 2
    profile = Profile(Wiring(2, nics=(Nic("near", (0, 1), row), Nic("far", (), row))), "nvidia", "H100")
    world = RecordedWorld(region(a=Inventory((), {"p": profile}, (NodeGroup(("n0", "n1"), "p"),))))
    assert world.place("whole", 2).workers[0].nics == ("near", "far")
    assert world.place("half", 1).workers[0].nics == ("near",)
    world.record(NicHealthChanged("a", "n1", "near", "faulty"))
    assert world.place("other", 1).workers[0].nics == ("far",)

"""Exclusive work is charged for the GPUs that it keeps from others."""

import pytest

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.spec.region import Tenant
from tests.support.invariants import fingerprint
from tests.support.regions import region
from tests.support.scripted import ScriptedCore

WHOLE_NODE = {"per_worker": {"cpus": 60}, "exclusive": True, "tenant": "a"}


def core_with(**rules):
    return ScriptedCore(region(a=[4], tenants=(Tenant("a", **rules), Tenant("b"))))


def test_a_node_is_charged_once_and_whole_until_its_last_gang_has_gone():
    core = core_with(ceiling={"gpus": 8})
    account = core.state.accounts["a"]
    for name in ("first", "second"):
        core.run(name, 2, tenant="a", exclusive=True)
        assert account.used["gpus"] == account.active["gpus"] == 8000
    assert fingerprint(restore(save(core.state))) == fingerprint(core.state)
    core.end("first", "finished")
    assert account.used["gpus"] == 8000
    core.end("second", "finished")
    assert account.used == account.active == {}


def test_a_ceiling_limits_the_nodes_of_work_with_no_gpus():
    core = core_with(ceiling={"gpus": 8})
    core.run("first", 0, **WHOLE_NODE)
    assert core.submit("second", 0, **WHOLE_NODE).reason.code == "at_ceiling"
    core.run("other", 24, tenant="b")


def test_a_job_is_refused_if_one_node_is_more_than_its_ceiling():
    with pytest.raises(RefusedError, match="ceiling of 4 gpus"):
        core_with(ceiling={"gpus": 4}).submit("job", 0, workers=4, **WHOLE_NODE)


def test_a_floor_protects_only_as_many_nodes_as_it_covers():
    core = core_with(floor={"gpus": 8})
    core.run("first", 1, preemptible=False, **WHOLE_NODE)
    core.run("beside", 1, preemptible=False, tenant="a", exclusive=True)
    assert core.submit("elsewhere", 1, preemptible=False, **WHOLE_NODE).state == "queued"

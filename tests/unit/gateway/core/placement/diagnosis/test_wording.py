"""What the sentences about a placement or a miss may say."""

import pytest

from spanloom_gateway.core.decide.admission import resolve
from spanloom_gateway.core.placement.diagnosis import wording
from spanloom_gateway.core.placement.diagnosis.misses import NODE_CAUSES, analyse_miss
from spanloom_schemas.api.jobs import Analysis
from spanloom_schemas.spec.region import Tenant
from tests.support.fabrics import analyse, search
from tests.support.regions import RecordedWorld, job, region


@pytest.fixture
def world():
    """Two nodes, of which one holds another tenant's exclusive job."""
    world = RecordedWorld(region(a=[2], tenants=(Tenant("secret-lab"), Tenant("reader"))))
    world.place("secret-job", 1, tenant="secret-lab", exclusive=True)
    return world


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize(("gpus", "code"), [(16, "no_room"), (24, "too_large")])
def test_a_miss_names_no_other_tenant_or_job(world, gpus, code, exclusive):
    spec = job("j", gpus, gpus_per_worker=4, tenant="reader", exclusive=exclusive)
    federation, demand = world.state.federation, resolve(world.state, spec).demand
    reason = wording.describe_miss(federation, demand, search(world, spec))
    analysis = analyse_miss(federation, demand)
    assert (reason.code, analysis.ruled_out["exclusive"]) == (code, 1)
    assert "secret" not in repr((reason, analysis, wording.describe_analysis(analysis)))


def test_a_placement_names_no_other_tenant_or_job(world):
    spec = job("j", 8, tenant="reader", model={"parameters": 10**9})
    choice, demand = search(world, spec), resolve(world.state, spec).demand
    lines = wording.describe_placement(world.state.federation, demand, choice.as_placement())
    assert "secret" not in repr(lines + wording.describe_analysis(analyse(world, spec, choice)))


@pytest.mark.parametrize("cause", NODE_CAUSES)
def test_every_cause_that_rules_out_a_node_has_its_words(cause):
    (line,) = wording.describe_analysis(Analysis(ruled_out={cause: 2}))
    assert line.startswith("Of 2 nodes, 2 ")

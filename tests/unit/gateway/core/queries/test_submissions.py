import pytest

from spanloom_gateway.core.commands import RefusedError, Submit
from spanloom_gateway.core.queries import submissions
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.region import Tenant
from spanloom_schemas.spec.region_checks import check_config
from tests.support.regions import job, region
from tests.support.scripted import ScriptedCore

CHILDREN = Tenant("llm"), Tenant("wide", edges={"a": ("a", "b")}), Tenant("closed", edges={"a": ()})
TENANTS = Tenant("research", edges={"a": ("a",)}, children=CHILDREN), Tenant("prod", floor={"gpus": 16})


@pytest.fixture
def core():
    return ScriptedCore(region({"ab": 400}, a=[2], b=[2], tenants=TENANTS))


def clusters_of(core, tenant, edge="a", key="job/1", **keys):
    return submissions.authorised(core.state, edge, key, job("it", 8, tenant=tenant, **keys)).clusters


def test_a_job_is_confined_to_the_clusters_of_the_nearest_grant(core):
    assert clusters_of(core, "research/llm") == ("a",)
    assert clusters_of(core, "research/wide") == ("a", "b")
    assert clusters_of(core, "research/wide", clusters=["b"]) == ("b",)
    assert clusters_of(core, "research/wide", key="workload/1", clusters=["b"]) == ("a",)


@pytest.mark.parametrize(
    ("tenant", "keys", "cause"),
    [
        ("prod", {}, "may not submit for tenant 'prod'"),
        ("nobody", {}, "may not submit for tenant 'nobody'"),
        (None, {}, "may not submit"),
        ("research/closed", {}, "may not submit"),
        ("research/llm", {"edge": "b"}, "the edge of b may not submit"),
        ("research/llm", {"clusters": ["a", "b"]}, "use a, not 'b'"),
        ("research/llm", {"slice": "s"}, "slice"),
    ],
)
def test_an_edge_may_submit_nothing_that_was_not_granted(core, tenant, keys, cause):
    with pytest.raises(RefusedError, match=cause):
        clusters_of(core, tenant, **keys)


def test_a_grant_must_name_the_regions_clusters():
    with pytest.raises(InputError, match=r"edges\.a"):
        check_config(region(a=[1], tenants=(Tenant("t", edges={"a": ("z",)}),)).config)


def test_an_edge_finds_only_its_own_jobs(core):
    for actor, key in (("edge:a", "job/1"), ("edge:a", "job/2"), ("edge:b", "job/3"), ("mia", "job/4")):
        core.do(Submit(actor, key[-1], job("it", 8, tenant="research/llm"), key))
    assert submissions.unfinished_keys(core.state, "a", "") == ("job/1", "job/2")
    assert submissions.unfinished_keys(core.state, "a", "job/1") == ("job/2",)
    assert [submissions.job_of(core.state, "a", f"job/{n}") is not None for n in (2, 3, 4)] == [
        True,
        False,
        False,
    ]


def test_a_namespace_does_not_learn_which_other_tenants_job_stopped_its_own(core):
    core.run("mine", 16, tenant="research/llm", clusters=["a"])
    core.submit("secret", 16, tenant="prod", clusters=["a"])
    status = submissions.status_of(core.state, core.state.jobs["mine"], Reasons(core.state))
    assert status.last_stop.startswith("attempt 1 was stopped")
    assert "secret" not in str(status)
    assert "prod" not in str(status)

"""What is refused at once, and in what words."""

import pytest
from msgspec.structs import replace

from spanloom_edge.core.inventory import report_hardware
from spanloom_gateway.core.commands import Configure, RefusedError, Submit
from spanloom_gateway.core.queries.tenants import tenant_tree
from spanloom_schemas.spec.region import Policy, Tenant, Volume
from tests.support.regions import ACTOR, job, rack, region
from tests.support.scripted import ScriptedCore

TENANTS = (
    Tenant("default"),
    Tenant("lab", ceiling={"gpus": 16, "cpus": 10}, children=(Tenant("vision"), Tenant("speech"))),
    Tenant("barred", classes=()),
)
WHERE = region(a=[2, 2], b=[rack(1, "amd")], tenants=TENANTS, storage=(Volume("data", {"a": "claim"}),))

REFUSALS = [
    (8, {"tenant": "lab/vison"}, "unknown_tenant", "the nearest is 'lab/vision'"),
    (8, {"tenant": "lab"}, "unknown_tenant", "such as lab/vision, lab/speech"),
    (8, {"job_class": "critical"}, "class_not_granted", "default may submit batch, not critical"),
    (8, {"tenant": "barred"}, "class_not_granted", "barred may submit nothing, not batch"),
    (8, {"clusters": ["c"]}, "unknown_cluster", "clusters: unknown cluster 'c'"),
    (8, {"per_cluster": {"c": {}}}, "unknown_cluster", "per_cluster: unknown cluster 'c'"),
    (8, {"storage": {"date": "/d"}}, "unknown_volume", "the nearest is 'data'"),
    (8, {"within": "rak"}, "unknown_level", "within: unknown level 'rak'; the nearest is 'rack'"),
    (8, {"groups_within": {"data": "row"}}, "unknown_level", "groups_within.data: unknown level"),
    (8, {"clusters": ["b"], "storage": {"data": "/d"}}, "no_cluster", "no cluster is allowed"),
    (8, {"image": "train:1"}, "vendor_required", "must name a vendor or a model"),
    (8, {"gpus_per_worker": 3}, "invalid_job", "3 does not divide 8 GPUs evenly; try 2 or 4"),
    (8, {"gpus_per_worker": 2, "workers": 2}, "invalid_job", "would have 4, but `gpus` is 8"),
    (8, {"gpus_per_worker": 1, "workers": 1}, "invalid_job", "1 worker of 1 GPU would"),
    (1, {"workers": 2}, "invalid_job", "2 does not divide 1 GPU evenly"),
    (0, {"gpus_per_worker": 1}, "invalid_job", "sized by `workers`"),
    (0, {"workers": 40_000}, "invalid_job", "more than the limit of 32768"),
    (8, {"parallelism": {"tensor": 3}}, "invalid_job", "try 6 or 9 GPUs"),
    (8, {"parallelism": {"tensor": 2, "data": 2}}, "invalid_job", "= 4, not 8 GPUs; try data 4"),
    (8, {"min_gpus": 16}, "invalid_job", "min_gpus: 16 is more than the job's 8"),
    (8, {"sizes": [4]}, "invalid_job", "must include the job's full size"),
    (40, {}, "too_large", "5 workers of 8 x H100, and even when empty its clusters hold only 4"),
    (24, {"within": "rack"}, "too_large", "within: no rack can hold 3 workers"),
    (2**22, {}, "no_such_hardware", "the region has 32 H100, 8 MI300X"),
    (8, {"accelerator": {"models": ["B200"]}}, "no_such_hardware", "can meet accelerator"),
    (8, {"per_worker": {"cpus": 65}}, "no_such_hardware", "can meet per_worker"),
    (16, {"parallelism": {"tensor": 16}}, "no_such_hardware", "can meet parallelism.tensor"),
    (24, {"tenant": "lab/vision"}, "over_ceiling", "lab's ceiling of 16 gpus"),
    (16, {"tenant": "lab/vision", "per_worker": {"cpus": 6}}, "over_ceiling", "lab's ceiling of 10 cpus"),
]


@pytest.mark.parametrize(("gpus", "keys", "code", "words"), REFUSALS)
def test_a_job_that_could_never_run_is_refused_with_its_cause(gpus, keys, code, words):
    core = ScriptedCore(WHERE)
    with pytest.raises(RefusedError) as refusal:
        core.submit("j", gpus, **keys)
    assert refusal.value.reason.code == code
    assert words in refusal.value.reason.message
    assert not core.state.jobs


def test_a_job_waits_for_a_cluster_that_has_not_reported():
    core = ScriptedCore(WHERE, unreported="a")
    assert core.submit("j", 32).reason.message == "waiting for a to report"
    core.hear(*report_hardware("a", WHERE.hardware["a"]))
    assert core.status("j") == "starting"


def test_the_policy_picks_the_vendor_of_an_image():
    core = ScriptedCore(region(a=[1], b=[rack(4, "amd")], policy=Policy(default_vendor="amd")))
    core.submit("j", 8, image="train:1")
    assert core.attempt("j").placement.model == "MI300X"


def test_the_hardware_of_a_cluster_that_left_the_region_no_longer_counts():
    core = ScriptedCore(region(a=[2], b=[rack(2, "amd")]))
    core.do(Configure(ACTOR, replace(core.state.config, clusters=("a",))))
    core.run("j", 8, image="train:1")
    assert tenant_tree(core.state).tenants[0].share == 8 / 16
    with pytest.raises(RefusedError, match=r"the region has 16 H100;"):
        core.submit("amd", 8, accelerator={"vendor": "amd"})


def test_a_repeated_request_key_makes_no_second_job():
    core = ScriptedCore(WHERE)
    for name, actor in (("first", "ann"), ("again", "ann"), ("other", "bob")):
        core.do(Submit(actor, name, job(name, 1), "key"))
    assert list(core.state.jobs) == ["first", "other"]


def test_a_tenant_or_a_cluster_with_jobs_cannot_be_removed():
    core = ScriptedCore(WHERE)
    core.run("j", 16, tenant="lab/vision")
    with pytest.raises(RefusedError, match="tenant lab/vision still has jobs"):
        core.do(Configure(ACTOR, replace(WHERE.config, tenants=TENANTS[:1])))
    with pytest.raises(RefusedError, match="cluster a still runs jobs"):
        core.do(Configure(ACTOR, replace(WHERE.config, clusters=("b",), storage=())))

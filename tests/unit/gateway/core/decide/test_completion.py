"""What the gateway writes into a job from its defaults and from the job's templates."""

import msgspec
import pytest

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.explain import plan
from spanloom_schemas.log.decisions import JobSubmitted
from spanloom_schemas.spec.job import JobSpec, PerWorker
from tests.support.regions import ACTOR, job, rack, region
from tests.support.scripted import ScriptedCore

PRODUCT = "nvidia.com/gpu.product"
H100, L40S = "NVIDIA-H100-80GB-HBM3", "NVIDIA-L40S"


def mixed():
    """Left to itself, a job of two GPUs takes the L40S node."""
    return ScriptedCore(region(a=[1, rack(1, "pcie")], b=[rack(1, "amd")]))


def requiring(*terms):
    terms = [[{"key": key, "operator": operator, "values": values}] for key, operator, *values in terms]
    required = {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}
    return {
        "spec": {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}
    }


def selecting(product):
    return {"spec": {"nodeSelector": {PRODUCT: product}}}


def stored(core, gpus=2, **keys):
    core.submit("j", gpus, **keys)
    return core.state.jobs["j"].spec


@pytest.mark.parametrize(
    ("keys", "models"),
    [
        ({"template": selecting(H100)}, ("H100",)),
        ({"template": requiring((PRODUCT, "In", H100, "NVIDIA-H200"))}, ("H100", "H200")),
        (
            {
                "template": requiring(
                    (PRODUCT, "In", H100), ("cloud.google.com/gke-accelerator", "In", "nvidia-l40s")
                )
            },
            ("H100", "L40S"),
        ),
        ({"template": requiring((PRODUCT, "NotIn", L40S))}, ("H100", "MI300X")),
        ({"template": requiring((PRODUCT, "NotIn", "NVIDIA-H100-PCIe"))}, None),
        ({"template": requiring((PRODUCT, "Exists"))}, ("H100", "L40S")),
        ({"template": requiring((PRODUCT, "In", H100), ("shelf", "Exists"))}, None),
        (
            {"template": requiring((PRODUCT, "In", H100, L40S)), "accelerator": {"models": ["L40S", "B200"]}},
            ("L40S",),
        ),
        ({"per_cluster": {"a": {"template": selecting(H100)}}}, None),
        ({"per_cluster": {"a": {"template": selecting(H100)}}, "clusters": ["a"]}, ("H100",)),
        (
            {
                "workers": 2,
                "roles": [
                    {"name": "a", "workers": 1, "template": {}},
                    {"name": "b", "template": selecting(H100)},
                ],
            },
            ("H100",),
        ),
    ],
)
def test_a_templates_selector_and_affinity_narrow_the_models(keys, models):
    assert stored(mixed(), **keys).accelerator.models == models


def test_a_selector_steers_the_placement_and_the_plan():
    core = mixed()
    planned = plan(core.state, job("j", 2, template=selecting(H100)), 0)
    core.submit("j", 2, template=selecting(H100))
    core.submit("free", 2, clusters=["a"], accelerator={"models": ["L40S"]})
    assert (
        [worker.node for worker in planned.workers] == core.attempt("j").placement.parts[0].nodes == ["a0-0"]
    )


@pytest.mark.parametrize(
    "template", [selecting("NVIDIA-B200"), selecting("NVIDIA-H100-40GB"), requiring((PRODUCT, "NotIn", H100))]
)
def test_a_job_that_requires_a_gpu_that_the_region_lacks_is_refused(template):
    with pytest.raises(RefusedError):
        ScriptedCore(region(a=[1])).submit("j", 2, template=template)


def test_a_model_in_a_cluster_that_has_yet_to_report_is_waited_for():
    core = ScriptedCore(region(a=[1], b=[rack(1, "pcie")]), unreported="b")
    assert (stored(core, template=selecting(L40S)).accelerator.models, core.job("j").state) == (
        ("L40S",),
        "queued",
    )


def asking(cpu, **fields):
    return {"resources": {"requests": {"cpu": cpu}}} | fields


WHOLE_POD = {
    "containers": [{"resources": {"requests": {"cpu": 8}, "limits": {"memory": "16Gi"}}}, asking("500m")],
    "initContainers": [asking(1, restartPolicy="Always"), asking(2)],
    "overhead": {"cpu": "250m", "memory": "512Mi"},
}


@pytest.mark.parametrize(
    ("keys", "booked"),
    [
        ({"template": {"spec": WHOLE_POD}}, PerWorker(9.75, 16.5)),
        (
            {"template": {"spec": WHOLE_POD}, "per_worker": {"cpus": 4, "rdma_gbps": 1}},
            PerWorker(5.75, 16.5, 1),
        ),
        (
            {"roles": [{"name": "all", "template": {"spec": WHOLE_POD}}], "per_worker": {"cpus": 12}},
            PerWorker(12, 16.5),
        ),
        ({"template": {"spec": {"containers": "misshapen"}}}, PerWorker()),
        ({"image": "plain"}, PerWorker()),
    ],
)
def test_a_pod_is_booked_whole(keys, booked):
    assert stored(ScriptedCore(region(a=[1])), **keys).per_worker == booked


def test_a_request_beyond_any_node_is_refused():
    with pytest.raises(RefusedError):
        stored(mixed(), template={"spec": {"containers": [asking("1e99")]}})


@pytest.mark.parametrize(("keys", "timeout_s"), [({}, 1800), ({"start_timeout_s": 900}, 900)])
def test_a_new_job_has_its_start_timeout_written_out(keys, timeout_s):
    core = mixed()
    assert msgspec.to_builtins(stored(core, **keys))["start_timeout_s"] == timeout_s
    core.hold("j")
    assert core.next_deadline_s() == timeout_s


def test_a_job_that_the_last_release_stored_keeps_its_start_timeout():
    core = mixed()
    spec = msgspec.json.decode(b'{"name": "j", "gpus": 2}', type=JobSpec)
    core.hear(JobSubmitted(0, ACTOR, "j", spec, "default"))
    core.hold("j")
    assert core.next_deadline_s() == 900


@pytest.mark.parametrize(("keys", "cpus"), [({}, 6), ({"per_worker": {"cpus": 3}}, 3)])
def test_a_services_new_template_steers_and_books_its_new_replicas(keys, cpus):
    def template(product, cpu):
        return {"spec": selecting(product)["spec"] | {"containers": [asking(cpu)]}}

    core = mixed()
    core.submit("chat", 2, kind="service", template=template(H100, 2), **keys)
    core.change("chat", template=template(L40S, 6))
    assert core.attempt("chat-1").placement.model == "L40S"
    assert core.state.jobs["chat-1"].spec.per_worker.cpus == cpus

"""What the gateway makes of nodes that Kubernetes drains, cannot reach, or has fewer GPUs on."""

import pytest

from spanloom_edge.core.health.readings import Reading
from spanloom_edge.core.health.rules import evaluate
from spanloom_gateway.core.commands import Drain
from spanloom_gateway.core.queries.explain import why
from spanloom_gateway.core.queries.jobs import slice_record
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.core.queries.visibility import AUDITOR
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.api.jobs import TakenGpus
from spanloom_schemas.log.observations import (
    HealthChanged,
    NodesRestricted,
    PartEnded,
    PartEvicted,
    Restriction,
)
from spanloom_schemas.spec.region import Tenant
from spanloom_schemas.spec.telemetry import Rules
from tests.support.regions import ACTOR, region
from tests.support.scripted import ScriptedCore


def restricted(node, *reason, **fields):
    return NodesRestricted("a", (Restriction(node, *reason, **fields),))


def nodes_of(attempt):
    return set(attempt.placement.parts[0].nodes)


def not_ready(node):
    (verdict,) = evaluate(Reading(node, None, conditions=("Ready=Unknown",)), Rules()).values()
    return HealthChanged("a", node, verdict.health, reasons=verdict.reasons)


def test_an_evicted_gang_saves_and_keeps_its_other_nodes_though_it_is_not_preemptible():
    core = ScriptedCore(region(a=[3], tenants=(Tenant("t", floor={"gpus": 16}),)))
    core.run("j", 16, preemptible=False)
    before = core.attempt("j")
    core.record(restricted("a0-0", "it is cordoned"), PartEvicted("a", before.id, "a0-0"))
    assert restore(save(core.state)).attempts[before.id].eviction == before.eviction is not None
    core.settle()
    assert (core.status("j"), nodes_of(core.attempt("j"))) == ("checkpointing: drained", {"a0-1", "a0-2"})


def test_a_worker_that_dies_of_its_eviction_costs_no_retry():
    core = ScriptedCore(region(a=[2]))
    core.run("j", 8)
    attempt = core.attempt("j").id
    core.hear(PartEvicted("a", attempt, "a0-0"), PartEnded("a", attempt, "failed"))
    assert (core.job("j").state, core.job("j").runs[0].ended_by) == ("starting", "migrated")


def test_a_job_on_an_unreachable_node_says_what_it_waits_for_and_books_nothing_meanwhile():
    core = ScriptedCore(region(a=[2]))
    core.run("j", 8, image="trainer")
    core.hear(not_ready("a0-0"))
    assert (core.status("j"), "out-of-service" in core.job("j").reason.message) == (
        "stopping: node_unreachable",
        True,
    )
    core.run("other", 8)


@pytest.mark.parametrize("keys", [{"gpus": 8, "lost_after_s": 600}, {"gpus": 16}])
def test_no_proof_is_awaited_by_a_job_that_opted_out_or_has_workers_within_reach(keys):
    core = ScriptedCore(region(a=[3]))
    core.run("j", image="trainer", **keys)
    core.hear(not_ready("a0-0"))
    assert (core.status("j"), "a0-0" in nodes_of(core.attempt("j"))) == ("stopping: hardware_fault", False)


@pytest.mark.parametrize("faults", [[], [HealthChanged("a", "a0-0", "faulty", 2)]])
def test_a_withdrawn_gpu_is_missed_once_whether_or_not_it_is_known_to_be_faulty(faults):
    core = ScriptedCore(region(a=[1]))
    core.hear(restricted("a0-0", missing_gpus=1), *faults)
    (pool,) = region_view(restore(save(core.state))).clusters[0].pools
    assert (pool.free_gpus, pool.unhealthy_gpus) == (7, 1)
    assert [core.submit(f"j{n}", 1).state for n in range(8)] == ["starting"] * 7 + ["queued"]


def test_status_and_why_give_one_account_of_closed_nodes():
    core = ScriptedCore(region(a=[3]))
    core.hear(restricted("a0-0", "it is cordoned"), HealthChanged("a", "a0-1", "down"))
    core.do(Drain(ACTOR, "a", True, (), ("a0-2",)))
    core.submit("j", 8)
    (cluster,) = region_view(core.state).clusters
    assert (cluster.pools[0].unhealthy_gpus, cluster.pools[0].closed_gpus) == (8, 16)
    sentences = [f"In a, {nodes.sentence()}" for nodes in cluster.closed]
    assert sentences[0] == "In a, a0-0: Takes no new work: it is cordoned."
    assert why(core.state, "j").explanation[:4] == ["Of 3 nodes, 3 take no new work.", *sentences]


def test_a_slice_shows_the_gpus_that_other_pods_have_taken_and_starts_no_job_on_them():
    core = ScriptedCore(region(a=[1]))
    core.run("lab", 8, kind="slice")
    core.hear(restricted("a0-0", foreign_gpus=(6, 7)))
    assert slice_record(core.state, core.state.jobs["lab"], AUDITOR).taken == (
        TakenGpus("a", "a0-0", (6, 7)),
    )
    assert "other pods have taken 2 of them" in core.submit("j", 8, slice="lab").reason.message
    core.hear(restricted("a0-0"))
    assert core.job("j").state == "starting"


def test_a_slice_says_that_it_waits_with_its_job_for_proof():
    core = ScriptedCore(region(a=[3]))
    core.run("lab", 16, kind="slice")
    core.run("j", 8, slice="lab", image="trainer")
    core.hear(not_ready(*nodes_of(core.attempt("j"))))
    assert core.status("lab") == core.status("j") == "stopping: node_unreachable"

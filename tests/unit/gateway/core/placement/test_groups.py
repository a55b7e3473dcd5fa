"""Gangs whose workers differ: where they go, what they are charged, and what is refused."""

import random

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.commands import Cancel, Change, RefusedError
from spanloom_gateway.core.decide.scheduler.places import choose_place, is_too_small
from spanloom_gateway.core.placement.variants import domain_of
from spanloom_gateway.core.queries.explain import why
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.log.observations import HealthChanged
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobChange, PerWorker
from spanloom_schemas.spec.region import CLASSES, Policy, Tenant
from tests.support.invariants import check, fingerprint
from tests.support.random_regions import random_region
from tests.support.regions import ACTOR, RecordedWorld, rack, region


def role(name, workers, gpus, cpus=0, **keys):
    size = {"workers": workers, "gpus_per_worker": gpus, "per_worker": {"cpus": cpus}}
    return {"name": name, "template": {}} | size | keys


def world_of(spine=None, ceiling=None, **halls):
    tenants = (Tenant("lab", classes=CLASSES, ceiling=ceiling or {}),)
    return RecordedWorld(region(spine, tenants=tenants, policy=Policy(min_run_s=0), **halls))


def seats(run):
    return [(worker.node, len(worker.gpus)) for worker in run.workers]


def racks(run):
    return {worker.node.split("-")[0] for worker in run.workers if worker.gpus}


MPI = [role("launcher", 1, 0, cpus=2), role("worker", 2, 8, cpus=60)]
RAY = [role("head", 1, 1), role("worker", 2, 8)]


def test_a_launcher_goes_to_a_cpu_node_and_is_charged_only_its_own():
    world = world_of(a=[2, rack(1, "cpu")], ceiling={"cpus": 122})
    assert seats(world.place("mpi", 16, roles=MPI)) == [("a1-0", 0), ("a0-0", 8), ("a0-1", 8)]
    used = world.state.accounts["lab"].used
    assert (used["gpus"], used["cpus"]) == (16_000, 122_000)
    check(world.state)
    assert fingerprint(restore(save(world.state))) == fingerprint(world.state)
    assert why(world.state, "mpi").explanation[0].startswith("a: 1 worker and 2 workers of 8 x H100, on 3")


def test_without_cpu_nodes_a_launcher_shares_a_workers_node():
    launcher, *workers = seats(world_of(a=[4]).place("mpi", 16, roles=MPI))
    assert launcher[0] in dict(workers)


def test_a_small_head_goes_to_its_workers_rack():
    run = world_of(a=[1, 3, 1]).place("ray", 17, roles=RAY)
    assert ([gpus for _, gpus in seats(run)], racks(run)) == ([1, 8, 8], {"a1"})


def test_a_cluster_that_holds_only_the_largest_workers_is_passed_over():
    world = world_of(a=[3], b=[3])
    world.place("other", 8, clusters=["a"])
    assert racks(world.place("ray", 17, roles=RAY)) == {"b0"}


def test_within_binds_every_worker_with_gpus_and_no_other():
    world = world_of(a=[2, 3, rack(1, "cpu")])
    run = world.place("ray", 17, roles=[role("launcher", 1, 0, cpus=1), *RAY], within="rack")
    assert (racks(run), run.workers[0].node) == ({"a1"}, "a2-0")
    check(world.state)


def test_an_unequal_gang_spans_clusters_if_no_one_could_hold_it():
    world = world_of({"ab": 800}, a=[2], b=[2])
    run = world.place("ray", 17, roles=[role("launcher", 1, 0, cpus=1), *RAY])
    assert racks(run) == {"a0", "b0"}
    check(world.state)


def test_a_head_with_many_cpus_does_not_thin_out_its_workers():
    roles = [role("head", 1, 1, cpus=40), role("worker", 7, 1, cpus=2)]
    assert {node for node, _ in seats(world_of(a=[1]).place("ray", 8, roles=roles))} == {"a0-0"}


def test_parallelism_counts_only_the_workers_with_gpus():
    world = world_of(a=[2])
    world.place("mpi", 16, roles=MPI, parallelism={"tensor": 8}, model={"parameters": 10**9})
    assert why(world.state, "mpi").analysis.spread["tensor"]["node"] == 1


def test_a_roles_pod_sets_its_own_requests_and_only_gpu_roles_choose_the_model():
    def template(**spec):
        return {"spec": spec}

    asks = template(containers=[{"resources": {"requests": {"cpu": "3"}}}])
    roles = [
        {
            "name": "head",
            "workers": 1,
            "gpus_per_worker": 0,
            "template": template(nodeSelector={"nvidia.com/gpu.product": "NVIDIA-A40"}),
        },
        {"name": "worker", "template": asks},
    ]
    world = world_of(a=[2])
    world.place("ray", 16, gpus_per_worker=8, roles=roles)
    sets = world.state.jobs["ray"].spec.worker_sets
    assert [(each.workers, each.gpus_per_worker, each.per_worker.cpus) for each in sets] == [
        (1, 0, 0),
        (2, 8, 3),
    ]


def test_nothing_starts_until_the_launcher_has_room_too():
    world = world_of(a=[2, rack(1, "cpu")])
    world.place("filler", 0, per_worker={"cpus": 64})
    record = world.submit("mpi", 16, roles=[role("launcher", 1, 0, cpus=8), MPI[1]])
    assert (record.state, record.runs) == ("queued", [])
    assert record.reason.message.endswith("and beside them for 1 worker (0 GPUs, 8 CPUs)")


@pytest.mark.parametrize(
    "filler",
    [
        {"gpus": 0, "per_worker": {"cpus": 64}},
        {"gpus": 1, "roles": [role("head", 1, 0, cpus=64), role("worker", 1, 1)]},
    ],
)
def test_a_launcher_preempts_for_its_cpus(filler):
    world = world_of(a=[2, rack(1, "cpu"), rack(1, "pcie")][: 2 + filler["gpus"]])
    keys = {"accelerator": {"models": ["L40S"]}} if filler["gpus"] else {}
    world.place("filler", checkpoint_s=1, **filler, **keys)
    if filler["gpus"]:
        world.place("rest", 3, per_worker={"cpus": 60}, priority=9, **keys)
    world.submit("mpi", 16, roles=[role("launcher", 1, 0, cpus=8), MPI[1]], priority=5)
    world.run_until(100)
    assert (world.job("mpi").state, world.job("filler").runs[0].preempted_by) == ("running", "mpi")
    check(world.state)


def test_a_reservation_has_room_for_the_smaller_workers_too():
    world = world_of(a=[8])
    for index in range(8):
        world.place(f"busy{index}", 7, time_limit_s=1000 + index, priority=9)
    world.submit("ray", 18, roles=[role("head", 1, 2), RAY[1]], priority=5)
    place = choose_place(world.state, world.state.jobs["ray"], 0)
    assert len(place.nodes["a"]) == 3
    assert not is_too_small(world.state, world.state.jobs["ray"], place)


def test_a_gang_that_loses_its_launchers_node_is_repaired_on_its_own_gpus():
    world = world_of(a=[4, rack(2, "cpu")])
    before = seats(world.place("mpi", 16, roles=MPI))
    world.record(HealthChanged("a", before[0][0], "down"))
    world.run_until(100)
    after = seats(world.job("mpi").runs[1])
    assert after[1:] == before[1:]
    assert after[0] != before[0]


def test_each_role_keeps_off_only_the_nodes_that_were_refused_for_it():
    world = world_of(a=[2, 2])
    allowed, execute = [{"a0-1"}, {"a1-0", "a1-1"}], world.workload.execute

    def selective(edge, instruction):
        nodes = instruction.part.gang.placed.nodes
        for index, placed in enumerate((nodes[:1], nodes[1:])):
            if not allowed[index].issuperset(placed):
                others = tuple(world.state.clusters["a"].nodes.keys() - allowed[index])
                return edge.refused(
                    instruction.part.attempt, Reason("node_not_selected", "no"), others, role=index
                )
        return execute(edge, instruction)

    world.workload.execute = selective
    assert [node for node, _ in seats(world.place("mpi", 16, roles=MPI))] == ["a0-1", "a1-0", "a1-1"]


def test_a_services_replicas_are_spread_and_follow_an_update_of_their_roles():
    world = world_of(a=[2, 2])
    world.submit(
        "lws", 8, kind="service", replicas=2, roles=[role("leader", 1, 0, cpus=1), role("worker", 1, 8)]
    )
    world.run_until(10)
    service = world.state.jobs["lws"]
    assert {rack for each in service.kind.members for rack in racks(world.job(each.id).runs[0])} == {
        "a0",
        "a1",
    }
    leader, worker = service.spec.roles
    world.command(Change(ACTOR, "lws", JobChange(roles=(replace(leader, per_worker=PerWorker(5)), worker))))
    world.run_until(1000)
    assert world.state.accounts["lab"].used["cpus"] == 10_000
    check(restore(save(world.state)))


@pytest.mark.parametrize("seed", range(12))
def test_whatever_is_admitted_starts_in_an_empty_region_and_overbooks_no_node(seed):
    rng = random.Random(seed)
    world = RecordedWorld(random_region(rng))
    for name in map(str, range(12)):
        roles = [
            role(f"r{at}", rng.choice([1, 1, 2, 6]), rng.choice([0, 0, 1, 2, 4, 8]), rng.choice([0, 4, 40]))
            for at in range(rng.randint(2, 3))
        ]
        gpus = sum(each["workers"] * each["gpus_per_worker"] for each in roles)
        within = rng.choice([None, None, None, "node", "island", "rack", "region"])
        try:
            run = world.place(name, gpus, roles=roles, within=within, exclusive=rng.random() < 0.2)
        except RefusedError:
            continue
        check(world.state)
        nodes = [world.state.clusters[each.cluster].nodes[each.node] for each in run.workers]
        assert min(node.availability[2] for node in nodes) >= 0
        if within not in (None, "region"):
            ranks = [node for node, each in zip(nodes, run.workers, strict=True) if each.gpus or not gpus]
            assert len({domain_of(world.state.federation, within, node) for node in ranks}) == 1
        why(world.state, name)
        world.command(Cancel(ACTOR, name))
        world.run_until(world.clock.now_s)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gpus": 24}, "gpus: its roles have 17 in all, not 24"),
        ({"workers": 2}, "workers: its roles have 3 in all, not 2"),
        ({"min_gpus": 9}, "min_gpus: .* cannot be elastic"),
        ({"slice": "lab"}, "slice: .* must be equal"),
        ({"model": {"parameters": 9}}, "model: it needs the same `gpus_per_worker`"),
        ({"roles": [RAY[1], role("rest", None, 0)]}, "give it `workers`"),
        ({"roles": [role("first", None, 1), RAY[1]]}, "each needs `workers`"),
        ({"roles": [role(f"r{n}", 1, 1, cpus=n) for n in range(17)]}, "17 sizes of worker"),
        (
            {"roles": [role("head", 1, 0, cpus=65), *RAY]},
            r"no cluster can hold 1 worker \(0 GPUs, 65 CPUs\) beside",
        ),
        ({"roles": [role("head", 1, 1, ends_job=True), RAY[1]], "within": "region"}, "in one cluster"),
        ({"roles": [role("head", 1, 1, ends_job=True), RAY[1]], "kind": "service"}, "until it is cancelled"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, message):
    with pytest.raises(RefusedError, match=message):
        world_of(a=[4]).submit("ray", **{"gpus": 17, "roles": RAY} | keys)

"""Seeded requests from the whole job schema, with odd combinations and extremes, against a busy region."""

import random
from contextlib import suppress

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from spanloom_gateway.core.commands import Cancel, Change, Configure, RefusedError, Submit
from spanloom_gateway.core.queries.explain import plan, why
from spanloom_gateway.core.queries.jobs import job_page, slice_list
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.log.decisions import GangAborted, GangPlaced, GangStopped
from spanloom_schemas.spec.job import JobChange, JobSpec
from spanloom_schemas.spec.region import CLASSES, Policy, Tenant
from spanloom_schemas.spec.scenario import ScenarioJob
from tests.support.invariants import check
from tests.support.regions import ACTOR, RecordedWorld, rack, region

_SMALL = [0, 1, 1, 2, 2, 3, 4, 4, 6, 8, 8, 12, 16, 24, 32]
_EXTREME = [-(10**12), 257, 1024, 32768, 2**22, 2**24, 10**9 + 7, 10**12, 10**18]
_WORDS = [
    "a",
    "b",
    "rack",
    "block",
    "node",
    "island",
    "cluster",
    "region",
    "H100",
    "L40S",
    "lab",
    "http",
    "08:00",
]
_USUAL_KEYS = [
    "min_gpus",
    "sizes",
    "workers",
    "gpus_per_worker",
    "per_worker",
    "exclusive",
    "priority",
    "class",
]
_SERVICE_KEYS = ["replicas", "rollout", "schedule", "ports", "image"]
_SPEC, _CHANGE = inspect.type_info(JobSpec), inspect.type_info(JobChange)
_QUIET_S = 4000
_MAX_WAITS = 5


def _draw(rng, kind):
    """Draws plain data of this type, so that a new key of the schema is drawn too."""
    match kind:
        case inspect.Metadata():
            return _draw(rng, kind.type)
        case inspect.UnionType():
            return _draw(
                rng, rng.choice([each for each in kind.types if not isinstance(each, inspect.NoneType)])
            )
        case inspect.IntType() | inspect.FloatType():
            number = rng.choice(_EXTREME if rng.random() < 0.12 else _SMALL)
            return number * rng.choice([0.5, 10]) if isinstance(kind, inspect.FloatType) else number
        case inspect.BoolType():
            return rng.random() < 0.5
        case inspect.LiteralType():
            return rng.choice(kind.values)
        case inspect.VarTupleType():
            return [_draw(rng, kind.item_type) for _ in range(rng.randint(1, 3))]
        case inspect.DictType():
            return {_draw(rng, kind.key_type): _draw(rng, kind.value_type) for _ in range(rng.randint(1, 2))}
        case inspect.StructType():
            fields = [field for field in kind.fields if field.required or rng.random() < 0.4]
            return {field.encode_name: _draw(rng, field.type) for field in fields}
    return rng.choice(_WORDS)


def _draw_keys(rng, struct, favoured):
    types = {field.encode_name: field.type for field in struct.fields}
    names = [rng.choice(favoured if rng.random() < 0.5 else [*types]) for _ in range(rng.randint(1, 4))]
    return {name: _draw(rng, types[name]) for name in names}


def _draw_roles(rng):
    """Draws roles with their own sizes, which add up as those drawn at large hardly ever would."""
    roles = [
        {
            "name": f"role{index}",
            "template": {},
            "workers": rng.choice([1, 1, 2, 3]),
            "gpus_per_worker": rng.choice([0, 0, 1, 2, 4, 8]),
            "per_worker": {"cpus": rng.choice([0, 1, 8, 40]), "memory_gib": rng.choice([0, 0, 300])},
            "ends_job": rng.random() < 0.1,
        }
        for index in range(rng.randint(2, 3))
    ]
    return {"roles": roles, "gpus": sum(role["workers"] * role["gpus_per_worker"] for role in roles)}


def _draw_spec(rng, name):
    kind = rng.choice(["job", "job", "job", "slice", "service"])
    keys = _draw_keys(rng, _SPEC, _USUAL_KEYS + _SERVICE_KEYS * (kind == "service"))
    gpus = rng.choice(_EXTREME if rng.random() < 0.05 else _SMALL)
    keys = {"kind": kind, "gpus": gpus, **keys, "name": name, "tenant": rng.choice(["odd", "odd", "rival"])}
    if kind == "job" and rng.random() < 0.15:  # by chance alone, these keys would hardly ever agree
        keys |= {
            "gpus": rng.choice([8, 16, 24]),
            "workers": rng.choice([2, 4]),
            "sizes": rng.sample(range(1, 9), 2),
        }
    if "sizes" in keys and rng.random() < 0.8:
        keys |= {"sizes": [*keys["sizes"], keys["gpus"]], "min_gpus": min(keys["sizes"])}
    if kind != "slice" and rng.random() < 0.3:
        keys |= _draw_roles(rng)
    if kind == "job" and rng.random() < 0.2:
        keys["slice"] = "lab"
    return msgspec.convert(keys, JobSpec)


def _busy_world(rng):
    tenants = (
        Tenant("odd", floor={"gpus": rng.choice([0, 8, 12, 24])}, classes=CLASSES, clusters=("a", "b")),
        Tenant("rival", ceiling={"gpus": rng.choice([12, 64])}, classes=CLASSES, clusters=("a", "b")),
        Tenant("calm", clusters=("c",)),
    )
    policy = Policy(min_run_s=rng.choice([0, 100]), grow_after_s=50, most_grace_s=20, most_waiting_jobs=300)
    halls = {"a": [2, rack(1, "pcie")], "b": [rack(2, "pairs"), rack(1, "cpu")], "c": [1]}
    world = RecordedWorld(region({"ab": 400}, **halls, tenants=tenants, policy=policy))
    world.submit("lab", 8, tenant="odd", kind="slice", min_gpus=rng.choice([None, 4, 8]))
    for index in range(4):
        world.submit(f"busy{index}", rng.choice([2, 8]), tenant="rival", checkpoint_s=rng.choice([None, 5]))
    return world


def _request(rng, world, name):
    """Sends one request. Only the schema and a RefusedError may turn it down."""
    state, known = world.state, rng.choice(world.state.jobs.by_age).id
    if rng.random() < 0.6:
        spec = _draw_spec(rng, name)
        plan(state, spec, world.clock.now_s, Reader(("odd",)))
        timing = {"runs_s": rng.choice([None, None, 200]), "checkpoint_s": rng.choice([None, 5])}
        world.workload.add(name, ScenarioJob(spec, **timing))
        world.command(Submit(ACTOR, name, spec))
    elif rng.random() < 0.8:
        keys = _draw_keys(rng, _CHANGE, ["gpus", "priority", "suspended", "replicas"])
        keys = {"gpus": rng.choice(_SMALL)} if rng.random() < 0.3 else keys
        world.command(Change(ACTOR, "lab" if "gpus" in keys else known, msgspec.convert(keys, JobChange)))
    elif rng.random() < 0.8:
        world.command(Cancel(ACTOR, known))
    else:
        policy = replace(state.config.policy, min_run_s=rng.choice([0, 100]))
        world.command(Configure(ACTOR, replace(state.config, policy=policy)))


def play(seed, requests=60):
    """Returns how many requests were taken. Raises if the region fails any of them, or fails afterwards."""
    rng = random.Random(seed)
    world, taken = _busy_world(rng), 0
    for index in range(requests):
        with suppress(msgspec.ValidationError, RefusedError):
            _request(rng, world, f"odd{index}")
            taken += 1
        _wait(world, rng.choice([0, 0, 30]))
    state, reader = world.state, Reader(("odd",))
    check(state)
    check(restore(save(state)))
    _check_sizes(world)
    for record in job_page(state, reader, limit=100).jobs:
        why(state, record.id, reader)
    slice_list(state, reader)
    assert world.submit("ordinary", 8, tenant="calm").state == "running"
    _check_that_evictions_stop(world)
    return taken


def _check_sizes(world):
    """A job that lists its sizes is placed at no other."""
    for event in world.events:
        if isinstance(event, GangPlaced) and (spec := world.state.jobs[event.attempt.job].spec).sizes:
            devices = event.placement.devices
            assert (
                sum(len(devices[at].gpus) for part in event.placement.parts for at in part.devices)
                in spec.sizes
            )


def _wait(world, seconds):
    until_s = world.clock.now_s + seconds
    world.clock.at(until_s, lambda: None)
    world.run_until(until_s)


def _check_that_evictions_stop(world):
    for job in list(world.state.jobs.by_age):  # these would go on ending runs, which lets others evict anew
        spec = job.spec
        if job.outcome is None and (spec.time_limit_s or spec.schedule or spec.array or spec.slice):
            with suppress(RefusedError):
                world.command(Cancel(ACTOR, job.id))
    # A stop may pay only after an hour, and make room for more such, so it takes a while to come to rest.
    for _ in range(_MAX_WAITS):
        before = len(world.events)
        _wait(world, _QUIET_S)
        stops = (event for event in world.events[before:] if isinstance(event, GangStopped | GangAborted))
        if not (evictions := [stop for stop in stops if stop.preempted_by]):
            return
    raise AssertionError(evictions[:4])


if __name__ == "__main__":
    import sys

    print(sum(map(play, range(int(sys.argv[1]), int(sys.argv[2])))), "requests were taken")

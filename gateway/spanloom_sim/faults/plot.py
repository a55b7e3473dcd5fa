"""A small, crowded region and its jobs, drawn from a seed."""

from random import Random

from msgspec.structs import replace

from spanloom_schemas.spec.hardware import ClusterHardware, Inventory, NodeGroup, Profile, SpineLink, Wiring
from spanloom_schemas.spec.job import JobSpec, Rollout
from spanloom_schemas.spec.region import KeyRange, Policy, Region, RegionConfig, Switch, Tenant

CEILINGS = {"guest": 16}  # in GPUs
START_TIMEOUT_S = 8
LINK_GBPS = 400
SWITCH = Switch("ocs", dict.fromkeys("abc", 3), port_gbps=200, reconfigure_s=2)
SLICE_SIZES = (4, 6, 12, 16)

_PROFILES = {"node": Profile(Wiring(4, islands=((0, 1, 2, 3),)), "nvidia", "H100")}
_TENANTS = (Tenant("owner", floor={"gpus": 8}), Tenant("guest", ceiling={"gpus": CEILINGS["guest"]}))
_POLICY = Policy(min_run_s=5, hold_timeout_s=6, silent_after_s=6, grow_after_s=5, throttled_for_s=3)
_CONFIG = RegionConfig("faults", ("a", "b"), _TENANTS, policy=_POLICY, partition_keys=KeyRange(256, 257))


def _inventory(cluster: str) -> Inventory:
    return Inventory((), _PROFILES, (NodeGroup(tuple(f"{cluster}{at}" for at in range(3)), "node"),))


_LINKED = Region(
    _CONFIG,
    {name: ClusterHardware(_inventory(name), (SpineLink(peer, LINK_GBPS),)) for name, peer in ("ab", "ba")},
)
_SWITCHED = Region(
    replace(_CONFIG, clusters=("a", "b", "c"), switches=(SWITCH,)),
    {name: ClusterHardware(_inventory(name), ()) for name in "abc"},
)


def random_region(rng: Random) -> Region:
    return rng.choice([_LINKED, _SWITCHED])


def random_jobs(rng: Random) -> list[JobSpec]:
    """Plain jobs, and perhaps slices with jobs in them, or a service. A slice comes before its jobs."""
    extra = rng.choice([[], _slice(rng, "s"), _slice(rng, "s") + _slice(rng, "t"), [_service(rng)]])
    return extra + [_job(rng, f"j{number}") for number in range(2 if extra else 4)]


def _job(rng: Random, name: str) -> JobSpec:
    spec = JobSpec(
        name,
        gpus=rng.choice([2, 4, 8, 16, 16]),
        tenant=rng.choice(["owner", "guest"]),
        priority=rng.randrange(2),
        spine_gbps=rng.choice([100, 300]),
        checkpoint_grace_s=3,
        retries=2,
        start_timeout_s=START_TIMEOUT_S,
        lost_after_s=rng.choice([None, 8]),
        command=("work",),
    )
    return replace(spec, min_gpus=4, gpus_per_worker=4) if spec.gpus > 4 and rng.random() < 0.3 else spec


def _inner_job(rng: Random, name: str, own: JobSpec) -> JobSpec:
    spec = replace(_job(rng, name), tenant=own.tenant, slice=own.name, spine_gbps=None)
    return replace(spec, gpus=rng.choice([1, 2, 4]), min_gpus=None, gpus_per_worker=1)


def _slice(rng: Random, name: str) -> list[JobSpec]:
    own = JobSpec(
        name,
        kind="slice",
        gpus=rng.choice(SLICE_SIZES),
        tenant=rng.choice(["owner", "guest"]),
        spine_gbps=100,
        checkpoint_grace_s=3,
        start_timeout_s=START_TIMEOUT_S,
    )
    sweep = replace(_inner_job(rng, f"{name}sweep", own), array=2)
    return [own, _inner_job(rng, f"{name}job", own), sweep]


def _service(rng: Random) -> JobSpec:
    return replace(
        _job(rng, "chat"),
        kind="service",
        tenant="owner",
        gpus=2,
        min_gpus=None,
        gpus_per_worker=None,
        retries=0,
        replicas=2,
        ports={"http": 80},
        rollout=Rollout(settle_s=2, ready_within_s=10),
    )

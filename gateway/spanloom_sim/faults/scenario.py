"""What a seed simulates: a small, crowded region, its jobs, and the users who submit them."""

from collections.abc import Callable
from functools import partial
from random import Random

from msgspec.structs import replace

from spanloom_gateway.core.commands import Cancel, Change, Command, Submit
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service, is_ready
from spanloom_gateway.core.state.slices import as_slice
from spanloom_schemas.spec.hardware import ClusterHardware, Inventory, NodeGroup, Profile, SpineLink, Wiring
from spanloom_schemas.spec.job import JobChange, JobSpec, Rollout
from spanloom_schemas.spec.region import KeyRange, Policy, Region, RegionConfig, Switch, Tenant
from spanloom_sim.faults.environment import Environment

ACTOR = "user"
CANNOT_RUN = "broken"  # the name of a job that every edge refuses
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
    """Returns plain jobs, and perhaps a service or slices. A slice comes before the jobs in it."""
    extra = rng.choice([[], _slice(rng, "s"), _slice(rng, "s") + _slice(rng, "t"), [_service(rng)]])
    jobs = [_job(rng, f"j{number}") for number in range(2 if extra else 4)]
    return extra + jobs + ([] if extra else [replace(_job(rng, CANNOT_RUN), priority=2)])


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


def _job_in_slice(rng: Random, name: str, parent: JobSpec) -> JobSpec:
    spec = replace(_job(rng, name), tenant=parent.tenant, slice=parent.name, spine_gbps=None)
    return replace(spec, gpus=rng.choice([1, 2, 4]), min_gpus=None, gpus_per_worker=1)


def _slice(rng: Random, name: str) -> list[JobSpec]:
    parent = JobSpec(
        name,
        kind="slice",
        gpus=rng.choice(SLICE_SIZES),
        tenant=rng.choice(["owner", "guest"]),
        spine_gbps=100,
        checkpoint_grace_s=3,
        start_timeout_s=START_TIMEOUT_S,
    )
    sweep = replace(_job_in_slice(rng, f"{name}sweep", parent), array=2)
    return [parent, _job_in_slice(rng, f"{name}job", parent), sweep]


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


class Users:
    """Submits the jobs until each is answered, changes them, and cancels those that never finish."""

    def __init__(self, env: Environment, send_command: Callable[[Command], None]) -> None:
        self.unanswered: list[Submit] = []
        self.acknowledged: set[str] = set()
        self._env = env
        self._send_command = send_command
        self._specs = random_jobs(env.rng)
        for spec in self._specs:
            submit = Submit(ACTOR, spec.name, spec, request_key=spec.name)
            latest_s = 20 if spec.kind == "job" else 5
            env.clock.at(env.rng.uniform(0, latest_s), partial(self.unanswered.append, submit))

    def collect_answers(self, state: RegionState, refused: list[Command]) -> None:
        self.acknowledged.update(submit.job for submit in self.unanswered if submit.job in state.jobs)
        self.unanswered[:] = [
            submit for submit in self.unanswered if submit.job not in state.jobs and submit not in refused
        ]

    def retry(self) -> None:
        """Sends each unanswered submission, but for those whose slice is itself unanswered."""
        awaited = {submit.job for submit in self.unanswered}
        for submit in self.unanswered:
            if submit.spec.slice not in awaited:
                self._send_command(submit)

    def cancel_or_reprioritise(self) -> None:
        rng = self._env.rng
        spec = rng.choice(self._specs)
        change = JobChange(priority=5)
        command = Cancel(ACTOR, spec.name) if rng.random() < 0.5 else Change(ACTOR, spec.name, change)
        self._send_command(command)

    def resize_or_update(self) -> None:
        """Resizes the slices, and scales or updates the service."""
        rng = self._env.rng
        for spec in self._specs:
            if spec.kind == "slice":
                self._send_command(Change(ACTOR, spec.name, JobChange(gpus=rng.choice(SLICE_SIZES))))
            elif spec.kind == "service":
                scale = JobChange(replicas=rng.randrange(4))
                update = JobChange(command=("work", str(rng.random())))
                self._send_command(Change(ACTOR, spec.name, rng.choice([scale, update])))

    def cancel_long_running(self, state: RegionState) -> None:
        """Cancels each service whose replicas are all ready, and each slice that has no jobs left."""
        for job in state.jobs.by_age:
            if job.outcome is None and not self.unanswered and _is_ready_to_cancel(state, job):
                self._send_command(Cancel(ACTOR, job.id))


def _is_ready_to_cancel(state: RegionState, job: Job) -> bool:
    if service := as_service(job):
        return [is_ready(replica, state.silent) for replica in job.kind.members] == [True] * service.wanted
    return as_slice(job) is not None and not job.kind.members

"""What a seed simulates: a small, crowded region, its jobs, and the users who submit them."""

from collections.abc import Callable
from functools import partial
from random import Random

from msgspec.structs import replace

from spanloom_gateway.core.commands import AddEntry, Cancel, CancelEntry, Change, Command, Submit
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service, is_ready
from spanloom_gateway.core.state.slices import as_slice
from spanloom_schemas.spec.calendar import EntrySpec, Maintenance, TenantGpus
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
    """Returns plain jobs, and perhaps a service or slices. Each comes after those that it names."""
    extra = rng.choice([[], _slice(rng, "s"), _slice(rng, "s") + _slice(rng, "t"), [_service(rng)]])
    jobs = [_job(rng, f"j{number}") for number in range(2 if extra else 4)]
    specs = extra + ([] if extra else [replace(_job(rng, CANNOT_RUN), priority=2)]) + jobs
    for index, spec in enumerate(specs):
        earlier = [each.name for each in specs[:index] if each.kind == "job" and each.tenant == spec.tenant]
        if spec.kind == "job" and earlier and rng.random() < 0.25:
            specs[index] = replace(spec, after=tuple(sorted(set(rng.choices(earlier, k=2)))))
    return specs


def _job(rng: Random, name: str) -> JobSpec:
    spec = JobSpec(
        name,
        gpus=rng.choice([2, 4, 8, 16, 16]),
        tenant=rng.choice(["owner", "guest"]),
        priority=rng.randrange(2),
        spine_gbps=rng.choice([100, 300]),
        checkpoint_grace_s=3,
        checkpoint_on_request=rng.random() < 0.5,
        time_limit_s=rng.choice([None, None, 20, 40]),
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
        time_limit_s=None,
        retries=0,
        replicas=2,
        ports={"http": 80},
        rollout=Rollout(settle_s=2, ready_within_s=10),
    )


def random_entry(rng: Random, name: str, now_s: float) -> EntrySpec:
    from_s = now_s + rng.choice([5, 15, 45])
    entry = EntrySpec(name, from_s, from_s + rng.uniform(5, 25), stop_unsaved=rng.random() < 0.8)
    if rng.random() < 0.6:
        return replace(entry, booking=TenantGpus(rng.choice(["owner", "guest"]), rng.choice([4, 8, 16])))
    cluster = rng.choice("ab")
    return replace(entry, maintenance=Maintenance(cluster, rng.choice([None, (f"{cluster}0",)])))


class Users:
    """Submits the jobs until each is answered, changes them and the calendar, and cancels endless ones."""

    def __init__(self, env: Environment, send_command: Callable[[Command], None]) -> None:
        self.unanswered: list[Submit] = []
        self.acknowledged: set[str] = set()
        self._env = env
        self._send_command = send_command
        self._specs = random_jobs(env.rng)
        for _ in range(env.rng.choice([0, 2, 5])):
            env.clock.at(env.rng.uniform(2, env.faults_end_s), self._change_calendar)
        for _ in range(env.rng.choice([0, 2, 5])):
            env.clock.at(env.rng.uniform(2, env.faults_end_s), self._suspend_or_limit)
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
        """Sends each unanswered submission, but for those that name a job which is itself unanswered."""
        awaited = {submit.job for submit in self.unanswered}
        for submit in self.unanswered:
            if awaited.isdisjoint((submit.spec.slice, *submit.spec.after)):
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

    def _suspend_or_limit(self) -> None:
        rng = self._env.rng
        name = rng.choice(self._specs).name
        if rng.random() < 0.6:
            self._send_command(Change(ACTOR, name, JobChange(time_limit_s=rng.choice([0, 8, 60]))))
        else:
            self._send_command(Change(ACTOR, name, JobChange(suspended=True)))
            resume = Change(ACTOR, name, JobChange(suspended=False))
            self._env.after(rng.uniform(0, 12), partial(self._send_command, resume))

    def _change_calendar(self) -> None:
        rng = self._env.rng
        name = rng.choice("xyz")
        entry = random_entry(rng, name, self._env.clock.now_s)
        self._send_command(AddEntry(ACTOR, entry) if rng.random() < 0.85 else CancelEntry(ACTOR, name))

    def wind_up(self, state: RegionState) -> None:
        """Resumes all jobs. Cancels each service whose replicas are all ready, and each empty slice."""
        for job in state.jobs.by_age:
            if job.suspended and job.outcome is None and not job.membership.replica:
                self._send_command(Change(ACTOR, job.id, JobChange(suspended=False)))
            if job.outcome is None and not self.unanswered and _is_ready_to_cancel(state, job):
                self._send_command(Cancel(ACTOR, job.id))


def _is_ready_to_cancel(state: RegionState, job: Job) -> bool:
    if service := as_service(job):
        return [is_ready(replica, state.silent) for replica in job.kind.members] == [True] * service.wanted
    return as_slice(job) is not None and not job.kind.members

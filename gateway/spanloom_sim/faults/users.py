"""People: they submit until they are answered, meddle, and at last end what would never end by itself."""

from collections.abc import Callable
from functools import partial

from spanloom_gateway.core.commands import Cancel, Change, Command, Submit
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service, is_ready
from spanloom_gateway.core.state.slices import as_slice
from spanloom_schemas.spec.job import JobChange
from spanloom_sim.faults.plot import SLICE_SIZES, random_jobs
from spanloom_sim.faults.stage import Stage

ACTOR = "user"


class Users:
    def __init__(self, stage: Stage, ask: Callable[[Command], None]) -> None:
        self.unanswered: list[Submit] = []
        self.acknowledged: set[str] = set()
        self._stage = stage
        self._ask = ask
        self._specs = random_jobs(stage.rng)
        for spec in self._specs:
            submit = Submit(ACTOR, spec.name, spec, request_key=spec.name)
            latest_s = 20 if spec.kind == "job" else 5
            stage.clock.at(stage.rng.uniform(0, latest_s), partial(self.unanswered.append, submit))

    def take_answers(self, state: RegionState, refused: list[Command]) -> None:
        self.acknowledged.update(submit.job for submit in self.unanswered if submit.job in state.jobs)
        self.unanswered[:] = [
            submit for submit in self.unanswered if submit.job not in state.jobs and submit not in refused
        ]

    def try_again(self) -> None:
        awaited = {submit.job for submit in self.unanswered}
        for submit in self.unanswered:
            if submit.spec.slice not in awaited:
                self._ask(submit)

    def meddle(self) -> None:
        rng = self._stage.rng
        spec = rng.choice(self._specs)
        change = JobChange(priority=5)
        self._ask(Cancel(ACTOR, spec.name) if rng.random() < 0.5 else Change(ACTOR, spec.name, change))

    def reshape(self) -> None:
        """Resizes the slices, and scales or updates the service."""
        rng = self._stage.rng
        for spec in self._specs:
            if spec.kind == "slice":
                self._ask(Change(ACTOR, spec.name, JobChange(gpus=rng.choice(SLICE_SIZES))))
            elif spec.kind == "service":
                changes = [
                    JobChange(replicas=rng.randrange(4)),
                    JobChange(command=("work", str(rng.random()))),
                ]
                self._ask(Change(ACTOR, spec.name, rng.choice(changes)))

    def wind_up(self, state: RegionState) -> None:
        for job in state.jobs.by_age:
            if job.outcome is None and not self.unanswered and _has_done_its_part(state, job):
                self._ask(Cancel(ACTOR, job.id))


def _has_done_its_part(state: RegionState, job: Job) -> bool:
    if service := as_service(job):
        return [is_ready(replica, state.silent) for replica in job.kind.members] == [True] * service.wanted
    return as_slice(job) is not None and not job.kind.members

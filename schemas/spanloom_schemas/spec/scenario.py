"""A simulator's scenario: a region, the jobs that arrive in it, and the events that happen to it."""

from typing import Literal

from msgspec import Struct

from spanloom_schemas.spec.calendar import EntrySpec
from spanloom_schemas.spec.hardware import Health
from spanloom_schemas.spec.job import JobSpec, ReplicaCount
from spanloom_schemas.spec.region import Region
from spanloom_schemas.values import Amount, Count, Document, Name, PositiveAmount, PositiveCount

Speed = Literal["fixed", "modelled"]  # whether a job with a `model` is slowed by its links


class ScenarioJob(Document, frozen=True):
    job: JobSpec
    at_s: Amount = 0
    runs_s: Amount | None = None  # None: it never finishes
    checkpoint_s: Amount | None = None  # None: it never answers, and starts over
    checkpoint_every_s: PositiveAmount | None = (
        None  # it saves, at no cost, after each this much work in a run
    )
    restart_s: Amount = 0
    crashes_after_s: Amount | None = None  # every run fails this long after it starts
    crashing_worker: Count = 0  # the first to fail then, modulo the run's workers
    user: Name | None = None  # who submits it


class ScenarioEvent(Document, frozen=True):
    """A timed event, with exactly one of the keys that give its kind, such as `node` or `cancel`."""

    at_s: Amount
    node: Name | None = None
    cluster: Name | None = None  # needed only where two clusters have a node of that name
    gpu: Count | None = None
    health: Health | None = None
    crash: Name | None = None  # a node, on which every running worker fails with no sign of a fault
    spine: tuple[Name, Name] | None = None
    gbps: Amount | None = None
    cancel: Name | None = None
    hang: Name | None = None  # the job's present run makes no more progress
    scale: Name | None = None
    replicas: ReplicaCount | None = None
    resize: Name | None = None
    gpus: PositiveCount | None = None
    calendar: EntrySpec | None = None
    every_s: PositiveAmount | None = None  # it happens again at this interval


class Scenario(Struct, frozen=True):
    """A checked scenario file: job names differ, and each event names what exists, its cluster included."""

    region: Region
    until_s: float
    jobs: tuple[ScenarioJob, ...]
    events: tuple[ScenarioEvent, ...] = ()
    speed: Speed = "fixed"

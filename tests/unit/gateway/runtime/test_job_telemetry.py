"""What the leader counts as a wait, on the simulator's clock."""

import logging
from types import SimpleNamespace

from spanloom_gateway.core.commands import Change
from spanloom_gateway.fold.fold import Fold
from spanloom_gateway.runtime.telemetry.jobs import JobTelemetry
from spanloom_gateway.runtime.telemetry.metrics import Metrics
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.wire.tracing import NO_TRACER
from tests.support.regions import ACTOR, RecordedWorld, region


class Watched(RecordedWorld):
    """One hall of 16 GPUs."""

    def __init__(self, *, leads=True):
        self._fold = Fold()
        self._metrics = Metrics(self._fold)
        self._telemetry = JobTelemetry(self._fold, SimpleNamespace(leads=leads), self._metrics, NO_TRACER)
        super().__init__(region(a=[2]))

    def record(self, event):
        super().record(event)
        self._fold.state = self.state
        self._telemetry.observe([event])

    def change(self, at_s, job, **keys):
        self.run_until(at_s)
        self.clock.advance_to(at_s)
        self.command(Change(ACTOR, job, JobChange(**keys)))
        self.run_until(at_s)

    def waits(self):
        value = self._metrics.registry.get_sample_value
        return [value(f"spanloom_wait_seconds_{part}", {"class": "batch"}) for part in ("count", "sum")]


def test_a_victims_second_wait_begins_when_its_run_has_ended():
    world = Watched()
    world.submit("low", 16, checkpoint_s=5)
    world.submit("high", 16, priority=1, runs_s=100)
    world.run_until(1000)
    assert world.waits() == [3, 0 + 5 + 100]


def test_time_spent_suspended_is_no_wait():
    world = Watched()
    world.submit("first", 16, runs_s=600)
    world.submit("second", 16)
    world.change(10, "second", suspended=True)
    world.change(500, "second", suspended=False)
    world.run_until(1000)
    assert world.waits() == [2, 100]


def test_resizing_a_slice_is_no_wait():
    world = Watched()
    world.submit("lab", 4, kind="slice")
    world.change(300, "lab", gpus=8)
    assert (len(world.job("lab").runs), world.waits()) == (2, [1, 0])


def test_a_follower_counts_and_logs_nothing_and_the_leader_logs_each_event(caplog):
    caplog.set_level(logging.DEBUG, "spanloom_gateway.runtime.telemetry.jobs")
    follower = Watched(leads=False)
    follower.submit("j", 8)
    assert (follower.waits(), caplog.records) == ([0, 0], [])
    Watched().submit("j", 8)
    lines = [(record.event, record.job) for record in caplog.records]
    assert lines[:2] == [("job.submitted", "j"), ("gang.placed", "j")]


def test_waiting_for_a_dependency_is_not_waiting_for_room():
    world = Watched()
    world.submit("first", 8, runs_s=100)
    world.submit("second", 8, after=["first"])
    world.run_until(1000)
    assert world.waits() == [2, 0]

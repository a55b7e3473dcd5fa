"""A crash waits for the verdict on its hardware before the gateway hears that the part has failed."""

import math

import pytest

from spanloom_edge.core.health.rules import HEALTHY, Verdict
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_schemas.log.observations import PartEnded
from spanloom_schemas.wire.assignments import Serving, Step
from tests.support.edge_parts import INVENTORY, attempt, delta, gang, part, whole

J = attempt("j")
CRASH = ("failed", "worker 0 exited with code 1", ((0, 1),), 0)


class Edge:
    def __init__(self, **fields):
        self.verdict, self.asked, self.gang = None, [], gang(**fields)
        self.core = Reconciler("a", INVENTORY, examine=lambda run: self.asked.append(run) or self.verdict)
        self.core.assign(whole(1, part("j", Step.RUN, self.gang)), 5)
        self.core.started(J)

    def tell(self, step, **fields):
        return self.core.assign(delta(1, 2, part("j", step, self.gang, **fields)), 20)


def test_a_crash_on_sound_hardware_is_reported_once_that_is_known():
    edge = Edge()
    assert edge.core.ended(J, *CRASH) + edge.core.tick(10) + edge.core.tick(11) == []
    assert [(run.began_s, run.ended_s) for run in edge.asked] == [(5, math.inf), (5, 10), (5, 10)]
    edge.verdict = HEALTHY
    assert edge.core.tick(12) + edge.core.tick(13) == [PartEnded("a", J, *CRASH)]


def test_with_nothing_to_wait_for_a_crash_is_reported_at_once():
    edge = Edge()
    edge.verdict = HEALTHY
    assert edge.core.ended(J, *CRASH) == [PartEnded("a", J, *CRASH)]


def test_a_crash_on_faulty_hardware_is_a_loss():
    edge = Edge()
    edge.core.ended(J, *CRASH)
    edge.verdict = Verdict("faulty", ("a GPU broke",))
    assert edge.core.tick(10) == [PartEnded("a", J, "lost", "a GPU broke", ((0, 1),), 0)]


@pytest.mark.parametrize("step", [Step.CHECKPOINT, Step.STOP])
def test_a_stop_for_another_cause_ends_the_wait(step):
    edge = Edge()
    edge.core.ended(J, *CRASH)
    assert edge.tell(step) == [PartEnded("a", J, *CRASH)]


def test_a_part_that_is_stopped_for_a_crash_elsewhere_is_examined_too():
    edge = Edge()
    edge.tell(Step.STOP, seeks_fault=True)
    assert edge.core.ended(J, "stopped", "", ((0, -15),)) == []
    edge.verdict = Verdict("faulty", ("a NIC broke",))
    assert [report.outcome for report in edge.core.tick(30)] == ["lost"]


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ("finished", "", ((0, 0),))),
        ({}, ("failed", "worker 0 cannot pull its image", (), 0)),
        ({"serving": Serving("s", "chat", 1, {})}, CRASH),
    ],
)
def test_a_success_a_worker_that_never_ran_and_a_replica_wait_for_nothing(fields, ending):
    assert Edge(**fields).core.ended(J, *ending) == [PartEnded("a", J, *ending)]

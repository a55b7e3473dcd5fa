"""A service that never comes to rest must not keep other jobs waiting."""

from spanloom_gateway.core.commands import Schedule, Submit
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_schemas.log.decisions import GangPlaced, ReplicaRetired
from spanloom_schemas.log.observations import PartEnded, PartHeld
from tests.support.regions import ACTOR, job, region
from tests.support.scripted import ScriptedCore
from tests.support.services import change_of

RECORD_S = 0.05


def one_record(core, *commands):
    """As the gateway makes it: a round, and then commands that are decided on the same state."""
    core.now_s += RECORD_S
    events = [
        event
        for each in (Schedule(), *commands)
        for event in decide(core.state, each, core.now_s, core.memory)
    ]
    core.record(*events)
    return events


def test_a_count_that_changes_in_every_record_does_not_keep_the_queue_from_being_tried():
    core = ScriptedCore(region(a=[4]))
    core.submit("chat", 8, kind="service", replicas=0, priority=1)
    one_record(core, change_of(replicas=1), Submit(ACTOR, "train", job("train", 8)))
    for turn in range(30):
        events = one_record(core, change_of(replicas=2 - turn % 2))
        retired = {event.job for event in events if isinstance(event, ReplicaRetired)}
        assert not any(isinstance(event, GangPlaced) and event.attempt.job in retired for event in events)
    assert core.job("train").state == "starting"


def test_replicas_that_crash_as_fast_as_they_can_do_not_keep_it_from_being_tried():
    core = ScriptedCore(region(a=[4]))
    core.submit("chat", 1, kind="service", replicas=30, priority=1)
    for turn in range(35):  # one dies in every record, so their back-offs end in every record too
        live = list(core.state.attempts.values())
        core.record(*(PartHeld("a", each.id) for each in live if not each.held))
        crashing = [each for each in live if each.run and not each.gone and each.job.membership.replica][:1]
        core.record(*(PartEnded("a", each.id, "failed") for each in crashing))
        one_record(core, *[Submit(ACTOR, "train", job("train", 1))] * (turn == 10))
    assert core.job("train").state == "starting"

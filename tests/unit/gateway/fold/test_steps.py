"""A long record is applied in steps, between which a gateway gives way."""

from itertools import pairwise

import pytest
from msgspec.structs import replace

from spanloom_gateway.core.commands import Cancel, Change, Configure, Drain
from spanloom_gateway.core.decide.record import next_record
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.fold import fold as folding
from spanloom_gateway.fold.fold import Fold
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import Tenant
from spanloom_sim import world as simulator
from tests.support.invariants import fingerprint
from tests.support.played_log import PlayedLog
from tests.support.regions import ACTOR, RecordedWorld, region
from tests.support.stories import advance


def play():
    """Arrays, services and slices are made, changed, evicted and ended, with members that run and wait."""
    tenants = (Tenant("owner", floor={"gpus": 16}), Tenant("guest"))
    made = RecordedWorld(region(a=[2, 2], b=[1], tenants=tenants))
    made.command(Drain(ACTOR, "b", drained=True))
    made.submit("lab", 8, tenant="guest", kind="slice")
    made.submit("brief", 4, tenant="guest", kind="slice", lifetime_s=100)
    made.submit("inside", 2, tenant="guest", slice="lab", array=6)
    made.submit("visitor", 2, tenant="guest", slice="brief", array=3)
    made.submit("short", 1, tenant="guest", array=3, runs_s=10)
    made.submit("sweep", 4, tenant="guest", array=6, checkpoint_s=5)
    made.submit("next", 1, tenant="guest", array=2, after=("sweep",))
    advance(made, 50)
    made.submit("chat", 4, tenant="owner", kind="service", replicas=3)
    for command in (
        Change(ACTOR, "sweep", JobChange(priority=3)),
        Change(ACTOR, "chat", JobChange(replicas=12)),
        Configure(ACTOR, replace(made.state.config, clusters=("a",), tenants=(Tenant("new"), *tenants))),
        *(Cancel(ACTOR, name) for name in ("chat", "sweep", "lab")),
    ):
        advance(made, 50)
        made.command(command)
    advance(made, 200)
    return made


@pytest.fixture
def played(monkeypatch):
    """The log of `play`, with the records that a gateway would have written."""
    firsts = set()

    def noting_first_events(*arguments, **options):
        proposal = next_record(*arguments, **options)
        firsts.update(map(id, proposal.events[:1]))
        return proposal

    monkeypatch.setattr(simulator, "next_record", noting_first_events)
    world, log = play(), PlayedLog([])
    cuts = [at for at, event in enumerate(world.events) if id(event) in firsts]
    for start, end in pairwise([0, *cuts, None]):
        log.add(*world.events[start:end])
    return log


def test_a_record_that_is_applied_in_steps_leaves_the_same_state_as_at_once(played, monkeypatch):
    monkeypatch.setattr(folding, "_STEP", 0)
    fold, at_once, pauses = Fold(), Fold(), 0
    for entry in played.entries:
        for _ in fold.apply_in_steps(entry):
            assert fold.sequence == entry.sequence - 1
            pauses += 1
        for event in at_once.admit(entry):
            evolve(at_once.state, event)
        assert fingerprint(fold.state) == fingerprint(at_once.state)
        assert fold.state.ledger.built_gpus == at_once.state.ledger.built_gpus
    assert pauses > 100


def test_one_event_with_many_jobs_takes_many_steps(monkeypatch):
    monkeypatch.setattr(folding, "_STEP", 10)
    world = RecordedWorld(region(a=[8]))
    world.submit("sweep", 1, array=64)
    world.command(Cancel(ACTOR, "sweep"))
    fold, sizes = Fold(), [(0, 0)]
    for entry in PlayedLog(world.events).entries:
        for _ in fold.apply_in_steps(entry):
            sizes.append((len(fold.state.jobs), len(fold.state.jobs.finished)))
    assert len({made for made, _ in sizes}) > 5
    assert len({ended for _, ended in sizes}) > 5

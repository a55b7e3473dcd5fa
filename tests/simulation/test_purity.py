"""`decide` leaves the state as it was and answers alike when asked twice, in every call of seeded days."""

from collections import Counter, defaultdict, deque
from enum import Enum

import pytest
from msgspec import Struct

from spanloom_gateway.core.commands import Schedule
from spanloom_gateway.core.decide import record
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.resources import Tally
from spanloom_gateway.core.state.slice_pool import SlicePool
from spanloom_gateway.core.topology.node import NodeType
from spanloom_sim.faults.runner import play
from tests.support.contention import LAST_INPUT_S, Day
from tests.support.regions import RecordedWorld, region

# Besides attributes with "cache" in their name, these are worked out on demand from the rest of a cluster.
_INDEXES = {"_whole", "_partial", "_empty", "_has_hidden", "_changed", "_changed_leaves"}
_INDEXES |= {"_view", "rack_tree", "routing", "tree"}
_INDEXES.add("__orig_class__")  # which `typing` sets on a generic object
_PLAIN = (int, float, str, type(None), Enum, range, frozenset, NodeType)


def contents(state):
    """Copies every attribute of every object that the state reaches, so that a new field is covered too."""
    objects, pending = {}, [state]

    def copy(value):
        if isinstance(value, _PLAIN) or type(value).__module__.startswith(("spanloom_schemas", "rustworkx")):
            return value
        if type(value) in (list, tuple, deque):
            return [copy(item) for item in value]
        if type(value) is set:
            return set(value)
        if type(value) in (dict, defaultdict, Counter):
            is_counter = isinstance(value, Counter)
            return {key: copy(item) for key, item in value.items() if item or not is_counter}
        pending.append(value)
        return id(value)

    while pending:
        if id(found := pending.pop()) not in objects:
            objects[id(found)] = {name: copy(value) for name, value in _attributes(found).items()}
    return objects


def _attributes(found):
    if isinstance(found, SlicePool):  # its nodes are indexed on demand, and only its bookings are state
        nodes = (node for cluster in found.live.clusters.values() for node in cluster.nodes.values())
        return {(node.cluster, node.name): (node.held, node.shared_workers) for node in nodes if node.held}
    if isinstance(found, Tally):
        return {"total": found.total()}
    if isinstance(found, tuple):
        return dict(enumerate(found))
    names = found.__struct_fields__ if isinstance(found, Struct) else getattr(found, "__slots__", None)
    named = {name: getattr(found, name) for name in names or vars(found)}
    if isinstance(found, Attempt) and not found.job.is_charged:  # its footprint leads into a pool
        named["footprint"] = list(found.footprint.nodes)
    entries = {"entries": dict(found)} if isinstance(found, dict) else {}
    return entries | {
        name: value for name, value in named.items() if "cache" not in name and name not in _INDEXES
    }


@pytest.fixture
def answers(monkeypatch):
    """Checks each call that builds a record, and counts the events decided."""
    counts = Counter()

    def checked(state, *arguments):
        before = contents(state)
        try:
            events = decide(state, *arguments)
            assert decide(state, *arguments) == events
        finally:
            assert contents(state) == before
        counts.update(type(event).__name__ for event in events)
        return events

    monkeypatch.setattr(record, "decide", checked)
    return counts


@pytest.mark.parametrize("seed", [10, 15, 20])
def test_decide_is_pure_while_tenants_contend(answers, seed):
    day = Day(seed)
    world = RecordedWorld(day.region)
    day.set_on(world)
    world.run_until(LAST_INPUT_S)
    assert answers["GangStopped"]


def test_decide_is_pure_under_faults_with_slices_services_and_circuits(answers):
    for seed in (1, 5, 10, 17, 23, 181):
        play(seed)
    assert {
        "ReplicasAdded",
        "CircuitsChanged",
        "PartitionSet",
        "GangAborted",
        "JobSubmitted",
    } <= answers.keys()


@pytest.mark.parametrize(
    "write",
    [
        lambda state: setattr(state.fabric, "is_planned", True),
        lambda state: state.attempts.recent_moves.append((0, 8)),
        lambda state: setattr(state.queue.bucket_of[state.jobs["waits"]].request, "leaves", 0),
        lambda state: state.jobs["runs"].attempt.footprint.release(),
    ],
)
def test_the_comparison_notices_a_write(write):
    world = RecordedWorld(region(a=[1]))
    world.place("runs", 8)
    world.submit("waits", 8)
    before = contents(world.state)
    decide(world.state, Schedule(), 0)
    assert contents(world.state) == before
    write(world.state)
    assert contents(world.state) != before

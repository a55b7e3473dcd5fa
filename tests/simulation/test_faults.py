from collections import Counter

import pytest
from msgspec.structs import replace

from spanloom_edge.core.reconcile.orphans import Orphans
from spanloom_gateway.core.evolve import fabric, gangs, slices
from spanloom_gateway.core.state.vetting import Vetting
from spanloom_sim.faults.checkers import ViolationError
from spanloom_sim.faults.environment import Stream
from spanloom_sim.faults.runner import play


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_every_property_holds_under_faults(first):
    for seed in range(first, first + 50):
        play(seed)


def play_until_one_fails(violation="", first=0):
    """Passes over other violations, since one missing safeguard may break several properties."""
    for seed in range(first, 2000):
        try:
            play(seed)
        except ViolationError as error:
            if violation in str(error):
                raise


def test_without_the_fence_a_seed_fails(monkeypatch):
    fenced = Stream.append_decisions
    written = set()

    def unfenced(stream, data, expected_fence):
        """Repeats are still dropped, so that only a rival writer gets through."""
        if data not in written:
            written.add(data)
            fenced(stream, data, stream.fence)

    monkeypatch.setattr(Stream, "append_decisions", unfenced)
    with pytest.raises(ViolationError, match=r"^seed \d+: "):
        play_until_one_fails()


def test_without_the_attempt_check_a_seed_fails(monkeypatch):
    checked = gangs.apply

    def unchecked(state, event, step):
        """An edge's report counts for the job's present attempt too, whichever it was about."""
        checked(state, event, step)
        current = state.jobs[event.attempt.job].attempt
        if hasattr(event, "cluster") and current is not None and current.id != event.attempt:
            checked(state, replace(event, attempt=current.id), step)

    monkeypatch.setattr(gangs, "apply", unchecked)
    with pytest.raises(ViolationError, match=r"^seed \d+: "):
        play_until_one_fails()


@pytest.mark.parametrize(
    ("owner", "name", "without_it", "violation", "first"),
    [
        (fabric, "circuits_needed", lambda attempts: Counter(), "too few circuits", 0),
        (fabric, "_missing_partition", lambda state, attempt: [], "outside its partition", 0),
        (
            slices,
            "hand_over",
            lambda attempt, hand_over=slices.hand_over: hand_over(attempt) and (),
            "outside its slice",
            0,
        ),
        (Orphans, "unknown_parts", lambda orphans: [], "two live attempts", 194),  # no earlier seed fails
        (Vetting, "must_ask", lambda *_: False, "eviction in vain", 0),
    ],
    ids=[
        "the wait for circuits",
        "the wait for a key",
        "a slice's wait for its jobs",
        "the report of orphans",
        "the edges' vetting",
    ],
)
def test_without_a_safeguard_its_checker_fails_a_seed(monkeypatch, owner, name, without_it, violation, first):
    monkeypatch.setattr(owner, name, without_it)
    with pytest.raises(ViolationError, match=violation):
        play_until_one_fails(violation, first)

from collections import Counter

import pytest
from msgspec.structs import replace

from spanloom_edge.core.reconcile.orphans import Orphans
from spanloom_gateway.core.decide.calendar import keeping
from spanloom_gateway.core.evolve import dependencies, fabric, gangs, slices
from spanloom_gateway.core.state.calendar import Entry
from spanloom_gateway.core.state.job import Attempt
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


def ignoring_limits(attempt, next_step_s=Attempt.next_step_s):
    """Keeps only the time limit that the job was submitted with."""
    job = attempt.job
    return next_step_s(replace(attempt, job=replace(job, spec=job.submission.spec)))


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
        (Orphans, "unknown_parts", lambda orphans: [], "two live attempts", 200),  # no earlier seed fails
        (Vetting, "must_ask", lambda *_: False, "eviction in vain", 70),
        (dependencies, "attach", lambda *_: None, "which has not succeeded", 0),
        (Entry, "admits", lambda *_: True, "in the calendar's way", 0),
        (keeping, "_send_away", lambda *_: None, "is in the way of", 11),
        (Entry, "overlaps", lambda *_: False, "booked twice", 11),
        (Attempt, "next_step_s", ignoring_limits, "is past its time limit", 36),
    ],
    ids=[
        "the wait for circuits",
        "the wait for a key",
        "a slice's wait for its jobs",
        "the report of orphans",
        "the edges' vetting",
        "the wait for dependencies",
        "keeping out of the calendar",
        "clearing an entry's nodes",
        "keeping entries apart",
        "a changed time limit",
    ],
)
def test_without_a_safeguard_its_checker_fails_a_seed(monkeypatch, owner, name, without_it, violation, first):
    monkeypatch.setattr(owner, name, without_it)
    with pytest.raises(ViolationError, match=violation):
        play_until_one_fails(violation, first)

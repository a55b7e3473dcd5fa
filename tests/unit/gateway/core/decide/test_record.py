"""What goes into one record of the log, and what must wait for the next."""

import msgspec
import pytest

from spanloom_gateway.core.commands import Cancel, Configure, RefusedError, Submit
from spanloom_gateway.core.decide import record
from spanloom_gateway.core.decide.record import next_record
from spanloom_schemas.log.decisions import GangPlaced, GangStopped, JobFailed, JobSubmitted, RegionConfigured
from spanloom_schemas.log.gang import AttemptId, Placement
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.region import Policy
from tests.support.regions import ACTOR, job, region
from tests.support.scripted import ScriptedCore


@pytest.fixture
def core():
    return ScriptedCore(region(a=[2]))


def propose(core, *commands, fits=lambda events: True, now_s=0):
    return next_record(core.state, core.memory, [(command, None) for command in commands], now_s, fits=fits)


def submit(name, job_id=None, **keys):
    return Submit(ACTOR, job_id or name, job(name, 8, **keys))


def kinds(proposal):
    return [type(event) for event in proposal.events]


def test_a_round_goes_first_and_commands_share_its_record(core):
    core.ask(submit("a"))
    proposal = propose(core, submit("b"), Cancel(ACTOR, "nobody"), submit("c"))
    assert kinds(proposal) == [GangPlaced, JobSubmitted, JobSubmitted]
    assert [type(outcome) for outcome in proposal.outcomes] == [type(None), RefusedError, type(None)]


def test_a_new_configuration_has_a_record_to_itself(core):
    core.ask(submit("a"))
    configure = Configure(ACTOR, region(a=[2], policy=Policy(min_run_s=1)).config)
    assert kinds(propose(core, configure, submit("b"))) == [RegionConfigured]
    later = propose(core, submit("b"), configure, submit("c"))
    assert (kinds(later), later.outcomes) == ([GangPlaced, JobSubmitted], [None])


@pytest.mark.parametrize("kind", ["slice", "service"])
def test_a_second_claim_on_a_name_waits_for_the_next_record(core, kind):
    proposal = propose(core, submit("same", "one", kind=kind), submit("same", "two", kind=kind))
    assert (kinds(proposal), proposal.outcomes) == ([JobSubmitted], [None])


def test_no_round_runs_until_the_state_changes_or_a_deadline_comes(core, monkeypatch):
    core.submit("a", 8)
    rounds, decide = [], record.decide
    monkeypatch.setattr(
        record, "decide", lambda *arguments: rounds.append(arguments[2]) or decide(*arguments)
    )
    hold_by_s = core.attempt("a").deadline_s
    for now_s in (0, 1, hold_by_s - 1, hold_by_s):
        propose(core, now_s=now_s)
    assert rounds == [0, hold_by_s]


def test_a_round_is_never_cut_between_victims_and_their_placement_or_inside_a_step():
    def placed(name):
        return GangPlaced(0.0, AttemptId(name, 1, 1), Placement("H100", [], []))

    def stopped(name, by=None):
        return GangStopped(0.0, AttemptId(name, 1, 1), "preempted" if by else "failed", preempted_by=by)

    groups = [
        [stopped("f"), JobFailed(0.0, "f", Reason("exit", ""))],
        [placed("a")],
        [stopped("v", by="b"), stopped("w", by="b"), placed("b")],
        [placed("c")],
    ]
    assert list(record._atomic_groups([event for group in groups for event in group])) == groups


def test_a_full_record_leaves_the_rest_for_the_next(core):
    proposal = propose(core, *(submit(name, env={"X": "x" * 400_000}) for name in "abc"))
    assert ([event.job for event in proposal.events], proposal.outcomes) == (["a", "b"], [None, None])


def test_what_fits_only_when_compressed_gets_a_record_to_itself(core):
    large = submit("a", env={"X": "x" * 2_000_000})
    assert propose(core, large, submit("b")).outcomes == [None]
    refused = propose(core, large, fits=lambda events: False)
    assert (refused.events, refused.outcomes[0].reason.code) == ([], "too_large")


def test_an_event_that_could_not_be_read_back_is_never_taken(core):
    proposal = propose(core, submit("a"), now_s=float("inf"))
    assert (proposal.events, type(proposal.outcomes[0])) == ([], msgspec.ValidationError)

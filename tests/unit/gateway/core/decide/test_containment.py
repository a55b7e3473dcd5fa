"""A job on which deciding raises fails alone."""

import pytest

from spanloom_gateway.core.commands import Fail, Submit
from spanloom_gateway.core.decide import transaction
from spanloom_gateway.core.decide.lifecycle import Lifecycle
from spanloom_gateway.core.decide.record import next_record
from spanloom_gateway.core.decide.transaction import Transaction
from spanloom_schemas.log.decisions import JobSubmitted
from spanloom_schemas.spec.region import Tenant
from tests.support.invariants import fingerprint
from tests.support.regions import ACTOR, job, region
from tests.support.scripted import ScriptedCore


@pytest.fixture
def core():
    core = ScriptedCore(region(a=[2], tenants=(Tenant("a"), Tenant("owner", floor={"gpus": 8}))))
    core.may_raise = {"bad", "bad-0"}
    return core


def raise_after(monkeypatch, owner, name, is_bad):
    """Lets the function do its work, and then raise."""
    original = getattr(owner, name)

    def faulty(*arguments):
        result = original(*arguments)
        if is_bad(*arguments):
            raise ZeroDivisionError
        return result

    monkeypatch.setattr(owner, name, faulty)


def searches_raise_at(monkeypatch, gpus):
    raise_after(monkeypatch, transaction, "find_booking", lambda *arguments: arguments[2].gpus == gpus)


def test_a_job_whose_search_raises_fails_and_the_next_starts_in_the_same_record(core, monkeypatch):
    searches_raise_at(monkeypatch, 3)
    for name, gpus in (("bad", 3), ("good", 8)):
        core.ask(Submit(ACTOR, name, job(name, gpus, tenant="a")))
    before = fingerprint(core.state)
    proposal = next_record(core.state, core.memory, [], 0, fits=None)
    assert fingerprint(core.state) == before
    assert (list(proposal.job_errors), proposal.round_error) == (["bad"], None)
    core.record(*proposal.events)
    assert (core.status("bad"), core.status("good")) == ("failed: internal_error", "starting")


def test_a_turn_that_raises_after_evicting_evicts_nobody(core, monkeypatch):
    core.run("guest", 16, tenant="a")
    raise_after(monkeypatch, Transaction, "admit", lambda _, job, __: job.id == "bad")
    core.submit("bad", 8, tenant="owner")
    assert (core.status("bad"), core.status("guest")) == ("failed: internal_error", "running")


def test_a_victim_whose_shrinking_raises_fails_in_place_of_the_job_that_asked(core, monkeypatch):
    core.run("bad", 16, tenant="a", min_gpus=8, gpus_per_worker=8)
    searches_raise_at(monkeypatch, 8)
    core.submit("claim", 4, tenant="owner")
    assert core.status("bad") == "checkpointing: internal_error"
    core.end("bad", "stopped")
    assert (core.status("bad"), core.status("claim")) == ("failed: internal_error", "starting")


def test_a_gang_whose_next_step_raises_is_let_go(core, monkeypatch):
    raise_after(monkeypatch, Lifecycle, "commit", lambda _, attempt: attempt.job.id == "bad")
    core.submit("bad", 16, tenant="a")
    core.hold("bad")
    core.end("bad", "stopped")
    assert core.status("bad") == "failed: internal_error"
    core.run("good", 16, tenant="a")


def test_a_replica_that_raises_pauses_and_is_not_replaced_without_end(core, monkeypatch):
    searches_raise_at(monkeypatch, 3)
    core.submit("bad", 3, tenant="a", kind="service")
    assert (core.status("bad-0"), len(core.state.jobs)) == ("queued: backing_off", 2)


def test_a_job_that_is_failed_from_outside_may_save_first(core):
    core.run("shown", 8, tenant="a")
    core.do(Fail("shown"))
    assert core.status("shown") == "checkpointing: internal_error"


@pytest.mark.parametrize(("held", "gpus"), [(2, 12), (12, 4)])
def test_a_job_runs_at_a_listed_size_that_its_workers_do_not_divide(core, held, gpus):
    core.run("holder", held, tenant="a", gpus_per_worker=2)
    core.run("odd", 16, tenant="a", workers=2, min_gpus=4, sizes=[4, 12, 16])
    assert core.attempt("odd").gpus == gpus


def test_a_logged_job_that_admission_now_refuses_stops_nobody(core):
    model = {"parameters": 10**9, "global_batch": 1024}
    specs = [job("huge", 10**12, min_gpus=1, model=model), job("many", 0, workers=32768, array=8)]
    core.record(*(JobSubmitted(0, ACTOR, spec.name, spec, "a") for spec in specs))
    core.settle()
    assert core.status("many-0") == "queued: too_many_workers"
    core.cancel("huge")
    core.end("huge", "stopped")
    core.run("good", 8, tenant="owner")

"""Changing a job's time limit, resubmitting a job, and renewing a token."""

import pytest

from spanloom_gateway.core import snapshot
from spanloom_gateway.core.commands import IssueToken, RefusedError, RenewToken, RevokeToken
from spanloom_gateway.core.queries.resubmission import spec_to_resubmit
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader
from spanloom_schemas.api.jobs import Resubmission
from spanloom_schemas.log.decisions import TokenRenewed
from spanloom_schemas.spec.access import Grant, Renewal
from tests.support.invariants import fingerprint
from tests.support.regions import ACTOR, region
from tests.support.scripted import ScriptedCore

MEMBER = Reader(("default",))


@pytest.fixture
def core():
    return ScriptedCore(region(a=[2]))


@pytest.mark.parametrize(("before_s", "after_s"), [(100, 500), (900, 500), (None, 500)])
def test_a_running_job_is_stopped_at_its_new_limit(core, before_s, after_s):
    core.run("j", 8, time_limit_s=before_s)
    core.wait(50)
    core.change("j", time_limit_s=after_s)
    assert fingerprint(snapshot.restore(snapshot.save(core.state))) == fingerprint(core.state)
    core.wait(449)
    assert core.status("j") == "running"
    core.wait(1)
    assert core.status("j") == "checkpointing: time_limit"
    with pytest.raises(RefusedError, match="has reached its time limit"):
        core.change("j", time_limit_s=9000)


def test_zero_removes_the_limit_of_each_job_of_an_array(core):
    core.submit("sweep", 16, array=2, time_limit_s=100, command=["train"])
    core.change("sweep", time_limit_s=0)
    for state in (core.state, snapshot.restore(snapshot.save(core.state))):
        assert [job.spec.time_limit_s for job in state.jobs.by_age] == [None] * 3


def test_a_limit_that_has_passed_is_refused(core):
    core.run("j", 8)
    core.wait(3600)
    with pytest.raises(RefusedError, match="has run for 3,600 s"):
        core.change("j", time_limit_s=48)
    assert (core.status("j"), core.job("j").time_limit_s) == ("running", None)


def test_backfill_cannot_lengthen_its_limit_into_the_reservation_that_it_passed(core):
    core.run("first", 8, time_limit_s=5000, command=["train"])
    core.submit("wide", 16, command=["train"])
    core.run("short", 8, time_limit_s=100, command=["train"])
    core.change("short", time_limit_s=4000)
    for limit_s in (9000, 0):
        with pytest.raises(RefusedError, match="reserved for other work"):
            core.change("short", time_limit_s=limit_s)
    core.change("first", time_limit_s=9000)


def test_a_slice_has_no_limit_to_change_and_an_old_log_cannot_hold_one(core):
    core.submit("lab", 8, kind="slice")
    with pytest.raises(RefusedError, match="slice cannot be changed"):
        core.change("lab", time_limit_s=5)
    old = ScriptedCore(region(a=[2]), log_format=1)
    old.run("j", 8)
    with pytest.raises(RefusedError, match="finalise"):
        old.change("j", time_limit_s=5)


def ended(core, **keys):
    core.submit("j", 8, **keys)
    core.change("j", priority=4, time_limit_s=60)
    core.cancel("j")
    return core.state.job("j")


def test_a_job_is_resubmitted_as_it_last_was(core):
    job = ended(core, command=["train"], env={"KEY": "private"})
    spec = spec_to_resubmit(core.state, job, Resubmission(), ACTOR, MEMBER)
    assert (spec.command, spec.env, spec.priority, spec.time_limit_s) == (("train",), job.spec.env, 4, 60)
    spec = spec_to_resubmit(core.state, job, Resubmission(0, 0), "admin", AUDITOR)
    assert (spec.env, spec.priority, spec.time_limit_s) == ({"KEY": "private"}, 0, None)
    with pytest.raises(RefusedError, match=f"only {ACTOR} or an admin"):
        spec_to_resubmit(core.state, job, Resubmission(), "colleague", MEMBER)


def test_a_colleague_may_resubmit_what_has_nothing_private_but_no_single_copy(core):
    assert spec_to_resubmit(core.state, ended(core, array=2), Resubmission(), "colleague", MEMBER).array == 2
    with pytest.raises(RefusedError, match="part of an array"):
        spec_to_resubmit(core.state, core.state.job("j-1"), Resubmission(), ACTOR, MEMBER)


def test_a_service_whose_values_were_updated_is_not_its_submitters_to_copy(core):
    core.submit("chat", 1, kind="service", replicas=0, command=["serve"])
    core.change("chat", env={"KEY": "a colleague's"})
    core.cancel("chat")
    with pytest.raises(RefusedError, match="only an admin"):
        spec_to_resubmit(core.state, core.state.job("chat"), Resubmission(), ACTOR, MEMBER)


def issue(core, renewal):
    core.do(IssueToken("admin", "t", "mia", (Grant("member", "default"),), "0" * 64, 100, renewal))


def renewed(core, after_s, lasts_s=None):
    core.wait(after_s)
    core.do(RenewToken("mia", "t", lasts_s))
    return core.state.tokens["t"].expires_s


def test_a_holder_renews_only_as_far_as_the_admin_allowed(core):
    issue(core, Renewal(100, 250))
    assert [renewed(core, 90), renewed(core, 90)] == [190, 250]
    with pytest.raises(RefusedError, match="any further"):
        renewed(core, 1)


@pytest.mark.parametrize(("renewal", "after_s"), [(None, 1), (Renewal(100, 250), 100)])
def test_only_an_admin_renews_a_plain_or_an_expired_token(core, renewal, after_s):
    issue(core, renewal)
    with pytest.raises(RefusedError, match="only an admin"):
        renewed(core, after_s)
    assert renewed(core, 0, 1000) == after_s + 1000


def test_a_renewal_in_the_same_record_does_not_undo_a_revocation(core):
    issue(core, Renewal(100, 250))
    core.do(RevokeToken("admin", "t"))
    core.record(TokenRenewed(0, "mia", "t", 200))
    assert not core.state.tokens

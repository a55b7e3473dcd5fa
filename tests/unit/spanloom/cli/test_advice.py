"""The command line's advice is given for codes that exist, and names only commands that do."""

import re
from types import SimpleNamespace

import pytest

from spanloom.cli import advice
from spanloom.errors import CommandError, RefusalError
from spanloom_schemas.log.reasons import Reason
from tests.support.manual import faults_in
from tests.support.up import REPOSITORY

ADVICE = [*advice._FOR_WAITING.items(), *advice._FOR_FAILED.items(), *advice._FOR_ERRORS.items()]


def job(state, code):
    return SimpleNamespace(id="0123", state=state, reason=Reason(code, ""))


def test_advice_is_for_real_codes_and_names_real_commands():
    files = (path for top in ("gateway", "schemas") for path in (REPOSITORY / top).rglob("*.py"))
    source = "".join(path.read_text() for path in files if path.name != "advice.py")
    assert [code for code, _ in ADVICE if f'"{code}"' not in source] == []
    mentions = [mention for _, text in ADVICE for mention in re.findall(r"`spanloom ([^`]+)`", text)]
    assert [fault for mention in mentions for fault in faults_in(mention)] == []


@pytest.mark.parametrize(
    ("state", "code", "command"),
    [
        ("failed", "time_limit", "spanloom resubmit 0123 --time-limit-s"),
        ("queued", "backing_off", "spanloom show 0123"),
        ("suspended", "suspended", "spanloom resume 0123"),
    ],
)
def test_advice_names_the_job(state, code, command):
    (line,) = advice.advise_on_job(job(state, code))
    assert command in line


def test_a_job_that_may_yet_be_retried_is_not_to_be_resubmitted():
    assert advice.advise_on_job(job("stopping", "worker_failed")) == []


def test_a_refusal_keeps_its_advice_when_a_command_rewords_it():
    error = CommandError("job.yaml: too much")
    assert advice.advise_on_error(error) == []
    error.__cause__ = RefusalError("over_ceiling", "too much")
    assert "spanloom tenants" in advice.advise_on_error(error)[0]

"""`audit usage --by`."""

import csv

import pytest
from click.testing import CliRunner

from spanloom.cli import main
from spanloom_gateway.audit.breakdown import breakdown
from spanloom_gateway.audit.usage import usage
from spanloom_gateway.core.commands import Submit
from tests.support.played_log import PlayedLog
from tests.support.regions import job, region
from tests.support.scripted import ScriptedCore

HOUR_S = 3600


def start(core, user, job_id, spec):
    core.do(Submit(user, job_id, spec))
    core.hold(job_id)
    core.start(job_id)


@pytest.fixture(scope="module")
def lines():
    """Mia's job spans both halls from 22:00 to 02:00. Zoe's slice then runs on, with a job in it."""
    core = ScriptedCore(region({"ab": 800}, a=[2], b=[1]))
    core.wait(22 * HOUR_S)
    start(core, "mia", "wide", job("=1+1;@A1", 24))
    core.wait(4 * HOUR_S)
    core.end("wide", "finished")
    start(core, "zoe", "lab", job("lab", 8, kind="slice", clusters=["b"]))
    start(core, "mia", "inner", job("inner", 4, slice="lab"))
    core.wait(HOUR_S)
    core.end("inner", "finished")
    return PlayedLog(core.events).export()


def test_a_run_is_divided_between_its_clusters_and_its_days(lines):
    assert breakdown(lines, ["day", "user", "cluster"], 0, None, 0).rows == [
        ("1970-01-01", "mia", "a", 32),
        ("1970-01-01", "mia", "b", 16),
        ("1970-01-02", "mia", "a", 32),
        ("1970-01-02", "mia", "b", 16),
        ("1970-01-02", "zoe", "b", 8),
    ]


@pytest.mark.parametrize("window_h", [(0, None), (23, 25), (25, 30), (26.5, 999), (0, 1)])
def test_it_adds_up_to_the_tenants_bill(lines, window_h):
    window = (*(hours and hours * HOUR_S for hours in window_h), 40 * HOUR_S)
    bill, divided = usage(lines, *window), breakdown(lines, ["tenant", "model"], *window)
    assert divided.rows == [(row.tenant, row.model, row.gpu_hours) for row in bill.rows]
    assert divided.is_open == bill.is_open


def test_a_jobs_name_stays_text_wherever_a_spreadsheet_cuts_it(lines, tmp_path):
    (log := tmp_path / "log.jsonl").write_bytes(b"".join(lines))
    output = CliRunner().invoke(main, ["audit", "usage", str(log), "--by", "job"]).stdout
    assert list(csv.reader(output.splitlines())) == [
        ["job", "name", "gpu_hours"],
        ["lab", "lab", "8.0"],
        ["wide", "'=1+1;'@A1", "96.0"],
    ]

"""Which of the local workers' logs are kept."""

import os
import time

from spanloom_edge.backends.local import logs
from tests.support.edge_parts import attempt

DAY_S = 86400


def write(folder, job, days_ago, gib=0):
    path = logs.log_path(folder, attempt(job), 0)
    path.parent.mkdir()
    path.touch()
    os.truncate(path, gib * 2**30)  # a hole, which takes no space
    for each in (path, path.parent):
        os.utime(each, (time.time() - days_ago * DAY_S,) * 2)


def kept(folder, *running):
    logs.prune(folder, map(attempt, running), time.time())
    return {path.name.partition(".")[0] for path in folder.iterdir()}


def test_a_log_goes_a_week_after_its_run_ends(tmp_path):
    for job, days_ago in {"old": 8, "recent": 6, "running": 30, "quiet": 30}.items():
        write(tmp_path, job, days_ago)
    logs.note_end(tmp_path, attempt("quiet"))
    assert kept(tmp_path, "running") == {"recent", "running", "quiet"}


def test_large_new_logs_crowd_out_older_ones(tmp_path):
    for days_ago, job in enumerate(["running", "newest", "newer", "older"]):
        write(tmp_path, job, days_ago, gib=3)
    assert kept(tmp_path, "running") == {"running", "newest", "newer"}

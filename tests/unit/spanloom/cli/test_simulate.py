"""Traces as people save them, and the report."""

import json
import re
from pathlib import Path

import pytest

from tests.support.up import TWO_HALLS

CLEAN = "job_id,submit_time,duration,num_gpu\ncafé,100,1250.5,32\nsecond,160,60,2\n"
# The name, GPUs, submission, start and end of each job. The first fills the region.
PLAYED = [("café", 32, 0, 0, 1250.5), ("second", 2, 60, 1250.5, 1310.5)]


@pytest.fixture
def play(spanloom):
    def run(text, *options, region=TWO_HALLS, status=0):
        Path("region.json").write_text(json.dumps(region))
        Path("jobs.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return spanloom("simulate", "jobs.csv", "--region", "region.json", "--json", *options, status=status)

    return run


def jobs_of(result):
    return json.loads(result.stdout)["jobs"]


def played(result):
    return [
        (job["name"], job["gpus"], job["submitted_s"], job["runs"][0]["start_s"], job["runs"][-1]["end_s"])
        for job in jobs_of(result)
    ]


SAVED = {
    "clean": (CLEAN,),
    "windows": (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),),
    "unicode text": (CLEAN.replace(",", "\t").encode("utf-16"),),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),),
    "title and total": (f"Jobs, by week\n,,,\n{CLEAN}\n,,,\nTotal,260,1310.5,34\n",),
    "comments and joined files": (
        "# exported\n" + CLEAN.replace("second", "job_id,submit_time,duration,num_gpu\nsecond"),
    ),
    "spaced and quoted": (
        'Job ID, Submit Time, Duration, Num GPU\n"café", 100, "1,250.5", 32.0\nsecond , 160, 6e1, 2\n',
    ),
    "thousands": ("id;submit;duration;gpus\ncafé;1.000;1.250,5;32\nsecond;1 060;60;2", "--decimal", ","),
    "named columns": (
        "n,what,at,ms\n32,café,100000,1250500\n2,second,160000,60000\n",
        *("--gpus-column", "n", "--name-column", "what", "--submit-column", "at", "--duration-column", "ms"),
        *("--time-unit", "ms"),
    ),
    "zones": (
        "id,submit,duration,gpus\ncafé,2025-03-01T14:00:00Z,1250.5,32\nsecond,2025-03-01 15:01+01:00,60,2",
    ),
    "local dates": (
        "id,submit,duration,gpus\ncafé,28/02/2025 23:59,1250.5,32\nsecond,01/03/2025 00:00,60,2",
        *("--date-format", "%d/%m/%Y %H:%M"),
    ),
    "starts and ends": ("id,submit,start,end,gpus\ncafé,0,10,1260.5,32\nsecond,60,70,130,2",),
    "sacct": (
        "JobID|Submit|Elapsed|AllocTRES\ncafé|2025-03-01T14:00:00|0-00:20:50.5|cpu=8,gres/gpu=32,node=4\n"
        "second|2025-03-01T14:01:00|00:01:00|billing=1,cpu=1,gres/gpu:h100=2,gres/gpu=2\n",
    ),
    "sacct, with steps and only named models": (
        "JobID|Submit|Elapsed|AllocTRES\ncafé|0|00:20:50.5|cpu=8,gres/gpu:a100=8,gres/gpu:h100=24\n"
        "7.batch|0|00:20:50|cpu=8,gres/gpu=8\n7_1.0|0|00:20:50|cpu=8,gres/gpu=8\n"
        "second|60|00:01:00|cpu=1,gres/gpu=2,gres/gpumem=80G\n",
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_trace_plays_the_same_however_it_was_saved(play, form):
    result = play(*SAVED[form])
    assert (played(result), result.stderr) == (PLAYED, "")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", (), "jobs.csv: is empty"),
        (CLEAN.partition("\n")[0], (), "has a header, but no jobs"),
        (CLEAN.encode("cp1252"), (), "line 2: is not UTF-8"),
        (
            CLEAN.replace("num_gpu", "cards"),
            (),
            "line 1: name a column with --gpus-column; the header has 'job_id'",
        ),
        (CLEAN, ("--gpus-column", "num_gpus"), "unknown column 'num_gpus'; the nearest is 'num_gpu'"),
        (CLEAN.replace("job_id", "Duration"), (), "two columns are called"),
        (CLEAN.replace("1250.5", '"1,250"'), (), "line 2, column 'duration': '1,250' may be 1250 or 1.25"),
        (CLEAN.replace("1250.5", "1,250"), (), "line 2: has 5 cells, but the header has 4"),
        (CLEAN.replace("1250.5", "20:50"), (), "[DAYS-]HOURS:MINUTES:SECONDS, got '20:50'"),
        (CLEAN.replace("1250.5", "-5"), (), "line 2, column 'duration': "),
        (CLEAN.replace("1250.5", "1e999"), (), "expected a number, got '1e999'"),
        (CLEAN.replace(",2\n", ",0.5\n"), (), "line 3, column 'num_gpu': expected a whole number"),
        (CLEAN.replace("100", "01/02/2025"), (), "--date-format"),
        (CLEAN.replace("160", "2025-01-02"), (), "line 3, column 'submit_time': mixes dates and numbers"),
        (CLEAN.replace(",60,", ",,"), (), "line 3, column 'duration': is empty"),
        ("submit,start,end,gpus\n0,9,5,1", (), "line 2, column 'end': '5' does not follow the start, '9'"),
    ],
)
def test_what_is_wrong_or_in_doubt_is_named(play, text, options, message):
    assert message in play(text, *options, status=2).stderr


def test_bad_rows_are_left_out_only_when_asked_and_are_counted(play):
    result = play(CLEAN + "third,200,NaN,1\n", "--skip-bad-rows")
    assert played(result) == PLAYED
    assert "left out 1 of 3 rows, the first at line 4, column 'duration'" in result.stderr


def test_a_spreadsheets_days_are_suspected_and_can_be_read(play):
    text = "submit,duration,gpus\n45717.5,10,1\n45717.75,10,1"
    assert "--date-format days" in play(text).stderr
    assert [job["submitted_s"] for job in jobs_of(play(text, "--date-format", "days"))] == [0, 21600]


def test_names_that_repeat_are_numbered(play):
    text = "name,submit,duration,gpus\n" + "".join(f"{name},0,1,1\n" for name in ("a", "a-1", "a", "b"))
    assert [job["name"] for job in jobs_of(play(text))] == ["a-2", "a-1", "a-3", "b"]


def test_tenants_come_from_the_trace_unless_the_region_has_its_own(play):
    text = "user,submit,duration,gpus\nann,0,10,1\nbob,0,10,1\n"
    assert [job["tenant"] for job in jobs_of(play(text, "--tenant-column", "user"))] == ["ann", "bob"]
    region = TWO_HALLS | {"tenants": [{"name": "ann"}, {"name": "bobby"}]}
    refused = play(text, "--tenant-column", "user", region=region, status=2)
    assert "line 3, column 'user': unknown tenant 'bob'; the nearest is 'bobby'" in refused.stderr


def test_the_report_is_one_page_that_loads_nothing_and_keeps_markup_as_text(play):
    play("tenant,submit,duration,gpus\n<img src=x>,0,3600,16\n", "--report", "report.html")
    page = Path("report.html").read_text()
    assert re.findall("<h2>(.*?)</h2>", page) == [
        "Use",
        "Queue",
        "Waits",
        "Fragmentation",
        "Shares",
        "Goodput",
    ]
    assert "<b>50.0%</b>of GPUs held" in page
    assert "<td>&lt;img src=x&gt;<td>1<td>1<td>16.0" in page
    assert not re.search(r"<img|<script|<link|href=|url\(", page)


def test_a_report_can_be_made_of_nothing(spanloom):
    Path("idle.json").write_text(json.dumps({"region": TWO_HALLS, "until_s": 0}))
    spanloom("simulate", "idle.json", "--report", "report.html")
    assert "Jobs: none." in Path("report.html").read_text()


@pytest.mark.parametrize("page", ["missing/report.html", ".", "jobs.csv"])
def test_a_report_that_has_nowhere_to_go_is_refused_before_the_work(play, page):
    assert "--report" in play(CLEAN, "--report", page, status=2).stderr
    assert Path("jobs.csv").read_text() == CLEAN


@pytest.mark.parametrize(
    ("options", "redone_s", "overhead_s"),
    [
        (("--checkpoint-s", "90", "--restart-s", "45"), 0, 90 + 45),
        (("--checkpoint-s", "90", "--checkpoint-grace-s", "80"), 1000 + 80, 0),
        (("--no-checkpoint-on-request", "--restart-s", "45"), 1000 + 60, 45),
        (("--no-checkpoint-on-request", "--checkpoint-every-s", "300"), 100 + 60, 0),
    ],
)
def test_options_say_how_a_traces_jobs_save(play, options, redone_s, overhead_s):
    trace = "id,submit,duration,gpus,rank\nlow,0,3600,32,0\nhigh,1000,3600,32,1\n"
    result = play(trace, "--priority-column", "rank", "--report", "report.html", *options)
    seconds = {"kept": 7200, "redone": redone_s, "overhead": overhead_s, "idle_while_jobs_wait": 0}
    hours = {name: 32 * amount / 3600 for name, amount in seconds.items()}
    assert json.loads(result.stdout)["summary"]["gpu_hours"] == pytest.approx(hours, abs=1e-5)
    assert "<td>eviction" in Path("report.html").read_text()

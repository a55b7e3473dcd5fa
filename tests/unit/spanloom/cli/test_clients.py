"""How client commands find a gateway and a job, and what they do when the gateway misbehaves."""

import contextlib
import json
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
from click.shell_completion import ShellComplete

from spanloom.cli import main
from spanloom.client.address import GatewayAddress, advertise
from tests.support.manifests import indexed_job, pod
from tests.support.web import serving

NOT_FOUND = 404, b'{"detail": "no such job", "code": "not_found"}'
IN_BRIEF = {"kind": "job", "clusters": []} | dict.fromkeys(
    ("slice", "array", "place_in_line", "start_s", "end_s")
)


def record(job_id, name, state="running", submitted_s=0):
    rest = {"tenant": "t", "class": "batch", "priority": 0, "gpus": 8, "reason": None, "submitted_by": "me"}
    return {"id": job_id, "name": name, "state": state, "submitted_s": submitted_s, "runs": [], **rest}


def holding(*jobs):
    """Answers as a gateway with these jobs does, one job to a page."""

    def answer(request):
        path, _, query = request.path.partition("?")
        asked = dict(parse_qsl(query))
        lists = {
            "/v1/jobs": [job for job in jobs if asked.get("name") in (None, job["name"])],
            "/v1/roster": [IN_BRIEF | job for job in reversed(jobs)],
        }
        if path in lists:
            at, rows = int(asked.get("cursor", 0)), lists[path]
            page = {"jobs": rows[at : at + 1], "next": str(at + 1) if rows[at + 1 :] else None}
            return 200, json.dumps(page).encode()
        if path == "/v1/identity":
            return 200, b'{"actor": "me", "grants": []}'
        found = [job for job in jobs if path == f"/v1/jobs/{job['id']}"]
        return (200, json.dumps(found[0]).encode()) if found else NOT_FOUND

    return answer


@pytest.fixture
def local_up():
    with contextlib.ExitStack() as stack:

        def start(answer):
            server = stack.enter_context(serving(answer))
            stack.enter_context(advertise(GatewayAddress(server.url, "local-token")))
            return server

        yield start


def test_the_newest_local_region_is_found_and_no_proxy_is_used(spanloom, local_up, monkeypatch):
    older, newer = local_up(holding()), local_up(holding())
    monkeypatch.setenv("http_proxy", older.url)
    monkeypatch.setenv("no_proxy", "")
    assert spanloom("jobs").stdout == "No jobs.\n"
    assert older.requests == []
    assert newer.requests[0].headers["Authorization"] == "Bearer local-token"


def test_a_stale_pointer_is_removed_and_its_port_is_never_called(spanloom):
    with serving(holding()) as stranger:
        stale = Path("state/running/1-1.json")
        stale.parent.mkdir(parents=True)
        stale.write_text(json.dumps({"url": stranger.url, "token": "local-token"}))
        assert "spanloom up" in spanloom("jobs", status=1).stderr
    assert (stranger.requests, stale.exists()) == ([], False)


def test_the_local_token_goes_to_no_other_url(spanloom, local_up, monkeypatch):
    with serving(holding()) as other:
        local_up(lambda _: (307, b"", ("Location", f"{other.url}/v1/jobs")))
        assert "307" in spanloom("jobs", status=1).stderr
        monkeypatch.setenv("SPANLOOM_URL", other.url)
        assert "SPANLOOM_TOKEN" in spanloom("jobs", status=1).stderr
    assert other.requests == []


@pytest.mark.parametrize(
    "url", ["127.0.0.1:7420", "file:///tmp", "http://127.0.0.1:port", "http://[", "http://a b"]
)
def test_a_malformed_url_is_bad_usage(spanloom, monkeypatch, url):
    monkeypatch.setenv("SPANLOOM_URL", url)
    assert "SPANLOOM_URL: expected" in spanloom("jobs", status=2).stderr


def test_a_server_that_is_not_a_gateway_is_named(spanloom, local_up):
    server = local_up(lambda _: (200, b"<html>"))
    assert f"{server.url} did not answer as" in spanloom("status", status=1).stderr


def test_a_submission_is_repeated_under_one_key_which_the_user_is_given(spanloom, local_up):
    server = local_up(lambda _: (503, b'{"detail": "no leader"}'))
    Path("job.yaml").write_text("{name: j, gpus: 8}")
    said = spanloom("submit", "job.yaml", status=1).stderr
    (key,) = {request.headers["Idempotency-Key"] for request in server.requests}
    assert len(server.requests) == 6
    assert f"--idempotency-key {key}" in said


def test_a_recorded_submission_succeeds_even_if_the_gateway_then_goes(spanloom, local_up):
    job = json.dumps(record("id-1", "j", "queued")).encode()
    local_up(lambda request: (201, job) if request.command == "POST" else (503, b""))
    Path("job.yaml").write_text("{name: j, gpus: 8}")
    assert spanloom("submit", "job.yaml").stdout == "j (id-1): queued\n"


JOBS = (
    record("aaaa11", "train", submitted_s=1),
    record("aaaa22", "train", submitted_s=2),
    record("bbbb33", "train", "failed", submitted_s=3),
    record("cccc44", "bbbb", submitted_s=4),
    record("dddd55", "../a b", submitted_s=5),
)


@pytest.mark.parametrize(
    ("wanted", "job_id"),
    [
        ("aaaa11", "aaaa11"),
        ("aaaa1", "aaaa11"),
        ("bbbb", "cccc44"),
        ("../a b", "dddd55"),
    ],
)
def test_a_job_is_named_by_id_then_name_then_prefix(spanloom, local_up, wanted, job_id):
    local_up(holding(*JOBS))
    result = spanloom("cancel", wanted, "--json")
    assert json.loads(result.stdout)["id"] == job_id


def test_a_shared_name_is_read_as_the_newest_live_job(spanloom, local_up):
    server = local_up(holding(*JOBS))
    assert "2 live jobs are named train" in spanloom("why", "train", status=1).stderr
    assert server.requests[-1].path == "/v1/jobs/aaaa22/why"


def test_a_name_means_ones_own_job_before_a_colleagues(spanloom, local_up):
    local_up(holding(record("mine", "train", "failed"), record("theirs", "train") | {"submitted_by": "you"}))
    assert json.loads(spanloom("cancel", "train", "--json").stdout)["id"] == "mine"


def test_a_job_that_cannot_be_cancelled_spares_no_other(spanloom, local_up):
    answer, ended = (
        holding(*JOBS, record("eeee66", "last", "cancelled")),
        b'{"detail": "over", "code": "conflict"}',
    )
    local_up(lambda r: (409, ended) if (r.command, r.path) == ("DELETE", "/v1/jobs/bbbb33") else answer(r))
    result = spanloom("cancel", "bbbb33", "last", status=1)
    assert (result.stdout, result.stderr) == ("last (eeee66): cancelled\n", "Error: over\n")


def test_the_table_reads_only_the_jobs_that_it_shows(spanloom, local_up):
    server = local_up(holding(*(record(f"id-{n}", f"job-{n}") for n in range(80))))
    *rows, last = spanloom("jobs").stdout.splitlines()[1:]
    assert [row.split()[0] for row in rows] == [f"id-{n}" for n in range(30, 80)]
    assert ("newest 50" in last, len(server.requests)) == (True, 51)
    assert len(spanloom("jobs", "--all").stdout.splitlines()) == 81


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [("aaaa", "more than one"), ("train", "Give an id: aaaa22, aaaa11"), ("c", "no job"), ("", "no job")],
)
def test_a_doubtful_name_or_prefix_cancels_nothing(spanloom, local_up, wanted, cause):
    server = local_up(holding(*JOBS))
    assert cause in spanloom("cancel", "dddd55", wanted, status=1).stderr
    assert {request.command for request in server.requests} == {"GET"}


def test_names_are_printed_as_text(spanloom, local_up):
    local_up(holding(record("id-1", "[/bold] :smile: \x1b[2J")))
    for command in (("jobs",), ("cancel", "id-1")):
        assert r"[/bold] :smile: \x1b[2J" in spanloom(*command).stdout


@pytest.mark.parametrize(
    ("victims", "words"),
    [
        (["id-1", "id-2"], "id-1, id-2"),
        (["hidden"], "1 job of another tenant"),
        (["hidden", "hidden"], "2 jobs of other tenants"),
        (["hidden", "id-1", "hidden"], "id-1, as well as 2 jobs of other tenants"),
    ],
)
def test_a_plan_counts_the_victims_that_its_reader_may_not_see(spanloom, local_up, victims, words):
    plan = {"fits": True, "workers": [], "spine": [], "victims": victims, "reason": None, "explanation": []}
    local_up(lambda _: (200, json.dumps(plan).encode()))
    assert spanloom("plan", "--gpus", "8").stdout.splitlines()[-1] == f"It would preempt {words}."
    assert json.loads(spanloom("plan", "--gpus", "8", "--json").stdout)["victims"] == victims


def completed(*words):
    return [
        (item.type, item.value)
        for item in ShellComplete(main, {}, "", "").get_completions([*words[:-1]], words[-1])
    ]


def test_the_shell_is_offered_commands_files_and_only_harmless_names(local_up):
    assert completed("why", "") == []
    local_up(holding(*JOBS))
    assert completed("sub") == [("plain", "submit")]
    assert completed("submit", "j") == [("file", "j")]
    assert [word for _, word in completed("cancel", "")] == ["dddd55", "bbbb", "train"]


def accepting(*leaves):
    """Answers as a gateway with these tenants does, and runs whatever is submitted."""
    use = {"weight": 1, "floor": {}, "ceiling": {}, "used": {}, "borrowed": {}, "dominant_resource": None}
    tenants = [{"path": path, "share": 0, "waiting_jobs": 0, "children": []} | use for path in leaves]
    job = record("id-1", "j")

    def answer(request):
        if request.path == "/v1/tenants":
            return 200, json.dumps({"tenants": tenants, "warnings": []}).encode()
        return 200, json.dumps(job if request.command == "POST" else {"job": job, "explanation": []}).encode()

    return answer


def submitted(server):
    return [json.loads(request.body) for request in server.requests if request.command == "POST"]


def test_a_job_needs_no_file(spanloom, local_up, monkeypatch):
    server = local_up(accepting())
    monkeypatch.setenv("MINE", "1")
    options = "--gpus 16 --gpu-model H100 --cpus 2 --env MINE --env A=b=c --array 3 --slice lab"
    spanloom("submit", *options.split(), "--", "torchrun", "jobs/train.py", "--gpus", "--", "x")
    assert submitted(server) == [
        {
            "name": "train",
            "gpus": 16,
            "accelerator": {"models": ["H100"]},
            "per_worker": {"cpus": 2},
            "env": {"MINE": "1", "A": "b=c"},
            "array": 3,
            "slice": "lab",
            "command": ["torchrun", "jobs/train.py", "--gpus", "--", "x"],
        }
    ]


def test_options_change_every_job_of_a_file_and_each_has_its_own_key(spanloom, local_up):
    server = local_up(accepting())
    Path("jobs.yaml").write_text("{name: a, gpus: 8, env: {A: one}}\n---\n{name: b, gpus: 4}")
    spanloom("submit", "jobs.yaml", "--env", "B=two", "--idempotency-key", "k")
    assert [job["env"] for job in submitted(server)] == [{"A": "one", "B": "two"}, {"B": "two"}]
    assert [each.headers["Idempotency-Key"] for each in server.requests if each.body] == ["k", "k-1"]


@pytest.mark.parametrize(
    ("leaves", "options", "status", "tenants"),
    [
        (["lab/llm", "ops"], [], 0, ["lab/llm"]),
        (["lab/llm", "ops/llm"], [], 2, []),
        (["lab/llm", "ops/llm"], ["--tenant", "ops/llm"], 0, ["ops/llm"]),
        (["default"], [], 0, ["default"]),
        (["default"], ["--strict"], 1, []),
    ],
)
def test_a_queue_stands_for_the_tenant_of_its_name(spanloom, local_up, leaves, options, status, tenants):
    server = local_up(accepting(*leaves))
    tree = indexed_job(pod(), metadata={"labels": {"kueue.x-k8s.io/queue-name": "llm"}})
    Path("job.json").write_text(json.dumps(tree))
    spanloom("submit", "job.json", *options, status=status)
    assert [job["tenant"] for job in submitted(server)] == tenants


def test_an_option_cannot_resize_a_manifest(spanloom):
    Path("job.json").write_text(json.dumps(indexed_job(pod())))
    assert "change that in the file" in spanloom("submit", "job.json", "--workers", "4", status=2).stderr


def test_waiting_outlasts_an_outage_and_a_cancelled_job_gives_status_1(spanloom, local_up):
    running, cancelled = (
        (200, json.dumps(record("id-1", "j", state)).encode()) for state in ("running", "cancelled")
    )
    answers = iter([running, *[(503, b"")] * 6, cancelled])
    local_up(lambda _: next(answers))
    said = spanloom("wait", "id-1", status=1).stderr.splitlines()
    assert [line.partition(":")[0] for line in said] == ["j (id-1)", "Still waiting", "j (id-1)"]


def test_a_prefix_means_a_service_and_not_its_replicas(spanloom, local_up):
    service = record("abcdef", "chat") | {"kind": "service"}
    server = local_up(holding(service, record("abcdef-0", "chat-0") | {"service": "chat"}))
    spanloom("why", "abcd", status=1)
    assert server.requests[-1].path == "/v1/jobs/abcdef/why"

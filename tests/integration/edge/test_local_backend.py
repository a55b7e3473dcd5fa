"""The core and the local backend, with real processes."""

import asyncio
import json
import os
import signal
import sys

import aiohttp
import pytest
from msgspec.structs import replace

from spanloom_edge.runtime import sessions
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.log.observations import (
    CheckpointPolled,
    CheckpointSaved,
    PartEnded,
    PartHeld,
    PartRefused,
    PartStarted,
)
from spanloom_schemas.spec.job import SecretRef
from spanloom_schemas.wire.assignments import LogRequest, Program, Step
from tests.support.edge_parts import attempt, gang
from tests.support.edge_processes import FAMILY, alive, eventually, python, said
from tests.support.local_bench import Bench

SAYS_URL = 'say(f"url{rank}", os.environ["SPANLOOM_CHECKPOINT_URL"])\n'
IGNORES_SIGTERM = 'signal.signal(signal.SIGTERM, signal.SIG_IGN); say("ready"); time.sleep(300)'


@pytest.fixture
async def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Bench(tmp_path)
    async with made.backend:
        yield made


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:

        async def call(method, url, body=None):
            async with session.request(method, url, data=body) as reply:
                return reply.status, await reply.json()

        yield call


async def test_each_worker_is_a_process_with_its_own_environment_and_log(bench, monkeypatch):
    monkeypatch.setenv("SPANLOOM_TOKEN", "secret")
    monkeypatch.setenv("ODD", os.fsdecode(b"\xff"))
    script = "print(json.dumps({**os.environ, 'leads': os.getpgrp() == os.getpid()}), file=sys.stderr)"
    bench.run(python(script, **{"my.name": "é", "NODE_RANK": "9"}), ["n0", "m0"])
    assert await bench.ending() == ("finished", "", {0: 0, 1: 0})
    assert [type(each) for each in bench.observed] == [PartHeld, PartStarted, PartEnded]
    first, second = [
        json.loads((await bench.backend.read_log(LogRequest(attempt("j"), i))).data) for i in (0, 1)
    ]
    assert (first["NODE_RANK"], first["CUDA_VISIBLE_DEVICES"]) == ("0", "0,1")
    assert (second["NODE_RANK"], second["ROCR_VISIBLE_DEVICES"]) == ("1", "0,1")
    assert (first["my.name"], first["ODD"], first["leads"]) == ("é", os.environ["ODD"], True)
    assert "SPANLOOM_TOKEN" not in first


async def test_an_interactive_job_whose_shell_never_comes_finishes(bench, monkeypatch):
    monkeypatch.setattr(sessions, "FIRST_SESSION_S", 0)
    bench.want(Step.HOLD, replace(gang(["n0"], program=Program(command=("sleep", "300"))), interactive=True))
    bench.want(Step.RUN, rendezvous=bench.observed[-1].rendezvous)
    assert (await bench.ending())[0] == "finished"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds")
@pytest.mark.parametrize("has_them", [True, False])
async def test_a_worker_is_bound_to_its_cpus_where_the_machine_has_them(bench, tmp_path, has_them):
    own = sorted(os.sched_getaffinity(0))
    devices = Devices((0,), cpus=f"{own[-1]},90000-90055" if has_them else "90000-90055")
    code = f"import os; open({str(tmp_path / 'cpus')!r}, 'w').write(str(sorted(os.sched_getaffinity(0))))"
    bench.want(Step.HOLD, gang(devices=[devices], program=Program(command=(sys.executable, "-c", code))))
    bench.want(Step.RUN, rendezvous=bench.observed[-1].rendezvous)
    await bench.ending()
    assert (tmp_path / "cpus").read_text() == str(own[-1:] if has_them else own)


async def test_workers_meet_at_the_rendezvous(bench):
    script = """
import socket
at = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if rank == 0:
    server = socket.socket(); server.bind(at); server.listen(); say("listening"); server.accept()
else:
    wait_for("listening"); socket.create_connection(at)
"""
    bench.run(python(script))
    assert (await bench.ending())[0] == "finished"


async def test_only_worker_zeros_part_picks_a_port_and_no_two_gangs_share_one(bench):
    for job, (node, first) in {"j": ("n0", 0), "k": ("n1", 0), "l": ("n2", 1)}.items():
        bench.want(Step.HOLD, gang([node], first_worker=first, program=python("")), job)
    j, k, other = (held.rendezvous for held in bench.observed)
    assert j.port != k.port
    assert other is None


async def test_one_failure_stops_the_others(bench):
    bench.run(python('say("ready") if rank == 0 else (wait_for("ready"), sys.exit(3)); time.sleep(300)'))
    assert await bench.ending() == ("failed", "worker 1 exited with code 3", {0: -15, 1: 3})


@pytest.mark.parametrize(("command", "cause"), [("no-such-program", "No such file"), ("/", "Permission")])
async def test_a_command_that_cannot_start_fails_with_its_cause(bench, command, cause):
    bench.run(Program(command=(command,)), ["n0"])
    outcome, message, _ = await bench.ending()
    assert outcome == "failed"
    assert f"worker 0 could not start its command: {cause}" in message
    log = await bench.backend.read_log(LogRequest(attempt("j"), 0))
    assert f"cannot run {command!r}: {cause}" in log.data.decode()
    assert not bench.seen(PartStarted)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process inherit orphans")
async def test_what_a_worker_leaves_behind_is_gone_before_its_end_is_reported(bench, tmp_path):
    bench.run(python(FAMILY), ["n0"])
    assert (await bench.ending())[0] == "finished"
    assert alive(json.loads(await said(tmp_path / "family0"))) == []


async def test_a_worker_whose_supervisor_is_killed_is_lost(bench, tmp_path):
    bench.run(python('say("pids", [os.getppid(), os.getpid()]); time.sleep(300)'), ["n0"])
    supervisor, worker = json.loads(await said(tmp_path / "pids"))
    await eventually(lambda: bench.seen(PartStarted))
    os.kill(supervisor, signal.SIGKILL)
    assert (await bench.ending())[0] == "lost"
    await eventually(lambda: not alive([worker]))


async def test_a_worker_that_ignores_sigterm_is_killed(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("spanloom_edge.backends.local.run._KILL_AFTER_S", 0.2)
    bench.run(python(IGNORES_SIGTERM), ["n0"])
    await said(tmp_path / "ready")
    bench.want(Step.STOP)
    assert await bench.ending() == ("stopped", "", {0: -9})


@pytest.mark.parametrize("turns", [0, 1, 3, 8])
async def test_a_stop_during_the_launch_ends_every_worker(bench, turns):
    bench.run(python("time.sleep(300)"), ["n0", "n1", "n2"])
    for _ in range(turns):
        await asyncio.sleep(0)
    bench.want(Step.STOP)
    assert (await bench.ending())[0] == "stopped"


@pytest.mark.parametrize("first", [Step.HOLD, Step.RUN], ids=["started", "adopted"])
@pytest.mark.parametrize("last", [Step.CHECKPOINT, Step.STOP])
async def test_a_gang_with_no_program_only_holds(bench, first, last):
    bench.want(first, gang(["n0", "n1", "n2", "n3"]))
    bench.want(Step.RUN)
    bench.want(last)
    assert bench.observed[-2:] == [PartStarted("a", attempt("j")), PartEnded("a", attempt("j"), "stopped")]


async def test_a_program_met_after_a_restart_is_lost(bench):
    bench.want(Step.RUN, gang(program=python("")))
    assert [each.outcome for each in bench.observed] == ["lost"]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (gang(["n0", "n1", "n2", "n3"], program=python("")), "at most 3: raise `--most-processes`"),
        (gang(program=Program(image="train:1")), "local backend cannot run an image"),
        (gang(program=Program(template={"spec": {}})), "or a pod template"),
        (gang(program=python("", KEY=SecretRef("hub", "token"))), "cannot read secrets: give `env` only"),
    ],
)
async def test_what_can_never_run_is_refused_for_good(bench, wanted, words):
    bench.want(Step.HOLD, wanted)
    (refusal,) = bench.observed
    assert refusal.lasting
    assert words in refusal.reason.message


async def test_a_full_backend_refuses_only_for_now(bench):
    second = gang(["n2", "n3"], program=python(""))
    bench.want(Step.HOLD, gang(["n0", "n1"], program=python("")))
    bench.want(Step.HOLD, second, "k")
    bench.want(Step.STOP)
    bench.want(Step.HOLD, second, "l")
    assert [type(each) for each in bench.observed] == [PartHeld, PartRefused, PartEnded, PartHeld]
    assert not bench.observed[1].lasting


async def test_a_poller_hears_the_request_gets_no_signal_and_its_url_dies_with_it(bench, http, tmp_path):
    bench.run(python(SAYS_URL + 'wait_for("go")'), ["n0"])
    url = await said(tmp_path / "url0")
    assert await http("GET", url) == (200, {"requested": False, "seconds_left": None})
    waiting = asyncio.create_task(http("GET", url + "?wait_s=300"))
    bench.want(Step.CHECKPOINT, seconds_left=600)
    _, answer = await waiting
    assert answer["requested"]
    assert 0 < answer["seconds_left"] <= 600
    assert (await http("POST", url, '{"path": "/c/7", "step": 7, "final": true}'))[0] == 200
    (tmp_path / "go").touch()
    assert await bench.ending() == ("stopped", "", {0: 0})
    assert len(bench.seen(CheckpointPolled)) == 1
    assert bench.seen(CheckpointSaved) == [CheckpointSaved("a", attempt("j"), "/c/7", 7, True)]
    assert (await http("GET", url))[0] == 404


async def test_a_waiting_poller_is_let_go_when_the_run_ends(bench, http, tmp_path):
    bench.run(python(SAYS_URL + "time.sleep(300)"), ["n0"])
    waiting = asyncio.create_task(http("GET", await said(tmp_path / "url0") + "?wait_s=300"))
    await eventually(lambda: bench.seen(CheckpointPolled))
    bench.want(Step.STOP)
    assert (await waiting)[0] == 404


async def test_a_job_that_never_polls_is_asked_by_sigterm(bench, tmp_path):
    bench.run(python('signal.signal(15, lambda *_: sys.exit(0)); say("ready"); time.sleep(300)'), ["n0"])
    await said(tmp_path / "ready")
    bench.want(Step.CHECKPOINT, seconds_left=600)
    assert await bench.ending() == ("stopped", "", {0: 0})


async def test_the_end_of_the_grace_kills_at_once(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("spanloom_edge.backends.local.run._KILL_AFTER_S", 300)
    bench.run(python(IGNORES_SIGTERM), ["n0"])
    await said(tmp_path / "ready")
    bench.want(Step.CHECKPOINT, seconds_left=600)
    bench.want(Step.STOP)
    assert await bench.ending() == ("stopped", "", {0: -9})


@pytest.mark.parametrize(("code", "outcome"), [(0, "finished"), (1, "stopped")])
async def test_an_exit_during_a_checkpoint_leaves_the_others_be(bench, tmp_path, code, outcome):
    bench.run(
        python(f'say(f"supervisor{{rank}}", os.getppid()); wait_for(f"go{{rank}}"); sys.exit({code} * rank)')
    )
    supervisor = int(await said(tmp_path / "supervisor1"))
    bench.want(Step.CHECKPOINT, seconds_left=600, polls=True)
    (tmp_path / "go1").touch()
    await eventually(lambda: not alive([supervisor]))
    await asyncio.sleep(0.1)  # room for a wrong signal to land
    (tmp_path / "go0").touch()
    assert await bench.ending() == (outcome, "", {0: 0, 1: code})


async def test_bad_requests_are_refused_with_their_cause_and_report_nothing(bench, http, tmp_path):
    bench.run(python(SAYS_URL + "time.sleep(300)"), ["n0"])
    url = await said(tmp_path / "url0")
    for body, words in {
        b"{": "JSON",
        b"{}": "`path`",
        b'{"paht": "/c"}': "paht",
        b'{"path": "/c", "step": -1}': "step",
        b'{"path": "a\\u0000"}': "path",
        b'{"path": "\\ud800"}': "",
    }.items():
        status, problem = await http("POST", url, body)
        assert (status, words in problem["detail"]) == (400, True), body
    for wait in ("soon", "-1", "nan"):
        status, problem = await http("GET", f"{url}?wait_s={wait}")
        assert (status, "wait_s" in problem["detail"]) == (400, True)
    assert (await http("POST", url, b" " * 100_000))[0] == 413
    assert (await http("GET", url + "x"))[0] == 404
    assert not bench.seen(CheckpointPolled | CheckpointSaved)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_workers_outlive_the_fork_server_and_a_new_one_takes_its_place(bench, tmp_path):
    script = """
say("fork_server", open(f"/proc/{os.getppid()}/stat").read().rpartition(")")[2].split()[1])
wait_for("go")
"""
    bench.run(python(script), ["n0"])
    fork_server = int(await said(tmp_path / "fork_server"))
    os.kill(fork_server, signal.SIGKILL)
    await eventually(lambda: not alive([fork_server]))
    bench.want(Step.HOLD, gang(["n1"], program=python('say("go")')), job="next")
    bench.want(Step.RUN, job="next")
    await eventually(lambda: len(bench.seen(PartEnded)) == 2)
    assert [each.outcome for each in bench.seen(PartEnded)] == ["finished"] * 2


async def test_one_tenants_many_launches_do_not_hold_up_anothers(tmp_path):
    bench, program = Bench(tmp_path, max_processes=64), Program(command=("true",))
    gangs = {f"many-{at}": gang(gpus=(), program=program) for at in range(40)}
    gangs["other"] = replace(gang(gpus=(), program=program), tenant="other")
    async with bench.backend:
        for job, of in gangs.items():
            bench.want(Step.HOLD, of, job)
        for job in gangs:
            bench.want(Step.RUN, job=job)
        await eventually(lambda: len(bench.seen(PartEnded)) == len(gangs))
    assert [started.attempt.job for started in bench.seen(PartStarted)].index("other") < 30


async def test_a_tenant_that_has_every_process_leaves_a_few_for_the_others(tmp_path):
    bench, program = Bench(tmp_path, max_processes=8), Program(command=("true",))
    async with bench.backend:
        for job, tenant, workers in [("all", "a", 8), ("more", "a", 1), ("few", "b", 1), ("last", "c", 1)]:
            bench.want(
                Step.HOLD, replace(gang(["n0"] * workers, gpus=(), program=program), tenant=tenant), job
            )
    assert [held.attempt.job for held in bench.seen(PartHeld)] == ["all", "few"]
    assert [refused.attempt.job for refused in bench.seen(PartRefused)] == ["more", "last"]

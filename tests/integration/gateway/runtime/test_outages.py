"""Real gateways, edges, workers and three NATS servers, through one outage after another, under load."""

import contextlib
import itertools
import json
import signal
import threading
from collections import Counter

import psutil
import pytest

from spanloom_gateway.audit.verify import verify
from tests.support.deployment import STREAM, Deployment
from tests.support.nats_cluster import Front, NatsCluster
from tests.support.up import eventually, is_gone


class Load:
    """Clients that submit short jobs to any gateway, and send each again until it is acknowledged."""

    def __init__(self, gateways, ran):
        self.acknowledged = {}  # job ids, by name
        self.surprises = []
        self._gateways, self._ran = gateways, ran
        self._stopping = threading.Event()
        self._clients = [threading.Thread(target=self._submit, args=(n,), daemon=True) for n in range(3)]
        for client in self._clients:
            client.start()

    def wait_for_progress(self):
        """Until jobs that are submitted from now on have run."""
        before = set(self.acknowledged)
        eventually(lambda: len(set(self._ran.read_text().split()) - before) >= 8)

    def stop(self):
        self._stopping.set()
        for client in self._clients:
            client.join()

    def _submit(self, client):
        turns = itertools.count(client)
        for name in (f"c{client}-{index}" for index in itertools.count()):
            job = {"name": name, "gpus": 1, "command": ["sh", "-c", f"echo {name} >> {self._ran}"]}
            while name not in self.acknowledged:
                if self._stopping.wait(0.2):
                    return
                api = self._gateways[next(turns) % len(self._gateways)].api
                status, answer = api.call("POST", "/v1/jobs", job, key=name, timeout_s=3)
                if status == 201:
                    self.acknowledged[name] = answer["id"]
                elif status not in (None, 503):
                    self.surprises.append(answer)


class Region:
    def __init__(self, folder, stack):
        self.nats = NatsCluster(folder)
        stack.callback(self.nats.kill)
        self.nats.start()
        ports = [server.port for server in self.nats.servers.values()]
        self.front, self.front_of_b = (stack.enter_context(contextlib.closing(Front(ports))) for _ in "ab")
        self.deployment = stack.enter_context(Deployment(folder, replicas=3, silent_after_s=3))
        self.edges = [
            self.deployment.edge(self.front.url, "a"),
            self.deployment.edge(self.front_of_b.url, "b"),
        ]
        self.gateways = [self.deployment.gateway(self.front.url) for _ in range(2)]

    def leader(self):
        return eventually(lambda: next((gateway for gateway in self.gateways if gateway.api.leads()), None))

    def other(self, gateway):
        return next(other for other in self.gateways if other is not gateway)

    def state_of_b(self):
        return self.gateways[0].api.get("/v1/region")["clusters"][1]["state"]


@pytest.fixture
def region(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Region(tmp_path, stack)


def kill_the_leader(region, load):
    leader = region.leader()
    leader.kill()
    eventually(region.other(leader).api.leads)
    load.wait_for_progress()
    region.gateways[region.gateways.index(leader)] = region.deployment.gateway(region.front.url)


def pause_the_leader(region, load):
    leader = region.leader()
    leader.send_signal(signal.SIGSTOP)
    eventually(region.other(leader).api.leads)
    load.wait_for_progress()
    leader.send_signal(signal.SIGCONT)
    eventually(lambda: "so this one follows" in leader.log.read_text())


def kill_the_streams_leader(region, load):
    region.nats.stream_leader(STREAM).kill()


def cut_an_edge_off(region, load):
    region.front_of_b.is_cut = True
    eventually(lambda: region.state_of_b() == "silent")
    load.wait_for_progress()
    region.front_of_b.is_cut = False
    eventually(lambda: region.state_of_b() == "ready")


def all_jobs(api):
    jobs, cursor = [], ""
    while cursor is not None:
        page = api.get(f"/v1/jobs?limit=1000&cursor={cursor}")
        jobs, cursor = jobs + page["jobs"], page["next"]
    return jobs


def test_outages_lose_no_job_run_none_twice_and_stop_none(region, tmp_path, request):
    ran, pids, api = tmp_path / "ran", tmp_path / "pids", region.gateways[1].api
    ran.touch()
    pids.touch()
    command = ["sh", "-c", f"echo $$ >> {pids}; exec sleep 900"]
    steady = [api.submit(f"steady-{hall}", clusters=[hall], command=command) for hall in "ab"]
    runs = [api.wait_for(job, "running")["runs"] for job in steady]
    eventually(lambda: len(pids.read_text().split()) == 2)
    workers = [psutil.Process(int(pid)) for pid in pids.read_text().split()]

    load = Load(region.gateways, ran)
    request.addfinalizer(load.stop)
    for outage in (kill_the_leader, pause_the_leader, cut_an_edge_off, kill_the_streams_leader):
        load.wait_for_progress()
        outage(region, load)
    load.wait_for_progress()
    load.stop()

    api = region.leader().api
    eventually(
        lambda: all(
            job["state"] in ("succeeded", "failed") for job in all_jobs(api) if job["id"] not in steady
        )
    )
    short = [job for job in all_jobs(api) if job["id"] not in steady]
    assert load.surprises == []
    assert load.acknowledged.items() <= {(job["name"], job["id"]) for job in short}
    assert {(job["state"], len(job["runs"])) for job in short} == {("succeeded", 1)}
    assert Counter(ran.read_text().split()) == Counter({job["name"] for job in short})
    assert len({job["name"] for job in short}) == len(short)
    assert [api.wait_for(job, "running")["runs"] for job in steady] == runs
    assert pids.read_text().split() == [str(worker.pid) for worker in workers if not is_gone(worker)]

    assert [process.poll() for process in (*region.gateways, *region.edges)] == [None] * 4
    eventually(lambda: all_jobs(region.gateways[0].api) == all_jobs(region.gateways[1].api))
    lines = api.export()
    assert verify(lines).sequence == len(lines)
    epochs = [line["body"]["epoch"] for line in map(json.loads, lines) if "hash" in line]
    assert epochs == sorted(epochs)
    assert epochs[-1] >= 3

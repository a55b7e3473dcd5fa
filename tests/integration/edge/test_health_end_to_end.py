"""`spanloom up`, a real Prometheus, and an exporter that the test serves."""

import contextlib
import copy
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.health import DBE, Exporter, dcgm
from tests.support.nats import free_port
from tests.support.prometheus import prometheus
from tests.support.up import TWO_HALLS, User, eventually


def metrics(broken=None, working_ports=8):
    gpus = (dcgm(node, {3: {DBE: 1}} if node == broken else None, gpus=8) for node in ("a0", "a1"))
    links = (f'port_gbps{{peer="b",port="{port}"}} {100 * (port < working_ports)}\n' for port in range(8))
    return "".join((*gpus, *links))


@pytest.fixture(scope="module")
def exporter():
    with Exporter(metrics()) as exporter:
        yield exporter


@pytest.fixture(scope="module")
def region(exporter, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with prometheus(home, exporter.address) as url:
        document = copy.deepcopy(TWO_HALLS)
        document["clusters"][0]["telemetry"] = {
            "prometheus": {"url": url, "scrape_every_s": 1},
            "sources": [{"series": '{site="west"}'}],
            "links": {"b": {"capacity_gbps": 'sum(port_gbps{peer="b"})'}},
            "every_s": 0.2,
            "collect_every_s": 3600,  # so a crash waits for as long as a test needs
            "rules": {"recover_s": 0},
        }
        user = User(home)
        try:
            user.up(user.write("region.json", document), "--data", home / "data")
            yield user
        finally:
            user.close()


@pytest.fixture
def user(region, exporter):
    exporter.text = metrics()
    eventually(lambda: is_well(region))
    yield region
    for job in region.json("jobs")["jobs"]:
        if job["state"] not in ("cancelled", "failed"):
            region.run("cancel", job["id"])
            region.wait_for(job["id"], "cancelled")


def is_well(user):
    health = user.json("health")
    return not (health["devices"] or health["links"] or health["unanswered"])


def second_run(user, job):
    return eventually(lambda: len(runs := user.json("why", job)["job"]["runs"]) == 2 and runs)


def test_a_double_bit_error_moves_a_running_job(user, exporter):
    job = user.submit(name="train", gpus=8, clusters=["a"])["id"]
    node = user.wait_for(job, "running")["runs"][0]["workers"][0]["node"]
    exporter.text = metrics(broken=node)
    first, second = second_run(user, job)
    assert first["ended_by"] == "fault"
    assert {node, second["workers"][0]["node"]} == {"a0", "a1"}
    (device,) = user.json("health")["devices"]
    assert (device["node"], device["gpu"], device["health"]) == (node, 3, "faulty")
    assert device["reasons"] == ["uncorrected_errors: 1 since the driver was loaded"]
    assert (device["jobs"], device["moved"]) == ([], ["train"])


def test_a_crash_costs_no_retry_when_its_gpus_fault_reaches_the_metrics_only_later(user, exporter):
    command = ["sh", "-c", "test $SPANLOOM_ATTEMPT != 1 && exec sleep 300"]
    job = user.submit(name="crash", gpus=8, clusters=["a"], command=command)["id"]
    eventually(lambda: (user.json("why", job)["job"]["reason"] or {}).get("code") == "awaiting_verdict")
    exporter.text = metrics(broken=user.json("why", job)["job"]["runs"][0]["workers"][0]["node"])
    first, _ = second_run(user, job)
    assert (first["ended_by"], first["reason"]["code"]) == ("fault", "hardware_fault")


def test_a_crash_where_nothing_is_measured_fails_the_job_with_no_wait(user):
    job = user.submit(name="bug", gpus=8, clusters=["b"], command=["false"])["id"]
    assert user.wait_for(job, "failed")["reason"]["message"] == "in b: worker 0 exited with code 1"


def test_a_falling_link_counter_stops_new_spanning_jobs(user, exporter):
    exporter.text = metrics(working_ports=2)
    (link,) = eventually(lambda: user.json("health")["links"])
    assert (link["usable_gbps"], link["reasons"]) == (200, ["a reports 200 of 800 Gb/s working"])
    wide = user.submit(name="wide", gpus=32, spine_gbps=300)["id"]
    assert not user.json("plan", user.write("wide.json", {"name": "w", "gpus": 32, "spine_gbps": 300}))[
        "fits"
    ]
    waiting = user.json("why", wide)["job"]
    assert (waiting["state"], waiting["runs"]) == ("queued", [])
    exporter.text = metrics()
    assert user.wait_for(wide, "running")["runs"][0]["spine"] == [{"between": ["a", "b"], "gbps": 300}]


def test_a_user_injects_faults_and_undoes_them(user):
    job = user.submit(name="wide", gpus=32, spine_gbps=300)["id"]
    user.wait_for(job, "running")
    user.run("inject", "--spine", "b", "a", "--gbps", 400)
    user.run("inject", "b1", "--gpu", 0, "--health", "throttled")
    health = eventually(lambda: (view := user.json("health"))["devices"] and view)
    assert [(each["node"], each["gpu"], each["reasons"], each["jobs"]) for each in health["devices"]] == [
        ("b1", 0, ["injected: by admin"], ["wide"])
    ]
    assert [(link["usable_gbps"], link["jobs"]) for link in health["links"]] == [(400, ["wide"])]
    assert "400 of 800 Gb/s working" in user.run("health").stdout
    user.run("repair", "b1")
    user.run("repair", "--spine", "a", "b")
    eventually(lambda: is_well(user))


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["a7"], 1, "unknown node 'a7'; the nearest is"),
        (["a0", "--gpu", 8], 1, "has 8 GPUs"),
        (["a0", "--nic", "mlx5_0"], 1, "unknown NIC"),
        (["--spine", "a", "a", "--gbps", 1], 1, "no link to a"),
        (["--spine", "a", "b"], 2, "needs `gbps`"),
    ],
)
def test_a_fault_on_nothing_is_refused(region, arguments, status, complaint):
    assert complaint in region.run("inject", *arguments, status=status).stderr


def test_a_restart_clears_the_gpu_that_was_repaired_meanwhile_and_no_other(tmp_path):
    def unhealthy_gpus():
        return user.json("status")["clusters"][0]["pools"][0]["unhealthy_gpus"]

    user, document = User(tmp_path), copy.deepcopy(TWO_HALLS)
    with Exporter(dcgm("a0", {0: {DBE: 1}, 1: {DBE: 1}})) as exporter, contextlib.closing(user):
        telemetry = {"sources": [{"url": exporter.url}], "every_s": 0.2, "rules": {"recover_s": 0}}
        document["clusters"][0]["telemetry"] = telemetry
        arguments = user.write("region.json", document), "--data", tmp_path / "data"
        first = user.up(*arguments)
        eventually(lambda: unhealthy_gpus() == 2)
        first.terminate()
        first.wait()
        exporter.text = dcgm("a0", {1: {DBE: 1}})
        user.up(*arguments)
        eventually(lambda: unhealthy_gpus() == 1)
        export = user.run("audit", "export").stdout
    assert export.count('"health":"healthy"') == 1


def test_a_crash_on_sound_hardware_fails_the_job_once_a_newer_reading_is_in(tmp_path):
    user, document = User(tmp_path), copy.deepcopy(TWO_HALLS)
    with Exporter(metrics()) as exporter, contextlib.closing(user):
        telemetry = {
            "sources": [{"url": exporter.url}],
            "every_s": 0.2,
            "collect_every_s": 1,
            "timeout_s": 300,
        }
        document["clusters"][0]["telemetry"] = telemetry
        user.up(user.write("region.json", document), "--data", tmp_path / "data")
        eventually(lambda: is_well(user))
        command = ["sh", "-c", "test $NODE_RANK != 1 && exec sleep 300"]
        record = user.wait_for(user.submit(name="bug", gpus=32, command=command)["id"], "failed")
    assert record["reason"]["message"].endswith("worker 1 exited with code 1")


def test_failed_reads_are_in_the_metrics(tmp_path):
    def failures():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = (sample for family in families for sample in family.samples if sample.value)
        return [each.labels for each in samples if each.name == "spanloom_telemetry_failures_total"]

    port, document = free_port(), copy.deepcopy(TWO_HALLS)
    document["clusters"][0]["telemetry"] = {"sources": [{"file": "missing.prom"}]}
    with contextlib.closing(User(tmp_path)) as user:
        user.up(user.write("region.json", document), "--data", tmp_path / "data", port=port)
        assert eventually(failures) == [{"cluster": "a", "source": "sources[0]", "kind": "unreachable"}]

"""The metrics, the alert rules and the dashboard, against a real gateway and a real Prometheus."""

import json
import re
import shutil
import urllib.parse
import urllib.request

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from spanloom import Client
from tests.support.nats import free_port
from tests.support.prometheus import prometheus, promtool
from tests.support.running_gateway import RunningGateway
from tests.support.running_gateway import eventually as in_time
from tests.support.up import PATIENCE_S, REPOSITORY, TWO_HALLS, User, eventually

MONITORING = REPOSITORY / "deploy/monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
RULES = [
    rule for g in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"] for rule in g["rules"]
]


def samples_in(text):
    """By name and the labels' values, in the order of the labels' names."""
    families = text_string_to_metric_families(text)
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *(s.labels[key] for key in sorted(s.labels))): s.value for s in samples}


@pytest.fixture(scope="module")
def region(tmp_path_factory):
    """Two halls of 16 GPUs. A job has been evicted, one spans, one breaks a node, and two wait."""
    user, port = User(tmp_path_factory.mktemp("home")), free_port()
    tenants = [{"name": "secret-lab", "floor": {"gpus": 8}, "ceiling": {"gpus": 32}}]
    network = {"torus": {"shape": [2], "link_gbps": 400}}
    clusters = [cluster | {"network": network} for cluster in TWO_HALLS["clusters"]]
    try:
        user.up(
            user.write("region.json", TWO_HALLS | {"tenants": tenants, "clusters": clusters}),
            "--data",
            "data",
            port=port,
        )
        client = Client(f"http://127.0.0.1:{port}", (user.home / "data/admin.token").read_text())
        for job in (
            {"name": "victim", "gpus": 32, "checkpoint_grace_s": 0},
            {"name": "wide", "gpus": 24, "priority": 2, "spine_gbps": 200},
            {"name": "small", "gpus": 3, "priority": 1},
        ):
            assert client.wait(client.submit(job), "running", timeout_s=PATIENCE_S).state == "running"
        client.submit({"name": "late", "gpus": 16})
        yield client, port, user.home
    finally:
        user.close()


def scrape(region, path):
    return region[0].call("GET", path, bytes).decode()


def test_the_metrics_tell_what_happened(region):
    samples = samples_in(scrape(region, "/metrics") + scrape(region, "/v1/metrics"))

    def total(name):
        return sum(value for key, value in samples.items() if key[0] == f"spanloom_{name}")

    assert [total(name) for name in ("gpus", "used_gpus", "free_gpus", "scattered_gpus")] == [32, 27, 5, 5]
    assert (total("waiting_gpus"), total("wait_seconds_count"), total("runs_ended_total")) == (48, 3, 1)
    assert samples["spanloom_released_gpus_total", "preempted"] == 32
    assert samples["spanloom_longest_wait_seconds", "batch"] > 0
    assert samples["spanloom_longest_wait_seconds", "critical"] == 0
    assert samples["spanloom_spine_capacity_bytes_per_second", "a", "b"] == 800e9 / 8
    assert samples["spanloom_spine_reserved_bytes_per_second", "a", "b"] == 200e9 / 8
    assert 0 < samples["spanloom_spine_modelled_bytes_per_second", "b", "a"] <= 200e9 / 8
    assert total("link_max_load_ratio") >= total("link_mean_load_ratio") > 0
    held = [
        samples[f"spanloom_tenant_{name}", "gpus", "secret-lab"] for name in ("used", "floor", "borrowed")
    ]
    assert held == [27, 8, 19]
    assert samples["spanloom_tenant_waiting_jobs", "secret-lab"] == 2


def test_the_open_metrics_name_no_tenant_or_job(region):
    assert not re.search("secret-lab|victim", scrape(region, "/metrics"))


def test_promtool_accepts_the_metrics_the_rules_and_the_example(region, tmp_path):
    for path in ("/metrics", "/v1/metrics"):
        promtool("check", "metrics", given=scrape(region, path))
    shutil.copytree(MONITORING, tmp_path, dirs_exist_ok=True)
    (tmp_path / "auditor.token").write_text("a-token")
    promtool("check", "config", tmp_path / "prometheus.yaml")  # and the rules that it names


def test_every_metric_that_is_named_exists_and_every_one_is_in_the_manual(region):
    served = set(
        re.findall(r"# TYPE (spanloom_\w+)", scrape(region, "/metrics") + scrape(region, "/v1/metrics"))
    )
    served = {name for name in served if not name.endswith("_created")}
    users = json.dumps([DASHBOARD, [rule["expr"] for rule in RULES]])
    assert {name.removesuffix("_bucket") for name in re.findall(r"spanloom_\w+", users)} <= served
    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    assert set(re.findall(r"`(spanloom_\w+)", manual)) == served
    assert set(re.findall(r"`(Spanloom\w+)`", manual)) == {rule["alert"] for rule in RULES}


def test_every_panel_of_the_dashboard_has_data(region, tmp_path):
    _, port, home = region
    target = f"127.0.0.1:{port}"
    tenants = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())["scrape_configs"][1]
    tenants["static_configs"] = [{"targets": [target]}]
    tenants["authorization"]["credentials_file"] = str(home / "data/admin.token")
    variables = {"$job": "all", "$tenants": tenants["job_name"], "$__rate_interval": "1m"}

    def has_data(url, query):
        filled = re.sub(r"\$\w+", lambda found: variables[found[0]], query)
        with urllib.request.urlopen(f"{url}/api/v1/query?query={urllib.parse.quote(filled)}") as reply:
            return json.load(reply)["data"]["result"]

    def is_scraped(url):
        try:
            return all(has_data(url, f'rate(up{{job="{job}"}}[1m])') for job in ("$job", "$tenants"))
        except OSError:
            return False

    with prometheus(tmp_path, target, tenants) as url:
        eventually(lambda: is_scraped(url))
        assert [query for query in QUERIES if not has_data(url, query)] == []


async def test_a_gateway_that_has_lost_the_log_says_so_and_claims_no_lag(nats_server):
    async with RunningGateway(nats_server.url) as gateway:

        async def of_log():
            samples = samples_in((await gateway.get("/metrics")).decode())
            return [samples.get((f"spanloom_log_{name}",)) for name in ("reachable", "lag_records")]

        async def is_lost():
            return await of_log() == [0, None]

        assert await of_log() == [1, 0]
        nats_server.kill()
        await in_time(is_lost)

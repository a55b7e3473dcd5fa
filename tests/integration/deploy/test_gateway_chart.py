"""What the gateway's chart renders, given to the real NATS server and the real gateway."""

import asyncio
import base64
import contextlib
import itertools
import json
import re
import subprocess

import nats
import pytest

from spanloom_edge.backends.kubernetes.doctor.connection import check_nats
from spanloom_schemas.parsing.documents import load_document
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.wire.subjects import Subjects
from tests.support.certificates import certificate
from tests.support.charts import (
    DEPLOY,
    HelmError,
    arguments_of,
    nats_server_of,
    render,
    secret_text,
    variables_of,
)
from tests.support.nats import free_port, nats_binary
from tests.support.up import TWO_HALLS, eventually

CHART = "spanloom-gateway"
CREDENTIALS = ("Secret", f"{CHART}-credentials")
GATEWAYS = ("StatefulSet", CHART)
INSIDE = f"{CHART}-nats.spanloom.svc:4222"


@contextlib.contextmanager
def nats_pods(objects, folder):
    """The StatefulSet's servers, moved to loopback. Yields their addresses."""
    count = objects["StatefulSet", f"{CHART}-nats"]["spec"]["replicas"]
    addresses, routes = ([f"127.0.0.1:{free_port()}" for _ in range(count)] for _ in range(2))
    with contextlib.ExitStack() as stack:
        for pod in range(count):
            text = json.dumps(nats_server_of(objects, f"nats-{pod}"))
            for old, new in {
                "0.0.0.0:4222": addresses[pod],
                "0.0.0.0:6222": routes[pod],
                "0.0.0.0:8222": f"127.0.0.1:{free_port()}",
                "store_dir: /data": f"store_dir: {folder}/data-{pod}",
                "/etc/nats-tls": str(folder),
                "/etc/nats-routes/ca.crt": f"{folder}/tls.crt",
                "/etc/nats-routes": str(folder),
                **{f"{CHART}-nats-{n}.{CHART}-nats-routes:6222": routes[n] for n in range(count)},
            }.items():
                text = text.replace(old, new)
            assert "0.0.0.0" not in text
            assert "-nats-routes" not in text
            text, variables = json.loads(text)
            (config := folder / f"nats-{pod}.conf").write_text(text)
            (log := folder / f"nats-{pod}.log").touch()
            command = [nats_binary(), "--config", config, "--log", log]
            server = stack.enter_context(subprocess.Popen(command, env=variables))
            stack.callback(server.kill)
        ready = "metadata leader" if count > 1 else "Server is ready"
        # A server that joins after the election never logs its result.
        eventually(lambda: any(ready in log.read_text() for log in folder.glob("nats-*.log")))
        yield addresses


def edge_url(objects, cluster, address):
    return secret_text(objects["Secret", f"{CHART}-edge-{cluster}-nats"], "url").replace(INSIDE, address)


def gateway_url(objects, workload, address):
    return variables_of(objects, workload)["SPANLOOM_NATS_URL"].replace(INSIDE, address)


def start_gateway(user, objects, address):
    volumes = objects[GATEWAYS]["spec"]["template"]["spec"]["volumes"]
    (secret,) = (volume["secret"]["secretName"] for volume in volumes if volume["name"] == "token")
    port, token = free_port(), secret_text(objects["Secret", secret], "token")
    (user.home / "region.yaml").write_text(objects["ConfigMap", CHART]["data"]["region.yaml"])
    (user.home / "token").write_text(token)
    user.env |= {"SPANLOOM_URL": f"http://127.0.0.1:{port}", "SPANLOOM_TOKEN": token}
    user.env["SPANLOOM_NATS_URL"] = gateway_url(objects, objects[GATEWAYS], address)
    folders = dict.fromkeys(("/etc/spanloom-token/", "/etc/spanloom/", "/var/lib/spanloom/"), "")
    gateway = user.start(*arguments_of(objects[GATEWAYS], folders | {"0.0.0.0": "127.0.0.1", "7420": port}))
    said = ""
    while "leading region" not in said:
        line = gateway.stderr.readline()
        assert line, said
        said += line


def test_the_default_is_three_synced_servers_whose_configuration_is_valid(tmp_path):
    objects = render(CHART, {}, f"--set-file=region={DEPLOY / 'kind/region.yaml'}")
    routes = objects["Secret", f"{CHART}-nats-routes-tls"]
    for key in routes["data"]:
        (tmp_path / key).write_text(secret_text(routes, key))
    text, variables = nats_server_of(objects)
    (tmp_path / "nats.conf").write_text(text.replace("/etc/nats-routes", str(tmp_path)))
    subprocess.run([nats_binary(), "-t", "-c", tmp_path / "nats.conf"], env=variables, check=True)
    assert "sync_interval: always" in text
    assert objects["StatefulSet", f"{CHART}-nats"]["spec"]["replicas"] == 3
    assert "--replicas=3" in arguments_of(objects[GATEWAYS], {})


def test_the_routes_certificate_is_good_for_every_server_in_both_directions(tmp_path):
    objects = render(CHART, {"region": TWO_HALLS})
    config, variables = nats_server_of(objects)
    assert "ca_file: /etc/nats-routes/ca.crt" in config
    volumes = objects["StatefulSet", f"{CHART}-nats"]["spec"]["template"]["spec"]["volumes"]
    (name,) = (volume["secret"]["secretName"] for volume in volumes if volume["name"] == "routes")
    for key in ("ca.crt", "tls.crt"):
        (tmp_path / key).write_text(secret_text(objects["Secret", name], key))
    hosts = re.findall(r"@(\S+):6222", " ".join(variables.values()))
    assert len(hosts) == 3
    for host, purpose in itertools.product(hosts, ("sslserver", "sslclient")):
        command = [
            "openssl",
            "verify",
            "-purpose",
            purpose,
            "-verify_hostname",
            host,
            "-CAfile",
            "ca.crt",
            "tls.crt",
        ]
        subprocess.run(command, cwd=tmp_path, check=True)


def test_the_gateways_get_their_variables_and_their_fabric_driver():
    variable = {"name": "SPANLOOM_LOG_LEVEL", "value": "debug"}
    driver = {"url": "https://fabric.example.org", "tokenSecret": "fabric"}
    deployment = render(CHART, {"region": TWO_HALLS, "env": [variable], "fabricDriver": driver})[GATEWAYS]
    pod = deployment["spec"]["template"]["spec"]
    assert variable in pod["containers"][0]["env"]
    assert "--fabric-driver=https://fabric.example.org" in arguments_of(deployment, {})
    assert {"name": "fabric", "secret": {"secretName": "fabric"}} in pod["volumes"]


def test_the_gateways_read_their_webhooks_from_a_secret():
    deployment = render(CHART, {"region": TWO_HALLS, "webhooksSecret": "hooks"})[GATEWAYS]
    pod = deployment["spec"]["template"]["spec"]
    assert "--webhooks=/etc/spanloom-webhooks/webhooks.yaml" in arguments_of(deployment, {})
    assert {"name": "webhooks", "secret": {"secretName": "hooks"}} in pod["volumes"]
    mounts = {mount["name"]: mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}
    assert mounts["webhooks"] == "/etc/spanloom-webhooks"


def test_a_job_spans_two_edges_through_three_servers_with_tls_and_accounts(user, tmp_path):
    objects = render(CHART, {"region": TWO_HALLS, "nats": {"tls": {"secret": "tls", "privateCa": True}}})
    user.env["SSL_CERT_FILE"] = str(certificate(tmp_path))
    with nats_pods(objects, tmp_path) as addresses:
        start_gateway(user, objects, addresses[0])
        for cluster, address in zip("ab", addresses[1:], strict=True):
            user.env["SPANLOOM_NATS_URL"] = edge_url(objects, cluster, address)
            user.start("edge", "region.yaml", "--cluster", cluster, "--data", cluster)
        user.submit(name="wide", gpus=32, command=["sh", "-c", "echo rank $NODE_RANK"])
        user.wait_for("wide", "succeeded")
        assert user.run("logs", "wide", "--worker", 3).stdout == "rank 3\n"
        assert user.json("health")["unanswered"] == []


def test_with_an_existing_secret_every_render_is_the_same_and_the_region_runs(user, tmp_path):
    values = {"region": TWO_HALLS, "credentialsSecret": "ours", "nats": {"tls": {"routesSecret": "routes"}}}
    objects = render(CHART, values)
    assert objects == render(CHART, values)
    assert "Secret" not in {kind for kind, _ in objects}

    # Each begins as a number would.
    ours = {key: f"{key:1>24}" for key in ("token", "gateway", "routes", "edge-a", "edge-b")}
    objects["Secret", "ours"] = {"data": {key: base64.b64encode(text.encode()) for key, text in ours.items()}}
    certificate(tmp_path)
    with nats_pods(objects, tmp_path) as addresses:
        start_gateway(user, objects, addresses[0])
        user.env["SPANLOOM_NATS_URL"] = f"nats://edge-b:{ours['edge-b']}@{addresses[1]}"
        user.start("edge", "region.yaml", "--cluster=b", "--data=b")
        user.submit(name="job", gpus=8, command=["true"])
        user.wait_for("job", "succeeded")


@pytest.mark.parametrize(
    ("size", "in_bytes"), [("20Gi", 20 * 2**30), ("1.5T", 1.5e12), ("500Mi", 500 * 2**20)]
)
async def test_the_stores_limits_follow_the_volumes_size_and_not_what_is_free(tmp_path, size, in_bytes):
    objects = render(CHART, {"region": TWO_HALLS, "nats": {"replicas": 1, "storage": {"size": size}}})
    with nats_pods(objects, tmp_path) as (address,):
        async with await nats.connect(gateway_url(objects, objects[GATEWAYS], address)) as client:
            account = await client.jetstream(timeout=30).account_info()
    assert account.limits.max_storage == pytest.approx(0.8 * in_bytes)
    amount, unit = re.search(r"Max Storage: +(\S+) (\w)B", (tmp_path / "nats-0.log").read_text()).groups()
    assert float(amount) * 1024 ** (2 + "MGT".index(unit)) == pytest.approx(0.9 * in_bytes, rel=0.01)


def test_two_gateways_share_tokens_over_https_with_an_archive_and_an_issuer(user, tmp_path):
    oidc = {"issuer": f"http://127.0.0.1:{free_port()}", "audience": "spanloom", "grants": []}
    values = {"tls": {"secret": "tls"}, "archive": {"claim": "history"}, "oidc": oidc}
    objects = render(CHART, {"region": TWO_HALLS, "nats": {"replicas": 1}} | values)
    deployment, token = objects["Deployment", CHART], secret_text(objects[CREDENTIALS], "token")
    for name, text in (objects["ConfigMap", CHART]["data"] | {"token": token}).items():
        (user.home / name).write_text(text)
    user.env |= {"SPANLOOM_CA_FILE": str(certificate(user.home)), "SPANLOOM_TOKEN": token}
    folders = ("/etc/spanloom-token/", "/etc/spanloom-tls/", "/etc/spanloom/", "/var/lib/spanloom/")
    ports = [free_port() for _ in range(deployment["spec"]["replicas"])]
    with nats_pods(objects, tmp_path) as (address,):
        user.env["SPANLOOM_NATS_URL"] = gateway_url(objects, deployment, address)
        for port in ports:
            local = dict.fromkeys(folders, "") | {"0.0.0.0": "127.0.0.1", "7420": port}
            user.start(*arguments_of(deployment, local))
        first, second = (f"https://127.0.0.1:{port}" for port in ports)
        for user.env["SPANLOOM_URL"] in (first, second):
            eventually(lambda: user.start("whoami").wait() == 0)
        user.env["SPANLOOM_TOKEN"] = user.json("token", "create", "mia", "--member=default")["token"]
        user.env["SPANLOOM_URL"] = first
        assert user.submit(name="j", gpus=8)["submitted_by"] == "mia"


def test_an_edges_credential_reaches_only_its_own_subjects(user, tmp_path):
    objects, subjects = render(CHART, {"region": TWO_HALLS, "nats": {"replicas": 1}}), Subjects("small")

    async def use_edge_a(url):
        async with await nats.connect(url) as client:
            for subject in (subjects.decisions, subjects.observations("b")):
                with pytest.raises(nats.errors.NoRespondersError):
                    await client.request(subject, b"{}", timeout=30)
            assert (
                b"error" in (await client.request(f"$JS.API.STREAM.INFO.{subjects.stream}", timeout=30)).data
            )
            await client.publish(subjects.observations("a"), b"{}", reply=subjects.decisions)
            return await client.request(subjects.observations("a"), b"{}", timeout=30)

    with nats_pods(objects, tmp_path) as (address,):
        start_gateway(user, objects, address)
        before = user.json("audit", "head")["sequence"]
        stored = asyncio.run(use_edge_a(edge_url(objects, "a", address)))
        # Its two observations, and no acknowledgement among the decisions.
        assert json.loads(stored.data)["seq"] == before + 2

        edge = user.write("edge.json", {"region": "small", "cluster": "a", "advertise": {"address": "edge"}})
        config = load_document(user.home / edge, EdgeConfig)
        for url, verdict, words in (
            (edge_url(objects, "a", address), "ok", "answers"),
            (edge_url(objects, "b", address), "failed", "no region's log stores"),
            (f"nats://edge-a:mistyped@{address}", "failed", "Authorization"),
            ("edge-a:mistyped", "failed", "cannot be read"),
        ):
            (finding,) = asyncio.run(check_nats(url, config))
            assert (finding.verdict, words in finding.message, "mistyped" in str(finding)) == (
                verdict,
                True,
                False,
            )
        # The doctor's checks added nothing to the log.
        assert json.loads(asyncio.run(use_edge_a(edge_url(objects, "a", address))).data)["seq"] == before + 4


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"region": None}, "region"),
        ({"region": "region: west"}, "needs `region` and `clusters`"),
        ({"region": {"region": "w", "clusters": [{"name": "a.>"}]}}, "is not a name"),
        ({"nats": {"image": {"tag": "2.10.26-alpine"}}}, "2.10.27 or newer"),
        ({"nats": {"image": {"tag": "latest"}}}, "2.10.27 or newer"),
        ({"nats": {"replicas": 2}}, "replicas"),
        ({"nats": {"service": {"type": "LoadBalancer"}}}, "without TLS"),
        ({"credentials": {"token": "short"}}, "token"),
        ({"credentials": {"token": "t" * 16}, "credentialsSecret": "ours"}, "not both"),
        ({"credentialsSecret": f"{CHART}-credentials"}, "Helm would delete"),
        ({"region": {"region": "w", "clusters": [{"name": "a-1"}, {"name": "A_1"}]}}, "a-1 and A_1"),
        ({"nats": {"storage": {"size": "20 GB"}}}, "size"),
        ({"replicas": 0}, "replicas"),
        ({"service": {"type": "NodePort"}}, "without TLS"),
        ({"oidc": {"issuer": "https://id.example.org"}}, "audience"),
    ],
)
def test_unsafe_or_mistaken_values_are_refused(values, cause):
    with pytest.raises(HelmError, match=cause):
        render(CHART, {"region": TWO_HALLS} | values)

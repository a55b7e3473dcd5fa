"""Follows the tutorial and the how-to pages, and checks that the commands print what the pages show."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import kube_nodes
from tests.support.charts import render, secret_text
from tests.support.kube import control_planes, kubectl, programs
from tests.support.manual import GUIDES, PAGES, commands, steps
from tests.support.up import PATIENCE_S, REPOSITORY, User, eventually

pytestmark = pytest.mark.xdist_group("guides")

INSTALL = "docs/how-to/install.md"
ENDED = ("succeeded", "failed", "cancelled")
# The `reader` fixture does what these do.
SET_UP = ("make run", ". .venv/bin/activate")
# The install page names these as left out.
NEEDS_PODS = r"^docker |^kubectl .* (exec|port-forward) |^spanloom (status|submit)"
# A reader who is too quick just types these again.
ONLY_LOOKS = r"spanloom (logs|show|why|queue|tenants)\b"
VARYING = {
    r", after a wait of [^:]*| \([\d.]+ GPU-hours\)": "",
    r"\d+:[0-9a-f]{64}|\b[0-9a-f]{12}\b": "ID",
    r"\d{4}-\d\d-\d\d[ T][\d:]+( UTC|Z)": "TIME",
    r"(under )?\b\d+[hms]( ?\d+[ms])?\b": "LENGTH",
    r"(?<=step[ -])\d+|\b\d+\.\d+(e-\d+)?(?![\d%])|\b\de-\d+": "NUMBER",
    r" +": " ",
}


def shows(shown, printed):
    """Says whether the shown lines are among the printed ones, in order, but for what varies."""
    for pattern, name in VARYING.items():
        shown, printed = re.sub(pattern, name, shown), re.sub(pattern, name, printed)
    lines = iter(printed.splitlines())
    return all(line in lines for line in shown.splitlines() if line not in ("", "..."))


def checkout(home):
    """Returns a user whose home looks like the top of a checkout, with its environment activated."""
    user = User(home)
    for folder in ("deploy", "gateway"):
        (home / folder).symlink_to(REPOSITORY / folder)
    (home / ".venv").symlink_to(sys.prefix)
    user.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{user.env['PATH']}"
    return user


def shell(user, script):
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=user.home,
        env=user.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_S,
    )
    assert done.returncode == 0, f"{script}\n{done.stdout}"
    return done.stdout


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """One region serves every page, as it does for a reader, so each page must leave it fit for the next."""
    user = checkout(tmp_path_factory.mktemp("reader"))
    user.up()
    user.run("submit", "--gpus", 8, "--gpu-model", "B200", "--wait", "--", "sleep", 1)  # something to bill
    yield user
    user.close()


@pytest.mark.parametrize("page", [page for page in GUIDES if page != INSTALL])
def test_a_page_prints_what_it_shows(reader, page):
    for typed, shown in steps(page):
        printed = [shell(reader, command) for command in typed if command not in SET_UP]
        for _ in range(40 if re.match(ONLY_LOOKS, typed[-1]) else 0):
            if shows(shown, "".join(printed)):
                break
            printed[-1] = shell(reader, typed[-1])
        assert shows(shown, "".join(printed)), "\n".join((*typed, *printed))
    eventually(lambda: all(job["state"] in ENDED for job in reader.json("jobs")["jobs"]), patience_s=20)


def test_the_check_of_output_can_fail():
    assert shows("a (0123456789ab): 5s\n...\nstep 4", "a (ba9876543210): under 1s\nb\nstep 17")
    assert not shows("a: running", "a: queued")
    assert not shows("8 GPUs", "16 GPUs")
    assert not shows("a\nb", "b\na")


def test_the_install_page_installs_both_charts(tmp_path):
    user = checkout(tmp_path)
    with control_planes(tmp_path, ("hub", "hall-a"), schedulers=False) as planes:
        hub, hall = planes["hub"].api, planes["hall-a"].api
        for name in ("gpu-1", "gpu-2"):
            hall.call("POST", "/api/v1/nodes", kube_nodes.node(name) | {"spec": {}})
        user.env["KUBECONFIG"] = os.pathsep.join(str(named_context(plane)) for plane in planes.values())
        user.env["PATH"] = os.pathsep.join((str(kubectl().parent), str(programs()), user.env["PATH"]))

        script = [command for command in commands(INSTALL) if not re.search(NEEDS_PODS, command)]
        # What cannot be entered or forwarded to must at least exist.
        script += [
            f"{found[1]} get {found[2]}"
            for command in commands(INSTALL)
            if (found := re.match(r"(kubectl .*) (?:exec|port-forward) (\S+)", command))
        ]
        printed = shell(user, "\n".join((*script, 'echo "token=$SPANLOOM_TOKEN"')))

        secrets = "/api/v1/namespaces/spanloom/secrets"
        token = secret_text(hub.call("GET", f"{secrets}/spanloom-gateway-credentials"), "token")
        assert f"token={token}\n" in printed
        assert re.search(r"gpu-1, gpu-2 .* H100 +8 ", printed)
        nats = hall.call("GET", f"{secrets}/spanloom-nats")
        assert re.fullmatch(r"tls://edge-hall-a:\S+@nats\.example\.org:4222", secret_text(nats, "url"))
        assert secret_text(nats, "ca.crt") == (tmp_path / "tls.crt").read_text()
        edge = hall.call("GET", "/api/v1/namespaces/spanloom/configmaps/spanloom-edge")["data"]["edge.yaml"]
    assert yaml.safe_load(edge)["mode"] == "active"
    (tmp_path / "edge.yaml").write_text(edge)
    assert user.json("discover", "cluster.json")["closed"].keys() == {"gpu-1", "gpu-2"}
    assert user.json("discover", "cluster.json", "--edge", "edge.yaml")["closed"] == {}


def test_the_providers_annotations_reach_the_service():
    annotations = dict(re.findall(r"Put `(\S+): (\S+)`", PAGES[INSTALL]))
    values = {
        "region": {"region": "west", "clusters": [{"name": "hall-a"}]},
        "nats": {"service": {"annotations": annotations}},
    }
    service = render("spanloom-gateway", values)["Service", "spanloom-gateway-nats"]
    assert (len(annotations), service["metadata"]["annotations"]) == (2, annotations)


def named_context(plane):
    """Writes the plane's kubeconfig with its context named after it, and returns the path."""
    path = plane.folder / "named.kubeconfig"
    path.write_text(plane.kubeconfig.read_text().replace('"test"', json.dumps(plane.name)))
    return path

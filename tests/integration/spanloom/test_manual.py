"""Runs the shell commands of the README and docs/, page by page, as a reader with a live region would."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from spanloom.files.region import EXAMPLE_REGION
from tests.support.manual import GUIDES, PAGES, commands
from tests.support.up import PATIENCE_S, REPOSITORY, eventually

# What is not run from here, and why. The options of their `spanloom` parts are checked all the same.
NOT_RUN = {
    r"^(make|pip|\. \.venv)|\bpytest ": "it is what set up and started this test",
    r"^python -m (tests\.benchmarks|spanloom_sim\.faults)": "it takes minutes",
    r"^(docker|kubectl|helm|deploy/kind/up)|--kubeconfig|cluster\.json": "it needs the reader's clusters",
    r"nats://|^spanloom (gateway|edge) ": "it needs the reader's NATS",
    r"^spanloom lost ": "it needs a cluster that is out of reach",
    r"\[--|\b(REGION|DIR)\b": "it is a synopsis",
    r"SPANLOOM_CHECKPOINT_URL|^\./save": "it belongs inside a worker",
}


def runnable(page):
    return [each for each in commands(page) if not any(re.search(rule, each) for rule in NOT_RUN)]


class Reader:
    """Has a copy of the examples, and starts the example region unless the page starts its own."""

    def __init__(self, user):
        self._user = user
        self._printed = ""
        for folder in ("deploy", "docs/examples"):
            shutil.copytree(REPOSITORY / folder, user.home / folder)
        tenants = [{"name": "default"}, {"name": "research", "children": [{"name": "llm"}]}]
        user.write("region.yaml", yaml.safe_load(EXAMPLE_REGION.read_text()) | {"tenants": tenants})
        user.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{user.env['PATH']}"

    def up(self, *arguments):
        welcome = json.loads(self._user.up(*arguments, "--json").welcome)
        token = Path(welcome["token_file"]).read_text().strip()
        self._user.env |= {"SPANLOOM_URL": welcome["url"], "SPANLOOM_TOKEN": token, "no_proxy": "*"}

    def type(self, command):
        if command.startswith("cd "):
            self._user.home /= command.removeprefix("cd ")
        elif re.match(r"spanloom up\b", command):
            self.up(*command.removesuffix("&").split()[2:])
        elif re.match(r"spanloom logs .* -f", command):
            self._read_until_it_prints(command)
        else:
            if command.startswith("spanloom token revoke"):  # the page shows a made-up id
                command = f"spanloom token revoke {re.findall(r'(?m)^[0-9a-f]{12}', self._printed)[0]}"
            with self._shell(re.sub(r"^curl ", "curl --fail-with-body ", command)) as shell:
                self._printed, complaint = shell.communicate()
            assert shell.returncode == 0, f"{command}\n{self._printed}{complaint}"

    def _read_until_it_prints(self, command):
        with self._shell(f"exec {command} > followed") as shell:
            try:
                followed = self._user.home / "followed"
                eventually(lambda: followed.exists() and "step" in followed.read_text())
            finally:
                with contextlib.suppress(ProcessLookupError):
                    shell.send_signal(signal.SIGINT)
        followed.unlink()

    def _shell(self, command):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            ["timeout", str(PATIENCE_S), "bash", "-c", command],
            cwd=self._user.home,
            env=self._user.env,
            text=True,
            **pipes,
        )


@pytest.mark.parametrize("page", [page for page in PAGES if page not in GUIDES and runnable(page)])
def test_every_command_succeeds(user, page):
    reader, typed = Reader(user), runnable(page)
    if not any(re.match(r"spanloom up\b", command) for command in typed):
        reader.up("region.yaml")
    for command in typed:
        reader.type(command)

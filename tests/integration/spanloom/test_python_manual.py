"""The examples of docs/api.md, run as a reader would run them."""

import re
import subprocess
import sys

import spanloom
from spanloom.client.routes import Changes, Filters
from tests.support.up import PATIENCE_S, REPOSITORY

MANUAL = (REPOSITORY / "docs/api.md").read_text()


def test_the_examples_run_against_a_local_region_that_they_find_by_themselves(user):
    user.up()
    examples = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))
    command = [sys.executable, "-W", "error", "-c", examples]
    done = subprocess.run(command, env=user.env, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (done.returncode, done.stderr) == (0, "")
    placed, endpoints, refused = done.stdout.splitlines()
    assert placed.startswith("64 workers: ")
    assert len(set(re.findall(r"127\.0\.0\.1:\d+", endpoints))) == 2
    assert refused.startswith("no_such_hardware ")


def test_the_manual_lists_every_method():
    listed = set(re.findall(r"`(\w+)`", MANUAL.partition("| To | Methods |")[2].partition("\n\n")[0]))
    assert listed == {name for name in vars(spanloom.AsyncClient) if name[0] != "_"} - {"aclose"}


def test_help_describes_every_method_and_names_the_keys_that_a_signature_hides():
    methods = {name: method for name, method in vars(spanloom.Client).items() if name[0] != "_"}
    assert [name for name, method in methods.items() if not method.__doc__] == []
    for name, keys in (("jobs", Filters), ("change", Changes)):
        assert set(re.findall(r"`(\w+)`", methods[name].__doc__)) == set(keys.__annotations__)

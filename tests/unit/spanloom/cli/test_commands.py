"""What holds for every command, and the commands that need no server."""

import contextlib
import json
import os
import pty
import re
import select
import shlex
import subprocess
import sys
from pathlib import Path

import click
import jsonschema_rs
import pytest
import yaml
from click.testing import CliRunner

from spanloom.cli import main, output
from spanloom.cli.region import status
from tests.support.up import REPOSITORY
from tests.support.web import serving

FILE_COMMANDS = ["up", "apply", "submit", "plan", "simulate", "inspect", "audit verify", "audit state"]


def leaves(command):
    if not isinstance(command, click.Group):
        return [command]
    return [leaf for name in command.list_commands(None) for leaf in leaves(command.get_command(None, name))]


@pytest.mark.parametrize("command", leaves(main), ids=lambda command: command.name)
def test_every_command_takes_json(command):
    assert any("--json" in parameter.opts for parameter in command.params)


@pytest.mark.parametrize("command", FILE_COMMANDS)
@pytest.mark.parametrize("content", [None, b"", b"\xff\x00\xfe binary", b"key: [unclosed"])
def test_a_bad_file_is_named_with_exit_2(spanloom, command, content):
    if content is not None:
        Path("given.txt").write_bytes(content)
    assert "given.txt" in spanloom(*command.split(), "given.txt", status=2).stderr


def test_a_fault_in_the_program_is_one_line(spanloom, monkeypatch):
    monkeypatch.setattr(status, "connect", lambda: {}["oops"])
    (line,) = spanloom("status", status=1).stderr.splitlines()
    assert "KeyError('oops')" in line


def test_no_command_imports_a_service_or_a_slow_library_until_it_runs():
    script = "import sys, spanloom.cli as c; c.main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    assert "spanloom.cli.access.audit" in loaded
    slow = {"aiohttp", "asyncio", "nats", "rich", "rustworkx", "spanloom_gateway", "spanloom_edge"}
    assert not (slow | {"yaml", "spanloom_schemas.log.records"}) & {*loaded}


@pytest.mark.parametrize(
    "command", ["token create ci --admin --days nan", "slice create lab --gpus 1 --lifetime-s nan"]
)
def test_a_limit_that_is_not_a_number_is_not_taken_for_no_limit(spanloom, command):
    assert "the command line" in spanloom(*command.split(), status=2).stderr


def test_a_name_that_is_not_text_is_no_fault_of_the_program(spanloom):
    with serving(lambda _: (404, b'{"code": "not_found", "detail": "no such cluster"}')) as server:
        environment = {"SPANLOOM_URL": server.url, "SPANLOOM_TOKEN": "t"}
        assert "no such cluster" in CliRunner(env=environment).invoke(main, ["lost", "\udcff"]).stderr


@pytest.mark.parametrize("command", leaves(main), ids=lambda command: command.name)
def test_every_command_has_examples_that_parse(command):
    examples = (command.epilog or "").splitlines()[2:]
    assert examples
    for example in examples:
        _, *words = shlex.split(re.split("[>&]", example)[0])
        named = main
        while isinstance(named, click.Group):
            named = named.get_command(None, words.pop(0))
        assert named is command
        command.make_context("example", words)


def test_a_mistyped_command_gets_the_nearest(spanloom):
    assert "the nearest is 'submit'" in spanloom("sumbit", status=2).stderr


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("job", "deploy/examples/hello.yaml"),
        ("scenario", "deploy/examples/scenario.yaml"),
        ("region", "gateway/spanloom/files/example-region.yaml"),
    ],
)
def test_an_editor_accepts_an_example_and_marks_a_misspelt_key(spanloom, kind, file):
    editor = jsonschema_rs.validator_for(json.loads(spanloom("schema", kind).stdout))
    example = yaml.safe_load((REPOSITORY / file).read_text())
    editor.validate(example)
    assert not editor.is_valid(example | {"nmae": "x"})


def test_a_bar_is_drawn_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(output, "_PROGRESS_DELAY_S", 0)
    monkeypatch.setenv("TERM", "xterm")
    with output.progress("Working", 4) as reach:
        reach(1)
    assert capsys.readouterr().err == ""
    screen, terminal = pty.openpty()
    with (
        os.fdopen(screen, "rb", buffering=0) as shown,
        os.fdopen(terminal, "w") as stderr,
        contextlib.redirect_stderr(stderr),
        output.progress("Working", 4) as reach,
    ):
        reach(1)
        drawn = b""
        while b"25%" not in drawn and select.select([shown], [], [], 60)[0]:
            drawn += shown.read(4096)
    assert b"Working" in drawn
    assert b"25%" in drawn


def test_inspect_reads_a_node(spanloom):
    Path("topo.txt").write_text(
        "\tGPU0\tGPU1\tmlx5_0\tCPU Affinity\tNUMA Affinity\n"
        "GPU0\t X \tNV4\tPIX\t0-7\t0\n"
        "GPU1\tNV4\t X \tSYS\t8-15\t1\n"
        "mlx5_0\tPIX\tSYS\t X \n"
    )
    expected = {"gpus": 2, "islands": [[0, 1]], "numa": [0, 1], "nearest_nics": [["mlx5_0"], ["mlx5_0"]]}
    assert json.loads(spanloom("inspect", "topo.txt", "--json").stdout).items() >= expected.items()
    assert spanloom("inspect", "topo.txt").stdout.splitlines()[-1].split() == [
        "1",
        "0",
        "1",
        "8-15",
        "mlx5_0",
    ]


def test_inspect_reads_a_fabric(spanloom):
    Path("topology.conf").write_text(
        "SwitchName=l0 Nodes=n[0-2]\nSwitchName=l1 Nodes=n[3-4]\nSwitchName=top Switches=l[0-1]\n"
    )
    found = json.loads(spanloom("inspect", "topology.conf", "--json").stdout)
    assert (found["hosts"], found["leaves"]) == (5, 2)
    assert "Hosts: 5" in spanloom("inspect", "topology.conf").stdout


def test_a_table_is_aligned_by_what_the_eye_sees_and_folded_if_it_is_too_wide(monkeypatch, capsys):
    rows = [("日本", 1200, "x"), ("a",), ("b", None, "one two\nthree")]
    output.print_table(("N", "GPUS", "WHY"), rows)
    assert capsys.readouterr().out == "N     GPUS   WHY\n日本  1,200  x\na\nb     -      one two three\n"
    monkeypatch.setattr(output, "_PIPE_WIDTH", 20)
    output.print_table(("N", "GPUS", "WHY"), rows)
    assert capsys.readouterr().out.splitlines()[-2:] == ["b     -      one two", "             three"]

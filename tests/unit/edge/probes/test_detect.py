import random
import re

import msgspec
import pytest

from spanloom_edge.probes.detect import parse_dump, parse_fabric, parse_wiring
from spanloom_edge.probes.fabric.tree import Fabric
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Wiring
from tests.support.dumps import EVERY_FORMAT, NVIDIA_SMI, SLURM_TREE

PROMPTS = ["ann@n1:~$ ", "[root@n1 ~]# ", "(base) $ ", "PS C:\\Users\\ann> ", "bash-5.2# ", "n1% "]
PASTES = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "colours": lambda text: re.sub(r"(?m)^.+$", "\x1b[1;32m\\g<0>\x1b[0m", text),
    "window title": lambda text: "\x1b]0;n1\x07" + text,
    "tab stops": str.expandtabs,
    "one space": lambda text: re.sub("[ \t]+", " ", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "indented": lambda text: re.sub("(?m)^", "    ", text),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "no last newline": str.rstrip,
    "fenced": lambda text: f"Our dump:\n```\n{text}\n```\n",
}


def outcome(text):
    """The dump, or None if it is refused at a line that exists."""
    try:
        return parse_dump(text)
    except InputError as error:
        place = error.place
    assert 1 <= int(place.removeprefix("line ")) <= text.count("\n") + 1
    return None


@pytest.fixture(params=EVERY_FORMAT)
def dump(request):
    return EVERY_FORMAT[request.param]


@pytest.mark.parametrize("paste", PASTES)
def test_the_way_a_dump_was_pasted_changes_nothing(dump, paste):
    assert parse_dump(PASTES[paste](dump)) == parse_dump(dump)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_prompts_above_and_below_change_nothing(dump, prompt):
    assert parse_dump(f"{prompt}LANG=C tool --all\n{dump}\n{prompt}") == parse_dump(dump)


def test_an_empty_dump_is_called_empty():
    with pytest.raises(InputError, match="is empty"):
        parse_dump("\ufeff\r\n")


@pytest.mark.parametrize("text", ["gpus: 8\n", '{"gpus": 8}', "\x00\x01"])
def test_anything_else_is_refused_with_the_known_formats(text):
    with pytest.raises(InputError, match=r"nvidia-smi topo -m.*ibnetdiscover"):
        parse_dump(text)


def test_the_wrong_kind_of_dump_is_refused():
    with pytest.raises(InputError, match="describes a fabric"):
        parse_wiring(SLURM_TREE)
    with pytest.raises(InputError, match="describes one node"):
        parse_fabric(NVIDIA_SMI)


def shortened(text):
    lines = text.splitlines(keepends=True)
    yield from (text[:end] for end in range(len(text)))
    yield from ("".join(lines[:at] + lines[at + 1 :]) for at in range(len(lines)))


# Part of a topology.conf, or of `ibnetdiscover --ports`, can be a whole dump of a smaller fabric.
@pytest.mark.parametrize("name", ["nvidia-smi", "rocm-smi", "rocm-smi-json", "amd-smi", "amd-smi-json"])
def test_a_node_dump_that_lost_its_end_or_a_line_is_refused_or_still_right(name):
    whole = parse_dump(EVERY_FORMAT[name])
    for wiring in filter(None, map(outcome, shortened(EVERY_FORMAT[name]))):
        assert wiring.gpus == whole.gpus
        assert wiring.islands == whole.islands
        assert wiring.numa in (whole.numa, None)
        assert wiring.cpu_lists in (whole.cpu_lists, None)
        assert [nic.distances for nic in wiring.nics] == [nic.distances for nic in whole.nics]
        assert [nic.name for nic in wiring.nics] in ([nic.name for nic in whole.nics], ["NIC0", "NIC1"])


@pytest.mark.parametrize("name", ["nccl", "ib-records"])
def test_a_dump_that_closes_its_own_references_cannot_be_cut_unnoticed(name):
    text = EVERY_FORMAT[name]
    whole = parse_dump(text)
    assert all(outcome(text[:end]) in (whole, None) for end in range(len(text)))


def test_random_damage_gives_an_error_at_a_line_or_a_valid_result(dump):
    rng = random.Random(2)
    scraps = ["", "", "\n", " ", "X", "-1", "9" * 5000, "[", '"', "\\", "=", "<", "\x00", "\u0663", "N/A"]
    for _ in range(400):
        pieces = re.findall(r"\w+|\W", dump)
        for _ in range(rng.randint(1, 3)):
            pieces[rng.randrange(len(pieces))] = rng.choice(rng.choice([scraps, pieces]))
        result = outcome("".join(pieces))
        if isinstance(result, Wiring):
            assert msgspec.json.decode(msgspec.json.encode(result), type=Wiring) == result
        elif isinstance(result, Fabric):
            assert {len(path) for path in result.paths.values()} == {len(result.levels)}

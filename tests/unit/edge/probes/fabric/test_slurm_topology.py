import random

import pytest

from spanloom_edge.probes.detect import parse_fabric
from spanloom_edge.probes.fabric.tree import Fabric
from spanloom_schemas.errors import InputError
from tests.support.dumps import SLURM_BLOCKS, SLURM_TREE


def test_a_tree_loses_the_root_that_holds_everything():
    paths = {f"n0{n}": (f"row{n // 4}", f"leaf{n // 2}") for n in range(8)}
    assert parse_fabric(SLURM_TREE) == Fabric(("block", "rack"), paths, leaves=4, notes=())


def test_blocks_are_one_level():
    paths = {"e1": ("east",), "e2": ("east",), "w1": ("west",), "w2": ("west",)}
    assert parse_fabric(SLURM_BLOCKS) == Fabric(("block",), paths, leaves=2, notes=())


def test_one_switch_gives_no_levels():
    assert parse_fabric("SwitchName=s Nodes=a") == Fabric((), {"a": ()}, leaves=1, notes=())


def test_slurms_freedoms_of_spelling_change_nothing():
    spelt = SLURM_TREE.replace("SwitchName=", "  switchNAME = ").replace("Nodes=n[00-01]", 'NODES="n[00-01]"')
    spelt = spelt.replace("\tSwitches=row", " \\ # goes on\n LinkSpeed=9\\\n Switches=row")
    spelt = spelt.replace("n[02-03]", "n02,\\\n   n03 # Nodes=n99")
    assert parse_fabric(spelt) == parse_fabric(SLURM_TREE)


def test_scontrols_repeated_hosts_do_not_make_a_leaf():
    shown = SLURM_TREE.replace("Switches=row", "Level=2 Nodes=n[00-07] Switches=row")
    assert parse_fabric(shown) == parse_fabric(SLURM_TREE)


def test_separate_roots_and_uneven_depth_still_give_whole_paths():
    fabric = parse_fabric(
        SLURM_TREE.replace("row[0-1]", "row[0-1],near")
        + "SwitchName=near Nodes=x\nSwitchName=apart Nodes=y\nSwitchName=spare\n"
    )
    assert fabric.levels == ("tier3", "block", "rack")
    assert [fabric.paths[host] for host in ("n00", "x", "y")] == [
        ("top", "row0", "leaf0"),
        ("top", "near", "near"),
        ("apart", "apart", "apart"),
    ]
    assert [note.rpartition(": ")[2] for note in fabric.notes] == ["spare.", "near.", "apart, top."]


def test_a_cycle_is_broken_where_it_leads_away_from_the_hosts():
    fabric = parse_fabric(SLURM_TREE.replace("leaf[0-1]", "leaf[0-1],top,row0"))
    assert fabric.paths == parse_fabric(SLURM_TREE).paths
    assert "row0 over row0, row0 over top." in fabric.notes[0]


def test_a_host_under_two_leaves_joins_one_and_merges_no_racks():
    fabric = parse_fabric("SwitchName=a Nodes=n[1-4]\nSwitchName=b Nodes=n[4-6]\n")
    assert [path for (path,) in fabric.paths.values()] == list("aaaabb")
    assert all(note.endswith(": n4.") for note in fabric.notes[:2])


def test_spines_over_the_same_leaves_are_one_domain():
    fabric = parse_fabric(SLURM_TREE + "SwitchName=row0b Switches=leaf[0-1]\n")
    assert fabric.paths["n00"] == ("row0+1", "leaf0")


def test_any_tangle_of_switches_gives_a_tree_whatever_the_order_of_lines():
    rng = random.Random(1)
    for _ in range(300):
        hosts = [rng.sample(range(12), 2) for _ in range(5)]
        lines = [f"SwitchName=s{at} Nodes=n[{a},{b}]" for at, (a, b) in enumerate(hosts)]
        lines += [
            f"SwitchName=s{at} Switches=s[{rng.randrange(11)},{rng.randrange(11)}]" for at in range(5, 11)
        ]
        fabric = parse_fabric("\n".join(lines))
        assert set(fabric.paths) == {f"n{host}" for pair in hosts for host in pair}
        parents = {}
        for path in fabric.paths.values():
            assert len(path) == len(fabric.levels)
            for depth, domain in enumerate(path):
                assert parents.setdefault((depth, domain), path[:depth]) == path[:depth]
        rng.shuffle(lines)
        assert parse_fabric("\n".join(lines)).paths == fabric.paths


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("SwitchName=leaf0 Nodes=x", "line 9: leaf0 is already defined on line 5"),
        ("SwitchName=up Switches=gone", "line 9: switch gone is not defined"),
        ("SwitchName=s Node=x", "line 9: 'Node' is not one of SwitchName, Nodes"),
        ("SwitchName=s Nodes=x nodes=y", "line 9: nodes is repeated"),
        ("SwitchName=s Nodes=x[1-", "line 9: .*bracket"),
        ("SwitchName=s Nodes=x,", "line 9: the file is cut short"),
        ("SwitchName=s \\\n", "line 9: the file ends in a continued line"),
        ("n08,n09\n", "line 9: expected Key=value"),
        ("BlockName=b Nodes=x", "line 9: .*not both"),
        ("Include more.conf", "line 9: Include is not followed"),
    ],
)
def test_a_wrong_line_is_refused(ending, error):
    with pytest.raises(InputError, match=error):
        parse_fabric(SLURM_TREE + ending)


def test_depth_is_bounded():
    chain = "".join(f"SwitchName=s{at + 1} Switches=s{at}\n" for at in range(2000))
    with pytest.raises(InputError, match="switch s16: there are more than 16 levels"):
        parse_fabric(chain + "SwitchName=s0 Nodes=a\n")


TOPOLOGY_YAML = """\
- topology: none
  cluster_default: true
  flat: true
- topology: hall
  tree:
    switches:
      - {switch: top, children: "leaf[0-1]"}
      - {switch: leaf0, nodes: "n[0-1]"}
      - {switch: leaf1, nodes: n2, children: ""}
- topology: trays
  block:
    block_sizes: [2]
    blocks: [{block: east, nodes: "n[0-1]"}, {block: west, nodes: "n[2-3]"}]
"""


def test_a_yaml_file_gives_its_default_topology_or_else_the_first_with_a_shape():
    fabric = parse_fabric(TOPOLOGY_YAML)
    assert fabric.paths == {"n0": ("leaf0",), "n1": ("leaf0",), "n2": ("leaf1",)}
    assert fabric.notes == ("This is the topology hall; the file also has none, trays.",)
    fabric = parse_fabric(TOPOLOGY_YAML.replace("true", "false") + "  cluster_default: true\n")
    assert (fabric.levels, len(fabric.paths)) == (("block",), 4)


def test_an_error_in_a_yaml_file_has_its_line():
    with pytest.raises(InputError, match="line 7: switch leaf2 is not defined"):
        parse_fabric(TOPOLOGY_YAML.replace("leaf[0-1]", "leaf[0-2]"))

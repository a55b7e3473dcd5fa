import pytest

from spanloom_edge.probes.detect import parse_fabric
from spanloom_schemas.errors import InputError
from tests.support.dumps import IB_PORTS, IB_RECORDS, RAILS, ibnetdiscover

RACKS = {"a0": ("a-rail0+1",), "a1": ("a-rail0+1",), "b0": ("b-rail0+1",), "b1": ("b-rail0+1",)}


def read(cables):
    records, ports = map(parse_fabric, ibnetdiscover(cables))
    assert records == ports
    return records


def test_hosts_on_the_same_rails_share_a_rack():
    fabric = read(RAILS)
    assert (fabric.levels, fabric.paths, fabric.leaves) == (("rack",), RACKS, 4)


def test_a_host_with_a_dead_cable_stays_in_its_rack():
    fabric = read([*RAILS, ("MF0;b-rail1:Q/U1", "b2 HCA-2")])
    assert fabric.paths == {**RACKS, "b2": ("b-rail0+1",)}
    assert fabric.notes[-1].endswith("join their rack: b2.")


def test_a_name_that_two_racks_share_does_not_merge_them():
    strays = [(f"MF0;{rack}-rail{rail}:Q/U1", f"debian {rack}{rail}") for rack in "ab" for rail in (0, 1)]
    assert read([*RAILS, *strays]).paths.items() >= RACKS.items()


@pytest.mark.parametrize("name", ["MT4123 ConnectX6 Mellanox Technologies", "localhost mlx5_0", "HCA-1", ""])
def test_an_adapter_with_no_host_name_is_no_host(name):
    fabric = read([*RAILS, ("MF0;spine0:Q/U1", name)])
    assert (fabric.paths, fabric.leaves) == (RACKS, 4)
    assert fabric.notes[0].startswith("Adapters with no host name")


def test_a_three_tier_fat_tree_has_blocks():
    cables = [(f"MF0;leaf{n}", f"n{n} HCA-1") for n in range(4)]
    cables += [(f"MF0;leaf{n}", f"MF0;pod{n // 2}{side}") for n in range(4) for side in "ab"]
    cables += [(f"MF0;pod{pod}{side}", f"MF0;core{side}") for pod in range(2) for side in "ab"]
    fabric = read(cables)
    assert fabric.levels == ("block", "rack")
    assert fabric.paths == {f"n{n}": (f"pod{n // 2}a+1", f"leaf{n}") for n in range(4)}


def test_switches_with_one_name_are_told_apart_by_guid():
    fabric = read([("MF0;sw:Q/L01", "a HCA-1"), ("MF0;sw:Q/L02", "b HCA-1")])
    assert fabric.paths == {"a": ("S-000000000000a000",), "b": ("S-000000000000a002",)}


def test_ports_with_no_cable_are_skipped():
    empty = "SW 1 9 0x000000000000a000 4x ???      'MF0;a-rail0:Q/U1'\n"
    assert parse_fabric(empty + IB_PORTS).paths == RACKS


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (
            IB_RECORDS.partition("\nCa")[0],
            "line 4: this port leads to H-000000000000a001, which has no record",
        ),
        (IB_RECORDS.replace('a001"[1]', 'a001"[2]').replace('a002"[1]', 'a001"[2]'), "line 5: line 4 says"),
        (IB_PORTS[:-9], "line 24: the line is cut short"),
        (ibnetdiscover([("MF0;s", "localhost HCA-1")])[0], "no adapter on a switch has a host's name"),
    ],
    ids=["no records", "two cables", "cut", "no names"],
)
def test_a_damaged_dump_is_refused_at_its_line(text, error):
    with pytest.raises(InputError, match=error):
        parse_fabric(text)

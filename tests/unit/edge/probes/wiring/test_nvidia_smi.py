import pytest

from spanloom_edge.probes.detect import parse_wiring
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Distance, Nic, Wiring
from tests.support.dumps import NVIDIA_SMI

PIX, PXB, PHB, NODE, SYS = Distance


def test_every_column_is_read():
    assert parse_wiring(NVIDIA_SMI) == Wiring(
        gpus=4,
        islands=((0, 1), (2, 3)),
        numa=(0, 0, 1, 1),
        cpu_lists=("0-11,24-35", "0-11,24-35", "12-23,36-47", "12-23,36-47"),
        nics=(Nic("mlx5_7", (0, 1), (PIX, PIX, SYS, SYS)), Nic("mlx5_2", (2, 3), (SYS, SYS, PXB, NODE))),
        fast_links=((0, 12, 0, 0), (12, 0, 0, 0), (0, 0, 0, 4), (0, 0, 4, 0)),
        distances=((PIX, PIX, SYS, SYS), (PIX, PIX, SYS, SYS), (SYS, SYS, PIX, NODE), (SYS, SYS, NODE, PIX)),
    )


def test_an_island_need_not_be_all_to_all():
    wiring = parse_wiring("GPU0 GPU1 GPU2\nGPU0 X NV1 SOC\nGPU1 NV1 X NV2\nGPU2 SOC NV2 X\n")
    assert wiring == Wiring(gpus=3, islands=((0, 1, 2),), fast_links=((0, 1, 0), (1, 0, 2), (0, 2, 0)))


def test_older_drivers_name_nics_in_the_header():
    wiring = parse_wiring("GPU0 mlx5_bond_0 CPU Affinity\nGPU0 X PHB 0-7\nmlx5_bond_0 PHB X\n")
    assert wiring.nics == (Nic("mlx5_bond_0", (0,), (PHB,)),)
    assert (wiring.cpu_lists, wiring.numa, wiring.islands) == (("0-7",), None, ())


def test_fused_cells_are_parted():
    fused = NVIDIA_SMI.replace("NIC0\tNIC1", "NIC0NIC1").replace("SYS\t", "SYS")
    assert parse_wiring(fused) == parse_wiring(NVIDIA_SMI)


@pytest.mark.parametrize("tab", ["\t", " "])
def test_an_empty_cpu_cell_does_not_shift_the_numa_node(tab):
    wiring = parse_wiring(NVIDIA_SMI.replace("12-23,36-47", "").replace("\t", tab))
    assert (wiring.numa, wiring.cpu_lists) == ((0, 0, 1, 1), None)


@pytest.mark.parametrize("cell", ["N/A", "0-1", "-1"])
def test_a_gpu_with_no_single_numa_node_leaves_numa_unknown(cell):
    assert parse_wiring(NVIDIA_SMI.replace("47\t1", f"47\t{cell}")).numa is None


def test_without_a_legend_nics_keep_their_labels():
    table = NVIDIA_SMI.partition("Legend:")[0]
    assert [nic.name for nic in parse_wiring(table).nics] == ["NIC0", "NIC1"]


def test_a_peer_access_table_beside_it_is_ignored():
    assert parse_wiring("GPU0 GPU1\nGPU0 X OK\nGPU1 OK X\n" + NVIDIA_SMI) == parse_wiring(NVIDIA_SMI)


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("GPU1\tNV12", "GPU1\tNV2", "line 3: GPU1 to GPU0 is NV2, but line 2 says NV12"),
        ("NV4\tSYS\tPXB", "NV4\tPXB", "line 4: GPU2 has 5 readable links for 6"),
        ("NV4\tSYS\tPXB", "NV4\tFAR\tPXB", "line 4: GPU2 has 4 readable links for 6"),
        ("GPU3\tSYS", "GPU5\tSYS", "line 5: expected the row"),
        ("  NIC1: mlx5_2\n", "", "line 7: the NIC legend does not name NIC1"),
        ("mlx5_2\n", "mlx5", "line 17: the dump is cut short"),
        ("mlx5_2", "mlx5_7", "line 17: the NIC legend repeats"),
        ("mlx5_2\n", "mlx5_2\n" + NVIDIA_SMI, "line 18: a second table"),
    ],
)
def test_a_damaged_table_is_refused_at_its_line(old, new, error):
    with pytest.raises(InputError, match=error):
        parse_wiring(NVIDIA_SMI.replace(old, new))

"""The node probe, on a fake sysfs and with fake tools."""

import pytest

from spanloom_edge.node_probe.report import ProbeError, collect_report
from spanloom_schemas.spec.hardware import Distance
from tests.support import dumps
from tests.support.fake_machine import FakeMachine, write

AMD = "0x1002"


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))
    return lambda *vendor: FakeMachine(tmp_path, *vendor)


def nearest(report):
    return {nic.name: nic.gpus for nic in report.wiring.nics}


def test_nvidia_smi_gives_islands_and_identities_and_sysfs_the_nics_speed(build):
    machine = build()
    machine.add_nvidia_smi(mig=("Disabled", "Enabled", "[N/A]", "Disabled"))
    report = collect_report(machine.sysfs)
    assert (report.vendor, report.product, report.hbm_mib) == ("nvidia", "NVIDIA H100 NVL", 95830)
    assert (report.uuids[2], report.pci_addresses[2], report.partitioned) == ("GPU-2", "0000:83:00.0", (1,))
    assert (report.wiring.islands, report.wiring.cpu_lists[0]) == (((0, 1), (2, 3)), "0-11,24-35")
    assert (nearest(report), report.nic_gbps) == ({"mlx5_2": (2, 3), "mlx5_7": (0, 1)}, 400)


def test_with_no_tool_sysfs_gives_all_but_the_islands(build):
    wiring = collect_report(build().sysfs).wiring
    assert (wiring.gpus, wiring.islands, wiring.numa) == (4, None, (0, 0, 1, 1))
    assert wiring.distances[0] == (Distance.SWITCH, Distance.SWITCH, Distance.SOCKETS, Distance.SOCKETS)
    assert [nic.distances[2] for nic in wiring.nics] == [Distance.HOST_BRIDGE, Distance.SOCKETS]


def test_a_nic_whose_port_is_down_gives_way_to_the_next_nearest(build):
    machine = build()
    write(machine.sysfs, {"class/infiniband/mlx5_7/ports/1/state": "1: DOWN"})
    report = collect_report(machine.sysfs)
    assert (nearest(report), report.nic_gbps) == ({"mlx5_2": (2, 3), "mlx5_9": (0, 1)}, 100)


def test_only_one_link_layer_is_used_and_no_virtual_function(build):
    machine = build()
    machine.add_nvidia_smi()
    switch = "pci0000:10/0000:10:01.0/0000:11:00.0"
    machine.add_nic("mlx5_20", 0, f"{switch}/0000:12:02.0/0000:15:00.1").joinpath("physfn").mkdir()
    machine.add_nic("mlx5_21", 0, f"{switch}/0000:12:03.0/0000:16:00.0", link_layer="Ethernet")
    assert nearest(collect_report(machine.sysfs)) == {"mlx5_2": (2, 3), "mlx5_7": (0, 1)}


def test_of_nics_at_one_distance_the_nearest_is_the_fewest_hops_away(build):
    machine = build()
    machine.add_nic("mlx5_3", 1, "pci0000:80/0000:80:03.0/0000:91:00.0/0000:92:00.0/0000:93:00.0")
    assert nearest(collect_report(machine.sysfs)) == {"mlx5_2": (2, 3), "mlx5_3": (), "mlx5_7": (0, 1)}


def test_a_damaged_inforom_does_not_stop_the_report(build):
    machine = build()
    machine.add_nvidia_smi(status=14, warning="WARNING: infoROM is corrupted at gpu 0000:13:00.0\n")
    assert len(collect_report(machine.sysfs).uuids) == 4


def test_amd_gpus_need_no_tool(build):
    machine = build(AMD)
    for index, gpu in enumerate(machine.gpus):
        write(gpu, {"device": "0x74a1", "mem_info_vram_total": 196592 * 2**20, "unique_id": f"ab{index}"})
        write(gpu, {"xgmi_hive_info/xgmi_hive_id": 7 + index // 2})
        write(gpu, {"current_compute_partition": "CPX" if index == 3 else "SPX"})
    report = collect_report(machine.sysfs)
    assert (report.vendor, report.product, report.hbm_mib, report.uuids[1]) == (
        "amd",
        "MI300X",
        196592,
        "GPU-ab1",
    )
    assert (report.wiring.islands, report.partitioned) == (((0, 1), (2, 3)), (3,))


@pytest.mark.parametrize(
    ("tool", "answers"),
    [("amd-smi", {"topology": dumps.AMD_SMI}), ("rocm-smi", {"--showtopo": dumps.ROCM_SMI})],
)
def test_amds_tools_are_used_where_they_are_installed(build, tool, answers):
    machine = build(AMD)
    machine.add_tool(tool, answers)
    report = collect_report(machine.sysfs)
    assert (report.wiring.islands, nearest(report)["mlx5_7"]) == (((0, 1, 2),), (0, 1))


def test_a_machine_with_no_gpus_or_nics(build, tmp_path):
    report = collect_report(tmp_path)
    assert (report.vendor, report.wiring.gpus, report.wiring.nics) == (None, 0, ())


@pytest.mark.parametrize(
    ("answers", "status", "cause"),
    [
        ({"*": "Failed to initialize NVML"}, 255, "exited with 255: Failed to initialize NVML"),
        ({"*": "nonsense"}, 0, "`nvidia-smi topo -m` cannot be read"),
        ({"topo": dumps.NVIDIA_SMI, "*": "a, b, c, d, e"}, 0, "does not list the 4 GPUs"),
    ],
)
def test_a_tool_that_fails_gives_no_report_instead_of_a_poorer_one(build, answers, status, cause):
    machine = build()
    machine.add_tool("nvidia-smi", answers, status)
    with pytest.raises(ProbeError, match=cause):
        collect_report(machine.sysfs)
